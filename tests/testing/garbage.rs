//! An `Interface` outlives whatever a peer sends it. Checksums are right, or little would be read.

use std::net::IpAddr;

use etherparse::checksum::Sum16BitWords;
use ipoib::smoltcp::socket::{tcp, udp};
use ipoib::testing::Subnet;
use ipoib::{Config, Link, Port, PortOptions};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::strategy::ValueTree;
use proptest::test_runner::TestRunner;

use crate::node::{Pair, ip, seconds};

const PACKETS: usize = 20_000;
const PORT: u8 = 1;
/// The sender's and the server's come first.
const V4: [&str; 8] = [
    "10.0.0.9",
    "10.0.0.2",
    "0.0.0.0",
    "10.0.0.255",
    "255.255.255.255",
    "224.0.0.1",
    "127.0.0.1",
    "198.51.100.1",
];
const V6: [&str; 8] =
    ["fd00::9", "fd00::2", "::", "ff02::1", "ff02::1:ff00:2", "fe80::9", "::1", "2001:db8::1"];
/// Protocols, with the place of the checksum and the first bytes that make sense.
const KINDS: [(u8, Option<usize>, &[u8]); 14] = [
    (1, Some(2), &[8, 0]),
    (1, Some(2), &[3, 3, 0, 0, 0, 0, 0, 0, 0x45]),
    (2, Some(2), &[0x11]),
    (6, Some(16), &[0, 9, 0, PORT, 0, 0, 0, 0, 0, 0, 0, 0, 0x70, 2, 1, 0, 0, 0, 0, 0, 2, 4]),
    (6, Some(16), &[0, 9, 0, PORT]),
    (17, Some(6), &[0, 9, 0, PORT]),
    (17, Some(6), &[]),
    (58, Some(2), &[128, 0]),
    (58, Some(2), &[130, 0]),
    (58, Some(2), &[1, 4, 0, 0, 0, 0, 0, 0, 0x60]),
    (44, None, &[17, 0, 0]),
    (44, None, &[44, 0, 0]),
    (0, None, &[58, 0]),
    (253, None, &[]),
];

fn octets(address: &str) -> Vec<u8> {
    match ip(address) {
        IpAddr::V4(it) => it.octets().into(),
        IpAddr::V6(it) => it.octets().into(),
    }
}

fn checksum(bytes: &[u8]) -> [u8; 2] {
    Sum16BitWords::new().add_slice(bytes).ones_complement().to_ne_bytes()
}

/// An Ethernet type, and the packet.
fn packet() -> impl Strategy<Value = Vec<u8>> {
    let end = |usual: usize| prop_oneof![2 => Just(usual), 1 => 0..8_usize];
    let byte =
        prop_oneof![6 => Just(0), 3 => select(&[1, 2, 4, 8, 9, 16, 17][..]), 1 => any::<u8>()];
    let fragment = prop_oneof![3 => Just(0_u16), 1 => (0..2_u16, 0..4_u16).prop_map(|(more, at)| more << 13 | at)];
    let tail = prop::collection::vec(byte, 0..64);
    (any::<bool>(), end(0), end(1), select(&KINDS[..]), fragment, tail).prop_map(
        |(is_v4, from, to, (protocol, place, start), fragment, tail)| {
            let ends = [from, to].map(|it| octets(if is_v4 { V4[it] } else { V6[it] })).concat();
            let mut payload = [start, &tail].concat();
            let len = payload.len() as u8;
            if let Some(place) = place.filter(|&it| it + 2 <= payload.len()) {
                if protocol == 17 {
                    payload[4..6].copy_from_slice(&[0, len]);
                }
                payload[place..place + 2].fill(0);
                let pseudo_header = [&ends[..], &[0, protocol, 0, len]].concat();
                let sum = checksum(
                    &[if protocol > 2 { &pseudo_header[..] } else { &[] }, &payload].concat(),
                );
                payload[place..place + 2].copy_from_slice(&sum);
            }
            if !is_v4 {
                let hops = if start.first() == Some(&130) { 1 } else { 255 };
                return [&[0x86, 0xdd, 0x60, 0, 0, 0, 0, len, protocol, hops], &ends[..], &payload]
                    .concat();
            }
            let [high, low] = fragment.to_be_bytes();
            let mut header =
                [&[0x45, 0, 0, 20 + len, 0, 0, high, low, 64, protocol, 0, 0], &ends[..]].concat();
            let sum = checksum(&header);
            header[10..12].copy_from_slice(&sum);
            [&[8, 0], &header[..], &payload].concat()
        },
    )
}

#[test]
fn an_interface_still_echoes_after_any_packets() {
    let mut pair = Pair::on(Subnet::new());
    pair.server.interface.add_address(ip(V6[1]), 64).unwrap();
    let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 4], vec![0; 512]);
    let echo = pair.server.sockets.add(udp::Socket::new(buffer(), buffer()));
    pair.server.sockets.get_mut::<udp::Socket>(echo).bind(u16::from(PORT)).unwrap();
    let buffer = || tcp::SocketBuffer::new(vec![0; 512]);
    let listener = pair.server.sockets.add(tcp::Socket::new(buffer(), buffer()));

    let port = Port::open(&pair.subnet.add_port().device(), &PortOptions::default()).unwrap();
    let mut link = Link::new(port, Config::default(), pair.subnet.now()).unwrap();
    let (own, mut server) = (link.mac().octets(), None);
    // RFC 826. Its answer gives the MAC by which this link knows the server.
    let question = [
        &[0xff; 6][..],
        &own,
        &[8, 6, 0, 1, 8, 0, 6, 4, 0, 1],
        &own,
        &octets(V4[0]),
        &[0; 6],
        &octets(V4[1]),
    ];
    let (mut random, packets, mut answers) = (TestRunner::deterministic(), packet(), 0);
    for number in 0..PACKETS {
        let frame = server.map_or_else(
            || question.concat(),
            |to: [u8; 6]| {
                [&to[..], &own, &packets.new_tree(&mut random).unwrap().current()].concat()
            },
        );
        let _ = link.send(&frame);
        let turn = || {
            link.poll(pair.subnet.now());
            let mut hear = |frame: &[u8]| match frame[12..22] {
                [8, 6, .., 2] => server = server.or(frame[6..12].try_into().ok()),
                [8, 0, ..] => answers += 1,
                _ => {}
            };
            while link.receive(&mut hear).is_some() {}
            pair.server.turn()
        };
        pair.subnet.run(seconds(1) / 200, turn).unwrap();
        let socket = pair.server.sockets.get_mut::<udp::Socket>(echo);
        if let Ok((_, sender)) = socket.recv() {
            let _ = socket.send_slice(b"echo", sender);
        }
        if number % 20 == 0 {
            let socket = pair.server.sockets.get_mut::<tcp::Socket>(listener);
            socket.abort();
            socket.listen(u16::from(PORT)).unwrap();
        }
    }
    assert!(answers > PACKETS / 50, "{answers}");
    pair.run(seconds(30)).unwrap();
    assert!(pair.echoes(b"still there"));
}
