//! Ports on a shared fabric. Two in one process meet as two processes do.
#![allow(unsafe_code)]

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, Instant};
use std::{iter, thread};

use ipoib::soft::SharedPort;
use ipoib::{Error, ErrorKind, PoolMemory};
use ipoib_netstack::adapter::Adapter;
use ipoib_netstack::internal::harness::{Endpoints, Harness};
use ipoib_netstack::internal::wire::mad::{MemberRecord, Method, PathRecord, Record, Status, mask};
use ipoib_netstack::{Gid, Guid, Lid, Mtu, PKey, Qpn};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tempfile::{TempDir, tempdir};

pub type SharedHarness = Harness<'static, SharedPort>;

fn open(directory: &TempDir, name: &str, guid: Option<u64>) -> Result<SharedPort, Error> {
    SharedPort::open_in(directory.path(), name, guid.map(Guid::new), &PoolMemory::Heap)
}

/// A process that another test has just forked holds copies of our locks until it executes.
fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let attempts = iter::repeat_with(|| attempt().or_else(|| pause_and(None)));
    attempts.take(20_000).flatten().next().expect("it never happened")
}

fn pause_and<T>(value: T) -> T {
    thread::sleep(Duration::from_millis(1));
    value
}

pub fn node(port: SharedPort) -> (SharedHarness, Qpn) {
    let mut harness = Harness::new(port, || pause_and(())).unwrap();
    let queue = harness.open_queue(0, 0).unwrap();
    harness.fill_receives().unwrap();
    (harness, queue)
}

/// Asks for a path, as a link would.
pub fn route(from: &mut (SharedHarness, Qpn), gid: Gid, remote_qpn: Qpn) -> Option<Endpoints> {
    let (harness, queue) = from;
    let mut query =
        PathRecord { source_gid: harness.port.gid, pkey: PKey::DEFAULT, ..Default::default() };
    query.path.route.gid = gid;
    let answer = harness.ask(Method::Get, mask::PATH, Record::Path(query)).unwrap();
    let Record::Path(record) = answer.record else { panic!("{answer:?}") };
    (answer.status == Status::OK).then(|| harness.route(*queue, &record.path, remote_qpn).unwrap())
}

fn route_to(from: &mut (SharedHarness, Qpn), to: &(SharedHarness, Qpn)) -> Endpoints {
    route(from, to.0.port.gid, to.1).unwrap()
}

fn nodes<const N: usize>(directory: &TempDir) -> [(SharedHarness, Qpn); N] {
    std::array::from_fn(|_| node(open(directory, "test", None).unwrap()))
}

fn join_broadcast(harness: &mut SharedHarness, pkey: PKey) -> MemberRecord {
    let mut record =
        MemberRecord { port_gid: harness.port.gid, pkey, join_state: 1, ..Default::default() };
    record.path.route.gid = Gid::broadcast(pkey);
    match harness.ask(Method::Set, mask::JOIN, Record::Member(record)).unwrap().record {
        Record::Member(record) => record,
        other => panic!("{other:?}"),
    }
}

/// Arms and polls, as before a sleep, and returns how many completions there were.
pub fn arm(harness: &mut SharedHarness) -> usize {
    // SAFETY: the adapter stays.
    unsafe { harness.adapter_mut() }.arm();
    harness.poll().unwrap()
}

pub fn is_readable_within(harness: &SharedHarness, milliseconds: u64) -> bool {
    let timeout = Timespec::try_from(Duration::from_millis(milliseconds)).unwrap();
    poll(&mut [PollFd::new(harness.adapter(), PollFlags::IN)], Some(&timeout)) == Ok(1)
}

/// Sends until the ring holds a send back, and returns how many were posted.
fn fill_ring(harness: &mut SharedHarness, route: &Endpoints) -> u32 {
    for count in 1u32.. {
        harness.send(route, &count.to_be_bytes().repeat(512)).unwrap();
        harness.poll().unwrap();
        if harness.sent.pop_front().is_none() {
            return count;
        }
    }
    unreachable!()
}

#[test]
fn ports_reach_each_other_whichever_came_first() {
    let directory = tempdir().unwrap();
    let [mut a, mut b] = nodes(&directory);
    assert_eq!((a.0.port.lid, b.0.port.lid), (Lid::new(2), Lid::new(3)));
    let (there, back) = (route_to(&mut a, &b), route_to(&mut b, &a));
    a.0.send_and_wait(&there, b"there").unwrap();
    assert_eq!(b.0.expect(b"there").unwrap().received.source_lid, a.0.port.lid);
    b.0.send_and_wait(&back, b"back").unwrap();
    assert_eq!(a.0.expect(b"back").unwrap().received.source_qpn, b.1);

    let mut stranger = node(open(&directory, "another", Some(7)).unwrap());
    assert!(route(&mut stranger, a.0.port.gid, a.1).is_none());
}

