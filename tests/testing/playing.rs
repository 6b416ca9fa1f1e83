//! The player. The counts are tshark's, of the captures that pcaps/README.md describes.

use std::fs;

use etherparse::{Icmpv4Type, Icmpv6Type, PacketBuilder, SlicedPacket, TransportSlice};
use ipoib::ErrorKind;
use ipoib::testing::{PlayOptions, Played, Subnet};

use crate::node::{Node, ip, seconds};

fn capture(name: &str) -> Vec<u8> {
    fs::read(format!("{}/pcaps/{name}.pcap", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn play_at(file: &[u8], addresses: &[&str], options: &PlayOptions) -> (Played, Subnet) {
    let subnet = Subnet::new();
    let mut node = Node::new(&subnet, addresses);
    let played = subnet.play(file, options, || node.turn()).unwrap();
    let summary = &played.summary;
    assert_eq!(summary.read, summary.converted + summary.skipped.values().sum::<u64>());
    (played, subnet)
}

/// The identifier and the sequence number of each.
fn echo_replies(played: &Played) -> Vec<(u16, u16)> {
    let reply = |frame: &[u8]| match SlicedPacket::from_ethernet(frame).unwrap().transport? {
        TransportSlice::Icmpv4(icmp) => match icmp.icmp_type() {
            Icmpv4Type::EchoReply(echo) => Some((echo.id, echo.seq)),
            _ => None,
        },
        TransportSlice::Icmpv6(icmp) => match icmp.icmp_type() {
            Icmpv6Type::EchoReply(echo) => Some((echo.id, echo.seq)),
            _ => None,
        },
        _ => None,
    };
    played.answers.iter().filter_map(|answer| reply(&answer.bytes)).collect()
}

/// An Ethernet capture of datagrams for 10.0.0.1's echo port, each from a host at its second.
fn echo_requests(senders: impl IntoIterator<Item = (u8, u32)>) -> Vec<u8> {
    let mut file = [0xa1b2_c3d4_u32, 0x0004_0002, 0, 0, 65535, 1].map(u32::to_le_bytes).concat();
    for (host, second) in senders {
        let builder = PacketBuilder::ethernet2([2, 0, 0, 0, 0, host], [2, 0, 0, 0, 0, 1]);
        let mut frame = [0; 60];
        let builder = builder.ipv4([10, 0, 0, host], [10, 0, 0, 1], 64).udp(5000, 7);
        builder.write_to_slice(&mut frame, &[host; 18]).unwrap();
        file.extend([second, 0, 60, 60].map(u32::to_le_bytes).concat());
        file.extend(frame);
    }
    file
}

#[test]
fn a_service_answers_a_capture_and_survives_a_cable_pull() {
    let (subnet, file) = (Subnet::new(), capture("lab/arp-path-ping4.wire"));
    let mut node = Node::new(&subnet, &["10.0.0.1"]);
    for _ in 0..2 {
        let played = subnet.play(&file[..], &PlayOptions::default(), || node.turn()).unwrap();
        assert_eq!(echo_replies(&played)[..3], [(0x30, 1), (0x30, 2), (0x30, 3)]);
        node.port.pull_cable();
        subnet.run(seconds(60), || node.turn()).unwrap();
        assert_eq!(node.state(), "port_down");
        node.port.plug_cable();
    }
}

#[test]
fn each_kind_of_capture_is_answered() {
    for (name, address, expected) in [
        ("lab/arp-path-ping4.ib0", "10.0.0.1", &[(0x30, 1), (0x30, 2), (0x30, 3)][..]),
        ("lab/ipv6-dad-nd-ping6.wire", "fd00::1", &[(0x44, 1), (0x44, 2)]),
        ("tap/ipv4", "192.0.2.1", &[(0x16f, 0), (0x16f, 1)]),
        ("converted/raw-ipv4", "192.0.2.1", &[(0x16f, 0), (0x16f, 1)]),
    ] {
        let (played, _) = play_at(&capture(name), &[address], &PlayOptions::default());
        assert!(echo_replies(&played).starts_with(expected), "{name}: {played:?}");
        assert_eq!(Vec::from_iter(played.live), [ip(address)], "{name}");
    }
}

#[test]
fn a_live_party_is_not_impersonated() {
    let subnet = Subnet::new();
    let mut node = Node::new(&subnet, &["10.0.0.1"]);
    let file = capture("lab/arp-path-ping4.wire");
    let played = subnet.play(&file[..], &PlayOptions::default(), || node.turn()).unwrap();
    // An ARP reply, three echo replies, and three echo requests of which one has two fragments.
    assert_eq!(played.summary.skipped["live_sender"], 8);
    for packet in subnet.take_packets().iter().filter(|it| it.source != node.port.lid()) {
        let source = match packet.ip() {
            Some(ip) => &ip[12..16],
            // RFC 4391 §9.2: the sender's IP address follows its 20-byte link address.
            None => &packet.payload[4 + 8 + 20..][..4],
        };
        assert_ne!(source, [10, 0, 0, 1]);
    }
    assert_eq!(node.interface.link().unwrap().counters().duplicate_addresses, 0);
}

#[test]
fn a_sender_that_comes_alive_is_given_up() {
    let subnet = Subnet::new();
    let mut nodes = vec![Node::new(&subnet, &["10.0.0.1"])];
    let file = echo_requests([(2, 0), (2, 10), (3, 10)]);
    let turn = || {
        if subnet.now().secs() == 5 && nodes.len() == 1 {
            nodes.push(Node::new(&subnet, &["10.0.0.2"]));
        }
        nodes.iter_mut().try_for_each(Node::turn)
    };
    let played = subnet.play(&file[..], &PlayOptions::default(), turn).unwrap();
    assert_eq!((played.summary.skipped["live_sender"], played.answered["udp"]), (1, 2));
}

#[test]
fn a_live_router_stays_live_whatever_else_it_claims() {
    let ethernet = |kind: u8| [&[0xff; 6][..], &[2, 0, 0, 0, 0, 9, 8, kind]].concat();
    let arp = |own: u8| {
        let sender = [2, 0, 0, 0, 0, 9, 10, 0, 0, own];
        let body = [&[0, 1, 8, 0, 6, 4, 0, 1][..], &sender, &[0; 6], &[10, 0, 0, 77], &[0; 18]];
        [[0, 0, 60, 60].map(u32::to_le_bytes).concat(), ethernet(6), body.concat()].concat()
    };
    let forwarded = echo_requests([(9, 0)]);
    let (header, forwarded) = forwarded.split_at(24);
    let file = [header, &arp(1), forwarded, &(100..120).flat_map(arp).collect::<Vec<_>>()].concat();
    let (played, _) = play_at(&file, &["10.0.0.1"], &PlayOptions::default());
    assert_eq!(played.summary.converted, 0, "{played:?}");
}

#[test]
fn a_missing_receiver_is_counted() {
    let (played, _) = play_at(&echo_requests([(2, 0), (3, 0)]), &[], &PlayOptions::default());
    assert_eq!((played.summary.converted, played.summary.skipped["no_receiver"]), (0, 2));
}

#[test]
fn the_speed_scales_the_pauses() {
    for (speed, pause) in [(1.0, 20.0), (0.5, 40.0), (10.0, 2.0), (f64::INFINITY, 0.0)] {
        let mut options = PlayOptions::default();
        options.speed = speed;
        let (played, _) = play_at(&echo_requests([(2, 100), (2, 120)]), &["10.0.0.1"], &options);
        let [first, second] = &played.answers[..] else { panic!("{played:?}") };
        let gap = (second.time - first.time).as_secs_f64();
        assert!((gap - pause).abs() < 0.1, "{speed}: {gap}");
    }
}

#[test]
fn a_damaged_time_makes_no_pause() {
    let file = echo_requests([(2, 1_700_000_000), (2, 0), (2, 1_700_000_001)]);
    let (played, subnet) = play_at(&file, &["10.0.0.1"], &PlayOptions::default());
    assert_eq!(played.answered["udp"], 3);
    assert!(subnet.now().secs() < 10);
}

#[test]
fn more_senders_than_stations_are_all_answered() {
    let file = echo_requests((2..=254).map(|host| (host, 2 * u32::from(host))));
    let (played, _) = play_at(&file, &["10.0.0.1"], &PlayOptions::default());
    assert_eq!((played.summary.converted, played.answered["udp"]), (253, 253));
}

#[test]
fn a_link_that_stays_down_and_a_foreign_file_are_errors() {
    let (subnet, options) = (Subnet::new(), PlayOptions::default());
    let play = |file: &[u8]| subnet.play(file, &options, || Ok::<_, ipoib::Error>(())).unwrap_err();
    assert_eq!(play(b"not a capture at all, but text").kind(), ErrorKind::InvalidInput);
    subnet.stop_manager();
    assert!(play(&echo_requests([(2, 0)])).to_string().contains("no subnet manager"));
}
