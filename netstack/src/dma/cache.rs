//! Cache maintenance, for a platform whose DMA does not see the CPU's cache.
#![allow(unsafe_code)]

use alloc::format;
use core::ops::Range;
use core::ptr::NonNull;

use crate::{Error, ErrorKind, Fault};

/// The longest cache line that is allowed for.
pub const LINE: usize = 64;

/// What a link calls as a buffer passes between the CPU and the device. See
/// [`Adapter::cache`](super::contract::Adapter::cache).
///
/// `lines` starts and ends on a multiple of 64 bytes, and lies in one buffer's slot. Each method has
/// finished its work, with whatever barrier that takes, when it returns. A cache with longer lines
/// cannot be used, since two slots may then share one.
///
/// When a link is made, it checks the first two by writing a line, calling one of them and then
/// [`after_receive`](Self::after_receive), and reading it back. That is the only time that
/// `after_receive` is given a line that may be dirty, or one of the send region.
pub trait Cache {
    /// Cleans: writes dirty lines to memory, where the device is about to read them.
    ///
    /// # Safety
    ///
    /// The lines are in a registered region, and nothing else uses them during the call.
    unsafe fn before_send(&mut self, lines: NonNull<[u8]>);

    /// Cleans, and may invalidate too. The CPU writes to receive slots, and a dirty line that was
    /// evicted later would overwrite the device's data.
    ///
    /// # Safety
    ///
    /// As for [`before_send`](Self::before_send).
    unsafe fn before_receive(&mut self, lines: NonNull<[u8]>);

    /// Invalidates: discards the lines. The CPU may have fetched them before the device wrote, even
    /// though no instruction read them.
    ///
    /// # Safety
    ///
    /// As for [`before_send`](Self::before_send).
    unsafe fn after_receive(&mut self, lines: NonNull<[u8]>);
}

/// The whole lines that hold `bytes` of `memory`, which starts on a line.
#[inline]
pub fn lines(memory: NonNull<[u8]>, bytes: Range<usize>) -> NonNull<[u8]> {
    let (start, end) = (bytes.start / LINE * LINE, bytes.end.next_multiple_of(LINE));
    assert!(start <= end && end <= memory.len());
    // SAFETY: the offset is inside the memory, or at its end.
    NonNull::slice_from_raw_parts(unsafe { memory.cast::<u8>().add(start) }, end - start)
}

/// Finds a hook that does not clean, by the write that an invalidation then loses.
///
/// # Safety
///
/// These are the two registered regions, and nothing else uses their first lines.
pub unsafe fn check_cleaning(
    cache: &mut dyn Cache,
    [send, receive]: [NonNull<[u8]>; 2],
) -> Result<(), Error> {
    for (region, hook) in [(send, Hook::BeforeSend), (receive, Hook::BeforeReceive)] {
        let line = lines(region, 0..LINE);
        let byte = line.cast::<u8>();
        // Memory may hold one of the two already.
        for value in [0x55, 0xaa] {
            // SAFETY: the caller's promise.
            let found = unsafe {
                byte.write_volatile(value);
                match hook {
                    Hook::BeforeSend => cache.before_send(line),
                    _ => cache.before_receive(line),
                }
                cache.after_receive(line);
                byte.read_volatile()
            };
            if found != value {
                return Err(hook.blame());
            }
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
pub enum Hook {
    BeforeSend,
    BeforeReceive,
    AfterReceive,
}

impl Hook {
    /// For a datagram that came back with `found` at its first wrong byte, in a slot that was filled
    /// with `poison` before it was posted.
    pub fn behind(found: &[u8], poison: u8) -> Self {
        let is_old = found.iter().take(4).all(|&byte| byte == poison);
        if is_old { Self::AfterReceive } else { Self::BeforeSend }
    }

    #[cold]
    pub fn blame(self) -> Error {
        let (evidence, remedy) = match self {
            Self::BeforeSend => (
                "what the CPU wrote for a send did not reach memory",
                "make Cache::before_send clean the lines",
            ),
            Self::BeforeReceive => (
                "a receive slot's lines stay dirty when it is posted",
                "make Cache::before_receive clean the lines",
            ),
            Self::AfterReceive => (
                "the CPU sees a receive slot's old bytes",
                "make Cache::after_receive invalidate the lines, and not clean them",
            ),
        };
        incoherent(format_args!("{evidence}"), remedy)
    }
}

/// The verdict on anything that shows the CPU and the adapter to see different memory.
#[cold]
pub fn incoherent(evidence: core::fmt::Arguments<'_>, remedy: &'static str) -> Error {
    Error::new(ErrorKind::Memory, format!("DMA is not cache-coherent: {evidence}"), remedy)
        .with_fault(Fault::NotCoherent)
}
