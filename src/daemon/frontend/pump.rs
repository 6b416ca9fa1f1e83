//! Moves frames between the TAP and a link, in bounded batches and with no allocation: by itself,
//! or through a crew of threads. It gives any guests their turn too.

use std::time::Duration;

use ipoib_netstack::internal::Lender;
use ipoib_netstack::{DropReason, Link};
use rustix::event::{PollFd, PollFlags};

use super::crew::Crew;
use super::guests::Guests;
use super::reader::{Outgoing, Reader};
use super::tap::{Tap, deleted};
use super::writer::Writer;
use crate::port::Port;
use crate::runtime::Runtime;

/// One turn's share, so that neither direction starves the other, or the link's timers.
const FRAMES_PER_TURN: usize = 64;
const BYTES_PER_TURN: usize = 128 * 1024;

pub struct Pump {
    /// While there is one, it does all the reading and writing.
    crew: Option<Crew>,
    /// How many workers a crew is to have, and how long they poll before they sleep.
    wanted: (usize, Duration),
    reader: Reader,
    writer: Writer,
    /// The frame that the link has not taken in full.
    unsent: Outgoing,
    /// Those that a crew has left behind.
    leftovers: Vec<Outgoing>,
    pub guests: Option<Box<dyn Guests>>,
    /// Whoever is last may find the link busy, so it changes each time that the first has sent.
    are_guests_first: bool,
    tap: Tap,
}

impl Pump {
    pub fn new(tap: Tap) -> Self {
        Self {
            crew: None,
            wanted: (0, Duration::ZERO),
            reader: tap.reader(0, 1),
            writer: tap.writer(),
            unsent: Outgoing::new(),
            leftovers: Vec::new(),
            guests: None,
            are_guests_first: false,
            tap,
        }
    }

    pub fn tap(&self) -> &Tap {
        &self.tap
    }

    /// Lets `change` set the TAP's offloads and queues, among other things. It is for the time
    /// before [`Pump::hire`].
    pub fn change_tap<T>(&mut self, change: impl FnOnce(&mut Tap) -> T) -> T {
        let result = change(&mut self.tap);
        (self.reader, self.writer) = (self.tap.reader(0, 1), self.tap.writer());
        result
    }

    /// From now on there are this many workers, whenever the link is on duty and lends slots.
    pub fn hire(&mut self, workers: usize, busy_poll: Duration) {
        self.wanted = (workers, busy_poll);
    }

    /// The threads that carry traffic at present.
    pub fn threads(&self) -> usize {
        1 + self.crew.as_ref().map_or(0, Crew::len)
    }

    /// Makes the next turn read the TAP.
    pub fn expect_frames(&mut self) {
        self.reader.expect_frames();
    }

    /// Returns whether the caller may sleep, until one of [`Pump::watched`] is ready.
    pub fn arm(&mut self) -> bool {
        self.crew.as_mut().is_none_or(Crew::arm) && self.guests.as_mut().is_none_or(|it| it.arm())
    }

