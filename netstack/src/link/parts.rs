//! The parts that the two pipelines borrow, and the steps that take more than one of them.

use alloc::vec::Vec;
use core::net::IpAddr;

use super::claims::Claims;
use super::duty::Succession;
use super::fabric::{Fabric, Joined, PeerId, can_be_peer};
use super::hosts::{Basis, Hosts, LAST_CALL, Listening, Newcomer};
use super::ids::{PartitionId, StationId};
use super::inbox::Inbox;
use super::policy::Policy;
use super::stack::ReportTicker;
use super::table::Cursor;
use super::transport::{Context, QueueId};
use crate::adapter::Adapter;
use crate::translate::dhcp::Dhcp;
use crate::translate::icmp;
use crate::{DropReason, Guid, LinkAddress, MacAddress};

/// The most MACs that one frame names: two in its header and two in ARP or ND.
const STATIONS_A_FRAME: usize = 4;

/// What DHCP client identifiers derive from. It stays when the port changes, and so do the leases.
#[derive(Clone, Copy)]
pub struct DhcpIdentity {
    pub guid: Guid,
    /// The caller chose it, so no heritage replaces it.
    pub is_fixed: bool,
}

pub struct Parts<A> {
    pub cx: Context<A>,
    pub fabric: Fabric,
    pub hosts: Hosts,
    pub claims: Claims,
    pub inbox: Inbox,
    pub dhcp: Dhcp,
    pub dhcp_identity: DhcpIdentity,
    pub succession: Succession,
    pub ticker: ReportTicker,
    pub policy: Policy,
    /// Holds a packet while it is acted on, which can touch the pool that it came in.
    pub report: Vec<u8>,
}

impl<A: Adapter> Parts<A> {
    /// Finds or admits a station that a packet from another speaks of.
    #[inline(always)]
    pub fn station_for(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
    ) -> Result<StationId, DropReason> {
        let known = self.hosts.find(partition, mac);
        known.map_or_else(|| self.admit(partition, mac, Newcomer::Mentioned), Ok)
    }

    /// Makes a station of a MAC that is none, if there is room or another gives way.
    #[cold]
    pub fn admit(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
        newcomer: Newcomer,
    ) -> Result<StationId, DropReason> {
        let (now, is_live) = (self.cx.now, self.policy.checks_sources);
        let is_looped = || mac == self.hosts.driver_mac() || self.fabric.stands_in(partition, mac);
        if mac.is_multicast() || (is_live && !mac.is_unicast()) {
            return Err(DropReason::BadSource);
        } else if is_live && is_looped() {
            self.hosts.warn_of_loop(mac);
            return Err(DropReason::BadSource);
        }
        let is_full = self.hosts.stations().room() == 0;
        if is_full || (is_live && self.fabric.lacks_queues(now)) {
            let Some(rival) = self.hosts.rival_of(mac, newcomer, now) else {
                return Err(if is_full { DropReason::StationLimit } else { DropReason::NoQueue });
            };
            self.remove_station(rival);
        }
        let station = self.hosts.admit(partition, mac, now).ok_or(DropReason::StationLimit)?;
        if is_live {
            self.queue_of(station).inspect_err(|_| self.hosts.remove(station))?;
        }
        Ok(station)
    }

    /// In a replay, removes old stations until all the MACs of one more frame fit, so that none is
    /// removed while that frame uses it. Nothing is lost, as a replay derives QPNs from MACs.
    #[inline(always)]
    pub fn make_room_for_a_frame(&mut self) {
        while self.policy.every_mac_is_a_station
            && let Some(victim) = self.hosts.victim(STATIONS_A_FRAME)
        {
            self.remove_station(victim);
        }
    }

    #[cold]
    pub fn remove_station(&mut self, station: StationId) {
        self.fabric.close_queue(&mut self.cx, station);
        self.hosts.remove(station);
        self.cx.counters.stations_removed += 1;
    }

