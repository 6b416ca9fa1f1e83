//! One multicast group: what the Ethernet side wants of it, and what the port has been granted.

use smoltcp::time::{Duration, Instant};

use super::sa::Question;
use crate::adapter::Adapter;
use crate::link::ids::{DestinationId, PartitionId};
use crate::link::once::Once;
use crate::link::table::{Id, Keyed, Slab};
use crate::link::time::Timer;
use crate::link::transport::Context;
use crate::report::Resolution;
use crate::wire::mad::join_state::{FULL_MEMBER, SEND_ONLY_NON_MEMBER};
use crate::{Error, Gid, Lid, Qpn};

/// A group that we only send to can be deleted, and its MLID reused, without notice. So a packet
/// renews a join older than this.
const SENDER_TRUST: Duration = Duration::from_secs(4);
/// After a pause this long, the packet also waits for the answer.
const SENDER_PAUSE: Duration = Duration::from_secs(1);
const SENDER_IDLE: Duration = Duration::from_secs(120);

pub type GroupId = Id<Group>;

/// The join states that the link may give up. A port has one membership, with no count of its
/// users, but the kernel's driver never joins as a send-only non-member.
pub fn states_to_leave(as_listener: bool) -> u8 {
    SEND_ONLY_NON_MEMBER | if as_listener { FULL_MEMBER } else { 0 }
}

