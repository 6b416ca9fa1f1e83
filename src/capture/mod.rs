//! Capture files: their containers, their link types, and InfiniBand's packet framing.
//!
//! It serves replay and the `ipoib` binary, and is not part of the stable API.

#![allow(missing_docs)]

#[cfg(feature = "cli")]
pub(crate) mod claim;
mod errors;
pub mod frame;
mod gzip;
pub mod infiniband;
mod input;
mod pcapng;
mod reader;
pub mod reassembly;
mod record;
#[cfg(feature = "cli")]
mod recorder;
#[cfg(feature = "cli")]
mod recording;
mod skip;
mod writer;

#[cfg(feature = "cli")]
pub(crate) use errors::unreadable;
pub use reader::Reader;
pub(crate) use record::u16_at;
pub use record::{LinkType, MAX_RECORD_LEN, Record};
#[cfg(feature = "cli")]
pub use recorder::{Backlog, Recorded, Recorder};
#[cfg(feature = "cli")]
pub use recording::RecordingFile;
pub use skip::Skip;
pub use writer::Writer;
