//! The way up: the port, the P_Key and the broadcast group.

use ipoib::soft::{PartitionConfig, PortConfig, SaState};
use ipoib_netstack::adapter::PortState;
use ipoib_netstack::report::Resolution;
use ipoib_netstack::{DownReason, DropReason, Mtu, PKey, QKey, Rate, Vlan};

use crate::net::*;
use crate::packets::*;

const BLUE: PKey = PKey::new(0x8123);

fn member_of(pkeys: &[u16]) -> PortConfig {
    PortConfig { pkeys: pkeys.iter().copied().map(PKey::new).collect(), ..PortConfig::default() }
}

#[track_caller]
fn assert_says(reason: &DownReason, words: &[&str]) {
    let text = reason.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text}");
}

#[test]
fn case_13_a_partition_without_its_group_waits_for_it() {
    let mut net = Net::empty();
    net.add_on(member_of(&[0xffff, 0x8123]), config(|config| config.pkey = Some(BLUE)));
    net.run(seconds(60));
    assert_says(&net.down_reason(0), &["ff12:401b:8123::ffff:ffff", "`ipoib` flag"]);
    assert!(net.fabric.take_sa_requests().len() < 15);
    net.fabric.add_partition(PartitionConfig::new(BLUE));
    net.run(seconds(8));
    assert!(net.is_up(0));
}

#[test]
fn case_14_a_port_that_is_too_small_or_slow_shows_both_values() {
    let mut net = Net::empty();
    let rate = Rate::from_megabits(40_000).unwrap();
    net.fabric.add_partition(PartitionConfig {
        mtu: Mtu::BYTES_4096,
        rate,
        ..PartitionConfig::new(PKey::DEFAULT)
    });
    net.add_on(PortConfig { mtu: Mtu::BYTES_2048, ..PortConfig::default() }, config(|_| ()));
    net.add_on(PortConfig { rate: Rate::from_code(2), ..PortConfig::default() }, config(|_| ()));
    net.run(seconds(30));
    assert_says(&net.down_reason(0), &["MTU 4096", "MTU 2048"]);
    assert_says(&net.down_reason(1), &["40 Gb/s", "2.5 Gb/s"]);
    assert!(net.fabric.take_sa_requests().len() < 40);
}

#[test]
fn case_15_a_missing_pkey_causes_no_sa_traffic() {
    let mut net = Net::empty();
    net.fabric.add_partition(PartitionConfig::new(BLUE));
    net.add(config(|config| config.pkey = Some(BLUE)));
    net.run(seconds(30));
    assert_eq!(net.down_reason(0), DownReason::PKeyMissing(BLUE));
    assert!(net.fabric.take_sa_requests().is_empty());
    net.fabric.set_pkeys(net.id(0), &[PKey::DEFAULT, BLUE]);
    net.poll_until_quiet();
    assert!(net.is_up(0));
}

#[test]
fn case_16_limited_members_reach_only_full_ones() {
    let mut net = Net::empty();
    net.fabric.add_partition(PartitionConfig::new(BLUE));
    for (table, given) in [(0x0123, 0x0123), (0x0123, 0x8123), (0x8123, 0x0123)] {
        net.add_on(
            member_of(&[0xffff, table]),
            config(|config| config.pkey = Some(PKey::new(given))),
        );
    }
    assert!(net.link(0).groups().all(|group| group.gid.octets()[4..6] == [0x81, 0x23]));
    let full = net.introduce(0, 2);
    assert!(net.reaches(0, full, 2));

    // The other limited member's own ARP would never arrive, so a full member speaks for it.
    let limited = Stranger { lid: net.link(1).port().lid, address: net.address(1) };
    let mut envelope = Stranger::new(9, 9, 9).envelope(net.link(0).port().lid, net.address(0));
    envelope.pkey = BLUE;
    net.fabric.inject(net.id(0), &envelope, &limited.arp_request(ip(1), ip(0)));
    net.poll_until_quiet();
    let mac = source(&net.delivered_one(0));
    assert!(!net.reaches(0, mac, 1));
    assert_eq!(net.dropped(0, DropReason::NoPath), 1);
    let path = net.link(0).peers().find(|peer| peer.mac == mac).unwrap().path;
    assert_eq!(path, Resolution::NoPath);
    assert!(path.to_string().contains("limited"));
}