#[test]
fn multicast_reaches_each_attached_port_once() {
    let directory = tempdir().unwrap();
    let mut ports = nodes::<4>(&directory);
    let group = join_broadcast(&mut ports[0].0, PKey::DEFAULT).path;
    for (harness, queue) in &mut ports[..3] {
        assert_eq!(join_broadcast(harness, PKey::DEFAULT).path, group);
        harness.attach(*queue, &group).unwrap();
        arm(harness);
    }
    let route = ports[1].0.route(ports[1].1, &group, Qpn::MULTICAST).unwrap();
    ports[1].0.send_and_wait(&route, b"to all").unwrap();
    for (harness, _) in &mut ports[..3] {
        harness.expect(b"to all").unwrap();
        assert_eq!(arm(harness), 0);
    }
    assert_eq!(arm(&mut ports[3].0), 0);
    assert_eq!(ports[3].0.adapter().counters().drop_not_attached, 1);
}

#[test]
fn every_partition_exists_and_the_name_sets_the_mtu() {
    let directory = tempdir().unwrap();
    for (name, mtu) in [("plain", Mtu::BYTES_2048), ("jumbo-4k", Mtu::BYTES_4096)] {
        let mut port = open(&directory, name, None).unwrap();
        assert_eq!((port.pkey(0), port.pkey(0x123)), (Ok(PKey::DEFAULT), Ok(PKey::new(0x8123))));
        assert_eq!(join_broadcast(&mut node(port).0, PKey::new(0x8123)).mtu, Some(mtu));
    }
}

#[test]
fn a_guid_is_exclusive_and_keeps_its_lid_but_not_its_qpn() {
    let directory = tempdir().unwrap();
    let guid = Some(0x0002_c903_000b_6521);
    let [mut peer] = nodes(&directory);
    let first = node(open(&directory, "test", guid).unwrap());
    let error = open(&directory, "test", guid).unwrap_err();
    assert!(error.cause().contains("0x0002c903000b6521 is in use"), "{error}");
    let (port, queue) = (first.0.port, first.1);
    drop(first);

    let mut second = node(eventually(|| open(&directory, "test", guid).ok()));
    assert_eq!(second.0.port, port);
    assert_ne!(second.1, queue);
    let route = route_to(&mut peer, &second);
    peer.0.send_and_wait(&route, b"again").unwrap();
    second.0.expect(b"again").unwrap();
}

#[test]
fn guids_that_want_one_lid_get_two() {
    let directory = tempdir().unwrap();
    let lid_of = |port: &mut SharedPort| port.port().unwrap().lid;
    let mut seen = std::collections::HashMap::new();
    let (a, b) = (1..)
        .find_map(|guid| {
            let lid = lid_of(&mut open(&directory, "search", Some(guid)).unwrap());
            seen.insert(lid, guid).map(|other| (other, guid))
        })
        .unwrap();
    let [mut a, mut b] = [a, b].map(|guid| node(open(&directory, "test", Some(guid)).unwrap()));
    assert_ne!(a.0.port.lid, b.0.port.lid);
    let route = route_to(&mut a, &b);
    a.0.send_and_wait(&route, b"found").unwrap();
    b.0.expect(b"found").unwrap();
}

