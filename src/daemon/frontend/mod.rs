//! The Ethernet side: where frames come from and go to.

mod change;
mod controls;
mod crew;
mod guests;
mod ioctl;
mod link_local;
mod offload;
mod open;
mod pump;
mod reader;
mod setup;
mod tap;
mod writer;

pub use change::Change;
pub use controls::{Appearance, Controls, Refusal};
#[cfg(feature = "vhost-user")]
pub use guests::Addressees;
pub use guests::{GuestPort, Guests};
pub use ioctl::reclaim;
pub use pump::Pump;
pub use setup::Setup;
pub use tap::{Tap, check_host, check_name, cut_carrier, find_bridge};
#[cfg(feature = "vhost-user")]
pub use writer::Writer;

/// The largest IP packet, behind its Ethernet and two VLAN headers.
pub const LONGEST_FRAME: usize = 14 + 8 + 40 + 65_535;

/// Of one interface, and so also the most workers.
pub const MOST_QUEUES: usize = 15;
