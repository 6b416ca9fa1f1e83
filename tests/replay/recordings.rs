//! Every capture in pcaps/, there and back.

use std::fs;

use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use ipoib::internal::Format;
use ipoib::replay::Side;

use crate::build::ARP;
use crate::framing::{convert, records};
use crate::{recording, recording_path, replay, skipped};

fn names(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(recording_path(folder)).unwrap();
    let names = entries.map(|entry| format!("{folder}/{}", entry.unwrap().file_name().display()));
    let names: Vec<_> = names.collect();
    assert!(!names.is_empty());
    names
}

/// Whether the frame must come back unchanged: it holds no link address, and fits the MTU.
fn is_plain(frame: &[u8]) -> bool {
    let packet = SlicedPacket::from_ethernet(frame).unwrap();
    match (packet.net, packet.transport) {
        (Some(NetSlice::Arp(_)), _) => false,
        (_, Some(TransportSlice::Udp(udp))) => ![67, 68].contains(&udp.destination_port()),
        (_, Some(TransportSlice::Icmpv6(icmp))) if (133..=137).contains(&icmp.type_u8()) => false,
        _ => frame.len() <= 14 + 2044,
    }
}

fn assert_comes_back(name: &str, ethernet: &[u8]) {
    for format in [Format::Erf, Format::Ipoib] {
        let back = records(&convert(&convert(ethernet, format), format));
        let mut back = back.iter();
        for (time, frame) in records(ethernet) {
            let is_same = |(other_time, other): &(_, Vec<u8>)| {
                let same_group = frame[0] & 1 == 0 || frame[..6] == other[..6];
                let same_packet = !is_plain(&frame) || frame[14..] == other[14..];
                (time, &frame[12..14]) == (*other_time, &other[12..14]) && same_group && same_packet
            };
            let must_return = frame.len() <= 14 + 2044;
            assert!(!must_return || back.any(is_same), "{name}, {format:?}: the frame at {time:?}");
        }
    }
}

#[test]
fn each_ethernet_recording_comes_back() {
    for name in names("tap") {
        let summary = replay(&recording(&name)).summary;
        assert_eq!((summary.from, &summary.damage), (Side::Ethernet, &None));
        // Its echo request may not be fragmented.
        let expected = if name == "tap/jumbo.pcap" { vec![("too_big", 1)] } else { Vec::new() };
        assert_eq!(skipped(&summary), expected, "{name}");
        assert_comes_back(&name, &recording(&name));
    }
}

#[test]
fn each_infiniband_recording_loses_only_what_is_not_ip() {
    for name in names("lab") {
        let summary = replay(&recording(&name)).summary;
        assert_eq!((summary.from, &summary.damage), (Side::Infiniband, &None));
        let is_expected = |reason: &&str| ["management", "transport_only"].contains(reason);
        assert!(summary.skipped.keys().all(is_expected), "{name}: {summary:?}");
        assert_comes_back(&name, &convert(&recording(&name), Format::Erf));
    }
}

#[test]
fn another_form_of_a_recording_gives_its_packets() {
    let payloads = |name: &str, has_arp: bool| {
        let outcome = replay(&recording(name));
        assert_eq!(outcome.summary.damage, None, "{name}");
        let sent = outcome.sent.into_iter().map(|sent| (sent.time, sent.group, sent.payload));
        sent.filter(|(.., payload)| has_arp || payload[..2] != ARP).collect::<Vec<_>>()
    };
    for (form, original) in [("erf-ethernet.pcap", "ipv4"), ("padded.pcap.gz", "udhcpc")] {
        let original = payloads(&format!("tap/{original}.pcap"), true);
        assert_eq!(payloads(&format!("converted/{form}"), true), original, "{form}");
    }
    // Raw IP does not show that a subnet's broadcast address is one, so groups are left out.
    let [raw, original] = ["converted/raw-ipv4.pcap", "tap/ipv4.pcap"].map(|name| {
        payloads(name, false)
            .into_iter()
            .map(|(time, _, payload)| (time, payload))
            .collect::<Vec<_>>()
    });
    assert_eq!(raw, original);
}

#[test]
fn the_output_is_the_same_on_every_run() {
    for name in names("tap").into_iter().chain(names("lab")) {
        let file = recording(&name);
        assert!(convert(&file, Format::Erf) == convert(&file, Format::Erf), "{name}");
    }
}

#[test]
fn the_table_says_how_each_was_made() {
    let table = fs::read_to_string(recording_path("README.md")).unwrap();
    for name in ["tap", "lab", "converted"].into_iter().flat_map(names) {
        let stem = name.split(['/', '.']).nth(1).unwrap();
        assert!(table.contains(&format!("| `{stem}")), "{name}");
    }
}
