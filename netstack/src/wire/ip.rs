//! IPv4 and IPv6 headers: where a packet's parts lie, and headers for packets of our own.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::{Ipv4HeaderSlice, Ipv6HeaderSlice, Ipv6RawExtHeaderSlice, err};

use super::{array_at, put, put_u16};
use crate::DropReason;

pub mod protocol {
    pub const HOP_BY_HOP: u8 = 0;
    pub const ICMP: u8 = 1;
    pub const IGMP: u8 = 2;
    pub const TCP: u8 = 6;
    pub const UDP: u8 = 17;
    pub const ROUTING: u8 = 43;
    pub const FRAGMENT: u8 = 44;
    pub const ICMPV6: u8 = 58;
    pub const DESTINATION_OPTIONS: u8 = 60;
}

pub mod v4 {
    pub const HEADER_LEN: usize = 20;
    pub const TOTAL_LEN: usize = 2;
    pub const ID: usize = 4;
    pub const FRAGMENT: usize = 6;
    pub const PROTOCOL: usize = 9;
    pub const CHECKSUM: usize = 10;
    pub const SOURCE: usize = 12;
    pub const DESTINATION: usize = 16;

    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS: u16 = 0x2000;
    pub const FRAGMENT_OFFSET: u16 = 0x1fff;

    pub const OPTION_END: u8 = 0;
    pub const OPTION_NOP: u8 = 1;
    /// Set in the type of an option that every fragment must carry.
    pub const OPTION_COPIED: u8 = 0x80;
}

pub mod v6 {
    pub const HEADER_LEN: usize = 40;
    pub const PAYLOAD_LEN: usize = 4;
    pub const NEXT_HEADER: usize = 6;
    pub const SOURCE: usize = 8;
    pub const MIN_MTU: usize = 1280;
}

pub const UDP_HEADER_LEN: usize = 8;
pub const UDP_LEN: usize = 4;
pub const UDP_CHECKSUM: usize = 6;

/// The most that a length field can say.
pub const MAX_LEN: usize = u16::MAX as usize;

/// A checked packet's parts: `transport <= len <=` the slice's length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Without any padding that the link added.
    pub len: usize,
    /// What starts at `transport`. Any fragment, of either version, has [`protocol::FRAGMENT`].
    pub protocol: u8,
    pub transport: usize,
    /// Where an IPv6 routing header starts.
    routing: Option<usize>,
}

impl Layout {
    /// Of either version.
    #[inline]
    pub fn parse(packet: &[u8]) -> Result<Self, DropReason> {
        match packet.first() {
            Some(first) if first >> 4 == 6 => Self::parse_v6(packet),
            _ => Self::parse_v4(packet),
        }
    }

    #[inline]
    pub fn parse_v4(packet: &[u8]) -> Result<Self, DropReason> {
        let header = Ipv4HeaderSlice::from_slice(packet).map_err(|error| match error {
            err::ipv4::HeaderSliceError::Len(_) => DropReason::Truncated,
            err::ipv4::HeaderSliceError::Content(_) => DropReason::MalformedIp,
        })?;
        let (transport, protocol) = (header.slice().len(), header.protocol().0);
        let len = match usize::from(header.total_len()) {
            0 if is_unmeasured(packet, protocol) => packet.len(),
            len if len < transport => return Err(DropReason::MalformedIp),
            len if len > packet.len() => return Err(DropReason::Truncated),
            len => len,
        };
        Ok(Self {
            source: header.source_addr().into(),
            destination: header.destination_addr().into(),
            len,
            protocol: if header.is_fragmenting_payload() { protocol::FRAGMENT } else { protocol },
            transport,
            routing: None,
        })
    }

    /// Stops at an authentication header, since what that covers cannot be rewritten.
    #[inline]
    pub fn parse_v6(packet: &[u8]) -> Result<Self, DropReason> {
        let header = Ipv6HeaderSlice::from_slice(packet).map_err(|error| match error {
            err::ipv6::HeaderSliceError::Len(_) => DropReason::Truncated,
            err::ipv6::HeaderSliceError::Content(_) => DropReason::MalformedIp,
        })?;
        let (mut transport, mut protocol) = (v6::HEADER_LEN, header.next_header().0);
        let len = match usize::from(header.payload_length()) {
            0 if is_unmeasured(packet, protocol) => packet.len(),
            payload => v6::HEADER_LEN + payload,
        };
        let packet = packet.get(..len).ok_or(DropReason::Truncated)?;
        let mut routing = None;
        while let protocol::HOP_BY_HOP | protocol::ROUTING | protocol::DESTINATION_OPTIONS =
            protocol
        {
            let extension = Ipv6RawExtHeaderSlice::from_slice(&packet[transport..])
                .map_err(|_| DropReason::MalformedIp)?;
            if protocol == protocol::ROUTING {
                routing = Some(transport);
            }
            protocol = extension.next_header().0;
            transport += extension.slice().len();
        }
        let (source, destination) = (header.source_addr().into(), header.destination_addr().into());
        Ok(Self { source, destination, len, protocol, transport, routing })
    }

