//! ARP, neighbour discovery, and the MACs that stand for peers.

use std::collections::BTreeSet;

use ipoib_netstack::adapter::GlobalRoute;
use ipoib_netstack::internal::wire::datagram::Grh;
use ipoib_netstack::internal::{group_mac, peer_mac};
use ipoib_netstack::{DropReason, Qpn};

use crate::net::*;
use crate::packets::*;

#[test]
fn an_arp_exchange_has_the_layout_of_rfc_4391() {
    let mut net = Net::of(2);
    net.send(0, &[arp_request(net.mac(0), ip(0), ip(1)), vec![0xee; 18]].concat());
    let (envelope, payload) = net.wire_one();
    assert_eq!(payload, encapsulated(&arp(1, &net.address(0).octets(), ip(0), &[0; 20], ip(1))));
    assert_eq!(envelope.grh.unwrap().route.gid.to_string(), "ff12:401b:ffff::ffff:ffff");
    assert_eq!(envelope.destination_qpn, Qpn::MULTICAST);
    assert!(net.delivered(0).is_empty(), "its own echo");

    let request = net.delivered_one(1);
    assert_eq!(request, arp_request(source(&request), ip(0), ip(1)));
    net.send(1, &arp_reply(net.mac(1), ip(1), source(&request), ip(0)));
    let (envelope, payload) = net.wire_one();
    let (asker, answerer) = (net.address(0), net.address(1));
    assert_eq!(payload, encapsulated(&arp(2, &answerer.octets(), ip(1), &asker.octets(), ip(0))));
    assert_eq!((envelope.destination_qpn, envelope.grh), (asker.qpn, None));
    let reply = net.delivered_one(0);
    assert_eq!(reply, arp_reply(source(&reply), ip(1), net.mac(0), ip(0)));
    net.assert_all_slots_are_back();
}

#[test]
fn a_solicitation_finds_an_address_that_was_only_announced_to_the_link() {
    let mut net = Net::of(2);
    let (asker, sought, group) = (v6("fd00::1"), v6("fd00::2"), v6("ff02::1:ff00:2"));
    net.link(1).add_address(sought.into());
    net.run(seconds(5));
    net.forget();
    let packet = solicitation(asker, group, sought, &net.mac(0).octets());
    net.send(0, &frame(group_mac(group.into()), net.mac(0), &packet));
    assert_eq!(
        net.wire_one().1,
        encapsulated(&solicitation(asker, group, sought, &net.address(0).octets()))
    );
    let heard = net.delivered_one(1);
    let packet = solicitation(asker, group, sought, &source(&heard).octets());
    assert_eq!(heard, frame(group_mac(group.into()), source(&heard), &packet));
}

#[test]
fn case_8_flags_do_not_make_a_new_neighbour() {
    let mut net = Net::of(2);
    let mut peer = Stranger { lid: net.link(1).port().lid, address: net.address(1) };
    let mut macs = BTreeSet::new();
    for flags in [0x00, 0x80, 0xa0] {
        peer.address.flags = flags;
        net.inject(0, &peer, &peer.arp_request(ip(1), ip(0)));
        let mac = source(&net.delivered_one(0));
        macs.insert(mac);
        net.send(0, &arp_reply(net.mac(0), ip(0), mac, ip(1)));
        let (_, reply) = net.wire_one();
        assert_eq!((reply[4 + 8], reply[4 + 32]), (0, flags), "ours stay 0, and theirs are echoed");
    }
    assert_eq!((macs.len(), net.link(0).peers().count()), (1, 1));
}

#[test]
fn case_9_traffic_follows_a_new_qpn_and_a_new_lid() {
    let mut net = Net::of(2);
    let before = net.introduce(0, 1);
    net.restart(1, config(|_| ()));
    net.link(1).add_address(ip(1).into());
    net.run(millis(10));
    let after = source(&net.delivered_one(0));
    assert_ne!(before, after);
    assert!(net.reaches(0, after, 1));

    net.fabric.change_lid(net.id(1));
    net.run(millis(10));
    assert_eq!(source(&net.delivered_one(0)), after, "the MAC does not depend on the LID");
    assert!(net.reaches(0, after, 1));
    assert_eq!(net.fabric.counters(net.id(0)).drop_bad_dlid, 0);
}

#[test]
fn case_10_similar_addresses_get_distinct_macs() {
    let mut net = Net::of(1);
    let peers = [
        Stranger::new(7, 0x0002_c902_00aa_0001, 0x48),
        Stranger::new(8, 0x0002_c903_00aa_0001, 0x48),
        Stranger::new(8, 0x0002_c903_00aa_0001, 0x49),
    ];
    let macs = peers.map(|peer| {
        net.inject(0, &peer, &peer.arp_request(ip(9), ip(0)));
        source(&net.delivered_one(0))
    });
    assert_eq!(BTreeSet::from(macs).len(), 3);
    assert!(macs.iter().all(|mac| mac.octets()[0] & 3 == 2), "unicast and locally administered");
}