#[test]
fn a_directory_that_is_not_private_is_refused() {
    let directory = tempdir().unwrap();
    let path = |name| directory.path().join(name);
    drop(open(&directory, "good", None).unwrap());
    assert_eq!(fs::metadata(path("good")).unwrap().permissions().mode() & 0o777, 0o700);
    symlink(path("good"), path("link")).unwrap();
    fs::create_dir(path("open")).unwrap();
    fs::set_permissions(path("open"), Permissions::from_mode(0o770)).unwrap();
    for (name, why) in [("link", "symbolic link"), ("open", "open to others")] {
        let error = open(&directory, name, None).unwrap_err();
        assert!(
            error.kind() == ErrorKind::PermissionDenied && error.cause().contains(why),
            "{error}"
        );
    }
    for name in ["", "..", "a/b", &"x".repeat(65)] {
        assert_eq!(open(&directory, name, None).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn a_port_needs_no_directory_once_it_is_open() {
    let directory = tempdir().unwrap();
    let [mut a, mut b] = nodes(&directory);
    drop(directory);
    let route = route_to(&mut a, &b);
    a.0.send_and_wait(&route, b"still").unwrap();
    b.0.expect(b"still").unwrap();
}

#[test]
fn the_doorbell_rings_only_for_an_armed_port_and_an_idle_one_sleeps() {
    let directory = tempdir().unwrap();
    let [mut a, mut b] = nodes(&directory);
    let route = route_to(&mut a, &b);
    a.0.send_and_wait(&route, b"quietly").unwrap();
    b.0.expect(b"quietly").unwrap();
    assert_eq!(a.0.adapter().counters().doorbells, 0);

    assert_eq!(arm(&mut b.0), 0);
    assert!(!is_readable_within(&b.0, 300));
    a.0.send_and_wait(&route, b"one").unwrap();
    a.0.send_and_wait(&route, b"two").unwrap();
    assert!(is_readable_within(&b.0, 0));
    assert_eq!(a.0.adapter().counters().doorbells, 1);
    assert_eq!(arm(&mut b.0), 2);
    assert!(!is_readable_within(&b.0, 0));
}

#[test]
fn an_armed_port_wakes_for_a_newcomer() {
    let directory = tempdir().unwrap();
    let [mut a] = nodes(&directory);
    arm(&mut a.0);
    let [mut b] = nodes(&directory);
    // This poll may accept the newcomer, after the arming.
    thread::sleep(Duration::from_millis(10));
    a.0.poll().unwrap();
    let route = route_to(&mut b, &a);
    b.0.send_and_wait(&route, b"new").unwrap();
    assert!(is_readable_within(&a.0, 0));
}

#[test]
fn a_full_ring_holds_sends_back_while_other_peers_are_served() {
    // Retried, since a pause of this thread that outlasts the sender's patience drops packets.
    eventually(|| {
        let directory = tempdir().unwrap();
        let [mut sender, mut slow, mut quick] = nodes(&directory);
        let (to_slow, to_quick) = (route_to(&mut sender, &slow), route_to(&mut sender, &quick));
        let count = fill_ring(&mut sender.0, &to_slow);
        sender.0.send(&to_quick, b"overtakes").unwrap();
        let completed = arm(&mut sender.0);
        arm(&mut slow.0);
        let was_woken = is_readable_within(&sender.0, 0);
        sender.0.poll().unwrap();
        if sender.0.adapter().counters().drop_peer_stalled > 0 {
            return None;
        }
        assert!(completed == 0 && was_woken);
        assert_eq!(sender.0.sent.len(), 2);
        quick.0.expect(b"overtakes").unwrap();
        for number in 1..=count {
            slow.0.expect(&number.to_be_bytes().repeat(512)).unwrap();
            slow.0.fill_receives().unwrap();
        }
        Some(())
    });
}

#[test]
fn a_sleeping_sender_gives_up_on_a_stalled_peer_until_it_reads_again() {
    let directory = tempdir().unwrap();
    let [mut sender, mut stalled] = nodes(&directory);
    let route = route_to(&mut sender, &stalled);
    let start = Instant::now();
    let count = fill_ring(&mut sender.0, &route);
    while arm(&mut sender.0) == 0 {
        assert!(is_readable_within(&sender.0, 20_000));
    }
    assert!(start.elapsed() >= Duration::from_millis(200));
    sender.0.send(&route, b"dropped at once").unwrap();
    assert_eq!(sender.0.poll().unwrap(), 1);
    assert!(sender.0.adapter().counters().drops().any(|drop| drop == ("drop_peer_stalled", 2)));

    for number in 1..count {
        stalled.0.expect(&number.to_be_bytes().repeat(512)).unwrap();
        stalled.0.fill_receives().unwrap();
    }
    sender.0.sent.clear();
    sender.0.send_and_wait(&route, b"resumed").unwrap();
    stalled.0.expect(b"resumed").unwrap();
}

#[test]
fn a_peer_that_keeps_reading_but_slowly_loses_packets_and_holds_nobody_up() {
    let directory = tempdir().unwrap();
    let [mut sender, mut slow, mut quick] = nodes(&directory);
    let (to_slow, to_quick) = (route_to(&mut sender, &slow), route_to(&mut sender, &quick));
    fill_ring(&mut sender.0, &to_slow);
    // Every round makes room, so the ring never stays full for long.
    let dropped = (0..2000).find(|_| {
        slow.0.next_arrived().unwrap().unwrap();
        slow.0.fill_receives().unwrap();
        while sender.0.post(&to_slow, &[vec![0; 2048]]).unwrap() > 0 {}
        pause_and(sender.0.poll().unwrap());
        pause_and(sender.0.poll().unwrap());
        sender.0.adapter().counters().drop_peer_stalled > 0
    });
    assert!(dropped.is_some());
    sender.0.sent.clear();
    sender.0.send(&to_quick, b"at once").unwrap();
    assert_eq!(sender.0.poll().unwrap(), 1);
    quick.0.expect(b"at once").unwrap();
}

#[test]
fn what_a_port_sent_before_it_closed_still_arrives() {
    let directory = tempdir().unwrap();
    let [mut a, mut b] = nodes(&directory);
    let (to_a, gid) = (route_to(&mut b, &a), b.0.port.gid);
    b.0.send_and_wait(&to_a, b"farewell").unwrap();
    drop(b);
    eventually(|| route(&mut a, gid, Qpn::default()).is_none().then_some(()));
    a.0.expect(b"farewell").unwrap();
    arm(&mut a.0);
    assert!(!is_readable_within(&a.0, 0));
}
