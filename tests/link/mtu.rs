//! Packets at and over the MTU, and offloads.

use std::net::IpAddr;

use ipoib::soft::PartitionConfig;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::{DropReason, Mtu, PKey, SendError};

use crate::net::*;
use crate::packets::*;

fn udp_of(len: usize, v4: bool) -> Vec<u8> {
    let (from, to, headers): (IpAddr, IpAddr, _) = match v4 {
        true => (ip(0).into(), ip(1).into(), 28),
        false => (v6("fd00::1").into(), v6("fd00::2").into(), 48),
    };
    udp(from, to, 9, &(0..len - headers).map(|byte| byte as u8).collect::<Vec<_>>())
}

#[test]
fn case_21_the_group_sets_the_mtu_whatever_the_port_could_do() {
    for (group, mtu) in [(Mtu::BYTES_2048, 2044), (Mtu::BYTES_4096, 4092)] {
        let mut net = Net::empty();
        net.fabric
            .add_partition(PartitionConfig { mtu: group, ..PartitionConfig::new(PKey::DEFAULT) });
        (0..2).for_each(|_| _ = net.add(config(|_| ())));
        assert_eq!((net.link(0).port().mtu, net.link(0).mtu()), (Mtu::BYTES_4096, mtu));
        let peer = net.introduce(0, 1);
        for packet in [dont_fragment(udp_of(mtu, true)), udp_of(mtu, false)] {
            net.send(0, &[frame(peer, net.mac(0), &packet), vec![0; 4]].concat());
            assert_eq!(net.delivered_one(1)[14..], packet);
        }
    }
}

#[test]
fn case_21_one_byte_more_gets_an_icmp_error() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    for (packet, header_len, icmp) in
        [(dont_fragment(udp_of(2045, true)), 20, [3, 4]), (udp_of(2045, false), 40, [2, 0])]
    {
        let frame = frame(peer, net.mac(0), &packet);
        assert_eq!(net.link(0).send(&frame), Err(SendError::Dropped(DropReason::TooBig)));
        net.poll_until_quiet();
        let [error] = &net.made_up(0)[..] else { panic!("one error") };
        assert_eq!(destination(error), net.mac(0));
        assert_checksums(&error[14..]);
        let message = &error[14 + header_len..];
        assert_eq!((&message[..2], &message[4..8]), (&icmp[..], &2044u32.to_be_bytes()[..]));
        assert!(packet.starts_with(&message[8..]));
    }
    assert_eq!((net.dropped(0, DropReason::TooBig), net.wire().len()), (2, 0));
}

#[test]
fn case_21_ipv4_without_df_is_fragmented_even_with_its_checksum_left_to_us() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    let packet = udp_of(2045, true);
    let mut unfinished = frame(peer, net.mac(0), &packet);
    let pseudo = !checksum(&[&packet[12..20], &[0, 17], &packet[24..26]].concat());
    unfinished[40..42].copy_from_slice(&pseudo.to_be_bytes());
    let offload = Offload {
        flags: Offload::NEEDS_CSUM,
        csum_start: 34,
        csum_offset: 6,
        ..Offload::default()
    };
    for (frame, offload) in
        [(frame(peer, net.mac(0), &packet), Offload::default()), (unfinished, offload)]
    {
        net.link(0).send_offloaded(&frame, &offload, &mut 0).unwrap();
        net.poll_until_quiet();
        let [first, last] = &net.delivered(1)[..] else { panic!("two fragments") };
        assert_eq!((&first[20..22], &last[20..22]), (&[0x20, 0][..], &253u16.to_be_bytes()[..]));
        assert_eq!([&first[34..], &last[34..]].concat(), packet[20..]);
    }
}

#[test]
fn udp_segments_over_the_mtu_are_fragmented_unless_that_is_forbidden() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    let (whole, mac) = (udp_of(28 + 9500, true), net.mac(0));
    let offload = Offload { gso_type: Offload::GSO_UDP_L4, gso_size: 4500, ..Offload::default() };
    net.link(0).send_offloaded(&frame(peer, mac, &whole), &offload, &mut 0).unwrap();
    net.poll_until_quiet();
    let frames = net.delivered(1);
    let datagrams: Vec<_> = frames.chunk_by(|a, b| a[18..20] == b[18..20]).collect();
    assert_eq!(datagrams.iter().map(|it| it.len()).collect::<Vec<_>>(), [3, 3, 1]);
    for (fragments, data) in datagrams.iter().zip(whole[28..].chunks(4500)) {
        let mut joined = Vec::new();
        for (index, fragment) in fragments.iter().enumerate() {
            let more = if index + 1 < fragments.len() { 0x2000 } else { 0 };
            assert_eq!(fragment[20..22], (more | (joined.len() as u16 / 8)).to_be_bytes());
            assert_eq!(fragment[16..18], (fragment.len() as u16 - 14).to_be_bytes());
            assert_eq!(checksum(&fragment[14..34]), 0);
            joined.extend_from_slice(&fragment[34..]);
        }
        assert_eq!(joined, udp(ip(0).into(), ip(1).into(), 9, data)[20..]);
    }
    for packet in [dont_fragment(whole), udp_of(48 + 9500, false)] {
        let sent = net.link(0).send_offloaded(&frame(peer, mac, &packet), &offload, &mut 0);
        assert_eq!(sent, Err(SendError::Dropped(DropReason::TooBig)));
    }
}

