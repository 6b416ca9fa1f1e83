//! The frames that the benchmarks send.

use std::net::Ipv4Addr;

use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::wire::arp::{self, Arp};

/// As in iperf3's small-packet test.
const PAYLOAD_LEN: u8 = 64;

pub fn frame(to: MacAddress, from: MacAddress, ether_type: u16, packet: &[u8]) -> Vec<u8> {
    [&to.octets()[..], &from.octets(), &ether_type.to_be_bytes(), packet].concat()
}

pub fn source_of(frame: &[u8]) -> MacAddress {
    MacAddress::new(frame[6..12].try_into().expect("six bytes"))
}

/// With no checksums, which a link does not look at once it knows the station.
pub fn udp() -> Vec<u8> {
    let ip = [0x45, 0, 0, 28 + PAYLOAD_LEN, 0, 0, 0x40, 0, 64, 17, 0, 0, 10, 0, 0, 1, 10, 0, 0, 2];
    [&ip[..], &[0, 9, 0, 9, 0, 8 + PAYLOAD_LEN, 0, 0], &[0; PAYLOAD_LEN as usize]].concat()
}

pub fn arp_request<H: Default>(sender: H) -> Arp<H> {
    let (sender_ip, target_ip) = (Ipv4Addr::new(10, 0, 0, 2), Ipv4Addr::new(10, 0, 0, 1));
    Arp { operation: arp::REQUEST, sender, sender_ip, target: H::default(), target_ip }
}

pub fn arp_frame(from: MacAddress) -> Vec<u8> {
    let mut request = [0; 28];
    arp_request(from).emit(&mut request);
    frame(MacAddress::BROADCAST, from, 0x0806, &request)
}

pub fn arp_sender(frame: &[u8]) -> Option<MacAddress> {
    (frame[12..14] == [8, 6]).then(|| source_of(frame))
}

/// An IGMPv2 report for 239.1.0.0 plus `number`.
pub fn report(from: MacAddress, number: u16) -> Vec<u8> {
    let [high, low] = number.to_be_bytes();
    let mut message = [0x16, 0, 0, 0, 239, 1, high, low];
    let checksum = !smoltcp::wire::checksum::data(&message);
    message[2..4].copy_from_slice(&checksum.to_be_bytes());
    let mut ip = [0x45, 0, 0, 28, 0, 0, 0, 0, 1, 2, 0, 0, 10, 0, 0, 1, 239, 1, high, low];
    let checksum = !smoltcp::wire::checksum::data(&ip);
    ip[10..12].copy_from_slice(&checksum.to_be_bytes());
    frame(MacAddress::new([1, 0, 0x5e, 1, high, low]), from, 0x0800, &[&ip[..], &message].concat())
}
