//! Follows the port's state, LID and P_Key table, and takes each partition up or down with them.

use core::net::Ipv4Addr;

use smoltcp::time::{Duration, Instant};

use super::groups::GroupId;
use super::partition::{AfterRefusal, Binding};
use super::sa::Priority;
use super::{Fabric, Joined};
use crate::adapter::{Adapter, PortState};
use crate::link::ids::{DestinationId, PartitionId};
use crate::link::transport::Context;
use crate::translate::icmp::ALL_NODES;
use crate::wire::mad::{MemberRecord, Status};
use crate::{DownReason, Error, Gid, LinkState, PKey, Qpn};

/// How often the port is reread while it keeps a partition down.
const RECHECK: Duration = Duration::from_secs(1);
/// Another interface on this port can end our memberships by leaving, and an SM can lose them
/// without a word. Joining again this often heals both within a minute.
const REJOIN: Duration = Duration::from_secs(40);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);

impl Fabric {
    /// Returns whether the port has another LID or GID, so that everything must start again. An
    /// error is the reason for which it cannot carry traffic.
    pub fn read_port(&mut self, cx: &mut Context<impl Adapter>) -> Result<bool, DownReason> {
        let old = *cx.transport.port();
        let port = cx.transport.read_port().map_err(DownReason::Adapter)?;
        match port.state {
            PortState::Down => return Err(DownReason::PortDown),
            PortState::Active if port.lid.is_unicast() => {}
            _ => return Err(DownReason::NoSubnetManager),
        }
        let has_moved = (old.lid, old.gid) != (port.lid, port.gid);
        if !has_moved && old.sm_lid != port.sm_lid {
            self.reregister(cx);
        }
        Ok(has_moved)
    }

    pub fn recheck_port_soon(&mut self, now: Instant) {
        self.port_timer.no_later_than(now + RECHECK);
    }

    /// Whether it is time for [`Self::read_port`]. It says so once.
    #[inline]
    pub fn is_port_due(&mut self, now: Instant) -> bool {
        self.port_timer.fire(now)
    }

    /// An entry of the P_Key table for the DMA probe, which needs no particular partition.
    pub fn any_binding(&self, cx: &mut Context<impl Adapter>) -> Result<Binding, DownReason> {
        let wanted = self.partitions[0].configured().unwrap_or(PKey::DEFAULT);
        let binding = find_pkey(cx, cx.transport.port().pkey_count, |_| true);
        binding.map_err(DownReason::Adapter)?.ok_or(DownReason::PKeyMissing(wanted))
    }

    /// Gives every partition a reason to be down, while none has started.
    pub fn explain(&mut self, cx: &mut Context<impl Adapter>, reason: &DownReason) {
        for partition in &mut self.partitions {
            partition.set_state(&mut cx.counters, LinkState::Down(reason.clone()));
        }
    }

    pub fn stop_all(&mut self, cx: &mut Context<impl Adapter>, state: &LinkState) {
        for id in PartitionId::all(self.partitions.len()) {
            self.stop(cx, id, state.clone());
        }
    }

    /// Takes a partition down and forgets what the subnet administrator said. Its queue pairs stay
    /// open, so that the addresses that peers have cached still hold when it is back.
    fn stop(&mut self, cx: &mut Context<impl Adapter>, id: PartitionId, state: LinkState) {
        if self.partitions[id.index()].stop(&mut cx.counters, state) {
            self.destinations.reset(cx, id);
            self.groups.reset(cx, id);
        }
    }

    fn close_queues(&mut self, cx: &mut Context<impl Adapter>, id: PartitionId) {
        self.groups.detach(cx, id);
        for entry in &mut self.station_queues {
            if let Some((_, queue)) = entry.take_if(|(partition, _)| *partition == id) {
                cx.transport.disown_queue(queue);
            }
        }
    }

    /// Finds each partition in the P_Key table, and starts the joins of those that are there.
    pub fn bind_all(&mut self, cx: &mut Context<impl Adapter>) -> Result<(), DownReason> {
        let entries = cx.transport.port().pkey_count;
        for id in PartitionId::all(self.partitions.len()) {
            let configured = self.partition(id).configured();
            let binding = match configured {
                Some(wanted) => find_pkey(cx, entries, |pkey| pkey.same_partition(wanted)),
                None => find_pkey(cx, 1, |_| true),
            };
            if let Some(binding) = binding.map_err(DownReason::Adapter)? {
                self.bind(cx, id, binding);
                continue;
            }
            let reason = DownReason::PKeyMissing(configured.unwrap_or(PKey::DEFAULT));
            self.stop(cx, id, LinkState::Down(reason));
            // Another partition may take over the index that the queue pairs use.
            self.close_queues(cx, id);
            self.partitions[id.index()].unbind();
            self.recheck_port_soon(cx.now);
        }
        Ok(())
    }

