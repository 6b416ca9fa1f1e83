//! The fabric as this port sees it: partitions, peers, groups, the paths to them, and the queue
//! pair that each station has.
//!
//! This file holds what the pipelines ask. `joins.rs` follows the port and brings partitions up,
//! and `requests.rs` talks to the subnet administrator.

mod destinations;
mod groups;
mod joins;
mod partition;
mod peers;
mod requests;
mod resolution;
mod sa;

use alloc::boxed::Box;
use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use self::destinations::Destinations;
pub use self::destinations::{Datagram, Recipient};
use self::groups::Groups;
use self::partition::PartitionEntry;
pub use self::peers::PeerId;
use self::peers::Peers;
pub use self::sa::WINDOW;
use super::ids::{DestinationId, PartitionId, StationId};
use super::time::{Timer, earliest};
use super::transport::{Context, QueueId, Transport};
use crate::adapter::{Adapter, Path, QueueConfig};
use crate::dma::pool::{Sending, Slot};
use crate::{Config, DropReason, Error, ErrorKind, Gid, Lid, LinkAddress, LinkState, MacAddress};
use crate::{Mtu, Qpn, report};

/// A send queue is locked memory too, so guests get short ones.
const GUEST_SEND_DEPTH: usize = 64;
/// After the adapter has refused a station's queue pair, it is not asked again for this long.
const REOPEN_DELAY: Duration = Duration::from_secs(1);

/// News of a granted broadcast join, which is renewed from time to time.
#[derive(Debug, PartialEq, Eq)]
pub struct Joined {
    pub partition: PartitionId,
    pub came_up: bool,
    /// Whether the link's own MAC has been given another queue pair.
    pub has_new_queue: bool,
}

pub struct Fabric {
    partitions: Box<[PartitionEntry]>,
    destinations: Destinations,
    peers: Peers,
    groups: Groups,
    /// By the index of a station's id.
    station_queues: Box<[Option<(PartitionId, QueueId)>]>,
    next_queue_attempt: Instant,
    /// Rereads the port while something is amiss, since not every change has an event.
    port_timer: Timer,
    /// The link's own MAC.
    mac: MacAddress,
    max_mtu: Mtu,
}

impl Fabric {
    /// One destination for each peer and group, and one a partition for our own port.
    pub fn destination_capacity(config: &Config) -> usize {
        config.max_peers + config.max_groups + (groups::PERMANENT + 1) * config.partitions()
    }

    /// `homes` are the stations of the link's own `mac`, one a partition.
    pub fn new(
        config: &Config,
        mac: MacAddress,
        homes: &[StationId],
        seed: u64,
        now: Instant,
    ) -> Self {
        let tagged = config.vlans.iter().map(|vlan| (Some(vlan.id), Some(vlan.pkey)));
        let partitions = [(None, config.pkey)].into_iter().chain(tagged).zip(homes);
        let capacity = Self::destination_capacity(config);
        Self {
            partitions: partitions
                .map(|((vlan, pkey), &home)| PartitionEntry::new(vlan, pkey, home, config.max_mtu))
                .collect(),
            destinations: Destinations::new(capacity, config, seed, now),
            peers: Peers::new(config.max_peers, seed),
            groups: Groups::new(config.max_groups, config.partitions(), config.leave_groups, seed),
            station_queues: alloc::vec![None; config.station_capacity()].into(),
            next_queue_attempt: now,
            port_timer: Timer::default(),
            mac,
            max_mtu: config.max_mtu,
        }
    }

    pub fn partitions(&self) -> &[PartitionEntry] {
        &self.partitions
    }

    #[inline(always)]
    pub fn partition(&self, id: PartitionId) -> &PartitionEntry {
        &self.partitions[id.index()]
    }

    #[inline(always)]
    pub fn is_up(&self, id: PartitionId) -> bool {
        self.partition(id).state().is_up()
    }

    /// Up if any partition is. Otherwise the state of the untagged one.
    pub fn state(&self) -> &LinkState {
        let up = self.partitions.iter().find(|partition| partition.state().is_up());
        up.unwrap_or(&self.partitions[0]).state()
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        matches!(self.partitions[0].state(), LinkState::Failed(_))
    }

