//! Workers for one link, as the link's thread sees them: it fills trays, and empties them.
//!
//! The kernel gives each of the host's flows to one queue of the TAP, and so to one worker. The link
//! does the same with the fabric's flows. Trays pass in order, so a flow keeps its own.

mod hatch;
mod pledge;
mod worker;

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem, panic};

use ipoib_netstack::internal::{Lender, PoolsId, ReceiveTray, SendTray};
use ipoib_netstack::{DropReason, Link};
use rustix::event::{PollFd, PollFlags};

use self::hatch::{Hatch, Urgency};
use self::pledge::pledge;
use self::worker::{Reports, Worker};
use super::guests::Guests;
use super::reader::Outgoing;
use super::tap::Tap;
use crate::daemon::process::threads::Doorbell;
use crate::port::Port;
use crate::runtime::Runtime;

/// Each worker's, so that it has one to work on while another is on its way.
const SEND_TRAYS: usize = 2;
/// One more collects frames meanwhile.
const RECEIVE_TRAYS: usize = 2;
/// The most that wait for one worker, or from it: the trays, its frame and the end.
const PARCELS: usize = SEND_TRAYS + RECEIVE_TRAYS + 2;
/// Enough for two frames of 64 KiB.
const TRAY_SLOTS: usize = 72;

enum Parcel {
    Send(SendTray),
    Receive(ReceiveTray),
    /// From a worker, one that only the link can deal with. It goes back empty.
    Frame(Outgoing),
    End,
}

/// One worker, and what of its equipment is with the link's thread.
struct Hand {
    orders: Arc<Hatch<Parcel>>,
    thread: Option<JoinHandle<anyhow::Result<()>>>,
    /// They wait for slots.
    send_trays: Vec<SendTray>,
    receive_trays: Vec<ReceiveTray>,
    frame: Option<Outgoing>,
}

pub struct Crew {
    pools: PoolsId,
    mtus: Vec<usize>,
    hands: Vec<Hand>,
    /// For each worker, the frames that it gets next.
    collecting: Vec<ReceiveTray>,
    reports: Arc<Hatch<(usize, Parcel)>>,
    unread: VecDeque<(usize, Parcel)>,
    /// The receive slots that are with the workers, and how many the adapter can do without.
    lent: usize,
    spare: usize,
    has_lost_a_worker: bool,
}

impl Crew {
    /// After an error, nothing has been lent or read.
    pub fn start(
        link: &Link<Port>,
        tap: &Tap,
        guests: Option<&dyn Guests>,
        workers: usize,
        busy_poll: Duration,
    ) -> io::Result<Self> {
        let pools = link.pools();
        // Half of the pool can be parked, and the link needs some for its own packets.
        let slots = (pools.send.slots / 4 / (workers * SEND_TRAYS)).clamp(1, TRAY_SLOTS);
        let receive_tray = |_| ReceiveTray::new(pledge(link), link);
        let mut crew = Self {
            pools: link.pools_id(),
            mtus: link.mtus().collect(),
            hands: Vec::new(),
            collecting: (0..workers).map(receive_tray).collect(),
            reports: Arc::new(Hatch::new(workers * PARCELS, Doorbell::new()?)),
            unread: VecDeque::with_capacity(workers * PARCELS),
            lent: 0,
            spare: pools.receive.slots / 16,
            has_lost_a_worker: false,
        };
        for number in 0..workers {
            let orders = Arc::new(Hatch::new(PARCELS, Doorbell::new()?));
            let reports = Reports { number, hatch: crew.reports.clone() };
            let ends = (tap.reader(number, workers), tap.writer());
            let guests = guests.map(Guests::addressees);
            let worker = Worker::new(orders.clone(), reports, ends, guests, busy_poll);
            let thread = thread::Builder::new().name("worker".into()).spawn(|| worker.run())?;
            crew.hands.push(Hand {
                orders,
                thread: Some(thread),
                send_trays: (0..SEND_TRAYS).map(|_| SendTray::new(pledge(link), slots)).collect(),
                receive_trays: (0..RECEIVE_TRAYS).map(receive_tray).collect(),
                frame: None,
            });
        }
        Ok(crew)
    }

    pub fn len(&self) -> usize {
        self.hands.len()
    }

    /// Whether it is whole, and has its trays from `link` as that is now.
    pub fn serves(&self, link: &Link<Port>) -> bool {
        !self.has_lost_a_worker
            && self.pools == link.pools_id()
            && link.mtus().eq(self.mtus.iter().copied())
    }

