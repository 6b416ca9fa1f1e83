//! Learns peers from what they send, and finds where a packet for one goes.

use super::Fabric;
use super::parking::Recipient;
use super::peer::{Peer, PeerId};
use crate::adapter::Adapter;
use crate::link::ids::PartitionId;
use crate::link::table::Cursor;
use crate::link::transport::Context;
use crate::{Lid, LinkAddress, MacAddress, Qpn, report};

/// Whether an interface can have this address.
pub fn can_be_peer(address: LinkAddress) -> bool {
    !address.gid.is_multicast() && address.qpn > Qpn::MANAGEMENT && address.qpn != Qpn::MULTICAST
}

impl Fabric {
    pub fn peer_address(&self, id: PeerId) -> LinkAddress {
        let Peer { flags, qpn, destination, .. } = self.peers[id];
        LinkAddress { flags, qpn, gid: self.destinations[destination].gid }
    }

    /// Finds a peer or adds it, forgetting another if need be. Its MAC avoids any that `is_taken`.
    /// A link that stands by adds none, since the one on duty would not know the MAC.
    pub fn learn_peer(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        address: LinkAddress,
        is_taken: impl Fn(MacAddress) -> bool,
    ) -> Option<PeerId> {
        let mut candidates = (0..=u8::MAX).map(|attempt| MacAddress::for_peer(address, attempt));
        let mac = loop {
            let mac = candidates.next()?;
            match self.peers.find(partition, mac) {
                Some(id) if self.peer_address(id).same_interface(address) => return Some(id),
                None if !is_taken(mac) => break mac,
                _ => {}
            }
        };
        if self.is_standing_by() { None } else { self.add_peer(cx, partition, mac, address) }
    }

    pub(super) fn add_peer(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        mac: MacAddress,
        address: LinkAddress,
    ) -> Option<PeerId> {
        if let Some(forgotten) = self.peers.make_room() {
            self.destinations.release(cx, forgotten.destination);
            cx.counters.peers_forgotten += 1;
            if self.is_peer_table_full.is_first() {
                log::warn!(
                    "the peer table is full, so those not sent to lately are forgotten and found again; \
                     that costs an ARP or ND exchange each, and the library's limit is max_peers"
                );
            }
        }
        let destination = self.destinations.acquire(partition, address.gid, cx.now)?;
        self.peers.insert(partition, mac, address, destination)
    }

    /// A peer has a new link address. The MACs that stood for its `former` one follow it.
    #[cold]
    pub fn follow_move(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        former: LinkAddress,
        new: LinkAddress,
    ) {
        let old = self.destinations.find(partition, former.gid);
        let Some(old) = old.filter(|_| can_be_peer(new)) else { return };
        let mut all = Cursor::default();
        while let Some(id) =
            all.next(&self.peers, |it| (it.destination, it.qpn) == (old, former.qpn))
        {
            self.move_peer(cx, id, new);
        }
    }

    pub(super) fn move_peer(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: PeerId,
        address: LinkAddress,
    ) -> Option<PeerId> {
        let new = self.destinations.acquire(self.peers[id].partition, address.gid, cx.now)?;
        let old = self.peers.relocate(id, address, new);
        self.destinations.release(cx, old);
        Some(id)
    }

    /// The sender of a datagram that has a GRH, if there is nothing to learn from it.
    pub fn known_sender(
        &self,
        partition: PartitionId,
        lid: Lid,
        sender: LinkAddress,
    ) -> Option<PeerId> {
        let id = self.peers.find_sender(partition, lid, sender.qpn)?;
        (self.destinations[self.peers[id].destination].gid == sender.gid).then_some(id)
    }

    /// A peer has sent from `lid`, so its unicast will come from there.
    pub fn saw_sender(&mut self, id: PeerId, lid: Lid) {
        self.peers.list_sender(id, lid);
    }

    /// An ARP or ND packet gave a peer's address with these `flags`. `lid` is where the packet came
    /// from, if the peer itself sent it.
    pub fn saw_claim(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: PeerId,
        flags: u8,
        lid: Option<Lid>,
    ) {
        self.peers.set_flags(id, flags);
        if let Some(lid) = lid {
            self.peers.list_sender(id, lid);
            self.destinations.heard_from(cx, self.peers[id].destination, lid);
        }
    }

    pub fn peer_recipient(&mut self, id: PeerId) -> Recipient {
        let destination = &self.destinations[self.peers[id].destination];
        if let Some(path) = destination.state.path() {
            self.peers.list_sender(id, path.lid);
        }
        self.peers.send_by(id, destination.handle.filter(|_| destination.state.is_confirmed()))
    }

    /// The recipient, from the address handle that the peer's last packet took, if that is still
    /// current. It reads no destination, which among thousands would miss the processor's cache.
    #[inline(always)]
    pub fn cached_recipient(
        &mut self,
        cx: &Context<impl Adapter>,
        id: PeerId,
    ) -> Option<Recipient> {
        let handle = self.peers[id].shortcut.filter(|&handle| cx.transport.is_current(handle))?;
        Some(self.peers.send_by(id, Some(handle)))
    }

    #[inline(always)]
    pub fn traffic_mut(&mut self, id: PeerId) -> &mut report::Traffic {
        self.peers.traffic_mut(id)
    }

    pub fn peer_reports(&self) -> impl Iterator<Item = report::Peer> {
        self.peers.iter().map(|(id, peer)| {
            let destination = &self.destinations[peer.destination];
            let last_heard = Some(peer.lid).filter(|lid| lid.is_unicast());
            report::Peer {
                vlan: self.partition(peer.partition).vlan,
                mac: peer.mac,
                address: self.peer_address(id),
                lid: destination.state.path().map(|path| path.lid).or(last_heard),
                path: destination.resolution(),
                traffic: peer.traffic,
            }
        })
    }
}
