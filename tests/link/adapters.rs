//! One link on one adapter after another.

use ipoib::soft::PortConfig;
use ipoib_netstack::DropReason;
use ipoib_netstack::internal::LinkExt;

use crate::net::*;
use crate::packets::*;

/// Moves the last node to a new port, after `away` seconds without one.
fn replace_adapter(net: &mut Net, away: u64) {
    let detached = net.nodes.pop().unwrap().link.detach();
    net.run(seconds(away));
    let port = net.fabric.add_port(PortConfig::default());
    let id = port.id();
    let link = detached.attach(port, net.fabric.now()).map_err(|(_, error)| error).unwrap();
    net.nodes.push(Node { link, id, frames: Vec::new() });
    net.forget();
    net.run(millis(100));
}

#[test]
fn stations_and_counters_stay_and_peers_are_told_of_the_new_port() {
    for away in [0, 1000] {
        let mut net = Net::of(2);
        net.link(1).add_address(ip(1).into());
        net.send(1, &arp_request(guest(1), ip(101), ip(0)));
        net.send(1, &[0; 3]);
        net.run(seconds(5));
        let (mac, gid) = (net.mac(1), net.address(1).gid);
        let sent = net.link(1).counters().sent_packets;

        replace_adapter(&mut net, away);
        assert!(net.is_up(1) && net.address(1).gid != gid);
        assert_eq!(net.link(1).stations().map(|it| it.mac).collect::<Vec<_>>(), [mac, guest(1)]);
        assert_eq!(net.dropped(1, DropReason::Truncated), 1);
        assert_eq!(
            net.link(1).counters().sent_packets,
            sent + 3,
            "two notices and an announcement"
        );

        // The given address is announced outright, and the guest's once the guest has answered.
        let announcement = net.delivered_one(0);
        assert_eq!(announcement, arp_request(source(&announcement), ip(1), ip(1)));
        assert!(net.reaches(0, source(&announcement), 1));
        net.run(seconds(1));
        let question = net.made_up(1).into_iter().find(|frame| destination(frame) == guest(1));
        net.forget();
        net.send(1, &arp_reply(guest(1), ip(101), source(&question.unwrap()), 0.into()));
        let announcement = net.delivered_one(0);
        assert_eq!(announcement, arp_request(source(&announcement), ip(101), ip(101)));
        net.assert_all_slots_are_back();
    }
}

#[test]
fn what_was_still_in_the_pools_is_counted_as_dropped() {
    let mut net = Net::of(2);
    let peer = net.introduce(1, 0);
    let packet = frame(peer, net.mac(1), &udp(ip(1).into(), ip(0).into(), 9, b"unsent"));
    net.send(1, &packet);
    net.link(1).send(&packet).unwrap();
    net.link(1).flush();
    net.link(1).send(&packet).unwrap();
    replace_adapter(&mut net, 0);
    assert_eq!(net.dropped(1, DropReason::LinkDown), 2, "one posted, and one staged");
}

#[test]
fn the_probes_datagrams_are_not_counted_as_traffic() {
    let mut net = Net::of(1);
    net.restart(0, config(|_| ()));
    replace_adapter(&mut net, 0);
    assert_eq!(net.dropped(0, DropReason::LinkDown), 0);
}
