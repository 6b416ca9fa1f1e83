//! The client of the subnet administrator: one request at a time for each route, a few at a time in all.

use alloc::collections::VecDeque;
use alloc::vec::Vec;

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::routes::RouteId;
use crate::adapter::{Adapter, MAD_LEN, Management, Path};
use crate::wire::datagram::Envelope;
use crate::wire::mad::{Mad, MemberRecord, Method, PathRecord, Record, Status, join_state, mask};
use crate::{Lid, PKey, QKey, Qpn};

/// Requests that may be unanswered at once.
const WINDOW: usize = 16;
/// Requests that only confirm what works go out this far apart. A subnet manager that has just
/// restarted hears from every node at once.
const PACE: Duration = Duration::from_millis(4);
/// How many of them may go together after a pause.
const BURST: u32 = 8;
const LONGEST_WAIT: Duration = Duration::from_secs(4);
/// Timeouts in a row, with no answer between them, that count as silence.
const SILENCE: u8 = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Priority {
    /// Carrier depends on it.
    First,
    /// Traffic is waiting.
    Urgent,
    Paced,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Question {
    Path,
    JoinBroadcast,
    DescribeBroadcast,
    JoinToListen,
    JoinToSend,
    Leave,
}

struct Transaction {
    id: u32,
    route: RouteId,
    question: Question,
    deadline: Instant,
}

/// A route is in at most one of the three lists, and exactly while its `asking` is set.
pub struct Client {
    urgent: VecDeque<RouteId>,
    paced: VecDeque<RouteId>,
    unanswered: Vec<Transaction>,
    next_id: u32,
    next_paced: Instant,
    timeouts_in_a_row: u8,
}

impl Client {
    pub fn new(routes: usize, seed: u64, now: Instant) -> Self {
        Self {
            urgent: VecDeque::with_capacity(routes),
            paced: VecDeque::with_capacity(routes),
            unanswered: Vec::with_capacity(WINDOW),
            next_id: seed as u32,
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
        self.unanswered.iter().map(|transaction| transaction.deadline).chain(next_request).min()
    }

    /// Forgets the requests for some routes. The caller clears their `asking`.
    pub fn cancel(&mut self, cancelled: impl Fn(RouteId) -> bool) {
        self.urgent.retain(|&route| !cancelled(route));
        self.paced.retain(|&route| !cancelled(route));
        self.unanswered.retain(|transaction| !cancelled(transaction.route));
    }

    #[inline]
    fn next(&mut self, now: Instant) -> Option<RouteId> {
        if self.unanswered.len() == WINDOW {
            return None;
        }
        self.urgent.pop_front().or_else(|| {
            let route = (self.next_paced <= now).then(|| self.paced.pop_front())??;
            self.next_paced = self.next_paced.max(now - PACE * BURST) + PACE;
            Some(route)
        })
    }
}

impl<A: Adapter + Management> Link<A> {
    /// Queues the request that a route needs, unless it has one.
    pub(super) fn ask(&mut self, route: RouteId, priority: Priority) {
        if core::mem::replace(&mut self.routes[route].asking, true) {
            return;
        }
        match priority {
            Priority::First => self.sa.urgent.push_front(route),
            Priority::Urgent => self.sa.urgent.push_back(route),
            Priority::Paced => self.sa.paced.push_back(route),
        }
    }

    /// Takes back what is unanswered: it went to a subnet manager that is gone, or has forgotten.
    pub(super) fn repeat_requests(&mut self) {
        self.sa.urgent.extend(self.sa.unanswered.drain(..).map(|transaction| transaction.route));
    }

    #[inline]
    pub(super) fn send_requests(&mut self) {
        while let Some(route) = self.sa.next(self.now) {
            self.send_request(route);
        }
    }

    fn send_request(&mut self, route: RouteId) {
        let question = self.question_for(route);
        let id = self.sa.next_id;
        self.sa.next_id = id.wrapping_add(1);
        // The wait doubles as the backoff, so a slow administrator gets more time too.
        let deadline = self.now + self.jitter.backoff(self.routes[route].timeouts, LONGEST_WAIT);
        self.sa.unanswered.push(Transaction { id, route, question, deadline });
        let (method, mask, record) = self.compose(route, question);
        let mad = Mad { method, status: Status::OK, transaction: id.into(), mask, record }.emit();
        self.counters.sa_requests += 1;
        self.observe_mad(self.port.lid, self.port.sm_lid, &mad);
        self.dma.control().send_mad(self.port.sm_lid, &mad);
    }

    fn compose(&self, route: RouteId, question: Question) -> (Method, u64, Record) {
        let route = &self.routes[route];
        let partition = self.partition(route.partition);
        let pkey = partition.pkey().as_full_member();
        let mut member = match question {
            Question::JoinToListen => partition.parameters,
            _ => MemberRecord::default(),
        };
        member.path.lid = Lid::default();
        member.path.route.gid = route.gid;
        member.port_gid = self.port.gid;
        member.pkey = pkey;
        member.join_state = join_state::FULL_MEMBER;
        let (method, mask) = match question {
            Question::JoinBroadcast => (Method::Set, mask::JOIN),
            Question::DescribeBroadcast => (Method::Get, mask::GROUP_BY_MGID),
            Question::JoinToListen => (Method::Set, mask::JOIN_OR_CREATE),
            Question::Leave => (Method::Delete, mask::LEAVE),
            // This state never creates a group, so a sender, which never leaves, uses up no MLIDs.
            Question::JoinToSend => {
                member.join_state = join_state::SEND_ONLY_NON_MEMBER;
                (Method::Set, mask::JOIN)
            }
            Question::Path => {
                let mut path = Path::default();
                path.route.gid = route.gid;
                path.route.traffic_class = partition.parameters.path.route.traffic_class;
                let source_gid = self.port.gid;
                let record = PathRecord { path, source_gid, pkey, ..PathRecord::default() };
                return (Method::Get, mask::PATH, Record::Path(record));
            }
        };
        (method, mask, Record::Member(member))
    }

    /// Returns whether there were any.
    pub(super) fn take_answers(&mut self) -> bool {
        let mut bytes = [0; MAD_LEN];
        for taken in 0..2 * WINDOW {
            if self.has_failed() || !self.dma.control().receive_mad(&mut bytes) {
                return taken > 0;
            }
            self.observe_mad(self.port.sm_lid, self.port.lid, &bytes);
            if Mad::parse(&bytes).and_then(|mad| self.accept_answer(&mad)).is_none() {
                self.counters.sa_stray_answers += 1;
            }
        }
        true
    }

    fn accept_answer(&mut self, mad: &Mad) -> Option<()> {
        // The kernel overwrites the upper half of the id.
        let matches = |transaction: &Transaction| transaction.id == mad.transaction as u32;
        let position = self.sa.unanswered.iter().position(matches)?;
        let Transaction { route, question, .. } = self.sa.unanswered[position];
        if mad.status.is_unavailable() {
            // As good as silence, and its timeout paces the retry.
            return Some(());
        }
        let refused = mad.status != Status::OK;
        if !mad.method.is_response() || !(refused || self.is_plausible(route, question, mad)) {
            return None;
        }
        self.sa.unanswered.swap_remove(position);
        if self.sa.is_silent() {
            log::info!("the subnet administrator answers again");
        }
        self.sa.timeouts_in_a_row = 0;
        self.counters.sa_refusals += u64::from(refused);
        let entry = &mut self.routes[route];
        (entry.asking, entry.held, entry.timeouts) = (false, false, 0);
        match (question, mad.record) {
            (Question::Leave, _) => self.group_left(route),
            (Question::Path, Record::Path(record)) if !refused => {
                self.path_found(route, record.path)
            }
            (Question::Path, _) => self.path_refused(route, mad.status),
            (Question::JoinBroadcast, Record::Member(record)) if !refused => {
                self.broadcast_joined(route, &record);
            }
            (Question::JoinBroadcast, _) => self.broadcast_refused(route, mad.status),
            (Question::DescribeBroadcast, Record::Member(record)) if !refused => {
                self.broadcast_described(route, Ok(record));
            }
            (Question::DescribeBroadcast, _) => self.broadcast_described(route, Err(mad.status)),
            (_, Record::Member(record)) if !refused => {
                self.group_joined(route, record.path, question == Question::JoinToListen);
            }
            _ => self.group_refused(route, mad.status, question == Question::JoinToListen),
        }
        Some(())
    }

    /// Whether a granted request's record is about the route, with a LID of the right kind.
    fn is_plausible(&self, route: RouteId, question: Question, mad: &Mad) -> bool {
        let gid = self.routes[route].gid;
        match (question, mad.record) {
            (Question::Leave, _) => true,
            (Question::Path, Record::Path(record)) => {
                record.path.route.gid == gid && record.path.lid.is_unicast()
            }
            (Question::Path, _) | (_, Record::Path(_)) => false,
            (_, Record::Member(record)) => {
                record.path.route.gid == gid && record.path.lid.is_multicast()
            }
        }
    }

    pub(super) fn expire_requests(&mut self) {
        let now = self.now;
        while let Some(position) = self.sa.unanswered.iter().position(|sent| sent.deadline <= now) {
            let Transaction { route, question, .. } = self.sa.unanswered.swap_remove(position);
            self.counters.sa_timeouts += 1;
            self.sa.timeouts_in_a_row = self.sa.timeouts_in_a_row.saturating_add(1);
            if self.sa.timeouts_in_a_row == SILENCE && self.state().is_up() {
                log::warn!(
                    "the subnet manager (SA) at LID {} does not answer: known peers work, new ones wait; \
                     check that it is running (sminfo)",
                    self.port.sm_lid
                );
            }
            // The subnet manager may have moved without an event.
            self.timers.port.no_later_than(now);
            let entry = &mut self.routes[route];
            (entry.asking, entry.held) = (false, false);
            entry.timeouts = entry.timeouts.saturating_add(1);
            self.unpark(route);
            match question {
                Question::JoinBroadcast | Question::DescribeBroadcast => {
                    self.broadcast_unanswered(route);
                    self.ask(route, Priority::First);
                }
                Question::Leave => self.group_left(route),
                _ if self.routes[route].parked > 0 => self.ask(route, Priority::Urgent),
                _ if self.is_listening(route) => self.ask(route, Priority::Paced),
                // The next packet asks again.
                _ => {}
            }
        }
    }

    fn observe_mad(&mut self, source_lid: Lid, destination_lid: Lid, mad: &[u8; MAD_LEN]) {
        let Some(observer) = &mut self.observer else { return };
        let envelope = Envelope {
            source_lid,
            source_qpn: Qpn::MANAGEMENT,
            destination_lid,
            destination_qpn: Qpn::MANAGEMENT,
            pkey: PKey::DEFAULT,
            qkey: QKey::MANAGEMENT,
            ..Envelope::default()
        };
        observer(&envelope, mad);
    }
}
