//! Prepares spare queue pairs and takes closed ones apart, one firmware command a turn.
//!
//! Opening takes four commands, and closing two with a wait between them. Done in one go, they would
//! keep the link from its receives for milliseconds whenever a guest comes or goes.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipoib_netstack::Qpn;
use ipoib_netstack::adapter::QueueConfig;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};

use super::errors;
use super::events::{DRAIN_LIMIT, Events};
use super::queue_pair::QueuePair;
use super::shared::Shared;
use crate::Error;

pub(super) const SPARES: usize = 2;
/// Beyond this many that wait their turn, a queue pair is closed at once.
const MAX_RETIRED: usize = 64;
/// How often a stopped queue pair is looked at until it has drained.
const DRAIN_CHECK: Duration = Duration::from_millis(1);

pub(super) struct Workshop {
    /// Only the last may be unfinished.
    spares: Vec<QueuePair>,
    /// What the spares are made to. `None` until there is a guest, and after the adapter refused one.
    pattern: Option<QueueConfig>,
    retired: VecDeque<QueuePair>,
    /// Retired ones that have been stopped, each with the end of the wait for it to drain.
    draining: VecDeque<(QueuePair, Instant)>,
    /// When the next step is due. The timer wakes a sleeping caller for it.
    due: Option<Instant>,
    timer: OwnedFd,
    shared: Arc<Shared>,
    port: u8,
}

impl Workshop {
    pub(super) fn new(shared: Arc<Shared>, port: u8) -> Result<Self, Error> {
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
            .map_err(|error| errors::failure("create a timer", &error.into()))?;
        let (spares, retired) = (Vec::new(), VecDeque::new());
        Ok(Self {
            spares,
            pattern: None,
            retired,
            draining: VecDeque::new(),
            due: None,
            timer,
            shared,
            port,
        })
    }

    /// From now on, keeps spares like this one.
    pub(super) fn stock(&mut self, config: QueueConfig) {
        if !self.pattern.is_some_and(|pattern| is_alike(&pattern, &config)) {
            self.retired.extend(self.spares.drain(..));
            self.pattern = Some(config);
        }
        self.schedule(Some(Duration::ZERO));
    }

    /// A spare that is ready, if there is one like this.
    pub(super) fn take(&mut self, config: &QueueConfig, events: &Events) -> Option<QueuePair> {
        self.spares
            .first()
            .filter(|spare| spare.is_started() && is_alike(spare.config(), config))?;
        let spare = self.spares.remove(0);
        self.schedule(Some(Duration::ZERO));
        // It has been able to receive, and so to fail.
        if events.has_failed(spare.number()) {
            self.retired.push_back(spare);
            return None;
        }
        Some(spare)
    }

    pub(super) fn has_room(&self) -> bool {
        self.retired.len() + self.draining.len() < MAX_RETIRED
    }

    /// Takes a queue pair that has no sends outstanding.
    pub(super) fn retire(&mut self, pair: QueuePair) {
        self.retired.push_back(pair);
        self.schedule(Some(Duration::ZERO));
    }

    /// Gives one command at most. Or else it returns a drained queue pair for the caller to destroy.
    #[inline]
    pub(super) fn step(&mut self, events: &mut Events) -> Option<QueuePair> {
        if self.due? > Instant::now() {
            return None;
        }
        if self.stop_next() {
            return None;
        }
        if !self.draining.is_empty() {
            return self.dismantle(events);
        }
        match self.build() {
            Ok(has_built) => self.schedule(has_built.then_some(Duration::ZERO)),
            // The next guest meets the same error, and reports it.
            Err(error) => {
                log::debug!("cannot prepare a spare queue pair: {error}");
                self.pattern = None;
                self.retired.extend(self.spares.drain(..));
            }
        }
        None
    }

    /// Returns whether there was anything to do.
    fn build(&mut self) -> io::Result<bool> {
        let is_short = self.spares.len() < SPARES;
        match (self.spares.last_mut(), self.pattern) {
            (Some(spare), _) if !spare.is_started() => spare.advance()?,
            (_, Some(pattern)) if is_short => {
                self.spares.push(QueuePair::new(Arc::clone(&self.shared), self.port, pattern)?);
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Returns whether there was a retired one to stop. All drain side by side, since some adapters
    /// never say that one has.
    fn stop_next(&mut self) -> bool {
        let Some(mut pair) = self.retired.pop_front() else { return false };
        // One that cannot be stopped never drains, so it is not waited for.
        let wait = pair.stop().map_or(Duration::ZERO, |()| DRAIN_LIMIT);
        self.draining.push_back((pair, Instant::now() + wait));
        true
    }

    fn dismantle(&mut self, events: &mut Events) -> Option<QueuePair> {
        let (pair, deadline) = self.draining.front()?;
        events.read();
        if Instant::now() < *deadline && !events.is_drained(pair.number()) {
            self.schedule(Some(DRAIN_CHECK));
            return None;
        }
        self.draining.pop_front().map(|(pair, _)| pair)
    }

    /// Stops and drains all that it holds, for the caller to destroy, and makes no more spares.
    pub(super) fn clear(&mut self, events: &mut Events) -> Vec<QueuePair> {
        self.pattern = None;
        self.retired.extend(self.spares.drain(..));
        while self.stop_next() {}
        for (pair, deadline) in &self.draining {
            events.await_drained(pair.number(), *deadline);
        }
        self.draining.drain(..).map(|(pair, _)| pair).collect()
    }

    /// Setting the timer also makes its descriptor unreadable until then.
    fn schedule(&mut self, delay: Option<Duration>) {
        self.due = delay.map(|delay| Instant::now() + delay);
        // A value of zero turns the timer off.
        let value = delay.map_or(Duration::ZERO, |delay| delay.max(Duration::from_nanos(1)));
        let it_value = Timespec::try_from(value).unwrap_or_default();
        let setting = Itimerspec { it_interval: Timespec::default(), it_value };
        // It fails only for a wrong descriptor or time.
        let _ = timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
    }
}

impl AsFd for Workshop {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.timer.as_fd()
    }
}

/// Verbs cannot choose a queue pair's number, so the hint does not count.
fn is_alike(one: &QueueConfig, other: &QueueConfig) -> bool {
    let [mut one, mut other] = [*one, *other];
    (one.qpn_hint, other.qpn_hint) = (Qpn::default(), Qpn::default());
    one == other
}
