//! `struct virtio_net_hdr`, which precedes each frame on a TAP opened with `IFF_VNET_HDR`.
//!
//! Its integers are in the host's byte order, and its offsets count from the start of the frame.

use super::{array_at, emit_into, put};
use crate::DropReason;

/// The work that a frame's sender has left undone. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Offload {
    pub flags: u8,
    pub gso_type: u8,
    /// Only a hint: the kernel puts the length of the frame's linear part here.
    pub hdr_len: u16,
    /// The payload of each segment.
    pub gso_size: u16,
    pub csum_start: u16,
    /// Where the checksum goes, counted from `csum_start`.
    pub csum_offset: u16,
}

impl Offload {
    pub const LEN: usize = 10;

    /// The checksum field holds only the pseudo-header's sum.
    pub const NEEDS_CSUM: u8 = 1;
    pub const DATA_VALID: u8 = 2;

    pub const GSO_NONE: u8 = 0;
    pub const GSO_TCPV4: u8 = 1;
    pub const GSO_TCPV6: u8 = 4;
    pub const GSO_UDP_L4: u8 = 5;
    /// Added to a TCP type when the frame has CWR set.
    pub const GSO_ECN: u8 = 0x80;

    #[inline]
    pub fn parse(bytes: &[u8]) -> Result<Self, DropReason> {
        let bytes: &[u8; Self::LEN] = bytes.first_chunk().ok_or(DropReason::MalformedOffload)?;
        let field = |offset| u16::from_ne_bytes(array_at(bytes, offset));
        Ok(Self {
            flags: bytes[0],
            gso_type: bytes[1],
            hdr_len: field(2),
            gso_size: field(4),
            csum_start: field(6),
            csum_offset: field(8),
        })
    }

    /// Writes nothing if `out` is shorter than [`Self::LEN`].
    #[inline]
    pub fn emit(&self, out: &mut [u8]) {
        emit_into(out, &self.octets());
    }

    #[inline]
    pub fn octets(&self) -> [u8; Self::LEN] {
        let mut bytes = [self.flags, self.gso_type, 0, 0, 0, 0, 0, 0, 0, 0];
        put(&mut bytes, 2, &self.hdr_len.to_ne_bytes());
        put(&mut bytes, 4, &self.gso_size.to_ne_bytes());
        put(&mut bytes, 6, &self.csum_start.to_ne_bytes());
        put(&mut bytes, 8, &self.csum_offset.to_ne_bytes());
        bytes
    }

    #[inline]
    pub const fn needs_checksum(&self) -> bool {
        self.flags & Self::NEEDS_CSUM != 0
    }

    /// The start and the offset of a checksum that is still to be made, in the packet behind an
    /// Ethernet header of `header_len`.
    #[inline]
    pub fn checksum_behind(&self, header_len: usize) -> Result<Option<(usize, usize)>, DropReason> {
        if !self.needs_checksum() {
            return Ok(None);
        }
        let start = usize::from(self.csum_start).checked_sub(header_len);
        Ok(Some((start.ok_or(DropReason::MalformedOffload)?, self.csum_offset.into())))
    }

    /// `gso_type` without [`Self::GSO_ECN`].
    #[inline]
    pub const fn segmentation(&self) -> u8 {
        self.gso_type & !Self::GSO_ECN
    }
}
