//! ARP for IPv4, on Ethernet (RFC 826) and on InfiniBand (RFC 4391 §9.2).

use core::net::Ipv4Addr;

use etherparse::{ArpHardwareId, ArpPacketSlice, EtherType};

use super::ethernet::ether_type;
use super::{array_at, put};
use crate::{DropReason, LinkAddress, MacAddress};

pub const REQUEST: u16 = 1;
pub const REPLY: u16 = 2;
/// RFC 903. A hypervisor sends one in the name of a guest that has arrived.
pub const REVERSE_REQUEST: u16 = 3;

const FIXED_LEN: usize = 8;

/// A link's kind of address.
pub trait Hardware: Copy {
    const TYPE: ArpHardwareId;
    const LEN: usize;

    /// From the first [`Self::LEN`] bytes, which the caller has checked are there.
    fn read(bytes: &[u8]) -> Self;

    /// Likewise into them.
    fn write(self, bytes: &mut [u8]);

    fn accepts(hardware_type: ArpHardwareId) -> bool {
        hardware_type == Self::TYPE
    }
}

impl Hardware for MacAddress {
    const TYPE: ArpHardwareId = ArpHardwareId::ETHERNET;
    const LEN: usize = 6;

    fn read(bytes: &[u8]) -> Self {
        Self::new(array_at(bytes, 0))
    }

    fn write(self, bytes: &mut [u8]) {
        put(bytes, 0, &self.octets());
    }

    /// Type 6, IEEE 802, means the same on Ethernet, and Linux takes it so.
    fn accepts(hardware_type: ArpHardwareId) -> bool {
        hardware_type == Self::TYPE || hardware_type == ArpHardwareId::IEEE802
    }
}

impl Hardware for LinkAddress {
    const TYPE: ArpHardwareId = ArpHardwareId::INFINIBAND;
    const LEN: usize = LinkAddress::LEN;

    fn read(bytes: &[u8]) -> Self {
        Self::from_octets(array_at(bytes, 0))
    }

    fn write(self, bytes: &mut [u8]) {
        put(bytes, 0, &self.octets());
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Arp<H> {
    pub operation: u16,
    pub sender: H,
    pub sender_ip: Ipv4Addr,
    pub target: H,
    pub target_ip: Ipv4Addr,
}

impl<H: Hardware> Arp<H> {
    /// 28 bytes on Ethernet, 56 on InfiniBand.
    pub const LEN: usize = FIXED_LEN + 2 * (H::LEN + 4);

    /// Ignores any padding after the packet.
    pub fn parse(bytes: &[u8]) -> Result<Self, DropReason> {
        let packet = ArpPacketSlice::from_slice(bytes).map_err(|_| DropReason::Truncated)?;
        if !H::accepts(packet.hw_addr_type())
            || usize::from(packet.hw_addr_size()) != H::LEN
            || packet.proto_addr_type() != EtherType::IPV4
            || packet.proto_addr_size() != 4
        {
            return Err(DropReason::MalformedArp);
        }
        Ok(Self {
            operation: packet.operation().0,
            sender: H::read(packet.sender_hw_addr()),
            sender_ip: array_at::<4>(packet.sender_protocol_addr(), 0).into(),
            target: H::read(packet.target_hw_addr()),
            target_ip: array_at::<4>(packet.target_protocol_addr(), 0).into(),
        })
    }

    /// Returns the length written, which is 0 if `out` is too short.
    pub fn emit(&self, out: &mut [u8]) -> usize {
        let Some(out) = out.get_mut(..Self::LEN) else { return 0 };
        put(out, 0, &H::TYPE.0.to_be_bytes());
        put(out, 2, &ether_type::IPV4.to_be_bytes());
        put(out, 4, &[H::LEN as u8, 4]);
        put(out, 6, &self.operation.to_be_bytes());
        let parties = [(self.sender, self.sender_ip), (self.target, self.target_ip)];
        for (field, (address, ip)) in out[FIXED_LEN..].chunks_mut(H::LEN + 4).zip(parties) {
            address.write(field);
            put(field, H::LEN, &ip.octets());
        }
        Self::LEN
    }
}
