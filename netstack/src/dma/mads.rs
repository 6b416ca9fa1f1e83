//! Registered memory for the messages to and from the subnet administrator.
//!
//! It lies behind the slots of each region, so no amount of traffic can use it up.
#![allow(unsafe_code)]

use alloc::collections::VecDeque;
use core::ptr::NonNull;

use super::contract::{Adapter, MAD_LEN, Management};
use super::region::Region;
use super::work::Buffer;
use crate::Lid;

type Mad = [u8; MAD_LEN];

/// The most requests that are pending or waiting, as [`Management::post_mad`] says.
const MOST_REQUESTS: usize = 16;

pub struct Mads {
    /// A ring of buffers. The pending requests are those just before `next`.
    requests: Region,
    capacity: usize,
    next: usize,
    /// Requests that found every buffer pending, which only a small pool allows.
    waiting: VecDeque<(Lid, Mad)>,
    answer: NonNull<Mad>,
}

// SAFETY: `Adapter` guarantees that the regions are valid from any thread, and only this value
// uses these parts of them.
unsafe impl Send for Mads {}

impl Mads {
    /// `None` if either region has no room for one message.
    ///
    /// # Safety
    ///
    /// They are parts of the send and the receive region that nothing else uses. The adapter that
    /// registered them outlives every call, and is the one given to each.
    pub(super) unsafe fn new(requests: Region, answer: &Region) -> Option<Self> {
        let capacity = MOST_REQUESTS.min(requests.memory.len() / MAD_LEN);
        (capacity > 0 && answer.memory.len() >= MAD_LEN).then(|| Self {
            requests,
            capacity,
            next: 0,
            waiting: VecDeque::with_capacity(MOST_REQUESTS - capacity),
            answer: answer.memory.cast(),
        })
    }

    /// With too many unsent already the request is lost, and is counted when it times out.
    pub(super) fn send(&mut self, adapter: &mut (impl Adapter + Management), to: Lid, mad: &Mad) {
        self.post_waiting(adapter);
        let is_posted = !self.has_waiting() && self.post(adapter, to, mad);
        if !is_posted && self.capacity + self.waiting.len() < MOST_REQUESTS {
            self.waiting.push_back((to, *mad));
        }
    }

    #[inline]
    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    #[cold]
    pub(super) fn post_waiting(&mut self, adapter: &mut (impl Adapter + Management)) {
        while let Some(&(to, mad)) = self.waiting.front()
            && self.post(adapter, to, &mad)
        {
            self.waiting.pop_front();
        }
    }

    /// Returns whether a buffer was free.
    fn post(&mut self, adapter: &mut (impl Adapter + Management), to: Lid, mad: &Mad) -> bool {
        if adapter.pending_mads() >= self.capacity {
            return false;
        }
        let offset = self.next * MAD_LEN;
        self.next = (self.next + 1) % self.capacity;
        // SAFETY: `new` checked that `capacity` buffers fit. This one was used longest ago, so its
        // request is not among the pending ones.
        let memory = unsafe { self.requests.memory.byte_add(offset).cast::<Mad>() };
        // SAFETY: as above. It starts and ends on a line, as the slots before it do.
        let bytes = unsafe {
            memory.write(*mad);
            if let Some(cache) = adapter.cache() {
                cache.before_send(NonNull::slice_from_raw_parts(memory.cast(), MAD_LEN));
            }
            memory.as_ref()
        };
        let Region { address, lkey, .. } = self.requests;
        let buffer = Buffer::new(address.offset(offset), MAD_LEN as u32, lkey);
        // SAFETY: `buffer` names `bytes`, which only this function writes, after the check above.
        unsafe { adapter.post_mad(to, bytes, buffer) };
        true
    }

    pub(super) fn receive(&mut self, adapter: &mut impl Management) -> Option<Mad> {
        // SAFETY: `new` checked the length, and the adapter writes it only during this call.
        let answer = unsafe { self.answer.as_mut() };
        if adapter.receive_mad(answer) { Some(*answer) } else { None }
    }
}
