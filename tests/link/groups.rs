//! IP multicast.

use ipoib::soft::PartitionConfig;
use ipoib_netstack::report::Resolution;
use ipoib_netstack::{DropReason, Gid, PKey, QKey};

use crate::net::*;
use crate::packets::*;

fn mgid(group: &str) -> Gid {
    Gid::for_ip_group(group.parse().unwrap(), PKey::DEFAULT)
}

/// Guest 1 answers each query with this group alone.
fn answer_queries_for(net: &mut Net, time: u64, group: &str) {
    for _ in 0..time {
        net.run(seconds(1));
        if net.made_up(0).iter().any(|frame| destination(frame) == BROADCAST) {
            net.send(0, &answer(guest(1), group));
        }
    }
}

#[test]
fn a_report_joins_and_a_leave_that_nobody_contests_detaches() {
    for group in ["239.129.2.3", "ff05::1:3"] {
        let mut net = Net::of(2);
        net.send(1, &report(guest(1), group, true));
        assert!(net.group_reaches(0, group, 1));
        assert!(net.fabric.memberships(net.id(0)).contains(&(mgid(group), 4)), "a send-only join");

        net.run(seconds(20));
        net.forget();
        net.send(1, &report(guest(1), group, false));
        net.run(seconds(1));
        assert!(!net.made_up(1).is_empty(), "it asks whether anyone else listens");
        net.send(1, &report(guest(2), group, true));
        net.run(seconds(10));
        assert!(net.group_reaches(0, group, 1));

        net.send(1, &report(guest(2), group, false));
        net.run(seconds(5));
        assert!(!net.group_reaches(0, group, 1));
        assert!(net.fabric.group(mgid(group)).is_some(), "another interface may share the port");
    }
}

#[test]
fn a_port_of_our_own_can_leave_a_group_that_its_listener_no_longer_answers_for() {
    let mut net = Net::empty();
    net.add(config(|config| config.leave_groups = true));
    net.send(0, &report(guest(1), "239.1.2.3", true));
    answer_queries_for(&mut net, 255, "239.1.2.4");
    assert!(net.fabric.group(mgid("239.1.2.3")).is_some());
    answer_queries_for(&mut net, 30, "239.1.2.4");
    assert!(net.fabric.group(mgid("239.1.2.3")).is_none());
}

#[test]
fn a_guest_that_answers_no_query_keeps_its_group_until_it_leaves() {
    const BLOCK_OLD_SOURCES: u8 = 6;
    for group in ["239.1.2.3", "ff05::1:3"] {
        let mut net = Net::of(2);
        net.send(0, &report(guest(1), group, true));
        net.send(0, &record(guest(1), group, BLOCK_OLD_SOURCES));
        net.send(0, &answer(guest(2), group));
        net.send(0, &report(guest(2), group, false));
        net.run(seconds(900));
        assert!(net.group_reaches(1, group, 0));
        net.send(0, &report(guest(1), group, false));
        net.run(seconds(5));
        assert!(!net.group_reaches(1, group, 0));
    }
}

#[test]
fn a_guest_that_answers_ends_a_group_by_blocking_its_last_source() {
    const BLOCK_OLD_SOURCES: u8 = 6;
    let mut net = Net::of(2);
    net.send(0, &answer(guest(1), "232.1.2.3"));
    net.send(0, &record(guest(1), "232.1.2.3", BLOCK_OLD_SOURCES));
    net.run(seconds(5));
    assert!(!net.group_reaches(1, "232.1.2.3", 0));
}

/// RFC 4541 §2.1.2.
#[test]
fn a_group_in_224_0_0_x_outlasts_silence_about_it() {
    let mut net = Net::of(2);
    net.send(0, &report(guest(1), "224.0.0.18", true));
    answer_queries_for(&mut net, 600, "239.1.2.4");
    assert!(net.group_reaches(1, "224.0.0.18", 0));
}

#[test]
fn case_17_running_out_of_mlids_spares_unicast_and_heals() {
    let mut net = Net::of(2);
    net.fabric.set_mlid_limit(Some(3));
    net.fabric.take_sa_requests();
    net.send(1, &report(net.mac(1), "239.1.2.3", true));
    net.run(seconds(120));
    let join = net.link(1).groups().find(|group| group.gid == mgid("239.1.2.3")).unwrap().join;
    assert_eq!(join, Resolution::Refused(0x0100));
    assert!(join.to_string().contains("multicast LIDs"));
    let refused = net
        .fabric
        .take_sa_requests()
        .into_iter()
        .filter(|request| request.status.unwrap().0 == 0x0100);
    assert!((3..=12).contains(&refused.count()));
    let peer = net.introduce(0, 1);
    assert!(net.reaches(0, peer, 1));

    net.fabric.set_mlid_limit(None);
    net.run(seconds(32));
    assert!(net.group_reaches(0, "239.1.2.3", 1));
}

