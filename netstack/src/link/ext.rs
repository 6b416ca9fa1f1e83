//! What the `ipoib` crate and the tests ask of a link beyond its public API.

use alloc::boxed::Box;
use core::net::IpAddr;

use smoltcp::time::Instant;

use super::fabric::Fabric;
use super::hosts::TRUSTED;
pub use super::hosts::{Guest, HostFacts, Neighbour, can_be_owned};
use super::parts::{DhcpIdentity, Parts};
use super::policy::Policy;
use super::transport::{Observer, Transport};
use super::{Lasting, Link, SendError, rx, tx};
use crate::adapter::{Adapter, Management};
use crate::heritage::Heritage;
use crate::translate::coalesce::Merging;
use crate::wire::virtio::Offload;
use crate::{
    Config, Counters, DownReason, DropReason, Error, Guid, LinkAddress, LinkState, MacAddress, Qpn,
};

/// The methods of a [`Link`] that are not part of its public API.
pub trait LinkExt<A>: Sized {
    /// A link that converts a capture: it originates nothing, and every MAC is a station.
    fn for_replay(adapter: A, config: Config, now: Instant) -> Result<Self, Error>;

    /// Drops the adapter and its pools, and keeps all that the next one needs, on whatever port.
    fn detach(self) -> Detached;

    /// All that another link needs in order to take this one's place, but for the counters.
    fn heritage(&self) -> Heritage;

    /// Leaves the work to another link. From now on it announces, asks and answers nothing, leaves
    /// no group, and delivers no multicast. It still delivers unicast that comes to its own queue
    /// pairs, and sends what is parked.
    fn stand_by(&mut self);

    /// Opens queue pairs, joins groups and finds paths for what another link has, at once or as
    /// the partitions come up. It can be repeated, and while the link stands by, stations that a
    /// later heritage lacks are dropped. It takes the other's MAC unless [`Config::mac`] differs, or
    /// [`Self::follow_host`] has been called since it began to stand by.
    fn inherit(&mut self, heritage: &Heritage);

    /// Whether all that was inherited is in place, or has been refused. The link may still be down.
    fn is_prepared(&self) -> bool;

    /// Ends standing by, and announces every station with the next poll. Multicast that has arrived
    /// since the last poll is delivered, so none is lost if that was before the other link stood by.
    fn take_duty(&mut self);

    /// For after [`Self::take_duty`], if the other link was down: guests may have left meanwhile,
    /// so each address is asked for before it is announced.
    fn doubt_addresses(&mut self);

    /// Adds the [hints](Heritage::hints) of a link that has crashed. Each address is asked for
    /// before it is announced, and is forgotten if its station does not answer.
    fn recall(&mut self, hints: &Heritage);

    /// Grows whenever a station claims an address that the hints did not have.
    fn addresses_learned(&self) -> u64;

    /// Adds another link's counts to this one's.
    fn add_counters(&mut self, counters: &Counters);

    /// Leaves zeros, so that counts can pass to another link and back.
    fn take_counters(&mut self) -> Counters;

    /// Sets the GUID that DHCP client identifiers derive from, whatever the port or a heritage has.
    fn identify_as(&mut self, guid: Guid);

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

    /// Stops announcing an address that a station has had.
    fn forget_address(&mut self, vlan: Option<u16>, ip: IpAddr);

    /// How many packets wait for a path or a join.
    fn parked(&self) -> usize;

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
    /// Returns how many slots the trays should have.
    fn audit(&self) -> Result<usize, &'static str>;
}

/// A link between two adapters.
pub struct Detached(Box<Between>);

struct Between {
    lasting: Lasting,
    /// As it was when the adapter went.
    heritage: Heritage,
    is_standing_by: bool,
}

impl Detached {
    /// Starts the way up on `adapter`. The stations keep their addresses, and are announced.
    pub fn attach<A: Adapter + Management>(
        mut self,
        adapter: A,
        now: Instant,
    ) -> Result<Link<A>, (Self, Error)> {
        let config = &mut self.0.lasting.config;
        // Transaction ids start from the seed, and late answers to the old ones may still arrive.
        config.seed = config.seed.wrapping_add(0x9e37_79b9);
        let transport = match Transport::new(adapter, config, Fabric::destination_capacity(config))
        {
            Ok(transport) => transport,
            Err(error) => return Err((self, error)),
        };
        let Between { lasting, heritage, is_standing_by } = *self.0;
        let mut link = Link::assemble(transport, lasting, now).started();
        link.parts.fabric.set_standing_by(is_standing_by);
        link.parts.inherit_predecessor(&heritage);
        link.parts.inherit_neighbours(&heritage);
        Ok(link)
    }

    /// As [`LinkExt::heritage`].
    pub fn heritage(&self) -> Heritage {
        let mut heritage = self.0.heritage.clone();
        heritage.identity.iter_mut().for_each(|identity| identity.mac = self.mac().into());
        heritage
    }

