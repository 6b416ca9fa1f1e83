//! One guest cannot take groups, or the subnet administrator's time, from the others.

use std::net::Ipv6Addr;

use ipoib::soft::{Impairments, SaState};
use ipoib_netstack::internal::wire::mad::{Method, Record, Status};
use ipoib_netstack::internal::{Guest, HostFacts, LinkExt};
use ipoib_netstack::{DropReason, Gid, MacAddress, PKey};

use crate::net::*;
use crate::packets::*;
use crate::warnings::warnings;

fn mgid(group: &str) -> Gid {
    Gid::for_ip_group(group.parse().unwrap(), PKey::DEFAULT)
}

fn solicit(from: MacAddress, sought: Ipv6Addr) -> Vec<u8> {
    let group = (v6("ff02::1:ff00:0").to_bits() | sought.to_bits() & 0xff_ffff).into();
    frame(
        group_mac(Ipv6Addr::into(group)),
        from,
        &solicitation(v6("fd00::1"), group, sought, &from.octets()),
    )
}

fn is_solicited(net: &mut Net, (a, from): (usize, MacAddress), sought: &str, b: usize) -> bool {
    net.send(a, &solicit(from, v6(sought)));
    net.delivered(b).iter().any(|frame| frame.get(62..78) == Some(&v6(sought).octets()))
}

fn listen_to_many(net: &mut Net, mac: MacAddress, groups: impl Fn(usize) -> String) {
    (0..100).for_each(|number| net.send(0, &report(mac, &groups(number), true)));
}

/// Guest 2 has filled something with its groups. Guest 1 and the link's own IPv6 must not notice.
fn assert_others_are_served(net: &mut Net) {
    net.link(0).add_address(v6("fd00::77").into());
    net.link(1).add_address(v6("fd00::2").into());
    net.send(0, &report(guest(1), "239.2.0.1", true));
    for _ in 0..2 {
        assert!(net.group_reaches(1, "239.2.0.1", 0));
        assert!(is_solicited(net, (1, net.mac(1)), "fd00::77", 0));
        assert!(is_solicited(net, (0, guest(1)), "fd00::2", 1));
        net.run(seconds(130));
    }
    net.assert_all_slots_are_back();
}

#[test]
fn a_full_group_table_takes_from_the_guest_with_most() {
    let kinds: [fn(usize) -> String; 2] =
        [|number| format!("239.1.0.{number}"), |number| format!("ff02::1:ff01:{number}")];
    for kind in kinds {
        let mut net = Net::of(2);
        listen_to_many(&mut net, guest(2), kind);
        assert_others_are_served(&mut net);
        assert!(net.group_reaches(1, &kind(0), 0) && net.dropped(0, DropReason::GroupLimit) > 0);
    }
    assert_eq!(warnings("the group table is full"), 2);
}

#[test]
fn a_stations_own_groups_leave_room_for_its_neighbour_discovery() {
    let mut net = Net::of(2);
    let own = net.mac(0);
    listen_to_many(&mut net, own, |number| format!("239.1.0.{number}"));
    assert_others_are_served(&mut net);
}

#[test]
fn a_full_adapter_takes_from_the_guest_with_most() {
    let mut net = Net::of(2);
    net.fabric.set_faults(net.id(0), |faults| faults.max_groups = Some(12));
    (0..20).for_each(|number| net.send(0, &report(guest(2), &format!("239.1.0.{number}"), true)));
    assert_others_are_served(&mut net);
    assert!(net.link(0).counters().groups_not_attached > 0);
    assert_eq!(warnings("the adapter receives no more groups"), 1);
}

#[test]
fn joining_and_leaving_in_a_flood_evicts_nobody_else() {
    let mut net = Net::of(2);
    let groups = ["239.2.0.1", "239.2.0.2", "239.2.0.3"];
    groups.iter().for_each(|group| net.send(0, &report(guest(1), group, true)));
    for number in 0..200 {
        for listens in [true, false] {
            net.send(0, &report(guest(2), &format!("239.1.0.{number}"), listens));
        }
    }
    assert!(groups.iter().all(|group| net.group_reaches(1, group, 0)));
}