#[test]
fn case_11_a_moved_address_is_followed_by_each_kind_of_announcement() {
    let mut net = Net::of(3);
    let (virtual_ip, virtual_v6, all) = (ip(100), v6("fd00::100"), v6("ff02::1"));
    for holder in [1, 2, 1] {
        let (mac, address) = (net.mac(holder), net.address(holder).octets());
        let announcements = |own: &[u8]| {
            [
                arp(1, own, virtual_ip, &vec![0; own.len()], virtual_ip),
                arp(2, own, virtual_ip, own, virtual_ip),
                advertisement(virtual_v6, all, 0x20, own),
            ]
        };
        for kind in 0..3 {
            net.forget();
            let to = if kind == 2 { group_mac(all.into()) } else { BROADCAST };
            net.send(holder, &frame(to, mac, &announcements(&mac.octets())[kind]));
            assert_eq!(net.wire_one().1, encapsulated(&announcements(&address)[kind]));
            let heard = net.delivered_one(0);
            assert_eq!(
                heard,
                frame(to, source(&heard), &announcements(&source(&heard).octets())[kind])
            );
            assert!(net.reaches(0, source(&heard), holder));
        }
    }
}

#[test]
fn case_12_another_queue_pair_on_our_port_is_a_peer() {
    let mut net = Net::of(1);
    let twin = net.add_beside(0, config(|config| config.mac = Some(guest(1))));
    assert_eq!(net.address(0).gid, net.address(twin).gid);
    let (there, back) = (net.introduce(0, twin), net.introduce(twin, 0));
    assert!(net.reaches(0, there, twin) && net.reaches(twin, back, 0));
}

#[test]
fn unicast_from_an_unknown_sender_is_delivered() {
    let mut net = Net::of(1);
    let packet = udp(ip(7).into(), ip(0).into(), 9, b"hello");
    net.inject(0, &Stranger::new(9, 9, 0x99), &[encapsulated(&packet), vec![0; 3]].concat());
    let heard = net.delivered_one(0);
    assert_eq!(heard, frame(net.mac(0), source(&heard), &packet));
    assert!(source(&heard).is_unicast());
}

#[test]
fn senders_behind_a_router_share_a_lid_and_are_told_apart_by_their_gids() {
    let mut net = Net::of(1);
    let peers = [7, 8].map(|guid| Stranger::new(9, guid, 0x48));
    let packet = encapsulated(&udp(ip(7).into(), ip(0).into(), 9, b"routed"));
    let sources = [0, 0, 1, 1, 0].map(|index| {
        let (peer, own) = (peers[index], net.address(0));
        let mut envelope = peer.envelope(net.link(0).port().lid, own);
        let mut route = GlobalRoute::default();
        route.gid = own.gid;
        envelope.grh = Some(Grh { source: peer.address.gid, route });
        net.fabric.inject(net.id(0), &envelope, &packet);
        net.poll_until_quiet();
        source(&net.delivered_one(0))
    });
    assert_eq!(sources, [0, 0, 1, 1, 0].map(|index| peer_mac(peers[index].address)));
}

#[test]
fn a_forgotten_peer_is_found_again() {
    let mut net = Net::empty();
    net.add(config(|config| config.max_peers = 4));
    net.add(config(|_| ()));
    let peer = net.introduce(0, 1);
    for number in 100..120 {
        let stranger = Stranger::new(number, number.into(), 0x48);
        net.inject(0, &stranger, &stranger.arp_request(ip(50), ip(51)));
    }
    assert_eq!(net.link(0).peers().count(), 4);
    net.forget();

    net.send(0, &frame(peer, net.mac(0), &udp(ip(0).into(), ip(1).into(), 9, b"")));
    assert_eq!(net.dropped(0, DropReason::UnknownDestination), 1);
    let request = net.delivered_one(1);
    assert_eq!(request, arp_request(source(&request), ip(0), ip(1)));
    // The host's own unicast probe goes to the group too.
    net.send(0, &frame(peer, net.mac(0), &arp(1, &net.mac(0).octets(), ip(0), &[0; 6], ip(1))));
    assert_eq!(net.delivered_one(1), request);
    net.send(1, &arp_reply(net.mac(1), ip(1), source(&request), ip(0)));
    assert!(net.reaches(0, peer, 1));
}

#[test]
fn an_address_that_was_only_overheard_is_not_announced_unless_its_station_still_answers() {
    let mut net = Net::of(2);
    net.introduce(0, 1);
    for still_there in [false, true] {
        net.fabric.set_cable(net.id(0), false);
        net.run(seconds(1));
        net.forget();
        net.fabric.set_cable(net.id(0), true);
        net.run(millis(10));
        let probe = net.made_up(0).into_iter().find(|frame| frame[12..14] == [8, 6]).unwrap();
        assert_eq!(probe[14..], arp(1, &source(&probe).octets(), ASKER, &[0; 6], ip(0)));
        if still_there {
            net.send(0, &arp_reply(net.mac(0), ip(0), source(&probe), ASKER));
        }
        net.run(seconds(5));
        assert_eq!(net.delivered(1).len(), if still_there { 3 } else { 0 });
    }
}
