//! The library as an appliance uses it: smoltcp on a link, with and without an operating system.

extern crate alloc;

mod device;
mod footprint;
mod heap;
mod interface;
mod promise;
mod sockets;
mod steady_state;
mod wrapped;

// The firmware example's adapter, whose memory is static and which allocates nothing a packet.
#[path = "../../netstack/examples/firmware/memory.rs"]
mod memory;
#[path = "../../netstack/examples/firmware/nic.rs"]
mod nic;
#[path = "../../netstack/examples/firmware/subnet.rs"]
mod subnet;
