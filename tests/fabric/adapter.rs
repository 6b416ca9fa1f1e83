//! The software adapter refuses what hardware refuses.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use ipoib::soft::{Addressing, Fabric, Impairments, LocalPort, PortConfig, PortId};
use ipoib_netstack::adapter::{Adapter, Buffer, DeviceAddress, Event, QueueConfig, WorkError};
use ipoib_netstack::internal::harness::{Endpoints, Harness, QKEY, SLOT_LEN, SLOTS};
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{Mtu, PKey, Qpn};
use smoltcp::time::Duration;

pub type LocalHarness = Harness<'static, LocalPort>;

pub fn harness(port: LocalPort) -> (LocalHarness, PortId) {
    let id = port.id();
    (Harness::new(port, || ()).unwrap(), id)
}

fn looped(config: PortConfig) -> (Fabric, LocalHarness, PortId, Endpoints) {
    let fabric = Fabric::new(1);
    let (mut harness, id) = harness(fabric.add_port(config));
    let route = harness.loopback().unwrap();
    harness.fill_receives().unwrap();
    (fabric, harness, id, route)
}

/// Two ports, and a route from the first to the second.
fn pair(fabric: &Fabric, keys: [u16; 2]) -> (LocalHarness, LocalHarness, Endpoints) {
    let config = |key| PortConfig { pkeys: vec![PKey::new(key)], ..PortConfig::default() };
    let [(mut a, _), (mut b, _)] = keys.map(|key| harness(fabric.add_port(config(key))));
    let (from, to) = (a.open_queue(0, 0).unwrap(), b.open_queue(0, 0).unwrap());
    b.fill_receives().unwrap();
    let route = a.route(from, &b.own_path(), to).unwrap();
    (a, b, route)
}

fn assert_refused(alter: impl Fn(&LocalHarness, Buffer) -> Buffer) {
    for addressing in [Addressing::Wide, Addressing::Bits32, Addressing::ScatteredIommu] {
        let mut config = PortConfig::default();
        config.faults.addressing = addressing;
        let (fabric, mut harness, id, route) = looped(config);
        let send = &harness.regions().send;
        let altered = alter(&harness, Buffer::new(send.address, 4, send.lkey));
        // SAFETY: the software adapter checks every entry before it reads.
        unsafe { harness.send_altered(&route, &[0; 4], |buffer| *buffer = altered) }.unwrap();
        assert_eq!(harness.next_sent().unwrap(), Err(WorkError::Protection));
        let counters = fabric.counters(id);
        assert_eq!((counters.protection_errors, counters.tx_packets), (1, 0));
        assert!(!counters.is_clean());
    }
}

#[test]
fn a_header_on_the_stack_is_refused_with_a_protection_error() {
    let header = [0x08u8, 0x06, 0, 0];
    let address = DeviceAddress::new(header.as_ptr().addr() as u64);
    assert_refused(|_, good| Buffer::new(address, good.len, good.lkey));
}

#[test]
fn the_pools_cpu_address_is_not_its_device_address() {
    assert_refused(|harness, good| {
        let address = DeviceAddress::new(harness.regions().send.memory.addr().get() as u64);
        Buffer::new(address, good.len, good.lkey)
    });
}

#[test]
fn a_send_must_lie_wholly_in_the_send_pool() {
    let moved = |good: Buffer, by| Buffer::new(good.address.offset(by), good.len, good.lkey);
    assert_refused(|_, good| moved(good, SLOTS * SLOT_LEN - 3));
    assert_refused(|_, good| moved(good, usize::MAX));
    assert_refused(|harness, good| {
        let receive = &harness.regions().receive;
        Buffer::new(receive.address, good.len, receive.lkey)
    });
}

#[test]
fn a_send_over_the_mtu_is_a_length_error() {
    let (_, mut harness, _, route) =
        looped(PortConfig { mtu: Mtu::BYTES_2048, ..Default::default() });
    harness.round_trip(&route, &[1; 2048]).unwrap();
    harness.send(&route, &[1; 2049]).unwrap();
    assert_eq!(harness.next_sent().unwrap(), Err(WorkError::Length));
}

#[test]
fn a_buffer_reused_after_the_post_goes_out_changed() {
    let (_, mut harness, _, route) = looped(PortConfig::default());
    harness.send(&route, b"early").unwrap();
    // SAFETY: the byte is in the region, and this device runs only inside `poll`.
    unsafe { harness.regions().send.memory.cast::<u8>().add(60).write(b'E') };
    harness.expect(b"Early").unwrap();
}

#[test]
fn a_handle_destroyed_in_flight_fails_its_send_even_if_reused() {
    let (fabric, mut harness, id, route) = looped(PortConfig::default());
    harness.send(&route, b"orphan").unwrap();
    harness.destroy_address(route.address);
    harness.route(route.queue, &harness.own_path(), route.queue).unwrap();
    assert_eq!(harness.next_sent().unwrap(), Err(WorkError::Operation));
    assert_eq!(fabric.counters(id).ah_destroyed_early, 1);
}

#[test]
fn closing_a_busy_queue_is_counted_and_flushes_it() {
    let (fabric, mut harness, id, route) = looped(PortConfig::default());
    harness.send(&route, b"late").unwrap();
    harness.close_queue(route.queue);
    assert_eq!(harness.next_sent().unwrap(), Err(WorkError::Flushed));
    assert!(!fabric.counters(id).kept_contract());
}