    /// As [`LinkExt::stand_by`].
    pub fn stand_by(&mut self) {
        self.0.is_standing_by = true;
    }

    /// As [`LinkExt::take_duty`]. The stations are announced once the next adapter is up.
    pub fn take_duty(&mut self) {
        self.0.is_standing_by = false;
    }

    /// As [`LinkExt::add_counters`].
    pub fn add_counters(&mut self, counters: &Counters) {
        self.0.lasting.counters.add(counters);
    }

    /// As [`LinkExt::take_counters`].
    pub fn take_counters(&mut self) -> Counters {
        core::mem::take(&mut self.0.lasting.counters)
    }

    /// As [`LinkExt::follow_host`].
    pub fn follow_host(&mut self, facts: &HostFacts) {
        let Lasting { config, hosts, .. } = &mut self.0.lasting;
        while let Some(station) = hosts.usurper(facts) {
            hosts.remove(station);
        }
        // What this starts is begun again when the link comes up, so the time does not matter.
        hosts.follow(facts, config, Instant::ZERO);
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.0.lasting.hosts.mac()
    }

    /// Traffic, and drops by reason, over all adapters so far.
    pub fn counters(&self) -> &Counters {
        &self.0.lasting.counters
    }

    /// Counts a frame that a front end dropped.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.0.lasting.counters.count_drop(reason);
    }
}

impl<A: Adapter + Management> LinkExt<A> for Link<A> {
    fn for_replay(adapter: A, config: Config, now: Instant) -> Result<Self, Error> {
        Self::with_policy(adapter, config, Policy::REPLAY, now)
    }

    fn detach(mut self) -> Detached {
        self.stop(&LinkState::Down(DownReason::Joining));
        // Nobody knows when it will be read, so no claim in it passes for a recent one.
        let mut heritage = self.bequeath(self.parts.cx.now + TRUSTED);
        heritage.port.iter_mut().for_each(|port| port.is_closed = true);
        let is_standing_by = self.parts.fabric.is_standing_by();
        let Parts { mut cx, hosts, inbox, dhcp, dhcp_identity, policy, .. } = *self.parts;
        // Until the probe has passed, the only sends are its own.
        let sends = self.probe.result().map_or(0, |_| cx.transport.unfinished_sends());
        cx.counters
            .count_drops(DropReason::LinkDown, sends + self.tokens.written.len() + inbox.len());
        let (config, counters) = (self.config, cx.counters);
        let lasting = Lasting { config, policy, hosts, dhcp, dhcp_identity, counters };
        Detached(Box::new(Between { lasting, heritage, is_standing_by }))
    }

    fn heritage(&self) -> Heritage {
        self.bequeath(self.parts.cx.now)
    }

    fn stand_by(&mut self) {
        self.begin_standing_by();
    }

    fn inherit(&mut self, heritage: &Heritage) {
        self.take_heritage(heritage);
    }

    fn is_prepared(&self) -> bool {
        self.has_settled()
    }

    fn take_duty(&mut self) {
        self.end_standing_by();
    }

    fn doubt_addresses(&mut self) {
        self.parts.hosts.doubt_addresses(self.parts.cx.now);
    }

    fn recall(&mut self, hints: &Heritage) {
        self.take_hints(hints);
    }

    #[inline]
    fn addresses_learned(&self) -> u64 {
        self.parts.hosts.addresses_learned()
    }

    fn add_counters(&mut self, counters: &Counters) {
        self.parts.cx.counters.add(counters);
    }

    fn take_counters(&mut self) -> Counters {
        core::mem::take(&mut self.parts.cx.counters)
    }

    fn identify_as(&mut self, guid: Guid) {
        self.parts.dhcp_identity = DhcpIdentity { guid, is_fixed: true };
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
        let Parts { cx, policy, .. } = &*self.parts;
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
        let Parts { cx, inbox, .. } = &mut *self.parts;
        let is_lost = inbox.read_merged(cx.transport.receive_pool_mut(), merging, write);
        if is_lost == Some(true) {
            cx.counters.count_drop(DropReason::HostRefused);
        }
        is_lost.is_some()
    }

    fn forget_address(&mut self, vlan: Option<u16>, ip: IpAddr) {
        let Parts { fabric, hosts, .. } = &mut *self.parts;
        if let Some(partition) = fabric.partition_tagged(vlan)
            && let Some(station) = hosts.owner((partition, ip))
        {
            hosts.release_address((partition, ip), station);
        }
    }

    fn parked(&self) -> usize {
        self.parts.fabric.parked_slots().len()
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
        self.parts.succession.told.by_kernel = true;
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
        self.parts.cx.transport.set_observer(Some(observer));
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

    fn audit(&self) -> Result<usize, &'static str> {
        let Parts { cx, fabric, inbox, .. } = &*self.parts;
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
        cx.transport.audit(queues + probing, handles + probing)?;
        Ok(cx.transport.send_pool().lent() + cx.transport.receive_pool().lent())
    }
}
