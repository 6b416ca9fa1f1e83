//! A packet on its way from being a frame, and what its Ethernet header said.

use core::net::{IpAddr, Ipv6Addr};
use core::ops::Range;

use super::newcomer;
use crate::adapter::Adapter;
use crate::dma::pool::{Sending, Slot};
use crate::link::fabric::PeerId;
use crate::link::hosts::Newcomer;
use crate::link::ids::{PartitionId, StationId};
use crate::link::parts::Parts;
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::{DropReason, MacAddress};

/// An Ethernet header, looked up.
pub struct Origin {
    pub partition: PartitionId,
    pub station: StationId,
    pub destination: MacAddress,
    pub ether_type: u16,
    /// Whether the link wrote the packet itself, so that there is nothing to learn from it.
    pub is_own: bool,
}

impl Origin {
    /// `inspect` is asked about the packet if its source is no station yet.
    #[inline(always)]
    pub fn of<A: Adapter>(
        parts: &mut Parts<A>,
        header: &EthernetHeader,
        inspect: impl FnOnce(&Parts<A>) -> Result<Newcomer, DropReason>,
    ) -> Result<Self, DropReason> {
        let EthernetHeader { destination, source, vlan, ether_type } = *header;
        match ether_type {
            ether_type::IPV4 | ether_type::IPV6 | ether_type::ARP => {}
            ether_type::RARP if parts.policy.originates => {}
            _ => return Err(DropReason::NotIp),
        }
        let partition = parts.fabric.partition_for(vlan)?;
        parts.make_room_for_a_frame();
        let station = match parts.hosts.find(partition, source) {
            Some(station) => station,
            None => newcomer::admit(parts, (partition, source), inspect(parts)?)?,
        };
        parts.hosts.heard(station, parts.cx.now);
        Ok(Self { partition, station, destination, ether_type, is_own: false })
    }

    /// Whether the frame is for a MAC that the link has forgotten, or never knew.
    pub fn is_for_unknown_mac(&self, parts: &Parts<impl Adapter>) -> bool {
        let Self { partition, destination, .. } = *self;
        !parts.policy.every_mac_is_a_station
            && !destination.is_multicast()
            && destination != parts.hosts.driver_mac()
            && parts.fabric.peers().find(partition, destination).is_none()
            && parts.hosts.find(partition, destination).is_none()
    }
}

/// Who on the fabric gets a packet.
#[derive(Clone, Copy)]
pub enum Audience {
    Broadcast,
    Group(IpAddr),
    /// The members of a solicited-node group, or more.
    Solicited(Ipv6Addr),
    /// Whoever has the frame's destination MAC.
    Unicast,
    /// One peer, whatever the frame's destination MAC.
    Peer(PeerId),
}

/// An ARP or IP packet in a send slot.
pub struct Packet {
    pub slot: Slot<Sending>,
    pub start: usize,
    pub len: usize,
}

impl Packet {
    #[inline(always)]
    pub fn range(&self) -> Range<usize> {
        self.start..self.start + self.len
    }

    #[inline(always)]
    pub fn bytes<'a>(&self, parts: &'a Parts<impl Adapter>) -> &'a [u8] {
        &parts.cx.transport.send_pool().bytes(&self.slot)[self.range()]
    }

    /// The packet, and the room behind it that it may grow into.
    pub fn buffer<'a>(&self, parts: &'a mut Parts<impl Adapter>) -> &'a mut [u8] {
        &mut parts.cx.transport.send_pool_mut().bytes_mut(&self.slot)[self.start..]
    }
}
