//! What an adapter is given: registered memory only, and no byte of an earlier packet.

use std::sync::{Arc, Mutex};

use etherparse::PacketBuilder;
use ipoib::netstack::adapter::{Adapter, Management};
use ipoib::netstack::internal::wire::datagram::Envelope;
use ipoib::netstack::{Lid, conformance};
use ipoib::smoltcp::phy::{Device, TxToken};
use ipoib::smoltcp::time::Duration;
use ipoib::soft::{Fabric, LocalPort, PortConfig};
use ipoib::{Config, DownReason, Error, ErrorKind, Link, LinkState};

use crate::sockets::{Sockets, addresses_of, stack_on};
use crate::wrapped::Wrapped;

const STEP: Duration = Duration::from_millis(10);

fn port(fabric: &Fabric) -> LocalPort {
    fabric.add_port(PortConfig::default())
}

fn run<A: Adapter + Management>(fabric: &Fabric, link: &mut Link<A>, seconds: u64) {
    for _ in 0..seconds * 1000 / STEP.total_millis() {
        link.poll(fabric.advance(STEP));
        while link.receive(|_| ()).is_some() {}
    }
}

fn boot<A: Adapter + Management>(fabric: &Fabric, adapter: A, config: Config) -> Link<A> {
    let mut link = Link::new(adapter, config, fabric.now()).unwrap();
    run(fabric, &mut link, 1);
    assert!(link.state().is_up(), "{}", link.state());
    link
}

fn tiniest() -> Config {
    let mut config = Config::smallest();
    (config.send_slots, config.receive_slots) = (4, 4);
    config
}

type Wire = Vec<(Envelope, Vec<u8>)>;

fn tap(fabric: &Fabric) -> Arc<Mutex<Wire>> {
    let wire = Arc::<Mutex<Vec<_>>>::default();
    let tapped = wire.clone();
    fabric.set_tap(move |envelope, bytes| tapped.lock().unwrap().push((*envelope, bytes.to_vec())));
    wire
}

fn broadcast<A: Adapter + Management>(link: &Link<A>, payload: &[u8]) -> Vec<u8> {
    let builder = PacketBuilder::ethernet2(link.mac().octets(), [0xff; 6]);
    let builder = builder.ipv4([192, 0, 2, 1], [255; 4], 1).udp(7, 7);
    let mut frame = vec![0; builder.size(payload.len())];
    builder.write_to_slice(&mut frame, payload).unwrap();
    frame
}

#[test]
fn an_adapter_of_the_release_finds_requests_in_regions_of_the_same_size() {
    let fabric = Fabric::new(1);
    let link = boot(&fabric, Wrapped::<false>::new(port(&fabric)), Config::smallest());
    // Firmware has static memory of exactly this size.
    let sizes = link.adapter().regions.clone().map(|region| region.len());
    assert_eq!(sizes, [16 * 2176, 24 * 2176]);
}

#[test]
fn the_suite_keeps_requests_and_answers_in_the_regions_too() {
    let fabric = Fabric::new(1);
    let open = || Ok(Wrapped::<false>::new(port(&fabric)));
    let report = conformance::run(open, || ()).to_string();
    assert!(report.contains("ok       the subnet administrator gives paths"), "{report}");
    assert!(!report.contains("FAILED"), "{report}");
}

#[test]
fn a_full_send_pool_holds_up_no_request_and_none_is_overwritten() {
    let fabric = Fabric::new(1);
    let mut link = boot(&fabric, port(&fabric), tiniest());
    let (id, frame) = (link.adapter().id(), broadcast(&link, b""));
    fabric.set_send_delay(id, Duration::from_secs(5));
    (0..4).for_each(|_| link.send(&frame).unwrap());
    fabric.restart_sm();
    run(&fabric, &mut link, 1);
    assert_eq!(link.pools().send.free, 0);
    // The broadcast group, and all hosts for each IP version, through the pool's one buffer.
    assert_eq!(fabric.memberships(id).len(), 3);
    assert_eq!(link.counters().sa_timeouts, 0);
    assert!(fabric.counters(id).kept_contract());
}

#[test]
fn the_suite_fails_an_adapter_that_reads_a_request_after_giving_it_back() {
    let fabric = Fabric::new(1);
    let open = || Ok(Wrapped::<true>::new(port(&fabric)));
    let report = conformance::run(open, || ()).to_string();
    assert!(report.contains("FAILED   the subnet administrator gives paths"), "{report}");
    assert!(report.contains("ok       datagrams of every size"), "{report}");
}

