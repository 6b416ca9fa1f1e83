//! The link claims no address of its own accord, is nobody's rival, and believes no invalid packet.

use std::net::{IpAddr, Ipv4Addr};

use ipoib_netstack::internal::{HostFacts, LinkExt};
use ipoib_netstack::{DropReason, MacAddress};

use crate::net::*;
use crate::packets::*;

/// The hardware type and the sender's IP address of each ARP question.
fn questions(net: &mut Net) -> Vec<(u8, Ipv4Addr)> {
    let arp = net.made_up(0).into_iter().filter(|frame| frame[12..14] == [8, 6]);
    arp.map(|frame| (frame[15], <[u8; 4]>::try_from(&frame[28..32]).unwrap().into())).collect()
}

fn replug(net: &mut Net) {
    net.fabric.set_cable(net.id(0), false);
    net.run(seconds(1));
    net.forget();
    net.fabric.set_cable(net.id(0), true);
    net.run(millis(10));
}

#[test]
fn an_address_that_the_kernel_lists_is_announced_only_if_the_host_answers_for_it() {
    let mut net = Net::of(2);
    let addresses = vec![ip(0).into(), ip(100).into(), v6("fd00::100").into()];
    net.link(0).follow_host(&HostFacts { addresses, ..HostFacts::default() });
    for _ in 0..2 {
        net.run(millis(10));
        let driver = source(&net.made_up(0)[0]);
        net.send(0, &arp_reply(net.mac(0), ip(0), driver, ASKER));
        net.run(seconds(10));
        let announced = net.delivered(1);
        assert_eq!(announced, [(); 3].map(|()| arp_request(source(&announced[0]), ip(0), ip(0))));
        replug(&mut net);
    }
}

#[test]
fn a_search_for_a_forgotten_peer_never_claims_an_address_that_was_only_forwarded() {
    let mut net = Net::of(2);
    let unknown = MacAddress::new([6, 1, 2, 3, 4, 5]);
    let ends: [(IpAddr, IpAddr); 2] =
        [([192, 0, 2, 1].into(), ip(1).into()), (v6("2001:db8::1").into(), v6("fd00::2").into())];
    for (from, to) in ends {
        net.send(0, &frame(unknown, guest(1), &udp(from, to, 9, b"")));
        net.run(seconds(5));
    }
    assert_eq!((net.dropped(0, DropReason::UnknownDestination), net.wire().len()), (2, 0));
}

/// RFC 5227 §2.1.1: to a station that is about to probe, a request from 0.0.0.0 is a conflict.
#[test]
fn questions_are_no_probes_and_stop_when_the_station_probes() {
    let mut net = Net::of(2);
    net.send(0, &arp_request(guest(1), ip(101), ip(1)));
    net.run(seconds(5));
    replug(&mut net);
    net.run(seconds(5));
    assert_eq!(questions(&mut net), [(1, ASKER); 3]);

    replug(&mut net);
    net.send(0, &arp_request(guest(1), Ipv4Addr::UNSPECIFIED, ip(101)));
    net.run(seconds(5));
    assert_eq!(questions(&mut net), [(1, ASKER)]);
}

#[test]
fn a_guest_that_filters_by_reverse_path_is_asked_in_a_form_that_passes() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    net.send(0, &frame(peer, guest(1), &udp(ip(101).into(), ip(1).into(), 9, b"")));
    let driver = source(&net.made_up(0)[0]);
    for _ in 0..2 {
        net.forget();
        net.run(seconds(1));
        assert!(questions(&mut net).contains(&(6, Ipv4Addr::UNSPECIFIED)));
        net.send(0, &arp_reply(guest(1), ip(101), driver, Ipv4Addr::UNSPECIFIED));
        assert_eq!(net.delivered_one(1)[28..32], ip(101).octets());
        replug(&mut net);
    }
}

#[test]
fn a_proxys_advertisement_is_no_claim() {
    const SOLICITED: u8 = 0x40;
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    let (own, proxied) = (v6("fe80::1"), v6("fd00::5"));
    let body = advertisement(proxied, v6("fd00::2"), SOLICITED, &guest(1).octets())[40..].to_vec();
    let body = [&body[..2], &[0, 0], &body[4..]].concat();
    net.send(0, &frame(peer, guest(1), &ip_packet(own.into(), v6("fd00::2").into(), 58, body, 2)));
    net.delivered_one(1);
    replug(&mut net);
    assert!(net.made_up(0).iter().all(|frame| frame.get(62..78) != Some(&proxied.octets())));
}

/// The destination MAC and the IP source of each IGMP query.
fn igmp_queries(net: &mut Net) -> Vec<(MacAddress, Ipv4Addr)> {
    let queries = net.made_up(0).into_iter().filter(|it| it[12..14] == [8, 0] && it[38] == 0x11);
    queries.map(|it| (destination(&it), <[u8; 4]>::try_from(&it[26..30]).unwrap().into())).collect()
}