#[test]
fn a_subnet_without_mlids_costs_one_warning() {
    let mut net = Net::of(1);
    net.fabric.set_mlid_limit(Some(3));
    (0..20).for_each(|number| net.send(0, &report(guest(2), &format!("239.1.0.{number}"), true)));
    assert_eq!(warnings("cannot join group"), 1);
}

#[test]
fn a_sweep_of_dead_addresses_delays_no_solicitation_even_of_the_sweeper() {
    let mut net = Net::of(2);
    net.link(1).add_address(v6("fd00::2").into());
    net.run(seconds(5));
    net.fabric.set_sa_state(SaState::Silent);
    (0..100).for_each(|host| net.send(0, &solicit(guest(2), v6(&format!("fd00::1:{host}")))));
    assert!(is_solicited(&mut net, (0, guest(2)), "fd00::2", 1));
}

#[test]
fn a_sweep_of_groups_leaves_others_their_paths_and_joins() {
    let mut net = Net::of(2);
    net.send(1, &report(net.mac(1), "239.2.0.1", true));
    net.send(1, &arp_request(net.mac(1), ip(1), ip(0)));
    let peer = source(&net.delivered_one(0));
    net.fabric.set_sa_state(SaState::Silent);
    (0..200).for_each(|number| net.send(0, &to_group(guest(2), &format!("239.1.0.{number}"))));
    net.fabric.set_sa_state(SaState::Serving);
    assert!(net.reaches(0, peer, 1), "at once, though the sweep's requests are unanswered");
    net.send(0, &to_group(guest(1), "239.2.0.1"));
    net.run(seconds(1));
    assert!(net.delivered(1).iter().any(|frame| frame[30..34] == [239, 2, 0, 1]));
    assert_eq!(warnings("too many packets wait"), 1);
    net.assert_all_slots_are_back();
}

/// OpenSM logs an error for each such join.
#[test]
fn a_missing_group_is_joined_once_and_then_only_looked_for() {
    let mut net = Net::of(2);
    net.fabric.take_sa_requests();
    for _ in 0..30 {
        net.send(0, &to_group(net.mac(0), "239.9.9.9"));
        net.run(seconds(1));
    }
    let methods: Vec<_> = net
        .fabric
        .take_sa_requests()
        .iter()
        .filter(|it| it.status != Some(Status::OK))
        .map(|it| it.mad.method)
        .collect();
    assert!(methods.len() > 10 && methods[0] == Method::Set);
    assert!(methods[1..].iter().all(|&method| method == Method::Get));
    assert_eq!(warnings(""), 0);
}

fn refused_leaves(net: &Net) -> usize {
    let requests = net.fabric.take_sa_requests().into_iter();
    let leaves = requests
        .filter(|it| it.mad.method == Method::Delete && matches!(it.mad.record, Record::Member(_)));
    leaves.filter(|it| it.status != Some(Status::OK)).count()
}

#[test]
fn an_idle_sender_leaves_and_spares_another_listener_on_its_port() {
    let (mut net, group) = (Net::of(1), "239.1.2.3");
    let kernel = net.add_beside(0, config(|config| config.mac = Some(guest(9))));
    net.send(kernel, &report(guest(9), group, true));
    assert!(net.group_reaches(0, group, kernel));
    assert!(net.fabric.memberships(net.id(0)).contains(&(mgid(group), 1 | 4)));
    net.run(seconds(250));
    assert!(net.fabric.memberships(net.id(0)).contains(&(mgid(group), 1)));
    assert!(net.link(0).groups().all(|it| it.gid != mgid(group)));
    assert_eq!(refused_leaves(&net), 0);
}

#[test]
fn before_an_exit_the_link_leaves_what_it_holds() {
    for as_listener in [false, true] {
        let mut net = Net::of(2);
        net.send(1, &report(net.mac(1), "239.0.0.1", true));
        net.send(0, &report(net.mac(0), "239.0.0.2", true));
        assert!(net.group_reaches(0, "239.0.0.1", 1) && !net.group_reaches(0, "239.0.0.3", 1));
        net.link(0).leave_groups(as_listener);
        assert!(net.link(0).is_leaving());
        net.run(seconds(60));
        assert!(!net.link(0).is_leaving());
        let states: Vec<_> = net.fabric.memberships(net.id(0)).iter().map(|it| it.1).collect();
        assert_eq!(states, if as_listener { &[][..] } else { &[1; 4] });
        assert_eq!(refused_leaves(&net), 0);
    }
}

