//! IP over InfiniBand in userspace.

mod memory;

pub use ipoib_netstack::{Error, ErrorKind};
pub use memory::PoolMemory;

#[doc(hidden)]
pub mod capture;
