//! Receive slots on loan, whose frames are verified, merged and given to the host.

use alloc::vec::Vec;

use crate::DropReason;
use crate::adapter::{Adapter, Management};
use crate::dma::loan::{Loan, Pledge};
use crate::dma::pool::Receiving;
use crate::link::Link;
use crate::link::inbox::Inbox;
use crate::translate::coalesce::Merging;
use crate::translate::flow;
use crate::wire::virtio::Offload;

/// Frames for the host, in the order in which they arrived.
pub struct ReceiveTray {
    unread: Inbox<Loan<Receiving>>,
    read: Vec<Loan<Receiving>>,
    refused: usize,
    pledge: Pledge,
}

/// For the link's thread.
impl ReceiveTray {
    /// It has room for the whole pool, so that one flow's burst holds up no other.
    pub fn new<A: Adapter + Management>(pledge: Pledge, link: &Link<A>) -> Self {
        let slots = link.config.receive_slots;
        Self { unread: Inbox::new(slots), read: Vec::with_capacity(slots), refused: 0, pledge }
    }

    /// Moves the frames that wait in the link to the trays, each flow to the same place in `trays`
    /// every time. Returns how many there were.
    pub fn deal<A: Adapter + Management>(link: &mut Link<A>, trays: &mut [Self]) -> usize {
        let (transport, inbox) = (&mut link.parts.cx.transport, &mut link.parts.inbox);
        if trays.is_empty() || !trays.iter().all(|tray| transport.is_pledged(&tray.pledge)) {
            return 0;
        }
        let (pool, count) = (transport.receive_pool_mut(), inbox.len());
        for queued in inbox.drain() {
            let place = flow::place(queued.frame.read(pool), trays.len());
            trays[place].unread.push_queued(queued.map(|slot| pool.lend(slot)));
        }
        count
    }

    /// Gives every slot back if they are this link's, and has it count the frames that were lost.
    pub fn give_back<A: Adapter + Management>(&mut self, link: &mut Link<A>) {
        let cx = &mut link.parts.cx;
        if cx.transport.is_pledged(&self.pledge) {
            cx.counters.count_drops(DropReason::HostRefused, core::mem::take(&mut self.refused));
            cx.counters.count_drops(DropReason::LinkDown, self.unread.len());
            let pool = cx.transport.receive_pool_mut();
            for loan in self.read.drain(..).chain(self.unread.drain().map(|it| it.frame.slot)) {
                let slot = pool.take_back(loan);
                pool.release(slot);
            }
        }
    }

    /// How many slots it holds.
    pub fn lent(&self) -> usize {
        self.unread.len() + self.read.len()
    }

    /// How many frames the host has refused since the tray was given back.
    pub fn refused(&self) -> usize {
        self.refused
    }
}

/// For whoever has the tray.
impl ReceiveTray {
    /// Reads the start of every frame. Those are in another core's cache, and reads that do not
    /// depend on each other wait together.
    pub fn warm_up(&self) {
        let starts = self.unread.frames().flat_map(|it| it.slot.bytes().iter().step_by(64).take(3));
        core::hint::black_box(starts.fold(0, |all, byte| all | byte));
    }

    /// As [`LinkExt::receive_coalesced`](crate::internal::LinkExt::receive_coalesced).
    #[inline]
    pub fn receive_coalesced(
        &mut self,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> bool {
        let is_lost = self.unread.read_merged(&mut self.read, merging, write);
        self.refused += usize::from(is_lost == Some(true));
        is_lost.is_some()
    }
}
