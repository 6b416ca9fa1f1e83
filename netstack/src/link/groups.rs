//! Multicast groups: joining them to listen or only to send, and attaching to them.

use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::partitions::{PartitionId, REFUSALS_TOLERATED};
use super::routes::{Route, RouteId};
use super::sa::{Priority, Question};
use super::table::{Cursor, Id};
use super::time::Timer;
use crate::adapter::{Adapter, Management, Path};
use crate::report::Resolution;
use crate::wire::mad::Status;
use crate::{DropReason, Error, Gid, Lid, Qpn};

/// Groups that every partition joins: broadcast, and all hosts for each IP version.
pub const PERMANENT: usize = 3;
/// A group that we only send to can be deleted, and its MLID reused, without notice. So a packet
/// renews a join older than this.
const SENDER_TRUST: Duration = Duration::from_secs(4);
/// After a pause this long, the packet also waits for the answer.
const SENDER_PAUSE: Duration = Duration::from_secs(1);
const SENDER_IDLE: Duration = Duration::from_secs(120);
/// How long a new listener may go without traffic from us.
const LONGEST_SENDER_RETRY: Duration = Duration::from_secs(2);
const LONGEST_LISTENER_RETRY: Duration = Duration::from_secs(32);

pub type GroupId = Id<Group>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listening {
    No,
    Until(Instant),
    Always,
}

pub struct Group {
    pub partition: PartitionId,
    pub route: RouteId,
    pub listening: Listening,
    /// Whether the last answer made the port a full member.
    is_member: bool,
    /// Whether the next request is a leave, which lets a group with outdated parameters end.
    is_outdated: bool,
    attached: Option<(Qpn, Lid)>,
    retry: Timer,
    answered: Instant,
    last_used: Instant,
}

impl<A: Adapter + Management> Link<A> {
    pub(super) fn find_group(&self, partition: PartitionId, gid: Gid) -> Option<GroupId> {
        self.routes[self.routes.find((partition, gid))?].group
    }

    pub(super) fn mgid(&self, partition: PartitionId, group: IpAddr) -> Gid {
        Gid::for_ip_group(group, self.partition(partition).pkey())
    }

    fn find_or_add_group(&mut self, partition: PartitionId, gid: Gid) -> Option<GroupId> {
        self.find_group(partition, gid).or_else(|| {
            // Room is kept for the permanent groups of partitions that have not started yet.
            let unstarted =
                self.partitions.iter().filter(|other| other.broadcast.is_none()).count();
            if self.groups.room() <= PERMANENT * unstarted {
                let victim = self.groups.victim(|group| group.listening == Listening::No)?;
                self.remove_group(victim);
            }
            self.add_group(partition, gid)
        })
    }

    fn add_group(&mut self, partition: PartitionId, gid: Gid) -> Option<GroupId> {
        if self.groups.room() == 0 {
            return None;
        }
        let route = self.routes.insert(Route::new(partition, gid, self.now))?;
        self.routes[route].group = self.groups.insert(Group {
            partition,
            route,
            listening: Listening::No,
            is_member: false,
            is_outdated: false,
            attached: None,
            retry: Timer::default(),
            answered: self.now,
            last_used: self.now,
        });
        self.routes[route].group
    }

    fn remove_group(&mut self, id: GroupId) {
        self.detach(id);
        let route = self.groups[id].route;
        self.remove_route(route);
        self.groups.remove(id);
    }

    pub(super) fn remove_groups(&mut self, partition: PartitionId) {
        let mut groups = Cursor::default();
        while let Some(id) = groups.next(&self.groups, |group| group.partition == partition) {
            self.remove_group(id);
        }
    }

    pub(super) fn reset_group(&mut self, id: GroupId) {
        self.detach(id);
        let group = &mut self.groups[id];
        (group.is_member, group.is_outdated, group.retry) = (false, false, Timer::default());
    }

    /// The route for a packet to a group.
    pub(super) fn group_route(
        &mut self,
        partition: PartitionId,
        gid: Gid,
    ) -> Result<RouteId, DropReason> {
        let id = self.find_or_add_group(partition, gid).ok_or(DropReason::GroupLimit)?;
        let group = &mut self.groups[id];
        let route = &mut self.routes[group.route];
        if !group.is_member && route.path.is_some() && self.now >= group.answered + SENDER_TRUST {
            route.stale = true;
            let after_pause = self.now >= group.last_used + SENDER_PAUSE;
            route.held |= after_pause && !route.asking && !self.sa.is_silent();
        }
        group.last_used = self.now;
        Ok(group.route)
    }