#[test]
fn an_answer_that_comes_after_its_request_has_timed_out_is_used() {
    let mut net = Net::of(2);
    net.send(1, &arp_request(net.mac(1), ip(1), ip(0)));
    let peer = source(&net.delivered_one(0));
    let slow = Impairments { reordering: 100, max_delay: seconds(3), ..Impairments::default() };
    net.fabric.set_impairments(slow);
    for number in 0..10 {
        net.send(0, &report(net.mac(0), &format!("239.1.0.{number}"), true));
    }
    net.reaches(0, peer, 1);
    // No repeat is answered, so only the first requests can bring these.
    net.fabric.set_sa_state(SaState::Silent);
    (0..31).for_each(|_| _ = net.run(millis(100)));
    assert!(net.link(0).counters().sa_timeouts > 0);
    assert!(net.link(0).groups().all(|group| group.lid.is_some() || !group.listening));
    assert_eq!(net.link(0).counters().sa_stray_answers, 0);
}

/// The documented loop (poll, receive, send, flush), with a front end that is never empty.
fn flood_with_oversize(net: &mut Net, peer: MacAddress, turns: usize) {
    let packet = dont_fragment(udp(ip(102).into(), ip(1).into(), 9, &[7; 3000]));
    for _ in 0..turns {
        (0..8).for_each(|_| _ = net.link(0).send(&frame(peer, guest(2), &packet)));
        net.link(0).flush();
        net.fabric.advance(millis(20));
        let now = net.fabric.now();
        net.link(0).poll(now);
        while net.link(0).receive(|_| ()).is_some() {}
    }
}

#[test]
fn a_flood_of_oversized_packets_and_one_leave_end_no_group_of_the_host() {
    let (mut net, group) = (Net::of(2), "239.1.2.3");
    let peer = net.introduce(0, 1);
    let groups = vec![(None, group.parse().unwrap())];
    net.link(0).follow_host(&HostFacts { groups, ..HostFacts::default() });
    net.run(seconds(5));
    assert!(net.group_reaches(1, group, 0));
    _ = net.link(0).send(&report(guest(2), group, false));
    flood_with_oversize(&mut net, peer, 250);
    assert_eq!(net.link(0).groups().filter(|group| group.listening).count(), 4);
}

#[test]
fn a_flood_of_oversized_packets_leaves_another_guest_its_icmp() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    for number in [2, 2, 2, 2, 2, 2, 2, 2, 1] {
        let packet =
            dont_fragment(udp(ip(100 + usize::from(number)).into(), ip(1).into(), 9, &[7; 3000]));
        _ = net.link(0).send(&frame(peer, guest(number), &packet));
    }
    net.poll_until_quiet();
    assert!(net.made_up(0).iter().any(|it| destination(it) == guest(1) && it[12..14] == [8, 0]));
}

#[test]
fn one_guests_many_macs_take_no_group_from_the_host() {
    let (mut net, groups) = (Net::of(2), ["239.2.0.1", "239.2.0.2", "239.2.0.3"]);
    net.link(0).follow_host(&HostFacts {
        groups: groups.map(|group| (None, group.parse().unwrap())).into(),
        guests: (0..70).map(|number| Guest { mac: ghost(number), port: 7, mtu: 2044 }).collect(),
        ..HostFacts::default()
    });
    net.run(seconds(1));
    (0..70).for_each(|it| net.send(0, &report(ghost(it), &format!("239.1.0.{it}"), true)));
    net.run(seconds(300));
    assert_eq!(groups.map(|group| net.group_reaches(1, group, 0)), [true; 3]);
}

#[test]
fn joining_and_leaving_in_a_flood_leaves_no_membership_behind() {
    let mut net = Net::empty();
    net.add(config(|config| config.leave_groups = true));
    for round in 0..4 {
        for number in 0..60 {
            net.send(0, &report(guest(2), &format!("239.1.{round}.{number}"), true));
        }
        for number in 0..60 {
            net.send(0, &report(guest(2), &format!("239.1.{round}.{number}"), false));
        }
        net.run(seconds(4));
    }
    net.run(seconds(400));
    assert_eq!(net.fabric.memberships(net.id(0)).len(), 3);
}
