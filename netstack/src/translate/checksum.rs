//! The Internet checksum (RFC 1071). Every sum of packet data goes through here.
//!
//! Sums are in ones' complement and not yet inverted. Two of them [`add`] up to the sum of the whole
//! only if the first covers an even number of bytes.

use core::net::IpAddr;

use smoltcp::wire::checksum;

use crate::wire::ip::v4;
use crate::wire::put_u16;

/// What data sums to when the checksum in it is right.
pub const VALID: u16 = 0xffff;

/// smoltcp's vectorised loop has a 32-bit accumulator, which this many bytes cannot overflow.
const BLOCK: usize = 1 << 16;

#[inline]
pub fn sum(bytes: &[u8]) -> u16 {
    bytes.chunks(BLOCK).fold(0, |total, block| add(total, checksum::data(block)))
}

/// Copies as much as both slices hold, and sums the copy.
#[inline]
pub fn copy_and_sum(to: &mut [u8], from: &[u8]) -> u16 {
    let len = to.len().min(from.len());
    to[..len].copy_from_slice(&from[..len]);
    sum(&to[..len])
}

#[inline]
pub const fn add(a: u16, b: u16) -> u16 {
    let (total, carry) = a.overflowing_add(b);
    total + carry as u16
}

/// The sum of the pseudo-header of a transport message of `len` bytes.
#[inline]
pub fn pseudo_header(source: IpAddr, destination: IpAddr, protocol: u8, len: usize) -> u16 {
    let address = |address| match address {
        IpAddr::V4(address) => checksum::data(&address.octets()),
        IpAddr::V6(address) => checksum::data(&address.octets()),
    };
    let len = add((len >> 16) as u16, len as u16);
    add(add(address(source), address(destination)), add(protocol.into(), len))
}

/// UDP sends a checksum of 0 as ffff, because 0 says that there is none.
#[inline]
pub(crate) const fn for_udp(checksum: u16) -> u16 {
    if checksum == 0 { 0xffff } else { checksum }
}

/// Sets the checksum at `field` so that `message` and `pseudo_header` sum to `total`, and returns it.
/// Given what they summed to before a change, this keeps a right checksum right and a wrong one wrong.
#[inline]
pub(crate) fn set(message: &mut [u8], field: usize, pseudo_header: u16, total: u16) -> u16 {
    put_u16(message, field, 0);
    let checksum = !add(add(pseudo_header, sum(message)), !total);
    put_u16(message, field, checksum);
    checksum
}

/// Gives an IPv4 header its right checksum.
#[inline]
pub(crate) fn set_ipv4(header: &mut [u8]) {
    set(header, v4::CHECKSUM, 0, VALID);
}
