//! GIDs, the multicast mapping of RFC 4391 §4, and IPoIB's link address.

use core::fmt;
use core::net::{IpAddr, Ipv6Addr};

use super::numbers::{Guid, PKey, Qpn};

/// A global identifier: a subnet prefix and a port's GUID, or a multicast group.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid([u8; 16]);

const IPV4_SIGNATURE: u128 = 0x401b;
const IPV6_SIGNATURE: u128 = 0x601b;

impl Gid {
    /// From its wire form.
    pub const fn new(octets: [u8; 16]) -> Self {
        Self(octets)
    }

    /// A port's GID under the default subnet prefix, fe80::.
    pub const fn link_local(guid: Guid) -> Self {
        Self((0xfe80 << 112 | guid.get() as u128).to_be_bytes())
    }

    /// The wire form.
    pub const fn octets(self) -> [u8; 16] {
        self.0
    }

    /// The lower half, which for a port is its GUID.
    pub const fn guid(self) -> Guid {
        Guid::new(u128::from_be_bytes(self.0) as u64)
    }

    /// Whether this names a group.
    pub const fn is_multicast(self) -> bool {
        self.0[0] == 0xff
    }

    /// A partition's broadcast group.
    pub const fn broadcast(pkey: PKey) -> Self {
        Self::group(IPV4_SIGNATURE, pkey, 0xffff_ffff)
    }

    /// The group that carries an IP multicast address on a partition.
    pub const fn for_ip_group(group: IpAddr, pkey: PKey) -> Self {
        match group {
            IpAddr::V4(group) => {
                Self::group(IPV4_SIGNATURE, pkey, group.to_bits() as u128 & ((1 << 28) - 1))
            }
            IpAddr::V6(group) => {
                Self::group(IPV6_SIGNATURE, pkey, group.to_bits() & ((1 << 80) - 1))
            }
        }
    }

    /// The scope is always 2, the subnet, whatever the IP address's own scope.
    const fn group(signature: u128, pkey: PKey, group: u128) -> Self {
        let pkey = pkey.as_full_member().get() as u128;
        Self((0xff12 << 112 | signature << 96 | pkey << 80 | group).to_be_bytes())
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Debug for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Gid({self})")
    }
}

/// IPoIB's 20-byte hardware address (RFC 4391 §9.1.1).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct LinkAddress {
    /// What the holder offers beyond datagram mode. Ours are always 0.
    pub flags: u8,
    /// The queue pair that receives.
    pub qpn: Qpn,
    /// Its port.
    pub gid: Gid,
}

impl LinkAddress {
    /// The length of the wire form.
    pub const LEN: usize = 20;

    /// A datagram-only address.
    pub const fn new(qpn: Qpn, gid: Gid) -> Self {
        Self { flags: 0, qpn, gid }
    }

    /// From its wire form.
    pub fn from_octets(octets: [u8; Self::LEN]) -> Self {
        let [flags, high, middle, low, gid @ ..] = octets;
        Self { flags, qpn: Qpn::new(u32::from_be_bytes([0, high, middle, low])), gid: Gid(gid) }
    }

    /// The wire form.
    pub fn octets(self) -> [u8; Self::LEN] {
        let mut octets = [0; Self::LEN];
        octets[..4].copy_from_slice(&self.qpn.get().to_be_bytes());
        octets[0] = self.flags;
        octets[4..].copy_from_slice(&self.gid.0);
        octets
    }

    /// Whether both name one interface. Flags do not count.
    pub(crate) fn same_interface(self, other: Self) -> bool {
        (self.qpn, self.gid) == (other.qpn, other.gid)
    }
}

/// As `ip link` prints it.
impl fmt::Display for LinkAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        super::mac::write_octets(f, &self.octets())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn groups_map_as_linux_maps_them() {
        for (group, mgid) in [
            ("224.0.0.1", "ff12:401b:ffff::1"),
            ("224.0.0.251", "ff12:401b:ffff::fb"),
            ("239.255.255.250", "ff12:401b:ffff::fff:fffa"),
            ("ff02::1", "ff12:601b:ffff::1"),
            ("ff02::1:ff7b:e1b1", "ff12:601b:ffff::1:ff7b:e1b1"),
            ("ff05::1:3", "ff12:601b:ffff::1:3"),
        ] {
            assert_eq!(Gid::for_ip_group(group.parse().unwrap(), PKey::DEFAULT).to_string(), mgid);
        }
        assert_eq!(Gid::broadcast(PKey::new(0x0123)).to_string(), "ff12:401b:8123::ffff:ffff");
    }
}
