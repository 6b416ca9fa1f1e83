//! ARP and ND as a visitor to a link speaks them: one that has only the link-local addresses that come
//! of its MAC.

use std::net::{IpAddr, Ipv4Addr};

use etherparse::EtherType;
use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::group_mac;
use ipoib_netstack::internal::translate::{icmp, nd};
use ipoib_netstack::internal::wire::arp::{self, Arp};
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::ip::Layout;

use crate::capture::frame::Bare;
use crate::interface::link_local;
use crate::replay::addresses::PacketAddresses;

/// Of a solicitation or an advertisement with one address option.
const LONGEST_MESSAGE: usize = 72;

/// One end of a frame: a MAC, in the partition that has this tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Speaker {
    pub vlan: Option<u16>,
    pub mac: MacAddress,
}

/// The link's usual MAC would give it the link-local address of a driver on the same port.
pub(crate) fn visitor_mac(seed: u64) -> MacAddress {
    let [_, _, _, b, c, d, e, f] = seed.to_be_bytes();
    MacAddress::new([2, b, c, d, e, f])
}

impl Speaker {
    pub fn frame(self, destination: MacAddress, ether_type: u16, packet: &[u8]) -> Vec<u8> {
        let header = EthernetHeader { destination, source: self.mac, vlan: self.vlan, ether_type };
        let mut frame = vec![0; header.header_len()];
        header.emit(&mut frame);
        frame.extend_from_slice(packet);
        frame
    }

    fn arp(self, to: MacAddress, operation: u16, (own, other): (Ipv4Addr, Ipv4Addr)) -> Vec<u8> {
        let target = if operation == arp::REPLY { to } else { MacAddress::default() };
        let arp = Arp { operation, sender: self.mac, sender_ip: own, target, target_ip: other };
        self.message(to, ether_type::ARP, |out| arp.emit(out))
    }

    fn message(self, to: MacAddress, kind: u16, write: impl FnOnce(&mut [u8]) -> usize) -> Vec<u8> {
        let mut packet = [0; LONGEST_MESSAGE];
        let len = write(&mut packet);
        self.frame(to, kind, &packet[..len])
    }

    /// Asks who has `ip`, and changes nobody's cache for another's address. In IPv4 that takes a
    /// probe (RFC 5227 §2.1.1). `to` is one MAC, or with `None` everyone who may have it.
    pub fn question(self, ip: IpAddr, to: Option<MacAddress>) -> Vec<u8> {
        match ip {
            IpAddr::V4(ip) => {
                let to = to.unwrap_or(MacAddress::BROADCAST);
                self.arp(to, arp::REQUEST, (Ipv4Addr::UNSPECIFIED, ip))
            }
            IpAddr::V6(ip) => {
                let group = icmp::solicited_node(ip);
                let (to, at) = to.map_or((group_mac(group.into()), group), |mac| (mac, ip));
                self.message(to, ether_type::IPV6, |out| {
                    icmp::neighbor_solicitation(out, link_local(self.mac), at, ip, self.mac)
                })
            }
        }
    }

    /// Asks everyone from a link-local address (RFC 3927 §2.1). Linux answers no probe by proxy,
    /// and with a reverse-path filter nothing else from a stranger, so it takes both.
    pub fn named_question(self, ip: IpAddr) -> Vec<u8> {
        let (IpAddr::V4(ip), [.., c, d]) = (ip, self.mac.octets()) else {
            return self.question(ip, None);
        };
        self.arp(MacAddress::BROADCAST, arp::REQUEST, (Ipv4Addr::new(169, 254, 1 + c % 254, d), ip))
    }

    /// Tells everyone that `ip` is here (RFC 5227 §2.3, RFC 4861 §7.2.6).
    pub fn announcement(self, ip: IpAddr) -> Vec<u8> {
        match ip {
            IpAddr::V4(ip) => self.arp(MacAddress::BROADCAST, arp::REQUEST, (ip, ip)),
            IpAddr::V6(ip) => {
                self.message(group_mac(icmp::ALL_NODES.into()), ether_type::IPV6, |out| {
                    icmp::unsolicited_advertisement(out, ip, self.mac, false)
                })
            }
        }
    }

    /// The owner's answer.
    pub fn answer(self, &Question { sought, asker: (mac, ip) }: &Question) -> Vec<u8> {
        match (sought, ip) {
            (IpAddr::V4(own), IpAddr::V4(other)) => self.arp(mac, arp::REPLY, (own, other)),
            (IpAddr::V6(own), IpAddr::V6(other)) if !other.is_unspecified() => {
                self.message(mac, ether_type::IPV6, |out| {
                    icmp::solicited_advertisement(out, own, other, self.mac)
                })
            }
            // Duplicate address detection has no address to be answered at (RFC 4861 §7.2.4).
            _ => self.announcement(sought),
        }
    }
}

/// An ARP request or a neighbour solicitation.
pub(crate) struct Question {
    pub sought: IpAddr,
    asker: (MacAddress, IpAddr),
}

impl Question {
    /// The MAC of a node that is about to take the address (RFC 4862 §5.4.2). An ARP probe shows
    /// no such thing, since `doctor` and other players send them too.
    pub fn applicant(&self) -> Option<MacAddress> {
        (self.asker.1 == std::net::Ipv6Addr::UNSPECIFIED).then_some(self.asker.0)
    }

    pub fn parse(header: &EthernetHeader, packet: &[u8]) -> Option<Self> {
        let (sought, asker): (IpAddr, IpAddr) = match header.ether_type {
            ether_type::ARP => {
                let arp = Arp::<MacAddress>::parse(packet).ok()?;
                (arp.operation == arp::REQUEST)
                    .then(|| (arp.target_ip.into(), arp.sender_ip.into()))?
            }
            _ => {
                let message = nd::summary(packet).ok()?;
                let is_question = message.message == nd::Message::NeighborSolicitation;
                (message.target.filter(|_| is_question)?.into(), Layout::parse(packet).ok()?.source)
            }
        };
        (sought != asker).then_some(Self { sought, asker: (header.source, asker) })
    }
}

/// The address that an ARP or ND packet gives as its sender's own, and the MAC for it.
pub(crate) fn claim(header: &EthernetHeader, packet: &[u8]) -> Option<(IpAddr, MacAddress)> {
    PacketAddresses::of(&Bare::new(EtherType(header.ether_type), packet)).ok()?.sender
}