    /// The partition that carries frames with this tag, if it is up.
    #[inline(always)]
    pub fn partition_for(&self, vlan: Option<u16>) -> Result<PartitionId, DropReason> {
        let index = self.partitions.iter().position(|partition| partition.vlan() == vlan);
        let id = PartitionId(index.ok_or(DropReason::UnmappedVlan)? as u8);
        if self.is_up(id) { Ok(id) } else { Err(DropReason::LinkDown) }
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        earliest([
            self.port_timer.due(),
            self.groups.timer().due(),
            self.destinations.deadline(now),
        ])
    }

    #[inline(always)]
    pub fn queue(&self, station: StationId) -> Option<QueueId> {
        self.station_queues[station.index()].map(|(_, queue)| queue)
    }

    /// Opens a queue pair for a station that has none.
    #[cold]
    pub fn open_queue(
        &mut self,
        cx: &mut Context<impl Adapter>,
        station: StationId,
        (partition, mac): (PartitionId, MacAddress),
    ) -> Result<QueueId, DropReason> {
        if cx.now < self.next_queue_attempt {
            return Err(DropReason::NoQueue);
        }
        self.try_open_queue(cx, station, (partition, mac)).map_err(|error| {
            // The loss of the adapter has an event, and a message, of its own.
            let is_news = error.kind() != ErrorKind::AdapterGone;
            if is_news && cx.counters.dropped(DropReason::NoQueue) == 0 {
                log::warn!("no queue pair for {mac}: {error}");
            }
            self.next_queue_attempt = cx.now + REOPEN_DELAY;
            DropReason::NoQueue
        })
    }

    fn try_open_queue(
        &mut self,
        cx: &mut Context<impl Adapter>,
        station: StationId,
        (id, mac): (PartitionId, MacAddress),
    ) -> Result<QueueId, Error> {
        let (partition, slots) = (self.partition(id), cx.transport.send_pool().slots());
        let depth = if partition.home() == station { slots } else { slots.min(GUEST_SEND_DEPTH) };
        let config = QueueConfig {
            pkey_index: partition.binding().map_or(0, |(index, _)| index),
            qkey: partition.parameters().qkey,
            send_depth: depth as u32,
            max_inline: 0,
            qpn_hint: mac.qpn_hint(),
        };
        let queue = cx.transport.open_queue(&config, Some(station))?;
        self.station_queues[station.index()] = Some((id, queue));
        Ok(queue)
    }

    pub fn close_queue(&mut self, cx: &mut Context<impl Adapter>, station: StationId) {
        if let Some((partition, queue)) = self.station_queues[station.index()].take() {
            if self.partition(partition).home() == station {
                self.groups.detach(cx, partition);
            }
            cx.transport.disown_queue(queue);
        }
    }

    #[inline(always)]
    pub fn find_peer(&self, partition: PartitionId, mac: MacAddress) -> Option<PeerId> {
        self.peers.find(partition, mac)
    }

    pub fn peer_mac(&self, peer: PeerId) -> MacAddress {
        self.peers.mac(peer)
    }

    pub fn peer_address(&self, peer: PeerId) -> LinkAddress {
        self.peers.address(&self.destinations, peer)
    }

    /// The source MAC for a datagram without a GRH.
    #[inline(always)]
    pub fn mac_of_sender(&self, partition: PartitionId, lid: Lid, qpn: Qpn) -> MacAddress {
        self.peers.mac_of_sender(partition, lid, qpn)
    }

    /// Finds a peer or adds it. Its MAC avoids any that `is_taken`.
    pub fn learn_peer(
        &mut self,
        cx: &mut Context<impl Adapter>,
        peer: (PartitionId, LinkAddress),
        is_taken: impl Fn(MacAddress) -> bool,
    ) -> Option<PeerId> {
        self.peers.learn(cx, &mut self.destinations, peer, is_taken)
    }

    /// A peer has sent from `lid`, so its unicast will come from there.
    pub fn saw_sender(&mut self, peer: PeerId, lid: Lid) {
        self.peers.list_sender(peer, lid);
    }

    /// An ARP or ND packet gave a peer's address with these `flags`. `lid` is where the packet came
    /// from, if the peer itself sent it.
    pub fn saw_claim(
        &mut self,
        cx: &mut Context<impl Adapter>,
        peer: PeerId,
        flags: u8,
        lid: Option<Lid>,
    ) {
        self.peers.set_flags(peer, flags);
        if let Some(lid) = lid {
            self.peers.list_sender(peer, lid);
            self.destinations.heard_from(cx, self.peers.destination(peer), lid);
        }
    }

