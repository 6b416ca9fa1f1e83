//! One guest cannot take stations or addresses from the others.

use std::net::{Ipv4Addr, Ipv6Addr};

use ipoib_netstack::internal::{Guest, HostFacts, LinkExt};
use ipoib_netstack::{DropReason, MacAddress};

use crate::net::*;
use crate::packets::*;
use crate::warnings::warnings;

const STATIONS: usize = 16;

fn crowded() -> Net {
    let mut net = Net::empty();
    net.add(config(|config| (config.max_stations, config.max_addresses) = (STATIONS, 200)));
    net.add(config(|_| ()));
    net
}

fn address_of(number: u8) -> Ipv4Addr {
    ip(100 + usize::from(number))
}

fn ghost_arp(number: u8) -> Vec<u8> {
    arp_request(ghost(number), [10, 9, 0, number].into(), [10, 9, 9, 9].into())
}

fn burst(net: &mut Net) {
    (0..40).for_each(|number| net.send(0, &ghost_arp(number)));
}

/// Lets these guests answer what they have been asked.
fn let_answer(net: &mut Net, guests: &[u8]) {
    for question in net.made_up(0).into_iter().filter(|frame| frame[12..14] == [8, 6]) {
        let number = destination(&question).octets()[5];
        let own = address_of(number);
        if guests.contains(&number)
            && question[..6] == guest(number).octets()
            && question[38..] == own.octets()
        {
            let asker = <[u8; 4]>::try_from(&question[28..32]).unwrap().into();
            net.send(0, &arp_reply(guest(number), own, source(&question), asker));
        }
    }
}

fn live(net: &mut Net, time: u64, guests: &[u8]) {
    for _ in 0..2 * time {
        net.run(millis(500));
        let_answer(net, guests);
    }
}

/// A real guest's ARP request, and its repeat. Returns the MAC that node 1 has for it.
fn plug_in(net: &mut Net, number: u8) -> Option<MacAddress> {
    (0..2).find_map(|_| {
        net.delivered(1);
        net.send(0, &arp_request(guest(number), address_of(number), ip(1)));
        let_answer(net, &[number]);
        net.delivered(1).first().map(|frame| source(frame))
    })
}

fn is_station(net: &mut Net, mac: MacAddress) -> bool {
    net.link(0).stations().any(|station| station.mac == mac)
}

fn boots(net: &mut Net, mac: MacAddress) -> bool {
    let mut discover = [&[1, 1, 6, 0][..], &[0; 24], &mac.octets(), &[0; 202]].concat();
    discover.extend([99, 130, 83, 99, 53, 1, 1, 255]);
    let from = (Ipv4Addr::UNSPECIFIED.into(), 68);
    let packet = udp_between(from, (Ipv4Addr::BROADCAST.into(), 67), &discover);
    net.send(0, &frame(BROADCAST, mac, &packet));
    is_station(net, mac)
}

#[test]
fn a_real_guest_gets_in_during_a_flood_of_macs_and_a_quiet_one_stays() {
    let mut net = crowded();
    let quiet = plug_in(&mut net, 1).unwrap();
    for late in 2..6 {
        burst(&mut net);
        let mac = plug_in(&mut net, late).expect("its answer makes room");
        assert!(net.reaches(1, mac, 0));
        live(&mut net, 4, &[1, 2, 3, 4, 5]);
    }
    assert!(net.reaches(1, quiet, 0));
    assert!(net.dropped(0, DropReason::StationLimit) > 0);
    assert_eq!(warnings("stations already"), 1);
    net.assert_all_slots_are_back();
}

#[test]
fn a_guest_with_no_address_yet_gets_in_soon_after_a_flood() {
    let mut net = crowded();
    burst(&mut net);
    net.run(seconds(5));
    net.forget();
    assert!(boots(&mut net, guest(1)));
    net.delivered_one(1);
}

#[test]
fn a_guest_that_answers_no_question_keeps_its_station_while_a_peer_relies_on_it() {
    let mut net = crowded();
    net.send(0, &arp_request(guest(1), address_of(1), ip(1)));
    let firewalled = source(&net.delivered_one(1));
    assert!(net.reaches(1, firewalled, 0));
    net.run(seconds(1));
    for late in 2..6 {
        burst(&mut net);
        plug_in(&mut net, late).unwrap();
        live(&mut net, 10, &[2, 3, 4, 5]);
    }
    net.run(seconds(1000));
    assert!(net.reaches(1, firewalled, 0));
    assert_eq!(net.link(0).stations().count(), 2, "those that have left, or never were, are gone");
}

#[test]
fn guests_that_come_and_go_never_use_the_table_up() {
    let mut net = crowded();
    let quiet = plug_in(&mut net, 1).unwrap();
    for number in 2..100 {
        plug_in(&mut net, number).unwrap_or_else(|| panic!("guest {number} was refused"));
        live(&mut net, 1, &[1, number]);
    }
    assert!(net.reaches(1, quiet, 0));
}

#[test]
fn stations_that_have_left_give_up_the_adapters_last_queue_pairs() {
    let mut net = crowded();
    net.fabric.set_faults(net.id(0), |faults| faults.max_queues = Some(4));
    burst(&mut net);
    assert!(net.dropped(0, DropReason::NoQueue) > 0);
    let mac = plug_in(&mut net, 1).unwrap();
    assert!(net.reaches(1, mac, 0));
}

