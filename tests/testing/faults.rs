//! Each fault, by what a program sees of it.

use ipoib::netstack::{Mtu, PKey};
use ipoib::testing::{DmaFault, Subnet};
use ipoib::{Config, Fault};

use crate::node::{Node, Pair, seconds};

#[test]
fn a_cable_that_returns_needs_the_subnet_manager() {
    let mut pair = Pair::on(Subnet::new());
    pair.subnet.stop_manager();
    pair.server.port.pull_cable();
    pair.run(seconds(5)).unwrap();
    assert_eq!(pair.server.state(), "port_down");
    pair.server.port.plug_cable();
    pair.run(seconds(5)).unwrap();
    assert_eq!(pair.server.state(), "no_subnet_manager");
    pair.subnet.start_manager();
    pair.run(seconds(5)).unwrap();
    assert!(pair.echoes(b"back"));
}

#[test]
fn known_paths_outlive_the_subnet_manager() {
    let mut pair = Pair::on(Subnet::new());
    assert!(pair.echoes(b"before"));
    pair.subnet.stop_manager();
    pair.run(seconds(30)).unwrap();
    assert!(pair.echoes(b"without"));
    pair.subnet.start_manager();
    pair.run(seconds(100)).unwrap();
    assert!(pair.echoes(b"after"));
}

#[test]
fn loss_takes_its_share() {
    let mut pair = Pair::on(Subnet::new());
    assert!(pair.echoes(b"before"));
    pair.subnet.set_loss(30);
    let mut answers = 0;
    for _ in 0..20 {
        (0..50).for_each(|_| pair.client.ask("10.0.0.2", b"lossy"));
        pair.run(seconds(1)).unwrap();
        answers += std::iter::from_fn(|| pair.client.answer()).count();
    }
    // 0.7 × 0.7 of 1,000, within five standard deviations.
    assert!((410..570).contains(&answers), "{answers}");
    pair.subnet.set_loss(200);
    assert!(!pair.echoes(b"none"));
    pair.subnet.set_loss(0);
    assert!(pair.echoes(b"all"));
}

#[test]
fn a_pkey_can_be_taken_away_or_limited() {
    let mut pair = Pair::on(Subnet::new());
    let limited = [PKey::new(0x7fff)];
    pair.server.port.set_pkeys(&[]);
    pair.run(seconds(3)).unwrap();
    assert_eq!(pair.server.state(), "pkey_missing");
    pair.server.port.set_pkeys(&limited);
    pair.run(seconds(3)).unwrap();
    assert!(pair.echoes(b"full to limited"));
    pair.client.port.set_pkeys(&limited);
    pair.run(seconds(3)).unwrap();
    assert!(!pair.echoes(b"limited to limited"));
}

#[test]
fn a_partition_has_its_own_mtu() {
    let (subnet, pkey) = (Subnet::new(), PKey::new(0x8001));
    subnet.add_partition(pkey, Mtu::BYTES_4096);
    let mut config = Config::default();
    config.pkey = Some(pkey);
    let mut node = Node::on(subnet.add_port(), config, &["10.0.0.1"]).unwrap();
    subnet.run(seconds(1), || node.turn()).unwrap();
    assert_eq!((node.state(), node.interface.mtu()), ("up", 4092));
    let packets = subnet.take_packets();
    assert!(!packets.is_empty() && packets.iter().all(|packet| packet.pkey == pkey));
}

#[test]
fn an_adapter_that_returns_is_reopened() {
    let mut pair = Pair::on(Subnet::new());
    pair.server.port.remove_adapter();
    pair.run(seconds(5)).unwrap();
    assert!(pair.server.interface.link().is_none());
    pair.server.port.restore_adapter();
    pair.run(seconds(5)).unwrap();
    assert!(pair.echoes(b"back"));
}

#[test]
fn no_link_comes_up_with_a_dma_fault() {
    for (fault, verdict) in [
        (DmaFault::CannotRegister, Fault::CannotRegister),
        (DmaFault::CannotRead, Fault::CannotRead),
        (DmaFault::CannotWrite, Fault::CannotWrite),
        (DmaFault::StaleReads, Fault::NotCoherent),
        (DmaFault::LostWrites, Fault::CannotWrite),
        (DmaFault::TruncatedAddresses, Fault::CannotRead),
        (DmaFault::ImpossibleCompletions, Fault::NotCoherent),
        (DmaFault::FailingPoll, Fault::NotCoherent),
        (DmaFault::StuckSends, Fault::NotCoherent),
    ] {
        let subnet = Subnet::new();
        let port = subnet.add_port();
        port.set_dma_fault(Some(fault));
        let error = Node::on(port, Config::default(), &[])
            .and_then(|mut node| subnet.run(seconds(60), || node.turn()))
            .unwrap_err();
        assert_eq!(error.fault(), Some(verdict), "{fault:?}: {error}");
    }
}

#[test]
fn a_later_dma_fault_takes_the_link_down_until_it_is_mended() {
    for (fault, reason) in
        [(DmaFault::CannotRead, "dma_fault"), (DmaFault::StuckSends, "send_queue_stuck")]
    {
        let mut pair = Pair::on(Subnet::new());
        assert!(pair.echoes(b"before"));
        pair.client.port.set_dma_fault(Some(fault));
        for _ in 0..10 {
            assert!(!pair.echoes(b"during"));
        }
        assert_eq!(pair.client.state(), reason);
        pair.client.port.set_dma_fault(None);
        pair.run(seconds(60)).unwrap();
        assert!(pair.echoes(b"after"), "{fault:?}");
    }
}
