//! One record of a capture, and the big-endian fields in it.

use std::fmt;
use std::time::Duration;

use super::skip::Skip;

/// The longest record accepted: twice the largest frame of BIG TCP.
pub const MAX_RECORD_LEN: usize = 1 << 20;

/// One captured packet.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// Since the Unix epoch.
    pub time: Duration,
    pub link_type: LinkType,
    pub bytes: &'a [u8],
    /// Whether the snap length cut the packet short.
    pub is_cut: bool,
}

/// What a capture's records hold, as tcpdump.org numbers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LinkType(pub u16);

impl LinkType {
    pub const BSD_LOOPBACK: Self = Self(0);
    pub const ETHERNET: Self = Self(1);
    /// Raw IP as older files number it: the value of `DLT_RAW` on most systems.
    pub const DLT_RAW: Self = Self(12);
    /// The same, from OpenBSD.
    pub const DLT_RAW_OPENBSD: Self = Self(14);
    pub const RAW: Self = Self(101);
    pub const LINUX_COOKED: Self = Self(113);
    pub const ERF: Self = Self(197);
    pub const IPV4: Self = Self(228);
    pub const IPV6: Self = Self(229);
    pub const IPOIB: Self = Self(242);
    pub const INFINIBAND: Self = Self(247);
    pub const LINUX_COOKED_2: Self = Self(276);

    /// Whether each record starts with an IP header.
    pub fn is_raw_ip(self) -> bool {
        matches!(self, Self::RAW | Self::IPV4 | Self::IPV6 | Self::DLT_RAW | Self::DLT_RAW_OPENBSD)
    }
}

impl fmt::Display for LinkType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match pcap_file::DataLink::from(u32::from(self.0)) {
            pcap_file::DataLink::Unknown(_) => write!(f, "link type {}", self.0),
            name => write!(f, "link type {} ({name:?})", self.0),
        }
    }
}

/// The `N` bytes at `offset`, if the record is that long.
pub(crate) fn array_at<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N], Skip> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Skip::TRUNCATED)
}

pub(crate) fn u16_at(bytes: &[u8], offset: usize) -> Result<u16, Skip> {
    array_at(bytes, offset).map(u16::from_be_bytes)
}

pub(crate) fn u32_at(bytes: &[u8], offset: usize) -> Result<u32, Skip> {
    array_at(bytes, offset).map(u32::from_be_bytes)
}
