//! Faults that begin after the link has come up: in the DMA path, and in a send queue.

use ipoib::soft::{Faults, PortConfig};
use ipoib_netstack::adapter::WorkError;
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{DownReason, DropReason, MacAddress, Mtu, PKey};

use crate::net::*;
use crate::packets::*;

/// Two links that have talked, of which the first has `faults`. Also the second's MAC at the first.
fn pair(faults: Faults) -> (Net, MacAddress) {
    let mut net = Net::empty();
    net.add_on(PortConfig { faults, ..PortConfig::default() }, config(|_| ()));
    net.add(config(|_| ()));
    let peer = net.introduce(0, 1);
    assert!(net.reaches(0, peer, 1));
    (net, peer)
}

/// Both hosts ask for each other once a second, as they do when nothing gets through.
fn ask_for(net: &mut Net, time: u64) {
    for _ in 0..time {
        for (from, to) in [(0, 1), (1, 0)] {
            net.send(from, &arp_request(net.mac(from), ip(from), ip(to)));
        }
        net.run(seconds(1));
    }
}

fn stations(net: &mut Net) -> Vec<String> {
    net.link(0).stations().map(|it| format!("{} {:?}", it.mac, it.address)).collect()
}

#[test]
fn each_late_fault_takes_the_link_down_with_its_cause_until_it_heals() {
    for max_queues in [None, Some(1)] {
        for (fault, words) in [
            ("no_read", "cannot read"),
            ("no_write", "cannot write"),
            ("stale_reads", "coherent"),
            ("lost_writes", "coherent"),
        ] {
            let healthy = Faults { max_queues, ..Faults::default() };
            let (mut net, peer) = pair(healthy);
            net.send(0, &arp_request(guest(1), ip(101), ip(1)));
            let before = stations(&mut net);
            net.fabric
                .set_faults(net.id(0), |it| *it = Faults { max_queues, ..fault.parse().unwrap() });
            ask_for(&mut net, 10);
            assert!(!net.is_up(0), "{fault} with {max_queues:?} queue pairs");
            let reason = net.down_reason(0);
            assert_eq!(reason.name(), "dma_fault", "{fault}: {reason}");
            assert!(reason.to_string().contains(words), "{fault}: {reason}");
            ask_for(&mut net, 60);
            assert_eq!((net.down_reason(0), net.link(0).probe()), (reason, None));

            net.fabric.set_faults(net.id(0), |faults| *faults = healthy);
            net.run(seconds(3));
            assert!(net.reaches(0, peer, 1), "{fault}");
            assert_eq!(stations(&mut net), before);
            assert_eq!([0, 1].map(|node| net.link(node).counters().carrier_losses), [1, 0]);
            net.assert_all_slots_are_back();
        }
    }
}

#[test]
fn a_guest_works_again_after_a_fault() {
    let (mut net, peer) = pair(Faults::default());
    let packet = udp(ip(101).into(), ip(1).into(), 9, b"from a guest");
    for (no_read, arrivals) in [(false, 1), (true, 0), (false, 1)] {
        net.fabric.set_faults(net.id(0), |faults| faults.no_read = no_read);
        net.run(seconds(3));
        net.send(0, &frame(peer, guest(1), &packet));
        let delivered = net.delivered(1).into_iter().filter(|frame| frame[14..] == packet);
        assert_eq!((delivered.count(), net.is_up(0)), (arrivals, !no_read));
    }
}

#[test]
fn a_limited_member_judges_its_receives_by_the_traffic() {
    let mut net = Net::empty();
    net.add_on(
        PortConfig { pkeys: vec![PKey::new(0x7fff)], ..PortConfig::default() },
        config(|_| ()),
    );
    net.add(config(|_| ()));
    let peer = net.introduce(1, 0);
    net.fabric.set_faults(net.id(0), |faults| faults.no_write = true);
    (0..3).for_each(|_| assert!(!net.reaches(1, peer, 0)));
    net.run(seconds(3));
    assert!(net.down_reason(0).to_string().contains("cannot write"));
    net.fabric.set_faults(net.id(0), |faults| faults.no_write = false);
    net.run(seconds(3));
    assert!(net.reaches(1, peer, 0));
}

#[test]
fn a_page_that_is_unmapped_under_one_slot_is_found() {
    let (mut net, peer) = pair(Faults::default());
    let packet = frame(peer, net.mac(0), &udp(ip(0).into(), ip(1).into(), 9, b""));
    // In slot 2, which lies between the probe's samples.
    net.fabric.set_faults(net.id(0), |faults| faults.unmapped_page = Some(2));
    (0..64).for_each(|_| net.link(0).send(&packet).unwrap());
    net.run(seconds(60));
    assert!(net.down_reason(0).to_string().contains("cannot read"));
    assert_eq!(net.link(0).counters().carrier_losses, 1);
}

