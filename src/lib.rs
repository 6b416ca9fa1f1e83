//! IP over InfiniBand in userspace.

mod memory;
#[doc(hidden)]
pub mod soft;

pub use ipoib_netstack::{Error, ErrorKind};
pub use memory::PoolMemory;

#[doc(hidden)]
pub mod capture;
