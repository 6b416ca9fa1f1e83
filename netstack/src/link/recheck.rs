//! Keeps watch on the DMA path and the send queues once the probe has first passed: takes the link
//! down for a fault, and says when it has healed.

use super::parts::Parts;
use super::probe::{DmaProbe, Health, Outcome};
use super::transport::SEND_PATIENCE;
use crate::adapter::{Adapter, PortState};
use crate::dma::engine::PAYLOAD;
use crate::report::Probe;
use crate::wire::ethernet::ether_type::{ARP, IPV4, IPV6};
use crate::wire::u16_at;
use crate::{DownReason, DropReason, Error, LinkState, Mtu};

/// Looks for signs of a silent fault in a datagram that was just dropped from slot `index`.
#[inline(never)]
pub fn weigh_drop(
    parts: &mut Parts<impl Adapter>,
    health: &mut Health,
    reason: DropReason,
    index: usize,
) {
    let is_invalid = match reason {
        // What the link sent is the one thing that it knows, and shows what the adapter read.
        DropReason::OwnEcho => {
            let pool = parts.cx.transport.receive_pool_mut();
            pool.take_at(index).is_some_and(|slot| {
                let kind = u16_at(pool.bytes(&slot), PAYLOAD);
                pool.release(slot);
                !matches!(kind, IPV4 | IPV6 | ARP)
            })
        }
        DropReason::LinkDown | DropReason::NoStation | DropReason::StandingBy => false,
        // A slot that the adapter did not write can hold anything.
        _ => true,
    };
    // A replay's datagrams are those of a capture, and say nothing about its adapter.
    if is_invalid && parts.policy.originates {
        health.saw_invalid_datagram(parts.cx.now);
    }
}

/// Returns whether a queue pair was reset, so that its flushed sends are yet to be polled.
#[inline]
pub fn watch_sends(parts: &mut Parts<impl Adapter>, health: &mut Health) -> bool {
    let cx = &mut parts.cx;
    let is_stuck = !parts.fabric.has_failed() && cx.transport.watch_sends(&mut cx.counters, cx.now);
    if is_stuck {
        follow_reset(parts, health);
    }
    is_stuck
}

#[cold]
fn follow_reset(parts: &mut Parts<impl Adapter>, health: &mut Health) {
    if health.saw_stuck_queue(parts.cx.counters.sent_packets, parts.cx.now) {
        go_down_for(parts, health, DownReason::SendQueueStuck);
    } else {
        log::warn!(
            "a send has not completed in {SEND_PATIENCE} s; resetting its queue pair. \
             If that does not help, the link goes down"
        );
    }
}

#[cold]
pub fn start(
    parts: &mut Parts<impl Adapter>,
    probe: &mut DmaProbe,
    health: &mut Health,
    max_mtu: Mtu,
) {
    let Parts { cx, fabric, hosts, .. } = parts;
    let homes = hosts.homes().iter().zip(fabric.partitions());
    let spare = homes
        .filter_map(|(&home, partition)| Some((fabric.queue(home)?, partition.pkey())))
        .max_by_key(|(_, pkey)| pkey.is_full_member());
    if cx.transport.port().state == PortState::Active
        && let Ok(binding) = fabric.any_binding(cx)
        && probe.start_again(cx, binding, max_mtu, spare, health).is_ok()
    {
        cx.counters.dma_rechecks += 1;
    } else {
        health.doubt(cx.now);
    }
}

/// Takes the end of a run. Returns whether a fault has healed, so that the link can come up.
#[cold]
pub fn finish(
    parts: &mut Parts<impl Adapter>,
    probe: &DmaProbe,
    health: &mut Health,
    outcome: Result<Outcome, Error>,
) -> bool {
    match outcome {
        Ok(Outcome::Passed) => {
            let is_deaf = probe.result() == Some(Probe::SendsOnly);
            if let Some(error) = health.take_receive_fault().filter(|_| is_deaf) {
                go_down_for(parts, health, DownReason::DmaFault(error));
            } else if health.passed() {
                log::info!("the DMA probe passes again");
                return true;
            }
        }
        Ok(Outcome::Unanswered) => health.unanswered(parts.cx.now),
        Err(error) => go_down_for(parts, health, DownReason::DmaFault(error)),
    }
    false
}

/// The stations keep their queue pairs, so what peers have cached holds when the link is back.
fn go_down_for(parts: &mut Parts<impl Adapter>, health: &mut Health, fault: DownReason) {
    let state = LinkState::Down(health.found(fault, parts.cx.now).clone());
    // A port that is not active has a reason of its own, which is reread each second.
    if parts.cx.transport.port().state == PortState::Active {
        parts.fabric.stop_all(&mut parts.cx, &state);
    }
}
