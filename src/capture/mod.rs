//! Capture files: their containers, their link types, and InfiniBand's packet framing.
//!
//! It serves replay and the `ipoib` binary, and is not part of the stable API.

#![allow(missing_docs)]

mod errors;
pub mod frame;
pub mod infiniband;
mod input;
mod pcapng;
mod reader;
pub mod reassembly;
mod record;
#[cfg(feature = "cli")]
mod recorder;
mod skip;
mod writer;

pub use reader::Reader;
pub(crate) use record::u16_at;
pub use record::{LinkType, MAX_RECORD_LEN, Record};
#[cfg(feature = "cli")]
pub use recorder::{Recorded, Recorder};
pub use skip::Skip;
pub use writer::Writer;
