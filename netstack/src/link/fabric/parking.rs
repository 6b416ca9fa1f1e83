//! Packets that wait for the subnet administrator, and who gives way when there are too many.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::ops::Range;

use smoltcp::time::Instant;

use crate::dma::pool::{Sending, Slot};
use crate::link::ids::{DestinationId, PartitionId};
use crate::link::transport::{HandleId, QueueId};
use crate::{Config, DropReason, LinkAddress, Qpn};

/// The queue pair or group that a datagram is for.
#[derive(Clone, Copy)]
pub struct Recipient {
    pub destination: DestinationId,
    pub qpn: Qpn,
    /// The destination's address handle, if that is known to be current.
    pub shortcut: Option<HandleId>,
}

impl Recipient {
    pub(super) fn members_of(group: DestinationId) -> Self {
        Self { destination: group, qpn: Qpn::MULTICAST, shortcut: None }
    }
}

/// A finished IPoIB payload in a send slot.
pub struct Datagram {
    pub slot: Slot<Sending>,
    pub bytes: Range<usize>,
    pub queue: QueueId,
    pub to: Recipient,
}

pub struct Parked {
    pub datagram: Datagram,
    /// When it is dropped.
    pub deadline: Instant,
    /// Whether it is for a group that may not exist, as every packet of a sweep is.
    pub is_guess: bool,
}

/// A parked packet that was dropped.
pub struct Loss {
    pub from: Qpn,
    pub partition: PartitionId,
    pub to: LinkAddress,
    pub reason: DropReason,
}

pub struct Parking {
    /// Oldest first.
    waiting: VecDeque<Parked>,
    /// Half the send pool, so that ARP and traffic to other peers always get slots.
    space: usize,
    guesses: usize,
    /// By the index of a queue pair's id, and so by station.
    counts: Box<[u16]>,
}

impl Parking {
    pub fn new(config: &Config) -> Self {
        let space = config.send_slots / 2;
        // A queue pair outlives its station while it has sends, and the probe has one too.
        let counts = alloc::vec![0; config.station_capacity() + config.send_slots + 1].into();
        Self { waiting: VecDeque::with_capacity(space), space, guesses: 0, counts }
    }

    pub fn space(&self) -> usize {
        self.space
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Parked> {
        self.waiting.iter()
    }

    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.waiting.front().map(|parked| parked.deadline)
    }

    /// Guesses get half of the space.
    pub fn has_room(&self, is_guess: bool) -> bool {
        self.waiting.len() < self.space && !(is_guess && 2 * self.guesses >= self.space)
    }

    /// Takes out a packet that gives way to one from `queue`: a guess to one that is none, or else
    /// the newest of the station that has most.
    pub fn evict_for(&mut self, queue: QueueId, is_guess: bool) -> Option<Datagram> {
        let own = self.counts[queue.index()];
        let outranks_some = !is_guess && self.guesses > 0;
        if !outranks_some && 2 * usize::from(own) >= self.waiting.len() {
            return None;
        }
        let count = |parked: &Parked| self.counts[parked.datagram.queue.index()];
        let rivals =
            self.waiting.iter().enumerate().filter(|(_, it)| it.is_guess || self.guesses == 0);
        let (position, most) = rivals.max_by_key(|(_, parked)| count(parked))?;
        (outranks_some || count(most) > own + 1).then(|| self.take(position))?.map(|it| it.datagram)
    }

    pub fn push(&mut self, parked: Parked) {
        self.counts[parked.datagram.queue.index()] += 1;
        self.guesses += usize::from(parked.is_guess);
        self.waiting.push_back(parked);
    }

    pub fn take(&mut self, position: usize) -> Option<Parked> {
        let parked = self.waiting.remove(position)?;
        self.counts[parked.datagram.queue.index()] -= 1;
        self.guesses -= usize::from(parked.is_guess);
        Some(parked)
    }
}
