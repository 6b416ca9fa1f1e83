//! The firmware example as a static library with its own panic handler and allocator.
//!
//! If anything in it needed `std`, there would be two panic handlers and it would not build. The
//! allocator refuses every request once the boards have booted.
#![no_std]

extern crate alloc;

#[path = "../../netstack/examples/firmware/boards.rs"]
mod boards;
#[path = "../../netstack/examples/firmware/memory.rs"]
mod memory;
#[path = "../../netstack/examples/firmware/nic.rs"]
mod nic;
#[path = "../../netstack/examples/firmware/subnet.rs"]
mod subnet;

use core::alloc::{GlobalAlloc, Layout};
use core::cell::UnsafeCell;
use core::fmt::{self, Write};
use core::ptr;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

// What the board, here board.c, provides.
unsafe extern "C" {
    safe fn board_put(byte: u8);
    safe fn board_halt() -> !;
}

struct Console;

impl Write for Console {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        text.bytes().for_each(|byte| board_put(byte));
        Ok(())
    }
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let _ = writeln!(Console, "{info}");
    board_halt()
}

/// Most of it is for the stand-in switch's queues.
const HEAP_LEN: usize = 512 << 10;

/// Hands out its bytes in order, and takes none back.
struct Heap {
    bytes: UnsafeCell<[u8; HEAP_LEN]>,
    used: AtomicUsize,
}

#[global_allocator]
static HEAP: Heap = Heap { bytes: UnsafeCell::new([0; _]), used: AtomicUsize::new(0) };

// SAFETY: the counter gives each byte to one caller.
unsafe impl Sync for Heap {}

// SAFETY: each block is aligned, lies inside the array, and is given out once.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let room = layout.size().saturating_add(layout.align());
        let claim = |used: usize| used.checked_add(room).filter(|&end| end <= HEAP_LEN);
        self.used.fetch_update(Relaxed, Relaxed, claim).map_or(ptr::null_mut(), |start| {
            let block = self.bytes.get().cast::<u8>().wrapping_add(start);
            block.map_addr(|address| address.next_multiple_of(layout.align()))
        })
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

/// Returns whether all went well.
#[unsafe(no_mangle)]
pub extern "C" fn firmware_main() -> bool {
    let result = boards::run(|| HEAP.used.store(HEAP_LEN, Relaxed));
    let _ = match &result {
        Ok(_) => writeln!(Console, "{} echoes with no std, and no heap after boot", boards::ECHOES),
        Err(error) => writeln!(Console, "{error}"),
    };
    result.is_ok()
}

/// The host's prebuilt `alloc` names this for unwinding, which never happens here.
#[unsafe(no_mangle)]
extern "C" fn rust_eh_personality() -> ! {
    board_halt()
}
