//! Workers without threads: trays that stay away from their link for any number of steps.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use ipoib::soft::LocalPort;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{Lender, Pledge, ReceiveTray, SendTray, Unwritten};
use ipoib_netstack::{Link, SendError};

use crate::cache::Cached;

pub struct Crew {
    send: SendTray,
    receive: [ReceiveTray; 2],
    /// Whether the workers have had the trays since the link last had.
    has_worked: bool,
    /// Whether the backlog's first frame is one for the link itself.
    is_unusual: bool,
}

impl Crew {
    /// # Safety
    ///
    /// It is dropped before the link is.
    pub unsafe fn new(link: &Link<Cached<LocalPort>>) -> Self {
        // SAFETY: the link keeps its memory for longer than the trays live.
        let pledge = || unsafe { Pledge::new(link.pools_id(), Box::new(())) };
        Self {
            send: SendTray::new(pledge(), link.pools().send.slots / 4),
            receive: [(); 2].map(|()| ReceiveTray::new(pledge(), link)),
            has_worked: false,
            is_unusual: false,
        }
    }

    /// The link's side. Returns false, with every slot back, if the link must do without the crew.
    pub fn keep(
        &mut self,
        link: &mut Link<Cached<LocalPort>>,
        backlog: &mut VecDeque<Vec<u8>>,
    ) -> bool {
        self.send.send(link);
        if std::mem::take(&mut self.has_worked) || !link.lends() {
            self.receive.iter_mut().for_each(|tray| tray.give_back(link));
        }
        if !link.lends() {
            self.send.give_back(link);
            self.is_unusual = false;
            return false;
        }
        if self.is_unusual && link.send(&backlog[0]) != Err(SendError::Busy) {
            backlog.pop_front();
            self.is_unusual = false;
        }
        self.send.fill(link);
        ReceiveTray::deal(link, &mut self.receive);
        true
    }

    /// The workers' side. Returns whether the link has anything to fetch.
    pub fn work(
        &mut self,
        backlog: &mut VecDeque<Vec<u8>>,
        mut deliver: impl FnMut(&[u8]),
    ) -> bool {
        for tray in &mut self.receive {
            while tray.receive_coalesced(Merging::Nothing, |_, parts| {
                deliver(parts[0]);
                true
            }) {}
        }
        let was_unusual = self.is_unusual;
        while let Some(frame) = backlog.front().filter(|_| !self.is_unusual && self.send.lent() > 0)
        {
            match self.send.write(frame, &Offload::default(), &mut 0) {
                Ok(()) => _ = backlog.pop_front(),
                Err(Unwritten::Unusual) => self.is_unusual = true,
                Err(Unwritten::Full) => break,
            }
        }
        self.has_worked = true;
        self.is_unusual != was_unusual || self.send.packets() + self.lent()[1] > 0
    }

    /// Send slots and receive slots.
    pub fn lent(&self) -> [usize; 2] {
        [self.send.lent(), self.receive.iter().map(ReceiveTray::lent).sum()]
    }
}