#[test]
fn what_a_tokens_writer_skips_is_zero() {
    let fabric = Fabric::new(1);
    let mut link = boot(&fabric, port(&fabric), tiniest());
    let (wire, frame) = (tap(&fabric), broadcast(&link, &[0x55; 2000]));
    for written in [frame.len(), frame.len() - 2000] {
        let token = link.transmit(fabric.now()).unwrap();
        token.consume(frame.len(), |slot| slot[..written].copy_from_slice(&frame[..written]));
        run(&fabric, &mut link, 1);
    }
    assert!(wire.lock().unwrap().last().unwrap().1.ends_with(&[0; 2000]));
}

#[test]
fn the_unused_word_of_smoltcps_port_unreachable_is_zero() {
    let fabric = Fabric::new(1);
    let mut nodes = [1, 2].map(|host| {
        let mut link = boot(&fabric, port(&fabric), Config::smallest());
        let stack = stack_on(&mut link, &addresses_of(host), fabric.now());
        (link, stack, Sockets::new())
    });
    let wire = tap(&fabric);
    addresses_of(2).iter().for_each(|&(to, _)| nodes[0].2.send(b"to a closed port", to));
    nodes[1].2.set = ipoib::smoltcp::iface::SocketSet::new(Vec::new());
    for _ in 0..500 {
        for (link, stack, sockets) in &mut nodes {
            stack.poll(fabric.advance(STEP), link, &mut sockets.set);
        }
    }
    // RFC 792 and RFC 4443 §3.1. IPoIB's header has four bytes.
    for (start, kind) in [(4 + 20, [3, 3]), (4 + 40, [1, 4])] {
        let wire = wire.lock().unwrap();
        let mut messages = wire.iter().filter_map(|(_, bytes)| bytes.get(start..start + 8));
        let unused = messages.find(|icmp| icmp[..2] == kind).map(|icmp| &icmp[4..]);
        assert_eq!(unused, Some(&[0; 4][..]), "{kind:?}");
    }
}

#[test]
fn smoltcp_is_told_how_many_receives_are_posted() {
    for config in [tiniest(), Config::smallest(), Config::default()] {
        let fabric = Fabric::new(1);
        let link = boot(&fabric, port(&fabric), config);
        let posted = fabric.resources(link.adapter().id()).receives;
        assert_eq!(link.capabilities().max_burst_size, Some(posted));
    }
}

#[test]
fn a_stuck_adapter_that_cannot_flush_is_down_until_its_send_completes() {
    let fabric = Fabric::new(1);
    let mut link = boot(&fabric, Wrapped::<false>::new(port(&fabric)), Config::smallest());
    let id = link.adapter().port.id();
    fabric.set_send_delay(id, Duration::from_secs(60));
    link.send(&broadcast(&link, b"")).unwrap();
    link.flush();
    fabric.set_send_delay(id, Duration::ZERO);
    for seconds in [23, 35] {
        run(&fabric, &mut link, seconds);
        assert_eq!(*link.state(), LinkState::Down(DownReason::SendQueueStuck));
    }
    run(&fabric, &mut link, 5);
    assert!(link.state().is_up() && fabric.counters(id).kept_contract());
}

#[test]
fn an_error_of_poll_is_the_links_cause_as_it_is() {
    let fabric = Fabric::new(1);
    let error = Error::new(ErrorKind::Other, "the completion queue overran", "make it longer");
    let adapter =
        Wrapped::<false> { poll_error: Some(error.clone()), ..Wrapped::new(port(&fabric)) };
    let mut link = Link::new(adapter, Config::smallest(), fabric.now()).unwrap();
    link.poll(fabric.now());
    assert_eq!(*link.state(), LinkState::Failed(error));
}

#[test]
fn a_peer_with_the_probes_queue_pair_number_is_no_dma_fault() {
    let fabric = Fabric::new(1);
    let wire = tap(&fabric);
    let mut link = Link::new(port(&fabric), Config::smallest(), fabric.now()).unwrap();
    link.poll(fabric.now());
    let envelope = Envelope { source_lid: Lid::new(99), ..wire.lock().unwrap()[0].0 };
    fabric.inject(link.adapter().id(), &envelope, b"not the pattern");
    run(&fabric, &mut link, 1);
    assert!(link.state().is_up(), "{}", link.state());
}
