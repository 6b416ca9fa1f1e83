//! Takes slots back from the adapter, and reports the first failure rather than the flood behind it.

use super::Link;
use super::queues::QueueId;
use super::routes::HandleId;
use crate::adapter::{Adapter, Management, Received, WorkError};
use crate::dma::engine::{BATCH, Done};
use crate::dma::pool::{Receiving, Sending, Slot};
use crate::report::WorkFailure;
use crate::{DropReason, Error};

/// Bounds the work of one poll, so that the other direction gets its turn.
const BATCHES_A_POLL: usize = 4;
/// With this many frames waiting, a further batch would push them out of the processor's cache.
const WARM_FRAMES: usize = 128;

/// What a send keeps alive.
#[derive(Clone, Copy)]
pub struct InFlight {
    pub queue: QueueId,
    pub handle: HandleId,
    pub len: u32,
}

impl<A: Adapter + Management> Link<A> {
    /// Returns whether there were any.
    #[inline]
    pub(super) fn take_completions(&mut self) -> bool {
        self.try_completions().unwrap_or_else(|error| {
            self.fail(error);
            true
        })
    }

    fn try_completions(&mut self) -> Result<bool, Error> {
        let mut total = 0;
        while total < BATCHES_A_POLL * BATCH && !self.has_failed() {
            let count = self.dma.fetch()?;
            for _ in 0..count {
                match self.dma.finish() {
                    Some(Done::Sent(slot)) => self.finish_send(slot, Ok(())),
                    Some(Done::Received(slot, received)) => self.finish_receive(slot, Ok(received)),
                    Some(Done::SendFailed(slot, error)) => self.finish_send(slot, Err(error)),
                    Some(Done::ReceiveFailed(slot, error)) => self.finish_receive(slot, Err(error)),
                    None => return Err(self.dma.impossible()),
                }
            }
            total += count;
            if count < BATCH || self.inbox.len() >= WARM_FRAMES {
                break;
            }
        }
        Ok(total > 0)
    }

    #[inline(always)]
    pub(super) fn finish_send(&mut self, slot: Slot<Sending>, result: Result<(), WorkError>) {
        let index = slot.index();
        self.dma.send.release(slot);
        let Some(InFlight { queue, handle, len }) = self.in_flight[index].take() else { return };
        if result.is_err() {
            self.stall(queue);
        }
        match result {
            _ if !self.probe.has_passed() => self.probe_sent(queue, result),
            Ok(()) => {
                self.counters.sent_packets += 1;
                self.counters.sent_bytes += u64::from(len);
            }
            Err(WorkError::Flushed) => {
                self.counters.flush_errors += 1;
                self.counters.count_drop(DropReason::Flushed);
            }
            Err(error) => self.record_failure("send", index, error, DropReason::SendError),
        }
        self.release_handle(handle);
        self.release_queue(queue);
    }

    #[inline(always)]
    fn finish_receive(&mut self, slot: Slot<Receiving>, result: Result<Received, WorkError>) {
        match result {
            _ if !self.probe.has_passed() => self.probe_received(&slot, result),
            Ok(received) => return self.accept(slot, received),
            Err(WorkError::Flushed) => self.counters.flush_errors += 1,
            Err(error) => {
                self.record_failure("receive", slot.index(), error, DropReason::ReceiveError)
            }
        }
        if result.is_err_and(|error| error != WorkError::Flushed) {
            self.stall_all();
        }
        self.dma.receive.release(slot);
    }

    #[cold]
    fn record_failure(
        &mut self,
        operation: &'static str,
        slot: usize,
        error: WorkError,
        reason: DropReason,
    ) {
        self.counters.count_drop(reason);
        if self.first_failure.is_none() {
            let failure = WorkFailure { operation, slot, error };
            log::error!(
                "{failure}; restarting the queue pair. Later failures are only counted: \
                 if they go on, run `ipoib doctor`"
            );
            self.first_failure = Some(failure);
        }
    }
}
