//! What the `ipoib` crate and the tests ask of a link beyond its public API.

use alloc::boxed::Box;

use smoltcp::time::Instant;

use super::fabric::Fabric;
pub use super::hosts::{Guest, HostFacts};
use super::parts::Parts;
use super::policy::Policy;
use super::transport::{Observer, Transport};
use super::{Lasting, Link, SendError, rx, tx};
use crate::adapter::{Adapter, Management};
use crate::translate::coalesce::Merging;
use crate::wire::virtio::Offload;
use crate::{
    Config, Counters, DownReason, DropReason, Error, LinkAddress, LinkState, MacAddress, Qpn,
};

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
    /// checksums and follow in order. `write` returns whether the host took it. The segments
    /// of a refused frame stay, and are lent one by one.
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

    /// Follows what the kernel knows. Call it whenever any of that changes.
    fn follow_host(&mut self, facts: &HostFacts);

    /// Sets [`Config::leave_groups`].
    fn set_leaves_groups(&mut self, leaves: bool);

    /// Ends the port's send-only memberships before an exit and, `as_listener`, its full ones. The
    /// link joins nothing from then on. Poll it while [`Self::is_leaving`].
    fn leave_groups(&mut self, as_listener: bool);

    /// Whether a leave is still unanswered.
    fn is_leaving(&self) -> bool;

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
pub struct Detached(Box<Lasting>);

impl Detached {
    /// Starts the way up on `adapter`. The stations keep their addresses, and are announced.
    pub fn attach<A: Adapter + Management>(
        self,
        adapter: A,
        now: Instant,
    ) -> Result<Link<A>, (Self, Error)> {
        let mut lasting = self.0;
        // Transaction ids start from the seed, and late answers to the old ones may still arrive.
        lasting.config.seed = lasting.config.seed.wrapping_add(0x9e37_79b9);
        let handles = Fabric::destination_capacity(&lasting.config);
        match Transport::new(adapter, &lasting.config, handles) {
            Ok(transport) => Ok(Link::assemble(transport, *lasting, now)),
            Err(error) => Err((Self(lasting), error)),
        }
    }

    /// As [`LinkExt::follow_host`].
    pub fn follow_host(&mut self, facts: &HostFacts) {
        let Lasting { config, hosts, .. } = &mut *self.0;
        while let Some(station) = hosts.usurper(facts) {
            hosts.remove(station);
        }
        // What this starts is begun again when the link comes up, so the time does not matter.
        hosts.follow(facts, config, Instant::ZERO);
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.0.hosts.mac()
    }

    /// Traffic, and drops by reason, over all adapters so far.
    pub fn counters(&self) -> &Counters {
        &self.0.counters
    }

    /// Counts a frame that a front end dropped.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.0.counters.count_drop(reason);
    }
}

impl<A: Adapter + Management> LinkExt<A> for Link<A> {
    fn for_replay(adapter: A, config: Config, now: Instant) -> Result<Self, Error> {
        Self::with_policy(adapter, config, Policy::REPLAY, now)
    }

    fn detach(mut self) -> Detached {
        self.stop(&LinkState::Down(DownReason::Joining));
        let Parts { mut cx, hosts, inbox, dhcp, policy, .. } = self.parts;
        // Until the probe has passed, the only sends are its own.
        let sends = self.probe.result().map_or(0, |_| cx.transport.unfinished_sends());
        cx.counters
            .count_drops(DropReason::LinkDown, sends + self.tokens.written.len() + inbox.len());
        let (config, counters) = (self.config, cx.counters);
        Detached(Box::new(Lasting { config, policy, hosts, dhcp, counters }))
    }

    fn poll_arrivals(&mut self, now: Instant) -> Result<(), DropReason> {
        self.advance(now).dropped.map_or(Ok(()), Err)
    }

    fn send_offloaded(
        &mut self,
        frame: &[u8],
        offload: &Offload,
        next_piece: &mut usize,
    ) -> Result<(), SendError> {
        let Parts { cx, policy, .. } = &self.parts;
        if cx.transport.unfinished_sends() >= policy.send_window && self.state().is_up() {
            return Err(SendError::Busy);
        }
        let result = tx::send(&mut self.parts, frame, offload, Some(next_piece));
        if result != Err(SendError::Busy) {
            *next_piece = 0;
        }
        self.after_send(result)
    }

    fn receive_coalesced(
        &mut self,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> bool {
        let Parts { cx, inbox, .. } = &mut self.parts;
        let is_lost = inbox.read_merged(cx.transport.receive_pool_mut(), merging, write);
        if is_lost == Some(true) {
            cx.counters.count_drop(DropReason::HostRefused);
        }
        is_lost.is_some()
    }

    fn count_drop(&mut self, reason: DropReason) {
        self.parts.cx.counters.count_drop(reason);
    }

    fn set_router(&mut self, is_router: bool) {
        let hosts = &mut self.parts.hosts;
        hosts.set_router(hosts.homes()[0], is_router);
    }

    fn query_listeners(&mut self) {
        self.parts.hosts.query(self.parts.cx.now, true);
    }

    fn follow_host(&mut self, facts: &HostFacts) {
        while let Some(station) = self.parts.hosts.usurper(facts) {
            self.parts.remove_station(station);
        }
        self.parts.hosts.follow(facts, &self.config, self.parts.cx.now);
    }

    fn set_leaves_groups(&mut self, leaves: bool) {
        self.config.leave_groups = leaves;
        self.parts.fabric.set_leaves_groups(leaves);
    }

    fn leave_groups(&mut self, as_listener: bool) {
        self.parts.fabric.leave_all(as_listener);
    }

    fn is_leaving(&self) -> bool {
        self.parts.fabric.is_leaving()
    }

    fn observe(&mut self, observer: Observer) {
        self.parts.cx.transport.set_observer(observer);
    }

    fn mac_of_address(
        &mut self,
        vlan: Option<u16>,
        address: LinkAddress,
    ) -> Result<MacAddress, DropReason> {
        let partition = self.parts.fabric.partition_for(vlan)?;
        rx::mac_for(&mut self.parts, partition, address).ok_or(DropReason::BadSource)
    }

    fn open_station(&mut self, vlan: Option<u16>, mac: MacAddress) -> Result<Qpn, DropReason> {
        let partition = self.parts.fabric.partition_for(vlan)?;
        self.parts.make_room_for_a_frame();
        let station = self.parts.station_for(partition, mac)?;
        Ok(self.parts.address_of(station)?.qpn)
    }

    fn audit(&self) -> Result<(), &'static str> {
        let Parts { cx, fabric, inbox, .. } = &self.parts;
        let sending =
            self.tokens.written.iter().map(|frame| &frame.slot).chain(fabric.parked_slots());
        if !cx.transport.send_pool().accounts_for(sending) {
            return Err("a send slot has no owner, or two");
        }
        let receiving = inbox.frames().chain(&self.tokens.lent).map(|frame| &frame.slot);
        if !cx.transport.receive_pool().accounts_for(receiving) {
            return Err("a receive slot has no owner, or two");
        }
        let ((queues, handles), probing) = (fabric.audit()?, usize::from(self.probe.is_running()));
        cx.transport.audit(queues + probing, handles + probing)
    }
}
