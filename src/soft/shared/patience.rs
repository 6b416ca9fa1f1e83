//! How long a sender waits for a peer's full ring before it drops.
//!
//! Waiting keeps bulk traffic free of loss. But sends complete in order, and the host has one queue,
//! so every other peer's traffic waits too. A peer therefore earns its waits by reading.

use std::time::{Duration, Instant};

/// The longest single wait, which covers a reader that the scheduler has put aside.
const MOST: Duration = Duration::from_millis(200);
/// 20 ms a MiB: a peer that takes 50 MB/s while the sender waits for it never runs out.
const NANOS_EARNED_A_BYTE: u64 = 20;

pub(super) struct Patience {
    left: Duration,
    full_since: Option<Instant>,
    /// The ring's write position up to which `left` has been earned.
    position: u32,
}

impl Patience {
    pub(super) fn new() -> Self {
        Self { left: MOST, full_since: None, position: 0 }
    }

    #[inline(always)]
    pub(super) fn is_ring_full(&self) -> bool {
        self.full_since.is_some()
    }

    pub(super) fn found_room(&mut self, now: Instant) {
        if let Some(since) = self.full_since.take() {
            self.left = self.left.saturating_sub(now - since);
        }
    }

    /// Returns whether to wait. `position` is how far the ring has been written, and `delays_others`
    /// says that the sender has another peer.
    pub(super) fn found_full(&mut self, now: Instant, position: u32, delays_others: bool) -> bool {
        if self.full_since.is_none() {
            let bytes = position.wrapping_sub(std::mem::replace(&mut self.position, position));
            let earned = Duration::from_nanos(u64::from(bytes) * NANOS_EARNED_A_BYTE);
            self.left = if delays_others { MOST.min(self.left + earned) } else { MOST };
            self.full_since = Some(now);
        }
        self.deadline().is_some_and(|deadline| now < deadline)
    }

    /// When the present wait ends.
    pub(super) fn deadline(&self) -> Option<Instant> {
        self.full_since.map(|since| since + self.left)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u32 = 1 << 20;

    /// A reader takes `bytes` after each `pause`, 100 times. Returns each time how long the sender
    /// waited, which is less than the pause if it dropped.
    fn waits(bytes: u32, pause: Duration, delays_others: bool) -> Vec<Duration> {
        let (mut patience, start) = (Patience::new(), Instant::now());
        let wait = |round: u32| {
            let now = start + pause * round;
            patience.found_room(now);
            patience.found_full(now, bytes.wrapping_mul(round), delays_others);
            let wait = pause.min(patience.deadline().unwrap() - now);
            assert_eq!(patience.found_full(now + wait, 0, delays_others), wait == pause);
            wait
        };
        (0..100).map(wait).collect()
    }

    #[test]
    fn a_reader_at_ordinary_speed_loses_nothing_even_after_long_pauses() {
        for (bytes, millis) in [(MIB / 8, 1), (MIB, 15), (100 * MIB, 190)] {
            let pause = Duration::from_millis(millis);
            assert_eq!(waits(bytes, pause, true), [pause; 100]);
        }
    }

    #[test]
    fn a_slow_reader_is_soon_waited_for_only_briefly() {
        for (bytes, millis) in [(MIB, 150), (2048, 10)] {
            let pause = Duration::from_millis(millis);
            let waits = waits(bytes, pause, true);
            assert_eq!(waits[0], pause);
            assert!(waits[50..].iter().all(|&wait| wait < pause / 7), "{waits:?}");
        }
    }

    #[test]
    fn the_only_peer_is_waited_for_as_long_as_it_reads_at_all() {
        let pause = Duration::from_millis(150);
        assert_eq!(waits(2048, pause, false), [pause; 100]);
        assert_eq!(waits(2048, 2 * pause, false), [MOST; 100]);
    }
}
