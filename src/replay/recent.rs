//! The bounded maps in which replay remembers addresses.

use std::hash::Hash;
use std::num::NonZeroUsize;

use foldhash::fast::FixedState;
use lru::LruCache;

/// The most keys in one map. It fills a hash table of 32,768 buckets exactly.
const CAPACITY: NonZeroUsize = NonZeroUsize::new(28_672).unwrap();

/// When full, it forgets the key that was used longest ago.
pub(super) type Recent<K, V> = LruCache<K, V, FixedState>;

pub(super) fn recent<K: Eq + Hash, V>() -> Recent<K, V> {
    LruCache::with_hasher(CAPACITY, FixedState::default())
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
