//! Follows the port's state, LID and P_Key table, and takes each partition up or down with them.

use core::net::Ipv4Addr;

use smoltcp::time::{Duration, Instant};

use super::group::{Group, GroupId};
use super::partition::Binding;
use super::sa::Priority;
use super::{Fabric, Joined};
use crate::adapter::{Adapter, PortState};
use crate::link::ids::PartitionId;
use crate::link::transport::Context;
use crate::translate::icmp::ALL_NODES;
use crate::wire::mad::MemberRecord;
use crate::{DownReason, Error, Gid, LinkState, PKey};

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
        let wanted = self.partitions[0].configured.unwrap_or(PKey::DEFAULT);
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
            self.groups_of(id).for_each(|group| group.reset(cx));
        }
    }

    fn close_queues(&mut self, cx: &mut Context<impl Adapter>, id: PartitionId) {
        self.groups_of(id).for_each(|group| group.detach(cx));
        for entry in &mut self.station_queues {
            if let Some((_, queue, _)) = entry.take_if(|(partition, ..)| *partition == id) {
                cx.transport.disown_queue(queue);
            }
        }
    }

    /// Finds each partition in the P_Key table, and starts the joins of those that are there.
    pub fn bind_all(&mut self, cx: &mut Context<impl Adapter>) -> Result<(), DownReason> {
        let entries = cx.transport.port().pkey_count;
        for id in PartitionId::all(self.partitions.len()) {
            let configured = self.partition(id).configured;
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
            self.partitions[id.index()].binding = None;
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
        let old = self.partition(id).binding;
        if old == Some(new) && self.partition(id).question().is_some() {
            return;
        }
        self.stop(cx, id, LinkState::Down(DownReason::Joining));
        if old.is_some_and(|old| old.0 != index || !old.1.same_partition(pkey)) {
            self.close_queues(cx, id);
        }
        let gid = Gid::broadcast(pkey);
        if self.partition(id).broadcast.is_none_or(|old| self.destinations[old].gid != gid) {
            // Every MGID holds the P_Key, so the old groups go, and a query finds the listeners again.
            let [v4, v6] =
                [ALL_HOSTS.into(), ALL_NODES.into()].map(|ip| Gid::for_ip_group(ip, pkey));
            self.replace_groups(cx, id, [gid, v4, v6]);
        }
        self.destinations.set_pkey(id, pkey);
        self.partitions[id.index()].binding = Some(new);
        self.partitions[id.index()].start();
        self.join_broadcast(id);
    }

    /// Asks to join the broadcast group. Its answer starts the joins of the partition's other groups.
    pub fn join_broadcast(&mut self, id: PartitionId) {
        let partition = self.partition(id);
        if let Some(broadcast) = partition.question().and(partition.broadcast) {
            self.destinations.ask(broadcast, Priority::First);
        }
    }

    /// The subnet manager may have lost our memberships and moved paths. Traffic goes on meanwhile.
    pub fn reregister(&mut self, cx: &mut Context<impl Adapter>) {
        self.destinations.doubt_all(cx);
        self.groups.values_mut().for_each(Group::forget_sending);
        PartitionId::all(self.partitions.len()).for_each(|id| self.join_broadcast(id));
    }

    /// An error is the reason for which the partition cannot use what was granted.
    pub(super) fn broadcast_joined(
        &mut self,
        cx: &mut Context<impl Adapter>,
        group: GroupId,
        record: &MemberRecord,
    ) -> Result<Joined, DownReason> {
        let id = self.groups[group].partition;
        let partition = &mut self.partitions[id.index()];
        let (home, old_qkey) = (partition.home, partition.parameters.qkey);
        partition.adopt(record, self.max_mtu)?;
        if old_qkey != record.qkey {
            self.close_queues(cx, id);
        }
        let has_new_queue = self.queue(home).is_none();
        if has_new_queue {
            self.try_open_queue(cx, home, (id, self.mac)).map_err(DownReason::Adapter)?;
        }
        self.group_joined(cx, group, record.path, true).map_err(DownReason::Adapter)?;
        let came_up = self.partitions[id.index()].joined(&mut cx.counters);
        let renewal = cx.now + self.jitter.spread(REJOIN);
        self.retry_group_at(group, renewal);
        self.rejoin_groups(cx, group);
        Ok(Joined { partition: id, came_up, has_new_queue })
    }

    /// Asks for the broadcast group again later. With a `reason`, the partition is down until then.
    pub(super) fn retry_broadcast(
        &mut self,
        cx: &mut Context<impl Adapter>,
        group: GroupId,
        reason: Option<DownReason>,
    ) {
        let Group { partition, destination, .. } = self.groups[group];
        if let Some(reason) = reason {
            // `stop` forgets the refusals, but the delay must go on growing with them.
            let refusals = self.destinations[destination].refusals;
            self.stop(cx, partition, LinkState::Down(reason));
            self.partitions[partition.index()].start();
            self.destinations.set_refusals(destination, refusals);
        }
        let when = self.destinations.back_off(destination, LONGEST_RETRY, cx.now);
        self.retry_group_at(group, when);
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
