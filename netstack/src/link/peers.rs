//! Peers: the interfaces on the fabric, and the Ethernet addresses that stand for them.

use super::Link;
use super::partitions::PartitionId;
use super::routes::{HandleId, Route, RouteId};
use super::stations::MacKey;
use super::table::{Id, Keyed};
use crate::adapter::{Adapter, Management};
use crate::{DropReason, Lid, LinkAddress, MacAddress, Qpn};

pub type PeerId = Id<Peer>;

/// What a completion says about a sender, in one word.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SenderKey(u64);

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
    /// Where it is listed among the senders, or 0.
    pub lid: Lid,
    /// The handle that its last packet took. The handle says whether that still holds.
    shortcut: Option<HandleId>,
    /// Set by a send, and cleared by the search for a peer to forget.
    recently_used: bool,
}

impl Peer {
    #[inline(always)]
    fn sender_key(&self) -> SenderKey {
        SenderKey::new(self.partition, self.lid, self.qpn)
    }
}

impl Keyed for Peer {
    type Key = MacKey;

    #[inline(always)]
    fn key(&self) -> MacKey {
        MacKey::new(self.partition, self.mac)
    }
}

impl<A: Adapter + Management> Link<A> {
    #[inline(always)]
    pub(super) fn find_peer(&self, partition: PartitionId, mac: MacAddress) -> Option<PeerId> {
        self.peers.find(MacKey::new(partition, mac))
    }

    pub(super) fn address_of_peer(&self, peer: &Peer) -> LinkAddress {
        LinkAddress { flags: peer.flags, qpn: peer.qpn, gid: self.routes[peer.route].gid }
    }

    /// The way to a peer, for a packet.
    pub(super) fn use_peer(&mut self, id: PeerId) -> (RouteId, Qpn) {
        let Peer { route, qpn, .. } = self.peers[id];
        if let Some(path) = self.routes[route].path {
            self.list_sender(id, path.lid);
        }
        let shortcut = self.open_shortcut(route);
        let peer = &mut self.peers[id];
        (peer.recently_used, peer.shortcut) = (true, shortcut);
        (route, qpn)
    }

    /// The same without a look at the route, which among thousands would miss the cache.
    #[inline(always)]
    pub(super) fn use_shortcut(&mut self, id: PeerId) -> Option<(RouteId, Qpn, HandleId)> {
        let peer = &mut self.peers[id];
        let handle = peer.shortcut?;
        peer.recently_used = true;
        (self.handles.get(handle)?.shortcut_for == Some(peer.route))
            .then_some((peer.route, peer.qpn, handle))
    }

    #[inline(always)]
    fn find_sender(&self, key: SenderKey) -> Option<PeerId> {
        self.senders.find(&key, |id| self.peers[id].sender_key())
    }

    /// The source address for a packet without a GRH.
    #[inline(always)]
    pub(super) fn mac_of_sender(&self, partition: PartitionId, lid: Lid, qpn: Qpn) -> MacAddress {
        match self.find_sender(SenderKey::new(partition, lid, qpn)) {
            Some(id) => self.peers[id].mac,
            None => MacAddress::for_unidentified(lid, qpn),
        }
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
            lid: Lid::default(),
            shortcut: None,
            recently_used: false,
        })
    }

    fn forget_peer(&mut self, id: PeerId) {
        self.list_sender(id, Lid::default());
        let route = self.peers.remove(id).route;
        self.routes[route].peers -= 1;
        if self.routes[route].peers == 0 {
            self.remove_route(route);
        }
        self.counters.peers_forgotten += 1;
    }

    /// Makes `lid` the one under which a peer's unicast is recognised. With 0, none is.
    pub(super) fn list_sender(&mut self, id: PeerId, lid: Lid) {
        if self.peers[id].lid == lid {
            return;
        }
        self.senders.remove(id, &self.peers[id].sender_key());
        self.peers[id].lid = lid;
        if lid != Lid::default() {
            if let Some(earlier) = self.find_sender(self.peers[id].sender_key()) {
                self.list_sender(earlier, Lid::default());
            }
            self.senders.insert(id, |id| self.peers[id].sender_key());
        }
    }
}
