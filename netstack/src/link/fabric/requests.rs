//! Sends each destination's request to the subnet administrator, and passes the answer, or the
//! lack of one, to the peer's path, the group or the partition that asked.

use super::destinations::Destination;
use super::partition::AfterRefusal;
use super::sa::{Priority, Question, Request};
use super::{Fabric, Joined};
use crate::adapter::{Adapter, MAD_LEN, Management};
use crate::link::ids::DestinationId;
use crate::link::transport::Context;
use crate::wire::mad::{Mad, MemberRecord, Record, Status};
use crate::{DownReason, LinkState};

/// One lost packet says nothing about the subnet manager, and must not hide a known reason.
const TIMEOUTS_TOLERATED: u8 = 1;

impl Fabric {
    #[inline]
    pub fn awaits_answers(&self) -> bool {
        self.destinations.sa().is_waiting()
    }

    pub fn sa_is_silent(&self) -> bool {
        self.destinations.sa().is_silent()
    }

    #[inline]
    pub fn send_requests(&mut self, cx: &mut Context<impl Adapter + Management>) {
        while let Some(id) = self.destinations.next_to_ask(cx.now) {
            self.send_request(cx, id);
        }
    }

    #[cold]
    fn send_request(&mut self, cx: &mut Context<impl Adapter + Management>, id: DestinationId) {
        let destination @ &Destination { partition, gid, parked, .. } = &self.destinations[id];
        let (group, partition) = (self.groups.find((partition, gid)), self.partition(partition));
        let question = match (group.map(|group| &self.groups[group]), self.leaving) {
            (None, _) => Some(Question::Path),
            (Some(group), Some(states)) => {
                Some(group.holds(states)).filter(|&held| held != 0).map(Question::Leave)
            }
            _ if partition.broadcast == Some(id) => partition.question(),
            // The packet that asked has been dropped meanwhile.
            (Some(group), _)
                if !group.is_listening()
                    && destination.is_guess()
                    && parked == 0
                    && group.holds(u8::MAX) == 0 =>
            {
                None
            }
            // The link on duty may be on this port, and so rely on the same membership.
            (Some(group), _) => Some(group.question(self.leaves_groups, cx.now)).filter(|it| {
                !(partition.is_standing_by && matches!(it, Question::Leave(_)))
                    || group.is_listening()
            }),
        };
        let Some(question) = question else { return self.destinations.skip_request(id) };
        let (port_gid, pkey) = (cx.transport.port().gid, partition.pkey());
        let broadcast = MemberRecord { port_gid, pkey, ..partition.parameters };
        let transaction = self.destinations.begin_request(id, question, cx.now);
        cx.counters.sa_requests += 1;
        cx.transport.send_mad(&question.compose(transaction, gid, &broadcast).emit());
    }

    pub fn accept_answer(
        &mut self,
        cx: &mut Context<impl Adapter>,
        bytes: &[u8; MAD_LEN],
    ) -> Option<Joined> {
        let destinations = &mut self.destinations;
        match Mad::parse(bytes).and_then(|mad| Some((destinations.sa().find(&mad, cx.now)?, mad))) {
            // As good as silence, and its timeout paces the retry.
            Some((_, mad)) if mad.status.is_unavailable() => None,
            Some((request, mad))
                if request.question.is_answered_by(destinations[request.destination].gid, &mad) =>
            {
                cx.counters.sa_refusals += u64::from(mad.status != Status::OK);
                destinations.answered(cx, &request);
                self.pass_on(cx, &request, &mad)
            }
            _ => {
                cx.counters.sa_stray_answers += 1;
                None
            }
        }
    }

    fn pass_on(
        &mut self,
        cx: &mut Context<impl Adapter>,
        request: &Request,
        mad: &Mad,
    ) -> Option<Joined> {
        let (id, is_granted) = (request.destination, mad.status == Status::OK);
        let Destination { partition, gid, .. } = self.destinations[id];
        let Some(group) = self.groups.find((partition, gid)) else {
            match mad.record {
                Record::Path(record) if is_granted => {
                    self.destinations.confirm(cx, id, record.path)
                }
                _ => self.destinations.path_refused(cx, id, mad.status),
            }
            return None;
        };
        let answer = match mad.record {
            Record::Member(record) if is_granted => Ok(record),
            _ => Err(mad.status),
        };
        let is_full = request.question == Question::JoinToListen;
        match (request.question, answer) {
            (Question::Leave(_), _) => self.group_left(cx, group),
            (Question::Exists, Ok(_)) => {
                self.groups[group].set_missing(false);
                self.destinations.ask(id, Priority::Urgent);
            }
            (Question::JoinBroadcast, Ok(record)) => {
                match self.broadcast_joined(cx, group, &record) {
                    Ok(joined) => return Some(joined),
                    Err(reason) => self.retry_broadcast(cx, group, Some(reason)),
                }
            }
            (Question::JoinBroadcast, Err(status)) => {
                let earlier = self.destinations[id].refusals;
                match self.partitions[partition.index()].refused(status, earlier) {
                    AfterRefusal::Diagnose => self.destinations.ask(id, Priority::First),
                    AfterRefusal::Retry(reason) => self.retry_broadcast(cx, group, reason),
                }
            }
            (Question::DescribeBroadcast, _) => {
                let reason = self.partition(partition).diagnose(answer, cx.transport.port());
                self.retry_broadcast(cx, group, Some(reason));
            }
            // A group that is not attached has been counted, and is tried again at each renewal.
            (_, Ok(record)) => _ = self.group_joined(cx, group, record.path, is_full),
            (_, Err(status)) => self.group_refused(cx, group, status, is_full),
        }
        None
    }

    /// Ends the requests and parked packets that have waited too long.
    #[inline]
    pub fn expire(&mut self, cx: &mut Context<impl Adapter>) {
        while let Some(request) = self.destinations.take_expired(cx) {
            self.timed_out(cx, &request);
        }
        self.destinations.expire_parked(cx);
    }

    #[cold]
    fn timed_out(&mut self, cx: &mut Context<impl Adapter>, request: &Request) {
        let (id, sm_lid) = (request.destination, cx.transport.port().sm_lid);
        cx.counters.sa_timeouts += 1;
        if self.destinations.sa().has_just_fallen_silent() && self.state().is_up() {
            log::warn!(
                "the subnet manager (SA) at LID {sm_lid} does not answer: known peers work, new ones wait; \
                 check that it is running (sminfo)"
            );
        }
        // The subnet manager may have moved without an event.
        self.port_timer.no_later_than(cx.now);
        let Destination { partition, gid, timeouts, parked, .. } = self.destinations[id];
        match (request.question, self.groups.find((partition, gid))) {
            (Question::JoinBroadcast | Question::DescribeBroadcast, _) => {
                // Silence is no reason to go down: the fabric forwards without a subnet manager.
                if !self.is_up(partition) && timeouts > TIMEOUTS_TOLERATED {
                    let state = LinkState::Down(DownReason::SaSilent(sm_lid));
                    self.partitions[partition.index()].set_state(&mut cx.counters, state);
                }
                self.destinations.ask(id, Priority::First);
            }
            (Question::Leave(_), Some(group)) => self.group_left(cx, group),
            _ if parked > 0 => self.destinations.ask_for_parked(id),
            (_, Some(group)) if self.groups[group].is_listening() => {
                self.destinations.ask(id, Priority::Paced);
            }
            // The next packet asks again.
            _ => {}
        }
    }
}
