//! When each packet is due.

use std::time::Duration;

use super::line::Line;

/// Between two passes. With none, a capture of one packet would loop as a flood.
const INTERVAL: Duration = Duration::from_millis(100);
/// More is taken for a step of the recording clock, or for damage.
const LONGEST_RECORDED_GAP: Duration = Duration::from_secs(24 * 60 * 60);
/// A tiny speed must not overflow the clock.
const LONGEST_GAP: Duration = Duration::from_secs(365 * 24 * 60 * 60);

pub(super) struct Pace {
    speed: f64,
    /// The last packet's recorded time, and its time on the link's clock.
    last: Option<(Duration, Duration)>,
    is_held: bool,
}

impl Pace {
    pub fn new(speed: f64) -> Self {
        Self { speed, last: None, is_held: false }
    }

    /// A time that goes backwards, or leaps ahead, makes no pause.
    pub fn due(&self, line: &Line) -> Duration {
        self.last.map_or(Duration::ZERO, |(before, played)| {
            let gap = if line.begins_pass { INTERVAL } else { line.time.saturating_sub(before) };
            let gap = if gap > LONGEST_RECORDED_GAP { 0.0 } else { gap.as_secs_f64() / self.speed };
            played + Duration::try_from_secs_f64(gap).unwrap_or(LONGEST_GAP).min(LONGEST_GAP)
        })
    }

    /// The next packet has to wait for something else. Those behind it keep their gaps.
    pub fn hold(&mut self) {
        self.is_held = true;
    }

    /// A packet has had its turn. Unless it was held, being late does not delay the next.
    pub fn pass(&mut self, line: &Line, now: Duration) {
        let is_fresh = std::mem::take(&mut self.is_held) || self.last.is_none();
        self.last = Some((line.time, if is_fresh { now } else { self.due(line) }));
    }
}
