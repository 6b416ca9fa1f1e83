//! The Ethernet side: where frames come from and go to.

mod ioctl;
mod pump;
mod tap;

pub use pump::{Pump, deleted};
pub use tap::{Tap, TapOptions, ensure_name_is_free};
