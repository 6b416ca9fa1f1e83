//! When the probe runs again, and which fault keeps the link down until it passes.
//!
//! A suspicion alone never costs the carrier, since a peer can cause one.

use smoltcp::time::{Duration, Instant};

use super::pattern;
use crate::adapter::WorkError;
use crate::link::time::Timer;
use crate::link::transport::Finished;
use crate::{DownReason, Error};

/// The least time between two runs.
const PAUSE: Duration = Duration::from_secs(2);
/// This many datagrams that make no sense are a suspicion: a DMA fault need not cause any error.
const INVALID_DATAGRAMS: u8 = 8;
/// The least time before a run that has only a weak reason. Some networks are full of such datagrams.
const LONG_PAUSE: Duration = Duration::from_secs(30);
/// This many receives in a row that the adapter could not write are a verdict without the probe.
const UNWRITABLE: u8 = 3;

#[derive(Default)]
pub struct Health {
    next_run: Timer,
    last_run: Option<Instant>,
    /// Since the last run began.
    invalid_datagrams: u8,
    /// The last send slot that failed, until a run passes.
    suspect: Option<usize>,
    /// How many packets had been sent when a queue pair was last found stuck.
    sent_when_stuck: Option<u64>,
    /// How many receives have had a protection error, and how many had succeeded before them.
    unwritable: (u8, u64),
    fault: Option<DownReason>,
}

impl Health {
    pub fn fault(&self) -> Option<&DownReason> {
        self.fault.as_ref()
    }

    pub fn suspect(&self) -> Option<usize> {
        self.suspect
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_run.due()
    }

    /// Whether to start a run now. It says so once.
    #[inline]
    pub fn is_run_due(&mut self, now: Instant) -> bool {
        let is_due = self.next_run.fire(now);
        if is_due {
            (self.last_run, self.invalid_datagrams) = (Some(now), 0);
        }
        is_due
    }

    fn run_after(&mut self, pause: Duration, now: Instant) {
        self.next_run.no_later_than(self.last_run.map_or(now, |last| now.max(last + pause)));
    }

    /// Asks for a run, as after one that could not start.
    pub fn doubt(&mut self, now: Instant) {
        self.run_after(PAUSE, now);
    }

    #[cold]
    pub fn saw_failure(&mut self, failure: &Finished, received_packets: u64, now: Instant) {
        if let Finished::ReceiveFailed { error: WorkError::Protection, .. } = failure {
            let before = if self.unwritable.1 == received_packets { self.unwritable.0 } else { 0 };
            self.unwritable = (before.saturating_add(1), received_packets);
        }
        match *failure {
            Finished::SendFailed { slot, error, .. } if error != WorkError::Flushed => {
                self.suspect = Some(slot);
                self.doubt(now);
            }
            // A peer can send a datagram that is too long.
            Finished::ReceiveFailed { error: WorkError::Length, .. } => {
                self.saw_invalid_datagram(now);
            }
            Finished::ReceiveFailed { error, .. } if error != WorkError::Flushed => self.doubt(now),
            _ => {}
        }
    }

    /// What the traffic's receives have shown since the last call, for a probe that tries only sends.
    pub fn take_receive_fault(&mut self) -> Option<Error> {
        (self.unwritable.0 >= UNWRITABLE).then(|| {
            self.unwritable.0 = 0;
            pattern::cannot_write(format_args!(
                "receives keep failing with a {}",
                WorkError::Protection
            ))
        })
    }

    pub fn saw_invalid_datagram(&mut self, now: Instant) {
        self.invalid_datagrams = self.invalid_datagrams.saturating_add(1);
        if self.invalid_datagrams >= INVALID_DATAGRAMS {
            self.run_after(LONG_PAUSE, now);
        }
    }

    /// Returns whether nothing was sent since the last time, so that the reset did not help.
    pub fn saw_stuck_queue(&mut self, sent_packets: u64, now: Instant) -> bool {
        self.doubt(now);
        self.sent_when_stuck.replace(sent_packets) == Some(sent_packets)
    }

    /// The first cause stays, so that the state does not change with the slot of each run.
    pub fn found(&mut self, fault: DownReason, now: Instant) -> &DownReason {
        self.doubt(now);
        self.fault.get_or_insert(fault)
    }

    pub fn unanswered(&mut self, now: Instant) {
        self.run_after(if self.fault.is_some() { PAUSE } else { LONG_PAUSE }, now);
    }

    /// Returns whether that ends a fault.
    pub fn passed(&mut self) -> bool {
        self.suspect = None;
        self.fault.take().is_some()
    }
}
