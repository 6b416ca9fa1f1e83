//! What a link keeps for smoltcp that it need not keep for a kernel's stack.

use alloc::collections::VecDeque;

use smoltcp::time::{Duration, Instant};

use super::hosts::RESPONSE_TIME;
use super::inbox::Frame;
use super::time::Timer;
use crate::dma::pool::{Receiving, Sending, Slot};

const REPORT_TICK: Duration = Duration::from_millis(125);

/// The slots that smoltcp's tokens have named.
pub struct Tokens {
    /// The frame that smoltcp was given last. Its token may be forgotten, so the link takes it back.
    pub lent: Option<Frame<Slot<Receiving>>>,
    /// Frames that smoltcp has written, not yet converted.
    pub written: VecDeque<Frame<Slot<Sending>>>,
}

/// Keeps smoltcp polled while it answers a membership query, one group at a time. Its own `poll_at`
/// leaves that out, and an idle interface would lose its groups.
#[derive(Default)]
pub struct ReportTicker {
    is_smoltcp: bool,
    timer: Timer,
    /// When smoltcp must have finished.
    end: Option<Instant>,
}

impl ReportTicker {
    /// Whether the link has been used as a smoltcp device.
    pub fn is_smoltcp(&self) -> bool {
        self.is_smoltcp
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timer.due()
    }

    #[inline]
    pub fn smoltcp_polled(&mut self, now: Instant) {
        self.is_smoltcp = true;
        if self.timer.fire(now) && Some(now) < self.end {
            self.timer.no_later_than(now + REPORT_TICK);
        }
    }

    /// After a query, and after each report, since smoltcp's schedule slips when it is polled late.
    pub fn expect_reports(&mut self, now: Instant) {
        if self.is_smoltcp {
            self.end = Some(now + RESPONSE_TIME);
            self.timer.no_later_than(now + REPORT_TICK);
        }
    }
}
