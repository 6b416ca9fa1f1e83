//! A thread that reads and writes the TAP, and does the copies and checksums, in slots on loan.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipoib_netstack::internal::{SendTray, Unwritten};
use rustix::event::{PollFd, PollFlags, poll};

use super::hatch::{Hatch, Urgency};
use super::{PARCELS, Parcel};
use crate::daemon::frontend::MOST_QUEUES;
use crate::daemon::frontend::guests::Addressees;
use crate::daemon::frontend::reader::{Outgoing, Reader};
use crate::daemon::frontend::tap::deleted;
use crate::daemon::frontend::writer::Writer;

/// How a worker reaches the link's thread. Dropping it says that the worker has ended.
pub struct Reports {
    pub number: usize,
    pub hatch: Arc<Hatch<(usize, Parcel)>>,
}

impl Reports {
    fn put(&self, parcel: Parcel, urgency: Urgency) {
        self.hatch.put((self.number, parcel), urgency);
    }
}

impl Drop for Reports {
    fn drop(&mut self) {
        self.put(Parcel::End, Urgency::Urgent);
    }
}

pub struct Worker {
    orders: Arc<Hatch<Parcel>>,
    reader: Reader,
    writer: Writer,
    /// Frames for these go by way of the link's thread.
    guests: Option<Arc<Addressees>>,
    busy_poll: Duration,
    /// `None` while the link's thread has it. Nothing is read meanwhile, so no frame overtakes it.
    frame: Option<Outgoing>,
    send_trays: Vec<SendTray>,
    reports: Reports,
}

impl Worker {
    pub fn new(
        orders: Arc<Hatch<Parcel>>,
        reports: Reports,
        (reader, writer): (Reader, Writer),
        guests: Option<Arc<Addressees>>,
        busy_poll: Duration,
    ) -> Self {
        let (frame, send_trays) = (Some(Outgoing::new()), Vec::with_capacity(PARCELS));
        Self { orders, reader, writer, guests, busy_poll, frame, send_trays, reports }
    }

    /// Works until it is told to end, or the interface fails, and then hands in all that it has.
    pub fn run(mut self) -> anyhow::Result<()> {
        let outcome = self.work();
        let trays = self.send_trays.into_iter().map(Parcel::Send);
        for parcel in trays.chain(self.frame.map(Parcel::Frame)) {
            self.reports.put(parcel, Urgency::Routine);
        }
        outcome
    }

    fn work(&mut self) -> anyhow::Result<()> {
        let (mut orders, mut idle_since) = (VecDeque::with_capacity(PARCELS), None);
        loop {
            self.orders.take_all(&mut orders);
            let mut has_worked = false;
            for parcel in orders.drain(..) {
                match parcel {
                    Parcel::Send(tray) => self.send_trays.push(tray),
                    Parcel::Frame(frame) => self.frame = Some(frame),
                    Parcel::Receive(mut tray) => {
                        tray.warm_up();
                        while self.writer.deliver(&mut tray) {}
                        let has_drops = tray.refused() > 0;
                        let urgency = if has_drops { Urgency::Urgent } else { Urgency::Routine };
                        self.reports.put(Parcel::Receive(tray), urgency);
                        // The host's stack may have queued an answer, such as an ACK.
                        self.reader.expect_frames();
                        has_worked = true;
                    }
                    Parcel::End => return Ok(()),
                }
            }
            if self.fill_tray()? || has_worked {
                idle_since = None;
            } else if !self.busy_poll.is_zero()
                && idle_since.get_or_insert_with(Instant::now).elapsed() < self.busy_poll
            {
                std::thread::yield_now();
                self.reader.expect_frames();
            } else {
                self.sleep()?;
            }
        }
    }

    /// Hands in one tray of what the host has sent. Returns whether there was anything.
    fn fill_tray(&mut self) -> anyhow::Result<bool> {
        let Some((frame, tray)) = self.frame.as_mut().zip(self.send_trays.last_mut()) else {
            return Ok(false);
        };
        let mut written = Ok(());
        while written.is_ok() && (!frame.is_empty() || self.reader.read(frame)?) {
            let parts = frame.parts().map_err(Unwritten::from);
            written = parts.and_then(|(bytes, offload, next)| match &self.guests {
                Some(guests) if guests.may_want(bytes) => Err(Unwritten::Unusual),
                _ => tray.write(bytes, &offload, next),
            });
            if written.is_ok() {
                frame.clear();
            }
        }
        let tray = self.send_trays.pop_if(|tray| tray.packets() > 0).map(Parcel::Send);
        let unusual = self.frame.take_if(|_| written == Err(Unwritten::Unusual)).map(Parcel::Frame);
        let parcels = tray.into_iter().chain(unusual);
        Ok(parcels.map(|parcel| self.reports.put(parcel, Urgency::Urgent)).count() > 0)
    }

    fn sleep(&mut self) -> anyhow::Result<()> {
        let can_read = self.frame.is_some() && !self.send_trays.is_empty();
        if !self.orders.arm(if can_read { Urgency::Urgent } else { Urgency::Routine }) {
            return Ok(());
        }
        let bell = PollFd::new(&self.orders.bell, PollFlags::IN);
        let mut watched: [_; 1 + MOST_QUEUES] = std::array::from_fn(|_| bell.clone());
        let queues = self.reader.watched(if can_read { PollFlags::IN } else { PollFlags::empty() });
        let count = watched[1..].iter_mut().zip(queues).map(|(to, queue)| *to = queue).count();
        // After a failure, which a signal causes too, it only goes round once more.
        let _ = poll(&mut watched[..=count], None);
        let frames =
            watched[1..=count].iter().fold(PollFlags::empty(), |all, it| all | it.revents());
        if !watched[0].revents().is_empty() {
            self.orders.bell.silence();
        }
        if !frames.is_empty() {
            self.reader.expect_frames();
        }
        if frames.contains(PollFlags::ERR) { Err(deleted()) } else { Ok(()) }
    }
}