#[test]
fn each_state_of_the_port_has_its_reason() {
    let mut net = Net::of(2);
    let (peer, address) = (net.introduce(1, 0), net.address(0));
    net.fabric.set_cable(net.id(0), false);
    net.poll_until_quiet();
    assert_eq!(net.down_reason(0), DownReason::PortDown);
    net.send(0, &arp_request(net.mac(0), ip(0), ip(1)));
    assert_eq!(net.dropped(0, DropReason::LinkDown), 1);

    net.fabric.set_port_state(net.id(0), PortState::Initializing);
    net.run(seconds(1));
    assert_eq!(net.down_reason(0), DownReason::NoSubnetManager);

    net.fabric.set_sa_state(SaState::Dead);
    net.fabric.set_port_state(net.id(0), PortState::Active);
    net.run(seconds(4));
    assert_eq!(net.down_reason(0).name(), "sa_silent");

    net.fabric.set_sa_state(SaState::Serving);
    net.run(seconds(4));
    assert_eq!(net.address(0), address, "peers' caches still hold");
    assert!(net.reaches(1, peer, 0));
}

#[test]
fn one_lost_request_does_not_change_the_reason() {
    let mut net = Net::empty();
    net.fabric.set_sa_state(SaState::Silent);
    let node = net.add_on(member_of(&[0xffff, 0x8123]), config(|config| config.pkey = Some(BLUE)));
    for (lost, reason) in [(1, DownReason::Joining), (2, DownReason::GroupMissing(BLUE))] {
        net.fabric.set_sa_state(SaState::Silent);
        while net.link(node).counters().sa_timeouts < lost {
            net.run(millis(100));
        }
        assert_eq!(net.down_reason(node), reason);
        net.fabric.set_sa_state(SaState::Serving);
        net.run(seconds(3));
    }
}

#[test]
fn a_new_qkey_and_mtu_are_adopted_and_the_new_queue_pair_is_announced() {
    let mut net = Net::of(2);
    net.link(0).add_address(ip(0).into());
    net.run(seconds(5));
    net.forget();
    let qkey = QKey::new(0x1234);
    net.fabric.add_partition(PartitionConfig {
        qkey,
        mtu: Mtu::BYTES_4096,
        ..PartitionConfig::new(PKey::DEFAULT)
    });
    net.fabric.restart_sm();
    net.run(seconds(3));
    assert_eq!(net.link(0).mtu(), 4092);
    let announced = source(net.delivered(1).last().unwrap());
    net.wire();
    assert!(net.reaches(1, announced, 0));
    assert_eq!(net.wire_one().0.qkey, qkey);
    net.assert_all_slots_are_back();
}

#[test]
fn slots_that_are_too_small_for_the_group_keep_the_link_down() {
    let mut net = Net::empty();
    net.fabric.add_partition(PartitionConfig {
        mtu: Mtu::BYTES_4096,
        ..PartitionConfig::new(PKey::DEFAULT)
    });
    net.add(ipoib_netstack::Config::smallest());
    assert_eq!(net.down_reason(0), DownReason::SlotsTooSmall(Mtu::BYTES_4096));
}

#[test]
fn a_vlan_has_a_partition_to_itself() {
    let mut net = Net::empty();
    net.fabric
        .add_partition(PartitionConfig { mtu: Mtu::BYTES_4096, ..PartitionConfig::new(BLUE) });
    let vlan = Vlan::new(100, BLUE).unwrap();
    net.add_on(member_of(&[0xffff, 0x8123]), config(|config| config.vlans = vec![vlan]));
    net.add(config(|_| ()));
    net.add_on(member_of(&[0xffff, 0x8123]), config(|config| config.pkey = Some(BLUE)));

    let request = arp_request(net.mac(0), ip(0), ip(2));
    net.send(0, &tagged(100, &request));
    assert!(net.delivered(1).is_empty());
    let asker = source(&net.delivered_one(2));
    let big = udp(ip(2).into(), ip(0).into(), 9, &[7; 4092 - 28]);
    net.send(2, &frame(asker, net.mac(2), &big));
    let heard = net.delivered_one(0);
    assert_eq!(heard, tagged(100, &frame(net.mac(0), source(&heard), &big)));

    let untagged_peer = net.introduce(0, 1);
    net.send(0, &tagged(100, &frame(untagged_peer, net.mac(0), &big)));
    net.send(0, &tagged(101, &request));
    assert!(net.delivered(1).is_empty());
    assert_eq!(net.dropped(0, DropReason::UnknownDestination), 1);
    assert_eq!(net.dropped(0, DropReason::UnmappedVlan), 1);
}