#[test]
fn a_fault_outlasts_a_pulled_cable() {
    let (mut net, peer) = pair(Faults::default());
    net.fabric.set_faults(net.id(0), |faults| faults.no_read = true);
    assert!(!net.reaches(0, peer, 1));
    for (is_plugged, reason) in [(false, "port_down"), (true, "dma_fault")] {
        net.fabric.set_cable(net.id(0), is_plugged);
        net.run(seconds(10));
        assert_eq!(net.down_reason(0).name(), reason);
    }
    assert_eq!(net.link(0).counters().carrier_losses, 1);
}

#[test]
fn one_failed_request_is_probed_without_loss_of_carrier_or_a_trace_in_the_counts() {
    let (mut net, peer) = pair(Faults::default());
    let before = net.link(0).counters().clone();
    net.fabric.set_faults(net.id(0), |it| it.fail_next_send = Some(WorkError::Protection));
    assert!(!net.reaches(0, peer, 1));
    assert!(net.reaches(0, peer, 1));
    net.run(seconds(100));
    let after = net.link(0).counters();
    assert_eq!((after.dma_rechecks, after.carrier_losses), (1, 0));
    assert_eq!(after.sent_packets, before.sent_packets + 1);
    assert_eq!(after.received_packets, before.received_packets);
}

#[test]
fn a_peers_rubbish_causes_few_probes_and_never_costs_the_carrier() {
    let (mut net, peer) = pair(Faults::default());
    let stranger = Stranger::new(99, 0x99, 0x99);
    for _ in 0..600 {
        net.inject(0, &stranger, &[0x12, 0x34, 0, 0, 0, 0]);
        net.run(millis(100));
    }
    let counters = net.link(0).counters();
    assert_eq!((counters.dma_rechecks, counters.carrier_losses), (2, 0));
    assert!(net.reaches(0, peer, 1));
}

#[test]
fn a_stuck_send_queue_is_reset_after_ten_seconds() {
    let (mut net, peer) = pair(Faults::default());
    net.run(seconds(5));
    for timeouts in 1..=2 {
        net.fabric.set_send_delay(net.id(0), seconds(3600));
        assert!(!net.reaches(0, peer, 1));
        net.fabric.set_send_delay(net.id(0), seconds(0));
        net.run(millis(9900));
        assert_eq!(net.link(0).counters().send_timeouts, timeouts - 1);
        net.run(millis(1200));
        assert_eq!(net.link(0).counters().send_timeouts, timeouts);
        assert_eq!(net.dropped(0, DropReason::Flushed), timeouts);
        assert!(net.reaches(0, peer, 1));
    }
    assert_eq!(net.link(0).counters().carrier_losses, 0);
    net.assert_all_slots_are_back();
}

#[test]
fn a_send_queue_that_stays_stuck_takes_the_link_down_until_it_moves() {
    let (mut net, peer) = pair(Faults::default());
    let before = stations(&mut net);
    net.fabric.set_send_delay(net.id(0), seconds(3600));
    assert!(!net.reaches(0, peer, 1));
    for time in [23, 300] {
        net.run(seconds(time));
        assert_eq!(net.down_reason(0), DownReason::SendQueueStuck);
    }
    net.fabric.set_send_delay(net.id(0), seconds(0));
    net.run(seconds(15));
    assert!(net.reaches(0, peer, 1));
    assert_eq!((stations(&mut net), net.link(0).counters().carrier_losses), (before, 1));
    net.assert_all_slots_are_back();
}

#[test]
fn a_slow_queue_is_not_stuck() {
    let (mut net, peer) = pair(Faults { max_send_depth: Some(1), ..Faults::default() });
    net.fabric.set_send_delay(net.id(0), seconds(5));
    let packet = frame(peer, net.mac(0), &udp(ip(0).into(), ip(1).into(), 9, b""));
    (0..10).for_each(|_| net.send(0, &packet));
    net.run(seconds(60));
    assert_eq!((net.delivered(1).len(), net.link(0).counters().send_timeouts), (10, 0));
}