#[test]
fn segments_that_the_host_refuses_as_one_are_offered_singly() {
    let mut net = Net::of(1);
    let envelope = Stranger::new(9, 9, 0x99).envelope(net.link(0).port().lid, net.address(0));
    let packets =
        [0, 100, 200].map(|at| dont_fragment(tcp(ip(9).into(), ip(0).into(), at, &[7; 100])));
    packets
        .iter()
        .for_each(|packet| net.fabric.inject(net.id(0), &envelope, &encapsulated(packet)));
    let (now, mut taken) = (net.fabric.now(), Vec::new());
    net.link(0).poll(now);
    while net.link(0).receive_coalesced(Merging::Tcp, |_, parts| {
        taken.extend((parts.len() == 1).then(|| parts[0][14..].to_vec()));
        parts.len() == 1
    }) {}
    assert_eq!((&taken[..], net.dropped(0, DropReason::HostRefused)), (&packets[..], 0));
}

#[test]
fn a_frame_of_more_segments_than_slots_is_resumed_and_merged_again() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    assert!(net.reaches(0, peer, 1));
    let data: Vec<u8> = (0..60_000).map(|byte| (byte % 251) as u8).collect();
    let big = frame(peer, net.mac(0), &tcp(ip(0).into(), ip(1).into(), 1, &data));
    let offload = Offload { gso_type: Offload::GSO_TCPV4, gso_size: 200, ..Offload::default() };
    let (mut next_piece, mut received, mut frames, mut waits) = (0, Vec::<u8>::new(), 0, 0);
    let mut result = Err(SendError::Busy);
    while received.len() < data.len() && waits < 100 {
        if result == Err(SendError::Busy) {
            result = net.link(0).send_offloaded(&big, &offload, &mut next_piece);
        }
        let now = net.fabric.now();
        (0..2).for_each(|node| net.link(node).poll(now));
        while net.link(1).receive_coalesced(Merging::TcpAndUdp, |_, parts| {
            received.extend(&parts.concat()[54..]);
            true
        }) {
            frames += 1;
        }
        waits += 1;
    }
    assert_eq!((result, next_piece), (Ok(()), 0));
    assert!(received == data);
    assert!(frames < 20, "300 segments came as {frames} frames");
    assert_eq!(
        net.link(0)
            .counters()
            .drops()
            .filter(|&(reason, count)| count > 0 && reason != DropReason::OwnEcho)
            .count(),
        0
    );
}

#[test]
fn a_damaged_segment_is_never_merged() {
    let mut net = Net::of(1);
    let envelope = Stranger::new(9, 9, 0x99).envelope(net.link(0).port().lid, net.address(0));
    for number in 0..5 {
        let mut packet = dont_fragment(tcp(ip(9).into(), ip(0).into(), number * 100, &[7; 100]));
        packet[90] ^= u8::from(number == 2);
        net.fabric.inject(net.id(0), &envelope, &encapsulated(&packet));
    }
    let now = net.fabric.now();
    net.link(0).poll(now);
    let mut frames = Vec::new();
    while net.link(0).receive_coalesced(Merging::TcpAndUdp, |offload, parts| {
        frames.push((parts.concat().len() - 54, offload.needs_checksum()));
        true
    }) {}
    assert_eq!(frames, [(200, true), (100, false), (200, true)], "the host checks that one itself");
}

#[test]
fn only_a_flood_of_datagrams_is_merged() {
    let mut net = Net::of(1);
    let envelope = Stranger::new(9, 9, 0x99).envelope(net.link(0).port().lid, net.address(0));
    let datagram = encapsulated(&dont_fragment(udp(ip(9).into(), ip(0).into(), 53, &[7; 100])));
    for (count, merging, expected) in
        [(7, Merging::TcpAndUdp, 7), (8, Merging::TcpAndUdp, 1), (8, Merging::Tcp, 8)]
    {
        (0..count).for_each(|_| net.fabric.inject(net.id(0), &envelope, &datagram));
        let now = net.fabric.now();
        net.link(0).poll(now);
        let frames = (0..).take_while(|_| net.link(0).receive_coalesced(merging, |_, _| true));
        assert_eq!(frames.count(), expected, "{count} with {merging:?}");
    }
}

#[test]
fn a_tap_is_held_back_well_before_a_large_pool_is_full() {
    let mut net = Net::empty();
    net.add(ipoib_netstack::Config::default());
    net.add(config(|_| ()));
    let peer = net.introduce(0, 1);
    assert!(net.reaches(0, peer, 1));
    let packet = frame(peer, net.mac(0), &udp_of(100, true));
    let offer = |net: &mut Net| net.link(0).send_offloaded(&packet, &Offload::default(), &mut 0);
    assert_eq!((0..512).take_while(|_| offer(&mut net).is_ok()).count(), 128);
    assert_eq!(offer(&mut net), Err(SendError::Busy));
    net.poll_until_quiet();
    assert_eq!((net.delivered(1).len(), offer(&mut net)), (128, Ok(())));
}
