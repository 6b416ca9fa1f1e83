//! InfiniBand in, Ethernet out.

use std::collections::BTreeSet;
use std::time::Duration;

use etherparse::{SlicedPacket, TransportSlice};
use ipoib::replay::Outcome;

use crate::build::*;
use crate::{recording, replay, replay_with, skipped};

fn payload(from: u8, to: u8, len: usize) -> Vec<u8> {
    encapsulated(IPV4, &udp(ip(from), ip(to), len))
}

fn lengths(outcome: &Outcome) -> Vec<usize> {
    outcome.delivered.iter().map(|frame| frame.bytes.len() - 14).collect()
}

#[test]
fn every_link_type_gives_the_same_ip_packet() {
    let payload = payload(1, 2, 61);
    let packet = datagram(1, 2, &payload);
    let with_crcs = [&packet[..], &[0xcc; 6]].concat();
    let erf =
        |kind: &[u8], more: &[u8]| [&[0; 8], kind, &[0; 7], more, &with_crcs, &[0; 5]].concat();
    let cooked_2 = [&IPV4[..], &[0, 0, 0, 0, 0, 3, 0, 32, 4, 0], &[0; 8], &payload[4..]].concat();
    for (link_type, record) in [
        (247, packet.clone()),
        (247, with_crcs.clone()),
        (197, erf(&[21], &[])),
        (197, erf(&[0x80 | 21], &[0x80, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0])),
        (242, [&[0xa5; 40], &payload[..]].concat()),
        (242, [&[0; 20], &payload[..]].concat()),
        (242, payload.clone()),
        (113, cooked(32, &[], IPV4, &payload[4..])),
        (276, cooked_2),
    ] {
        let frame = replay(&pcap(link_type, &[record])).delivered.remove(0).bytes;
        assert_eq!(frame[12..], [&IPV4, &payload[4..]].concat(), "link type {link_type}");
        assert_eq!((frame[0] & 3, frame[6] & 3), (2, 2), "local unicast addresses");
        assert_ne!(frame[..6], frame[6..12]);
    }
}

#[test]
fn erf_time_is_read_in_the_byte_order_of_either_kind_of_host() {
    let stamp: u64 = 1 << 32 | 1 << 31;
    for stamp in [stamp.to_le_bytes(), stamp.to_be_bytes()] {
        let record = [&stamp[..], &[21; 8], &datagram(1, 2, &payload(1, 2, 60))].concat();
        let delivered = replay(&pcap(197, &[&record, &record])).delivered;
        assert_eq!(delivered[1].time, Duration::from_millis(1500));
    }
}

#[test]
fn a_node_has_one_mac_before_and_after_its_arp_and_in_both_directions() {
    let arp = infiniband_arp_reply(2, 1);
    let wire_arp = datagram(2, 1, &encapsulated(ARP, &arp));
    let ud = |from, to| datagram(from, to, &payload(from, to, 60));
    let rc = |from, to| message(from, to, 0, &payload(from, to, 60)).remove(0);
    let bare = |from, to| cooked(32, &[], IPV4, &payload(from, to, 60)[4..]);
    for file in [
        pcap(247, &[ud(1, 2), ud(2, 1), wire_arp.clone(), ud(1, 2), ud(2, 1)]),
        pcap(247, &[rc(1, 2), rc(2, 1), wire_arp.clone(), rc(1, 2), ud(2, 1)]),
        pcap(113, &[bare(1, 2), bare(2, 1), cooked(32, &[], ARP, &arp), bare(1, 2), bare(2, 1)]),
    ] {
        let frames: Vec<_> = replay(&file).delivered.into_iter().map(|frame| frame.bytes).collect();
        let (two, one) = (&frames[0][..6], &frames[0][6..12]);
        assert_ne!(one, two);
        let (there, back) = ([two, one].concat(), [one, two].concat());
        let addresses: Vec<_> = frames.iter().map(|frame| &frame[..12]).collect();
        assert_eq!(addresses, [&there, &back, &back, &there, &back]);
        let reply = [&[0, 1, 8, 0, 6, 4, 0, 2], two, &ip(2), one, &ip(1)].concat();
        assert_eq!(frames[2][14..], reply);
    }
}

#[test]
fn ten_thousand_nodes_each_keep_their_own_mac() {
    let packet = |from: u16, to: u16| {
        let mut packet = datagram(1, 1, &payload(1, 2, 28));
        packet[2..4].copy_from_slice(&to.to_be_bytes());
        packet[6..8].copy_from_slice(&from.to_be_bytes());
        packet
    };
    let there = (1..=5000).map(|lid| packet(lid, lid + 5000));
    let back = (1..=5000).map(|lid| packet(lid + 5000, lid));
    let frames = replay(&pcap(247, &there.chain(back).collect::<Vec<_>>())).delivered;
    let macs = |start: usize| frames.iter().map(move |frame| &frame.bytes[start..start + 6]);
    assert_eq!(macs(6).collect::<BTreeSet<_>>().len(), 10_000);
    assert!(macs(6).eq(macs(0).skip(5000).chain(macs(0).take(5000))));
}

#[test]
fn neighbour_discovery_names_the_mac_that_earlier_traffic_had() {
    let records = crate::framing::records(&recording("lab/connected-mode.any.pcap"));
    let [advertisement, echo_reply] = [13, 15].map(|index| &records[index].1);
    let frames = replay(&pcap(276, &[echo_reply, advertisement])).delivered;
    let (mac, frame) = (&frames[0].bytes[6..12], &frames[1].bytes);
    assert_eq!((&frame[6..12], &frame[78..]), (mac, &[&[2, 1], mac].concat()[..]));
    let Some(TransportSlice::Icmpv6(icmp)) = SlicedPacket::from_ethernet(frame).unwrap().transport
    else {
        panic!("not ICMPv6")
    };
    let address = |offset: usize| frame[offset..offset + 16].try_into().unwrap();
    assert!(icmp.is_checksum_valid(address(22), address(38)));
}

