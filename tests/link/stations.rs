//! Several Ethernet addresses behind one link, as in a bridge.

use std::collections::BTreeSet;

use ipoib_netstack::{DropReason, MacAddress};

use crate::net::*;
use crate::packets::*;

/// Makes a guest of node 0 known to node 1, and returns the MAC that node 1 has for it.
fn plug_in(net: &mut Net, number: u8) -> MacAddress {
    net.send(0, &arp_request(guest(number), ip(100 + usize::from(number)), ip(1)));
    source(&net.delivered_one(1))
}

#[test]
fn case_23_each_guest_has_a_queue_pair_and_hears_no_echo() {
    let mut net = Net::of(2);
    let remote: Vec<_> = (1..=64).map(|number| plug_in(&mut net, number)).collect();
    assert!(net.delivered(0).is_empty());
    let qpns: BTreeSet<_> =
        net.link(0).stations().map(|station| station.address.unwrap().qpn).collect();
    assert_eq!(qpns.len(), 65);

    // The queue pair names the guest, so it does not matter whose IP address the packet has.
    let routed = udp(ip(1).into(), [192, 0, 2, 1].into(), 9, b"routed");
    for (number, &mac) in (1..).zip(&remote) {
        net.send(1, &frame(mac, net.mac(1), &routed));
        assert_eq!(destination(&net.delivered_one(0)), guest(number));
    }
    net.send(1, &arp_request(net.mac(1), ip(1), ip(101)));
    assert_eq!(destination(&net.delivered_one(0)), BROADCAST, "once, for the bridge to flood");
    net.assert_all_slots_are_back();
}

#[test]
fn past_the_limit_new_stations_are_refused_and_the_rest_carry_on() {
    let mut net = Net::empty();
    net.add(config(|config| config.max_stations = 2));
    net.add(config(|_| ()));
    let admitted = plug_in(&mut net, 1);
    net.send(0, &arp_request(guest(2), ip(102), ip(1)));
    assert_eq!(net.dropped(0, DropReason::StationLimit), 1);
    assert!(net.reaches(1, admitted, 0));
}

#[test]
fn a_quiet_guest_stays_and_one_that_has_left_ages_out() {
    let mut net = Net::of(2);
    let quiet = plug_in(&mut net, 1);
    plug_in(&mut net, 2);
    for _ in 0..700 {
        net.run(seconds(1));
        for probe in net.made_up(0).into_iter().filter(|frame| destination(frame) == guest(1)) {
            net.send(0, &arp_reply(guest(1), ip(101), source(&probe), ASKER));
        }
    }
    assert!(
        net.wire().iter().all(|(_, payload)| payload[..2] != [8, 6] || payload[11] == 1),
        "answers stay here"
    );
    let macs: Vec<_> = net.link(0).stations().map(|station| station.mac).collect();
    assert_eq!(macs, [net.mac(0), guest(1)]);
    assert!(net.reaches(1, quiet, 0));
}

#[test]
fn frames_that_do_not_belong_on_the_fabric_are_counted() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    plug_in(&mut net, 1);
    net.forget();
    let packet = udp(ip(0).into(), ip(1).into(), 9, b"");
    let spanning_tree =
        [&[1, 0x80, 0xc2, 0, 0, 0][..], &guest(9).octets(), &[0, 38], &[0; 38]].concat();
    for (frame, reason) in [
        (frame(guest(1), net.mac(0), &packet), DropReason::LocalDestination),
        (frame(BROADCAST, peer, &packet), DropReason::BadSource),
        (frame(peer, BROADCAST, &packet), DropReason::BadSource),
        (frame(peer, net.mac(0), &packet[..25]), DropReason::Truncated),
        (spanning_tree, DropReason::NotIp),
    ] {
        let before = net.dropped(0, reason);
        net.send(0, &frame);
        assert_eq!(net.dropped(0, reason), before + 1, "{reason}");
    }
    assert_eq!((net.wire().len(), net.link(0).stations().count()), (0, 2));
}
