//! What a bridge, and the guests behind it, need the link to say by itself.

use ipoib_netstack::internal::group_mac;
use std::net::{IpAddr, Ipv4Addr};

use crate::net::*;
use crate::packets::*;

/// The guest sends node 1 a packet from `own`. Returns the link's questions about it.
fn speak(net: &mut Net, own: IpAddr) -> Vec<Vec<u8>> {
    let peer = net.link(0).peers().next().unwrap().mac;
    let to = if own.is_ipv4() { ip(1).into() } else { v6("fd00::2").into() };
    net.send(0, &frame(peer, guest(1), &udp(own, to, 9, b"")));
    net.delivered_one(1);
    net.made_up(0).into_iter().filter(|frame| destination(frame) == guest(1)).collect()
}

/// As after a restart: the peer is known again, so the guest has no reason for ARP or ND.
fn with_a_known_peer() -> Net {
    let mut net = Net::of(2);
    net.introduce(0, 1);
    net
}

#[test]
fn a_guest_that_only_sends_ipv4_is_announced_once_it_answers() {
    let (mut net, own) = (with_a_known_peer(), ip(101));
    let [question] = &speak(&mut net, own.into())[..] else { panic!("one question") };
    assert_eq!(
        *question,
        [&guest(1).octets(), &arp_request(source(question), ASKER, own)[6..]].concat()
    );
    net.send(0, &arp_reply(guest(1), own, source(question), ASKER));
    let announcement = net.delivered_one(1);
    assert_eq!(announcement, arp_request(source(&announcement), own, own));

    net.send(1, &frame(source(&announcement), net.mac(1), &udp(ip(1).into(), own.into(), 9, b"")));
    assert_eq!(destination(&net.delivered_one(0)), guest(1));
    assert!(speak(&mut net, own.into()).is_empty(), "it is asked only once");
}

#[test]
fn a_guest_that_only_sends_ipv6_is_announced_once_it_answers() {
    const SOLICITED: u8 = 0x40;
    const OVERRIDE: u8 = 0x20;
    let (mut net, own) = (with_a_known_peer(), v6("fd00::101"));
    let [question] = &speak(&mut net, own.into())[..] else { panic!("one question") };
    let asker = <[u8; 16]>::try_from(&question[22..38]).unwrap().into();
    let answer = advertisement(own, asker, SOLICITED, &guest(1).octets());
    net.send(0, &frame(source(question), guest(1), &answer));
    let announcement = net.delivered_one(1);
    let expected = advertisement(own, v6("ff02::1"), OVERRIDE, &source(&announcement).octets());
    assert_eq!(announcement[54..], expected[40..]);
}

#[test]
fn what_a_guest_forwards_is_not_announced_and_soon_not_asked_about() {
    let mut net = with_a_known_peer();
    let sources = (1..=100).map(|host| Ipv4Addr::new(192, 0, 2, host));
    assert_eq!(sources.map(|source| speak(&mut net, source.into()).len()).sum::<usize>(), 8);
    net.run(seconds(10));
    assert!(net.delivered(1).is_empty());
}

/// RFC 4286. A bridge that has a better querier takes no notice of our queries.
#[test]
fn bridges_are_asked_for_all_multicast_more_often_than_they_forget() {
    let mut net = Net::of(1);
    net.run(seconds(600));
    net.forget();
    net.run(seconds(180));
    let frames = net.made_up(0);
    for (group, offset, kind) in [("224.0.0.106", 38, 0x30), ("ff02::6a", 62, 151)] {
        let to = group_mac(group.parse().unwrap());
        let advertisement = frames.iter().find(|frame| destination(frame) == to).expect(group);
        assert_eq!(advertisement[offset], kind);
    }
    assert!(net.wire().is_empty());
}
