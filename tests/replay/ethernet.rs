//! Ethernet in, InfiniBand out.

use std::collections::BTreeSet;

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use ipoib_netstack::{Mtu, PKey, Qpn};

use crate::build::*;
use crate::framing::records;
use crate::{recording, replay, replay_with, skipped};

#[test]
fn unicast_needs_no_arp_and_each_mac_keeps_its_queue_pair_from_file_to_file() {
    let there = some_frame();
    let back = frame(mac(1), mac(2), &udp(ip(2), ip(1), 60));
    let sent = replay(&pcap(1, &[&there, &back])).sent;
    assert_eq!((sent.len(), sent[0].group), (2, None));
    assert_eq!(sent[0].payload, encapsulated(IPV4, &there[14..]));
    assert_ne!(sent[0].source, sent[0].destination);
    assert_eq!((sent[1].source, sent[1].destination), (sent[0].destination, sent[0].source));
    assert_eq!(replay(&pcap(1, &[&back])).sent[0].source, sent[1].source);
}

#[test]
fn arp_names_the_queue_pairs_that_the_traffic_uses() {
    let sent = replay(&recording("tap/ipv4.pcap")).sent;
    let (reply, ping) = (&sent[1].payload, &sent[2]);
    assert_eq!(reply[..12], [8, 6, 0, 0, 0, 32, 8, 0, 20, 4, 0, 2]);
    assert_eq!(reply[12..16], ping.destination.get().to_be_bytes());
    assert_eq!(reply[36..40], ping.source.get().to_be_bytes());
}

#[test]
fn groups_get_their_mgid_from_the_ip_address() {
    let cases = [
        ([1, 0, 0x5e, 0x7f, 0xff, 0xfa], [239, 255, 255, 250], "ff12:401b:ffff::fff:fffa"),
        ([1, 0, 0x5e, 0, 0, 0xfb], [224, 0, 0, 251], "ff12:401b:ffff::fb"),
        (BROADCAST, ip(255), "ff12:401b:ffff::ffff:ffff"),
    ];
    let frames = cases.map(|(mac_to, ip_to, _)| frame(mac_to, mac(1), &udp(ip(1), ip_to, 60)));
    let sent = replay(&pcap(1, &frames)).sent;
    let groups: Vec<_> = sent.iter().map(|sent| sent.group.unwrap().to_string()).collect();
    assert_eq!(groups, cases.map(|(.., mgid)| mgid));
    assert!(sent.iter().all(|sent| sent.destination == Qpn::MULTICAST));
}

#[test]
fn more_stations_and_groups_than_any_table_holds_are_all_converted() {
    let frames = (1..=40_000_u32).map(|host| {
        let [.., high, low] = host.to_be_bytes();
        frame([1, 0, 0x5e, 0, high, low], mac(host), &udp(ip(1), [239, 0, high, low], 28))
    });
    let mut frames: Vec<_> = frames.collect();
    frames.push(frames[0].clone());
    let sent = replay(&pcap(1, &frames)).sent;
    assert_eq!(sent.len(), 40_001);
    assert_eq!((sent[0].source, sent[0].group), (sent[40_000].source, sent[40_000].group));
    let first: BTreeSet<_> = sent[..10_000].iter().map(|sent| sent.source).collect();
    assert_eq!(first.len(), 10_000);
}

#[test]
fn offloaded_tcp_is_segmented_however_long_it_is() {
    for len in [2005_usize, 7240, 500_000] {
        let data: Vec<u8> = (0..len).map(|index| (index % 253) as u8).collect();
        let mut packet = vec![0; 40];
        PacketBuilder::ipv4(ip(1), ip(2), 64)
            .tcp(1, 2, 1000, 99)
            .write_to_slice(&mut packet, &[])
            .unwrap();
        packet[2..4].copy_from_slice(&u16::try_from(40 + len).unwrap_or(0).to_be_bytes());
        packet.extend(&data);
        let outcome = replay(&pcap(1, &[frame(mac(2), mac(1), &packet)]));
        assert_eq!((outcome.summary.converted, outcome.sent.len()), (1, len.div_ceil(2004)));

        let mut joined = Vec::new();
        for sent in &outcome.sent {
            let segment = SlicedPacket::from_ip(&sent.payload[4..]).unwrap();
            let Some(TransportSlice::Tcp(tcp)) = segment.transport else { panic!("not TCP") };
            assert_eq!(tcp.sequence_number() as usize, 1000 + joined.len());
            assert_eq!(tcp.calc_checksum_ipv4(ip(1), ip(2)), Ok(tcp.checksum()));
            joined.extend_from_slice(tcp.payload());
        }
        assert!(joined == data);
    }
}