#[test]
fn case_17_two_groups_can_share_an_mlid() {
    let mut net = Net::of(2);
    net.fabric.set_mlid_sharing(true);
    let groups = ["ff02::1:ff00:1", "ff02::1:ff00:2"];
    groups.iter().for_each(|group| net.send(1, &report(net.mac(1), group, true)));
    let [first, second] = groups.map(|group| net.fabric.group(mgid(group)).unwrap().path.lid);
    assert_eq!(first, second);
    assert!(groups.iter().all(|group| net.group_reaches(0, group, 1)));
}

#[test]
fn case_18_a_group_without_listeners_costs_few_requests() {
    let mut net = Net::of(2);
    net.fabric.take_sa_requests();
    for _ in 0..1000 {
        net.send(0, &to_group(net.mac(0), "239.9.9.9"));
        net.run(millis(5));
    }
    assert_eq!(net.dropped(0, DropReason::NoListener), 1000);
    assert!(net.fabric.take_sa_requests().len() <= 5);
    net.send(1, &report(net.mac(1), "239.9.9.9", true));
    net.run(seconds(2));
    assert!(net.group_reaches(0, "239.9.9.9", 1));
}

#[test]
fn a_sender_that_has_paused_does_not_use_an_mlid_that_may_have_been_reused() {
    let mut net = Net::of(2);
    net.send(1, &report(net.mac(1), "239.1.2.3", true));
    assert!(net.group_reaches(0, "239.1.2.3", 1));
    net.fabric.restart_sm_quietly();
    net.restart(1, config(|_| ()));
    net.run(seconds(5));
    net.send(1, &report(net.mac(1), "239.1.2.3", true));
    assert!(net.group_reaches(0, "239.1.2.3", 1));
}

#[test]
fn a_full_group_table_gives_up_senders_first_and_then_counts() {
    let mut net = Net::empty();
    net.add(config(|config| config.max_groups = 2));
    net.add(config(|_| ()));
    for group in ["239.0.0.1", "239.0.0.2"] {
        net.send(0, &report(net.mac(0), group, true));
        assert!(net.group_reaches(1, group, 0));
    }
    let before = net.dropped(0, DropReason::GroupLimit);
    net.send(0, &report(net.mac(0), "239.0.0.3", true));
    assert_eq!(net.dropped(0, DropReason::GroupLimit), before + 1);
    for group in ["239.0.0.4", "239.0.0.5"] {
        net.send(1, &report(net.mac(1), group, true));
        assert!(net.group_reaches(0, group, 1), "room is kept for senders");
    }
    net.assert_all_slots_are_back();
}

#[test]
fn a_group_made_with_an_outdated_qkey_ends_and_is_made_anew() {
    let mut net = Net::of(2);
    let qkey = QKey::new(0x1234);
    net.fabric.add_partition(PartitionConfig { qkey, ..PartitionConfig::new(PKey::DEFAULT) });
    net.send(1, &report(net.mac(1), "239.1.2.3", true));
    assert_ne!(net.fabric.group(mgid("239.1.2.3")).unwrap().qkey, qkey);
    net.run(seconds(70));
    assert_eq!(net.fabric.group(mgid("239.1.2.3")).unwrap().qkey, qkey);
    assert!(net.group_reaches(0, "239.1.2.3", 1));
}

#[test]
fn the_answer_to_a_query_for_one_group_ends_no_other() {
    let mut net = Net::of(2);
    ["239.1.0.1", "239.1.0.2"].iter().for_each(|it| net.send(0, &report(guest(1), it, true)));
    net.run(seconds(100));
    let one = [239, 1, 0, 1].into();
    let body = vec![0x11, 10, 0, 0, 239, 1, 0, 1, 2, 125, 0, 0];
    net.send(1, &frame(group_mac(one), net.mac(1), &ip_packet(ip(1).into(), one, 2, body, 2)));
    net.send(0, &answer(guest(1), "239.1.0.1"));
    net.run(seconds(400));
    assert!(net.group_reaches(1, "239.1.0.2", 0));
}
