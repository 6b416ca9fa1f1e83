//! What the `ipoib` crate and the tests ask of a link beyond its public API.

use alloc::boxed::Box;

use smoltcp::time::Instant;

use super::{Config, Link, Observer, SendError};
use crate::adapter::{Adapter, Management};
use crate::translate::coalesce::Merging;
use crate::wire::virtio::Offload;
use crate::{Counters, DropReason, Error, LinkAddress, MacAddress, Qpn};

/// The methods of a [`Link`] that are not part of its public API.
pub trait LinkExt<A>: Sized {
    /// A link that converts a capture: it originates nothing, and every MAC is a station.
    fn for_replay(adapter: A, config: Config, now: Instant) -> Result<Self, Error>;

    /// Drops the adapter and its pools, and keeps the stations and the counters for the next.
    fn detach(self) -> Detached;

    /// Polls, and returns why the last datagram that arrived was dropped, if one was.
    fn poll_arrivals(&mut self, now: Instant) -> Result<(), DropReason>;

    /// Sends a frame that a TAP has left to be segmented or checksummed. After [`SendError::Busy`],
    /// call it again with the same `next_piece`, which is 0 for a new frame and again once it is done.
    fn send_offloaded(
        &mut self,
        frame: &[u8],
        offload: &Offload,
        next_piece: &mut usize,
    ) -> Result<(), SendError>;

    /// Lends the next frame in parts, with as many segments merged into it as have valid
    /// checksums and follow in order. `write` returns whether the host took it.
    fn receive_coalesced(
        &mut self,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> bool;

    /// Counts a frame that a front end dropped before the link saw it.
    fn count_drop(&mut self, reason: DropReason);

    /// Sets whether IPv6 announcements of the link's own addresses say that it is a router.
    fn set_router(&mut self, is_router: bool);

    /// Asks the stations now which groups they listen to.
    fn query_listeners(&mut self);

    /// Shows every datagram and MAD to `observer`, for a capture. It ends with the adapter.
    fn observe(&mut self, observer: Observer);

    /// The MAC that stands for a link address.
    fn mac_of_address(
        &mut self,
        vlan: Option<u16>,
        address: LinkAddress,
    ) -> Result<MacAddress, DropReason>;

    /// The queue pair on which a datagram must arrive to be framed for `mac`.
    fn open_station(&mut self, vlan: Option<u16>, mac: MacAddress) -> Result<Qpn, DropReason>;

    /// Checks that each slot has exactly one owner, and that what sends keep alive adds up.
    fn audit(&self) -> Result<(), &'static str>;
}

/// A link between two adapters.
pub struct Detached(Box<(Config, Counters)>);

impl Detached {
    /// Starts the way up on `adapter`. The stations keep their addresses, and are announced.
    pub fn attach<A: Adapter + Management>(
        self,
        adapter: A,
        now: Instant,
    ) -> Result<Link<A>, (Self, Error)> {
        match Link::new(adapter, self.0.0.clone(), now) {
            Ok(link) => Ok(Link { counters: self.0.1, ..link }),
            Err(error) => Err((self, error)),
        }
    }

    /// Traffic, and drops by reason, over all adapters so far.
    pub fn counters(&self) -> &Counters {
        &self.0.1
    }

    /// Counts a frame that a front end dropped.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.0.1.count_drop(reason);
    }
}

impl<A: Adapter + Management> LinkExt<A> for Link<A> {
    fn for_replay(adapter: A, config: Config, now: Instant) -> Result<Self, Error> {
        Self::new(adapter, Config { replaying: true, ..config }, now)
    }

    fn detach(self) -> Detached {
        Detached(Box::new((Config { mac: Some(self.mac), ..self.config }, self.counters)))
    }

    fn poll_arrivals(&mut self, now: Instant) -> Result<(), DropReason> {
        let before = self.counters.clone();
        self.poll(now);
        let risen = self.counters.drops().find(|&(reason, count)| count > before.dropped(reason));
        risen.map_or(Ok(()), |(reason, _)| Err(reason))
    }

    fn send_offloaded(
        &mut self,
        frame: &[u8],
        offload: &Offload,
        next_piece: &mut usize,
    ) -> Result<(), SendError> {
        Link::send_offloaded(self, frame, offload, next_piece)
    }

    fn receive_coalesced(
        &mut self,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> bool {
        Link::receive_coalesced(self, merging, write)
    }

    fn count_drop(&mut self, reason: DropReason) {
        self.counters.count_drop(reason);
    }

    fn set_router(&mut self, is_router: bool) {
        Link::set_router(self, is_router);
    }

    fn query_listeners(&mut self) {
        Link::query_listeners(self);
    }

    fn observe(&mut self, observer: Observer) {
        Link::observe(self, observer);
    }

    fn mac_of_address(
        &mut self,
        vlan: Option<u16>,
        address: LinkAddress,
    ) -> Result<MacAddress, DropReason> {
        Link::mac_of_address(self, vlan, address)
    }

    fn open_station(&mut self, vlan: Option<u16>, mac: MacAddress) -> Result<Qpn, DropReason> {
        Link::open_station(self, vlan, mac)
    }

    fn audit(&self) -> Result<(), &'static str> {
        Link::audit(self)
    }
}