    fn bind(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: PartitionId,
        new @ (index, pkey): Binding,
    ) {
        let old = self.partition(id).binding();
        if old == Some(new) && self.partition(id).question().is_some() {
            return;
        }
        self.stop(cx, id, LinkState::Down(DownReason::Joining));
        if old.is_some_and(|old| old.0 != index || !old.1.same_partition(pkey)) {
            self.close_queues(cx, id);
        }
        let gid = Gid::broadcast(pkey);
        if self.partition(id).broadcast().is_none_or(|old| self.destinations.key(old).1 != gid) {
            // Every MGID holds the P_Key, so the old groups go, and a query finds the listeners again.
            let [v4, v6] =
                [ALL_HOSTS.into(), ALL_NODES.into()].map(|ip| Gid::for_ip_group(ip, pkey));
            self.groups.start_over(cx, &mut self.destinations, id, [gid, v4, v6]);
        }
        self.destinations.set_pkey(id, pkey);
        self.partitions[id.index()].start(Some(new), self.destinations.find(id, gid));
        self.join_broadcast(id);
    }

    /// The other groups follow once this one is answered.
    pub fn join_broadcast(&mut self, id: PartitionId) {
        let partition = self.partition(id);
        if let Some(broadcast) = partition.question().and(partition.broadcast()) {
            self.destinations.ask(broadcast, Priority::First);
        }
    }

    /// The subnet manager may have lost our memberships and moved paths. Traffic goes on meanwhile.
    pub fn reregister(&mut self, cx: &mut Context<impl Adapter>) {
        self.destinations.doubt_all(cx);
        PartitionId::all(self.partitions.len()).for_each(|id| self.join_broadcast(id));
    }

    /// The queue pair that a partition's groups are attached to.
    pub(super) fn home_qpn(&self, cx: &Context<impl Adapter>, id: PartitionId) -> Option<Qpn> {
        self.queue(self.partition(id).home()).map(|queue| cx.transport.qpn(queue))
    }

    /// An error is the reason for which the partition cannot use what was granted.
    pub(super) fn broadcast_joined(
        &mut self,
        cx: &mut Context<impl Adapter>,
        (id, group): (PartitionId, GroupId),
        record: &MemberRecord,
    ) -> Result<Joined, DownReason> {
        let partition = &mut self.partitions[id.index()];
        let (home, old_qkey) = (partition.home(), partition.parameters().qkey);
        partition.adopt(record, self.max_mtu)?;
        if old_qkey != record.qkey {
            self.close_queues(cx, id);
        }
        let has_new_queue = self.queue(home).is_none();
        if has_new_queue {
            self.try_open_queue(cx, home, (id, self.mac)).map_err(DownReason::Adapter)?;
        }
        let (qpn, destinations) = (self.home_qpn(cx, id), &mut self.destinations);
        let attached = self.groups.joined(cx, destinations, (group, record.path, true), qpn);
        attached.map_err(DownReason::Adapter)?;
        let came_up = self.partitions[id.index()].joined(&mut cx.counters);
        self.groups.retry_at(group, cx.now + destinations.spread(REJOIN));
        self.groups.rejoin(cx, destinations, group, qpn);
        Ok(Joined { partition: id, came_up, has_new_queue })
    }

    pub(super) fn broadcast_refused(
        &mut self,
        cx: &mut Context<impl Adapter>,
        broadcast: DestinationId,
        status: Status,
    ) {
        let (id, _) = self.destinations.key(broadcast);
        match self.partitions[id.index()].refused(status, self.destinations.refusals(broadcast)) {
            AfterRefusal::Tolerate => self.retry_broadcast_later(broadcast, cx.now),
            AfterRefusal::Diagnose => self.destinations.ask(broadcast, Priority::First),
            AfterRefusal::GoDown(reason) => self.go_down_and_retry(cx, broadcast, reason),
        }
    }

    pub(super) fn go_down_and_retry(
        &mut self,
        cx: &mut Context<impl Adapter>,
        broadcast: DestinationId,
        reason: DownReason,
    ) {
        let (id, _) = self.destinations.key(broadcast);
        let refusals = self.destinations.refusals(broadcast);
        self.stop(cx, id, LinkState::Down(reason));
        let partition = &mut self.partitions[id.index()];
        partition.start(partition.binding(), Some(broadcast));
        // Stopping has cleared the count, on which the delay depends.
        self.destinations.set_refusals(broadcast, refusals);
        self.retry_broadcast_later(broadcast, cx.now);
    }

    fn retry_broadcast_later(&mut self, broadcast: DestinationId, now: Instant) {
        let when = self.destinations.back_off(broadcast, LONGEST_RETRY, now);
        if let Some(group) = self.groups.find(self.destinations.key(broadcast)) {
            self.groups.retry_at(group, when);
        }
    }
}

/// The first `wanted` key among the table's first `entries`, preferring full membership.
fn find_pkey(
    cx: &mut Context<impl Adapter>,
    entries: u16,
    wanted: impl Fn(PKey) -> bool,
) -> Result<Option<Binding>, Error> {
    let mut limited = None;
    for index in 0..entries {
        match cx.transport.read_pkey(index)? {
            pkey if !pkey.is_valid() || !wanted(pkey) => {}
            pkey if pkey.is_full_member() => return Ok(Some((index, pkey))),
            pkey => limited = limited.or(Some((index, pkey))),
        }
    }
    Ok(limited)
}
