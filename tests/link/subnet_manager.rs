//! A subnet manager that restarts, moves or falls silent.

use std::collections::BTreeMap;

use ipoib::soft::{LocalPort, PortConfig, SaState};
use ipoib_netstack::internal::wire::mad::Record;
use ipoib_netstack::{DropReason, Gid, LinkAddress, MacAddress, PKey, Qpn};

use crate::net::*;
use crate::packets::*;

#[test]
fn case_19_a_restart_loses_no_unicast_and_groups_follow() {
    for restart in [ipoib::soft::Fabric::restart_sm, ipoib::soft::Fabric::move_sm] {
        let mut net = Net::of(2);
        let peer = net.introduce(0, 1);
        net.send(1, &report(net.mac(1), "239.1.2.3", true));
        assert!(net.group_reaches(0, "239.1.2.3", 1));
        let broadcast = Gid::broadcast(PKey::DEFAULT);
        let old_lid = net.fabric.group(broadcast).unwrap().path.lid;
        for step in 0..400 {
            match step {
                100 => net.fabric.set_sa_state(SaState::Dead),
                300 => restart(&net.fabric),
                _ => {}
            }
            assert!(net.reaches(0, peer, 1), "step {step}");
            net.run(millis(10));
        }
        assert_ne!(net.fabric.group(broadcast).unwrap().path.lid, old_lid);
        assert!(net.group_reaches(0, "239.1.2.3", 1));
        assert_eq!(net.introduce(0, 1), peer);
        assert_eq!(net.link(0).counters().carrier_losses, 0);
    }
}

/// Ports that the subnet administrator knows, and the MACs by which node 0 knows them.
fn crowd(net: &mut Net, count: usize) -> (Vec<LocalPort>, Vec<MacAddress>) {
    let ports: Vec<_> = (0..count).map(|_| net.fabric.add_port(PortConfig::default())).collect();
    let macs = ports.iter().map(|port| {
        let info = net.fabric.port_info(port.id());
        let peer = Stranger { lid: info.lid, address: LinkAddress::new(Qpn::new(0x48), info.gid) };
        net.inject(0, &peer, &peer.arp_request(ip(9), ip(0)));
        source(&net.delivered_one(0))
    });
    let macs = macs.collect();
    (ports, macs)
}

fn send_to_each(net: &mut Net, macs: &[MacAddress]) {
    let packet = udp(ip(0).into(), ip(9).into(), 9, b"");
    macs.iter().for_each(|&mac| net.send(0, &frame(mac, net.mac(0), &packet)));
}

#[test]
fn case_20_a_silent_administrator_with_a_thousand_peers() {
    let mut net = Net::of(2);
    let known = net.introduce(0, 1);
    assert!(net.reaches(0, known, 1));
    let (_ports, macs) = crowd(&mut net, 1000);
    net.fabric.set_sa_state(SaState::Silent);
    net.fabric.take_sa_requests();
    send_to_each(&mut net, &macs);
    for _ in 0..30 {
        send_to_each(&mut net, &macs[..100]);
        assert!(net.reaches(0, known, 1));
        net.run(seconds(1));
    }
    assert!(net.is_up(0) && net.link(0).sa_is_silent());

    let queries = net.path_queries();
    assert!(queries.len() < 30 * 25, "{} queries", queries.len());
    let mut last_asked = BTreeMap::new();
    for query in &queries {
        let Record::Path(record) = query.mad.record else { unreachable!() };
        let earlier = last_asked.insert(record.path.route.gid, query.time);
        assert!(earlier.is_none_or(|earlier| query.time - earlier >= millis(750)), "two at once");
    }
    let in_step = queries.windows(2).filter(|pair| pair[0].time == pair[1].time).count();
    assert!(in_step < 20, "after the first window, jitter keeps them apart");
    assert!(
        net.dropped(0, DropReason::SaTimeout) > 0 && net.dropped(0, DropReason::ParkingFull) > 0
    );

    net.fabric.set_sa_state(SaState::Serving);
    net.run(seconds(5));
    net.forget();
    send_to_each(&mut net, &macs);
    assert_eq!(net.wire().len(), 1000);
    assert!(!net.link(0).sa_is_silent());
    net.assert_all_slots_are_back();
}

#[test]
fn requests_for_one_gid_back_off() {
    let mut net = Net::of(1);
    let (_ports, macs) = crowd(&mut net, 1);
    net.fabric.set_sa_state(SaState::Silent);
    for _ in 0..150 {
        send_to_each(&mut net, &macs);
        net.run(millis(100));
    }
    let times: Vec<_> = net.path_queries().iter().map(|query| query.time).collect();
    for (pair, longest) in times.windows(2).zip([1000, 2000, 4000, 4000]) {
        assert!(
            (longest * 3 / 4..=longest).contains(&(pair[1] - pair[0]).total_millis()),
            "{times:?}"
        );
    }
    assert!(times.len() >= 5);
}

#[test]
fn a_reregister_causes_no_burst_however_many_peers_and_groups_there_are() {
    let mut net = Net::empty();
    net.add(config(|config| config.max_groups = 1024));
    let (_ports, macs) = crowd(&mut net, 500);
    send_to_each(&mut net, &macs);
    for group in 0..1000 {
        net.send(0, &report(net.mac(0), &format!("239.1.{}.{}", group / 250, group % 250), true));
    }
    net.fabric.take_sa_requests();
    net.forget();
    net.fabric.restart_sm();
    net.poll_until_quiet();
    send_to_each(&mut net, &macs);
    assert_eq!(net.wire().len(), 500, "the old paths carry traffic meanwhile");
    net.run(seconds(10));

    let times: Vec<_> = net.fabric.take_sa_requests().iter().map(|request| request.time).collect();
    assert_eq!(times.len(), 3 + 1000 + 500);
    assert!(
        times.windows(41).all(|window| window[40] - window[0] >= millis(100)),
        "40 in 100 ms at most"
    );
    assert_eq!(net.fabric.memberships(net.id(0)).len(), 3 + 1000);
}

#[test]
fn memberships_that_end_unannounced_are_back_within_a_minute() {
    let mut net = Net::of(2);
    net.send(1, &report(net.mac(1), "ff02::fb", true));
    net.fabric.forget_memberships(net.id(1));
    assert!(!net.group_reaches(0, "224.0.0.1", 1));
    net.run(seconds(45));
    assert!(net.group_reaches(0, "224.0.0.1", 1) && net.group_reaches(0, "ff02::fb", 1));
}

#[test]
fn an_idle_link_wakes_only_to_rejoin_and_to_query() {
    let mut net = Net::of(1);
    net.run(seconds(300));
    // A rejoin every 30 to 40 s, and a query every 125 s.
    assert!(net.run(seconds(1200)) <= 1200 / 30 + 10 + 1);
}

#[test]
fn a_busy_peers_path_is_asked_for_again_after_a_reregister() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    assert!((0..5).all(|_| net.reaches(0, peer, 1)));
    net.fabric.change_lid(net.id(1));
    net.fabric.restart_sm();
    net.run(millis(100));
    assert!(!net.reaches(0, peer, 1), "this one takes the old path, and starts the query");
    assert!((0..5).all(|_| net.reaches(0, peer, 1)));
}
