//! A partition's way up: its P_Key, then the broadcast join, which gates carrier.

use smoltcp::time::Duration;

use super::listeners::ALL_HOSTS;
use super::routes::RouteId;
use super::sa::Priority;
use super::stations::{Station, StationId};
use super::table::Cursor;
use super::{DownReason, Link, LinkState};
use crate::adapter::{Adapter, Management};
use crate::translate::icmp::ALL_NODES;
use crate::wire::datagram::ENCAPSULATION_LEN;
use crate::wire::mad::{MemberRecord, Status};
use crate::{DropReason, ErrorKind, Gid, Mtu, PKey};

/// Another interface on this port can end our memberships by leaving, and an SM can lose them
/// without a word. Joining again this often heals both within a minute.
const REJOIN: Duration = Duration::from_secs(40);
const LONGEST_RETRY: Duration = Duration::from_secs(8);
/// A subnet manager that has just started may refuse what it will soon grant.
pub const REFUSALS_TOLERATED: u8 = 3;
/// One lost packet says nothing about the subnet manager, and must not hide a known reason.
const TIMEOUTS_TOLERATED: u8 = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PartitionId(pub u8);

/// An entry of the port's P_Key table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Binding {
    pub index: u16,
    pub pkey: PKey,
}

pub struct Partition {
    pub vlan: Option<u16>,
    /// `None` follows the table's first entry.
    pub configured: Option<PKey>,
    pub binding: Option<Binding>,
    pub state: LinkState,
    /// The link's own MAC. Only its queue pair is attached to groups, so that a multicast packet
    /// takes one slot and reaches the Ethernet side once.
    pub home: StationId,
    pub broadcast: Option<RouteId>,
    /// The last answer to the broadcast join. Every other group copies it.
    pub parameters: MemberRecord,
    /// The IP MTU.
    pub mtu: usize,
    /// Whether it is talking to the subnet administrator.
    pub started: bool,
    /// Whether the next request reads the group's parameters, to explain a refusal.
    pub diagnosing: bool,
}

impl Partition {
    pub fn pkey(&self) -> PKey {
        self.binding.map(|binding| binding.pkey).or(self.configured).unwrap_or(PKey::DEFAULT)
    }
}

impl<A: Adapter + Management> Link<A> {
    pub(super) fn create_partitions(&mut self) {
        let tagged = self.config.vlans.iter().map(|vlan| (Some(vlan.id), Some(vlan.pkey)));
        let all = [(None, self.config.pkey)].into_iter().chain(tagged);
        for (index, (vlan, configured)) in all.enumerate() {
            let home = Station::new(PartitionId(index as u8), self.mac, self.now);
            self.partitions.push(Partition {
                vlan,
                configured,
                binding: None,
                state: LinkState::Down(DownReason::Probing),
                home: self.stations.insert(home).expect("room for one station a partition"),
                broadcast: None,
                parameters: MemberRecord::default(),
                mtu: Mtu::BYTES_2048.min(self.config.max_mtu).bytes() - ENCAPSULATION_LEN,
                started: false,
                diagnosing: false,
            });
        }
    }

    pub(super) fn partition_ids(&self) -> impl Iterator<Item = PartitionId> + use<A> {
        (0..self.partitions.len()).map(|index| PartitionId(index as u8))
    }

    #[inline]
    pub(super) fn partition(&self, id: PartitionId) -> &Partition {
        &self.partitions[usize::from(id.0)]
    }

    pub(super) fn partition_mut(&mut self, id: PartitionId) -> &mut Partition {
        &mut self.partitions[usize::from(id.0)]
    }

    /// The partition that carries frames with this tag, if it is up.
    #[inline(always)]
    pub(super) fn partition_for(&self, vlan: Option<u16>) -> Result<PartitionId, DropReason> {
        let index = self.partitions.iter().position(|partition| partition.vlan == vlan);
        let id = PartitionId(index.ok_or(DropReason::UnmappedVlan)? as u8);
        if self.partition(id).state.is_up() { Ok(id) } else { Err(DropReason::LinkDown) }
    }

