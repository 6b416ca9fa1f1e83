//! Keeps watch on the DMA path and the send queues once the probe has first passed: takes the link
//! down for a fault, and up again when it has healed.

use super::Link;
use super::probe::Outcome;
use super::transport::SEND_PATIENCE;
use crate::adapter::{Adapter, Management, PortState};
use crate::dma::engine::PAYLOAD;
use crate::report::Probe;
use crate::wire::ethernet::ether_type::{ARP, IPV4, IPV6};
use crate::wire::u16_at;
use crate::{DownReason, DropReason, Error, LinkState};

impl<A: Adapter + Management> Link<A> {
    /// Looks for signs of a silent fault in a datagram that was just dropped from slot `index`.
    #[inline(never)]
    pub(super) fn weigh_drop(&mut self, reason: DropReason, index: usize) {
        let is_invalid = match reason {
            // What the link sent is the one thing that it knows, and shows what the adapter read.
            DropReason::OwnEcho => {
                let pool = self.parts.cx.transport.receive_pool_mut();
                pool.take_at(index).is_some_and(|slot| {
                    let kind = u16_at(pool.bytes(&slot), PAYLOAD);
                    pool.release(slot);
                    !matches!(kind, IPV4 | IPV6 | ARP)
                })
            }
            DropReason::LinkDown | DropReason::NoStation => false,
            // A slot that the adapter did not write can hold anything.
            _ => true,
        };
        // A replay's datagrams are those of a capture, and say nothing about its adapter.
        if is_invalid && self.parts.policy.originates {
            self.health.saw_invalid_datagram(self.parts.cx.now);
        }
    }

    /// Returns whether a queue pair was reset, so that its flushed sends are yet to be polled.
    #[inline]
    pub(super) fn watch_sends(&mut self) -> bool {
        let cx = &mut self.parts.cx;
        let is_stuck = self.probe.result().is_some()
            && !self.parts.fabric.has_failed()
            && cx.transport.watch_sends(&mut cx.counters, cx.now);
        if is_stuck {
            self.follow_reset();
        }
        is_stuck
    }

    #[cold]
    fn follow_reset(&mut self) {
        let cx = &self.parts.cx;
        if self.health.saw_stuck_queue(cx.counters.sent_packets, cx.now) {
            self.go_down_for(DownReason::SendQueueStuck);
        } else {
            log::warn!(
                "a send has not completed in {SEND_PATIENCE} s; resetting its queue pair. \
                 If that does not help, the link goes down"
            );
        }
    }

    #[cold]
    pub(super) fn start_recheck(&mut self) {
        let is_active = self.parts.cx.transport.port().state == PortState::Active;
        if !is_active || self.try_start_recheck().is_err() {
            self.health.doubt(self.parts.cx.now);
        }
    }

    fn try_start_recheck(&mut self) -> Result<(), DownReason> {
        let (cx, fabric) = (&mut self.parts.cx, &self.parts.fabric);
        let homes = self.parts.hosts.homes().iter().zip(fabric.partitions());
        let spare = homes
            .filter_map(|(&home, partition)| Some((fabric.queue(home)?, partition.pkey())))
            .max_by_key(|(_, pkey)| pkey.is_full_member());
        let binding = fabric.any_binding(cx)?;
        self.probe
            .start_again(cx, binding, self.config.max_mtu, spare, &self.health)
            .map_err(DownReason::Adapter)?;
        cx.counters.dma_rechecks += 1;
        Ok(())
    }

    #[cold]
    pub(super) fn follow_recheck(&mut self, outcome: Result<Outcome, Error>) {
        match outcome {
            Ok(Outcome::Passed) => {
                let is_deaf = self.probe.result() == Some(Probe::SendsOnly);
                if let Some(error) = self.health.take_receive_fault().filter(|_| is_deaf) {
                    self.go_down_for(DownReason::DmaFault(error));
                } else if self.health.passed() {
                    log::info!("the DMA probe passes again");
                    self.read_port();
                }
            }
            Ok(Outcome::Unanswered) => self.health.unanswered(self.parts.cx.now),
            Err(error) => self.go_down_for(DownReason::DmaFault(error)),
        }
    }

    /// The stations keep their queue pairs, so what peers have cached holds when the link is back.
    fn go_down_for(&mut self, fault: DownReason) {
        let state = LinkState::Down(self.health.found(fault, self.parts.cx.now).clone());
        // A port that is not active has a reason of its own, which is reread each second.
        if self.parts.cx.transport.port().state == PortState::Active {
            self.parts.fabric.stop_all(&mut self.parts.cx, &state);
        }
    }
}
