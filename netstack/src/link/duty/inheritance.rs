//! Hands each part of a link its share of a heritage. The two links' settings may differ in any way.

use alloc::collections::BTreeSet;
use alloc::vec::Vec;

use super::Neighbours;
use crate::adapter::{Adapter, Management};
use crate::heritage::{self, Heritage, Hex};
use crate::link::Link;
use crate::link::ids::{PartitionId, StationId};
use crate::link::parts::Parts;
use crate::link::table::Cursor;
use crate::{Gid, Lid, PKey};

impl<A: Adapter + Management> Link<A> {
    pub(in crate::link) fn take_heritage(&mut self, heritage: &Heritage) {
        let parts = &mut self.parts;
        if let Some(identity) = &heritage.identity {
            let is_set_alike = identity.configured_mac.map(Hex::mac) == self.config.mac;
            parts.inherit_identity(identity, is_set_alike && !parts.succession.told.by_kernel);
        }
        if let Some(guid) = heritage.guid().filter(|_| !parts.dhcp_identity.is_fixed) {
            parts.dhcp_identity.guid = guid;
        }
        let partitions = parts.match_partitions(heritage);
        let partition_of = |place: u8| Some((*partitions.get(usize::from(place))?)?.0);
        parts.dhcp.inherit(&heritage.dhcp, partition_of, parts.cx.now);
        parts.inherit_stations(heritage, parts.fabric.is_standing_by());
        parts.inherit_predecessor(heritage);
        parts.inherit_neighbours(heritage);
    }

    /// Hints add to what the link knows, and displace nothing.
    pub(in crate::link) fn take_hints(&mut self, heritage: &Heritage) {
        let hints = heritage.hints();
        self.parts.inherit_stations(&hints, false);
        self.parts.inherit_neighbours(&hints);
    }
}

impl<A: Adapter> Parts<A> {
    fn inherit_identity(&mut self, identity: &heritage::Identity, takes_mac: bool) {
        self.hosts.take_driver_mac(identity.driver_mac.mac());
        let mac = identity.mac.mac();
        if takes_mac && mac.is_unicast() && mac != self.hosts.mac() {
            let mut all = Cursor::default();
            while let Some(usurper) = all.next(self.hosts.stations(), |it| it.mac == mac) {
                self.forget_station(usurper);
            }
            self.hosts.take_mac(mac);
        }
    }

    /// For each of the heritage's partitions, the one here that has its VLAN tag.
    fn match_partitions(&self, heritage: &Heritage) -> Vec<Option<PartitionId>> {
        let mut free: Vec<_> = PartitionId::all(self.fabric.partitions().len()).collect();
        let records = heritage.partitions.iter().take(usize::from(u8::MAX) + 1);
        records
            .map(|record| {
                let has_tag = |&id: &PartitionId| self.fabric.partition(id).vlan == record.vlan;
                Some(free.swap_remove(free.iter().position(has_tag)?))
            })
            .collect()
    }

    /// For each of the heritage's stations, the one here.
    fn match_stations(&self, heritage: &Heritage) -> Vec<Option<StationId>> {
        let partitions = self.match_partitions(heritage);
        let find = |record: &heritage::Station| {
            self.hosts.find_recorded((*partitions.get(usize::from(record.partition))?)?, record)
        };
        heritage.stations.iter().map(find).collect()
    }

    /// With `replaces`, whatever the heritage lacks has gone since an earlier one.
    fn inherit_stations(&mut self, heritage: &Heritage, replaces: bool) {
        let (told, now) = (self.succession.told, self.cx.now);
        if replaces {
            let known = self.match_stations(heritage).into_iter().flatten();
            let homes = self.hosts.homes().iter().copied();
            let kept: BTreeSet<_> = known.chain(homes).map(StationId::index).collect();
            let mut all = Cursor::default();
            while let Some(id) = all.next(self.hosts.stations(), |_| true) {
                if !kept.contains(&id.index()) {
                    self.forget_station(id);
                }
            }
            self.hosts.forget_inherited(told);
        }
        self.admit_recorded(heritage);
        let ids = self.match_stations(heritage);
        self.hosts.inherit(heritage, &ids, (told, &|id| self.fabric.is_up(id)), now);
    }

    /// If not all fit, those that peers rely on come first, and of them the most lately active.
    fn admit_recorded(&mut self, heritage: &Heritage) {
        let partitions = self.match_partitions(heritage);
        let mut guests: Vec<_> = heritage.stations.iter().collect();
        guests.sort_by_key(|it| (it.reached.is_none(), it.reached, it.heard));
        for record in guests {
            if let Some(&Some(partition)) = partitions.get(usize::from(record.partition))
                && let Some(mac) = record.mac.map(Hex::mac)
                && mac.is_unicast()
                && mac != self.hosts.driver_mac()
                && self.hosts.find(partition, mac).is_none()
                && self.fabric.peers().find(partition, mac).is_none()
            {
                self.hosts.admit(partition, mac, self.cx.now);
            }
        }
    }

