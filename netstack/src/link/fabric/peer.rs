//! Peers: the interfaces on the fabric, and the Ethernet addresses that stand for them.

use core::ops::Deref;

use super::parking::Recipient;
use crate::link::ids::{DestinationId, MacKey, PartitionId};
use crate::link::table::{Id, Keyed, Lookup, Slab, Table};
use crate::link::transport::HandleId;
use crate::report::Traffic;
use crate::{Lid, LinkAddress, MacAddress, Qpn};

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

/// Its link address (RFC 4391 §9.1.1) is `flags`, `qpn` and its destination's GID.
pub struct Peer {
    pub(super) partition: PartitionId,
    pub mac: MacAddress,
    /// From its last ARP or ND packet. The link repeats them in replies, and ignores their meaning.
    pub(super) flags: u8,
    pub(super) qpn: Qpn,
    pub(super) destination: DestinationId,
    /// The LID under which it is listed among the senders, or 0.
    pub(super) lid: Lid,
    /// The handle that its last packet took.
    pub(super) shortcut: Option<HandleId>,
    /// Set by a send, and cleared by the search for a peer to forget.
    pub(super) is_recently_used: bool,
    pub(super) traffic: Traffic,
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

pub struct Peers {
    table: Table<Peer>,
    /// Unicast has no GRH, so its sender is known only by LID and QPN.
    senders: Lookup,
}

impl Deref for Peers {
    type Target = Slab<Peer>;

    fn deref(&self) -> &Slab<Peer> {
        &self.table
    }
}

impl Peers {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self { table: Table::new(capacity, seed), senders: Lookup::new(capacity, seed) }
    }

    #[inline(always)]
    pub fn find(&self, partition: PartitionId, mac: MacAddress) -> Option<PeerId> {
        self.table.find(MacKey::new(partition, mac))
    }

    pub fn set_flags(&mut self, id: PeerId, flags: u8) {
        self.table[id].flags = flags;
    }

    #[inline(always)]
    pub fn traffic_mut(&mut self, id: PeerId) -> &mut Traffic {
        &mut self.table[id].traffic
    }

    /// Gives a peer another link address, and returns the destination that it had.
    pub fn relocate(
        &mut self,
        id: PeerId,
        address: LinkAddress,
        to: DestinationId,
    ) -> DestinationId {
        self.list_sender(id, Lid::default());
        let peer = &mut self.table[id];
        (peer.flags, peer.qpn, peer.shortcut) = (address.flags, address.qpn, None);
        core::mem::replace(&mut peer.destination, to)
    }

    /// Marks the peer as used, and caches `shortcut` as the address handle for its next packet.
    #[inline(always)]
    pub fn send_by(&mut self, id: PeerId, shortcut: Option<HandleId>) -> Recipient {
        let peer = &mut self.table[id];
        (peer.is_recently_used, peer.shortcut) = (true, shortcut);
        Recipient { destination: peer.destination, qpn: peer.qpn, shortcut }
    }

    #[inline(always)]
    pub fn find_sender(&self, partition: PartitionId, lid: Lid, qpn: Qpn) -> Option<PeerId> {
        self.senders.find(&self.table, &SenderKey::new(partition, lid, qpn), Peer::sender_key)
    }

    /// The source MAC for a datagram without a GRH.
    #[inline(always)]
    pub fn mac_of_sender(&self, partition: PartitionId, lid: Lid, qpn: Qpn) -> MacAddress {
        match self.find_sender(partition, lid, qpn) {
            Some(id) => self.table[id].mac,
            None => MacAddress::for_unidentified(lid, qpn),
        }
    }

    /// If the table is full, forgets a peer that has not been used lately.
    pub fn make_room(&mut self) -> Option<Peer> {
        let is_spare = |peer: &mut Peer| !core::mem::take(&mut peer.is_recently_used);
        let victim = (self.table.room() == 0).then(|| self.table.victim(is_spare))??;
        self.list_sender(victim, Lid::default());
        Some(self.table.remove(victim))
    }

    pub fn insert(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
        LinkAddress { flags, qpn, .. }: LinkAddress,
        destination: DestinationId,
    ) -> Option<PeerId> {
        self.table.insert(Peer {
            partition,
            mac,
            flags,
            qpn,
            destination,
            lid: Lid::default(),
            shortcut: None,
            is_recently_used: false,
            traffic: Traffic::default(),
        })
    }

    /// Makes `lid` the one under which a peer's unicast is recognised. With 0, none is.
    pub fn list_sender(&mut self, id: PeerId, lid: Lid) {
        if self.table[id].lid == lid {
            return;
        }
        self.senders.remove(id, &self.table[id].sender_key());
        self.table[id].lid = lid;
        if lid != Lid::default() {
            let key = self.table[id].sender_key();
            if let Some(earlier) = self.senders.find(&self.table, &key, Peer::sender_key) {
                self.list_sender(earlier, Lid::default());
            }
            self.senders.insert(&self.table, id, Peer::sender_key);
        }
    }
}
