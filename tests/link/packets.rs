//! Packets put together from the RFCs' layouts, without the driver's own wire code.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{Gid, Guid, Lid, LinkAddress, MacAddress, PKey, QKey, Qpn};

pub const BROADCAST: MacAddress = MacAddress::BROADCAST;

/// The sender of the link's ARP questions (RFC 7600).
pub const ASKER: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

pub fn guest(number: u8) -> MacAddress {
    MacAddress::new([0x52, 0x54, 0, 0, 0, number])
}

/// One of the MACs of a flood.
pub fn ghost(number: u8) -> MacAddress {
    MacAddress::new([2, 0xaa, 0, 0, 0, number])
}

pub fn v6(text: &str) -> Ipv6Addr {
    text.parse().unwrap()
}

pub fn mac_at(bytes: &[u8], offset: usize) -> MacAddress {
    MacAddress::new(bytes[offset..offset + 6].try_into().unwrap())
}

pub fn destination(frame: &[u8]) -> MacAddress {
    mac_at(frame, 0)
}

pub fn source(frame: &[u8]) -> MacAddress {
    mac_at(frame, 6)
}

pub fn is_from_the_driver(frame: &[u8]) -> bool {
    frame[6] & 0xf == 0xe
}

/// RFC 1071. It gives 0 over bytes that hold their own checksum.
pub fn checksum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u32::from(pair[0]) << 8 | u32::from(*pair.get(1).unwrap_or(&0));
    let sum: u32 = bytes.chunks(2).map(word).sum();
    let sum = (sum >> 16) + (sum & 0xffff);
    !((sum >> 16) + sum) as u16
}

fn octets(ip: IpAddr) -> Vec<u8> {
    match ip {
        IpAddr::V4(ip) => ip.octets().into(),
        IpAddr::V6(ip) => ip.octets().into(),
    }
}

fn transport_checksum(addresses: &[u8], protocol: u8, segment: &[u8]) -> u16 {
    checksum(&[addresses, &[0, protocol], &(segment.len() as u16).to_be_bytes(), segment].concat())
}

#[track_caller]
pub fn assert_checksums(packet: &[u8]) {
    if packet[0] >> 4 == 4 {
        assert_eq!(checksum(&packet[..20]), 0);
        assert_eq!(usize::from(u16::from_be_bytes([packet[2], packet[3]])), packet.len());
        let sum = match packet[9] {
            1 => checksum(&packet[20..]),
            protocol => transport_checksum(&packet[12..20], protocol, &packet[20..]),
        };
        assert_eq!(sum, 0);
    } else {
        assert_eq!(usize::from(u16::from_be_bytes([packet[4], packet[5]])) + 40, packet.len());
        assert_eq!(transport_checksum(&packet[8..40], packet[6], &packet[40..]), 0);
    }
}

/// An IP packet, with the checksum at `checksum_at` of the segment filled in. IPv4 has DF clear.
pub fn ip_packet(
    from: IpAddr,
    to: IpAddr,
    protocol: u8,
    mut segment: Vec<u8>,
    checksum_at: usize,
) -> Vec<u8> {
    let addresses = [octets(from), octets(to)].concat();
    let sum = match protocol {
        1 | 2 => checksum(&segment),
        _ => transport_checksum(&addresses, protocol, &segment),
    };
    let sum = if sum == 0 && protocol == 17 { 0xffff } else { sum };
    segment[checksum_at..checksum_at + 2].copy_from_slice(&sum.to_be_bytes());
    if from.is_ipv6() {
        let [high, low] = (segment.len() as u16).to_be_bytes();
        return [&[0x60, 0, 0, 0, high, low, protocol, 255][..], &addresses, &segment].concat();
    }
    let [high, low] = (segment.len() as u16 + 20).to_be_bytes();
    reseal(
        [&[0x45, 0, high, low, 0, 7, 0, 0, 64, protocol, 0, 0][..], &addresses, &segment].concat(),
    )
}

fn reseal(mut packet: Vec<u8>) -> Vec<u8> {
    packet[10..12].fill(0);
    let sum = checksum(&packet[..20]);
    packet[10..12].copy_from_slice(&sum.to_be_bytes());
    packet
}

pub fn dont_fragment(mut packet: Vec<u8>) -> Vec<u8> {
    packet[6] |= 0x40;
    reseal(packet)
}

pub fn udp_between(from: (IpAddr, u16), to: (IpAddr, u16), data: &[u8]) -> Vec<u8> {
    let header = [from.1, to.1, data.len() as u16 + 8, 0].map(u16::to_be_bytes);
    ip_packet(from.0, to.0, 17, [header.as_flattened(), data].concat(), 6)
}

pub fn udp(from: IpAddr, to: IpAddr, port: u16, data: &[u8]) -> Vec<u8> {
    udp_between((from, 40_000), (to, port), data)
}

pub fn tcp(from: IpAddr, to: IpAddr, sequence: u32, data: &[u8]) -> Vec<u8> {
    let rest = [0, 0, 0, 1, 0x50, 0x10, 0xff, 0xff, 0, 0, 0, 0];
    ip_packet(
        from,
        to,
        6,
        [&[0x9c, 0x40, 0, 80][..], &sequence.to_be_bytes(), &rest, data].concat(),
        16,
    )
}

fn ether_type(packet: &[u8]) -> [u8; 2] {
    match packet[0] >> 4 {
        4 => [0x08, 0x00],
        6 => [0x86, 0xdd],
        _ => [0x08, 0x06],
    }
}