    pub(super) fn listen_for_good(&mut self, partition: PartitionId, gid: Gid) -> Option<RouteId> {
        let id = self.add_group(partition, gid)?;
        self.groups[id].listening = Listening::Always;
        Some(self.groups[id].route)
    }

    pub(super) fn listen_until(&mut self, partition: PartitionId, gid: Gid, until: Instant) {
        let Some(id) = self.find_or_add_group(partition, gid) else {
            if self.counters.dropped(DropReason::GroupLimit) == 0 {
                log::warn!(
                    "the group table is full, so {gid} is not joined; listen to fewer groups"
                );
            }
            self.counters.count_drop(DropReason::GroupLimit);
            return;
        };
        let group = &mut self.groups[id];
        let (route, was_listening) = (group.route, group.listening != Listening::No);
        if group.listening != Listening::Always {
            group.listening = Listening::Until(until);
            self.timers.groups.no_later_than(until);
        }
        if !was_listening {
            self.routes[route].refusals = 0;
            self.ask(route, Priority::Urgent);
        }
    }

    pub(super) fn is_listening(&self, route: RouteId) -> bool {
        self.routes[route].group.is_some_and(|id| self.groups[id].listening != Listening::No)
    }

    pub(super) fn question_for(&self, route: RouteId) -> Question {
        let Some(group) = self.routes[route].group.map(|id| &self.groups[id]) else {
            return Question::Path;
        };
        let partition = self.partition(group.partition);
        match (partition.broadcast == Some(route), group.listening) {
            (true, _) if partition.diagnosing => Question::DescribeBroadcast,
            (true, _) => Question::JoinBroadcast,
            (false, _) if group.is_outdated => Question::Leave,
            (false, Listening::No) if group.is_member && self.config.leave_groups => {
                Question::Leave
            }
            (false, Listening::No) => Question::JoinToSend,
            (false, _) => Question::JoinToListen,
        }
    }

    /// Follows each broadcast join: renews the groups that have listeners, and removes idle ones.
    pub(super) fn rejoin_groups(&mut self, partition: PartitionId) {
        let broadcast = self.partition(partition).broadcast;
        let wanted = |group: &Group| group.partition == partition && Some(group.route) != broadcast;
        let mut groups = Cursor::default();
        while let Some(id) = groups.next(&self.groups, wanted) {
            let Group { route, listening, last_used, .. } = self.groups[id];
            if listening != Listening::No {
                let is_new = self.routes[route].resolution() == Resolution::NotAsked;
                self.ask(route, if is_new { Priority::Urgent } else { Priority::Paced });
                // Its queue pair may have been replaced. If this fails, the answer tries again.
                let _ = self.attach(id);
            } else if self.now >= last_used + SENDER_IDLE && !self.routes[route].asking {
                self.remove_group(id);
            }
        }
    }

    pub(super) fn adopt_group(
        &mut self,
        route: RouteId,
        path: Path,
        as_member: bool,
    ) -> Result<(), Error> {
        let Some(id) = self.routes[route].group else { return Ok(()) };
        let group = &mut self.groups[id];
        (group.is_member, group.answered, group.retry) = (as_member, self.now, Timer::default());
        self.path_found(route, path);
        self.attach(id)
    }

    pub(super) fn group_joined(&mut self, route: RouteId, path: Path, as_member: bool) {
        if let Err(error) = self.adopt_group(route, path, as_member) {
            log::debug!("cannot attach to {}: {error}", self.routes[route].gid);
            self.routes[route].refusal = Some(Resolution::NotAttached);
        }
        if as_member != self.is_listening(route) {
            self.listeners_changed(route);
        }
    }

