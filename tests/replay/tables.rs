//! A table that fills up is named in the summary.

use etherparse::PacketBuilder;
use ipoib::internal::Format;

use crate::build::*;
use crate::framing::convert;
use crate::replay;

fn full_tables(link_type: u32, records: impl Iterator<Item = Vec<u8>>) -> Vec<&'static str> {
    let file = pcap(link_type, &records.collect::<Vec<_>>());
    replay(&file).summary.full_tables.into_iter().collect()
}

fn from_host(host: u32) -> Vec<u8> {
    udp((0x0b00_0000 + host).to_be_bytes(), ip(1), 28)
}

#[test]
fn ip_addresses_on_either_side() {
    let on_ipoib = |host| cooked(32, &[], IPV4, &from_host(host));
    assert_eq!(full_tables(113, (0..28_672).map(on_ipoib)), ["addresses"]);
    let behind_a_router = |host| cooked(1, &mac(1), IPV4, &from_host(host));
    assert_eq!(full_tables(113, (0..28_672).map(behind_a_router)), ["addresses"]);
}

#[test]
fn queue_pairs_but_not_the_caches_that_lose_nothing() {
    let packet = |qpn: u32| {
        let mut packet = datagram(1, 2, &encapsulated(IPV4, &from_host(0)));
        packet[24..28].copy_from_slice(&(0x100 + qpn).to_be_bytes());
        packet
    };
    assert_eq!(full_tables(247, (0..1000).map(packet)), [""; 0]);
    assert_eq!(full_tables(247, (0..28_672).map(packet)), ["addresses"]);
}

#[test]
fn the_links_stations() {
    let frame = |host| frame(mac(0), mac(host), &from_host(0));
    assert_eq!(full_tables(1, (1..16_000).map(frame)), [""; 0]);
    assert_eq!(full_tables(1, (1..16_400).map(frame)), ["stations"]);
}

#[test]
fn the_links_groups() {
    let frame = |group: u16| {
        let [high, low] = group.to_be_bytes();
        frame([1, 0, 0x5e, 0, high, low], mac(1), &udp(ip(1), [239, 0, high, low], 28))
    };
    assert_eq!(full_tables(1, (0..16_000).map(frame)), [""; 0]);
    assert_eq!(full_tables(1, (0..16_400).map(frame)), ["groups"]);
}

#[test]
fn connections_in_mid_message() {
    let first = |from| message(from, 0, 0, &encapsulated(IPV4, &udp(ip(1), ip(2), 3000))).remove(0);
    assert_eq!(full_tables(247, (1..=128).chain([7]).map(first)), [""; 0]);
    assert_eq!(full_tables(247, (1..=129).map(first)), ["connections"]);
}

/// A Discover (1) or an Offer (2), laid out as in RFC 2131 §2.
fn dhcp(kind: u8, client: u32) -> Vec<u8> {
    let mut message = [0; 300];
    message[..3].copy_from_slice(&[kind, 1, 6]);
    message[4..8].copy_from_slice(&client.to_be_bytes());
    message[28..34].copy_from_slice(&mac(client));
    message[236..244].copy_from_slice(&[99, 130, 83, 99, 53, 1, kind, 255]);
    let (sender, source, ports) =
        if kind == 1 { (client, [0; 4], (68, 67)) } else { (0, ip(1), (67, 68)) };
    let mut packet = [0; 328];
    let builder = PacketBuilder::ipv4(source, [255; 4], 64).udp(ports.0, ports.1);
    builder.write_to_slice(&mut packet, &message).unwrap();
    frame(BROADCAST, mac(sender), &packet)
}

#[test]
fn dhcp_requests_that_await_their_replies() {
    let boot = |clients| {
        let each = |kind| (1..=clients).map(move |client| dhcp(kind, client));
        pcap(1, &each(1).chain(each(2)).collect::<Vec<_>>())
    };
    let fitting = replay(&convert(&boot(1024), Format::Erf));
    let chaddrs: Vec<_> = fitting.delivered.iter().map(|frame| &frame.bytes[70..76]).collect();
    assert!(chaddrs[..1024] == chaddrs[1024..] && fitting.summary.full_tables.is_empty());
    for file in [boot(1025), convert(&boot(1025), Format::Erf)] {
        assert_eq!(replay(&file).summary.full_tables, ["dhcp"].into());
    }
}
