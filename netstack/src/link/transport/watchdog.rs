//! Finds sends that never complete, and resets their queue pairs.

use smoltcp::time::{Duration, Instant};

use super::{QueueId, SEND_PATIENCE, Transport};
use crate::Counters;
use crate::adapter::{Adapter, PortState};

/// Counting ticks costs a packet nothing, and a process that was suspended blames no adapter.
const TICK: Duration = Duration::from_secs(1);

impl<A: Adapter> Transport<A> {
    /// Returns whether it found a queue pair stuck. The caller has just posted what it could.
    #[inline]
    pub fn watch_sends(&mut self, counters: &mut Counters, now: Instant) -> bool {
        if self.unfinished_sends() == 0 {
            return false;
        }
        let is_due = self.watchdog.fire(now);
        self.watchdog.no_later_than(now + TICK);
        is_due && self.age_sends(counters)
    }

    #[cold]
    fn age_sends(&mut self, counters: &mut Counters) -> bool {
        // Sends may wait for as long as the port is down, which has a reason of its own.
        if self.port.state != PortState::Active {
            return false;
        }
        for (index, send) in self.in_flight.iter_mut().enumerate() {
            let Some(send) = send else { continue };
            send.age += u8::from(self.dma.is_with_adapter(index));
        }
        // The first tick can come at once, so only the others count as seconds.
        if self.queue_waiting_over(SEND_PATIENCE).is_none() {
            return false;
        }
        // Nothing is posted until every send is back, so the others that wait are reset as well.
        while let Some(id) = self.queue_waiting_over(1) {
            let of_queue = self.in_flight.iter_mut().flatten().filter(|send| send.queue == id);
            of_queue.for_each(|send| send.age = 0);
            let qpn = self.qpn(id);
            self.dma.control().stop_queue(qpn);
            self.stall(Some(qpn));
            counters.send_timeouts += 1;
        }
        true
    }

    fn queue_waiting_over(&self, ticks: u8) -> Option<QueueId> {
        self.in_flight.iter().flatten().find(|send| send.age > ticks).map(|send| send.queue)
    }
}
