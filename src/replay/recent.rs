//! A map that forgets what has not been used for a long time.

use std::collections::HashMap;
use std::hash::Hash;

use foldhash::fast::FixedState;

/// Fills a hash table of 16,384 buckets exactly.
const GENERATION: usize = 14_336;

/// Keeps at least the latest [`GENERATION`] keys used, and at most twice as many.
pub(super) struct Recent<K, V> {
    young: HashMap<K, V, FixedState>,
    old: HashMap<K, V, FixedState>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { young: HashMap::default(), old: HashMap::default() }
    }
}

impl<K: Copy + Eq + Hash, V: Copy> Recent<K, V> {
    pub fn get(&mut self, key: K) -> Option<V> {
        self.young.get(&key).copied().or_else(|| {
            let value = self.old.remove(&key)?;
            self.insert(key, value);
            Some(value)
        })
    }

    pub fn insert(&mut self, key: K, value: V) {
        if self.young.len() == GENERATION && !self.young.contains_key(&key) {
            std::mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(key, value);
    }

    pub fn remove(&mut self, key: K) -> Option<V> {
        let old = self.old.remove(&key);
        self.young.remove(&key).or(old)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_in_use_outlives_any_number_of_others() {
        let mut map = Recent::default();
        map.insert(0, 'a');
        for key in 1..5 * GENERATION {
            map.insert(key, 'b');
            assert_eq!(map.get(0), Some('a'));
        }
        assert_eq!(map.get(1), None);
        assert!(map.young.len() + map.old.len() <= 2 * GENERATION);
    }
}
