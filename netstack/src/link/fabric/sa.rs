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
    Leave,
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
            Self::DescribeBroadcast => (Method::Get, mask::GROUP_BY_MGID, Record::Member(member)),
            Self::JoinToListen => (Method::Set, mask::JOIN_OR_CREATE, Record::Member(member)),
            Self::Leave => (Method::Delete, mask::LEAVE, Record::Member(member)),
            // A send-only join cannot create a group, so senders, which never leave, use up no MLIDs.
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
            (Self::Leave, _) => true,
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

/// A destination is in at most one of the three lists.
pub struct Client {
    urgent: VecDeque<DestinationId>,
    paced: VecDeque<DestinationId>,
    unanswered: Vec<Request>,
    next_transaction: u32,
    next_paced: Instant,
    timeouts_in_a_row: u8,
}

impl Client {
    pub fn new(destinations: usize, seed: u64, now: Instant) -> Self {
        Self {
            urgent: VecDeque::with_capacity(destinations),
            paced: VecDeque::with_capacity(destinations),
            unanswered: Vec::with_capacity(WINDOW),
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

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let next_request = match self.unanswered.len() {
            WINDOW.. => None,
            _ if !self.urgent.is_empty() => Some(now),
            _ => self.paced.front().map(|_| self.next_paced),
        };
        self.unanswered.iter().map(|request| request.deadline).chain(next_request).min()
    }

    pub fn enqueue(&mut self, destination: DestinationId, priority: Priority) {
        match priority {
            Priority::First => self.urgent.push_front(destination),
            Priority::Urgent => self.urgent.push_back(destination),
            Priority::Paced => self.paced.push_back(destination),
        }
    }

    pub fn cancel(&mut self, cancelled: impl Fn(DestinationId) -> bool) {
        self.urgent.retain(|&destination| !cancelled(destination));
        self.paced.retain(|&destination| !cancelled(destination));
        self.unanswered.retain(|request| !cancelled(request.destination));
    }

    /// Queues again what is unanswered: it went to a subnet manager that is gone, or has forgotten.
    pub fn repeat(&mut self) {
        self.urgent.extend(self.unanswered.drain(..).map(|request| request.destination));
    }

    /// The destination whose turn it is. The caller passes it to [`Self::begin`].
    #[inline]
    pub fn next(&mut self, now: Instant) -> Option<DestinationId> {
        if self.unanswered.len() == WINDOW {
            return None;
        }
        self.urgent.pop_front().or_else(|| {
            let destination = (self.next_paced <= now).then(|| self.paced.pop_front())??;
            self.next_paced = self.next_paced.max(now - PACE * BURST) + PACE;
            Some(destination)
        })
    }

    /// Returns the transaction id to send.
    pub fn begin(
        &mut self,
        destination: DestinationId,
        question: Question,
        deadline: Instant,
    ) -> u32 {
        let transaction = self.next_transaction;
        self.next_transaction = transaction.wrapping_add(1);
        self.unanswered.push(Request { destination, question, transaction, deadline });
        transaction
    }

    pub fn find(&self, answer: &Mad) -> Option<Request> {
        // The kernel overwrites the upper half of the id.
        self.unanswered.iter().find(|sent| sent.transaction == answer.transaction as u32).copied()
    }

    pub fn answered(&mut self, request: &Request) {
        self.unanswered.retain(|sent| sent.transaction != request.transaction);
        if self.is_silent() {
            log::info!("the subnet administrator answers again");
        }
        self.timeouts_in_a_row = 0;
    }

    #[inline]
    pub fn take_expired(&mut self, now: Instant) -> Option<Request> {
        let position = self.unanswered.iter().position(|sent| sent.deadline <= now)?;
        self.timeouts_in_a_row = self.timeouts_in_a_row.saturating_add(1);
        Some(self.unanswered.swap_remove(position))
    }

    /// Whether the last timeout was the one that made it count as silent.
    pub fn has_just_fallen_silent(&self) -> bool {
        self.timeouts_in_a_row == SILENCE
    }
}