    /// The station's queue pair, opened now if it has none.
    #[inline]
    pub fn queue_of(&mut self, station: StationId) -> Result<QueueId, DropReason> {
        if let Some(queue) = self.fabric.queue(station) {
            return Ok(queue);
        }
        let queue = self.fabric.open_queue(&mut self.cx, station, self.hosts.identity(station))?;
        self.hosts.got_queue(station, self.cx.now);
        Ok(queue)
    }

    pub fn replace_queue(&mut self, station: StationId) {
        self.fabric.close_queue(&mut self.cx, station);
        // The join's answer opens and attaches a queue if this fails, or takes the partition down.
        let _ = self.queue_of(station);
        self.fabric.join_broadcast(self.hosts.identity(station).0);
    }

    /// The station's link address: its QPN and the port's GID (RFC 4391 §9.1.1).
    pub fn address_of(&mut self, station: StationId) -> Result<LinkAddress, DropReason> {
        let queue = self.queue_of(station)?;
        Ok(LinkAddress::new(self.cx.transport.qpn(queue), self.cx.transport.port().gid))
    }

    /// Tells the hosts of a granted broadcast join.
    pub fn follow_join(&mut self, &Joined { partition, came_up, has_new_queue }: &Joined) {
        let now = self.cx.now;
        if has_new_queue {
            self.hosts.got_queue(self.hosts.homes()[partition.index()], now);
        }
        let mut all = Cursor::default();
        while let Some(station) = all.next(self.hosts.stations(), |it| it.partition == partition) {
            // A guest that gets none now tries again with its next frame.
            let _ = self.queue_of(station);
        }
        if came_up {
            self.hosts.came_up(partition, now);
            // Listeners get time to answer the query that follows.
            self.fabric.postpone_expiry(partition, now + LAST_CALL * 4);
        }
        self.settle();
    }

    /// Finds a peer or adds it.
    pub fn learn_peer(
        &mut self,
        partition: PartitionId,
        address: LinkAddress,
    ) -> Result<PeerId, DropReason> {
        let Self { cx, fabric, hosts, policy, .. } = self;
        if address.gid.is_multicast() || (!can_be_peer(address) && policy.checks_sources) {
            return Err(DropReason::BadSource);
        }
        let is_taken = |mac| !policy.every_mac_is_a_station && hosts.find(partition, mac).is_some();
        let reason =
            if fabric.is_standing_by() { DropReason::StandingBy } else { DropReason::BadSource };
        fabric.learn_peer(cx, partition, address, is_taken).ok_or(reason)
    }

    pub fn listen(&mut self, station: StationId, group: IpAddr, basis: Basis) {
        if let Some(listening) = self.hosts.listen(station, group, basis, self.cx.now) {
            let received = self.receive_group(station, listening);
            received.unwrap_or_else(|reason| _ = self.cx.counters.count_drop(reason));
        }
    }

    pub fn receive_group(
        &mut self,
        station: StationId,
        wanted: Listening,
    ) -> Result<(), DropReason> {
        let (partition, _) = self.hosts.identity(station);
        if !self.fabric.is_up(partition) {
            return Ok(());
        }
        self.fabric.listen(&mut self.cx, (partition, wanted.group), wanted.until, wanted.rank)
    }

    /// Another station, or another IP group with the same MGID, may still want a group that this
    /// one has left. A general query finds both.
    pub fn last_call(&mut self, station: StationId, group: IpAddr) {
        let ((partition, _), now) = (self.hosts.identity(station), self.cx.now);
        if self.fabric.move_expiry((partition, group), |until| until.min(now + LAST_CALL)) {
            self.hosts.query(now, false);
        }
    }

    /// An IPv6 address is asked for on its solicited-node group (RFC 4861 §7.2.1).
    pub fn hear_solicitations(&mut self, station: StationId, ip: IpAddr) {
        if let IpAddr::V6(ip) = ip {
            self.listen(station, icmp::solicited_node(ip).into(), Basis::Lease);
        }
    }

    /// Leaves the asking to another querier. smoltcp is kept polled only for the link's own queries.
    pub fn heard_querier(&mut self, partition: PartitionId, source: IpAddr) {
        if !self.ticker.is_smoltcp() {
            self.hosts.heard_querier(partition, source, self.cx.now);
        }
    }
}