#[test]
fn a_jumbo_frame_is_fragmented_if_it_may_be_and_fits_a_larger_mtu() {
    let sizes = |sent: &[ipoib::replay::Sent]| -> Vec<usize> {
        sent.iter().map(|sent| sent.payload.len() - 4).collect()
    };
    // The echo reply, of 4028 bytes, lacks the don't-fragment flag.
    let (_, reply) = records(&recording("tap/jumbo.pcap")).remove(3);
    assert_eq!(sizes(&replay(&pcap(1, &[reply])).sent), [2044, 2004]);

    let file =
        pcap(1, &[2044, 2045, 4092].map(|len| frame(mac(2), mac(1), &udp(ip(1), ip(2), len))));
    let outcome = replay(&file);
    assert_eq!(
        (sizes(&outcome.sent), skipped(&outcome.summary)),
        (vec![2044], vec![("too_big", 2)])
    );
    let larger = replay_with(&file, |options| options.mtu = Mtu::BYTES_4096);
    assert_eq!(sizes(&larger.sent), [2044, 2045, 4092]);
}

#[test]
fn a_tag_selects_its_partition_and_unmapped_tags_are_listed() {
    let tagged =
        |tag: u8, frame: Vec<u8>| [&frame[..12], &[0x81, 0, 0xa0, tag], &frame[12..]].concat();
    let broadcast = frame(BROADCAST, mac(1), &udp(ip(1), [255; 4], 60));
    let file = pcap(1, &[tagged(123, broadcast), tagged(7, some_frame()), tagged(0, some_frame())]);
    let outcome = replay_with(&file, |options| options.vlans.push("123=0x0123".parse().unwrap()));
    assert_eq!(outcome.sent[0].group.unwrap().to_string(), "ff12:401b:8123::ffff:ffff");
    let pkeys: Vec<_> = outcome.sent.iter().map(|sent| sent.pkey).collect();
    assert_eq!(pkeys, [PKey::new(0x8123), PKey::DEFAULT]);
    assert_eq!(skipped(&outcome.summary), [("unmapped_vlan", 1)]);
    assert_eq!(outcome.summary.unmapped_vlans, [7].into());

    // The default partition is free for a tag too.
    let outcome = replay_with(&file, |options| options.vlans.push("7=ffff".parse().unwrap()));
    assert_eq!(outcome.sent.iter().map(|sent| sent.pkey).collect::<Vec<_>>(), [PKey::DEFAULT; 2]);
}

#[test]
fn what_cannot_cross_is_counted_under_its_reason() {
    let whole = some_frame();
    let lldp = [&whole[..12], &[0x88, 0xcc], &[0; 46]].concat();
    let tagged_lldp = [&whole[..12], &[0x81, 0, 0, 5], &lldp[12..]].concat();
    let frames = [&lldp, &tagged_lldp, &whole[..96], &whole[..9], &[]];
    assert_eq!(skipped(&replay(&pcap(1, &frames)).summary), [("not_ip", 2), ("truncated", 3)]);
}

#[test]
fn a_snap_length_matters_only_if_it_cuts_the_packet() {
    let cut = |frame: &[u8]| {
        let header = Order::Little.words(&[0, 0, frame.len() as u32, 9000]);
        replay(&[&pcap(1, &[[0; 0]; 0]), &header, frame].concat()).summary
    };
    assert_eq!(cut(&some_frame()).converted, 1);
    // Offloaded TCP may state no length, so only the record tells that it is cut.
    let (_, mut unmeasured) = records(&recording("tap/tcp-offload.pcap")).remove(5);
    unmeasured[16..18].fill(0);
    assert_eq!(skipped(&cut(&unmeasured[..96])), [("truncated", 1)]);
}

