//! An adapter with its two pools. Every work request is made here, from a pool slot.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use alloc::format;
use alloc::vec::Vec;
use core::ops::Range;

use super::cache::{self, LINE};
use super::contract::{Adapter, MAD_LEN, Management};
use super::loan::{Pledge, PoolsId};
use super::mads::Mads;
use super::pool::{MAD_SHARE, Owner, Pool, Receiving, Sending, Slot};
use super::work::{
    AddressHandle, Completion, ReceiveRequest, Received, SendRequest, WorkError, WorkId,
};
use crate::wire::datagram::{ENCAPSULATION_LEN, GRH_LEN};
use crate::{Error, ErrorKind, Fault, Lid, Mtu, QKey, Qpn};

/// Where an IP or ARP packet starts in its slot: on a cache line, with room before it for either
/// side's headers.
pub const PACKET: usize = 64;
/// Where IPoIB's own header starts.
pub const PAYLOAD: usize = PACKET - ENCAPSULATION_LEN;
/// Where a receive buffer starts.
pub const GRH: usize = PAYLOAD - GRH_LEN;

/// Completions fetched, and receives posted, in one call.
pub const BATCH: usize = 64;

/// The upper part of a work id. A failed completion gives nothing else to tell the two pools apart.
const SEND_TAG: u64 = 1;
const RECEIVE_TAG: u64 = 2;

/// The addressing of one send.
#[derive(Clone, Copy)]
pub struct Addressing {
    pub queue: Qpn,
    pub address: AddressHandle,
    pub remote_qpn: Qpn,
    pub remote_qkey: QKey,
}

/// A slot that the adapter has given back.
pub enum Done {
    Sent(Slot<Sending>),
    Received(Slot<Receiving>, Received),
    SendFailed(Slot<Sending>, WorkError),
    ReceiveFailed(Slot<Receiving>, WorkError),
}

pub struct Dma<A> {
    pub send: Pool<Sending>,
    pub receive: Pool<Receiving>,
    pub mads: Mads,
    adapter: A,
    receive_range: Range<usize>,
    staged_sends: Vec<SendRequest>,
    staged_receives: Vec<ReceiveRequest>,
    posted_sends: usize,
    /// Straight from the adapter, so that no other code can declare a slot finished.
    completions: Box<[Completion; BATCH]>,
    unread: Range<usize>,
}

impl<A: Adapter> Dma<A> {
    pub fn new(mut adapter: A, sends: u16, receives: u16, mtu: Mtu) -> Result<Self, Error> {
        let slot_len = PACKET + mtu.bytes();
        let [send_bytes, receive_bytes] =
            [sends, receives].map(|slots| usize::from(slots).saturating_mul(slot_len + MAD_SHARE));
        let regions = adapter.register(send_bytes, receive_bytes, sends.into(), receives.into());
        let regions = regions.map_err(|error| match error.kind() {
            ErrorKind::Memory => error.with_fault(Fault::CannotRegister),
            _ => error,
        })?;
        let memory = [regions.send.memory, regions.receive.memory];
        let divide = || {
            // SAFETY: the regions come from the adapter, which lives beside these three and is
            // never replaced. Each gets parts of its own.
            unsafe {
                let (send, requests) = Pool::new(regions.send, sends, slot_len)?;
                let (receive, answer) = Pool::new(regions.receive, receives, slot_len)?;
                Some((send, receive, Mads::new(requests, &answer)?))
            }
        };
        let Some((send, receive, mads)) = divide() else {
            return Err(Error::new(
                ErrorKind::Memory,
                format!(
                    "the adapter registered less than the {send_bytes} + {receive_bytes} bytes asked for"
                ),
                "give it more memory, or configure fewer slots",
            ).with_fault(Fault::CannotRegister));
        };
        if let Some(cache) = adapter.cache() {
            if !memory.iter().all(|region| region.addr().get().is_multiple_of(LINE)) {
                let cause = "the adapter's regions do not start on a cache line";
                let error = Error::new(ErrorKind::Memory, cause, "align them to 64 bytes");
                return Err(error.with_fault(Fault::CannotRegister));
            }
            // SAFETY: they are the regions, and no slot has been taken yet.
            unsafe { cache::check_cleaning(cache, memory) }?;
        }
        Ok(Self {
            send,
            receive,
            mads,
            adapter,
            receive_range: GRH..PAYLOAD + mtu.bytes(),
            staged_sends: Vec::with_capacity(sends.into()),
            staged_receives: Vec::with_capacity(BATCH),
            posted_sends: 0,
            completions: alloc::vec![Completion::default(); BATCH].try_into().expect("its length"),
            unread: 0..0,
        })
    }

