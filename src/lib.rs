//! IP over InfiniBand in userspace: an IP stack on an InfiniBand port, with no kernel interface.
//!
//! [`Interface`] opens a port by its [`DeviceName`], joins the fabric and runs [`smoltcp`] on it.
//! This answers ping and echoes UDP. On the software fabric it needs no hardware and no privilege.
//!
//! ```no_run
//! use ipoib::Interface;
//! use ipoib::smoltcp::{iface::SocketSet, socket::udp};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let mut interface = Interface::open(&"soft".parse()?)?; // or "mlx5_0:1"
//! interface.add_address([192, 0, 2, 1], 24)?;
//!
//! let buffer = || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 16], vec![0; 65536]);
//! let mut sockets = SocketSet::new(vec![]);
//! let echo = sockets.add(udp::Socket::new(buffer(), buffer()));
//! sockets.get_mut::<udp::Socket>(echo).bind(7)?;
//!
//! let mut payload = [0; 65536];
//! loop {
//!     interface.poll(&mut sockets)?;
//!     let socket = sockets.get_mut::<udp::Socket>(echo);
//!     while let Ok((len, sender)) = socket.recv_slice(&mut payload) {
//!         let _ = socket.send_slice(&payload[..len], sender); // A full buffer drops the echo.
//!     }
//!     interface.wait(&sockets, None)?;
//! }
//! # }
//! ```
//!
//! Apart from `run_command_line`, the library starts no thread, and never prints, exits or installs
//! a signal handler. It reports changes of state through the [`log`] crate.
//!
//! # Features
//!
//! | Feature | Gives | Needs |
//! |---|---|---|
//! | `verbs` | Real adapters | libibverbs; cmake and libclang to build |
//! | `replay` | The module `replay`, which runs capture files through a link | Crates that read them |
//! | `testing` | The module `testing`: a subnet on a manual clock, for your own tests; `replay` | The same |
//! | `tokio` | The module `net`: listeners, streams and UDP sockets | tokio |
//! | `cli` | The `ipoib` binary, which is `run_command_line`; `replay` | Crates that a library has no use for |
//! | `vhost-user` | `ipoib up --vhost-user`; `cli` | rust-vmm's crates |
//!
//! All are on by default, so a program depends on this crate with `default-features = false`, and
//! with `features = ["verbs"]` unless the software fabric is enough.
//!
//! # Below the interface
//!
//! A [`Link`] on a [`Port`] carries Ethernet frames for a stack of your own. Without an operating
//! system, or for another adapter, depend on [`netstack`] alone.

#[cfg(feature = "replay")]
mod capture;
#[cfg(feature = "cli")]
mod cli;
mod credentials;
#[cfg(feature = "cli")]
mod daemon;
#[cfg(feature = "cli")]
mod demo;
#[cfg(feature = "cli")]
mod doctor;
mod interface;
mod memory;
// A module named tokio would hide that crate from a program that imports `ipoib::*`.
#[cfg(feature = "tokio")]
pub mod net;
mod os_error;
mod port;
#[cfg(feature = "replay")]
pub mod replay;
mod runtime;
#[doc(hidden)]
pub mod soft;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(feature = "cli")]
mod usage;
#[cfg(feature = "verbs")]
mod verbs;

#[cfg(feature = "cli")]
pub use cli::run_command_line;
pub use interface::Interface;
pub use ipoib_netstack as netstack;
pub use ipoib_netstack::{Config, DownReason, Error, ErrorKind, Fault, Link, LinkState};
pub use memory::PoolMemory;
pub use port::{DeviceName, Port, PortOptions};
pub use smoltcp;

/// What this repository's tests, benchmarks and fuzzers need. It may change in any release.
#[doc(hidden)]
pub mod internal {
    #[cfg(feature = "replay")]
    pub use crate::replay::convert::{Format, convert};
    pub use crate::runtime::Runtime;

    /// Reading and writing capture files.
    #[cfg(feature = "replay")]
    pub mod capture {
        pub use crate::capture::*;
    }
}

#[cfg(all(doctest, feature = "tokio"))]
#[doc = include_str!("../docs/embedding.md")]
struct EmbeddingGuide;

#[cfg(doctest)]
#[doc = include_str!("../docs/porting.md")]
struct PortingGuide;

#[cfg(all(doctest, feature = "testing"))]
#[doc = include_str!("../docs/test-bench.md")]
struct TestBenchGuide;
