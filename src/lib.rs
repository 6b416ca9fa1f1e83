//! IP over InfiniBand in userspace: an IP stack on an InfiniBand port, with no kernel interface.
//!
//! [`Interface`] opens a port by its [`DeviceName`], joins the fabric and runs [`smoltcp`] on it.
//! The software fabric needs no hardware and no privilege:
//!
//! ```
#![doc = include_str!("../examples/ping.rs")]
//! ```
//!
//! The library starts no thread, and never prints, exits or installs a signal handler. It reports
//! changes of state through the [`log`] crate.
//!
//! # Features
//!
//! | Feature | Gives | Needs |
//! |---|---|---|
//! | `verbs` | Real adapters | libibverbs and libibumad; cmake and libclang to build |
//! | `cli` | The `ipoib` binary | Crates that a library has no use for |
//!
//! Both are on by default, so a program depends on this crate with `default-features = false`, and
//! with `features = ["verbs"]` unless the software fabric is enough.
//!
//! # Below the interface
//!
//! A [`Link`] on a [`Port`] carries Ethernet frames for a stack of your own. Without an operating
//! system, or for another adapter, depend on [`netstack`] alone.

#[doc(hidden)]
pub mod hosted;
mod interface;
mod memory;
mod port;
pub mod replay;
#[doc(hidden)]
pub mod soft;
#[cfg(feature = "verbs")]
mod verbs;

pub use interface::Interface;
pub use ipoib_netstack as netstack;
pub use ipoib_netstack::{Config, DownReason, Error, ErrorKind, Link, LinkState};
pub use memory::PoolMemory;
pub use port::{DeviceName, Port, PortOptions};
pub use smoltcp;

#[doc(hidden)]
pub mod capture;
