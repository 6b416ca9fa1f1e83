//! The names by which one part of a link refers to what another owns.

use super::table::Id;
use crate::MacAddress;

/// A partition's place in the configuration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PartitionId(pub u8);

impl PartitionId {
    pub const UNTAGGED: Self = Self(0);

    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(|index| Self(index as u8))
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

pub enum StationTag {}
/// A MAC on the Ethernet side, in one partition.
pub type StationId = Id<StationTag>;

pub enum DestinationTag {}
/// A GID that datagrams go to, a port's or a group's, in one partition.
pub type DestinationId = Id<DestinationTag>;

/// A partition and an Ethernet address in one word, which hashes in one step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MacKey(u64);

impl MacKey {
    #[inline]
    pub fn new(partition: PartitionId, mac: MacAddress) -> Self {
        let [a, b, c, d, e, f] = mac.octets();
        let (low, high) = (u32::from_le_bytes([a, b, c, d]), u16::from_le_bytes([e, f]));
        Self(u64::from(low) | u64::from(high) << 32 | u64::from(partition.0) << 48)
    }
}