/// An Ethernet frame around an IP or ARP packet.
pub fn frame(to: MacAddress, from: MacAddress, packet: &[u8]) -> Vec<u8> {
    [&to.octets()[..], &from.octets(), &ether_type(packet), packet].concat()
}

pub fn tagged(vlan: u16, frame: &[u8]) -> Vec<u8> {
    [&frame[..12], &[0x81, 0], &vlan.to_be_bytes(), &frame[12..]].concat()
}

/// IPoIB's header before an IP or ARP packet.
pub fn encapsulated(packet: &[u8]) -> Vec<u8> {
    [&ether_type(packet)[..], &[0, 0], packet].concat()
}

/// ARP for either kind of link, told apart by the length of the addresses.
pub fn arp(
    operation: u8,
    sender: &[u8],
    sender_ip: Ipv4Addr,
    target: &[u8],
    target_ip: Ipv4Addr,
) -> Vec<u8> {
    let hardware = if sender.len() == 6 { 1 } else { 32 };
    let fixed = [0, hardware, 8, 0, sender.len() as u8, 4, 0, operation];
    [&fixed, sender, &sender_ip.octets(), target, &target_ip.octets()].concat()
}

pub fn arp_request(from: MacAddress, own: Ipv4Addr, sought: Ipv4Addr) -> Vec<u8> {
    frame(BROADCAST, from, &arp(1, &from.octets(), own, &[0; 6], sought))
}

pub fn arp_reply(from: MacAddress, own: Ipv4Addr, to: MacAddress, asker: Ipv4Addr) -> Vec<u8> {
    frame(to, from, &arp(2, &from.octets(), own, &to.octets(), asker))
}

fn discovery(
    from: Ipv6Addr,
    to: Ipv6Addr,
    head: [u8; 8],
    target: Ipv6Addr,
    option: u8,
    address: &[u8],
) -> Vec<u8> {
    let option: &[u8] = if address.len() == 6 { &[option, 1] } else { &[option, 3, 0, 0] };
    ip_packet(
        from.into(),
        to.into(),
        58,
        [&head, &target.octets()[..], option, address].concat(),
        2,
    )
}

pub fn solicitation(from: Ipv6Addr, to: Ipv6Addr, target: Ipv6Addr, address: &[u8]) -> Vec<u8> {
    discovery(from, to, [135, 0, 0, 0, 0, 0, 0, 0], target, 1, address)
}

/// `flags`: 0x80 router, 0x40 solicited, 0x20 override.
pub fn advertisement(target: Ipv6Addr, to: Ipv6Addr, flags: u8, address: &[u8]) -> Vec<u8> {
    discovery(target, to, [136, 0, 0, 0, flags, 0, 0, 0], target, 2, address)
}

pub fn group_mac(group: IpAddr) -> MacAddress {
    MacAddress::new(match octets(group)[..] {
        [_, b, c, d] => [1, 0, 0x5e, b & 0x7f, c, d],
        [.., a, b, c, d] => [0x33, 0x33, a, b, c, d],
        _ => unreachable!(),
    })
}

fn source_for(group: IpAddr) -> IpAddr {
    if group.is_ipv4() { "10.0.0.99" } else { "fe80::99" }.parse().unwrap()
}

pub fn to_group(from: MacAddress, group: &str) -> Vec<u8> {
    let group = group.parse().unwrap();
    frame(group_mac(group), from, &udp(source_for(group), group, 5000, b"multicast"))
}

/// An IGMPv3 or MLDv2 report that listens to a group, or leaves it.
pub fn report(from: MacAddress, group: &str, listens: bool) -> Vec<u8> {
    record(from, group, if listens { 4 } else { 3 })
}

/// The same in answer to a query.
pub fn answer(from: MacAddress, group: &str) -> Vec<u8> {
    record(from, group, 2)
}

/// A report with one record of a type from RFC 3376 §4.2.12, and no sources.
pub fn record(from: MacAddress, group: &str, record_type: u8) -> Vec<u8> {
    let group: IpAddr = group.parse().unwrap();
    let (routers, protocol, kind) =
        if group.is_ipv4() { ("224.0.0.22", 2, 0x22) } else { ("ff02::16", 58, 143) };
    let message = [&[kind, 0, 0, 0, 0, 0, 0, 1, record_type, 0, 0, 0][..], &octets(group)].concat();
    let routers = routers.parse().unwrap();
    frame(group_mac(routers), from, &ip_packet(source_for(group), routers, protocol, message, 2))
}

/// An interface on the fabric that the test speaks for.
#[derive(Clone, Copy)]
pub struct Stranger {
    pub lid: Lid,
    pub address: LinkAddress,
}

impl Stranger {
    pub fn new(lid: u16, guid: u64, qpn: u32) -> Self {
        Self {
            lid: Lid::new(lid),
            address: LinkAddress::new(Qpn::new(qpn), Gid::link_local(Guid::new(guid))),
        }
    }

    pub fn envelope(&self, lid: Lid, to: LinkAddress) -> Envelope {
        Envelope {
            source_lid: self.lid,
            source_qpn: self.address.qpn,
            destination_lid: lid,
            destination_qpn: to.qpn,
            pkey: PKey::DEFAULT,
            qkey: QKey::new(0x0b1b),
            ..Envelope::default()
        }
    }

    pub fn arp_request(&self, own: Ipv4Addr, sought: Ipv4Addr) -> Vec<u8> {
        encapsulated(&arp(1, &self.address.octets(), own, &[0; 20], sought))
    }
}