    pub(super) fn set_state(&mut self, id: PartitionId, state: LinkState) {
        let partition = &mut self.partitions[usize::from(id.0)];
        if partition.state == state || matches!(partition.state, LinkState::Failed(_)) {
            return;
        }
        let was_up = partition.state.is_up();
        self.counters.carrier_losses += u64::from(was_up);
        let level = match &state {
            LinkState::Up => log::Level::Info,
            LinkState::Down(reason) if was_up || !reason.is_transient() => log::Level::Warn,
            LinkState::Failed(error) if error.kind() == ErrorKind::AdapterGone => log::Level::Warn,
            // Any other failure is for the caller to report, as it ends the link.
            _ => log::Level::Debug,
        };
        match partition.vlan {
            None => log::log!(level, "link {state}"),
            Some(vlan) => log::log!(level, "VLAN {vlan} {state}"),
        }
        partition.state = state;
    }

    /// Takes a partition down and forgets what the subnet administrator said. Its queue pairs stay
    /// open, so that the addresses that peers have cached still hold when it is back.
    pub(super) fn stop(&mut self, id: PartitionId, state: LinkState) {
        self.set_state(id, state);
        let partition = self.partition_mut(id);
        partition.diagnosing = false;
        if core::mem::take(&mut partition.started) {
            self.reset_routes(id);
        }
    }

    /// Follows the partition's entry in the P_Key table, and starts joining once it has one.
    pub(super) fn bind(&mut self, id: PartitionId, binding: Option<Binding>) {
        let old = self.partition(id).binding;
        let Some(new) = binding else {
            let pkey = self.partition(id).configured.unwrap_or(PKey::DEFAULT);
            self.stop(id, LinkState::Down(DownReason::PKeyMissing(pkey)));
            // Another partition may take over the index that the queue pairs use.
            self.close_queues(id);
            self.partition_mut(id).binding = None;
            return self.recheck_port_soon();
        };
        if old == binding && self.partition(id).started {
            return;
        }
        self.stop(id, LinkState::Down(DownReason::Joining));
        if old.is_some_and(|old| old.index != new.index || !old.pkey.same_partition(new.pkey)) {
            self.close_queues(id);
        }
        let partition = self.partition_mut(id);
        partition.binding = binding;
        partition.started = true;
        let known = partition.broadcast.map(|route| self.routes[route].gid);
        if known != Some(Gid::broadcast(new.pkey)) {
            self.create_permanent_groups(id, new.pkey);
        }
        self.join_broadcast(id);
    }

    /// Every MGID holds the P_Key, so the old groups go, and a query finds the listeners again.
    fn create_permanent_groups(&mut self, id: PartitionId, pkey: PKey) {
        self.remove_groups(id);
        self.partition_mut(id).broadcast = self.listen_for_good(id, Gid::broadcast(pkey));
        for group in [ALL_HOSTS.into(), ALL_NODES.into()] {
            self.listen_for_good(id, Gid::for_ip_group(group, pkey));
        }
    }

    /// The other groups follow once this one is answered.
    pub(super) fn join_broadcast(&mut self, id: PartitionId) {
        let partition = self.partition(id);
        if let Some(route) = partition.broadcast.filter(|_| partition.started) {
            self.ask(route, Priority::First);
        }
    }

    /// The subnet manager may have lost our memberships and moved paths. Traffic goes on meanwhile.
    pub(super) fn reregister(&mut self) {
        self.repeat_requests();
        let mut routes = Cursor::default();
        while let Some(route) = routes.next(&self.routes, |_| true) {
            self.doubt(route);
        }
        for id in self.partition_ids() {
            self.join_broadcast(id);
        }
    }

    pub(super) fn broadcast_joined(&mut self, route: RouteId, record: &MemberRecord) {
        let id = self.routes[route].partition;
        if let Err(reason) = self.adopt_broadcast(route, record) {
            return self.retry_broadcast(route, reason);
        }
        let was_up = self.partition(id).state.is_up();
        self.set_state(id, LinkState::Up);
        let delay = self.jitter.spread(REJOIN);
        self.retry_group_at(route, self.now + delay);
        if !was_up {
            self.find_listeners(id);
            self.announce_where(|address| address.partition == id);
        }
        self.rejoin_groups(id);
    }

