//! The client identifier (option 61), which on InfiniBand is all that tells clients apart.
//!
//! Leases and reservations hang on these bytes, so they never change, and hold no QPN.

use alloc::format;
use core::{fmt, str::FromStr};

use crate::wire::{put, u16_at, u32_at};
use crate::{Error, ErrorKind, Guid, MacAddress};

/// Which identifier a DHCP client on our side shows to the fabric.
///
/// A server compares identifiers as plain bytes, so each form is a different client to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ClientId {
    /// The client's own if that follows RFC 4361. Otherwise `ff`, an IAID made from the client's MAC
    /// address, and a DUID-LL of the port's GUID.
    #[default]
    Rfc4361,
    /// `20` and the port's GUID, as NetworkManager sends. A bridged guest's MAC address is appended.
    Guid,
    /// `ff 00000000 0002 000002c9 00` and the port's GUID, as Mellanox's software sends. A bridged
    /// guest has an IAID made from its MAC address in place of the four zero bytes.
    Mellanox,
    /// The client's own, whatever its form. A client that sends none gets [`Self::Rfc4361`]'s.
    Keep,
    /// As [`Self::Rfc4361`], with a DUID-LL of the client's MAC address in place of the port's GUID.
    /// So a guest keeps it when it moves to another host.
    Mac,
}

const NAMES: [(ClientId, &str); 5] = [
    (ClientId::Rfc4361, "rfc4361"),
    (ClientId::Guid, "guid"),
    (ClientId::Mellanox, "mellanox"),
    (ClientId::Keep, "keep"),
    (ClientId::Mac, "mac"),
];

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

/// `rfc4361`, `guid`, `mellanox`, `mac` or `keep`, in either case.
impl FromStr for ClientId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let found = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        found.map(|&(style, _)| style).ok_or_else(|| {
            Error::new(
                ErrorKind::InvalidInput,
                format!("`{text}` is not a form of DHCP client identifier"),
                "expected rfc4361, guid, mellanox, mac or keep",
            )
        })
    }
}

const NODE_SPECIFIC: u8 = 0xff;
const INFINIBAND: u8 = 32;
const DUID_LL: [u8; 4] = [0, 3, 0, INFINIBAND];
const DUID_LL_ETHERNET: [u8; 4] = [0, 3, 0, 1];
const DUID_MELLANOX: [u8; 7] = [0, 2, 0, 0, 0x02, 0xc9, 0];

impl ClientId {
    /// What to send in place of the client's `own` identifier; None to send that. `is_port` says
    /// that the client is the port's own interface, which reservations by GUID are meant for.
    pub(super) fn substitute(
        self,
        own: Option<&[u8]>,
        mac: MacAddress,
        is_port: bool,
        guid: Guid,
    ) -> Option<ShortId> {
        let (of_port, guid) = (ShortId::of_port(guid), guid.get().to_be_bytes());
        let id = match (self, own) {
            (Self::Keep, Some(_)) => return None,
            // The type, an IAID, and a DUID of a type and at least one byte.
            (Self::Rfc4361 | Self::Mac, Some(own @ [NODE_SPECIFIC, ..])) if own.len() >= 8 => {
                return None;
            }
            (Self::Rfc4361 | Self::Keep | Self::Mac, _) => {
                // Clients that share a MAC address, as under ipvlan, differ only in their own ids.
                let chosen = own.filter(|own| own[1..] != mac.octets());
                let salt = chosen.map_or(0, |own| iaid(MacAddress::for_dhcp_client(own)));
                let (duid, address) = match self {
                    Self::Mac => (DUID_LL_ETHERNET, &mac.octets()[..]),
                    _ => (DUID_LL, &guid[..]),
                };
                ShortId::new(&[&[NODE_SPECIFIC], &(iaid(mac) ^ salt).to_be_bytes(), &duid, address])
            }
            (Self::Guid, _) if is_port => of_port,
            (Self::Guid, _) => ShortId::new(&[of_port.bytes(), &mac.octets()]),
            (Self::Mellanox, _) => {
                let iaid = if is_port { 0 } else { iaid(mac).max(1) };
                ShortId::new(&[&[NODE_SPECIFIC], &iaid.to_be_bytes(), &DUID_MELLANOX, &guid])
            }
        };
        Some(id)
    }
}

/// Unlike a hash, never the same for two addresses that share their first two or last four octets,
/// as the guests of one hypervisor do.
fn iaid(mac: MacAddress) -> u32 {
    let octets = mac.octets();
    u32_at(&octets, 2) ^ u32::from(u16_at(&octets, 0)).wrapping_mul(0x9e37_79b1)
}

/// An identifier that fits a table entry.
#[derive(Clone, Copy, Debug)]
pub(super) struct ShortId {
    len: u8,
    bytes: [u8; Self::CAPACITY],
}

impl ShortId {
    const CAPACITY: usize = 39;
    pub(super) const EMPTY: Self = Self { len: 0, bytes: [0; Self::CAPACITY] };

    /// The parts joined; empty if they do not fit.
    pub(super) fn new(parts: &[&[u8]]) -> Self {
        let mut id = Self::EMPTY;
        if parts.iter().map(|part| part.len()).sum::<usize>() <= Self::CAPACITY {
            for part in parts {
                put(&mut id.bytes, id.len.into(), part);
                id.len += part.len() as u8;
            }
        }
        id
    }

    /// The hardware type and the GUID, as RFC 2132 §9.14 builds one from `htype` and `chaddr`.
    pub(super) fn of_port(guid: Guid) -> Self {
        Self::new(&[&[INFINIBAND], &guid.get().to_be_bytes()])
    }

    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}