    pub fn peer_recipient(&mut self, peer: PeerId) -> Recipient {
        self.peers.recipient(&self.destinations, peer)
    }

    /// `None` unless the peer's last packet took an address handle that is still current.
    #[inline(always)]
    pub fn cached_peer_recipient(
        &mut self,
        transport: &Transport<impl Adapter>,
        peer: PeerId,
    ) -> Option<Recipient> {
        self.peers.cached_recipient(transport, peer)
    }

    /// One of our own queue pairs. The datagram goes out to the port and back.
    pub fn own_recipient(
        &mut self,
        partition: PartitionId,
        address: LinkAddress,
        now: Instant,
    ) -> Option<Recipient> {
        let known = self.destinations.find(partition, address.gid);
        let destination =
            known.or_else(|| self.destinations.acquire(partition, address.gid, now))?;
        Some(Recipient { destination, qpn: address.qpn, shortcut: None })
    }

    pub fn broadcast_recipient(&self, partition: PartitionId) -> Result<Recipient, DropReason> {
        self.partition(partition).broadcast().map(to_members).ok_or(DropReason::LinkDown)
    }

    pub fn group_recipient(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        group: IpAddr,
    ) -> Result<Recipient, DropReason> {
        let key = self.group_key(partition, group);
        self.groups.send_to(cx, &mut self.destinations, key).map(to_members)
    }

    /// Stages a datagram, parks it, or frees its slot. The caller counts a drop.
    #[inline(always)]
    pub fn send(
        &mut self,
        cx: &mut Context<impl Adapter>,
        datagram: Datagram,
    ) -> Result<(), DropReason> {
        self.destinations.send(cx, datagram)
    }

    /// An IP group's MGID holds the partition's P_Key (RFC 4391 §4).
    fn group_key(&self, partition: PartitionId, group: IpAddr) -> (PartitionId, Gid) {
        (partition, Gid::for_ip_group(group, self.partition(partition).pkey()))
    }

    /// Receives a group from now `until` then, if the partition is up.
    pub fn listen(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        group: IpAddr,
        until: Instant,
    ) {
        if self.is_up(partition) {
            let key = self.group_key(partition, group);
            self.groups.listen_until(cx, &mut self.destinations, key, until);
        }
    }

    /// Changes when a group's listeners expire. Returns whether it has any that can.
    pub fn move_expiry(
        &mut self,
        partition: PartitionId,
        group: IpAddr,
        moved: impl Fn(Instant) -> Instant,
    ) -> bool {
        let id = self.groups.find(self.group_key(partition, group));
        id.is_some_and(|id| self.groups.move_expiry(id, moved))
    }

    /// Lets none of a partition's listeners expire before `earliest`.
    pub fn postpone_expiry(&mut self, partition: PartitionId, earliest: Instant) {
        self.groups.postpone_expiry(partition, earliest);
    }

    pub fn path_to(&self, partition: PartitionId, gid: Gid) -> Option<Path> {
        self.destinations.path(self.destinations.find(partition, gid)?)
    }

    pub fn parked_slots(&self) -> impl ExactSizeIterator<Item = &Slot<Sending>> {
        self.destinations.parked_slots()
    }

    pub fn peer_reports(&self) -> impl Iterator<Item = report::Peer> {
        self.peers.ids().map(|peer| {
            let destination = self.peers.destination(peer);
            report::Peer {
                vlan: self.partition(self.destinations.key(destination).0).vlan(),
                mac: self.peers.mac(peer),
                address: self.peer_address(peer),
                lid: self
                    .destinations
                    .path(destination)
                    .map(|path| path.lid)
                    .or(self.peers.lid(peer)),
                path: self.destinations.resolution(destination),
            }
        })
    }

    pub fn group_reports(&self) -> impl Iterator<Item = report::Group> {
        self.groups.reports(&self.destinations, &self.partitions)
    }

    /// Checks its own counts, and returns how many holds it has on queue pairs and on handles.
    pub fn audit(&self) -> Result<(usize, usize), &'static str> {
        let queues = self.station_queues.iter().flatten().count() + self.parked_slots().len();
        Ok((queues, self.destinations.audit()?))
    }
}

fn to_members(destination: DestinationId) -> Recipient {
    Recipient { destination, qpn: Qpn::MULTICAST, shortcut: None }
}
