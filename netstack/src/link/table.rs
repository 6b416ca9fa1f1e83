//! Bounded tables that allocate only when they are made.

use alloc::vec::Vec;
use core::hash::{BuildHasher, Hash};
use core::marker::PhantomData;
use core::num::NonZeroU32;
use core::ops::{Deref, DerefMut, Index, IndexMut};

use foldhash::fast::FixedState;
use hashbrown::HashTable;

/// Names one entry of a table. A later entry in the same place has another generation.
pub struct Id<T> {
    index: u32,
    generation: NonZeroU32,
    tag: PhantomData<fn() -> T>,
}

impl<T> Id<T> {
    /// The entry's place, which is below the table's capacity.
    #[inline(always)]
    pub fn index(self) -> usize {
        self.index as usize
    }
}

impl<T> Clone for Id<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Id<T> {}

impl<T> PartialEq for Id<T> {
    fn eq(&self, other: &Self) -> bool {
        (self.index, self.generation) == (other.index, other.generation)
    }
}

struct Entry<V> {
    generation: NonZeroU32,
    value: Option<V>,
}

/// Entries found by [`Id`]. `T` tells its ids from those of other tables.
pub struct Slab<V, T = V> {
    entries: Vec<Entry<V>>,
    vacant: Vec<u32>,
    capacity: usize,
    /// Where the search for a victim goes on.
    hand: usize,
    tag: PhantomData<fn() -> T>,
}

impl<V, T> Slab<V, T> {
    pub fn new(capacity: usize) -> Self {
        let (entries, vacant) = (Vec::with_capacity(capacity), Vec::with_capacity(capacity));
        Self { entries, vacant, capacity, hand: 0, tag: PhantomData }
    }

    pub fn len(&self) -> usize {
        self.entries.len() - self.vacant.len()
    }

    /// How many more entries fit.
    pub fn room(&self) -> usize {
        self.capacity - self.len()
    }

    #[inline(always)]
    fn id_at(&self, index: usize) -> Id<T> {
        Id { index: index as u32, generation: self.entries[index].generation, tag: PhantomData }
    }

    #[inline(always)]
    fn value_at(&self, index: u32) -> &V {
        self.entries[index as usize].value.as_ref().expect("a live id")
    }

    pub fn insert(&mut self, value: V) -> Option<Id<T>> {
        if self.room() == 0 {
            return None;
        }
        let index = self.vacant.pop().map_or(self.entries.len(), |index| index as usize);
        match self.entries.get_mut(index) {
            Some(entry) => entry.value = Some(value),
            None => self.entries.push(Entry { generation: NonZeroU32::MIN, value: Some(value) }),
        }
        Some(self.id_at(index))
    }

    /// For an id that may have outlived its entry. Indexing is for ids that are known to be live,
    /// and checks the generation only in a debug build.
    #[inline(always)]
    pub fn get(&self, id: Id<T>) -> Option<&V> {
        let entry = self.entries.get(id.index())?;
        entry.value.as_ref().filter(|_| entry.generation == id.generation)
    }

    pub fn remove(&mut self, id: Id<T>) -> V {
        let entry = &mut self.entries[id.index()];
        let value = entry.value.take_if(|_| entry.generation == id.generation).expect("a live id");
        entry.generation = entry.generation.checked_add(1).unwrap_or(NonZeroU32::MIN);
        self.vacant.push(id.index);
        value
    }

    pub fn iter(&self) -> impl Iterator<Item = (Id<T>, &V)> {
        let entries = self.entries.iter().enumerate();
        entries.filter_map(|(index, entry)| Some((self.id_at(index), entry.value.as_ref()?)))
    }

    pub fn values(&self) -> impl Iterator<Item = &V> {
        self.iter().map(|(_, value)| value)
    }

    pub fn values_mut(&mut self) -> impl Iterator<Item = &mut V> {
        self.entries.iter_mut().filter_map(|entry| entry.value.as_mut())
    }

    /// The next entry, going round, that `is_spare` accepts. Each is offered up to twice, so the
    /// closure can give a second chance.
    pub fn victim(&mut self, mut is_spare: impl FnMut(&mut V) -> bool) -> Option<Id<T>> {
        let len = self.entries.len();
        (0..2 * len).find_map(|_| {
            self.hand = (self.hand + 1) % len;
            let spare = self.entries[self.hand].value.as_mut().is_some_and(&mut is_spare);
            spare.then(|| self.id_at(self.hand))
        })
    }
}

impl<V, T> Index<Id<T>> for Slab<V, T> {
    type Output = V;

    #[inline(always)]
    fn index(&self, id: Id<T>) -> &V {
        debug_assert!(self.get(id).is_some());
        self.value_at(id.index)
    }
}

impl<V, T> IndexMut<Id<T>> for Slab<V, T> {
    #[inline(always)]
    fn index_mut(&mut self, id: Id<T>) -> &mut V {
        debug_assert!(self.get(id).is_some());
        self.entries[id.index()].value.as_mut().expect("a live id")
    }
}

/// Walks a slab without borrowing it, so that entries can be changed or removed on the way.
#[derive(Default)]
pub struct Cursor(usize);

