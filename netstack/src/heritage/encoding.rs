//! The stored form of a heritage's values, and of the counters.

use alloc::format;
use alloc::string::String;
use alloc::vec::Vec;
use core::fmt;
use core::marker::PhantomData;

use serde::de::{Error, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::{Hex, List, Version};
use crate::{Counters, DropReason};

/// It rises only if a field changes its meaning, so a later one is refused.
const VERSION: u32 = 1;

impl Serialize for Version {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        VERSION.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Version {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match u32::deserialize(deserializer)? {
            ..=VERSION => Ok(Self),
            later => Err(D::Error::custom(format_args!("version {later} is of a later release"))),
        }
    }
}

impl<const N: usize> Serialize for Hex<N> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<const N: usize> fmt::Display for Hex<N> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl<'de, const N: usize> Deserialize<'de> for Hex<N> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (text, mut bytes) = (String::deserialize(deserializer)?, [0; N]);
        if text.len() != 2 * N || !text.bytes().all(|digit| digit.is_ascii_hexdigit()) {
            return Err(D::Error::custom(format_args!("expected {} hex digits", 2 * N)));
        }
        for (index, byte) in bytes.iter_mut().enumerate() {
            *byte = u8::from_str_radix(&text[2 * index..][..2], 16).map_err(D::Error::custom)?;
        }
        Ok(Self(bytes))
    }
}

struct Records<T>(PhantomData<T>);

impl<'de, T: Deserialize<'de>> Visitor<'de> for Records<T> {
    type Value = List<T>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut input: A) -> Result<List<T>, A::Error> {
        let mut records = Vec::new();
        while records.len() < List::<T>::LONGEST {
            let Some(record) = input.next_element()? else { return Ok(List(records)) };
            records.push(record);
        }
        while input.next_element::<IgnoredAny>()?.is_some() {}
        Ok(List(records))
    }
}

impl<'de, T: Deserialize<'de>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Records(PhantomData))
    }
}

const DROPPED: &str = "dropped_";

/// One map, by name. The names of drops begin with `dropped_`.
impl Serialize for Counters {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let totals = self.totals().map(|(name, _, count)| (name.into(), count));
        let drops = self.drops().map(|(reason, count)| (format!("{DROPPED}{reason}"), count));
        serializer.collect_map(totals.chain(drops))
    }
}

struct Counts;

impl<'de> Visitor<'de> for Counts {
    type Value = Counters;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("counts by name")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut input: A) -> Result<Counters, A::Error> {
        let mut counters = Counters::default();
        while let Some(name) = input.next_key::<String>()? {
            let place = match name.strip_prefix(DROPPED) {
                None => counters.totals().position(|(known, ..)| known == name),
                Some(name) => (DropReason::ALL.iter().position(|known| known.name() == name))
                    .map(|place| counters.totals().count() + place),
            };
            match place.and_then(|place| counters.counts_mut().nth(place)) {
                Some(count) => *count = input.next_value::<u64>()?,
                None => _ = input.next_value::<IgnoredAny>()?,
            }
        }
        Ok(counters)
    }
}

/// A name that this release does not know is passed over.
impl<'de> Deserialize<'de> for Counters {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Counts)
    }
}