    /// Notes the other link's addresses: its multicast is no peer's, and other drivers must be told.
    pub(in crate::link) fn inherit_predecessor(&mut self, heritage: &Heritage) {
        let gid = self.cx.transport.port().gid;
        // Anything on this port may have the number of a closed queue pair by now.
        let is_void =
            heritage.port.as_ref().is_none_or(|it| it.is_closed && it.gid.0 == gid.octets());
        let stations = heritage.stations.iter().zip(self.match_stations(heritage));
        let addresses = stations.filter(|_| !is_void).filter_map(|(record, station)| {
            let address = record.link_address?.address();
            let is_ours = address.gid == gid && self.cx.transport.has_queue(address.qpn);
            (!is_ours).then_some((address, station))
        });
        self.succession.predecessor.replace(addresses);
        if !self.fabric.is_standing_by() {
            self.succession.predecessor.begin_notices(self.cx.now);
        }
        let partitions =
            self.match_partitions(heritage).into_iter().zip(heritage.partitions.iter());
        self.succession.expected =
            partitions.filter_map(|(id, it)| id.filter(|_| it.is_up)).collect();
        self.succession.has_inherited = true;
    }

    pub(in crate::link) fn inherit_neighbours(&mut self, heritage: &Heritage) {
        let port = self.cx.transport.port();
        let is_same_port = (heritage.port.as_ref())
            .is_some_and(|it| (Gid::new(it.gid.0), Lid::new(it.lid)) == (port.gid, port.lid));
        let mut all: Vec<_> = (self.match_partitions(heritage).into_iter())
            .zip(heritage.partitions.iter())
            .map(|(id, record)| {
                let (peers, claims, sent_groups) = Default::default();
                let pkey = PKey::new(record.pkey);
                Some(Neighbours { partition: id?, pkey, peers, claims, sent_groups })
            })
            .collect();
        for peer in heritage.peers.iter() {
            if let Some(Some(Neighbours { peers, .. })) = all.get_mut(usize::from(peer.partition)) {
                let path = peer.path.clone().filter(|_| is_same_port);
                peers.push(heritage::Peer { path, ..*peer });
            }
        }
        for claim in heritage.claims.iter() {
            if let Some(Some(neighbours)) = all.get_mut(usize::from(claim.partition)) {
                neighbours.claims.extend(claim.ip.map(|ip| (claim.mac.mac(), ip)));
            }
        }
        for group in heritage.sent_groups.iter().filter(|_| is_same_port) {
            if let Some(Some(neighbours)) = all.get_mut(usize::from(group.partition)) {
                neighbours.sent_groups.push(Gid::new(group.gid.0));
            }
        }
        for new in all.into_iter().flatten() {
            self.succession.waiting.retain(|old| old.partition != new.partition);
            self.succession.waiting.push(new);
        }
        self.open_all_queues();
        self.settle();
    }

    /// Puts in place what was inherited for the partitions that are up.
    pub(in crate::link) fn settle(&mut self) {
        let Self { cx, fabric, hosts, claims: known, succession, .. } = self;
        let mut is_news = false;
        while let Some(place) = succession.waiting.iter().position(|it| fabric.is_up(it.partition))
        {
            let Neighbours { partition, pkey, peers, claims, sent_groups } =
                succession.waiting.swap_remove(place);
            is_news = true;
            if fabric.partition(partition).pkey().same_partition(pkey) {
                let is_station = |mac| hosts.find(partition, mac).is_some();
                fabric.inherit_peers(cx, partition, peers, is_station);
                for (mac, ip) in claims {
                    let holder = fabric.peers().find(partition, mac);
                    holder.into_iter().for_each(|it| known.inherit((partition, ip), it, cx.now));
                }
                sent_groups.iter().for_each(|&gid| fabric.inherit_sent_group(cx, (partition, gid)));
            }
        }
        // The hosts' timers rest while the link stands by, so each broadcast join renews the groups.
        if is_news || fabric.is_standing_by() {
            for (station, listening) in hosts.all_listening(cx.now) {
                // A group that finds no room is counted when it is next reported.
                let _ = self.receive_group(station, listening);
            }
        }
    }

    /// A station that gets none now tries again with its next frame.
    pub(super) fn open_all_queues(&mut self) {
        let mut all = Cursor::default();
        while let Some(id) = all.next(self.hosts.stations(), |it| self.fabric.is_up(it.partition)) {
            let _ = self.queue_of(id);
        }
    }

    /// The other link has counted its removal.
    fn forget_station(&mut self, station: StationId) {
        self.fabric.close_queue(&mut self.cx, station);
        self.hosts.remove(station);
    }
}
