//! Decides how long the driver keeps polling after a packet, before it sleeps.

use std::time::{Duration, Instant};

use crate::tap::LONG_YIELD;

/// About what a sleep and a wake-up cost in a virtual machine, and enough for a near peer to answer.
const DEFAULT_WINDOW: Duration = Duration::from_micros(50);
const SHORTEST_PAUSE: Duration = Duration::from_millis(200);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub struct Spin {
    window: Duration,
    /// Whether a contended core pauses polling. A sleeper is woken at once there, whereas a process
    /// that yields waits for the other's time slice to end.
    gives_way: bool,
    idle_since: Option<Instant>,
    /// Grows with each long yield and shrinks with each window, so that even of sparse traffic few
    /// packets meet a long yield.
    pause: Duration,
    paused_until: Option<Instant>,
}

impl Spin {
    /// A `window` that the user chose holds whatever the load.
    pub fn new(window: Option<Duration>) -> Self {
        Self {
            window: window.unwrap_or(DEFAULT_WINDOW),
            gives_way: window.is_none(),
            idle_since: None,
            pause: Duration::ZERO,
            paused_until: None,
        }
    }

    pub fn note_traffic(&mut self) {
        self.idle_since = None;
    }

    /// Called when there is nothing to do. False means sleep.
    pub fn once_more(&mut self) -> bool {
        let start = Instant::now();
        let is_due = self.is_due(start);
        if is_due {
            // Whoever we are waiting for may need this very core.
            std::thread::yield_now();
            self.note_yield(start, start.elapsed());
        }
        is_due
    }

    fn is_due(&mut self, now: Instant) -> bool {
        let is_paused = Some(now) < self.paused_until;
        if self.idle_since.is_none() && !is_paused {
            self.pause -= self.pause / 8;
        }
        now - *self.idle_since.get_or_insert(now) < self.window && !is_paused
    }

    fn note_yield(&mut self, start: Instant, waited: Duration) {
        if self.gives_way && waited > LONG_YIELD {
            self.pause = (8 * self.pause).clamp(SHORTEST_PAUSE, LONGEST_PAUSE);
            self.paused_until = Some(start + self.pause);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn polls_after_traffic(spin: &mut Spin, now: Instant) -> bool {
        spin.note_traffic();
        spin.is_due(now)
    }

    #[test]
    fn only_traffic_opens_a_window() {
        let (mut spin, start) = (Spin::new(None), Instant::now());
        let due = [0, 49, 50, 1_000_000].map(|us| spin.is_due(start + Duration::from_micros(us)));
        assert_eq!(due, [true, true, false, false]);
        assert!(polls_after_traffic(&mut spin, start + Duration::from_secs(2)));
        assert!(!polls_after_traffic(&mut Spin::new(Some(Duration::ZERO)), start));
    }

    /// How many of 600 packets are polled after, if every `nth` such poll loses the core.
    fn polled(window: Option<Duration>, gap: Duration, nth: u32) -> u32 {
        let (mut spin, start, mut polled) = (Spin::new(window), Instant::now(), 0);
        for now in (0..600).map(|packet| start + packet * gap) {
            if polls_after_traffic(&mut spin, now) {
                spin.note_yield(now, if polled % nth == 0 { 3 * LONG_YIELD } else { LONG_YIELD });
                polled += 1;
            }
        }
        polled
    }

    #[test]
    fn a_contended_core_pauses_only_the_default() {
        for gap in [Duration::from_millis(2), Duration::from_secs(1)] {
            assert!(polled(None, gap, 1) < 15, "{gap:?} apart");
            assert_eq!(polled(Some(DEFAULT_WINDOW), gap, 1), 600);
        }
    }

    #[test]
    fn rare_long_yields_cost_only_the_shortest_pause() {
        assert_eq!(polled(None, SHORTEST_PAUSE, 30), 600);
    }
}
