//! Timers and retry delays.

use smoltcp::time::{Duration, Instant};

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

    pub fn due(self) -> Option<Instant> {
        self.0
    }
}

/// Each stands for the earliest of many deadlines, which are found again when it fires.
#[derive(Default)]
pub struct Timers {
    /// Rereads the port while something is amiss, since not every change has an event.
    pub port: Timer,
    /// Ends a round of the DMA probe.
    pub probe: Timer,
    /// Retries and renews joins, and expires listeners.
    pub groups: Timer,
    /// Asks the Ethernet side which groups it listens to.
    pub query: Timer,
    /// Probes and removes idle stations.
    pub stations: Timer,
    /// Confirms and announces addresses.
    pub addresses: Timer,
}

impl Timers {
    pub fn earliest(&self) -> Option<Instant> {
        let Self { port, probe, groups, query, stations, addresses } = self;
        [port, probe, groups, query, stations, addresses].iter().filter_map(|timer| timer.0).min()
    }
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