    pub fn adapter(&self) -> &A {
        &self.adapter
    }

    /// For its safe methods. This never leaves the crate: replacing the adapter would free the pools.
    pub fn control(&mut self) -> &mut A {
        &mut self.adapter
    }

    pub fn has_cache(&mut self) -> bool {
        self.adapter.cache().is_some()
    }

    pub fn pools_id(&self) -> PoolsId {
        PoolsId([self.send.address(), self.receive.address()])
    }

    pub fn is_pledged(&self, pledge: &Pledge) -> bool {
        pledge.pools == self.pools_id()
    }

    pub fn staged_sends(&self) -> usize {
        self.staged_sends.len()
    }

    pub fn posted_sends(&self) -> usize {
        self.posted_sends
    }

    /// Whether only the adapter holds up this slot's send: it has taken it, or refuses it with
    /// nothing else to do.
    pub fn is_with_adapter(&self, index: usize) -> bool {
        let is_next = |request: &SendRequest| request.id == work_id(SEND_TAG, index);
        self.send.is_posted(index)
            || (self.posted_sends == 0 && self.staged_sends.first().is_some_and(is_next))
    }

    #[inline(always)]
    fn request(&mut self, slot: Slot<Sending>, range: Range<usize>, to: Addressing) -> SendRequest {
        let Addressing { queue, address, remote_qpn, remote_qkey } = to;
        let id = work_id(SEND_TAG, slot.index());
        if let Some(cache) = self.adapter.cache() {
            // SAFETY: the slot is held, and `&mut self` excludes every view of it.
            unsafe { cache.before_send(cache::lines(self.send.held(&slot), range.clone())) };
        }
        let buffer = self.send.stage(slot, range);
        SendRequest { id, buffer, queue, address, remote_qpn, remote_qkey }
    }

    #[inline(always)]
    pub fn stage_send(&mut self, slot: Slot<Sending>, range: Range<usize>, to: Addressing) {
        let request = self.request(slot, range, to);
        self.staged_sends.push(request);
    }

    /// What the adapter does not take stays staged, in order.
    pub fn post_sends(&mut self) {
        if self.staged_sends.is_empty() {
            return;
        }
        // SAFETY: each request came from `Pool::stage`, so it lies in the send region, and the pool
        // lends its slot to nobody until `finish` sees the completion.
        let taken = unsafe { self.adapter.post_send(&self.staged_sends) };
        for request in self.staged_sends.drain(..taken.min(self.staged_sends.len())) {
            self.send.mark_posted(request.id.get() as u16);
            self.posted_sends += 1;
        }
    }

    /// Gives the slot back if the adapter cannot send inline.
    pub fn post_inline(
        &mut self,
        slot: Slot<Sending>,
        range: Range<usize>,
        to: Addressing,
    ) -> Option<Slot<Sending>> {
        let index = slot.index() as u16;
        let request = self.request(slot, range, to);
        // SAFETY: as in `post_sends`.
        if !unsafe { self.adapter.post_send_inline(&request) } {
            return self.send.claim(index, Owner::Staged);
        }
        self.send.mark_posted(index);
        self.posted_sends += 1;
        None
    }

    /// The caller posts before more than [`BATCH`] are staged.
    #[inline(always)]
    pub fn stage_receive(&mut self, slot: Slot<Receiving>) {
        let id = work_id(RECEIVE_TAG, slot.index());
        if let Some(cache) = self.adapter.cache() {
            // SAFETY: as in `request`.
            unsafe { cache.before_receive(self.receive.held(&slot)) };
        }
        let buffer = self.receive.stage(slot, self.receive_range.clone());
        self.staged_receives.push(ReceiveRequest { id, buffer });
    }

