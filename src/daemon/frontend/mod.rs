//! The Ethernet side: where frames come from and go to.

mod controls;
mod ioctl;
mod pump;
mod tap;

pub use controls::{Appearance, Controls};
pub use pump::Pump;
pub use tap::{Tap, check_host, deleted};
