//! IP over InfiniBand in userspace.

#[doc(hidden)]
pub mod hosted;
mod memory;
mod port;
#[doc(hidden)]
pub mod soft;
#[cfg(feature = "verbs")]
mod verbs;

pub use ipoib_netstack::{Error, ErrorKind};
pub use memory::PoolMemory;
pub use port::{DeviceName, Port, PortOptions};

#[doc(hidden)]
pub mod capture;