/// What the Ethernet side wants.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Listening {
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
    pub partition: PartitionId,
    pub gid: Gid,
    pub destination: DestinationId,
    listening: Listening,
    /// The lowest that a listener has asked with.
    rank: u32,
    membership: Membership,
    /// The bits of the port's join state that the link has been granted, and has not given up.
    /// OpenSM logs an error for a leave of any other.
    held: u8,
    /// Whether the last answer said that it does not exist.
    is_missing: bool,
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
    pub fn new(
        (partition, gid): (PartitionId, Gid),
        destination: DestinationId,
        listening: Listening,
        now: Instant,
    ) -> Self {
        Self {
            partition,
            gid,
            destination,
            listening,
            rank: 0,
            membership: Membership::Outside,
            held: 0,
            is_missing: false,
            attachment: Attachment::Detached,
            retry: Timer::default(),
            answered: now,
            last_used: now,
        }
    }

    pub fn is_listening(&self) -> bool {
        self.listening != Listening::No
    }

    /// Changes when its listeners expire. Returns whether it has any that can.
    pub fn move_expiry(&mut self, timer: &mut Timer, moved: impl Fn(Instant) -> Instant) -> bool {
        let Listening::Until(until) = &mut self.listening else { return false };
        *until = moved(*until);
        timer.no_later_than(*until);
        true
    }

    pub fn listen_until(&mut self, until: Instant, rank: u32, timer: &mut Timer) {
        (self.listening, self.rank) = match self.listening {
            Listening::No => (Listening::Until(until), rank),
            Listening::Until(old) => (Listening::Until(until.max(old)), rank.min(self.rank)),
            Listening::Always => return,
        };
        timer.no_later_than(until);
    }

    /// `None` unless it has listeners that can be turned away.
    pub fn rank(&self) -> Option<u32> {
        matches!(self.listening, Listening::Until(_)).then_some(self.rank)
    }

    pub fn is_attached(&self) -> bool {
        matches!(self.attachment, Attachment::Attached(..))
    }

    /// Gives its place in the adapter to another group.
    pub fn yield_attachment(&mut self, cx: &mut Context<impl Adapter>) {
        self.detach(cx);
        self.attachment = Attachment::Refused;
    }

    /// Which of these bits of the join state the port holds.
    pub fn holds(&self, states: u8) -> u8 {
        self.held & states
    }

    /// Another link on this port has joined it to send.
    pub fn hold_as_sender(&mut self) {
        self.held |= SEND_ONLY_NON_MEMBER;
    }

    /// A subnet manager that has restarted knows no sender, and no join will remind it.
    pub fn forget_sending(&mut self) {
        self.held &= FULL_MEMBER;
    }

    /// What a look at the group, or a refused join, has shown.
    pub fn set_missing(&mut self, is_missing: bool) {
        self.is_missing = is_missing;
    }

    /// Returns whether its listeners have just expired.
    pub fn expire_listeners(&mut self, now: Instant) -> bool {
        let is_over = matches!(self.listening, Listening::Until(end) if end <= now);
        if is_over {
            self.listening = Listening::No;
        }
        is_over
    }

    /// Stops receiving the group. Returns whether to send a leave, which only `leaves` allows.
    pub fn lost_listeners(&mut self, cx: &mut Context<impl Adapter>, leaves: bool) -> bool {
        self.detach(cx);
        if self.membership == Membership::Full && !leaves {
            // The membership is no longer renewed, so it is trusted only as far as a sender's join.
            self.membership = Membership::Outside;
        }
        self.membership == Membership::Full
    }

    /// Notes a packet. If the join must be renewed, returns whether the packet waits for that.
    pub fn sent_to(&mut self, now: Instant) -> Option<bool> {
        let is_old = self.membership != Membership::Full && now >= self.answered + SENDER_TRUST;
        let last_used = core::mem::replace(&mut self.last_used, now);
        is_old.then(|| now >= last_used + SENDER_PAUSE)
    }

    pub fn is_idle(&self, now: Instant) -> bool {
        now >= self.last_used + SENDER_IDLE
    }

    pub fn retry_at(&mut self, when: Instant, timer: &mut Timer) {
        self.retry.no_later_than(when);
        timer.no_later_than(when);
    }

    /// Whether to join again now. It also sets `timer` for the group's later deadlines.
    pub fn is_retry_due(&mut self, now: Instant, timer: &mut Timer) -> bool {
        let is_due = self.retry.fire(now) && self.is_listening();
        let expiry = if let Listening::Until(end) = self.listening { Some(end) } else { None };
        let deadlines = expiry.into_iter().chain(self.retry.due());
        deadlines.filter(|&when| when > now).for_each(|when| timer.no_later_than(when));
        is_due
    }

    /// How the join stands, given what is known of the path.
    pub fn resolution(&self, path: Resolution) -> Resolution {
        if self.attachment == Attachment::Refused { Resolution::NotAttached } else { path }
    }

    /// What to ask next. `leaves` says whether a group without listeners is left.
    pub fn question(&self, leaves: bool, now: Instant) -> Question {
        let unused = self.holds(states_to_leave(leaves));
        match (self.membership, self.is_listening()) {
            (Membership::Outdated, _) => Question::Leave(FULL_MEMBER),
            (_, true) => Question::JoinToListen,
            (Membership::Full, _) if leaves => Question::Leave(unused),
            _ if self.is_idle(now) && unused != 0 => Question::Leave(unused),
            _ if self.is_missing => Question::Exists,
            _ => Question::JoinToSend,
        }
    }

    pub fn joined(&mut self, is_full: bool, now: Instant) {
        self.membership = if is_full { Membership::Full } else { Membership::Outside };
        self.held |= if is_full { FULL_MEMBER } else { SEND_ONLY_NON_MEMBER };
        self.is_missing = false;
        (self.answered, self.retry) = (now, Timer::default());
        if self.attachment == Attachment::Refused {
            self.attachment = Attachment::Detached;
        }
    }

    pub fn refused(&mut self, cx: &mut Context<impl Adapter>, is_outdated: bool) {
        self.reset(cx);
        if is_outdated {
            self.membership = Membership::Outdated;
        }
    }

    /// Forgets what the subnet administrator said.
    pub fn reset(&mut self, cx: &mut Context<impl Adapter>) {
        self.detach(cx);
        (self.membership, self.attachment) = (Membership::Outside, Attachment::Detached);
        (self.held, self.retry) = (0, Timer::default());
    }

    /// Attaches a queue pair under an MLID, if the port is a member and somebody listens.
    pub fn attach(
        &mut self,
        cx: &mut Context<impl Adapter>,
        at: Option<(Qpn, Lid)>,
    ) -> Result<(), Error> {
        let wanted = at.filter(|_| self.membership == Membership::Full && self.is_listening());
        if wanted.is_none_or(|(qpn, lid)| self.attachment != Attachment::Attached(qpn, lid)) {
            self.detach(cx);
            if let Some((qpn, lid)) = wanted {
                self.attachment = Attachment::Refused;
                cx.transport.attach(qpn, self.gid, lid)?;
                self.attachment = Attachment::Attached(qpn, lid);
            }
        }
        Ok(())
    }

    pub fn detach(&mut self, cx: &mut Context<impl Adapter>) {
        if let Attachment::Attached(qpn, lid) = self.attachment {
            cx.transport.detach(qpn, self.gid, lid);
            self.attachment = Attachment::Detached;
        }
    }
}

/// How many groups have listeners that can be turned away.
pub struct Quota {
    limit: usize,
    used: usize,
    /// No such group has a higher rank, so a listener that floods is refused without a search.
    highest_rank: u32,
    is_full: Once,
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: 0, highest_rank: 0, is_full: Once::default() }
    }

    pub fn added(&mut self, rank: u32) {
        (self.used, self.highest_rank) = (self.used + 1, self.highest_rank.max(rank));
    }

    pub fn removed(&mut self, was_counted: bool) {
        self.used -= usize::from(was_counted);
    }

    /// Whether there is no room for `wanted`, which the log is told once.
    pub fn is_full(&mut self, wanted: Gid) -> bool {
        if self.used >= self.limit && self.is_full.is_first() {
            log::warn!(
                "the group table is full at {wanted}, so the station with most groups loses some; listen to fewer"
            );
        }
        self.used >= self.limit
    }

    /// The group that gives way to one of `rank`.
    pub fn rival(&mut self, groups: &Slab<Group>, rank: u32) -> Option<GroupId> {
        if rank >= self.highest_rank {
            return None;
        }
        let (id, weakest) = groups.iter().max_by_key(|(_, group)| group.rank())?;
        self.highest_rank = weakest.rank()?;
        (self.highest_rank > rank).then_some(id)
    }
}
