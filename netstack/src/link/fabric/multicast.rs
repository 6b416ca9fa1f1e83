//! Multicast groups: joining them to listen or only to send (RFC 4391 §10).
//!
//! Like Linux, the link uses no SA traps, and does not divert packets to the all-routers group.

use core::net::{IpAddr, Ipv6Addr};

use smoltcp::time::{Duration, Instant};

use super::group::{Group, GroupId, Listening, states_to_leave};
use super::parking::Recipient;
use super::sa::{Priority, REFUSALS_TOLERATED};
use super::{Fabric, PERMANENT_GROUPS};
use crate::adapter::{Adapter, Path};
use crate::link::ids::PartitionId;
use crate::link::table::Cursor;
use crate::link::transport::Context;
use crate::report::{self, Resolution};
use crate::translate::icmp::ALL_NODES;
use crate::wire::mad::Status;
use crate::wire::mad::join_state::FULL_MEMBER;
use crate::{DropReason, Error, ErrorKind, Gid};

/// How long a new listener may go without traffic from us.
const LONGEST_SENDER_RETRY: Duration = Duration::from_secs(2);
const LONGEST_LISTENER_RETRY: Duration = Duration::from_secs(32);
/// A listener's joins beyond this many wait behind everything else.
const URGENT_RANKS: u32 = 32;
/// How many senders' groups are passed over in the search for one that holds nothing.
const LONGEST_SEARCH: usize = 32;

/// An IP multicast group in a partition.
type IpGroup = (PartitionId, IpAddr);

impl Fabric {
    /// An IP group's MGID holds the partition's P_Key (RFC 4391 §4).
    fn group_key(&self, (partition, ip): IpGroup) -> (PartitionId, Gid) {
        (partition, Gid::for_ip_group(ip, self.partition(partition).pkey()))
    }

    /// In a full table, a group that nobody here listens to makes room: first one that a sweep has
    /// left behind, which holds nothing.
    pub(super) fn find_or_add_group(
        &mut self,
        cx: &mut Context<impl Adapter>,
        key @ (partition, gid): (PartitionId, Gid),
    ) -> Option<GroupId> {
        self.groups.find(key).or_else(|| {
            // Room is kept for the permanent groups of partitions that have not started yet.
            let unstarted = self.partitions.iter().filter(|it| it.broadcast.is_none()).count();
            if self.groups.room() <= PERMANENT_GROUPS * unstarted {
                let mut passed_over = 0;
                let is_spare = |group: &Group| {
                    let destination = &self.destinations[group.destination];
                    let is_leaving = self.leaves_groups
                        && destination.is_asking
                        && group.holds(FULL_MEMBER) != 0;
                    !group.is_listening() && destination.parked == 0 && !is_leaving
                };
                let victim = self.groups.victim(|group| {
                    passed_over += usize::from(is_spare(group));
                    is_spare(group) && (group.holds(u8::MAX) == 0 || passed_over > LONGEST_SEARCH)
                });
                let victim = victim.or_else(|| self.groups.victim(|group| is_spare(group)))?;
                self.remove_group(cx, victim);
            }
            let destination = self.destinations.acquire(partition, gid, cx.now)?;
            self.groups.insert(Group::new(key, destination, Listening::No, cx.now))
        })
    }

    fn remove_group(&mut self, cx: &mut Context<impl Adapter>, id: GroupId) {
        let mut group = self.groups.remove(id);
        self.listeners.removed(group.rank().is_some());
        group.detach(cx);
        self.destinations.release(cx, group.destination);
    }