    pub(super) fn group_refused(&mut self, route: RouteId, status: Status, as_member: bool) {
        let is_missing = !as_member
            && matches!(status, Status::INVALID | Status::NO_RECORDS | Status::TOO_FEW_COMPONENTS);
        if !is_missing && self.routes[route].refusal.is_none() {
            let level = if as_member { log::Level::Warn } else { log::Level::Debug };
            let gid = self.routes[route].gid;
            log::log!(level, "cannot join group {gid} ({status}); see the subnet manager's log");
        }
        if let Some(id) = self.routes[route].group {
            self.reset_group(id);
            // A group made before the partition's Q_Key, MTU or rate changed refuses everyone, and
            // lasts while any port is still a member, as this one may be.
            self.groups[id].is_outdated = as_member
                && status == Status::INVALID
                && self.routes[route].refusals >= REFUSALS_TOLERATED;
        }
        self.refuse(
            route,
            if is_missing { Resolution::NoListener } else { Resolution::Refused(status.0) },
        );
        if !as_member && self.is_listening(route) {
            self.listeners_changed(route);
        } else if as_member {
            let when = self.back_off(route, LONGEST_LISTENER_RETRY);
            self.retry_group_at(route, when);
        } else {
            self.back_off(route, LONGEST_SENDER_RETRY);
        }
    }

    pub(super) fn group_left(&mut self, route: RouteId) {
        if let Some(id) = self.routes[route].group {
            self.reset_group(id);
        }
        self.set_path(route, None);
        if self.is_listening(route) || self.routes[route].parked > 0 {
            self.ask(route, Priority::Urgent);
        }
    }

    /// Acts on a membership that no longer matches the listeners.
    fn listeners_changed(&mut self, route: RouteId) {
        let Some(id) = self.routes[route].group else { return };
        if self.is_listening(route) {
            return self.ask(route, Priority::Urgent);
        }
        self.detach(id);
        if self.config.leave_groups && self.groups[id].is_member {
            self.ask(route, Priority::Paced);
        } else {
            // No longer renewed, so it is trusted only as far as a sender's join.
            self.groups[id].is_member = false;
        }
    }

    pub(super) fn retry_group_at(&mut self, route: RouteId, when: Instant) {
        if let Some(id) = self.routes[route].group {
            self.groups[id].retry.no_later_than(when);
            self.timers.groups.no_later_than(when);
        }
    }

    pub(super) fn tend_groups(&mut self) {
        let mut groups = Cursor::default();
        while let Some(id) = groups.next(&self.groups, |_| true) {
            let Group { partition, route, listening, .. } = self.groups[id];
            match listening {
                Listening::Until(until) if until > self.now => {
                    self.timers.groups.no_later_than(until)
                }
                // Without carrier, listeners cannot answer.
                Listening::Until(_) if self.partition(partition).state.is_up() => {
                    self.groups[id].listening = Listening::No;
                    self.listeners_changed(route);
                }
                _ => {}
            }
            if self.groups[id].retry.fire(self.now) && self.is_listening(route) {
                let is_broadcast = self.partition(partition).broadcast == Some(route);
                self.ask(route, if is_broadcast { Priority::First } else { Priority::Paced });
            }
            if let Some(when) = self.groups[id].retry.due() {
                self.timers.groups.no_later_than(when);
            }
        }
    }

    /// Attaches the partition's home queue under the group's present MLID, if it should be.
    fn attach(&mut self, id: GroupId) -> Result<(), Error> {
        let Group { partition, route, listening, is_member, attached, .. } = self.groups[id];
        let queue = self.stations[self.partition(partition).home].queue;
        let Route { gid, path, .. } = self.routes[route];
        let wanted = queue.zip(path).map(|(queue, path)| (self.queues[queue].qpn, path.lid));
        let wanted = wanted.filter(|_| is_member && listening != Listening::No);
        if wanted != attached {
            self.detach(id);
            if let Some((qpn, lid)) = wanted {
                self.dma.control().attach(qpn, gid, lid)?;
                self.groups[id].attached = wanted;
            }
        }
        Ok(())
    }

    fn detach(&mut self, id: GroupId) {
        if let Some((qpn, lid)) = self.groups[id].attached.take() {
            let gid = self.routes[self.groups[id].route].gid;
            self.dma.control().detach(qpn, gid, lid);
        }
    }

    pub(super) fn detach_all(&mut self, partition: PartitionId) {
        let mut groups = Cursor::default();
        while let Some(id) = groups.next(&self.groups, |group| group.partition == partition) {
            self.detach(id);
        }
    }
}
