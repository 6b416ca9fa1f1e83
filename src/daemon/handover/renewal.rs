//! When a driver that has given up root reloads itself, to do what only root can.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::daemon::process::threads::Doorbell;

/// The pause doubles with each reload in a row up to this, in case a reload does not mend it.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Its descriptor is readable when the driver has rung.
pub struct Renewal {
    need: Arc<Doorbell>,
    /// Those of this process and its predecessors, with no long calm between them.
    in_a_row: u32,
    last: Instant,
    is_wanted: bool,
}

impl Renewal {
    pub fn new(need: Arc<Doorbell>, in_a_row: u32) -> Self {
        Self { need, in_a_row, last: Instant::now(), is_wanted: false }
    }

    pub(super) fn in_a_row(&self) -> u32 {
        self.in_a_row
    }

    pub(super) fn hear(&mut self) {
        self.need.silence();
        self.is_wanted = true;
    }

    /// `None` while none is wanted.
    pub(super) fn due_in(&self, now: Instant) -> Option<Duration> {
        let pause = Duration::from_secs(2_u64.saturating_pow(self.in_a_row) / 2).min(LONGEST_PAUSE);
        self.is_wanted.then(|| self.last + pause - now)
    }

    pub(super) fn cancel(&mut self) {
        self.is_wanted = false;
    }

    pub(super) fn begin(&mut self, now: Instant) {
        let was_calm = now - self.last > 2 * LONGEST_PAUSE;
        self.in_a_row = if was_calm { 1 } else { self.in_a_row.saturating_add(1) };
        self.last = now;
    }
}

impl AsFd for Renewal {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.need.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reloads_that_mend_nothing_come_ever_more_rarely_until_there_is_calm() {
        let mut renewal = Renewal::new(Doorbell::new().unwrap().into(), 0);
        let mut now = renewal.last;
        assert_eq!(renewal.due_in(now), None);
        renewal.hear();
        let mut pauses = Vec::new();
        for _ in 0..9 {
            let pause = renewal.due_in(now).unwrap();
            pauses.push(pause.as_secs());
            now += pause;
            renewal.begin(now);
        }
        assert_eq!(pauses, [0, 1, 2, 4, 8, 16, 32, 60, 60]);

        now += Duration::from_secs(3600);
        assert_eq!(renewal.due_in(now), Some(Duration::ZERO));
        renewal.begin(now);
        assert_eq!(renewal.due_in(now), Some(Duration::from_secs(1)));
    }
}