#[test]
fn local_unicast_has_no_grh_but_bytes_that_look_like_multicast() {
    let (_, mut harness, _, route) = looped(PortConfig::default());
    let datagram = harness.round_trip(&route, b"unicast").unwrap();
    assert!(!datagram.received.has_grh);
    assert_eq!(datagram.grh[24], 0xff);
}

#[test]
fn only_a_partitions_members_talk_and_never_two_limited_ones() {
    let cases = [
        ([0x8123, 0x0123], 1),
        ([0x0123, 0x8123], 1),
        ([0x0123, 0x0123], 0),
        ([0x8123, 0x8124], 0),
    ];
    for (keys, arrivals) in cases {
        let fabric = Fabric::new(1);
        let (mut a, mut b, route) = pair(&fabric, keys);
        a.send_and_wait(&route, b"hello").unwrap();
        assert_eq!(b.poll().unwrap(), arrivals, "{keys:x?}");
        assert_eq!(fabric.counters(b.adapter().id()).pkey_violations, 1 - arrivals as u64);
    }
}

#[test]
fn a_failed_receive_names_its_queue_in_an_event() {
    let (fabric, mut harness, id, route) = looped(PortConfig::default());
    fabric.set_faults(id, |faults| faults.fail_next_receive = Some(WorkError::Other(9)));
    harness.send_and_wait(&route, b"doomed").unwrap();
    assert_eq!(harness.next_arrived().unwrap().unwrap_err(), WorkError::Other(9));
    assert_eq!(
        // SAFETY: the adapter stays.
        unsafe { harness.adapter_mut() }.poll_event(),
        Some(Event::QueueFailed(route.queue))
    );
    harness.send(&route, b"flushed").unwrap();
    assert_eq!(harness.next_sent().unwrap(), Err(WorkError::Flushed));
}

#[test]
fn impairments_lose_repeat_and_reorder_alike_for_one_seed() {
    let arrivals = |seed| {
        let fabric = Fabric::new(seed);
        let max_delay = Duration::from_millis(5);
        let chances =
            Impairments { loss: 20, duplication: 20, reordering: 20, ..Default::default() };
        fabric.set_impairments(Impairments { max_delay, ..chances });
        let (mut a, mut b, route) = pair(&fabric, [0xffff; 2]);
        for number in 0..200 {
            a.send_and_wait(&route, &[number]).unwrap();
            fabric.advance(Duration::from_millis(1));
            b.poll().unwrap();
            b.fill_receives().unwrap();
        }
        b.arrived.iter().map(|arrived| arrived.as_ref().unwrap().payload[0]).collect::<Vec<_>>()
    };
    let numbers = arrivals(7);
    assert!((0..190).any(|number| !numbers.contains(&number)));
    assert!(numbers.windows(2).any(|pair| pair[0] == pair[1]));
    assert!(numbers.windows(2).any(|pair| pair[0] > pair[1]));
    assert_eq!(numbers, arrivals(7));
    assert_ne!(numbers, arrivals(8));
}

#[test]
fn what_the_tap_saw_can_be_injected() {
    let (fabric, mut harness, id, route) = looped(PortConfig::default());
    let seen = Arc::new(Mutex::new(Vec::<(Envelope, Vec<u8>)>::new()));
    let log = seen.clone();
    fabric.set_tap(move |envelope, payload| log.lock().unwrap().push((*envelope, payload.into())));
    harness.round_trip(&route, b"twice").unwrap();
    let (envelope, payload) = seen.lock().unwrap().pop().unwrap();
    assert_eq!((envelope.pkey, envelope.qkey, envelope.grh), (PKey::DEFAULT, QKEY, None));
    fabric.inject(id, &envelope, &payload);
    harness.expect(b"twice").unwrap();
}

#[test]
fn ten_thousand_queues_get_their_hints_or_a_free_number() {
    let config = PortConfig { honours_qpn_hints: true, ..PortConfig::default() };
    let mut port = Fabric::permissive(1).add_port(config);
    port.register(4096, 4096, 1, 1).unwrap();
    let mut open = |hint| {
        let mut config = QueueConfig::default();
        config.qpn_hint = Qpn::new(hint);
        port.open_queue(&config).unwrap().get()
    };
    assert!((100..10_100).all(|hint| open(hint) == hint));
    assert!(open(100) >= 10_100);
    assert!(![0, 1, 0xff_ffff].contains(&open(0xff_ffff)));
}

#[test]
fn a_packet_without_a_posted_receive_waits_unless_the_adapter_overruns() {
    for overruns in [false, true] {
        let mut config = PortConfig::default();
        config.faults.overruns = overruns;
        let fabric = Fabric::new(1);
        let (mut harness, id) = harness(fabric.add_port(config));
        let route = harness.loopback().unwrap();
        harness.send_and_wait(&route, b"early").unwrap();
        harness.poll().unwrap();
        harness.fill_receives().unwrap();
        harness.send_and_wait(&route, b"late").unwrap();
        let first = harness.next_arrived().unwrap().unwrap().payload;
        assert_eq!(first, if overruns { &b"late"[..] } else { b"early" });
        assert_eq!(fabric.counters(id).drop_no_recv, u64::from(overruns));
    }
}
