//! Slots that another thread may use, while the pool's own thread goes on with the rest.
#![allow(unsafe_code)]

use alloc::boxed::Box;
use core::marker::PhantomData;
use core::ptr::NonNull;

/// Tells one link's pools from all others, for as long as their memory is mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolsId(pub(super) [usize; 2]);

/// Keeps one link's pools mapped, even after the link and its adapter have gone.
pub struct Pledge {
    pub(super) pools: PoolsId,
    _memory: Box<dyn Send>,
}

impl Pledge {
    /// # Safety
    ///
    /// Until `memory` is dropped, the regions of `pools` stay valid for reads and writes, and are
    /// given to nothing else.
    pub unsafe fn new(pools: PoolsId, memory: Box<dyn Send>) -> Self {
        Self { pools, _memory: memory }
    }
}

/// The only claim on a slot that is lent. It stays in the tray that has the [`Pledge`] for it.
#[must_use]
pub struct Loan<D> {
    pub(super) start: NonNull<u8>,
    pub(super) len: u32,
    pub(super) index: u16,
    pub(super) direction: PhantomData<D>,
}

// SAFETY: a loan is the only way to its bytes, which are valid from any thread.
unsafe impl<D> Send for Loan<D> {}

impl<D> Loan<D> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `Pool::lend` gave a whole slot, which the pool neither shows nor posts until it
        // has this loan back. The pledge beside the loan keeps it mapped.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len as usize).as_ref() }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and a loan cannot be copied.
        unsafe { NonNull::slice_from_raw_parts(self.start, self.len as usize).as_mut() }
    }
}
