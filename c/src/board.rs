//! What the library needs of a board that has no operating system.

use core::alloc::{GlobalAlloc, Layout};
use core::ffi::{c_char, c_void};
use core::panic::PanicInfo;

use crate::error::Message;

unsafe extern "C" {
    /// Yours to define without an operating system, as are the next two. It returns null if there
    /// is no room. A link allocates when it is opened, and later only to describe a failure.
    fn ipoib_board_allocate(size: usize, alignment: usize) -> *mut c_void;
    fn ipoib_board_free(block: *mut c_void);
    /// Called for a bug in the library, or when the heap has run out. It must not return.
    fn ipoib_board_panic(message: *const c_char);
}

struct Heap;

// SAFETY: the board's functions are an allocator, as the header asks.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: as above.
        unsafe { ipoib_board_allocate(layout.size(), layout.align()) }.cast()
    }

    unsafe fn dealloc(&self, block: *mut u8, _: Layout) {
        // SAFETY: the block came from `alloc`.
        unsafe { ipoib_board_free(block.cast()) }
    }
}

#[global_allocator]
static HEAP: Heap = Heap;

#[panic_handler]
fn panic(info: &PanicInfo<'_>) -> ! {
    let mut message = Message::EMPTY;
    message.set(info);
    loop {
        // SAFETY: the text is a string.
        unsafe { ipoib_board_panic(message.text.as_ptr()) }
    }
}

/// The prebuilt `alloc` of a target with an operating system names this, though nothing unwinds.
/// cbindgen:ignore
#[cfg(not(target_os = "none"))]
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() {}