#[test]
fn queries_pass_a_bridge_unseen_and_pause_while_another_querier_speaks() {
    let query =
        ip_packet(ip(200).into(), [224, 0, 0, 1].into(), 2, vec![0x11, 100, 0, 0, 0, 0, 0, 0], 2);
    for querier_is_behind in [0, 1] {
        let mut net = Net::of(2);
        net.run(seconds(10));
        let sent = igmp_queries(&mut net);
        assert!(!sent.is_empty() && sent.iter().all(|&(to, _)| to == BROADCAST));
        for _ in 0..4 {
            let to = group_mac([224, 0, 0, 1].into());
            net.send(querier_is_behind, &frame(to, net.mac(querier_is_behind), &query));
            net.run(seconds(125));
        }
        assert_eq!(igmp_queries(&mut net), []);
        net.send(0, &arp_request(guest(1), ip(101), ip(1)));
        net.run(seconds(2));
        assert_eq!(
            igmp_queries(&mut net),
            [(BROADCAST, [203, 0, 113, 254].into())],
            "for the newcomer"
        );
        net.run(seconds(255));
        assert!(!igmp_queries(&mut net).is_empty());
    }
}

/// A solicitation or advertisement for each rule of RFC 4861 §7.1 that it can break.
fn invalid_discovery(address: &[u8]) -> Vec<Vec<u8>> {
    let (from, to, all) = (v6("fd00::1"), v6("fd00::2"), v6("ff02::1"));
    let changed = |offset: usize, value: u8| {
        let mut packet = solicitation(from, to, to, address);
        packet[offset] = value;
        packet
    };
    let mut with_code = changed(41, 1)[40..].to_vec();
    with_code[2..4].fill(0);
    vec![
        changed(7, 254),
        changed(63, 0x55),
        ip_packet(from.into(), to.into(), 58, with_code, 2),
        solicitation(from, to, all, address),
        solicitation(v6("::"), v6("ff02::1:ff00:2"), to, address),
        advertisement(from, all, 0x60, address),
    ]
}

#[test]
fn invalid_neighbour_discovery_teaches_nothing_from_either_side() {
    let mut net = Net::of(1);
    for packet in invalid_discovery(&guest(1).octets()) {
        net.send(0, &frame(BROADCAST, net.mac(0), &packet));
        net.send(0, &frame(BROADCAST, guest(2), &packet));
    }
    let stranger = Stranger::new(9, 9, 0x99);
    for packet in invalid_discovery(&stranger.address.octets()) {
        net.inject(0, &stranger, &encapsulated(&packet));
    }
    assert_eq!(net.dropped(0, DropReason::MalformedNd), 18);
    assert_eq!((net.link(0).stations().count(), net.link(0).peers().count()), (1, 0));
}

#[test]
fn a_damaged_packet_makes_no_station_and_joins_no_group() {
    let mut net = Net::of(1);
    let mut damaged = report(guest(1), "239.1.2.3", true);
    damaged[14 + 8] ^= 1;
    net.send(0, &damaged);
    net.send(0, &arp_request(guest(1), ip(101), ip(1))[..30]);
    assert_eq!(net.link(0).stations().count(), 1);

    damaged[6..12].copy_from_slice(&net.mac(0).octets());
    net.send(0, &damaged);
    let mut message = report(net.mac(0), "ff05::9", true)[54..].to_vec();
    message[2..4].fill(0);
    let routed = ip_packet(v6("2001:db8::1").into(), v6("ff02::16").into(), 58, message, 2);
    net.send(0, &frame(BROADCAST, net.mac(0), &routed));
    assert_eq!(net.link(0).groups().filter(|group| group.listening).count(), 3);
}

/// Linux answers a unicast solicitation without the option, for a proxy or anycast too.
#[test]
fn a_proxys_answer_to_a_reachability_check_is_no_claim() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    let (own, proxied) = (v6("fe80::1"), v6("fd00::5"));
    let body = [&[136, 0, 0, 0, 0x40, 0, 0, 0][..], &proxied.octets()].concat();
    net.send(0, &frame(peer, guest(1), &ip_packet(own.into(), v6("fd00::2").into(), 58, body, 2)));
    net.delivered_one(1);
    replug(&mut net);
    assert!(net.made_up(0).iter().all(|frame| frame.get(62..78) != Some(&proxied.octets())));
}

#[test]
fn a_guests_arp_does_not_take_an_address_that_the_caller_gave() {
    let mut net = Net::of(2);
    net.link(0).add_address(ip(0).into());
    net.run(seconds(5));
    net.send(0, &arp_request(guest(1), ip(0), ip(1)));
    net.run(seconds(5));
    net.forget();
    net.fabric.change_lid(net.id(0));
    net.run(seconds(5));
    assert!(net.delivered(1).iter().any(|frame| frame[28..32] == ip(0).octets()));
}
