//! IP over InfiniBand in userspace.

pub use ipoib_netstack::{Error, ErrorKind};
