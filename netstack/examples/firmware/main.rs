//! A port to an adapter of one's own, over static memory, as firmware would have it.
//!
//! Only this file uses `std`. Read `nic.rs` for the two traits, and `boards.rs` for their use.
//!
//!     cargo run -p ipoib-netstack --example firmware --features conformance

extern crate alloc;

mod boards;
mod memory;
mod nic;
mod subnet;

use std::process::ExitCode;

use ipoib_netstack::{Error, conformance};

use self::memory::DmaMemory;
use self::nic::Nic;
use self::subnet::Subnet;

/// The suite asks for more than the smallest link does.
static TEST_DMA: DmaMemory<{ 2 * 132 * 1024 }> = DmaMemory::new();

fn main() -> Result<ExitCode, Error> {
    let subnet = Subnet::new();
    // This adapter has finished when a call returns, so there is nothing to wait for.
    let report = conformance::run(|| Ok(Nic::new(TEST_DMA.take()?, &subnet, 0)), || {});
    println!("{report}");
    if !report.passed() {
        return Ok(ExitCode::FAILURE);
    }
    let counters = boards::run(|| println!("Both boards have joined the broadcast group."))?;
    println!(
        "{} full-sized datagrams came back intact. The client sent {} packets and received {}.",
        boards::ECHOES,
        counters.sent_packets,
        counters.received_packets
    );
    Ok(ExitCode::SUCCESS)
}
