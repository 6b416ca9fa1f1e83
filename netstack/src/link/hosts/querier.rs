//! InfiniBand has no promiscuous multicast, so the link must learn which groups the Ethernet side
//! listens to. Unless another querier does so, it keeps IGMP and MLD reports coming (RFC 3376,
//! RFC 3810).

use alloc::boxed::Box;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::time::{Duration, Instant};

use super::action::{Action, Conditions, SLOT_RETRY};
use crate::link::ids::PartitionId;
use crate::link::time::Timer;
use crate::translate::{icmp, membership};

/// The defaults of RFC 3376 §8: a listener may miss one query.
const QUERY_INTERVAL: Duration = Duration::from_secs(125);
pub const MEMBERSHIP: Duration = Duration::from_secs(260);
const OTHER_QUERIER_PRESENT: Duration = Duration::from_secs(255);
/// A tenth of the RFC's default, so that listeners are found soon after a start.
pub const RESPONSE_TIME: Duration = Duration::from_secs(1);
/// One answer to a query is spread over the query's response time, by default this (RFC 3376 §8.3).
pub const ONE_ANSWER: Duration = Duration::from_secs(10);
/// After a leave, how long the other listeners have to speak up.
pub const LAST_CALL: Duration = Duration::from_secs(4);

/// High addresses, so that a real querier wins the election (RFC 3376 §6.6.2, RFC 3810 §7.6.2).
pub const QUERIER_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0xfdff, 0xffff, 0xffff, 0xff00);
const QUERIER_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 254);
const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);

/// The source and destination of each message in a round. The first two tell a snooping bridge to
/// send us all multicast (RFC 4286). The rest are queries. A host with reverse-path filtering hears
/// only the one from 0.0.0.0, which would win a Linux bridge's election if the bridge looked at it.
const ROUND: [(IpAddr, IpAddr); 5] = [
    (IpAddr::V4(QUERIER_V4), IpAddr::V4(membership::ALL_SNOOPERS_V4)),
    (IpAddr::V6(QUERIER_V6), IpAddr::V6(membership::ALL_SNOOPERS_V6)),
    (IpAddr::V4(QUERIER_V4), IpAddr::V4(ALL_HOSTS)),
    (IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V4(ALL_HOSTS)),
    (IpAddr::V6(QUERIER_V6), IpAddr::V6(icmp::ALL_NODES)),
];

/// One step of a round.
pub enum Step {
    Send(Action),
    /// The round is over, or cannot go on for want of a slot.
    Pause,
}

pub struct Querier {
    /// By partition and IP version: until when another querier counts as present.
    others: Box<[[Option<Instant>; 2]]>,
    /// Whether the next round has a reason beyond the passing of time, which no other querier knows.
    has_reason: bool,
    /// Starts short and doubles, since the interface often joins a bridge just after it comes up.
    interval: Duration,
    last_round: Option<Instant>,
    /// The last general query, ours or another's, that no leave had caused.
    last_routine: Option<Instant>,
    /// How many messages of the present round are done.
    sent: usize,
    timer: Timer,
}

impl Querier {
    pub fn new(partitions: usize) -> Self {
        Self {
            others: alloc::vec![[None; 2]; partitions].into(),
            has_reason: false,
            interval: QUERY_INTERVAL,
            last_round: None,
            last_routine: None,
            sent: 0,
            timer: Timer::default(),
        }
    }

    pub fn timer(&self) -> Timer {
        self.timer
    }

    /// Queries now, and a few times more at growing intervals.
    pub fn restart(&mut self, now: Instant) {
        self.interval = RESPONSE_TIME * 2;
        self.query_soon(now);
    }

    /// At most once a response time, however many reasons there are.
    pub fn query_soon(&mut self, now: Instant) {
        let earliest = self.last_round.map_or(now, |last| last + RESPONSE_TIME);
        self.timer.no_later_than(earliest.max(now));
        self.has_reason = true;
    }

    pub fn heard(&mut self, partition: PartitionId, source: IpAddr, now: Instant) {
        let other = &mut self.others[partition.index()][usize::from(source.is_ipv6())];
        *other = Some(now + OTHER_QUERIER_PRESENT);
        self.last_routine = Some(now);
    }

    /// Whether an answer now is one to a general query, and so names all of a station's groups.
    /// After a leave, another querier may be asking about one group alone.
    pub fn expects_all_groups(&self, now: Instant) -> bool {
        self.last_routine.is_some_and(|asked| now <= asked + ONE_ANSWER)
    }

    fn is_wanted(
        &self,
        partition: PartitionId,
        (source, to): (IpAddr, IpAddr),
        now: Instant,
    ) -> bool {
        let is_alone = self.others[partition.index()][usize::from(source.is_ipv6())] <= Some(now);
        is_alone || membership::is_for_snoopers(to) || (self.has_reason && !source.is_unspecified())
    }

    pub fn poll(&mut self, conditions: &Conditions<'_>) -> Option<Step> {
        let now = conditions.now;
        if !self.timer.fire(now) {
            return None;
        }
        while self.sent < self.others.len() * ROUND.len() {
            let partition = PartitionId((self.sent / ROUND.len()) as u8);
            let (source, destination) = ROUND[self.sent % ROUND.len()];
            if !(conditions.is_up)(partition)
                || !self.is_wanted(partition, (source, destination), now)
            {
                self.sent += 1;
            } else if conditions.can_deliver {
                self.sent += 1;
                self.timer.no_later_than(now);
                return Some(Step::Send(Action::Query { partition, source, destination }));
            } else {
                self.timer.no_later_than(now + SLOT_RETRY);
                let is_news = self.last_round.is_none_or(|last| last + RESPONSE_TIME <= now);
                return is_news.then(|| self.last_round = Some(now)).map(|()| Step::Pause);
            }
        }
        if !self.has_reason {
            self.last_routine = Some(now);
        }
        (self.sent, self.last_round, self.has_reason) = (0, Some(now), false);
        if PartitionId::all(self.others.len()).any(conditions.is_up) {
            self.timer.no_later_than(now + self.interval);
            self.interval = QUERY_INTERVAL.min(self.interval * 2);
        }
        Some(Step::Pause)
    }
}
