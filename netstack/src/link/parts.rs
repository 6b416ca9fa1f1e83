//! The parts that the two pipelines borrow, and the steps that take more than one of them.

use alloc::vec::Vec;
use core::net::IpAddr;

use super::fabric::{Fabric, Joined, PeerId};
use super::hosts::{Hosts, LAST_CALL, MEMBERSHIP};
use super::ids::{PartitionId, StationId};
use super::inbox::Inbox;
use super::policy::Policy;
use super::stack::ReportTicker;
use super::table::Cursor;
use super::transport::{Context, QueueId};
use crate::adapter::Adapter;
use crate::translate::dhcp::Dhcp;
use crate::translate::icmp;
use crate::{DropReason, LinkAddress, MacAddress, Qpn};

/// The most MACs that one frame names: two in its header and two in ARP or ND.
const STATIONS_A_FRAME: usize = 4;

pub struct Parts<A> {
    pub cx: Context<A>,
    pub fabric: Fabric,
    pub hosts: Hosts,
    pub inbox: Inbox,
    pub dhcp: Dhcp,
    pub ticker: ReportTicker,
    pub policy: Policy,
    /// Holds a membership report while it is acted on, which can touch the pool that it came in.
    pub report: Vec<u8>,
}

impl<A: Adapter> Parts<A> {
    /// Finds a station or admits a new one.
    #[inline(always)]
    pub fn station_for(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
    ) -> Result<StationId, DropReason> {
        self.hosts.find(partition, mac).map_or_else(|| self.admit(partition, mac), Ok)
    }

    #[cold]
    fn admit(&mut self, partition: PartitionId, mac: MacAddress) -> Result<StationId, DropReason> {
        // A peer's MAC on the Ethernet side is a frame of ours that a loop has brought back.
        let is_looped =
            mac == self.hosts.driver_mac() || self.fabric.peers().find(partition, mac).is_some();
        if mac.is_multicast() || (self.policy.checks_sources && (is_looped || !mac.is_unicast())) {
            return Err(DropReason::BadSource);
        }
        self.hosts.admit(partition, mac, self.cx.now).ok_or_else(|| {
            if self.cx.counters.dropped(DropReason::StationLimit) == 0 {
                // The link's own MAC counts once, however many partitions there are.
                let limit = self.hosts.stations().len() + 1 - self.hosts.homes().len();
                log::warn!("refusing {mac}: there are {limit} stations already; raise the limit of stations");
            }
            DropReason::StationLimit
        })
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
    }

    /// Finds a peer or adds it.
    pub fn learn_peer(
        &mut self,
        partition: PartitionId,
        address: LinkAddress,
    ) -> Result<PeerId, DropReason> {
        let Self { cx, fabric, hosts, policy, .. } = self;
        let is_reserved = address.qpn <= Qpn::MANAGEMENT || address.qpn == Qpn::MULTICAST;
        if address.gid.is_multicast() || (is_reserved && policy.checks_sources) {
            return Err(DropReason::BadSource);
        }
        let is_taken = |mac| !policy.every_mac_is_a_station && hosts.find(partition, mac).is_some();
        fabric.learn_peer(cx, partition, address, is_taken).ok_or(DropReason::BadSource)
    }

    /// The Ethernet side listens to `group`.
    pub fn listen(&mut self, partition: PartitionId, group: IpAddr) {
        if self.policy.originates && self.fabric.is_up(partition) {
            let until = self.cx.now + MEMBERSHIP;
            self.fabric.listen(&mut self.cx, (partition, group), until);
        }
    }

    /// An IPv6 address is asked for on its solicited-node group (RFC 4861 §7.2.1).
    pub fn listen_for_solicitations(&mut self, partition: PartitionId, ip: IpAddr) {
        if let IpAddr::V6(ip) = ip {
            self.listen(partition, icmp::solicited_node(ip).into());
        }
    }
}