    /// The transport header and its payload, in the packet that was parsed.
    #[inline]
    pub fn payload<'a>(&self, packet: &'a [u8]) -> &'a [u8] {
        packet.get(self.transport..self.len).unwrap_or_default()
    }

    /// The destination that transport checksums cover: the end of a source route, if there is one.
    pub fn final_destination(&self, packet: &[u8]) -> IpAddr {
        let headers = packet.get(..self.transport).unwrap_or_default();
        let routed = match self.destination {
            IpAddr::V4(_) => last_hop_v4(headers).map(IpAddr::V4),
            IpAddr::V6(_) => {
                self.routing.and_then(|start| last_hop_v6(headers.get(start..)?)).map(IpAddr::V6)
            }
        };
        routed.unwrap_or(self.destination)
    }
}

/// Whether a length of 0 means "all of it": in BIG TCP, and in captures taken before segmentation.
fn is_unmeasured(packet: &[u8], protocol: u8) -> bool {
    packet.len() > MAX_LEN || protocol == protocol::TCP
}

/// Each option in an IPv4 header, with its offset. Stops at the first bad one.
pub fn options_v4(header: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    let mut next = v4::HEADER_LEN;
    core::iter::from_fn(move || {
        let start = next;
        next += match *header.get(start..)? {
            [v4::OPTION_END, ..] => return None,
            [v4::OPTION_NOP, ..] => 1,
            [_, len @ 2..=u8::MAX, ..] => usize::from(len),
            _ => return None,
        };
        Some((start, header.get(start..next)?))
    })
}

fn last_hop_v4(header: &[u8]) -> Option<Ipv4Addr> {
    const LOOSE_ROUTE: u8 = 131;
    const STRICT_ROUTE: u8 = 137;
    options_v4(header).find_map(|(_, option)| match *option {
        [LOOSE_ROUTE | STRICT_ROUTE, len, pointer, .., a, b, c, d] if pointer <= len => {
            Some(Ipv4Addr::new(a, b, c, d))
        }
        _ => None,
    })
}

fn last_hop_v6(routing: &[u8]) -> Option<Ipv6Addr> {
    const SEGMENT_ROUTING: u8 = 4;
    let [_, words, kind, 1..=u8::MAX, ..] = *routing else { return None };
    let route = routing.get(8..8 + usize::from(words) * 8).filter(|route| route.len() >= 16)?;
    match kind {
        0 | 2 => Some(array_at::<16>(route, route.len() - 16).into()),
        // RFC 8754 lists the segments last first.
        SEGMENT_ROUTING => Some(array_at::<16>(route, 0).into()),
        _ => None,
    }
}

/// Writes a 20-byte header with the precedence of network control, for a packet that fills `packet`
/// and has `options` bytes of options. The checksum is left 0.
pub(crate) fn emit_v4(
    packet: &mut [u8],
    (source, destination): (Ipv4Addr, Ipv4Addr),
    protocol: u8,
    ttl: u8,
    options: usize,
) {
    let words = ((v4::HEADER_LEN + options) / 4) as u8;
    put(packet, 0, &[0x40 | words, 0xc0, 0, 0, 0, 0, 0, 0, ttl, protocol, 0, 0]);
    put_u16(packet, v4::TOTAL_LEN, packet.len() as u16);
    put_u16(packet, v4::FRAGMENT, v4::DONT_FRAGMENT);
    put(packet, 12, &source.octets());
    put(packet, v4::DESTINATION, &destination.octets());
}

/// Writes the header of a packet that fills `packet`.
pub(crate) fn emit_v6(
    packet: &mut [u8],
    (source, destination): (Ipv6Addr, Ipv6Addr),
    next_header: u8,
    hop_limit: u8,
) {
    put(packet, 0, &[0x60, 0, 0, 0, 0, 0, next_header, hop_limit]);
    put_u16(packet, v6::PAYLOAD_LEN, (packet.len() - v6::HEADER_LEN) as u16);
    put(packet, 8, &source.octets());
    put(packet, 24, &destination.octets());
}
