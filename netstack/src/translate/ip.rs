//! Sorts IP packets into those that cross unchanged and the few that need more.

use core::net::IpAddr;

use super::checksum;
use crate::DropReason;
use crate::wire::dhcp::{is_dhcp, is_dhcp_port};
use crate::wire::ethernet::ether_type;
use crate::wire::ip::{Layout, UDP_HEADER_LEN, protocol, v4, v6};
use crate::wire::{array_at, u16_at, u32_at};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Crosses as it is. Every fragment does.
    Plain,
    /// IPv6 neighbour discovery.
    Discovery,
    /// DHCPv4, BOOTP or PXE.
    Dhcp,
    /// IGMP or MLD, queries included.
    Membership,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IpPacket {
    pub source: IpAddr,
    pub destination: IpAddr,
    /// Without any padding that the link added.
    pub len: usize,
    pub kind: Kind,
}

/// An address of either version as one number, which compares faster than an [`IpAddr`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PackedIp(u128);

impl From<IpAddr> for PackedIp {
    #[inline(always)]
    fn from(ip: IpAddr) -> Self {
        Self(match ip {
            IpAddr::V4(ip) => ip.to_ipv6_mapped().to_bits(),
            IpAddr::V6(ip) => ip.to_bits(),
        })
    }
}

/// What [`plain`] finds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Plain {
    pub source: PackedIp,
    pub len: usize,
}

/// A quick look for the common case: TCP or UDP, not for a DHCP port, with no IP options or
/// extension headers. Where it finds one, [`inspect`] agrees and says [`Kind::Plain`].
#[inline(always)]
pub fn plain(ether_type: u16, packet: &[u8]) -> Option<Plain> {
    const WITHOUT_OPTIONS: u8 = 0x45;
    let (source, len, protocol, least) = match ether_type {
        ether_type::IPV4 => {
            let head: &[u8; v4::HEADER_LEN + UDP_HEADER_LEN] = packet.first_chunk()?;
            let port = u16_at(head, v4::HEADER_LEN + 2);
            if head[0] != WITHOUT_OPTIONS || is_dhcp_port(port) {
                return None;
            }
            let source = PackedIp(0xffff << 32 | u128::from(u32_at(head, v4::SOURCE)));
            (source, usize::from(u16_at(head, v4::TOTAL_LEN)), head[v4::PROTOCOL], head.len())
        }
        ether_type::IPV6 => {
            let head: &[u8; v6::HEADER_LEN] =
                packet.first_chunk().filter(|head| head[0] >> 4 == 6)?;
            let source = PackedIp(u128::from_be_bytes(array_at(head, v6::SOURCE)));
            let len = head.len() + usize::from(u16_at(head, v6::PAYLOAD_LEN));
            (source, len, head[v6::NEXT_HEADER], head.len() + UDP_HEADER_LEN)
        }
        _ => return None,
    };
    let is_plain =
        matches!(protocol, protocol::TCP | protocol::UDP) && (least..=packet.len()).contains(&len);
    is_plain.then_some(Plain { source, len })
}

/// Whether the header's checksum is right, for a packet that [`inspect`] has accepted. IPv6 has none.
pub fn has_sound_header(packet: &[u8]) -> bool {
    let header = packet.get(..usize::from(packet[0] & 0xf) * 4);
    packet[0] >> 4 == 6 || header.is_some_and(|header| checksum::sum(header) == checksum::VALID)
}

/// Checks a packet's version and lengths. Checksums are for its receiver to check.
#[inline]
pub fn inspect(ether_type: u16, packet: &[u8]) -> Result<IpPacket, DropReason> {
    let layout = match ether_type {
        ether_type::IPV4 => Layout::parse_v4(packet)?,
        ether_type::IPV6 => Layout::parse_v6(packet)?,
        _ => return Err(DropReason::NotIp),
    };
    let kind = match (ether_type, layout.protocol) {
        (ether_type::IPV4, protocol::UDP) if is_dhcp(layout.payload(packet)) => Kind::Dhcp,
        (ether_type::IPV4, protocol::IGMP) => Kind::Membership,
        (ether_type::IPV6, protocol::ICMPV6) => match layout.payload(packet).first() {
            Some(133..=137) => Kind::Discovery,
            Some(130..=132 | 143) => Kind::Membership,
            _ => Kind::Plain,
        },
        _ => Kind::Plain,
    };
    Ok(IpPacket { source: layout.source, destination: layout.destination, len: layout.len, kind })
}
