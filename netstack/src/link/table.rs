//! Bounded tables that allocate only when they are made.

use alloc::vec::Vec;
use core::hash::Hash;
use core::marker::PhantomData;
use core::ops::{Deref, Index, IndexMut};

use foldhash::fast::FixedState;

/// A hash map for [`bounded_map`] to make.
pub type Map<K, V> = hashbrown::HashMap<K, V, FixedState>;

/// A map that never reallocates below `capacity` entries: at half load or less, hashbrown clears
/// its tombstones in place.
pub fn bounded_map<K, V>(capacity: usize, seed: u64) -> Map<K, V> {
    Map::with_capacity_and_hasher(2 * (capacity + 1), FixedState::with_seed(seed))
}

/// Names an entry until it is removed. Whoever removes an entry first clears the ids that name it.
pub struct Id<V>(u32, PhantomData<fn() -> V>);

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
    vacant: Vec<u32>,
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
        let index = self.vacant.pop().unwrap_or_else(|| {
            self.entries.push(None);
            self.entries.len() as u32 - 1
        });
        self.entries[index as usize] = Some(value);
        Some(Id(index, PhantomData))
    }

    pub fn remove(&mut self, id: Id<V>) -> V {
        self.vacant.push(id.0);
        self.entries[id.0 as usize].take().expect("a live id")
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
            spare.then_some(Id(self.hand as u32, PhantomData))
        })
    }
}

impl<V> Index<Id<V>> for Slab<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: Id<V>) -> &V {
        self.entries[id.0 as usize].as_ref().expect("a live id")
    }
}

impl<V> IndexMut<Id<V>> for Slab<V> {
    #[inline]
    fn index_mut(&mut self, id: Id<V>) -> &mut V {
        self.entries[id.0 as usize].as_mut().expect("a live id")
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
        Some(Id(index as u32, PhantomData))
    }
}

/// An entry that holds its own key, which does not change while it is in a table.
pub trait Keyed {
    type Key: Hash + Eq;

    fn key(&self) -> Self::Key;
}

/// A [`Slab`] whose entries are also found by key.
pub struct Table<V: Keyed> {
    slab: Slab<V>,
    ids: Map<V::Key, Id<V>>,
}

impl<V: Keyed> Table<V> {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self { slab: Slab::new(capacity), ids: bounded_map(capacity, seed) }
    }

    #[inline]
    pub fn find(&self, key: V::Key) -> Option<Id<V>> {
        self.ids.get(&key).copied()
    }

    /// `None` if the table is full or has the key already.
    pub fn insert(&mut self, value: V) -> Option<Id<V>> {
        let hashbrown::hash_map::Entry::Vacant(entry) = self.ids.entry(value.key()) else {
            return None;
        };
        Some(*entry.insert(self.slab.insert(value)?))
    }

    pub fn remove(&mut self, id: Id<V>) -> V {
        let value = self.slab.remove(id);
        self.ids.remove(&value.key());
        value
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.slab.values_mut()
    }

    pub fn victim(&mut self, is_spare: impl FnMut(&mut V) -> bool) -> Option<Id<V>> {
        self.slab.victim(is_spare)
    }
}

impl<V: Keyed> Deref for Table<V> {
    type Target = Slab<V>;

    fn deref(&self) -> &Slab<V> {
        &self.slab
    }
}

impl<V: Keyed> Index<Id<V>> for Table<V> {
    type Output = V;

    #[inline]
    fn index(&self, id: Id<V>) -> &V {
        &self.slab[id]
    }
}

impl<V: Keyed> IndexMut<Id<V>> for Table<V> {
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
        let allocated = table.ids.allocation_size();
        for key in 0..100_000 {
            if table.room() == 0 {
                assert!(table.insert(key).is_none());
                let victim = table.victim(|_| true).unwrap();
                table.remove(victim);
            }
            let id = table.insert(key).unwrap();
            assert!(table.find(key) == Some(id));
        }
        assert_eq!((table.len(), table.ids.len()), (100, 100));
        assert_eq!(table.ids.allocation_size(), allocated);
    }
}
