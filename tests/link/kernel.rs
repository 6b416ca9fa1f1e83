//! What the kernel says about the host counts for more than its packets.

use ipoib_netstack::internal::{Guest, HostFacts, LinkExt};
use ipoib_netstack::{DropReason, MacAddress};

use crate::net::*;
use crate::packets::*;

#[test]
fn the_hosts_groups_need_no_report_and_end_when_the_kernel_drops_them() {
    let (mut net, groups) = (Net::of(2), ["239.1.2.3", "ff05::1:3"]);
    let listed = groups.map(|group| (None, group.parse().unwrap())).into();
    net.link(0).follow_host(&HostFacts { groups: listed, ..HostFacts::default() });
    net.send(0, &report(net.mac(0), groups[0], false));
    for _ in 0..3 {
        net.send(0, &answer(net.mac(0), "239.9.9.9"));
        net.run(seconds(300));
        assert!(groups.iter().all(|group| net.group_reaches(1, group, 0)));
    }
    net.link(0).follow_host(&HostFacts::default());
    net.run(seconds(5));
    assert!(groups.iter().all(|group| !net.group_reaches(1, group, 0)));
}

#[test]
fn a_new_mac_keeps_the_queue_pair_even_if_the_host_used_it_first() {
    let mut net = Net::of(2);
    let (known_as, address) = (net.introduce(1, 0), net.address(0));
    net.send(0, &arp_request(guest(1), ip(0), ip(1)));
    net.link(0).follow_host(&HostFacts { mac: Some(guest(1)), ..HostFacts::default() });
    assert_eq!(
        (net.mac(0), net.address(0), net.link(0).stations().count()),
        (guest(1), address, 1)
    );
    net.send(1, &frame(known_as, net.mac(1), &udp(ip(1).into(), ip(0).into(), 9, b"")));
    assert_eq!(destination(&net.delivered_one(0)), guest(1));
}

/// Node 0 is a bridge whose guest 1 takes 1500 bytes. Returns node 1's MACs for guests 1 and 2.
fn with_a_narrow_guest() -> (Net, [MacAddress; 2]) {
    let mut net = Net::of(2);
    let guests = vec![Guest { mac: guest(1), port: 3, mtu: 1500 }];
    net.link(0).follow_host(&HostFacts { mtu: Some(2044), guests, ..HostFacts::default() });
    net.introduce(1, 0);
    let macs = [1, 2].map(|number| {
        net.send(0, &arp_request(guest(number), ip(100 + usize::from(number)), ip(1)));
        source(&net.delivered_one(1))
    });
    (net, macs)
}

#[test]
fn a_burst_too_large_for_a_guests_port_arrives_whole_in_fragments() {
    let (mut net, [narrow, wide]) = with_a_narrow_guest();
    let packet = udp(ip(1).into(), ip(101).into(), 9, &[7; 1972]);
    for to in [wide, narrow, BROADCAST] {
        net.send(1, &frame(to, net.mac(1), &packet));
        net.forget();
        let burst = frame(to, net.mac(1), &packet);
        (0..50).for_each(|_| net.link(1).send(&burst).unwrap());
        net.poll_until_quiet();
        let frames = net.delivered(0);
        if to == wide {
            assert!(frames.len() == 50 && frames[0][14..] == packet);
            continue;
        }
        assert_eq!(frames.len(), 100);
        for pair in frames.chunks(2) {
            assert_eq!(
                (pair[0].len(), &pair[0][20..22], &pair[1][20..22]),
                (1514, &[0x20, 0][..], &[0, 185][..])
            );
            assert_eq!(pair.iter().map(|frame| checksum(&frame[14..34])).max(), Some(0));
            assert_eq!([&pair[0][34..], &pair[1][34..]].concat(), packet[20..]);
        }
    }
    assert_eq!(net.link(0).counters().packets_fragmented, 102);
}

#[test]
fn a_peer_is_told_by_icmp_what_a_guests_port_takes() {
    let (mut net, [narrow, _]) = with_a_narrow_guest();
    let v4 = dont_fragment(tcp(ip(1).into(), ip(101).into(), 1, &[7; 1461]));
    let v6 = tcp(v6("fd00::2").into(), v6("fd00::101").into(), 1, &[7; 1441]);
    for (packet, header_len, icmp) in [(v4, 20, [3, 4]), (v6, 40, [2, 0])] {
        net.send(1, &frame(narrow, net.mac(1), &packet));
        let error = net.delivered_one(1);
        assert_checksums(&error[14..]);
        let message = &error[14 + header_len..];
        assert_eq!((&message[..2], &message[4..8]), (&icmp[..], &1500u32.to_be_bytes()[..]));
        assert!(packet.starts_with(&message[8..]));
    }
    assert_eq!((net.dropped(0, DropReason::TooBig), net.delivered(0).len()), (2, 0));
}
