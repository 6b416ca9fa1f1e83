//! The client of the subnet administrator: what a request says, and when it goes out.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use smoltcp::time::{Duration, Instant};

use crate::adapter::Path;
use crate::link::ids::DestinationId;
use crate::wire::mad::{Mad, MemberRecord, Method, PathRecord, Record, Status, join_state, mask};
use crate::{Gid, Lid};

/// Requests that may be unanswered at once.
pub const WINDOW: usize = 16;
/// The part of them that guesses and bulk leave free.
const KEPT_FREE: usize = 4;
/// How long after its request has timed out an answer is still taken.
const LATE: Duration = Duration::from_secs(8);
/// Requests that only confirm what works go out this far apart. A subnet manager that has just
/// restarted hears from every node at once.
const PACE: Duration = Duration::from_millis(4);
/// How many of them may go together after a pause.
const BURST: u32 = 8;
/// Timeouts in a row, with no answer between them, that count as silence.
const SILENCE: u8 = 3;
/// A subnet manager that has just started may refuse what it will soon grant.
pub const REFUSALS_TOLERATED: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// Carrier depends on it.
    First,
    /// Traffic is waiting.
    Urgent,
    Paced,
    /// Traffic is waiting, for a group that may not exist.
    Guess,
    /// One of many joins for one listener, or a leave.
    Bulk,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Question {
    /// The LID, service level and rate for a peer's GID (RFC 4391 §9.1.2).
    Path,
    /// The join that sets up a partition (RFC 4391 §5).
    JoinBroadcast,
    /// The broadcast group's parameters, to explain a refused join.
    DescribeBroadcast,
    /// Creates the group if need be, with the broadcast group's parameters (RFC 4391 §10).
    JoinToListen,
    JoinToSend,
    /// Whether a group that was missing exists now. OpenSM logs an error for each join of one.
    Exists,
    /// Gives up these bits of the port's join state.
    Leave(u8),
}

impl Question {
    /// `broadcast` is the partition's broadcast group, with our own port's GID and P_Key.
    pub fn compose(self, transaction: u32, gid: Gid, broadcast: &MemberRecord) -> Mad {
        let (port_gid, pkey) = (broadcast.port_gid, broadcast.pkey.as_full_member());
        let base = if self == Self::JoinToListen { *broadcast } else { MemberRecord::default() };
        let mut member =
            MemberRecord { port_gid, pkey, join_state: join_state::FULL_MEMBER, ..base };
        (member.path.lid, member.path.route.gid) = (Lid::default(), gid);
        let (method, mask, record) = match self {
            Self::JoinBroadcast => (Method::Set, mask::JOIN, Record::Member(member)),
            Self::DescribeBroadcast | Self::Exists => {
                (Method::Get, mask::GROUP_BY_MGID, Record::Member(member))
            }
            Self::JoinToListen => (Method::Set, mask::JOIN_OR_CREATE, Record::Member(member)),
            Self::Leave(join_state) => {
                (Method::Delete, mask::LEAVE, Record::Member(MemberRecord { join_state, ..member }))
            }
            // A send-only join cannot create a group, so senders use up no MLIDs.
            Self::JoinToSend => {
                member.join_state = join_state::SEND_ONLY_NON_MEMBER;
                (Method::Set, mask::JOIN, Record::Member(member))
            }
            Self::Path => {
                let mut path = Path::default();
                path.route.gid = gid;
                path.route.traffic_class = broadcast.path.route.traffic_class;
                let record = PathRecord { path, source_gid: port_gid, pkey, ..Default::default() };
                (Method::Get, mask::PATH, Record::Path(record))
            }
        };
        Mad { method, status: Status::OK, transaction: transaction.into(), mask, record }
    }

    /// Whether `mad` is a refusal, or a record about `gid` with a LID of the right kind.
    pub fn is_answered_by(self, gid: Gid, mad: &Mad) -> bool {
        let is_plausible = match (self, mad.record) {
            (Self::Leave(_), _) => true,
            (Self::Path, Record::Path(PathRecord { path, .. })) => {
                path.route.gid == gid && path.lid.is_unicast()
            }
            (Self::Path, _) | (_, Record::Path(_)) => false,
            (_, Record::Member(MemberRecord { path, .. })) => {
                path.route.gid == gid && path.lid.is_multicast()
            }
        };
        mad.method.is_response() && (is_plausible || mad.status != Status::OK)
    }
}

/// A request that has been sent.
#[derive(Clone, Copy)]
pub struct Request {
    pub destination: DestinationId,
    pub question: Question,
    transaction: u32,
    deadline: Instant,
}

/// A destination is in at most one of the queues and `unanswered`.
pub struct Client {
    urgent: VecDeque<DestinationId>,
    paced: VecDeque<DestinationId>,
    guesses: VecDeque<DestinationId>,
    bulk: VecDeque<DestinationId>,
    unanswered: Vec<Request>,
    /// The last requests to time out. A busy administrator's answer is as good late.
    overdue: VecDeque<Request>,
    next_transaction: u32,
    next_paced: Instant,
    timeouts_in_a_row: u8,
}

