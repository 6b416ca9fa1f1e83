//! For a second front end beside the TAP, whose frames lie in memory that cannot be borrowed.

use super::inbox::Inbox;
pub use super::inbox::Recipients;
pub use super::tx::Burst;
use super::{Link, SendError, tx};
use crate::MacAddress;
use crate::adapter::{Adapter, Management};
use crate::wire::virtio::Offload;

/// Where the link knows a MAC to be.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Whereabouts {
    /// A peer's, or the one that the link asks its questions from.
    Fabric,
    /// The host's own, or behind the host's bridge.
    Host,
    /// Another station's.
    Ethernet,
    /// Nobody's, or one that has been forgotten.
    Unknown,
}

/// Holds frames during [`SideDoor::sift`], and none before or after.
pub struct Sieve(Inbox);

impl Sieve {
    /// For links with this many receive slots.
    pub fn new(receive_slots: usize) -> Self {
        Self(Inbox::new(receive_slots))
    }
}

/// What a [`Link`] does for such a front end.
pub trait SideDoor {
    /// For frames with this tag.
    fn whereabouts(&self, vlan: Option<u16>, mac: MacAddress) -> Whereabouts;

    /// The source of the frames that the link writes itself.
    fn driver_mac(&self) -> MacAddress;

    /// As [`LinkExt::send_offloaded`](crate::internal::LinkExt::send_offloaded), for a frame that
    /// `fetch` copies straight into slots, from the offset that it is given. `outline` is as long as
    /// the frame and has its Ethernet header. It is kept, with `next_piece`, while the link is busy.
    ///
    /// `None` unless the frame is IP from a station to a peer, and fits the MTU or is TCP to be cut.
    fn send_fetched(
        &mut self,
        burst: &mut Burst,
        outline: &mut [u8],
        offload: &Offload,
        next_piece: &mut usize,
        fetch: impl Fn(usize, &mut [u8]),
    ) -> Option<Result<(), SendError>>;

    /// Offers each frame that has arrived since the last time, and keeps those that nobody claims.
    /// Returns whether there were any.
    fn sift(&mut self, sieve: &mut Sieve, recipients: &mut impl Recipients) -> bool;
}

impl<A: Adapter + Management> SideDoor for Link<A> {
    fn whereabouts(&self, vlan: Option<u16>, mac: MacAddress) -> Whereabouts {
        let (fabric, hosts) = (&self.parts.fabric, &self.parts.hosts);
        match fabric.partition_tagged(vlan) {
            _ if mac == hosts.mac() || hosts.is_bridged(mac) => Whereabouts::Host,
            _ if mac == hosts.driver_mac() => Whereabouts::Fabric,
            Some(id) if fabric.peers().find(id, mac).is_some() => Whereabouts::Fabric,
            Some(id) if hosts.find(id, mac).is_some() => Whereabouts::Ethernet,
            _ => Whereabouts::Unknown,
        }
    }

    fn driver_mac(&self) -> MacAddress {
        self.parts.hosts.driver_mac()
    }

    #[inline(always)]
    fn send_fetched(
        &mut self,
        burst: &mut Burst,
        outline: &mut [u8],
        offload: &Offload,
        next_piece: &mut usize,
        fetch: impl Fn(usize, &mut [u8]),
    ) -> Option<Result<(), SendError>> {
        let result = tx::send_fetched(&mut self.parts, burst, outline, offload, next_piece, fetch)?;
        Some(self.after_send(result))
    }

    #[inline]
    fn sift(&mut self, sieve: &mut Sieve, recipients: &mut impl Recipients) -> bool {
        let parts = &mut *self.parts;
        parts.inbox.sift(&mut sieve.0, parts.cx.transport.receive_pool_mut(), recipients)
    }
}
