//! The Ethernet II header, with at most one 802.1Q tag.

use super::{array_at, put, u16_at};
use crate::{DropReason, MacAddress};

pub mod ether_type {
    pub const IPV4: u16 = 0x0800;
    pub const ARP: u16 = 0x0806;
    pub const RARP: u16 = 0x8035;
    pub const VLAN: u16 = 0x8100;
    pub const IPV6: u16 = 0x86dd;
}

const VLAN_ID: u16 = 0x0fff;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EthernetHeader {
    pub destination: MacAddress,
    pub source: MacAddress,
    /// The VLAN id, without the priority bits.
    pub vlan: Option<u16>,
    pub ether_type: u16,
}

impl EthernetHeader {
    pub const LEN: usize = 14;
    pub const TAGGED_LEN: usize = 18;

    /// Also gives the header's length in `frame`. A tag with id 0 carries only a priority, so it
    /// counts towards that length but yields no VLAN.
    #[inline(always)]
    pub fn parse(frame: &[u8]) -> Result<(Self, usize), DropReason> {
        if frame.len() < Self::LEN {
            return Err(DropReason::Truncated);
        }
        let (vlan, len) = match u16_at(frame, 12) {
            ether_type::VLAN if frame.len() < Self::TAGGED_LEN => {
                return Err(DropReason::Truncated);
            }
            ether_type::VLAN => (u16_at(frame, 14) & VLAN_ID, Self::TAGGED_LEN),
            _ => (0, Self::LEN),
        };
        let header = Self {
            destination: MacAddress::new(array_at(frame, 0)),
            source: MacAddress::new(array_at(frame, 6)),
            vlan: (vlan != 0).then_some(vlan),
            ether_type: u16_at(frame, len - 2),
        };
        Ok((header, len))
    }

    /// How many bytes [`Self::emit`] writes.
    #[inline]
    pub const fn header_len(&self) -> usize {
        if self.vlan.is_some() { Self::TAGGED_LEN } else { Self::LEN }
    }

    /// Writes nothing if `out` is shorter than [`Self::header_len`].
    #[inline(always)]
    pub fn emit(&self, out: &mut [u8]) {
        let Some(out) = out.get_mut(..self.header_len()) else { return };
        put(out, 0, &self.destination.octets());
        put(out, 6, &self.source.octets());
        if let Some(vlan) = self.vlan {
            put(out, 12, &ether_type::VLAN.to_be_bytes());
            put(out, 14, &(vlan & VLAN_ID).to_be_bytes());
        }
        put(out, self.header_len() - 2, &self.ether_type.to_be_bytes());
    }
}
