//! Peers: the interfaces on the fabric, and the Ethernet addresses that stand for them.

use super::destinations::{Destinations, Recipient};
use crate::adapter::Adapter;
use crate::link::ids::{DestinationId, MacKey, PartitionId};
use crate::link::table::{Id, Keyed, Lookup, Table};
use crate::link::transport::{Context, HandleId, Transport};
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
    partition: PartitionId,
    mac: MacAddress,
    /// As last seen. They are only echoed.
    flags: u8,
    qpn: Qpn,
    destination: DestinationId,
    /// The LID under which it is listed among the senders, or 0.
    lid: Lid,
    /// The handle that its last packet took.
    shortcut: Option<HandleId>,
    /// Set by a send, and cleared by the search for a peer to forget.
    is_recently_used: bool,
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

impl Peers {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self { table: Table::new(capacity, seed), senders: Lookup::new(capacity, seed) }
    }

    #[inline(always)]
    pub fn find(&self, partition: PartitionId, mac: MacAddress) -> Option<PeerId> {
        self.table.find(MacKey::new(partition, mac))
    }

    pub fn ids(&self) -> impl Iterator<Item = PeerId> {
        self.table.iter().map(|(id, _)| id)
    }

    pub fn mac(&self, id: PeerId) -> MacAddress {
        self.table[id].mac
    }

    pub fn destination(&self, id: PeerId) -> DestinationId {
        self.table[id].destination
    }

    /// The LID that the peer was last heard from or sent to.
    pub fn lid(&self, id: PeerId) -> Option<Lid> {
        Some(self.table[id].lid).filter(|lid| lid.is_unicast())
    }

    pub fn address(&self, destinations: &Destinations, id: PeerId) -> LinkAddress {
        let Peer { flags, qpn, destination, .. } = self.table[id];
        LinkAddress { flags, qpn, gid: destinations.key(destination).1 }
    }

    pub fn set_flags(&mut self, id: PeerId, flags: u8) {
        self.table[id].flags = flags;
    }

    /// Where a packet for the peer goes. It also prepares [`Self::cached_recipient`].
    pub fn recipient(&mut self, destinations: &Destinations, id: PeerId) -> Recipient {
        let Peer { destination, qpn, .. } = self.table[id];
        if let Some(path) = destinations.path(destination) {
            self.list_sender(id, path.lid);
        }
        let (peer, shortcut) = (&mut self.table[id], destinations.shortcut(destination));
        (peer.is_recently_used, peer.shortcut) = (true, shortcut);
        Recipient { destination, qpn, shortcut }
    }

    /// The same without a look at the destination, which among thousands would miss the cache.
    #[inline(always)]
    pub fn cached_recipient(
        &mut self,
        transport: &Transport<impl Adapter>,
        id: PeerId,
    ) -> Option<Recipient> {
        let peer = &mut self.table[id];
        let handle = peer.shortcut.filter(|&handle| transport.is_current(handle))?;
        peer.is_recently_used = true;
        Some(Recipient { destination: peer.destination, qpn: peer.qpn, shortcut: Some(handle) })
    }

    /// The source MAC for a datagram without a GRH.
    #[inline(always)]
    pub fn mac_of_sender(&self, partition: PartitionId, lid: Lid, qpn: Qpn) -> MacAddress {
        let key = SenderKey::new(partition, lid, qpn);
        match self.senders.find(&self.table, &key, Peer::sender_key) {
            Some(id) => self.table[id].mac,
            None => MacAddress::for_unidentified(lid, qpn),
        }
    }

    /// Finds a peer or adds it, forgetting another if need be. Its MAC avoids any that `is_taken`.
    pub fn learn(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        (partition, address): (PartitionId, LinkAddress),
        is_taken: impl Fn(MacAddress) -> bool,
    ) -> Option<PeerId> {
        let mut candidates = (0..=u8::MAX).map(|attempt| MacAddress::for_peer(address, attempt));
        let mac = loop {
            let mac = candidates.next()?;
            match self.find(partition, mac) {
                Some(id) if self.address(destinations, id).same_interface(address) => {
                    return Some(id);
                }
                None if !is_taken(mac) => break mac,
                _ => {}
            }
        };
        if self.table.room() == 0 {
            let victim = self.table.victim(|peer| !core::mem::take(&mut peer.is_recently_used))?;
            self.list_sender(victim, Lid::default());
            destinations.release(cx, self.table.remove(victim).destination);
            cx.counters.peers_forgotten += 1;
        }
        self.table.insert(Peer {
            partition,
            mac,
            flags: address.flags,
            qpn: address.qpn,
            destination: destinations.acquire(partition, address.gid, cx.now)?,
            lid: Lid::default(),
            shortcut: None,
            is_recently_used: false,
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
