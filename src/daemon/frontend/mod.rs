//! The Ethernet side: where frames come from and go to.

mod ioctl;
mod pump;
mod tap;

pub use pump::Pump;
pub use tap::{Tap, check_host, deleted};
