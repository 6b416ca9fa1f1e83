//! The cards that run, by the number of their socket, and the way into them.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use ipoib_netstack::DropReason;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;
use rustix::event::epoll::{self, EventData, EventFlags};

use super::card::{Card, Refusal};
use super::plain::in_plain_frames;
use super::ring::Breach;
use super::socket::Socket;
use crate::daemon::frontend::LONGEST_FRAME;

pub struct Berth {
    pub socket: Arc<Socket>,
    pub card: Option<Box<Card>>,
    /// It had no buffer, and is not asked again in this turn.
    is_full: bool,
}

pub struct Berths {
    pub all: Vec<Berth>,
    /// Readable after a kick. It goes by edges, so that no guest's descriptor need be read.
    pub kicks: OwnedFd,
    /// Those of this turn, for the link to count.
    pub drops: [u64; DropReason::ALL.len()],
    pub has_drops: bool,
    pub room: Box<[u8]>,
}

impl Berths {
    pub fn new(sockets: Vec<Socket>) -> std::io::Result<Self> {
        let berth = |socket: Socket| Berth { socket: socket.into(), card: None, is_full: false };
        Ok(Self {
            all: sockets.into_iter().map(berth).collect(),
            kicks: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            drops: [0; _],
            has_drops: false,
            room: vec![0; LONGEST_FRAME].into(),
        })
    }

    pub fn swap(&mut self, number: usize, card: Option<Box<Card>>) -> Option<Box<Card>> {
        let berth = &mut self.all[number];
        let old = std::mem::replace(&mut berth.card, card);
        // The VM's process has the same file open, so closing ours would not end the watch.
        let _ = old.as_ref().and_then(|it| it.kick()).map(|kick| epoll::delete(&self.kicks, kick));
        if let Some(kick) = berth.card.as_ref().and_then(|it| it.kick()) {
            let (data, events) = (EventData::new_u64(0), EventFlags::IN | EventFlags::ET);
            if epoll::add(&self.kicks, kick, data, events).is_err() {
                self.cut_off(number, Breach("its kicks cannot be waited for"));
            }
        }
        old
    }

    #[cold]
    pub fn cut_off(&mut self, number: usize, breach: Breach) {
        // What was done before the fault must not be done again when the VM comes back. Missing
        // memory is named first, since it reads as zeros, which look like many another fault.
        let card = self.swap(number, None);
        let breach = card.and_then(|mut card| card.publish().err()).unwrap_or(breach);
        self.all[number].socket.fail(breach.0);
    }

    #[cold]
    pub fn count(&mut self, reason: DropReason) {
        self.drops[reason as usize] += 1;
        self.has_drops = true;
    }

    #[inline]
    pub fn merging(&self, number: usize) -> Merging {
        let merges = self.all[number].card.as_ref().is_some_and(|card| card.takes_segments());
        if merges { Merging::Tcp } else { Merging::Nothing }
    }

    /// For a frame that the guest takes as it is.
    #[inline]
    pub fn put(&mut self, number: usize, offload: &Offload, parts: &[&[u8]]) {
        let berth = &mut self.all[number];
        let card = berth.card.as_mut().filter(|_| !berth.is_full);
        let outcome = card.map_or(Err(Refusal::NoBuffer), |card| card.deliver(offload, parts));
        if let Err(refusal) = outcome {
            self.refuse(number, refusal);
        }
    }

    #[cold]
    fn refuse(&mut self, number: usize, refusal: Refusal) {
        match refusal {
            Refusal::TooLong => return self.count(DropReason::TooBig),
            Refusal::NoBuffer => self.all[number].is_full = true,
            Refusal::Broken(breach) => self.cut_off(number, breach),
        }
        self.count(DropReason::GuestBusy);
    }

    /// For any frame.
    pub fn give(&mut self, number: usize, frame: &[u8], offload: &Offload) {
        let Berth { card, is_full, .. } = &mut self.all[number];
        let Some(card) = card.as_mut().filter(|card| !*is_full && !card.takes(offload)) else {
            return self.put(number, offload, &[frame]);
        };
        let mut outcome = Ok(());
        let pieces = in_plain_frames(frame, offload, &mut self.room, |piece| {
            outcome = card.deliver(&Offload::default(), &[piece]);
            outcome.is_ok()
        });
        if let Err(reason) = pieces {
            self.count(reason);
        } else if let Err(refusal) = outcome {
            self.refuse(number, refusal);
        }
    }

    /// A card that is not running is passed over.
    pub fn flood(&mut self, sender: Option<usize>, frame: &[u8], offload: &Offload) {
        for number in 0..self.all.len() {
            if Some(number) != sender && self.is_running(number) {
                self.give(number, frame, offload);
            }
        }
    }

    #[inline]
    pub fn is_running(&self, number: usize) -> bool {
        self.all[number].card.is_some()
    }

    /// Also while its card is stopped.
    pub fn has_guest(&self, number: usize) -> bool {
        self.is_running(number) || !self.all[number].socket.is_deserted(Instant::now())
    }

    #[inline]
    pub fn publish(&mut self) {
        for number in 0..self.all.len() {
            let berth = &mut self.all[number];
            berth.is_full = false;
            if let Some(Err(breach)) = berth.card.as_mut().map(|card| card.publish()) {
                self.cut_off(number, breach);
            }
        }
    }
}

impl Drop for Berths {
    fn drop(&mut self) {
        self.all.iter().for_each(|berth| berth.socket.close());
    }
}