    pub fn watched(&self, runtime: &Runtime) -> impl Iterator<Item = PollFd<'_>> {
        // While a frame waits for send slots, the next ones wait in the kernel.
        let is_reading = self.unsent.is_empty() && !runtime.stands_by();
        let frames = if is_reading { PollFlags::IN } else { PollFlags::empty() };
        let queues = self.reader.watched(frames).filter(|_| self.crew.is_none());
        let guests =
            self.guests.iter().map(|it| PollFd::from_borrowed_fd(it.bell(), PollFlags::IN));
        queues.chain(self.crew.iter().map(Crew::watched)).chain(guests)
    }

    /// Takes all the events that a sleep found on [`Pump::watched`].
    pub fn wake(&mut self, events: PollFlags) -> anyhow::Result<()> {
        if events.contains(PollFlags::ERR) {
            return Err(deleted());
        }
        if !events.is_empty() {
            self.expect_frames();
            self.crew.iter().for_each(Crew::silence);
            self.guests.iter().for_each(|guests| guests.silence());
        }
        Ok(())
    }

    /// Returns whether anything moved. While the runtime stands by, the TAP is another's to read.
    pub fn turn(&mut self, runtime: &mut Runtime) -> anyhow::Result<bool> {
        let is_crew_due = self.wanted.0 > 0 && self.review_crew(runtime)?;
        let is_on_duty = !runtime.stands_by();
        // A crew can start only between frames.
        let reads = is_on_duty && !is_crew_due;
        let Some(link) = runtime.link_mut() else {
            let count = usize::from(self.next_frame(reads)?)
                + self.guests.as_mut().map_or(0, |guests| guests.discard());
            self.unsent.clear();
            (0..count).for_each(|_| runtime.count_drop(DropReason::LinkDown));
            return Ok(count > 0);
        };
        let mut has_moved = self.guests.as_mut().is_some_and(|guests| guests.deliver(link));
        match &mut self.crew {
            Some(crew) => has_moved |= crew.turn(link, &mut self.guests),
            None => {
                has_moved |= self.writer.deliver(link);
                if has_moved {
                    // The host's stack may have queued an answer, such as an ACK, during a write.
                    self.expect_frames();
                }
            }
        }
        let first = self.are_guests_first;
        for is_for_guests in [first, !first] {
            let has_sent = match &mut self.guests {
                Some(guests) if is_for_guests && is_on_duty => {
                    guests.send(link, &mut self.writer).then(|| self.expect_frames()).is_some()
                }
                _ => !is_for_guests && self.crew.is_none() && self.send(link, reads)?,
            };
            self.are_guests_first ^= has_sent && is_for_guests == first;
            has_moved |= has_sent;
        }
        self.guests.iter_mut().for_each(|guests| guests.end_turn(link));
        link.flush();
        Ok(has_moved || is_crew_due && self.crew.is_none() && self.unsent.is_empty())
    }

    /// Starts or ends the crew. Either is done with nothing under way, so that flows keep their order.
    /// Returns whether there should be one.
    fn review_crew(&mut self, runtime: &mut Runtime) -> anyhow::Result<bool> {
        let lender = runtime.link().filter(|link| link.lends() && !runtime.stands_by());
        let is_due = lender.is_some();
        if self.crew.as_ref().is_some_and(|crew| !lender.is_some_and(|link| crew.serves(link))) {
            self.dismiss_crew(runtime)?;
        } else if let Some(link) = lender
            && self.crew.is_none()
            && self.unsent.is_empty()
            && self.leftovers.is_empty()
        {
            let (workers, busy_poll) = self.wanted;
            match Crew::start(link, &self.tap, self.guests.as_deref(), workers, busy_poll) {
                Ok(crew) => self.crew = Some(crew),
                Err(error) => {
                    log::warn!(
                        "cannot start the worker threads: {error}, so one thread carries all \
                         traffic; raise the limit of tasks (ulimit -u, or TasksMax=) or of open \
                         files, and restart"
                    );
                    self.wanted.0 = 0;
                }
            }
        }
        Ok(is_due)
    }

    /// The next turn starts another, if there should be one.
    pub fn dismiss_crew(&mut self, runtime: &mut Runtime) -> anyhow::Result<()> {
        if let Some(crew) = self.crew.take() {
            self.leftovers = crew.dismiss(runtime)?;
            self.expect_frames();
        }
        Ok(())
    }

    fn send(&mut self, link: &mut Link<Port>, reads: bool) -> anyhow::Result<bool> {
        let (mut frames, mut bytes) = (0, 0);
        while frames < FRAMES_PER_TURN && bytes < BYTES_PER_TURN && self.next_frame(reads)? {
            bytes += self.unsent.len();
            frames += usize::from(self.unsent.send(link, &mut self.guests));
            if !self.unsent.is_empty() {
                break;
            }
        }
        Ok(frames > 0)
    }

    /// Returns whether `unsent` has a frame.
    #[inline]
    fn next_frame(&mut self, reads: bool) -> anyhow::Result<bool> {
        if self.unsent.is_empty()
            && let Some(leftover) = self.leftovers.pop()
        {
            self.unsent = leftover;
        }
        Ok(!self.unsent.is_empty() || reads && self.reader.read(&mut self.unsent)?)
    }
}
