//! Bounded tables that allocate only when they are made.

use alloc::vec::Vec;
use core::hash::{BuildHasher, Hash};
use core::marker::PhantomData;
use core::num::NonZeroU32;
use core::ops::{Deref, Index, IndexMut};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

/// Names an entry until it is removed. Whoever removes an entry first clears the ids that name it.
pub struct Id<V>(NonZeroU32, PhantomData<fn() -> V>);

impl<V> Id<V> {
    fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32), PhantomData)
    }

    #[inline(always)]
    fn index(self) -> usize {
        self.0.get() as usize - 1
    }
}

impl<V> Clone for Id<V> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<V> Copy for Id<V> {}

impl<V> PartialEq for Id<V> {
    fn eq(&self, other: &Self) -> bool {
        self.0 == other.0
    }
}

/// Entries found by [`Id`].
pub struct Slab<V> {
    entries: Vec<Option<V>>,
    vacant: Vec<Id<V>>,
    capacity: usize,
    /// Where the search for a victim goes on.
    hand: usize,
}

impl<V> Slab<V> {
    pub fn new(capacity: usize) -> Self {
        let (entries, vacant) = (Vec::with_capacity(capacity), Vec::with_capacity(capacity));
        Self { entries, vacant, capacity, hand: 0 }
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    /// How many more entries fit.
    pub fn room(&self) -> usize {
        self.capacity - self.len()
    }

    pub fn insert(&mut self, value: V) -> Option<Id<V>> {
        if self.room() == 0 {
            return None;
        }
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            Id::new(self.entries.len() - 1)
        });
        self.entries[id.index()] = Some(value);
        Some(id)
    }

    /// For an id that may have outlived its entry: this may be nothing, or another entry.
    #[inline(always)]
    pub fn get(&self, id: Id<V>) -> Option<&V> {
        self.entries.get(id.index())?.as_ref()
    }

    pub fn remove(&mut self, id: Id<V>) -> V {
        self.vacant.push(id);
        self.entries[id.index()].take().expect("a live id")
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.entries.iter().flatten()
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().flatten()
    }

    /// The next entry, going round, that `is_spare` accepts. Each is offered up to twice, so the
    /// closure can give a second chance.
    pub fn victim(&mut self, mut is_spare: impl FnMut(&mut V) -> bool) -> Option<Id<V>> {
        let len = self.entries.len();
        (0..2 * len).find_map(|_| {
            self.hand = (self.hand + 1) % len;
            let spare = self.entries[self.hand].as_mut().is_some_and(&mut is_spare);
            spare.then_some(Id::new(self.hand))
        })
    }
}

impl<V> Index<Id<V>> for Slab<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: Id<V>) -> &V {
        self.entries[id.index()].as_ref().expect("a live id")
    }
}

impl<V> IndexMut<Id<V>> for Slab<V> {
    #[inline]
    fn index_mut(&mut self, id: Id<V>) -> &mut V {
        self.entries[id.index()].as_mut().expect("a live id")
    }
}

/// Walks a slab without borrowing it, so that entries can be changed or removed on the way.
#[derive(Default)]
pub struct Cursor(usize);

impl Cursor {
    pub fn next<V>(&mut self, slab: &Slab<V>, wanted: impl Fn(&V) -> bool) -> Option<Id<V>> {
        let rest = slab.entries.get(self.0..)?;
        let index = self.0 + rest.iter().position(|entry| entry.as_ref().is_some_and(&wanted))?;
        self.0 = index + 1;
        Some(Id::new(index))
    }
}

/// An entry that holds its own key, which does not change while it is in a table.
pub trait Keyed {
    type Key: Hash + Eq;

    fn key(&self) -> Self::Key;
}

/// Finds a slab's entries by a key that each holds. It stores only their ids, so that it stays in
/// the processor's cache with thousands of entries.
pub struct Lookup<V> {
    ids: HashTable<Id<V>>,
    hasher: FixedState,
}

impl<V> Lookup<V> {
    /// At half load or less, hashbrown clears its tombstones in place and never reallocates.
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self {
            ids: HashTable::with_capacity(2 * (capacity + 1)),
            hasher: FixedState::with_seed(seed),
        }
    }

    #[inline(always)]
    pub fn find<K: Hash + Eq>(&self, key: &K, key_of: impl Fn(Id<V>) -> K) -> Option<Id<V>> {
        self.ids.find(self.hasher.hash_one(key), |&id| key_of(id) == *key).copied()
    }

    /// No listed entry has the same key.
    pub fn insert<K: Hash>(&mut self, id: Id<V>, key_of: impl Fn(Id<V>) -> K) {
        let hash = |&id: &Id<V>| self.hasher.hash_one(key_of(id));
        self.ids.insert_unique(hash(&id), id, hash);
    }

    pub fn remove<K: Hash>(&mut self, id: Id<V>, key: &K) {
        if let Ok(entry) = self.ids.find_entry(self.hasher.hash_one(key), |&other| other == id) {
            entry.remove();
        }
    }
}

/// A [`Slab`] whose entries are also found by key.
pub struct Table<V> {
    slab: Slab<V>,
    lookup: Lookup<V>,
}

impl<V: Keyed> Table<V> {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self { slab: Slab::new(capacity), lookup: Lookup::new(capacity, seed) }
    }

    #[inline(always)]
    pub fn find(&self, key: V::Key) -> Option<Id<V>> {
        self.lookup.find(&key, |id| self.slab[id].key())
    }

    /// `None` if the table is full or has the key already.
    pub fn insert(&mut self, value: V) -> Option<Id<V>> {
        if self.find(value.key()).is_some() {
            return None;
        }
        let id = self.slab.insert(value)?;
        self.lookup.insert(id, |id| self.slab[id].key());
        Some(id)
    }

    pub fn remove(&mut self, id: Id<V>) -> V {
        let value = self.slab.remove(id);
        self.lookup.remove(id, &value.key());
        value
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.slab.values_mut()
    }

    pub fn victim(&mut self, is_spare: impl FnMut(&mut V) -> bool) -> Option<Id<V>> {
        self.slab.victim(is_spare)
    }
}

impl<V> Deref for Table<V> {
    type Target = Slab<V>;

    fn deref(&self) -> &Slab<V> {
        &self.slab
    }
}

impl<V> Index<Id<V>> for Table<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: Id<V>) -> &V {
        &self.slab[id]
    }
}

impl<V> IndexMut<Id<V>> for Table<V> {
    #[inline]
    fn index_mut(&mut self, id: Id<V>) -> &mut V {
        &mut self.slab[id]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Keyed for u32 {
        type Key = u32;

        fn key(&self) -> u32 {
            *self
        }
    }

    #[test]
    fn churn_neither_overfills_nor_reallocates_a_table() {
        let mut table = Table::new(100, 7);
        let allocated = table.lookup.ids.allocation_size();
        for key in 0..100_000 {
            if table.room() == 0 {
                assert!(table.insert(key).is_none());
                let victim = table.victim(|_| true).unwrap();
                table.remove(victim);
            }
            let id = table.insert(key).unwrap();
            assert!(table.find(key) == Some(id));
        }
        assert_eq!((table.len(), table.lookup.ids.len()), (100, 100));
        assert_eq!(table.lookup.ids.allocation_size(), allocated);
    }
}
