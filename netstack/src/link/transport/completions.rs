//! Takes slots back from the adapter, and reports the first failure rather than the flood behind it.

use core::ops::Range;

use super::{Finished, HandleId, InFlight, QueueId, Transport};
use crate::adapter::{Adapter, WorkError};
use crate::dma::engine::Done;
use crate::dma::pool::{Sending, Slot};
use crate::report::WorkFailure;
use crate::{Counters, DropReason, Error};

impl<A: Adapter> Transport<A> {
    /// Fetches a batch of completions. The caller then calls [`Self::finish`] once for each.
    #[inline]
    pub fn fetch(&mut self) -> Result<usize, Error> {
        self.dma.fetch()
    }

    #[cold]
    pub fn impossible(&self) -> Error {
        self.dma.impossible()
    }

    /// Ends the batch's next request. `None` if no working adapter could have written its
    /// completion, which [`Self::impossible`] then describes.
    #[inline(always)]
    pub fn finish(&mut self) -> Option<Finished> {
        match self.dma.finish()? {
            Done::Sent(slot) => {
                let InFlight { handle, len, .. } = self.end_send(slot)?;
                Some(Finished::Sent { handle, len })
            }
            Done::Received(slot, received) => Some(Finished::Received(slot, received)),
            Done::SendFailed(slot, error) => self.end_failed_send(slot, error),
            Done::ReceiveFailed(slot, error) => {
                if error != WorkError::Flushed {
                    // A failed receive does not say whose it was.
                    self.stall(None);
                }
                let index = slot.index();
                self.dma.receive.release(slot);
                Some(Finished::ReceiveFailed { slot: index, error })
            }
        }
    }

    #[inline(always)]
    fn end_send(&mut self, slot: Slot<Sending>) -> Option<InFlight> {
        let index = slot.index();
        self.dma.send.release(slot);
        let send = self.in_flight[index].take()?;
        self.release_handle(send.handle);
        self.release_queue(send.queue);
        Some(send)
    }

    #[cold]
    fn end_failed_send(&mut self, slot: Slot<Sending>, error: WorkError) -> Option<Finished> {
        let index = slot.index();
        self.stall(Some(self.qpn(self.in_flight[index]?.queue)));
        let handle = self.end_send(slot)?.handle;
        Some(Finished::SendFailed { handle, slot: index, error })
    }

    /// Sends from a queue pair to itself, with the CPU copying the payload to the adapter. Returns
    /// the failure if the adapter cannot do that.
    pub fn post_inline(
        &mut self,
        slot: Slot<Sending>,
        bytes: Range<usize>,
        (queue, handle): (QueueId, HandleId),
    ) -> Option<Finished> {
        let to =
            self.keep_alive(&slot, InFlight { queue, handle, len: bytes.len() as u32, age: 0 });
        let refused = self.dma.post_inline(slot, bytes, to)?;
        self.end_failed_send(refused, WorkError::Operation)
    }

    /// Counts a failed request of the link's traffic, and logs the first that is not a flush.
    #[cold]
    pub fn count_failure(&mut self, counters: &mut Counters, failed: &Finished) {
        let (operation, slot, error, reason) = match *failed {
            Finished::SendFailed { slot, error, .. } => {
                ("send", slot, error, DropReason::SendError)
            }
            Finished::ReceiveFailed { slot, error } => {
                ("receive", slot, error, DropReason::ReceiveError)
            }
            Finished::Sent { .. } | Finished::Received(..) => return,
        };
        if error == WorkError::Flushed {
            counters.flush_errors += 1;
            // A flushed receive held no packet.
            if reason == DropReason::SendError {
                counters.count_drop(DropReason::Flushed);
            }
            return;
        }
        counters.count_drop(reason);
        if self.first_failure.is_none() {
            let failure = self.first_failure.insert(WorkFailure { operation, slot, error });
            log::error!(
                "{failure}; restarting the queue pair. Later failures are only counted, \
                 and the link goes down if the DMA probe finds a fault"
            );
        }
    }

    pub fn first_failure(&self) -> Option<WorkFailure> {
        self.first_failure
    }
}
