//! One process hands the interface to the next, with no packet lost: `up --takeover` and `reload`.
//!
//! The successor makes everything ready before the predecessor gives anything up, and the
//! predecessor can take its work back until its farewell. `docs/upgrading.md` has the whole exchange.

pub mod anchor;
mod channel;
mod door;
mod message;
mod predecessor;
mod renewal;
pub mod request;
pub mod starter;
mod successor;

pub use channel::Descriptors;
pub use door::Door;
pub use message::{Descriptor, Farewell, Offer};
pub use predecessor::Departure;
pub use renewal::Renewal;
pub use successor::Takeover;
