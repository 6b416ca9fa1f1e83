//! What an ARP or IP packet itself says about who sent it, and to whom.

use std::net::IpAddr;

use etherparse::EtherType;
use ipoib_netstack::internal::same_interface;
use ipoib_netstack::internal::translate::ip::{self, Kind};
use ipoib_netstack::internal::translate::nd::{self, Message};
use ipoib_netstack::internal::wire::arp::{self, Arp, Hardware};
use ipoib_netstack::{DropReason, LinkAddress, MacAddress};

use crate::capture::frame::Bare;

/// A MAC address or an IPoIB link address.
pub(super) trait Address: Hardware {
    /// The source and target options of a neighbour discovery message.
    fn in_discovery(packet: &[u8]) -> Result<[Option<Self>; 2], DropReason>;

    /// Whether it names one interface: it is neither a group's nor all zeros.
    fn is_interface(self) -> bool;
}

impl Address for MacAddress {
    fn in_discovery(packet: &[u8]) -> Result<[Option<Self>; 2], DropReason> {
        nd::ethernet_addresses(packet)
    }

    fn is_interface(self) -> bool {
        self.is_unicast()
    }
}

impl Address for LinkAddress {
    fn in_discovery(packet: &[u8]) -> Result<[Option<Self>; 2], DropReason> {
        nd::infiniband_addresses(packet)
    }

    fn is_interface(self) -> bool {
        !self.gid.is_multicast() && !same_interface(self, Self::default())
    }
}

/// An IP address, and the link address that a packet gives for it.
pub(super) type Binding<A> = (IpAddr, A);

pub(super) struct PacketAddresses<A> {
    pub source: IpAddr,
    /// None if the packet is for a group or for everybody.
    pub destination: Option<IpAddr>,
    /// The IP multicast group, if it is for one.
    pub group: Option<IpAddr>,
    /// What ARP or neighbour discovery gives as the sender's own.
    pub sender: Option<Binding<A>>,
    /// The asker in an ARP reply, or the better router in a Redirect.
    pub other: Option<Binding<A>>,
}

impl<A: Address> PacketAddresses<A> {
    #[inline]
    pub fn of(bare: &Bare<'_>) -> Result<Self, DropReason> {
        let mut addresses = match bare.ether_type {
            EtherType::ARP => Self::of_arp(bare.packet)?,
            other => Self::of_ip(other, bare.packet)?,
        };
        addresses.sender.take_if(|(_, address)| !address.is_interface());
        addresses.other.take_if(|(_, address)| !address.is_interface());
        addresses.destination.take_if(|_| bare.is_broadcast);
        Ok(addresses)
    }

    fn of_arp(packet: &[u8]) -> Result<Self, DropReason> {
        let Arp { operation, sender, sender_ip, target, target_ip } = Arp::<A>::parse(packet)?;
        let is_answer = operation != arp::REQUEST && target_ip != sender_ip;
        Ok(Self {
            source: sender_ip.into(),
            destination: is_answer.then_some(target_ip.into()),
            group: None,
            sender: Some((sender_ip.into(), sender)),
            other: is_answer.then_some((target_ip.into(), target)),
        })
    }

    #[inline]
    fn of_ip(ether_type: EtherType, packet: &[u8]) -> Result<Self, DropReason> {
        let ip = ip::inspect(ether_type.0, packet)?;
        let group = Some(ip.destination).filter(IpAddr::is_multicast);
        let is_broadcast = matches!(ip.destination, IpAddr::V4(to) if to.is_broadcast());
        let destination = (group.is_none() && !is_broadcast).then_some(ip.destination);
        let mut addresses =
            Self { source: ip.source, destination, group, sender: None, other: None };
        if ip.kind == Kind::Discovery {
            let (summary, [source, target]) = (nd::summary(packet)?, A::in_discovery(packet)?);
            let target = summary.target.map(IpAddr::V6).zip(target);
            (addresses.sender, addresses.other) = match summary.message {
                Message::NeighborAdvertisement => (target, None),
                _ => (source.map(|address| (ip.source, address)), target),
            };
        }
        Ok(addresses)
    }
}
