//! The board's DMA window: static memory that the adapter sees at an address of its own.
#![allow(unsafe_code)]

use core::cell::UnsafeCell;
use core::ptr::NonNull;
use core::sync::atomic::{AtomicBool, Ordering};

use ipoib_netstack::{Error, ErrorKind};

/// A linker script would put this where the adapter can reach it.
#[repr(C, align(64))]
pub struct DmaMemory<const LEN: usize> {
    bytes: UnsafeCell<[u8; LEN]>,
    is_taken: AtomicBool,
}

// SAFETY: the bytes are reached only through a `Window`, of which there is one at a time.
unsafe impl<const LEN: usize> Sync for DmaMemory<LEN> {}

impl<const LEN: usize> DmaMemory<LEN> {
    pub const fn new() -> Self {
        Self { bytes: UnsafeCell::new([0; LEN]), is_taken: AtomicBool::new(false) }
    }

    pub fn take(&'static self) -> Result<Window, Error> {
        if self.is_taken.swap(true, Ordering::Acquire) {
            let cause = "the DMA memory is in use";
            return Err(Error::new(ErrorKind::Memory, cause, "drop the adapter that has it"));
        }
        let start = NonNull::from(&self.bytes).cast();
        Ok(Window { bytes: NonNull::slice_from_raw_parts(start, LEN), is_taken: &self.is_taken })
    }
}

/// The sole use of a [`DmaMemory`]. It is a pointer, since no reference may span posted memory.
pub struct Window {
    bytes: NonNull<[u8]>,
    is_taken: &'static AtomicBool,
}

impl Window {
    /// `len` bytes from `offset` on, if they lie inside.
    pub fn part(&self, offset: usize, len: usize) -> Option<NonNull<[u8]>> {
        (offset.checked_add(len)? <= self.bytes.len()).then(|| {
            // SAFETY: the offset is inside the array, or at its end.
            NonNull::slice_from_raw_parts(unsafe { self.bytes.cast::<u8>().add(offset) }, len)
        })
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        self.is_taken.store(false, Ordering::Release);
    }
}