    /// Replaces all of a partition's groups by its permanent ones, of which broadcast is the first.
    pub(super) fn replace_groups(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        permanent: [Gid; PERMANENT_GROUPS],
    ) {
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.groups, |group| group.partition == partition) {
            self.remove_group(cx, id);
        }
        let ids = permanent.map(|gid| {
            let destination = self.destinations.acquire(partition, gid, cx.now)?;
            let group = Group::new((partition, gid), destination, Listening::Always, cx.now);
            self.groups.insert(group).and(Some(destination))
        });
        self.partitions[partition.index()].broadcast = ids[0];
    }

    pub fn group_recipient(
        &mut self,
        cx: &mut Context<impl Adapter>,
        ip: IpGroup,
    ) -> Result<Recipient, DropReason> {
        let id = self.find_or_add_group(cx, self.group_key(ip)).ok_or(DropReason::GroupLimit)?;
        let group = &mut self.groups[id];
        if let Some(must_wait) = group.sent_to(cx.now) {
            self.destinations.doubt(cx, group.destination, must_wait);
        }
        Ok(Recipient::members_of(group.destination))
    }

    /// A solicitation needs only to be heard. While the administrator is busy with a sweep, one for
    /// a group that is not known yet goes to all nodes, as on an Ethernet, so that it waits for nobody.
    pub fn solicitation_recipient(
        &mut self,
        cx: &mut Context<impl Adapter>,
        partition: PartitionId,
        group: Ipv6Addr,
    ) -> Result<Recipient, DropReason> {
        let path_to =
            |group: Ipv6Addr| self.path_to(partition, self.group_key((partition, group.into())).1);
        let to_all = self.destinations.is_swept()
            && path_to(group).is_none()
            && path_to(ALL_NODES).is_some();
        self.group_recipient(cx, (partition, if to_all { ALL_NODES } else { group }.into()))
    }

    /// Receives a group from now `until` then. Past the limit it takes the place of one of higher rank.
    pub fn listen(
        &mut self,
        cx: &mut Context<impl Adapter>,
        ip: IpGroup,
        until: Instant,
        rank: u32,
    ) -> Result<(), DropReason> {
        let key @ (_, gid) = self.group_key(ip);
        let is_new = self.groups.find(key).is_none_or(|id| !self.groups[id].is_listening());
        if is_new && self.listeners.is_full(gid) {
            let victim = self.listeners.rival(&self.groups, rank).ok_or(DropReason::GroupLimit)?;
            cx.counters.count_drop(DropReason::GroupLimit);
            self.groups[victim].move_expiry(&mut self.group_sweep.timer, |_| cx.now);
            self.expire_listeners(cx, victim);
        }
        let id = self.find_or_add_group(cx, key).ok_or(DropReason::GroupLimit)?;
        self.groups[id].listen_until(until, rank, &mut self.group_sweep.timer);
        if is_new {
            self.listeners.added(rank);
            self.destinations.set_refusals(self.groups[id].destination, 0);
            self.ask_to_listen(id);
        }
        Ok(())
    }

    fn ask_to_listen(&mut self, id: GroupId) {
        let is_bulk = self.groups[id].rank() >= Some(URGENT_RANKS);
        let priority = if is_bulk { Priority::Bulk } else { Priority::Urgent };
        self.destinations.ask(self.groups[id].destination, priority);
    }

    fn expire_listeners(&mut self, cx: &mut Context<impl Adapter>, id: GroupId) {
        if self.groups[id].expire_listeners(cx.now) {
            self.listeners.removed(true);
            self.follow_listeners(cx, id);
        }
    }

    pub fn set_leaves_groups(&mut self, leaves: bool) {
        self.leaves_groups = leaves;
    }

    /// Gives up what the port holds for us, and joins nothing from now on.
    pub fn leave_all(&mut self, as_listener: bool) {
        let states = *self.leaving.insert(states_to_leave(as_listener));
        for group in self.groups.values().filter(|group| group.holds(states) != 0) {
            self.destinations.ask(group.destination, Priority::Urgent);
        }
    }

    pub fn is_leaving(&self) -> bool {
        let is_asking = |group: &Group| self.destinations[group.destination].is_asking;
        self.leaving.is_some() && self.groups.values().any(is_asking)
    }

    /// Changes when a group's listeners expire. Returns whether it has any that can.
    pub fn move_expiry(&mut self, ip: IpGroup, moved: impl Fn(Instant) -> Instant) -> bool {
        let id = self.groups.find(self.group_key(ip));
        id.is_some_and(|id| self.groups[id].move_expiry(&mut self.group_sweep.timer, moved))
    }

    /// Lets none of a partition's listeners expire before `earliest`.
    pub fn postpone_expiry(&mut self, partition: PartitionId, earliest: Instant) {
        for group in self.groups.values_mut().filter(|group| group.partition == partition) {
            group.move_expiry(&mut self.group_sweep.timer, |until| until.max(earliest));
        }
    }

    /// Follows each broadcast join: renews the other groups that have listeners, and ends idle ones.
    pub(super) fn rejoin_groups(&mut self, cx: &mut Context<impl Adapter>, broadcast: GroupId) {
        let Group { partition, gid, .. } = self.groups[broadcast];
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.groups, |it| it.partition == partition && it.gid != gid)
        {
            let destination = self.groups[id].destination;
            if self.groups[id].is_listening() {
                if self.destinations[destination].resolution() == Resolution::NotAsked {
                    self.ask_to_listen(id);
                } else {
                    self.destinations.ask(destination, Priority::Paced);
                }
                // Its queue pair may have been replaced. If this fails, the answer tries again.
                let _ = self.attach(cx, id);
            } else if self.groups[id].is_idle(cx.now) && !self.destinations[destination].is_asking {
                // While the port is a member it stays in the group's tree, and counts against limits.
                match self.groups[id].holds(states_to_leave(self.leaves_groups)) {
                    0 => self.remove_group(cx, id),
                    _ => self.destinations.ask(destination, Priority::Paced),
                }
            }
        }
    }

    /// Attaches the partition's home queue pair under the group's present MLID, if it should be.
    fn attach(&mut self, cx: &mut Context<impl Adapter>, id: GroupId) -> Result<(), Error> {
        let Group { partition, destination, .. } = self.groups[id];
        let qpn = self.queue(self.partition(partition).home).map(|queue| cx.transport.qpn(queue));
        let lid = self.destinations[destination].state.path().map(|path| path.lid);
        self.groups[id].attach(cx, qpn.zip(lid))
    }

    /// The adapter has no room for the group, so one of higher rank gives way, if there is one.
    #[cold]
    fn attach_instead(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: GroupId,
        error: Error,
    ) -> Result<(), Error> {
        if error.kind() == ErrorKind::AdapterGone {
            return Err(error);
        }
        cx.counters.groups_not_attached += 1;
        if self.is_adapter_full.is_first() {
            log::warn!(
                "the adapter receives no more groups ({}), so the station with most loses some; \
                 listen to fewer",
                error.cause()
            );
        }
        let attached = self.groups.iter().filter(|(_, group)| group.is_attached());
        let weakest = attached.max_by_key(|(_, group)| group.rank());
        match weakest.filter(|(_, group)| group.rank() > self.groups[id].rank()) {
            Some((weakest, _)) => self.groups[weakest].yield_attachment(cx),
            None => return Err(error),
        }
        self.attach(cx, id)
    }

    /// A join was granted. An error is the adapter's refusal to attach to the group.
    pub(super) fn group_joined(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: GroupId,
        path: Path,
        is_full: bool,
    ) -> Result<(), Error> {
        self.groups[id].joined(is_full, cx.now);
        self.destinations.confirm(cx, self.groups[id].destination, path);
        let attached = self.attach(cx, id).or_else(|error| self.attach_instead(cx, id, error));
        if self.leaving.is_some() {
            self.destinations.ask(self.groups[id].destination, Priority::Urgent);
        } else if is_full != self.groups[id].is_listening() {
            self.follow_listeners(cx, id);
        }
        attached
    }

    pub(super) fn group_refused(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: GroupId,
        status: Status,
        is_full: bool,
    ) {
        let (group, destinations) = (&mut self.groups[id], &mut self.destinations);
        let (gid, destination) = (group.gid, group.destination);
        let is_missing = !is_full
            && matches!(status, Status::INVALID | Status::NO_RECORDS | Status::TOO_FEW_COMPONENTS);
        if !is_missing && destinations[destination].drop_reason().is_none() {
            // A subnet without MLIDs refuses every group alike.
            let is_news = is_full && core::mem::replace(&mut self.last_refusal, status) != status;
            let level = if is_news { log::Level::Warn } else { log::Level::Debug };
            log::log!(level, "cannot join group {gid} ({status}); see the subnet manager's log");
        }
        let is_lasting = destinations[destination].refusals >= REFUSALS_TOLERATED;
        group.refused(cx, is_full && status == Status::INVALID && is_lasting);
        group.set_missing(is_missing);
        let why = if is_missing { Resolution::NoListener } else { Resolution::Refused(status.0) };
        destinations.refuse(cx, destination, why);
        if is_full {
            let when = destinations.back_off(destination, LONGEST_LISTENER_RETRY, cx.now);
            self.retry_group_at(id, when);
        } else if group.is_listening() {
            self.ask_to_listen(id);
        } else {
            destinations.back_off(destination, LONGEST_SENDER_RETRY, cx.now);
        }
    }

    pub(super) fn group_left(&mut self, cx: &mut Context<impl Adapter>, id: GroupId) {
        let destination = self.groups[id].destination;
        self.groups[id].reset(cx);
        self.destinations.set_state(cx, destination, self.destinations[destination].state.left());
        if self.groups[id].is_listening() {
            self.ask_to_listen(id);
        } else if self.destinations[destination].parked > 0 {
            self.destinations.ask_for_parked(destination);
        }
    }

    /// Acts on a membership that no longer matches the listeners.
    fn follow_listeners(&mut self, cx: &mut Context<impl Adapter>, id: GroupId) {
        let group = &mut self.groups[id];
        if group.is_listening() {
            self.ask_to_listen(id);
        } else if group.lost_listeners(cx, self.leaves_groups) {
            self.destinations.ask(group.destination, Priority::Bulk);
        }
    }

    pub(super) fn retry_group_at(&mut self, id: GroupId, when: Instant) {
        self.groups[id].retry_at(when, &mut self.group_sweep.timer);
    }

    /// Retries and renews joins, and expires listeners.
    #[inline]
    pub fn run_group_timers(&mut self, cx: &mut Context<impl Adapter>) {
        while let Some(id) = self.group_sweep.next(cx.now, &self.groups, |_| true) {
            let Group { partition, destination, .. } = self.groups[id];
            // Without carrier, listeners cannot answer.
            if self.is_up(partition) {
                self.expire_listeners(cx, id);
            }
            if self.groups[id].is_retry_due(cx.now, &mut self.group_sweep.timer) {
                let is_broadcast = self.partition(partition).broadcast == Some(destination);
                let priority = if is_broadcast { Priority::First } else { Priority::Paced };
                self.destinations.ask(destination, priority);
            }
        }
    }

    pub fn group_reports(&self) -> impl Iterator<Item = report::Group> {
        self.groups.values().map(|group| report::Group {
            vlan: self.partition(group.partition).vlan,
            gid: group.gid,
            lid: self.destinations[group.destination].state.path().map(|path| path.lid),
            listening: group.is_listening(),
            join: group.resolution(self.destinations[group.destination].resolution()),
        })
    }
}
