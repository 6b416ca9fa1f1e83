//! The firmware example, with no operating system, and with no heap once its boards have booted.
#![no_std]
#![no_main]

extern crate alloc;

mod board;
#[path = "../netstack/examples/firmware/boards.rs"]
mod boards;
#[path = "../netstack/examples/firmware/cache.rs"]
mod cache;
#[path = "../netstack/examples/firmware/memory.rs"]
mod memory;
#[path = "../netstack/examples/firmware/nic.rs"]
mod nic;
#[path = "../netstack/examples/firmware/subnet.rs"]
mod subnet;
#[path = "../netstack/examples/firmware/trial.rs"]
mod trial;

#[board::entry]
fn main() -> ! {
    board::run(|| trial::run(|line| semihosting::println!("{line}"), board::close_heap))
}