    /// For a link that it serves. Returns whether anything moved.
    pub fn turn(&mut self, link: &mut Link<Port>, guests: &mut Option<Box<dyn Guests>>) -> bool {
        self.reports.take_all(&mut self.unread);
        let mut has_moved = !self.unread.is_empty();
        while let Some((number, parcel)) = self.unread.pop_front() {
            self.accept(number, parcel, Some(link));
        }
        has_moved |= ReceiveTray::deal(link, &mut self.collecting) > 0;
        for (hand, collecting) in self.hands.iter_mut().zip(&mut self.collecting) {
            has_moved |=
                hand.frame.as_mut().is_some_and(|it| !it.is_empty() && it.send(link, guests));
            if let Some(frame) = hand.frame.take_if(|frame| frame.is_empty()) {
                hand.orders.put(Parcel::Frame(frame), Urgency::Routine);
            }
            while let Some(tray) = hand.send_trays.pop_if(|tray| tray.fill(link)) {
                hand.orders.put(Parcel::Send(tray), Urgency::Routine);
            }
            if let Some(empty) = hand.receive_trays.pop_if(|_| collecting.lent() > 0) {
                self.lent += collecting.lent();
                hand.orders.put(Parcel::Receive(mem::replace(collecting, empty)), Urgency::Urgent);
            }
        }
        has_moved
    }

    /// Empties a tray into `link`, if it is that link's.
    fn accept(&mut self, number: usize, parcel: Parcel, link: Option<&mut Link<Port>>) {
        let hand = &mut self.hands[number];
        match parcel {
            Parcel::Send(mut tray) => {
                link.into_iter().for_each(|link| tray.send(link));
                hand.send_trays.push(tray);
            }
            Parcel::Receive(mut tray) => {
                self.lent -= tray.lent();
                link.into_iter().for_each(|link| tray.give_back(link));
                hand.receive_trays.push(tray);
            }
            Parcel::Frame(frame) => hand.frame = Some(frame),
            Parcel::End => self.has_lost_a_worker = true,
        }
    }

    /// Returns whether the caller may sleep, until [`Crew::watched`] is ready.
    pub fn arm(&mut self) -> bool {
        let needs_trays = self.lent > self.spare || self.collecting.iter().any(|it| it.lent() > 0);
        self.reports.arm(if needs_trays { Urgency::Routine } else { Urgency::Urgent })
    }

    pub fn watched(&self) -> PollFd<'_> {
        PollFd::new(&self.reports.bell, PollFlags::IN)
    }

    pub fn silence(&self) {
        self.reports.bell.silence();
    }

    /// Has the workers finish, and gives every slot back to its link, if that is still there.
    /// Returns the frames that were read and not yet sent.
    pub fn dismiss(mut self, runtime: &mut Runtime) -> anyhow::Result<Vec<Outgoing>> {
        for (hand, tray) in self.hands.iter().zip(self.collecting.drain(..)) {
            self.lent += tray.lent();
            hand.orders.put(Parcel::Receive(tray), Urgency::Urgent);
        }
        for outcome in self.end_threads() {
            outcome.unwrap_or_else(|cause| panic::resume_unwind(cause))?;
        }
        self.reports.take_all(&mut self.unread);
        while let Some((number, parcel)) = self.unread.pop_front() {
            self.accept(number, parcel, runtime.link_mut());
        }
        let mut frames = Vec::new();
        for mut hand in self.hands.drain(..) {
            // These were written for a port that has since failed.
            let stranded = hand.send_trays.iter().map(SendTray::packets).sum();
            (0..stranded).for_each(|_: usize| runtime.count_drop(DropReason::LinkDown));
            for link in runtime.links_mut() {
                hand.send_trays.iter_mut().for_each(|tray| tray.give_back(link));
                hand.receive_trays.iter_mut().for_each(|tray| tray.give_back(link));
            }
            frames.extend(hand.frame.filter(|frame| !frame.is_empty()));
        }
        Ok(frames)
    }

    /// A worker waits for nothing but its bell, so this is quick.
    fn end_threads(&mut self) -> Vec<thread::Result<anyhow::Result<()>>> {
        self.hands.iter().for_each(|hand| hand.orders.put(Parcel::End, Urgency::Urgent));
        self.hands.iter_mut().filter_map(|hand| hand.thread.take()).map(JoinHandle::join).collect()
    }
}

impl Drop for Crew {
    fn drop(&mut self) {
        self.end_threads();
    }
}
