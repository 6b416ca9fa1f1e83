//! Trays: batches of slots on loan to another thread, which does the copies and checksums.
//!
//! The link fills a tray and empties it. In between, whoever has the tray needs nothing of the link.

mod receive;
mod send;

pub use self::receive::ReceiveTray;
pub use self::send::{SendTray, Unwritten};
use super::Link;
use crate::adapter::{Adapter, Management};
use crate::dma::loan::PoolsId;

/// What a [`Link`] does for those who keep trays.
pub trait Lender {
    /// What a [`Pledge`](crate::internal::Pledge) for this link names.
    fn pools_id(&self) -> PoolsId;

    /// Whether trays should be out. The DMA probe needs a slot that has failed to be at hand.
    fn lends(&self) -> bool;

    /// Each partition's. A tray goes by those of when it was filled, so a change calls them all in.
    fn mtus(&self) -> impl Iterator<Item = usize>;
}

impl<A: Adapter + Management> Lender for Link<A> {
    fn pools_id(&self) -> PoolsId {
        self.parts.cx.transport.pools_id()
    }

    fn lends(&self) -> bool {
        self.state().is_up() && self.health.suspect().is_none()
    }

    fn mtus(&self) -> impl Iterator<Item = usize> {
        self.parts.fabric.partitions().iter().map(|partition| partition.mtu)
    }
}
