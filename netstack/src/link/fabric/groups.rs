//! Multicast groups: joining them to listen or only to send, and attaching to them (RFC 4391 §10).

use smoltcp::time::{Duration, Instant};

use super::destinations::Destinations;
use super::partition::PartitionEntry;
use super::sa::{Priority, Question, REFUSALS_TOLERATED};
use crate::adapter::{Adapter, Path};
use crate::link::ids::{DestinationId, PartitionId};
use crate::link::table::{Cursor, Id, Keyed, Table};
use crate::link::time::{Sweep, Timer};
use crate::link::transport::Context;
use crate::report::{self, Resolution};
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

/// What the Ethernet side wants.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Listening {
    No,
    Until(Instant),
    Always,
}

/// What the subnet administrator has granted.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Membership {
    /// Nothing, or only the right to send.
    Outside,
    Full,
    /// A group made before the partition's Q_Key, MTU or rate changed refuses everyone, and lasts
    /// while any port is a member, as this one may be. So the next request is a leave.
    Outdated,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Attachment {
    Detached,
    Attached(Qpn, Lid),
    /// The adapter has reached its limit of groups.
    Refused,
}

pub struct Group {
    partition: PartitionId,
    gid: Gid,
    destination: DestinationId,
    listening: Listening,
    membership: Membership,
    attachment: Attachment,
    retry: Timer,
    answered: Instant,
    last_used: Instant,
}

impl Keyed for Group {
    type Key = (PartitionId, Gid);

    fn key(&self) -> Self::Key {
        (self.partition, self.gid)
    }
}

impl Group {
    fn detach(&mut self, cx: &mut Context<impl Adapter>) {
        if let Attachment::Attached(qpn, lid) = self.attachment {
            cx.transport.detach(qpn, self.gid, lid);
            self.attachment = Attachment::Detached;
        }
    }

    fn reset(&mut self, cx: &mut Context<impl Adapter>) {
        self.detach(cx);
        (self.membership, self.attachment) = (Membership::Outside, Attachment::Detached);
        self.retry = Timer::default();
    }

    /// Attaches the partition's home `queue` under the group's present MLID, if it should be.
    fn attach(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &Destinations,
        queue: Option<Qpn>,
    ) -> Result<(), Error> {
        let is_wanted = self.membership == Membership::Full && self.listening != Listening::No;
        let lid = destinations.path(self.destination).map(|path| path.lid);
        let wanted = queue.zip(lid).filter(|_| is_wanted);
        if wanted.is_some_and(|(qpn, lid)| self.attachment == Attachment::Attached(qpn, lid)) {
            return Ok(());
        }
        self.detach(cx);
        let Some((qpn, lid)) = wanted else { return Ok(()) };
        let result = cx.transport.attach(qpn, self.gid, lid);
        self.attachment =
            if result.is_ok() { Attachment::Attached(qpn, lid) } else { Attachment::Refused };
        result
    }
}

pub struct Groups {
    table: Table<Group>,
    /// Places kept for the permanent groups of partitions that have not started yet.
    reserved: usize,
    /// Whether to leave a group that has lost its listeners.
    leaves: bool,
    /// Retries and renews joins, and expires listeners.
    sweep: Sweep,
}

impl Groups {
    pub fn new(optional: usize, partitions: usize, leaves: bool, seed: u64) -> Self {
        let reserved = PERMANENT * partitions;
        Self {
            table: Table::new(optional + reserved, seed),
            reserved,
            leaves,
            sweep: Sweep::default(),
        }
    }

    pub fn find(&self, key: (PartitionId, Gid)) -> Option<GroupId> {
        self.table.find(key)
    }

    pub fn is_listening(&self, id: GroupId) -> bool {
        self.table[id].listening != Listening::No
    }

    pub fn timer(&self) -> Timer {
        self.sweep.timer
    }

    pub fn reports(
        &self,
        destinations: &Destinations,
        partitions: &[PartitionEntry],
    ) -> impl Iterator<Item = report::Group> {
        self.table.values().map(|group| report::Group {
            vlan: partitions[group.partition.index()].vlan(),
            gid: group.gid,
            lid: destinations.path(group.destination).map(|path| path.lid),
            listening: group.listening != Listening::No,
            join: match group.attachment {
                Attachment::Refused => Resolution::NotAttached,
                _ => destinations.resolution(group.destination),
            },
        })
    }

