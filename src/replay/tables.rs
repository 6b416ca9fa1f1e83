//! The limits of what a replay remembers.

use crate::capture::reassembly::MAX_UNFINISHED;

pub(crate) struct Table {
    /// What the summary calls it, which is stable.
    pub name: &'static str,
    pub limit: usize,
}

/// Each of replay's own maps. The limit fills a hash table of 32,768 buckets exactly.
pub(crate) const ADDRESSES: Table = Table { name: "addresses", limit: 28_672 };
/// For Ethernet input. It is large because two stations whose MACs hash alike get different QPNs
/// only while both are in the table.
pub(crate) const STATIONS: Table = Table { name: "stations", limit: 16_384 };
pub(crate) const GROUPS: Table = Table { name: "groups", limit: 16_384 };
/// The link searches it from end to end, so a larger one would slow every DHCP message.
pub(crate) const DHCP: Table = Table { name: "dhcp", limit: 1024 };
pub(crate) const CONNECTIONS: Table = Table { name: "connections", limit: MAX_UNFINISHED };
