//! Sorts IP packets into those that cross unchanged and the few that need more.

use core::net::IpAddr;

use crate::DropReason;
use crate::wire::dhcp::{self, CLIENT_PORT, SERVER_PORT};
use crate::wire::ethernet::ether_type;
use crate::wire::ip::{Layout, UDP_HEADER_LEN, protocol};
use crate::wire::u16_at;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// Crosses as it is. Every fragment does.
    Plain,
    /// IPv6 neighbour discovery.
    Discovery,
    /// DHCPv4 or BOOTP.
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

/// From another port it takes the cookie as well, so that a traceroute to port 67 is left alone.
#[inline]
fn is_dhcp(datagram: &[u8]) -> bool {
    let is_dhcp_port = |offset| matches!(u16_at(datagram, offset), SERVER_PORT | CLIENT_PORT);
    datagram.len() >= UDP_HEADER_LEN
        && is_dhcp_port(2)
        && (is_dhcp_port(0) || dhcp::has_cookie(&datagram[UDP_HEADER_LEN..]))
}
