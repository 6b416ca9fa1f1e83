//! The requests of one side's clients, remembered so that their replies can be converted.

use alloc::vec::Vec;
use core::cmp::Reverse;

use smoltcp::time::{Duration, Instant};

use super::client_id::ShortId;
use crate::MacAddress;
use crate::wire::dhcp::Fields;

/// By then a client that still wants a reply has asked again (RFC 2131 §4.1).
const LIFETIME: Duration = Duration::from_secs(65);

/// A request, as each side saw it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Transaction {
    pub partition: u8,
    /// The station or peer that sent it.
    pub sender: MacAddress,
    pub time: Instant,
    pub ethernet: Fields,
    pub infiniband: Fields,
    pub has_address: bool,
    pub is_answered: bool,
    /// A hash of the client identifier that the fabric saw.
    pub id_hash: Option<MacAddress>,
    /// That identifier. Empty if there was none, or one too long to keep. A reply then echoes none,
    /// which every client accepts.
    pub infiniband_id: ShortId,
    /// Likewise for the Ethernet side. None if the identifier crossed as it was.
    pub ethernet_id: Option<ShortId>,
}

impl Transaction {
    /// Whether a message in Ethernet form belongs to this.
    pub fn matches_ethernet(&self, partition: u8, fields: &Fields) -> bool {
        (self.ethernet.xid, self.partition) == (fields.xid, partition)
            && self.ethernet.hardware.mac() == fields.hardware.mac()
    }

    /// Whether a reply from the fabric may belong to this. Not every server echoes the identifier.
    pub fn matches_infiniband(&self, partition: u8, xid: u32, id_hash: Option<MacAddress>) -> bool {
        (self.infiniband.xid, self.partition) == (xid, partition)
            && (id_hash.is_none() || id_hash == self.id_hash)
    }

    pub fn is_recent(&self, now: Instant) -> bool {
        now < self.time + LIFETIME
    }
}

#[derive(Debug)]
struct Entry {
    /// How many later entries have the same sender. The highest marks the oldest entry of whoever
    /// holds most.
    rank: usize,
    serial: u64,
    transaction: Transaction,
}

#[derive(Debug)]
pub(super) struct Transactions {
    entries: Vec<Entry>,
    limit: usize,
    inserted: u64,
    has_overflowed: bool,
}

impl Transactions {
    pub fn new(limit: usize) -> Self {
        Self { entries: Vec::with_capacity(limit), limit, inserted: 0, has_overflowed: false }
    }

    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// Oldest first.
    pub fn in_order(&self) -> impl Iterator<Item = &Transaction> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_unstable_by_key(|entry| entry.serial);
        entries.into_iter().map(|entry| &entry.transaction)
    }

    pub fn any(&self, wanted: impl Fn(&Transaction) -> bool) -> bool {
        self.entries.iter().any(|entry| wanted(&entry.transaction))
    }

    /// The latest that is `wanted`.
    pub fn find(&mut self, wanted: impl Fn(&Transaction) -> bool) -> Option<&mut Transaction> {
        let found = self.entries.iter_mut().filter(|entry| wanted(&entry.transaction));
        found.max_by_key(|entry| entry.serial).map(|entry| &mut entry.transaction)
    }

    /// In place of the entry that it `supersedes`. Otherwise a full table gives up one that is no
    /// longer recent, or else the oldest of the sender that holds most, and returns it.
    pub fn insert(
        &mut self,
        transaction: Transaction,
        supersedes: impl Fn(&Transaction) -> bool,
    ) -> Option<Transaction> {
        let old = self.entries.iter().position(|entry| supersedes(&entry.transaction));
        let old = old.map(|index| self.entries.swap_remove(index));
        for Entry { rank, serial, transaction: other } in &mut self.entries {
            let was_before =
                |old: &Entry| old.transaction.sender == other.sender && *serial < old.serial;
            *rank += usize::from(other.sender == transaction.sender);
            *rank -= usize::from(old.as_ref().is_some_and(was_before));
        }
        let evicted = (self.entries.len() == self.limit).then(|| self.evict(transaction.time));
        self.inserted += 1;
        self.entries.push(Entry { rank: 0, serial: self.inserted, transaction });
        evicted.flatten()
    }

    /// It always takes a sender's oldest, so no other entry's rank changes.
    fn evict(&mut self, now: Instant) -> Option<Transaction> {
        let (index, _) = self.entries.iter().enumerate().max_by_key(|(_, entry)| {
            let Entry { rank, serial, transaction } = entry;
            let rank = if transaction.is_recent(now) { *rank } else { usize::MAX };
            (rank, rank == usize::MAX || transaction.is_answered, Reverse(*serial))
        })?;
        self.has_overflowed = true;
        Some(self.entries.swap_remove(index).transaction)
    }
}