    /// In a full table, a group that nobody here listens to makes room.
    fn find_or_add(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        (partition, gid): (PartitionId, Gid),
    ) -> Option<GroupId> {
        if let Some(id) = self.find((partition, gid)) {
            return Some(id);
        }
        if self.table.room() <= self.reserved {
            let victim = self.table.victim(|group| group.listening == Listening::No)?;
            self.remove(cx, destinations, victim);
        }
        self.table.insert(Group {
            partition,
            gid,
            destination: destinations.acquire(partition, gid, cx.now)?,
            listening: Listening::No,
            membership: Membership::Outside,
            attachment: Attachment::Detached,
            retry: Timer::default(),
            answered: cx.now,
            last_used: cx.now,
        })
    }

    fn remove(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        id: GroupId,
    ) {
        let mut group = self.table.remove(id);
        self.reserved += usize::from(group.listening == Listening::Always);
        group.detach(cx);
        destinations.release(cx, group.destination);
    }

    /// Replaces all of a partition's groups by its permanent ones.
    pub fn start_over(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        partition: PartitionId,
        permanent: [Gid; PERMANENT],
    ) {
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.table, |group| group.partition == partition) {
            self.remove(cx, destinations, id);
        }
        self.reserved -= PERMANENT;
        for gid in permanent {
            let id = self.find_or_add(cx, destinations, (partition, gid));
            self.table[id.expect("room is reserved")].listening = Listening::Always;
        }
    }

    fn of(&mut self, partition: PartitionId) -> impl Iterator<Item = &mut Group> {
        self.table.values_mut().filter(move |group| group.partition == partition)
    }

    /// Forgets what the subnet administrator said about a partition's groups.
    pub fn reset(&mut self, cx: &mut Context<impl Adapter>, partition: PartitionId) {
        self.of(partition).for_each(|group| group.reset(cx));
    }

    pub fn detach(&mut self, cx: &mut Context<impl Adapter>, partition: PartitionId) {
        self.of(partition).for_each(|group| group.detach(cx));
    }

    /// The destination of a packet for a group.
    pub fn send_to(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        key: (PartitionId, Gid),
    ) -> Result<DestinationId, DropReason> {
        let id = self.find_or_add(cx, destinations, key).ok_or(DropReason::GroupLimit)?;
        let group = &mut self.table[id];
        if group.membership != Membership::Full && cx.now >= group.answered + SENDER_TRUST {
            destinations.doubt(cx, group.destination, cx.now >= group.last_used + SENDER_PAUSE);
        }
        group.last_used = cx.now;
        Ok(group.destination)
    }

    pub fn listen_until(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        key @ (_, gid): (PartitionId, Gid),
        until: Instant,
    ) {
        let Some(id) = self.find_or_add(cx, destinations, key) else {
            if cx.counters.dropped(DropReason::GroupLimit) == 0 {
                log::warn!(
                    "the group table is full, so {gid} is not joined; listen to fewer groups"
                );
            }
            cx.counters.count_drop(DropReason::GroupLimit);
            return;
        };
        let group = &mut self.table[id];
        if group.listening == Listening::No {
            destinations.set_refusals(group.destination, 0);
            destinations.ask(group.destination, Priority::Urgent);
        }
        if group.listening != Listening::Always {
            group.listening = Listening::Until(until);
            self.sweep.timer.no_later_than(until);
        }
    }

    /// Changes when a group's listeners expire. Returns whether it has any that can.
    pub fn move_expiry(&mut self, id: GroupId, moved: impl Fn(Instant) -> Instant) -> bool {
        let Listening::Until(until) = &mut self.table[id].listening else { return false };
        *until = moved(*until);
        self.sweep.timer.no_later_than(*until);
        true
    }

    /// Lets none of a partition's listeners expire before `earliest`.
    pub fn postpone_expiry(&mut self, partition: PartitionId, earliest: Instant) {
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.table, |group| group.partition == partition) {
            self.move_expiry(id, |until| until.max(earliest));
        }
    }

    /// What to ask about a group other than broadcast.
    pub fn question(&self, id: GroupId) -> Question {
        match (self.table[id].membership, self.is_listening(id)) {
            (Membership::Outdated, _) => Question::Leave,
            (Membership::Full, false) if self.leaves => Question::Leave,
            (_, false) => Question::JoinToSend,
            (_, true) => Question::JoinToListen,
        }
    }

    /// Follows each broadcast join: renews the other groups that have listeners, and removes idle ones.
    pub fn rejoin(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        broadcast: GroupId,
        queue: Option<Qpn>,
    ) {
        let (partition, gid) = self.table[broadcast].key();
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.table, |it| it.partition == partition && it.gid != gid)
        {
            let Group { destination, listening, last_used, .. } = self.table[id];
            if listening != Listening::No {
                let is_new = destinations.resolution(destination) == Resolution::NotAsked;
                destinations
                    .ask(destination, if is_new { Priority::Urgent } else { Priority::Paced });
                // Its queue pair may have been replaced. If this fails, the answer tries again.
                let _ = self.table[id].attach(cx, destinations, queue);
            } else if cx.now >= last_used + SENDER_IDLE && !destinations.is_asking(destination) {
                self.remove(cx, destinations, id);
            }
        }
    }

    /// A join was granted, as a full member or only to send. An error is the adapter's refusal to
    /// attach `queue`.
    pub fn joined(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        (id, path, is_full): (GroupId, Path, bool),
        queue: Option<Qpn>,
    ) -> Result<(), Error> {
        let group = &mut self.table[id];
        group.membership = if is_full { Membership::Full } else { Membership::Outside };
        (group.answered, group.retry) = (cx.now, Timer::default());
        if group.attachment == Attachment::Refused {
            group.attachment = Attachment::Detached;
        }
        destinations.confirm(cx, group.destination, path);
        let result = group.attach(cx, destinations, queue);
        if is_full != self.is_listening(id) {
            self.follow_listeners(cx, destinations, id);
        }
        result
    }

    pub fn refused(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        (id, status, is_full): (GroupId, Status, bool),
    ) {
        let group = &mut self.table[id];
        let (gid, destination) = (group.gid, group.destination);
        let is_missing = !is_full
            && matches!(status, Status::INVALID | Status::NO_RECORDS | Status::TOO_FEW_COMPONENTS);
        if !is_missing && !destinations.is_refused(destination) {
            let level = if is_full { log::Level::Warn } else { log::Level::Debug };
            log::log!(level, "cannot join group {gid} ({status}); see the subnet manager's log");
        }
        group.reset(cx);
        let is_lasting = destinations.refusals(destination) >= REFUSALS_TOLERATED;
        if is_full && status == Status::INVALID && is_lasting {
            group.membership = Membership::Outdated;
        }
        let why = if is_missing { Resolution::NoListener } else { Resolution::Refused(status.0) };
        destinations.refuse(cx, destination, why);
        if is_full {
            self.retry_at(id, destinations.back_off(destination, LONGEST_LISTENER_RETRY, cx.now));
        } else if self.is_listening(id) {
            destinations.ask(destination, Priority::Urgent);
        } else {
            destinations.back_off(destination, LONGEST_SENDER_RETRY, cx.now);
        }
    }

    pub fn left(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        id: GroupId,
    ) {
        let destination = self.table[id].destination;
        self.table[id].reset(cx);
        destinations.left(cx, destination);
        if self.is_listening(id) || destinations.has_parked(destination) {
            destinations.ask(destination, Priority::Urgent);
        }
    }

    /// Acts on a membership that no longer matches the listeners.
    fn follow_listeners(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        id: GroupId,
    ) {
        let group = &mut self.table[id];
        if group.listening != Listening::No {
            return destinations.ask(group.destination, Priority::Urgent);
        }
        group.detach(cx);
        match group.membership {
            Membership::Full if self.leaves => destinations.ask(group.destination, Priority::Paced),
            // It is no longer renewed, so it is trusted only as far as a sender's join.
            Membership::Full => group.membership = Membership::Outside,
            _ => {}
        }
    }

    pub fn retry_at(&mut self, id: GroupId, when: Instant) {
        self.table[id].retry.no_later_than(when);
        self.sweep.timer.no_later_than(when);
    }

    pub fn run_timers(
        &mut self,
        cx: &mut Context<impl Adapter>,
        destinations: &mut Destinations,
        partitions: &[PartitionEntry],
    ) {
        while let Some(id) = self.sweep.next(cx.now, &self.table, |_| true) {
            let Group { partition, destination, listening, .. } = self.table[id];
            let partition = &partitions[partition.index()];
            match listening {
                Listening::Until(until) if until > cx.now => self.sweep.timer.no_later_than(until),
                // Without carrier, listeners cannot answer.
                Listening::Until(_) if partition.state().is_up() => {
                    self.table[id].listening = Listening::No;
                    self.follow_listeners(cx, destinations, id);
                }
                _ => {}
            }
            if self.table[id].retry.fire(cx.now) && self.is_listening(id) {
                let is_broadcast = partition.broadcast() == Some(destination);
                destinations
                    .ask(destination, if is_broadcast { Priority::First } else { Priority::Paced });
            }
            if let Some(when) = self.table[id].retry.due() {
                self.sweep.timer.no_later_than(when);
            }
        }
    }
}
