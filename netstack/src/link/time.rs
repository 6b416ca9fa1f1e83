//! Timers and retry delays.

use smoltcp::time::{Duration, Instant};

use super::table::{Cursor, Id, Slab};

/// A moment at which something is due, or none.
#[derive(Clone, Copy, Default)]
pub struct Timer(Option<Instant>);

impl Timer {
    /// Makes it due at `when`, unless it is due sooner.
    pub fn no_later_than(&mut self, when: Instant) {
        self.0 = Some(self.0.map_or(when, |due| due.min(when)));
    }

    /// Whether it was due, in which case it is cleared.
    #[inline]
    pub fn fire(&mut self, now: Instant) -> bool {
        self.0.take_if(|due| *due <= now).is_some()
    }

    #[inline]
    pub fn is_due(self, now: Instant) -> bool {
        self.0.is_some_and(|due| due <= now)
    }

    pub fn due(self) -> Option<Instant> {
        self.0
    }
}

/// A timer for the earliest deadline in a table. When it fires, the table is walked one entry at a
/// time, and the caller sets it again for each entry that still waits.
#[derive(Default)]
pub struct Sweep {
    pub timer: Timer,
    cursor: Option<Cursor>,
}

impl Sweep {
    pub fn next<V, T>(
        &mut self,
        now: Instant,
        slab: &Slab<V, T>,
        wanted: impl Fn(&V) -> bool,
    ) -> Option<Id<T>> {
        let mut cursor =
            self.cursor.take().or_else(|| self.timer.fire(now).then(Cursor::default))?;
        let id = cursor.next(slab, wanted)?;
        self.cursor = Some(cursor);
        Some(id)
    }
}

pub fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

/// Spreads delays, so that the nodes of a subnet do not retry in step.
pub struct Jitter(u64);

impl Jitter {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// Between three quarters of `delay` and all of it.
    pub fn spread(&mut self, delay: Duration) -> Duration {
        // Knuth's 64-bit linear congruential generator; its high bits are the good ones.
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let micros = delay.total_micros();
        Duration::from_micros(micros - (self.0 >> 32) % (micros / 4 + 1))
    }

    /// A second, doubled for each earlier failure up to `longest`, and spread.
    pub fn backoff(&mut self, failures: u8, longest: Duration) -> Duration {
        self.spread(Duration::from_secs(1 << failures.min(8)).min(longest))
    }
}