    /// Frees what the adapter does not take, and returns whether it took all.
    pub fn post_receives(&mut self) -> bool {
        // SAFETY: as in `post_sends`, for the receive region.
        let taken = unsafe { self.adapter.post_receive(&self.staged_receives) };
        let took_all = taken >= self.staged_receives.len();
        for (position, request) in self.staged_receives.drain(..).enumerate() {
            let index = request.id.get() as u16;
            if position < taken {
                self.receive.mark_posted(index);
            } else if let Some(slot) = self.receive.claim(index, Owner::Staged) {
                self.receive.release(slot);
            }
        }
        took_all
    }

    /// Posts all free receive slots but `reserve`.
    pub fn replenish(&mut self, reserve: usize) {
        while self.receive.free_slots() > reserve {
            for _ in 0..BATCH.min(self.receive.free_slots() - reserve) {
                if let Some(slot) = self.receive.take() {
                    self.stage_receive(slot);
                }
            }
            if !self.post_receives() {
                break;
            }
        }
    }

    /// Fetches a batch of completions, each of which is then given to [`Dma::finish`].
    pub fn fetch(&mut self) -> Result<usize, Error> {
        self.unread = 0..0;
        let count = self.adapter.poll(&mut self.completions[..])?;
        if count > BATCH {
            return Err(incoherent(format_args!("a poll for {BATCH} completions gave {count}")));
        }
        self.unread = 0..count;
        Ok(count)
    }

    /// Takes back the slot of the batch's next completion. `None` if no working adapter could have
    /// written that one, which [`Dma::impossible`] then describes.
    #[inline(always)]
    pub fn finish(&mut self) -> Option<Done> {
        let index_if = |id: WorkId, tag| (id.get() >> 16 == tag).then_some(id.get() as u16);
        let done = match *self.completions.get(self.unread.next()?)? {
            Completion::Sent(id) => Done::Sent(self.claim_send(index_if(id, SEND_TAG)?)?),
            Completion::Received(id, received) => {
                let fits = (GRH_LEN..=self.receive_range.len()).contains(&(received.len as usize));
                let index = index_if(id, RECEIVE_TAG).filter(|_| fits)?;
                let slot = self.receive.claim(index, Owner::Posted)?;
                if let Some(cache) = self.adapter.cache() {
                    let lines =
                        cache::lines(self.receive.held(&slot), GRH..GRH + received.len as usize);
                    // SAFETY: as in `request`.
                    unsafe { cache.after_receive(lines) };
                }
                Done::Received(slot, received)
            }
            Completion::Failed(id, error) => match index_if(id, RECEIVE_TAG) {
                Some(index) => {
                    Done::ReceiveFailed(self.receive.claim(index, Owner::Posted)?, error)
                }
                None => Done::SendFailed(self.claim_send(index_if(id, SEND_TAG)?)?, error),
            },
        };
        Some(done)
    }

    #[inline(always)]
    fn claim_send(&mut self, index: u16) -> Option<Slot<Sending>> {
        let slot = self.send.claim(index, Owner::Posted)?;
        self.posted_sends -= 1;
        Some(slot)
    }

    #[cold]
    pub fn impossible(&self) -> Error {
        let completion = self.completions[self.unread.start.saturating_sub(1)];
        incoherent(format_args!("an impossible completion, {completion:?}"))
    }

    /// Whether the counts kept here agree with the pools' own.
    pub fn is_consistent(&self) -> bool {
        self.send.count(Owner::Staged) == self.staged_sends.len()
            && self.send.count(Owner::Posted) == self.posted_sends
            && self.receive.count(Owner::Staged) == 0
    }
}

impl<A: Adapter + Management> Dma<A> {
    pub fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]) {
        self.mads.send(&mut self.adapter, to, mad);
    }

    #[inline]
    pub fn post_waiting_mads(&mut self) {
        if self.mads.has_waiting() {
            self.mads.post_waiting(&mut self.adapter);
        }
    }

    pub fn receive_mad(&mut self) -> Option<[u8; MAD_LEN]> {
        self.mads.receive(&mut self.adapter)
    }
}

#[inline]
fn work_id(tag: u64, index: usize) -> WorkId {
    WorkId::new(tag << 16 | index as u64)
}

#[cold]
pub fn incoherent(evidence: core::fmt::Arguments<'_>) -> Error {
    let remedy = "use ordinary RAM for the pools, and a platform or slot whose PCIe DMA is coherent: \
                  Linux's verbs cannot clean or invalidate the cache, and an adapter of your own \
                  does so through Adapter::cache";
    cache::incoherent(evidence, remedy)
}
