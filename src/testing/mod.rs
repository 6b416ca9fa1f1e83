//! A subnet for your own tests: in one thread, on a manual clock, with no root and no hardware.
//!
//! A [`TestPort`] has a [`DeviceName`](crate::DeviceName), so the [`Interface`](crate::Interface) or
//! [`Link`](crate::Link) that a program ships opens it as it would open `mlx5_0:1`. The same calls
//! give the same packets at the same times on every run.
//!
//! This module needs the feature `testing`.
//!
//! ```
//! use std::{fs::File, time::Duration};
//!
//! use ipoib::testing::{PlayOptions, Subnet};
//! use ipoib::{Interface, smoltcp::iface::SocketSet};
//!
//! let subnet = Subnet::new();
//! let port = subnet.add_port();
//! let (mut node, mut sockets) = (Interface::open(&port.device())?, SocketSet::new(vec![]));
//! node.add_address([10, 0, 0, 2], 24)?;
//!
//! let capture = File::open("pcaps/lab/arp-path-ping4.wire.pcap")?;
//! let played = subnet.play(capture, &PlayOptions::default(), || node.poll(&mut sockets))?;
//! assert!(played.answered["icmp"] > 0);
//!
//! port.pull_cable();
//! subnet.run(Duration::from_secs(60), || node.poll(&mut sockets))?;
//! assert!(!node.state().is_up());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod packets;
mod port;
mod subnet;

pub use self::packets::{Packet, write_pcap};
pub use self::port::{DmaFault, TestPort};
pub use self::subnet::Subnet;
pub use crate::replay::live::{PlayOptions, Played};
