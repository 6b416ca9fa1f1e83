//! A [`Link`] as a smoltcp device, whose tokens are pool slots.

use alloc::collections::VecDeque;
use core::fmt;

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use crate::adapter::{Adapter, Management};
use crate::dma::engine::PACKET;
use crate::dma::pool::{Pool, Sending};
use crate::link::Frame;
use crate::wire::ethernet::EthernetHeader;
use crate::{Counters, DropReason, Link};

/// Where smoltcp writes its frame, so that the packet lands where it is sent from.
const FRAME: usize = PACKET - EthernetHeader::LEN;

/// A received frame, in the slot that the adapter wrote.
#[derive(Debug)]
pub struct RxToken<'a>(&'a [u8]);

/// A free slot of the send pool.
pub struct TxToken<'a> {
    pool: &'a mut Pool<Sending>,
    outbox: &'a mut VecDeque<Frame<Sending>>,
    counters: &'a mut Counters,
}

impl fmt::Debug for TxToken<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TxToken").finish_non_exhaustive()
    }
}

impl<A: Adapter + Management> fmt::Debug for Link<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut link = f.debug_struct("Link");
        link.field("mac", &self.mac()).field("state", self.state()).finish_non_exhaustive()
    }
}

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let fits = len <= self.pool.slot_len() - FRAME;
        let Some(slot) = fits.then(|| self.pool.take()).flatten() else {
            // Only a caller that ignores the MTU gets here, and it must be lent a buffer all the same.
            self.counters.count_drop(DropReason::TooBig);
            return write(&mut alloc::vec![0; len]);
        };
        let bytes = FRAME..FRAME + len;
        let result = write(&mut self.pool.bytes_mut(&slot)[bytes.clone()]);
        self.outbox.push_back(Frame { slot, bytes });
        result
    }
}

impl<A: Adapter + Management> Link<A> {
    /// Whether the link is up and has a free send slot.
    pub fn can_send(&self) -> bool {
        self.dma.send.free_slots() > 0 && self.state().is_up()
    }
}

/// Polling the smoltcp interface polls the link too. What smoltcp sends last leaves with the next
/// poll or [`Link::flush`], and until then [`Link::deadline`] is now.
///
/// - smoltcp reads the MTU once, so make its interface after the link is up, and again if
///   [`Link::mtu`] changes.
/// - Multicast groups follow smoltcp's own reports, which need its `multicast` feature.
///   [`Link::deadline`] covers their timers.
/// - Unless [`Link::can_send`], there is no transmit token and packets stay in their sockets.
///   smoltcp's `poll_at` then says "now", which is no reason to stay awake.
impl<A: Adapter + Management> phy::Device for Link<A> {
    type RxToken<'a>
        = RxToken<'a>
    where
        A: 'a;
    type TxToken<'a>
        = TxToken<'a>
    where
        A: 'a;

    fn receive(&mut self, now: Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
        self.note_smoltcp_poll(now);
        self.take_back_lent_frame();
        self.drain_outbox();
        if self.inbox.is_empty() || self.dma.send.free_slots() == 0 {
            self.poll(now);
        }
        // With no slot for an answer, the frame waits.
        self.inbox.front().filter(|_| self.dma.send.free_slots() > 0)?;
        let frame = self.inbox.pop_front()?;
        let is_for_a_group = self.dma.receive.bytes(&frame.slot)[frame.bytes.start] & 1 != 0;
        if is_for_a_group {
            self.prepare_for_smoltcp(&frame.slot, frame.bytes.clone(), now);
        }
        let frame = self.lent.insert(frame);
        let bytes = &self.dma.receive.bytes(&frame.slot)[frame.bytes.clone()];
        let (pool, outbox) = (&mut self.dma.send, &mut self.outbox);
        Some((RxToken(bytes), TxToken { pool, outbox, counters: &mut self.counters }))
    }

    fn transmit(&mut self, now: Instant) -> Option<TxToken<'_>> {
        self.drain_outbox();
        if self.dma.send.free_slots() == 0 {
            self.poll(now);
        }
        // Without carrier, packets stay in their sockets instead of being dropped here.
        let is_ready = self.can_send();
        let (pool, outbox) = (&mut self.dma.send, &mut self.outbox);
        is_ready.then_some(TxToken { pool, outbox, counters: &mut self.counters })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = EthernetHeader::LEN + self.mtu();
        capabilities
    }
}
