//! What a replay gives back.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ipoib_netstack::{Gid, PKey, Qpn};

use super::options::Side;

/// What became of a capture's records: `read` is `converted` plus all that are `skipped`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// The side that they entered the link from.
    pub from: Side,
    /// Whole records in the capture.
    pub read: u64,
    /// Records that came out on the other side.
    pub converted: u64,
    /// Packets that they came out as. Segmentation makes more, and reassembly fewer.
    pub written: u64,
    /// The other records, by reason, such as `not_ip`, `management` or `truncated`.
    pub skipped: BTreeMap<&'static str, u64>,
    /// The tags of the frames that were skipped as `unmapped_vlan`.
    pub unmapped_vlans: BTreeSet<u16>,
    /// Whether the capture ends in the middle of a record.
    pub is_cut_off: bool,
    /// The first record that looks damaged, and why. The reading went on, but may have lost records.
    pub damage: Option<String>,
    /// The tables that filled up, after which an address may have changed or a message been lost:
    /// `addresses`, `stations`, `groups`, `dhcp` or `connections`.
    pub full_tables: BTreeSet<&'static str>,
}

impl Summary {
    pub(super) fn new(from: Side) -> Self {
        Self {
            from,
            read: 0,
            converted: 0,
            written: 0,
            skipped: BTreeMap::new(),
            unmapped_vlans: BTreeSet::new(),
            is_cut_off: false,
            damage: None,
            full_tables: BTreeSet::new(),
        }
    }
}

/// A datagram that the link sent to the fabric.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Sent {
    /// The time of the record that caused it, since the Unix epoch.
    pub time: Duration,
    /// Its partition.
    pub pkey: PKey,
    /// The queue pair that stands for the frame's source MAC.
    pub source: Qpn,
    /// The one that stands for its destination MAC, or [`Qpn::MULTICAST`].
    pub destination: Qpn,
    /// The MGID, if it went to a group.
    pub group: Option<Gid>,
    /// IPoIB's four-byte header, then the ARP or IP packet.
    pub payload: Vec<u8>,
}

/// A frame that the link delivered to the host.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Delivered {
    /// The time of the record that completed it, since the Unix epoch.
    pub time: Duration,
    /// The frame, from its Ethernet header on.
    pub bytes: Vec<u8>,
}

/// All that came out of the link, in the capture's order.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Outcome {
    /// What Ethernet input became.
    pub sent: Vec<Sent>,
    /// What InfiniBand input became.
    pub delivered: Vec<Delivered>,
    /// The counts.
    pub summary: Summary,
}
