//! Passes peers, their paths and the groups that are sent to, to another link.

use alloc::vec::Vec;

use super::Fabric;
use super::peer::PeerId;
use super::resolution::PathState;
use super::sa::Priority;
use crate::adapter::{Adapter, Path};
use crate::heritage::{self, Hex, LocalPath};
use crate::link::ids::PartitionId;
use crate::link::transport::Context;
use crate::wire::mad::join_state::SEND_ONLY_NON_MEMBER;
use crate::{Gid, Lid, MacAddress, Rate};

/// How many paths are asked for ahead of their packets. The rest wait for a packet, as ever.
const PATHS_AHEAD: usize = 1024;

impl Fabric {
    pub fn is_standing_by(&self) -> bool {
        self.partitions[0].is_standing_by
    }

    pub fn set_standing_by(&mut self, is_standing_by: bool) {
        self.partitions.iter_mut().for_each(|it| it.is_standing_by = is_standing_by);
    }

    /// Whether each of a partition's groups and paths that was asked for has had an answer.
    pub fn has_first_answers(&self, partition: PartitionId) -> bool {
        let groups = self.groups.values().map(|group| group.destination);
        let mut all = groups.chain(self.peers.values().map(|peer| peer.destination));
        !all.any(|id| {
            let it = &self.destinations[id];
            it.partition == partition && it.is_asking && it.state == PathState::Unknown
        })
    }

    pub fn bequeath_peers(&self) -> impl Iterator<Item = heritage::Peer> {
        self.peers.iter().map(|(id, peer)| {
            let path = self.destinations[peer.destination].state.path();
            heritage::Peer {
                partition: peer.partition.0,
                mac: peer.mac.into(),
                link_address: Hex(self.peer_address(id).octets()),
                lid: peer.lid.get(),
                is_used: peer.is_recently_used,
                path: path.filter(|path| !path.is_global).map(|path| LocalPath {
                    lid: path.lid.get(),
                    service_level: path.service_level,
                    rate: path.rate.code(),
                }),
                traffic: Some(peer.traffic),
            }
        })
    }

    pub fn bequeath_sent_groups(&self) -> impl Iterator<Item = heritage::SentGroup> {
        let sent_to = self.groups.values().filter(|it| it.holds(SEND_ONLY_NON_MEMBER) != 0);
        sent_to
            .map(|it| heritage::SentGroup { partition: it.partition.0, gid: Hex(it.gid.octets()) })
    }

    /// Gives peers the MACs that the Ethernet side has for them, those in use first. The records'
    /// paths must be from this port.
    pub fn inherit_peers(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        mut records: Vec<heritage::Peer>,
        is_station: impl Fn(MacAddress) -> bool,
    ) {
        records.sort_by_key(|record| !record.is_used);
        records.truncate(self.peers.len() + self.peers.room());
        let mut questions = 0..PATHS_AHEAD;
        for record in records.iter().filter(|record| !is_station(record.mac.mac())) {
            let Some(peer) = self.inherit_peer(cx, partition, record) else { continue };
            let id = self.peers[peer].destination;
            let destination = &self.destinations[id];
            if destination.state != PathState::Unknown || destination.is_asking {
                continue;
            }
            match record.path.as_ref().and_then(|path| read_path(path, destination.gid)) {
                // Its first packet has it confirmed, so a takeover causes no storm of requests.
                Some(path) => self.destinations.set_state(cx, id, PathState::Doubted(path)),
                None if record.is_used && questions.next().is_some() => {
                    self.destinations.ask(id, Priority::Urgent);
                }
                None => {}
            }
        }
    }

    fn inherit_peer(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        record: &heritage::Peer,
    ) -> Option<PeerId> {
        let (mac, address) = (record.mac.mac(), record.link_address.address());
        if !mac.may_be_stand_in() || !super::can_be_peer(address) {
            return None;
        }
        let id = match self.peers.find(partition, mac) {
            Some(id) if self.peer_address(id).same_interface(address) => id,
            // A link on duty knows better.
            Some(id) => self.is_standing_by().then(|| self.move_peer(cx, id, address))??,
            None if self.peers.room() == 0 && !record.is_used => return None,
            None => self.add_peer(cx, partition, mac, address)?,
        };
        if record.is_used {
            self.peers.send_by(id, None);
        }
        if let Some(traffic) = record.traffic {
            *self.peers.traffic_mut(id) = traffic;
        }
        if self.peers[id].lid == Lid::default() {
            self.peers.list_sender(id, Lid::new(record.lid));
        }
        Some(id)
    }

    /// The port holds a sender's join that another link made, and this one now renews or ends it.
    pub fn inherit_sent_group(
        &mut self,
        cx: &mut Context<impl Adapter>,
        key @ (_, gid): (PartitionId, Gid),
    ) {
        let is_wanted = gid.is_multicast() && self.groups.find(key).is_none();
        let has_room = self.groups.room() > super::PERMANENT_GROUPS * self.partitions.len();
        if let Some(id) = (is_wanted && has_room).then(|| self.find_or_add_group(cx, key)).flatten()
        {
            self.groups[id].hold_as_sender();
            self.destinations.ask(self.groups[id].destination, Priority::Urgent);
        }
    }
}

fn read_path(record: &LocalPath, gid: Gid) -> Option<Path> {
    let (lid, rate) = (Lid::new(record.lid), Rate::from_code(record.rate));
    let mut path = Path { lid, rate, service_level: record.service_level & 0xf, ..Path::default() };
    path.route.gid = gid;
    lid.is_unicast().then_some(path)
}