#[test]
fn linuxs_connected_mode_gives_the_packets_that_its_own_interface_saw() {
    let large = |name| -> Vec<Vec<u8>> {
        let frames = replay(&recording(name)).delivered.into_iter().map(|frame| frame.bytes);
        frames.filter(|frame| frame.len() > 4096).collect()
    };
    let from_the_wire = large("lab/connected-mode.wire.pcap");
    let lengths: Vec<_> = from_the_wire.iter().map(|frame| frame.len() - 14).collect();
    assert_eq!(lengths, [20_028, 20_028, 9048, 9048]);
    assert!(from_the_wire == large("lab/connected-mode.any.pcap"));
}

#[test]
fn messages_are_joined_though_they_interleave_and_their_sequence_wraps() {
    let (long, short) = (payload(1, 2, 65_520), payload(2, 1, 5000));
    let mut packets = message(1, 2, 0xff_fffe, &long);
    packets.splice(3..3, message(2, 1, 7, &short));
    let outcome = replay(&pcap(247, &packets));
    assert_eq!((outcome.summary.converted, lengths(&outcome)), (35, vec![5000, 65_520]));
    assert!(outcome.delivered[1].bytes[14..] == long[4..]);
    assert_eq!(outcome.delivered[1].time, Duration::from_secs(34));
}

#[test]
fn a_message_needs_each_of_its_packets_once() {
    let packets = message(1, 2, 0, &payload(1, 2, 7000));
    for (order, delivered, incomplete) in [
        (&[0, 1, 3][..], 0, 3),
        (&[1, 2, 3], 0, 3),
        (&[0, 1, 2], 0, 3),
        (&[0, 1, 1, 2, 3], 1, 1),
        (&[0, 2, 3, 1, 2, 3], 1, 2),
        (&[0, 1, 0, 1, 2, 3], 1, 2),
    ] {
        let records: Vec<_> = order.iter().map(|&index| &packets[index]).collect();
        let outcome = replay(&pcap(247, &records));
        assert_eq!(lengths(&outcome), vec![7000; delivered], "{order:?}");
        assert_eq!(skipped(&outcome.summary), [("incomplete_message", incomplete)], "{order:?}");
    }
}

#[test]
fn reassembly_is_bounded_in_length_and_in_number() {
    let endless = [payload(1, 2, 60_000), vec![0; 10_000]].concat();
    assert_eq!(
        skipped(&replay(&pcap(247, &message(1, 2, 0, &endless))).summary),
        [("too_big", 35)]
    );

    let messages: Vec<_> =
        (1..=129).map(|from| message(from, 0, 0, &payload(1, 2, 3000))).collect();
    let part = |index: usize| messages.iter().map(move |packets| &packets[index]);
    let summary = replay(&pcap(247, &part(0).chain(part(1)).collect::<Vec<_>>())).summary;
    assert_eq!((summary.written, skipped(&summary)), (128, vec![("incomplete_message", 2)]));
}

#[test]
fn any_partition_is_delivered_and_a_mapped_one_is_tagged() {
    let file = recording("lab/partition-mtu4096.wire.pcap");
    let untagged = replay(&file);
    assert_eq!(lengths(&untagged).iter().filter(|&&len| len == 4092).count(), 2);
    let tagged = replay_with(&file, |options| options.vlans.push("10=0x0001".parse().unwrap()));
    let is_tagged = |frame: &[u8]| frame[12..16] == [0x81, 0, 0, 10];
    let pings = tagged.delivered.iter().map(|frame| &frame.bytes);
    let pings = pings.filter(|frame| frame.ends_with(b"01234567"));
    assert_eq!(pings.map(|frame| is_tagged(frame)).collect::<Vec<_>>(), [true, true, false, false]);
    assert_eq!(tagged.summary, untagged.summary);
}

#[test]
fn keys_do_not_matter() {
    let mut packet = datagram(1, 2, &payload(1, 2, 60));
    packet[10..12].copy_from_slice(&[0x01, 0x23]);
    packet[20..24].copy_from_slice(&[0x80, 0, 0x12, 0x34]);
    assert_eq!(lengths(&replay(&pcap(247, &[packet]))), [60]);
}

#[test]
fn other_infiniband_traffic_is_counted_under_its_reason() {
    let whole = datagram(1, 2, &payload(1, 2, 100));
    let mut too_few_words = whole.clone();
    too_few_words[5] = 3;
    let mut records = vec![
        transport(0x64, 1, 2, 1, 0, &[1; 264]),
        transport(0x11, 1, 2, 0x90, 0, &[0; 4]),
        transport(0x0a, 1, 2, 0x90, 0, &[0; 64]),
        datagram(1, 2, b"an MPI message"),
        whole[..96].to_vec(),
        too_few_words,
    ];
    records.extend(message(1, 2, 0, &[0x55; 3000]));
    let expected = [
        ("malformed_record", 1),
        ("management", 1),
        ("not_ip", 3),
        ("transport_only", 2),
        ("truncated", 1),
    ];
    assert_eq!(skipped(&replay(&pcap(247, &records)).summary), expected);
}

#[test]
fn either_half_of_linuxs_dhcp_is_converted_alone() {
    for (_, record) in &crate::framing::records(&recording("lab/dhcp-networkd.ib0.pcap"))[..4] {
        let frame = replay(&pcap(113, &[record])).delivered.remove(0).bytes;
        assert_eq!((&frame[..6], &frame[43..45]), (&BROADCAST[..], &[1, 6][..]));
    }
}
