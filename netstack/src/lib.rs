//! IP over InfiniBand (RFC 4391) with no operating system, I/O or clock.
//!
//! A [`Link`] owns an adapter, joins the fabric and is a [`smoltcp`] device. To port it, implement
//! [`adapter::Adapter`] and [`adapter::Management`], as the `firmware` example does. On Linux, the
//! `ipoib` crate has done that already.
//!
//! The crate needs `alloc`, but a link allocates only when it is made and to describe a failure.
//! [`Config::smallest`] fits in 128 KiB, pools included.
//!
//! The feature `conformance` adds the module of that name, which checks a port against the contract.
//! The feature `serde` lets [`Counters`] be serialised, by name. The feature `std` gives an [`Error`]
//! its source, and converts it to an `io::Error`.
#![cfg_attr(not(test), no_std)]

extern crate alloc;
#[cfg(all(feature = "std", not(test)))]
extern crate std;

mod address;
#[cfg(feature = "conformance")]
pub mod conformance;
mod counters;
mod dma;
mod error;
mod heritage;
#[doc(hidden)]
pub mod internal;
mod link;
pub mod report;
mod translate;
mod wire;

pub use address::{Gid, Guid, Lid, LinkAddress, MacAddress, Mtu, PKey, QKey, Qpn, Rate};
pub use counters::{Counters, DropReason};
pub use error::{Error, ErrorKind, Fault};
pub use link::config::{Config, Vlan};
pub use link::smoltcp::{RxToken, TxToken};
pub use link::state::{DownReason, LinkState};
pub use link::{Link, SendError};
pub use smoltcp;
pub use translate::dhcp::ClientId;

/// What a port to a new adapter implements.
pub mod adapter {
    pub use crate::dma::attributes::{Event, GlobalRoute, Path, PortInfo, PortState, QueueConfig};
    pub use crate::dma::cache::Cache;
    pub use crate::dma::contract::{Adapter, MAD_LEN, Management};
    pub use crate::dma::region::{DeviceAddress, LKey, Region, Regions};
    pub use crate::dma::work::{
        AddressHandle, Buffer, Completion, ReceiveRequest, Received, SendRequest, WorkError, WorkId,
    };
}
