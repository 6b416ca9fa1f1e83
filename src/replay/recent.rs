//! The bounded maps in which replay remembers addresses.

use std::hash::Hash;
use std::num::NonZeroUsize;

use foldhash::fast::FixedState;
use lru::LruCache;

use super::tables::ADDRESSES;

const CAPACITY: NonZeroUsize = NonZeroUsize::new(ADDRESSES.limit).unwrap();

/// When full, it forgets the key that was used longest ago.
pub(super) type Recent<K, V> = LruCache<K, V, FixedState>;

pub(super) fn recent<K: Eq + Hash, V>() -> Recent<K, V> {
    LruCache::with_hasher(CAPACITY, FixedState::default())
}

pub(super) fn is_full<K: Eq + Hash, V>(map: &Recent<K, V>) -> bool {
    map.len() == CAPACITY.get()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_use_outlives_any_number_of_others() {
        let mut map = recent();
        map.put(0, 'a');
        for key in 1..3 * CAPACITY.get() {
            map.put(key, 'b');
            assert_eq!(map.get(&0), Some(&'a'));
        }
        assert_eq!(map.get(&1), None);
        assert_eq!(map.len(), CAPACITY.get());
    }
}
