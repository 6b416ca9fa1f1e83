//! The hosts alone: time goes in, and actions come out.

use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};

use super::{Action, Asker, Conditions, Hosts};
use crate::link::ids::{PartitionId, StationId};
use crate::{Config, MacAddress};

const UNTAGGED: PartitionId = PartitionId::UNTAGGED;
const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1));

fn at(seconds: i64) -> Instant {
    Instant::from_secs(seconds)
}

fn with_guest(originates: bool) -> (Hosts, StationId) {
    let config = Config { max_stations: 2, ..Config::smallest() };
    let mut hosts = Hosts::new(&config, MacAddress::new([2, 0, 0, 0, 0, 1]), originates, 1, at(0));
    let guest = hosts.admit(UNTAGGED, MacAddress::new([2, 0, 0, 0, 0, 2]), at(0)).unwrap();
    (hosts, guest)
}

fn actions(hosts: &mut Hosts, now: Instant, has_slots: bool) -> Vec<Action> {
    let conditions =
        Conditions { now, is_up: &|_| true, can_send: has_slots, can_deliver: has_slots };
    core::iter::from_fn(|| hosts.poll_action(&conditions)).collect()
}

fn without_queries(hosts: &mut Hosts, seconds: i64) -> Vec<Action> {
    let mut all = actions(hosts, at(seconds), true);
    all.retain(|action| !matches!(action, Action::Query { .. }));
    all
}

#[test]
fn a_given_address_is_announced_three_times_a_second_apart() {
    let (mut hosts, _) = with_guest(true);
    assert_eq!(
        [hosts.add_address(IP, at(0)), hosts.add_address(IP, at(0))],
        [Some(true), Some(false)]
    );
    let announcement = Action::Announce(hosts.homes()[0], IP);
    for second in 0..3 {
        assert_eq!(without_queries(&mut hosts, second), [announcement]);
        assert_eq!(without_queries(&mut hosts, second), []);
    }
    assert_eq!(without_queries(&mut hosts, 3), []);
}

#[test]
fn a_learned_address_is_announced_only_after_its_station_has_confirmed_it() {
    let (mut hosts, guest) = with_guest(true);
    hosts.learn_address(guest, IP, at(0));
    hosts.came_up(UNTAGGED, at(1));
    assert_eq!(without_queries(&mut hosts, 1), [Action::Ask(guest, IP, Asker::Driver)]);
    hosts.learn_address(guest, IP, at(1));
    assert_eq!(without_queries(&mut hosts, 1), [Action::Announce(guest, IP)]);
}

#[test]
fn a_silent_guest_is_asked_three_times_and_then_removed() {
    let (mut hosts, guest) = with_guest(true);
    hosts.learn_address(guest, IP, at(0));
    hosts.answered(guest, Asker::Driver, IP, at(0));
    let all: Vec<_> = (0..=304).flat_map(|second| without_queries(&mut hosts, second)).collect();
    let question = Action::Ask(guest, IP, Asker::Driver);
    assert_eq!(all, [question, question, question, Action::Remove(guest)]);
}

#[test]
fn a_guest_that_answers_stays() {
    let (mut hosts, guest) = with_guest(true);
    for second in 0..1000 {
        assert_eq!(without_queries(&mut hosts, second), []);
        if second % 302 == 301 {
            hosts.heard(guest, at(second));
        }
    }
}

#[test]
fn without_slots_nothing_is_asked_for_and_nothing_is_lost() {
    let (mut hosts, _) = with_guest(true);
    hosts.add_address(IP, at(0));
    assert_eq!(actions(&mut hosts, at(0), false), []);
    let retry = hosts.deadline().unwrap();
    assert_eq!(retry, at(0) + Duration::from_millis(10));
    assert_eq!(
        actions(&mut hosts, retry, true).len(),
        5 + 1,
        "a round of queries, and the address"
    );
}

#[test]
fn hosts_that_originate_nothing_have_no_deadline() {
    let (mut hosts, guest) = with_guest(false);
    hosts.came_up(UNTAGGED, at(0));
    assert!(!hosts.learn_address(guest, IP, at(0)));
    hosts.add_source(guest, IP, at(0));
    assert_eq!((hosts.deadline(), actions(&mut hosts, at(1000), true)), (None, vec![]));
}