    fn adopt_broadcast(&mut self, route: RouteId, record: &MemberRecord) -> Result<(), DownReason> {
        let id = self.routes[route].partition;
        let mtu = match record.mtu {
            _ if self.config.replaying && self.config.max_mtu == Mtu::REASSEMBLED => {
                Mtu::REASSEMBLED
            }
            Some(mtu) if mtu > self.config.max_mtu => return Err(DownReason::SlotsTooSmall(mtu)),
            mtu => mtu.unwrap_or(Mtu::BYTES_2048).min(self.config.max_mtu),
        };
        if self.partition(id).parameters.qkey != record.qkey {
            self.close_queues(id);
        }
        let partition = self.partition_mut(id);
        partition.parameters = *record;
        partition.mtu = mtu.bytes() - ENCAPSULATION_LEN;
        let home = partition.home;
        self.open_queue(home).map_err(DownReason::Adapter)?;
        self.adopt_group(route, record.path, true).map_err(DownReason::Adapter)?;
        let mut stations = Cursor::default();
        while let Some(station) = stations.next(&self.stations, |station| station.partition == id) {
            // A guest that gets none now tries again with its next frame.
            let _ = self.queue_of(station);
        }
        Ok(())
    }

    pub(super) fn broadcast_refused(&mut self, route: RouteId, status: Status) {
        let id = self.routes[route].partition;
        let pkey = self.partition(id).pkey();
        if self.partition(id).state.is_up() && self.routes[route].refusals < REFUSALS_TOLERATED {
            return self.back_off_broadcast(route);
        }
        match status {
            Status::TOO_FEW_COMPONENTS => {
                self.retry_broadcast(route, DownReason::GroupMissing(pkey))
            }
            Status::INVALID => {
                self.partition_mut(id).diagnosing = true;
                self.ask(route, Priority::First);
            }
            _ => self.retry_broadcast(route, DownReason::JoinRefused { pkey, status: status.0 }),
        }
    }

    /// Explains a join that was called invalid, given the answer to a look at the group.
    pub(super) fn broadcast_described(
        &mut self,
        route: RouteId,
        group: Result<MemberRecord, Status>,
    ) {
        let partition = self.partition_mut(self.routes[route].partition);
        partition.diagnosing = false;
        let pkey = partition.pkey();
        let (port_mtu, port_rate) = (self.port.mtu, self.port.rate);
        let reason = match group.map(|group| (group.mtu, group.path.rate)) {
            Ok((Some(group_mtu), group_rate))
                if group_mtu > port_mtu || group_rate.megabits() > port_rate.megabits() =>
            {
                DownReason::GroupMismatch { port_mtu, port_rate, group_mtu, group_rate }
            }
            Err(Status::NO_RECORDS) => DownReason::GroupMissing(pkey),
            _ => DownReason::JoinRefused { pkey, status: Status::INVALID.0 },
        };
        self.retry_broadcast(route, reason);
    }

    /// Silence is no reason to go down: the fabric forwards without a subnet manager.
    pub(super) fn broadcast_unanswered(&mut self, route: RouteId) {
        let id = self.routes[route].partition;
        if !self.partition(id).state.is_up() && self.routes[route].timeouts > TIMEOUTS_TOLERATED {
            self.set_state(id, LinkState::Down(DownReason::SaSilent(self.port.sm_lid)));
        }
    }

    fn retry_broadcast(&mut self, route: RouteId, reason: DownReason) {
        let id = self.routes[route].partition;
        let refusals = self.routes[route].refusals;
        self.stop(id, LinkState::Down(reason));
        self.partition_mut(id).started = true;
        self.routes[route].refusals = refusals;
        self.back_off_broadcast(route);
    }

    fn back_off_broadcast(&mut self, route: RouteId) {
        let when = self.back_off(route, LONGEST_RETRY);
        self.retry_group_at(route, when);
    }
}