#[test]
fn a_peers_oversized_datagrams_are_no_dma_fault() {
    let mut net = Net::empty();
    let faults = Faults { max_queues: Some(1), ..Faults::default() };
    let port = PortConfig { faults, mtu: Mtu::BYTES_4096, ..PortConfig::default() };
    net.add_on(port, config(|config| config.max_mtu = Mtu::BYTES_2048));
    let envelope = Stranger::new(99, 0x99, 0x99).envelope(net.link(0).port().lid, net.address(0));
    // Each stops the only queue pair, and with it the probe's sends.
    for _ in 0..1000 {
        net.fabric.inject(net.id(0), &envelope, &[0; 4096]);
        let now = net.fabric.advance(millis(10));
        net.link(0).poll(now);
    }
    assert!(net.dropped(0, DropReason::ReceiveError) > 100);
    let counters = net.link(0).counters();
    assert_eq!((counters.dma_rechecks, counters.carrier_losses), (1, 0));
}

#[test]
fn a_datagram_for_a_station_is_never_taken_for_the_probes() {
    let (mut net, peer) = pair(Faults::default());
    net.fabric.set_faults(net.id(0), |it| it.fail_next_send = Some(WorkError::Protection));
    net.fabric.set_send_delay(net.id(0), seconds(1));
    assert!(!net.reaches(0, peer, 1));
    net.forget();
    net.run(millis(2500));
    // Such is the late echo of a closed queue pair whose number the probe now has.
    let (probes, _) = net.wire().into_iter().find(|(_, it)| it[..2] == [0x88, 0xb5]).unwrap();
    let envelope = Envelope { destination_qpn: net.address(0).qpn, ..probes };
    net.fabric.inject(net.id(0), &envelope, b"not the pattern");
    net.run(seconds(10));
    let counters = net.link(0).counters();
    assert_eq!((counters.dma_rechecks, counters.carrier_losses), (1, 0));
}

#[test]
fn sends_that_wait_for_a_pulled_cable_are_not_stuck() {
    let (mut net, peer) = pair(Faults::default());
    net.fabric.set_send_delay(net.id(0), seconds(60));
    assert!(!net.reaches(0, peer, 1));
    net.fabric.set_cable(net.id(0), false);
    net.run(seconds(59));
    net.fabric.set_send_delay(net.id(0), seconds(0));
    net.fabric.set_cable(net.id(0), true);
    net.run(seconds(2));
    assert!(net.reaches(0, peer, 1));
    assert_eq!(net.link(0).counters().send_timeouts, 0);
}

#[test]
fn a_process_that_was_stopped_blames_no_adapter() {
    let (mut net, peer) = pair(Faults::default());
    net.fabric.set_faults(net.id(0), |it| it.fail_next_send = Some(WorkError::Protection));
    // The machine stands still, its adapter included, with the probe's sends posted.
    net.link(0).send(&frame(peer, guest(1), &udp(ip(101).into(), ip(1).into(), 9, b""))).unwrap();
    net.link(0).flush();
    net.fabric.set_send_delay(net.id(0), seconds(3601));
    net.poll_until_quiet();
    net.fabric.set_send_delay(net.id(0), seconds(0));
    assert!(net.link(0).pools().send.posted > 0);
    net.fabric.advance(seconds(3600));
    net.run(seconds(60));
    let counters = net.link(0).counters();
    assert_eq!((counters.send_timeouts, counters.carrier_losses), (0, 0));
    assert!(net.reaches(0, peer, 1));
}

#[test]
fn a_fault_outlasts_a_restart_of_the_subnet_manager() {
    let (mut net, peer) = pair(Faults::default());
    net.fabric.set_faults(net.id(0), |faults| faults.no_read = true);
    assert!(!net.reaches(0, peer, 1));
    net.fabric.restart_sm();
    net.run(seconds(10));
    assert_eq!(net.down_reason(0).name(), "dma_fault");
    assert_eq!(net.link(0).counters().carrier_losses, 1);
}

#[test]
fn queue_pairs_that_stick_one_after_another_are_reset_together() {
    let (mut net, peer) = pair(Faults::default());
    let guests = frame(peer, guest(1), &udp(ip(101).into(), ip(1).into(), 9, b""));
    net.send(0, &guests);
    net.fabric.set_send_delay(net.id(0), seconds(3600));
    assert!(!net.reaches(0, peer, 1));
    net.run(seconds(3));
    net.send(0, &guests);
    net.fabric.set_send_delay(net.id(0), seconds(0));
    net.run(seconds(9));
    let counters = net.link(0).counters();
    assert_eq!((counters.send_timeouts, counters.carrier_losses), (2, 0));
    net.assert_all_slots_are_back();
}
