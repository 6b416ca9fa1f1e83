//! A table that the stations share. When it is full, room comes from whoever holds most.

use alloc::boxed::Box;
use core::ops::{Deref, DerefMut};

use crate::link::table::{Id, Keyed, Slab, Table};

/// An entry that counts against one holder, which does not change while it is in the table.
pub trait Held: Keyed {
    fn holder(&self) -> usize;
}

pub struct Shared<V> {
    table: Table<V>,
    /// By holder.
    counts: Box<[u32]>,
}

impl<V: Held> Shared<V> {
    pub fn new(capacity: usize, holders: usize, seed: u64) -> Self {
        Self { table: Table::new(capacity, seed), counts: alloc::vec![0; holders].into() }
    }

    pub fn find(&self, key: V::Key) -> Option<Id<V>> {
        self.table.find(key)
    }

    pub fn count(&self, holder: usize) -> u32 {
        self.counts[holder]
    }

    /// How many entries the largest holder has. `asker` is looked at first, so that a holder that
    /// floods a full table causes no search.
    pub fn most(&self, asker: usize) -> u32 {
        match self.counts[asker] {
            own if 2 * own as usize >= self.table.len() => own,
            _ => self.counts.iter().copied().max().unwrap_or_default(),
        }
    }

    /// An entry that `is_spare` accepts, of a holder that has at least `count`.
    pub fn victim(&mut self, count: u32, is_spare: impl Fn(&V) -> bool) -> Option<Id<V>> {
        self.table.victim(|entry| self.counts[entry.holder()] >= count && is_spare(entry))
    }

    pub fn insert(&mut self, entry: V) -> Option<Id<V>> {
        let holder = entry.holder();
        self.table.insert(entry).inspect(|_| self.counts[holder] += 1)
    }

    pub fn remove(&mut self, id: Id<V>) {
        self.counts[self.table.remove(id).holder()] -= 1;
    }
}

impl<V> Deref for Shared<V> {
    type Target = Slab<V>;

    fn deref(&self) -> &Slab<V> {
        &self.table
    }
}

impl<V> DerefMut for Shared<V> {
    fn deref_mut(&mut self) -> &mut Slab<V> {
        &mut self.table
    }
}
