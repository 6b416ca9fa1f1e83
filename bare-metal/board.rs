//! What both programs need of the board: a heap, and a way to end.

use core::alloc::{GlobalAlloc, Layout};
use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[cfg(target_arch = "arm")]
pub use cortex_m_rt::entry;
use ipoib_netstack::Error;
use linked_list_allocator::LockedHeap;
#[cfg(target_arch = "riscv32")]
pub use riscv_rt::entry;

/// Most of it is for the stand-in switch's queues, and the modelled cache.
const HEAP_LEN: usize = 2 << 20;

struct Heap {
    blocks: LockedHeap,
    is_closed: AtomicBool,
}

#[global_allocator]
static HEAP: Heap = Heap { blocks: LockedHeap::empty(), is_closed: AtomicBool::new(false) };

// SAFETY: it only passes calls on, or refuses them.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise is passed on.
        if self.is_closed.load(Relaxed) {
            core::ptr::null_mut()
        } else {
            unsafe { self.blocks.alloc(layout) }
        }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { self.blocks.dealloc(block, layout) }
    }
}

/// From now on an allocation is a panic.
pub fn close_heap() {
    HEAP.is_closed.store(true, Relaxed);
}

pub fn run(program: fn() -> Result<(), Error>) -> ! {
    static mut BYTES: [u8; HEAP_LEN] = [0; _];
    // SAFETY: this function never returns, so it gives the bytes away once.
    unsafe { HEAP.blocks.lock().init((&raw mut BYTES).cast(), HEAP_LEN) };
    let result = program().inspect_err(|error| semihosting::println!("{error}"));
    semihosting::process::exit(result.is_err().into())
}
