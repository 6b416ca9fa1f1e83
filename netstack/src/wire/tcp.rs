//! The fields of a TCP header that splitting and coalescing touch (RFC 9293 §3.1).

/// Without options.
pub const HEADER_LEN: usize = 20;

pub const SEQUENCE: usize = 4;
pub const FLAGS: usize = 13;
pub const CHECKSUM: usize = 16;
pub const URGENT_POINTER: usize = 18;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const PSH: u8 = 0x08;
pub const ACK: u8 = 0x10;
pub const URG: u8 = 0x20;
pub const ECE: u8 = 0x40;
pub const CWR: u8 = 0x80;

/// The length of the header that `segment` starts with, if it is all there.
#[inline]
pub fn header_len(segment: &[u8]) -> Option<usize> {
    etherparse::TcpHeaderSlice::from_slice(segment).ok().map(|header| header.slice().len())
}
