//! The DMA probe, and failed work requests after it.

use ipoib::soft::{Addressing, Faults, Impairments, PortConfig};
use ipoib_netstack::adapter::WorkError;
use ipoib_netstack::report::Probe;
use ipoib_netstack::{DropReason, ErrorKind, Link, LinkState, PKey};

use crate::net::*;
use crate::packets::*;

fn with(faults: Faults) -> Net {
    let mut net = Net::empty();
    net.add_on(PortConfig { faults, ..PortConfig::default() }, config(|_| ()));
    net.run(seconds(1));
    net
}

#[test]
fn each_fault_is_told_apart_before_any_join() {
    const VERDICTS: [&str; 4] = ["cannot read", "though it can write", "cannot write", "coherent"];
    for (faults, expected) in [
        ("no_read", &["cannot read", "though it can write"][..]),
        ("no_read,no_inline", &["cannot read"]),
        ("no_read,lost_writes", &["cannot read", "cannot write"]),
        ("truncated_addresses,no_inline", &["cannot read"]),
        ("no_write", &["cannot write"]),
        ("lost_writes", &["cannot write"]),
        ("stale_reads", &["coherent"]),
        ("impossible_completions", &["coherent"]),
        ("negative_poll", &["coherent"]),
    ] {
        let mut net = with(faults.parse().unwrap());
        let LinkState::Failed(error) = net.link(0).state().clone() else {
            panic!("{faults} passes")
        };
        let said: Vec<_> =
            VERDICTS.into_iter().filter(|words| error.to_string().contains(words)).collect();
        assert_eq!(said, expected, "{faults}: {error}");
        assert!(net.fabric.take_sa_requests().is_empty());
    }
}

#[test]
fn a_link_that_fails_while_it_is_armed_does_not_let_its_caller_sleep() {
    let net = Net::empty();
    let (port, mut now) = (net.fabric.add_port(PortConfig::default()), net.fabric.now());
    net.fabric.set_send_delay(port.id(), seconds(3600));
    let mut link = Link::new(port, config(|_| ()), now).unwrap();
    while !matches!(link.state(), LinkState::Failed(_)) {
        if link.arm(now) {
            now = link.deadline().expect("it would sleep for ever");
        }
    }
}

#[test]
fn memory_that_cannot_be_registered_is_an_error_at_once() {
    let net = Net::empty();
    let port = net.fabric.add_port(PortConfig {
        faults: "cannot_register".parse().unwrap(),
        ..PortConfig::default()
    });
    let error = Link::new(port, config(|_| ()), net.fabric.now()).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::Memory);
    assert!(error.cause().contains("cannot be registered"), "{error}");
}

#[test]
fn a_healthy_adapter_passes_however_it_addresses_memory() {
    for addressing in [Addressing::Wide, Addressing::Bits32, Addressing::ScatteredIommu] {
        let mut net = with(Faults { addressing, ..Faults::default() });
        assert_eq!(net.link(0).probe(), Some(Probe::Verified(48)));
        let counters = net.fabric.counters(net.id(0));
        assert!(net.is_up(0) && counters.is_clean());
        assert_eq!((counters.inline_sends, counters.registrations), (0, 1));
    }
}

#[test]
fn a_port_that_is_only_a_limited_member_says_what_was_not_checked() {
    let mut net = Net::empty();
    net.add_on(
        PortConfig { pkeys: vec![PKey::new(0x7fff)], ..PortConfig::default() },
        config(|_| ()),
    );
    assert_eq!(net.link(0).probe(), Some(Probe::SendsOnly));
    assert!(net.is_up(0) && net.fabric.counters(net.id(0)).is_clean());
}

#[test]
fn lost_datagrams_are_not_taken_for_a_dma_fault() {
    let mut net = Net::empty();
    net.fabric.set_impairments(Impairments { loss: 50, duplication: 20, ..Impairments::default() });
    net.add(config(|_| ()));
    net.run(seconds(5));
    assert!(net.is_up(0));
}

#[test]
fn the_first_error_is_reported_and_the_flushes_behind_it_are_counted() {
    let mut net = Net::of(2);
    let peer = net.introduce(0, 1);
    assert!(net.reaches(0, peer, 1));
    let packet = frame(peer, net.mac(0), &udp(ip(0).into(), ip(1).into(), 9, b""));
    for error in [WorkError::Protection, WorkError::Length] {
        net.fabric.set_faults(net.id(0), |faults| faults.fail_next_send = Some(error));
        (0..10).for_each(|_| net.link(0).send(&packet).unwrap());
        net.poll_until_quiet();
        assert!(net.reaches(0, peer, 1));
    }
    let failure = net.link(0).first_failure().unwrap();
    assert_eq!((failure.operation, failure.error), ("send", WorkError::Protection));
    assert_eq!(
        (net.dropped(0, DropReason::SendError), net.dropped(0, DropReason::Flushed)),
        (2, 18)
    );
    assert_eq!(net.link(0).counters().queue_restarts, 2);

    net.fabric.set_faults(net.id(1), |faults| faults.fail_next_receive = Some(WorkError::Length));
    assert!(!net.reaches(0, peer, 1));
    assert!(net.reaches(0, peer, 1));
    assert_eq!(net.link(1).first_failure().unwrap().operation, "receive");
    net.assert_all_slots_are_back();
}

#[test]
fn a_removed_adapter_ends_the_link() {
    let mut net = Net::of(1);
    net.fabric.remove_adapter(net.id(0));
    net.poll_until_quiet();
    assert!(
        matches!(net.link(0).state(), LinkState::Failed(error) if error.kind() == ErrorKind::AdapterGone)
    );
    assert_eq!(net.link(0).deadline(), None);
}

#[test]
fn peers_share_too_few_address_handles() {
    let mut net = Net::of(4);
    net.fabric.set_faults(net.id(0), |faults| faults.max_addresses = Some(2));
    let peers = [1, 2, 3].map(|node| (net.introduce(0, node), node));
    assert!(peers.iter().chain(&peers).all(|&(mac, node)| net.reaches(0, mac, node)));
}
