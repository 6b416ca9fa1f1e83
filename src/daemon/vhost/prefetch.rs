//! Asks for cache lines ahead of their use. A guest's are in another core's cache, and fetching
//! them one after another would take most of a packet's time.
#![allow(unsafe_code)]

use vm_memory::VolatileSlice;

const LINE: usize = 64;

#[inline(always)]
pub fn prefetch(bytes: VolatileSlice<'_>, is_for_writing: bool) {
    let start = bytes.ptr_guard().as_ptr().addr();
    let mut line = start & !(LINE - 1);
    while line < start + bytes.len() {
        // SAFETY: a prefetch changes nothing that a program can see, and never faults.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            use std::arch::asm;
            if is_for_writing {
                asm!("prefetchw [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            } else {
                asm!("prefetcht0 [{}]", in(reg) line, options(nostack, readonly, preserves_flags));
            }
        }
        line += LINE;
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = is_for_writing;
}
