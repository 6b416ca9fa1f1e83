//! A port to an adapter of one's own, over static memory, on a board whose DMA is not coherent.
//!
//! Only this file uses `std`. Read `nic.rs` for the two traits, `cache.rs` for the cache's hooks, and
//! `boards.rs` for their use.
//!
//!     cargo run -p ipoib-netstack --example firmware --features conformance

extern crate alloc;

mod boards;
mod cache;
mod memory;
mod nic;
mod subnet;
mod trial;

fn main() -> Result<(), ipoib_netstack::Error> {
    trial::run(|line| println!("{line}"), || {})
}