impl Client {
    pub fn new(destinations: usize, groups: usize, seed: u64, now: Instant) -> Self {
        Self {
            urgent: VecDeque::with_capacity(destinations),
            paced: VecDeque::with_capacity(destinations),
            guesses: VecDeque::with_capacity(groups),
            bulk: VecDeque::with_capacity(groups),
            unanswered: Vec::with_capacity(WINDOW),
            overdue: VecDeque::with_capacity(2 * WINDOW),
            next_transaction: seed as u32,
            next_paced: now,
            timeouts_in_a_row: 0,
        }
    }

    #[inline]
    pub fn is_waiting(&self) -> bool {
        !self.unanswered.is_empty()
    }

    pub fn is_silent(&self) -> bool {
        self.timeouts_in_a_row >= SILENCE
    }

    /// Whether a guess would have to wait its turn.
    pub fn has_backlog(&self) -> bool {
        self.unanswered.len() + self.guesses.len() >= WINDOW - KEPT_FREE
    }

    #[inline]
    fn has_background_work(&self) -> bool {
        self.guesses.len() + self.bulk.len() > 0 && self.unanswered.len() < WINDOW - KEPT_FREE
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let next_request = match self.unanswered.len() {
            WINDOW.. => None,
            _ if !self.urgent.is_empty() || self.has_background_work() => Some(now),
            _ => self.paced.front().map(|_| self.next_paced),
        };
        self.unanswered.iter().map(|request| request.deadline).chain(next_request).min()
    }

    pub fn enqueue(&mut self, destination: DestinationId, priority: Priority) {
        match priority {
            Priority::First => self.urgent.push_front(destination),
            Priority::Urgent => self.urgent.push_back(destination),
            Priority::Paced => self.paced.push_back(destination),
            Priority::Guess => self.guesses.push_back(destination),
            Priority::Bulk => self.bulk.push_back(destination),
        }
    }

    pub fn cancel(&mut self, cancelled: impl Fn(DestinationId) -> bool) {
        for queue in [&mut self.urgent, &mut self.paced, &mut self.guesses, &mut self.bulk] {
            queue.retain(|&destination| !cancelled(destination));
        }
        self.unanswered.retain(|request| !cancelled(request.destination));
        self.overdue.retain(|request| !cancelled(request.destination));
    }

    /// Cancels all of one destination's, and searches the queues only if it `is_asking`.
    pub fn forget(&mut self, destination: DestinationId, is_asking: bool) {
        if is_asking {
            self.cancel(|other| other == destination);
        }
        self.overdue.retain(|request| request.destination != destination);
    }

    /// Queues again what is unanswered: it went to a subnet manager that is gone, or has forgotten.
    pub fn repeat(&mut self) {
        self.urgent.extend(self.unanswered.drain(..).map(|request| request.destination));
        self.overdue.clear();
    }

    /// The destination whose turn it is. The caller passes it to [`Self::begin`].
    #[inline(always)]
    pub fn next(&mut self, now: Instant) -> Option<DestinationId> {
        if self.unanswered.len() == WINDOW {
            return None;
        }
        if let Some(destination) = self.urgent.pop_front() {
            return Some(destination);
        }
        if !self.paced.is_empty() && self.next_paced <= now {
            self.next_paced = self.next_paced.max(now - PACE * BURST) + PACE;
            return self.paced.pop_front();
        }
        if !self.has_background_work() {
            return None;
        }
        // The two take turns.
        let guess = self.next_transaction.is_multiple_of(2).then(|| self.guesses.pop_front());
        guess.flatten().or_else(|| self.bulk.pop_front()).or_else(|| self.guesses.pop_front())
    }

    /// Returns the transaction id to send.
    pub fn begin(
        &mut self,
        destination: DestinationId,
        question: Question,
        deadline: Instant,
    ) -> u32 {
        self.overdue.retain(|old| old.destination != destination || old.question == question);
        let transaction = self.next_transaction;
        self.next_transaction = transaction.wrapping_add(1);
        self.unanswered.push(Request { destination, question, transaction, deadline });
        transaction
    }

    pub fn find(&self, answer: &Mad, now: Instant) -> Option<Request> {
        let mut sent = self.unanswered.iter().chain(&self.overdue);
        // The kernel overwrites the upper half of the id.
        let request = sent.find(|sent| sent.transaction == answer.transaction as u32)?;
        (now < request.deadline + LATE).then_some(*request)
    }

    /// A late answer also ends the repeat of its request.
    pub fn answered(&mut self, request: &Request, is_asking: bool) {
        let position =
            self.unanswered.iter().position(|sent| sent.destination == request.destination);
        let was_sent = position.map(|position| self.unanswered.swap_remove(position)).is_some();
        self.forget(request.destination, is_asking && !was_sent);
        if self.is_silent() {
            log::info!("the subnet administrator answers again");
        }
        self.timeouts_in_a_row = 0;
    }

    #[inline]
    pub fn take_expired(&mut self, now: Instant) -> Option<Request> {
        let position = self.unanswered.iter().position(|sent| sent.deadline <= now)?;
        self.timeouts_in_a_row = self.timeouts_in_a_row.saturating_add(1);
        if self.overdue.len() == 2 * WINDOW {
            self.overdue.pop_front();
        }
        self.overdue.push_back(self.unanswered.swap_remove(position));
        self.overdue.back().copied()
    }

    /// Whether the last timeout was the one that made it count as silent.
    pub fn has_just_fallen_silent(&self) -> bool {
        self.timeouts_in_a_row == SILENCE
    }
}
