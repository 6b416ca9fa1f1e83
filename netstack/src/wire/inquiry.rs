//! What one instance of this driver asks the others about a MAC, and their answer.
//!
//! Both follow an ARP packet with an experimental operation (RFC 5494 §3), whose IP addresses are
//! zero. Every other stack ignores that in silence, where it would count an unknown EtherType.
//!
//! | Bytes | Field |
//! |---|---|
//! | 4 | `move` |
//! | 1 | The version, 1. Bytes after the lists are ignored, so additions need no other. |
//! | 3 | How many P_Keys, IP addresses and link addresses follow. A question has none. |
//! | 6 | The MAC of the guest for whose sake it is asked |
//! | 6 | The MAC that is asked about |
//! | 2, 16 and 20 each | The three lists. IPv4 addresses are mapped (RFC 4291 §2.5.5.2). |

use core::net::{IpAddr, Ipv6Addr};

use super::{array_at, emit_into, put, u16_at};
use crate::{LinkAddress, MacAddress, PKey};

pub const QUESTION: u16 = 24;
pub const ANSWER: u16 = 25;

const PREFIX: &[u8; 5] = b"move\x01";
const COUNTS: usize = PREFIX.len();
const HEADER_LEN: usize = 20;
/// The size of an entry in each list.
const SIZES: [usize; 3] = [2, 16, LinkAddress::LEN];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Subject {
    pub guest: MacAddress,
    /// The guest's own, if it is new, or one that it sends to.
    pub sought: MacAddress,
}

pub struct Inquiry<'a> {
    pub subject: Subject,
    lists: [&'a [u8]; 3],
}

impl<'a> Inquiry<'a> {
    /// From the bytes after the ARP packet. `None` for another experiment or version, or too few bytes.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let (header, mut rest) = bytes.split_at_checked(HEADER_LEN)?;
        if !header.starts_with(PREFIX) {
            return None;
        }
        let mut lists = [&[][..]; 3];
        for ((list, size), &count) in lists.iter_mut().zip(SIZES).zip(&header[COUNTS..]) {
            (*list, rest) = rest.split_at_checked(size * usize::from(count))?;
        }
        let [guest, sought] = [8, 14].map(|offset| MacAddress::new(array_at(header, offset)));
        Some(Self { subject: Subject { guest, sought }, lists })
    }

    /// The other partitions that the guest has used.
    pub fn partitions(&self) -> impl Iterator<Item = PKey> + 'a {
        self.lists[0].chunks(SIZES[0]).map(|bytes| PKey::new(u16_at(bytes, 0)))
    }

    /// Those that the sought MAC has had. A guest's groups follow them.
    pub fn addresses(&self) -> impl Iterator<Item = IpAddr> + 'a {
        let all = self.lists[1].chunks(SIZES[1]);
        all.map(|bytes| Ipv6Addr::from(array_at::<16>(bytes, 0)).to_canonical())
    }

    /// The peers that the guest may be sending to.
    pub fn peers(&self) -> impl Iterator<Item = LinkAddress> + 'a {
        self.lists[2].chunks(SIZES[2]).map(|bytes| LinkAddress::from_octets(array_at(bytes, 0)))
    }
}

/// Writes as much of each list as fits. Returns the length, which is 0 if `out` is too short for any.
pub fn emit(
    out: &mut [u8],
    Subject { guest, sought }: Subject,
    partitions: impl IntoIterator<Item = PKey>,
    addresses: impl IntoIterator<Item = IpAddr>,
    peers: impl IntoIterator<Item = LinkAddress>,
) -> usize {
    let Some((header, rest)) = out.split_at_mut_checked(HEADER_LEN) else { return 0 };
    let mapped = |ip| match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped().octets(),
        IpAddr::V6(ip) => ip.octets(),
    };
    let mut len = 0;
    let counts = [
        append(rest, &mut len, partitions.into_iter().map(|pkey| pkey.get().to_be_bytes())),
        append(rest, &mut len, addresses.into_iter().map(mapped)),
        append(rest, &mut len, peers.into_iter().map(LinkAddress::octets)),
    ];
    put(header, 0, PREFIX);
    put(header, COUNTS, &counts);
    put(header, 8, &guest.octets());
    put(header, 14, &sought.octets());
    HEADER_LEN + len
}

fn append<const N: usize>(
    out: &mut [u8],
    len: &mut usize,
    entries: impl Iterator<Item = [u8; N]>,
) -> u8 {
    let room = ((out.len() - *len) / N).min(usize::from(u8::MAX));
    entries.take(room).fold(0, |count, entry| {
        *len += emit_into(&mut out[*len..], &entry);
        count + 1
    })
}
