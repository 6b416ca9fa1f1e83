//! Who is who: each party's addresses and traffic, and addresses that two parties claim.

use std::net::{IpAddr, Ipv4Addr};

use ipoib_netstack::DropReason;

use crate::net::*;
use crate::packets::*;
use crate::warnings::warnings;

const DISPUTED: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 77);

fn strangers() -> [Stranger; 2] {
    [Stranger::new(50, 0xa1, 0x100), Stranger::new(51, 0xb2, 0x200)]
}

#[test]
fn traffic_and_addresses_go_to_the_right_station_and_peer() {
    let mut net = Net::of(3);
    let [second, third] = [1, 2].map(|node| net.introduce(0, node));
    let of_peer =
        |net: &mut Net, mac| net.link(0).peers().find(|it| it.mac == mac).unwrap().traffic;
    let before = [second, third].map(|mac| of_peer(&mut net, mac));
    let received = |net: &mut Net| net.link(1).stations().next().unwrap().traffic.received_bytes;
    let (received_before, own_lid) = (received(&mut net), net.link(0).port().lid);
    net.inquiries();
    let packet = udp(ip(7).into(), ip(1).into(), 9, &[0; 72]);
    (0..5).for_each(|_| net.send(0, &frame(second, guest(1), &packet)));
    let too_big = dont_fragment(udp(ip(7).into(), ip(1).into(), 9, &[0; 3000]));
    net.send(0, &frame(second, guest(1), &too_big));

    let after = of_peer(&mut net, second);
    // 100 bytes of IP, and IPoIB's 4.
    assert_eq!(after.sent_bytes - before[0].sent_bytes, 5 * 104);
    assert_eq!((after.dropped, after.last_drop), (1, Some(DropReason::TooBig)));
    assert_eq!(of_peer(&mut net, third), before[1]);
    let station = net.link(0).stations().find(|it| it.mac == guest(1)).unwrap().traffic;
    assert_eq!((station.sent_packets, station.sent_bytes, station.dropped), (5, 5 * 104, 1));
    // The drivers also tell each other the guest's MAC.
    let inquiries = net.inquiries().into_iter().filter(|it| it.0.source_lid == own_lid);
    let told: usize = inquiries.map(|(_, payload)| payload.len()).sum();
    assert_eq!(received(&mut net) - received_before, 5 * 104 + told as u64);

    let own = net.mac(0);
    let known: Vec<_> = net.link(0).addresses().map(|it| (it.mac, it.ip)).collect();
    for (mac, node) in [(own, 0), (second, 1), (third, 2)] {
        assert!(known.contains(&(mac, IpAddr::from(ip(node)))), "{known:?}");
    }
}

#[test]
fn two_peers_that_keep_claiming_an_address_are_logged_once_with_both_gids() {
    let (mut net, peers) = (Net::of(1), strangers());
    for peer in peers.iter().cycle().take(20) {
        net.inject(0, peer, &peer.arp_request(DISPUTED, ip(9)));
        net.run(seconds(1));
    }
    assert_eq!(warnings("duplicate address 10.0.0.77"), 1);
    assert_eq!([warnings("fe80::a1 "), warnings("fe80::b2 ")], [1, 1]);
    assert_eq!(net.link(0).counters().duplicate_addresses, 1);
}

#[test]
fn an_address_that_moves_is_no_duplicate() {
    let (mut net, peers) = (Net::of(1), strangers());
    for peer in peers.iter().cycle().take(6) {
        for _ in 0..4 {
            net.inject(0, peer, &peer.arp_request(DISPUTED, DISPUTED));
            net.run(seconds(1));
        }
    }
    assert_eq!(warnings("duplicate address"), 0);
}

#[test]
fn a_station_is_asked_before_its_address_is_called_a_duplicate() {
    for still_has_it in [false, true] {
        let (mut net, [peer, _]) = (Net::of(1), strangers());
        let own = net.mac(0);
        net.send(0, &arp_request(own, DISPUTED, DISPUTED));
        net.run(seconds(10));
        net.forget();
        net.inject(0, &peer, &peer.arp_request(DISPUTED, DISPUTED));
        net.run(millis(1500));
        let asked = net.made_up(0).into_iter().find(|it| it[38..42] == DISPUTED.octets()).unwrap();
        if still_has_it {
            let asker = <[u8; 4]>::try_from(&asked[28..32]).unwrap().into();
            net.send(0, &arp_reply(own, DISPUTED, source(&asked), asker));
        }
        net.run(seconds(10));
        let gids = [net.address(0).gid, peer.address.gid].map(|gid| warnings(&format!("{gid} (")));
        assert_eq!(gids, [usize::from(still_has_it); 2]);
    }
}

#[test]
fn a_flood_of_duplicates_does_not_fill_the_log() {
    let (mut net, peers) = (Net::of(1), strangers());
    for host in 1..=200 {
        for peer in peers.iter().cycle().take(3) {
            net.inject(0, peer, &peer.arp_request(Ipv4Addr::new(10, 1, 0, host), ip(9)));
        }
    }
    assert_eq!(net.link(0).counters().duplicate_addresses, 200);
    assert_eq!(warnings("duplicate address"), 64);
}