impl Cursor {
    pub fn next<V, T>(&mut self, slab: &Slab<V, T>, wanted: impl Fn(&V) -> bool) -> Option<Id<T>> {
        let mut rest = slab.entries.get(self.0..)?.iter();
        self.0 += rest.position(|entry| entry.value.as_ref().is_some_and(&wanted))? + 1;
        Some(slab.id_at(self.0 - 1))
    }
}

/// An entry that holds its own key, which only [`Table::rekey`] changes while it is in a table.
pub trait Keyed {
    type Key: Hash + Eq;

    fn key(&self) -> Self::Key;
}

/// Finds a slab's entries by a key that each holds. It stores only their places, so that it stays
/// in the processor's cache with thousands of entries.
pub struct Lookup {
    indexes: HashTable<u32>,
    hasher: FixedState,
}

impl Lookup {
    /// At half load or less, hashbrown clears its tombstones in place and never reallocates.
    pub fn new(capacity: usize, seed: u64) -> Self {
        let indexes = HashTable::with_capacity(2 * (capacity + 1));
        Self { indexes, hasher: FixedState::with_seed(seed) }
    }

    #[inline(always)]
    pub fn find<V, T, K: Hash + Eq>(
        &self,
        slab: &Slab<V, T>,
        key: &K,
        key_of: impl Fn(&V) -> K,
    ) -> Option<Id<T>> {
        let has_key = |&index: &u32| key_of(slab.value_at(index)) == *key;
        Some(slab.id_at(*self.indexes.find(self.hasher.hash_one(key), has_key)? as usize))
    }

    /// No listed entry may have the same key.
    pub fn insert<V, T, K: Hash>(&mut self, slab: &Slab<V, T>, id: Id<T>, key_of: fn(&V) -> K) {
        let hash = |&index: &u32| self.hasher.hash_one(key_of(slab.value_at(index)));
        self.indexes.insert_unique(hash(&id.index), id.index, hash);
    }

    pub fn remove<T>(&mut self, id: Id<T>, key: &impl Hash) {
        let is_it = |&index: &u32| index == id.index;
        if let Ok(entry) = self.indexes.find_entry(self.hasher.hash_one(key), is_it) {
            entry.remove();
        }
    }
}

/// Entries found by [`Id`] or by key.
pub struct Table<V, T = V> {
    slab: Slab<V, T>,
    lookup: Lookup,
}

impl<V: Keyed, T> Table<V, T> {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self { slab: Slab::new(capacity), lookup: Lookup::new(capacity, seed) }
    }

    #[inline(always)]
    pub fn find(&self, key: V::Key) -> Option<Id<T>> {
        self.lookup.find(&self.slab, &key, V::key)
    }

    /// `None` if the table is full or has the key already.
    pub fn insert(&mut self, value: V) -> Option<Id<T>> {
        if self.find(value.key()).is_some() {
            return None;
        }
        let id = self.slab.insert(value)?;
        self.lookup.insert(&self.slab, id, V::key);
        Some(id)
    }

    /// Changes an entry's key to one that no other has.
    pub fn rekey(&mut self, id: Id<T>, change: impl FnOnce(&mut V)) {
        self.lookup.remove(id, &self.slab[id].key());
        change(&mut self.slab[id]);
        self.lookup.insert(&self.slab, id, V::key);
    }

    pub fn remove(&mut self, id: Id<T>) -> V {
        let value = self.slab.remove(id);
        self.lookup.remove(id, &value.key());
        value
    }
}

impl<V, T> Deref for Table<V, T> {
    type Target = Slab<V, T>;

    fn deref(&self) -> &Slab<V, T> {
        &self.slab
    }
}

/// For changing entries. The table's own `insert` and `remove` hide the slab's.
impl<V, T> DerefMut for Table<V, T> {
    fn deref_mut(&mut self) -> &mut Slab<V, T> {
        &mut self.slab
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl<T> core::fmt::Debug for Id<T> {
        fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
            write!(f, "{}v{}", self.index, self.generation)
        }
    }

    impl Keyed for u32 {
        type Key = u32;

        fn key(&self) -> u32 {
            *self
        }
    }

    #[test]
    fn churn_neither_overfills_nor_reallocates_a_table() {
        let mut table = Table::<u32>::new(100, 7);
        let allocated = table.lookup.indexes.allocation_size();
        for key in 0..100_000 {
            if table.room() == 0 {
                assert!(table.insert(key).is_none());
                let victim = table.victim(|_| true).unwrap();
                table.remove(victim);
            }
            let id = table.insert(key).unwrap();
            assert!(table.find(key) == Some(id));
        }
        assert_eq!((table.len(), table.lookup.indexes.len()), (100, 100));
        assert_eq!(table.lookup.indexes.allocation_size(), allocated);
    }

    #[test]
    fn an_id_does_not_name_the_next_entry_in_its_place() {
        let mut slab = Slab::<char>::new(1);
        let old = slab.insert('a').unwrap();
        slab.remove(old);
        let new = slab.insert('b').unwrap();
        assert_eq!(old.index(), new.index());
        assert_eq!((slab.get(old), slab.get(new)), (None, Some(&'b')));
    }
}
