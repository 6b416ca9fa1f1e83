//! Ethernet addresses, and how they derive from InfiniBand ones.
//!
//! Leases and neighbour caches hang on the derived addresses, so the derivations never change.

use alloc::{format, vec::Vec};
use core::net::IpAddr;
use core::{fmt, str::FromStr};

use super::gid::LinkAddress;
use super::numbers::{Guid, Lid, PKey, Qpn};
use crate::{Error, ErrorKind};

/// An Ethernet address.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct MacAddress([u8; 6]);

/// The low four bits of a derived address's first octet: unicast, locally administered, and which
/// derivation made it, so that two of them cannot collide.
#[derive(Clone, Copy)]
enum Derived {
    Port = 0x2,
    Peer = 0x6,
    Unidentified = 0xa,
    Driver = 0xe,
}

impl MacAddress {
    /// ff:ff:ff:ff:ff:ff.
    pub const BROADCAST: Self = Self([0xff; 6]);

    /// From its wire form.
    pub const fn new(octets: [u8; 6]) -> Self {
        Self(octets)
    }

    /// The wire form.
    pub const fn octets(self) -> [u8; 6] {
        self.0
    }

    /// Whether this names a group, broadcast included.
    pub const fn is_multicast(self) -> bool {
        self.0[0] & 1 != 0
    }

    /// Whether an interface can have this address: neither a group nor all zero.
    pub fn is_unicast(self) -> bool {
        !self.is_multicast() && self.0 != [0; 6]
    }

    /// The address that a link takes on this port and partition unless it is given one.
    pub(crate) fn for_port(guid: Guid, pkey: PKey) -> Self {
        let pkey = pkey.as_full_member().get().to_be_bytes();
        Self::hashed(Derived::Port, &[&guid.get().to_be_bytes(), &pkey])
    }

    /// A peer's address. `attempt` rises past 0 only after a collision.
    pub(crate) fn for_peer(peer: LinkAddress, attempt: u8) -> Self {
        Self::hashed(Derived::Peer, &[&peer.octets()[1..], &[attempt]])
    }

    /// Stands in for a sender whose GID is not known yet.
    pub(crate) fn for_unidentified(lid: Lid, qpn: Qpn) -> Self {
        let ([_, a, b, c], [d, e]) = (qpn.get().to_be_bytes(), lid.get().to_be_bytes());
        Self([Derived::Unidentified as u8, a, b, c, d, e])
    }

    /// Stands in for a DHCP client that has only a client identifier.
    pub(crate) fn for_dhcp_client(client_id: &[u8]) -> Self {
        Self::hashed(Derived::Peer, &[b"dhcp", client_id])
    }

    /// Whether [`Self::for_dhcp_client`] or [`Self::for_peer`] could have made this.
    pub(crate) const fn may_be_stand_in(self) -> bool {
        self.0[0] & 0xf == Derived::Peer as u8
    }

    /// The source of the frames that the link with this address makes up for the Ethernet side.
    pub(crate) const fn for_driver(link: Self) -> Self {
        let [first, b, c, d, e, f] = link.0;
        // Inverting a byte keeps it apart from a given address that ends in the same four bits.
        Self([first & 0xf0 | Derived::Driver as u8, !b, c, d, e, f])
    }

    /// A queue pair number that depends on this address alone.
    pub(crate) fn qpn_hint(self) -> Qpn {
        let [_, _, _, a, b, c] = Self::hashed(Derived::Port, &[&self.0]).0;
        Qpn::new(u32::from_be_bytes([0, a, b, c]))
    }

    /// The address of an IP multicast group (RFC 1112 §6.4, RFC 2464 §7).
    pub(crate) fn for_ip_group(group: IpAddr) -> Self {
        match group {
            IpAddr::V4(group) => {
                let [_, b, c, d] = group.octets();
                Self([0x01, 0x00, 0x5e, b & 0x7f, c, d])
            }
            IpAddr::V6(group) => {
                let [.., a, b, c, d] = group.octets();
                Self([0x33, 0x33, a, b, c, d])
            }
        }
    }

    /// 64-bit FNV-1a, with the top 16 bits folded into the low 48.
    fn hashed(kind: Derived, parts: &[&[u8]]) -> Self {
        let hash =
            parts.iter().copied().flatten().fold(0xcbf2_9ce4_8422_2325_u64, |hash, &byte| {
                (hash ^ u64::from(byte)).wrapping_mul(0x0100_0000_01b3)
            });
        let [_, _, mut octets @ ..] = (hash ^ hash >> 48).to_be_bytes();
        octets[0] = octets[0] & 0xf0 | kind as u8;
        Self(octets)
    }
}

pub(super) fn write_octets(f: &mut fmt::Formatter<'_>, octets: &[u8]) -> fmt::Result {
    for (index, octet) in octets.iter().enumerate() {
        write!(f, "{}{octet:02x}", if index == 0 { "" } else { ":" })?;
    }
    Ok(())
}

impl fmt::Display for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write_octets(f, &self.0)
    }
}

impl fmt::Debug for MacAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "MacAddress({self})")
    }
}

/// Six hex pairs, joined by colons or hyphens.
impl FromStr for MacAddress {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_pair = |pair: &str| pair.len() == 2 && !pair.starts_with('+');
        let octet = |pair| u8::from_str_radix(pair, 16).ok().filter(|_| is_pair(pair));
        let octets: Option<Vec<u8>> = text.trim().split([':', '-']).map(octet).collect();
        octets.and_then(|octets| octets.try_into().ok()).map(Self).ok_or_else(|| {
            let remedy = "expected six hex pairs, such as 02:00:5e:10:00:01";
            Error::new(ErrorKind::InvalidInput, format!("`{text}` is not a MAC address"), remedy)
        })
    }
}

impl From<MacAddress> for smoltcp::wire::HardwareAddress {
    fn from(mac: MacAddress) -> Self {
        smoltcp::wire::EthernetAddress(mac.0).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Gid;

    /// The hashes are from a separate FNV-1a, written in Python.
    #[test]
    fn derived_addresses_are_pinned() {
        let qpn = Qpn::new(0x12_3401);
        let peer = LinkAddress::new(qpn, Gid::link_local(Guid::new(0x0014_0500_00a1_b201)));
        for (mac, expected) in [
            (MacAddress::for_peer(peer, 0), "e6:5a:6b:18:36:58"),
            (MacAddress::for_peer(LinkAddress { flags: 0xa0, ..peer }, 0), "e6:5a:6b:18:36:58"),
            (MacAddress::for_peer(peer, 1), "e6:5a:6b:18:31:8f"),
            (MacAddress::for_unidentified(Lid::new(0x0102), qpn), "0a:12:34:01:01:02"),
            (MacAddress::for_ip_group([239, 255, 255, 250].into()), "01:00:5e:7f:ff:fa"),
            (MacAddress::for_ip_group("ff02::1:ff7b:e1b1".parse().unwrap()), "33:33:ff:7b:e1:b1"),
        ] {
            assert_eq!(mac.to_string(), expected);
        }
    }
}
