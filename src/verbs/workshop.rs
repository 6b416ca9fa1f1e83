//! Prepares spare queue pairs and takes closed ones apart, one firmware command a turn.
//!
//! Opening takes four commands, and closing two with a wait between them. Done in one go, they would
//! keep the link from its receives for milliseconds whenever a guest comes or goes.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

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
    /// Set once the first retired one has been stopped.
    drain_deadline: Option<Instant>,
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
            drain_deadline: None,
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
        self.retired.len() < MAX_RETIRED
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
        if !self.retired.is_empty() {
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

    fn dismantle(&mut self, events: &mut Events) -> Option<QueuePair> {
        let (pair, now) = (self.retired.front_mut()?, Instant::now());
        let Some(deadline) = self.drain_deadline else {
            // One that cannot be stopped never drains, so it is not waited for.
            self.drain_deadline = Some(pair.stop().map_or(now, |()| now + DRAIN_LIMIT));
            return None;
        };
        events.read();
        if now < deadline && !events.is_drained(pair.number()) {
            self.schedule(Some(DRAIN_CHECK));
            return None;
        }
        self.drain_deadline = None;
        self.retired.pop_front()
    }

    /// Stops and drains all that it holds, for the caller to destroy, and makes no more spares.
    pub(super) fn clear(&mut self, events: &mut Events) -> Vec<QueuePair> {
        (self.pattern, self.drain_deadline) = (None, None);
        let mut pairs = mem::take(&mut self.spares);
        pairs.extend(self.retired.drain(..));
        for pair in &mut pairs {
            if pair.stop().is_ok() {
                events.await_drained(pair.number());
            }
        }
        pairs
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
