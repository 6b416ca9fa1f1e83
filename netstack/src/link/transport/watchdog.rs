//! Finds sends that never complete, and resets their queue pairs.

use smoltcp::time::{Duration, Instant};

use super::{Queue, SEND_PATIENCE, Transport};
use crate::Counters;
use crate::adapter::Adapter;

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
        let mut is_stuck = false;
        for index in 0..self.in_flight.len() {
            let Some(send) = &mut self.in_flight[index] else { continue };
            send.age += u8::from(self.dma.is_with_adapter(index));
            // The first tick can come at once, so only the others count as seconds.
            if send.age > SEND_PATIENCE {
                let id = send.queue;
                let of_queue = self.in_flight.iter_mut().flatten().filter(|send| send.queue == id);
                of_queue.for_each(|send| send.age = 0);
                let Queue { qpn, .. } = self.queues[id];
                self.dma.control().stop_queue(qpn);
                self.stall(Some(qpn));
                counters.send_timeouts += 1;
                is_stuck = true;
            }
        }
        is_stuck
    }
}