#[test]
fn live_guests_are_not_evicted_but_by_one_on_a_bridge_port_with_fewer() {
    let mut net = crowded();
    let many: Vec<u8> = (1..STATIONS as u8).collect();
    many.iter().for_each(|&number| _ = plug_in(&mut net, number).unwrap());
    live(&mut net, 10, &many);
    assert_eq!(plug_in(&mut net, 50), None);

    let on = |number, port| Guest { mac: guest(number), port, mtu: 2044 };
    let guests = many.iter().map(|&number| on(number, 7)).chain([on(50, 7), on(51, 8)]).collect();
    net.link(0).follow_host(&HostFacts { guests, ..HostFacts::default() });
    assert_eq!(plug_in(&mut net, 50), None);
    assert!(plug_in(&mut net, 51).is_some());
    assert_eq!(many.iter().filter(|&&number| !is_station(&mut net, guest(number))).count(), 1);
}

#[test]
fn a_flood_of_addresses_costs_only_the_flooder_its_own() {
    let mut net = crowded();
    plug_in(&mut net, 1).unwrap();
    for host in 0..=255 {
        net.send(0, &arp_request(guest(2), [10, 9, 0, host].into(), ip(1)));
    }
    plug_in(&mut net, 3).unwrap();
    net.fabric.change_lid(net.id(0));
    net.forget();
    live(&mut net, 2, &[1, 3]);
    let announced: Vec<_> = net.delivered(1).iter().map(|frame| frame[28..32].to_vec()).collect();
    assert!([1, 3].iter().all(|&number| announced.contains(&address_of(number).octets().into())));
    assert!(net.link(0).counters().addresses_forgotten > 40);
    assert_eq!(warnings("the address table is full"), 1);
}

#[test]
fn a_loop_between_two_bridges_makes_no_endless_stations() {
    let mut net = Net::of(3);
    let start = arp_request(guest(1), address_of(1), ip(2));
    let mut circling = vec![(0, start.clone()), (1, start)];
    for _ in 0..20 {
        std::mem::take(&mut circling).iter().for_each(|(node, frame)| net.send(*node, frame));
        for node in [0, 1] {
            circling.extend(net.delivered(node).into_iter().map(|frame| (1 - node, frame)));
        }
    }
    assert!(circling.is_empty());
    assert_eq!([0, 1].map(|node| net.link(node).stations().count()), [2, 2]);
    assert_eq!(warnings("look for a loop"), 2, "once on each");
}

#[test]
fn macs_that_one_guest_only_names_in_arp_count_against_its_port() {
    let mut net = crowded();
    let on = |number, port| Guest { mac: guest(number), port, mtu: 2044 };
    let guests = vec![on(2, 7), on(1, 8)];
    net.link(0).follow_host(&HostFacts { guests, ..HostFacts::default() });
    net.run(seconds(5));
    let driver = source(&net.made_up(0)[0]);
    plug_in(&mut net, 2).unwrap();
    let mut is_in = false;
    for _ in 0..20 {
        for number in 0..20 {
            let (mac, own) = (ghost(number).octets(), [10, 9, 0, number].into());
            net.send(0, &frame(driver, guest(2), &arp(2, &mac, own, &driver.octets(), ASKER)));
        }
        is_in |= plug_in(&mut net, 1).is_some();
        net.run(seconds(1));
    }
    assert!(is_in);
}

#[test]
fn a_guest_with_no_address_yet_gets_in_soon_after_an_ipv6_flood() {
    let mut net = crowded();
    for number in 0..40 {
        let own = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 9, number.into());
        let (to, mac) = (v6("ff02::1:ff00:2"), ghost(number));
        let packet = solicitation(own, to, v6("fd00::2"), &mac.octets());
        net.send(0, &frame(group_mac(to.into()), mac, &packet));
    }
    let waited = (1..100).find(|_| {
        net.run(seconds(5));
        boots(&mut net, guest(1))
    });
    assert!(matches!(waited, Some(..=3)), "after {waited:?} times 5 s");
}

#[test]
fn one_guests_many_addresses_do_not_keep_those_that_have_left() {
    let mut net = crowded();
    (1..15).for_each(|number| _ = plug_in(&mut net, number).unwrap());
    plug_in(&mut net, 99).unwrap();
    net.run(seconds(2));
    (0..190).for_each(|host| net.send(0, &arp_request(guest(99), [10, 9, 0, host].into(), ip(1))));
    let unknown = MacAddress::new([6, 1, 2, 3, 4, 5]);
    let stray = frame(unknown, guest(99), &udp(v6("fd00::9").into(), v6("fd00::2").into(), 9, b""));
    let mut is_in = false;
    for _ in 0..40 {
        net.send(0, &stray);
        net.run(millis(500));
        is_in |= boots(&mut net, guest(50));
        net.forget();
    }
    assert!(is_in, "fourteen guests left long ago");
}

#[test]
fn a_lasting_flood_spares_a_firewalled_guest_that_a_peer_sends_to() {
    let mut net = crowded();
    net.send(0, &arp_request(guest(1), address_of(1), ip(1)));
    let known_as = source(&net.delivered_one(1));
    net.run(seconds(5));
    for number in 0..200 {
        net.send(0, &ghost_arp(number));
        net.run(millis(100));
        assert!(net.reaches(1, known_as, 0), "after {number} tenths of a second");
    }
}

#[test]
fn a_guest_that_could_not_be_asked_has_not_left() {
    let mut net = crowded();
    let known_as = plug_in(&mut net, 1).unwrap();
    net.send(0, &arp_request(guest(2), address_of(1), ip(1)));
    live(&mut net, 2, &[1]);
    for round in 0..2 {
        (0..40).for_each(|number| net.send(0, &ghost_arp(100 * round + number)));
        live(&mut net, 8, &[1]);
    }
    assert!(is_station(&mut net, guest(1)), "it answers every question");
    assert!(net.reaches(1, known_as, 0));
}