#[test]
fn either_half_of_a_dhcp_exchange_is_converted_alone() {
    for (_, frame) in &records(&recording("tap/dhclient.pcap"))[..4] {
        let sent = replay(&pcap(1, &[frame])).sent.remove(0);
        let message = &sent.payload[4 + 28..];
        // RFC 4390 §2.1: hardware type 32, no address, and the broadcast flag.
        assert_eq!(
            (&message[1..3], message[10], &message[28..44]),
            (&[32, 0][..], 0x80, &[0; 16][..])
        );
        assert_eq!(sent.destination, Qpn::MULTICAST);
    }
}

#[test]
fn a_cooked_capture_finds_each_destination_by_its_ip_address() {
    let frames = records(&recording("tap/ipv4.pcap"));
    let cook = |(_, frame): &(_, Vec<u8>)| {
        let mut record = cooked(1, &frame[6..12], [frame[12], frame[13]], &frame[14..]);
        record[1] = u8::from(frame[..6] == BROADCAST);
        record
    };
    let file = pcap(113, &frames.iter().map(cook).collect::<Vec<_>>());
    let whole = pcap(1, &frames.iter().map(|(_, frame)| frame).collect::<Vec<_>>());
    assert_eq!(replay(&file).sent, replay(&whole).sent);
}

#[test]
fn loopback_traffic_gets_a_station_for_each_ip_address() {
    let packets =
        [udp([127, 0, 0, 1], [127, 0, 0, 2], 60), udp([127, 0, 0, 2], [127, 0, 0, 1], 60)];
    let each = |wrap: fn(&[u8]) -> Vec<u8>| packets.each_ref().map(|packet| wrap(packet));
    for file in [
        pcap(1, &each(|packet| frame([0; 6], [0; 6], packet))),
        pcap(113, &each(|packet| cooked(772, &[0; 6], IPV4, packet))),
        pcap(0, &each(|packet| [&[2, 0, 0, 0], packet].concat())),
    ] {
        let sent = replay(&file).sent;
        assert_eq!(sent[1].payload[4..], packets[1]);
        assert_ne!(sent[0].source, sent[1].source);
        assert_eq!((sent[0].source, sent[0].destination), (sent[1].destination, sent[1].source));
    }
}

#[test]
fn raw_ip_is_read_under_each_of_its_numbers() {
    let (_, ipv6) = records(&recording("tap/ipv6.pcap")).pop().unwrap();
    let (ipv4, ipv6) = (&some_frame()[14..], &ipv6[14..]);
    let payloads = [encapsulated(IPV4, ipv4), encapsulated([0x86, 0xdd], ipv6)];
    let sent =
        |file: Vec<u8>| replay(&file).sent.into_iter().map(|sent| sent.payload).collect::<Vec<_>>();
    for link_type in [12, 14, 101] {
        assert_eq!(sent(pcap(link_type, &[ipv4, ipv6])), payloads);
    }
    assert_eq!([sent(pcap(228, &[ipv4])), sent(pcap(229, &[ipv6]))].concat(), payloads);
    assert_eq!(sent(pcap(197, &[erf(22, ipv4), erf(23, ipv6)])), payloads);
    let summary = replay(&pcap(101, &[&[0x55; 40][..], &[], &ipv4[..30]])).summary;
    assert_eq!(skipped(&summary), [("malformed_ip", 1), ("truncated", 2)]);
}

#[test]
fn ethernet_in_erf_is_read_without_its_padding() {
    // With no length in its IP header, only ERF's tells where this one ends.
    let (_, mut unmeasured) = records(&recording("tap/tcp-offload.pcap")).remove(5);
    unmeasured[16..18].fill(0);
    let frames = [some_frame(), unmeasured];
    let expected = replay(&pcap(1, &frames));
    assert_eq!(expected.summary.converted, 2);
    for kind in [2, 11, 16, 20] {
        assert!(replay(&pcap(197, &frames.each_ref().map(|frame| erf(kind, frame)))) == expected);
    }
    let plain = erf(2, &frames[0]);
    let mut extended = [&plain[..16], &[17, 0, 0, 0, 0, 0, 0, 1], &plain[16..]].concat();
    (extended[8], extended[11]) = (0x82, plain[11] + 8);
    let outcome = replay(&pcap(197, &[&extended, &erf(2, &frames[1])[..200]]));
    assert_eq!(outcome.sent, expected.sent[..1]);
    assert_eq!(skipped(&outcome.summary), [("truncated", 1)]);
}
