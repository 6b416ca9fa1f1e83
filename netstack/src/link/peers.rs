//! Peers: the interfaces on the fabric, and the Ethernet addresses that stand for them.

use super::Link;
use super::partitions::PartitionId;
use super::routes::{Route, RouteId};
use super::stations::MacKey;
use super::table::{Id, Keyed};
use crate::adapter::{Adapter, Management};
use crate::{DropReason, Lid, LinkAddress, MacAddress, Qpn};

pub type PeerId = Id<Peer>;

/// What a completion says about a sender, in one word.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct SenderKey(u64);

impl SenderKey {
    #[inline]
    fn new(partition: PartitionId, lid: Lid, qpn: Qpn) -> Self {
        Self(u64::from(partition.0) << 48 | u64::from(lid.get()) << 32 | u64::from(qpn.get()))
    }
}

/// Its GID is its route's.
pub struct Peer {
    pub partition: PartitionId,
    pub mac: MacAddress,
    /// As last seen. They are only echoed.
    pub flags: u8,
    pub qpn: Qpn,
    pub route: RouteId,
    /// Where it is listed among the senders.
    pub lid: Option<Lid>,
    /// Set by a send, and cleared by the search for a peer to forget.
    recently_used: bool,
}

impl Keyed for Peer {
    type Key = MacKey;

    fn key(&self) -> MacKey {
        MacKey::new(self.partition, self.mac)
    }
}

impl<A: Adapter + Management> Link<A> {
    #[inline]
    pub(super) fn find_peer(&self, partition: PartitionId, mac: MacAddress) -> Option<PeerId> {
        self.peers.find(MacKey::new(partition, mac))
    }

    pub(super) fn address_of_peer(&self, peer: &Peer) -> LinkAddress {
        LinkAddress { flags: peer.flags, qpn: peer.qpn, gid: self.routes[peer.route].gid }
    }

    /// The way to a peer, for a packet.
    #[inline]
    pub(super) fn use_peer(&mut self, id: PeerId) -> (RouteId, Qpn) {
        let peer = &mut self.peers[id];
        peer.recently_used = true;
        let (route, qpn, lid) = (peer.route, peer.qpn, peer.lid);
        if let Some(path) = self.routes[route].path.as_ref().filter(|path| Some(path.lid) != lid) {
            self.list_sender(id, Some(path.lid));
        }
        (route, qpn)
    }

    /// The source address for a packet without a GRH.
    #[inline]
    pub(super) fn mac_of_sender(&self, partition: PartitionId, lid: Lid, qpn: Qpn) -> MacAddress {
        let known = self.senders.get(&SenderKey::new(partition, lid, qpn)).copied();
        known.unwrap_or_else(|| MacAddress::for_unidentified(lid, qpn))
    }

    /// Finds a peer or adds it, forgetting another if need be.
    pub(super) fn learn_peer(
        &mut self,
        partition: PartitionId,
        address: LinkAddress,
    ) -> Result<PeerId, DropReason> {
        let is_reserved = address.qpn <= Qpn::MANAGEMENT || address.qpn == Qpn::MULTICAST;
        if address.gid.is_multicast() || (is_reserved && !self.config.replaying) {
            return Err(DropReason::BadSource);
        }
        for attempt in 0..=u8::MAX {
            let mac = MacAddress::for_peer(address, attempt);
            match self.find_peer(partition, mac) {
                Some(id) if self.address_of_peer(&self.peers[id]).same_interface(address) => {
                    return Ok(id);
                }
                None if self.config.replaying || self.find_station(partition, mac).is_none() => {
                    return self.add_peer(partition, mac, address).ok_or(DropReason::BadSource);
                }
                _ => {}
            }
        }
        Err(DropReason::BadSource)
    }

    fn add_peer(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
        address: LinkAddress,
    ) -> Option<PeerId> {
        if self.peers.room() == 0 {
            let victim = self.peers.victim(|peer| !core::mem::take(&mut peer.recently_used))?;
            self.forget_peer(victim);
        }
        let LinkAddress { flags, qpn, gid } = address;
        let known = self.routes.find((partition, gid));
        let route = known.or_else(|| self.routes.insert(Route::new(partition, gid, self.now)))?;
        self.routes[route].peers += 1;
        self.peers.insert(Peer {
            partition,
            mac,
            flags,
            qpn,
            route,
            lid: None,
            recently_used: false,
        })
    }

    fn forget_peer(&mut self, id: PeerId) {
        self.list_sender(id, None);
        let route = self.peers.remove(id).route;
        self.routes[route].peers -= 1;
        if self.routes[route].peers == 0 {
            self.remove_route(route);
        }
        self.counters.peers_forgotten += 1;
    }

    /// Makes `lid` the one under which a peer's unicast is recognised.
    pub(super) fn list_sender(&mut self, id: PeerId, lid: Option<Lid>) {
        let peer = &mut self.peers[id];
        let (old, mac) = (core::mem::replace(&mut peer.lid, lid), peer.mac);
        let key = |lid| SenderKey::new(peer.partition, lid, peer.qpn);
        if let Some(old) = old.map(key).filter(|old| self.senders.get(old) == Some(&mac)) {
            self.senders.remove(&old);
        }
        if let Some(lid) = lid {
            self.senders.insert(key(lid), mac);
        }
    }
}
