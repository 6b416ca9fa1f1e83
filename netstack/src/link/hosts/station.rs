//! One MAC on the Ethernet side, and the evidence that it is still there.

use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::moves::Whereabouts;
use super::sources::Sources;
use crate::MacAddress;
use crate::link::ids::{MacKey, PartitionId, StationTag};
use crate::link::table::{Keyed, Slab};
use crate::report::Traffic;

/// Long enough for three questions a second apart.
pub const CALL_TIME: Duration = Duration::from_secs(3);
/// ICMP errors are limited (RFC 4443 §2.4), which also leaves other stations slots for theirs.
const ERRORS_AN_INTERVAL: u8 = 4;
const ERROR_INTERVAL: Duration = Duration::from_millis(1);

pub type Stations = Slab<Station, StationTag>;

/// Which of the link's ARP and ND questions a station has shown that it answers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Answers {
    /// It may have a firewall, or be nothing more than a source address in somebody's flood.
    None,
    Any,
    /// Linux with a reverse-path filter and no default route answers only ARP from 0.0.0.0.
    Anonymous,
}

/// The fabric gives each station a queue pair of its own.
pub struct Station {
    pub partition: PartitionId,
    pub mac: MacAddress,
    /// The largest IP packet that reaches it.
    pub mtu: usize,
    /// Announcing a router without the flag makes its neighbours drop their routes (RFC 4861 §7.2.5).
    pub is_router: bool,
    pub traffic: Traffic,
    /// Whether peers may have cached an earlier address of it.
    pub(super) has_had_queue: bool,
    pub(super) sources: Sources,
    pub(super) whereabouts: Whereabouts,
    pub(super) admitted: Instant,
    pub(super) answers: Answers,
    /// When it was asked for a sign of life that it has not given.
    pub(super) called: Option<Instant>,
    /// Whether it answers membership queries, for IPv4 and for IPv6, and when it last answered one
    /// that asked for all of its groups.
    pub(super) answers_queries: [bool; 2],
    pub(super) reported: [Option<Instant>; 2],
    /// Whether its first report of each IP version has been followed by a query.
    pub(super) was_queried: [bool; 2],
    last_heard: Instant,
    /// When a peer last sent it an IP packet.
    last_reached: Option<Instant>,
    /// Added to the rank of its groups, so that one guest gains nothing from many MACs.
    pub(super) handicap: u32,
    /// When the present interval ends, and how many ICMP errors it has caused in it.
    errors: (Instant, u8),
}

impl Station {
    pub(super) fn new(partition: PartitionId, mac: MacAddress, mtu: usize, now: Instant) -> Self {
        Self {
            partition,
            mac,
            mtu,
            is_router: false,
            traffic: Traffic::default(),
            has_had_queue: false,
            sources: Sources::default(),
            whereabouts: Whereabouts::default(),
            admitted: now,
            answers: Answers::None,
            called: None,
            answers_queries: [false; 2],
            reported: [None; 2],
            was_queried: [false; 2],
            last_heard: now,
            last_reached: None,
            handicap: 0,
            errors: (now, 0),
        }
    }

    #[inline(always)]
    pub(super) fn heard(&mut self, now: Instant) {
        self.last_heard = now;
    }

    #[inline(always)]
    pub(super) fn reached(&mut self, now: Instant) {
        self.last_reached = Some(now);
    }

    /// Without carrier it cannot speak, so its silence starts afresh.
    pub(super) fn excuse(&mut self, now: Instant) {
        (self.last_heard, self.called) = (now, None);
    }

    /// Whether it has shown that it answers membership queries of `group`'s IP version.
    pub fn answers_queries(&self, group: IpAddr) -> bool {
        self.answers_queries[usize::from(group.is_ipv6())]
    }

    /// Whether some peer relies on its queue pair.
    pub(super) fn is_reached(&self) -> bool {
        self.last_reached.is_some()
    }

    pub(super) fn may_cause_error(&mut self, now: Instant) -> bool {
        let (end, count) =
            if now < self.errors.0 { self.errors } else { (now + ERROR_INTERVAL, 0) };
        self.errors = (end, count.saturating_add(1));
        count < ERRORS_AN_INTERVAL
    }

    /// A question had to wait for a slot, so a call that is under way begins again.
    pub(super) fn prolong_call(&mut self, now: Instant) {
        if self.unanswered_call().is_some_and(|called| now < called + CALL_TIME) {
            self.called = Some(now);
        }
    }

    pub(super) fn last_heard(&self) -> Instant {
        self.last_heard
    }

    /// Since when no traffic has passed in either direction.
    pub(super) fn quiet_since(&self) -> Instant {
        self.last_reached.map_or(self.last_heard, |reached| reached.max(self.last_heard))
    }

    /// When it was called, if it has not answered. Any frame will do as the answer of a station
    /// that is known to be real.
    pub(super) fn unanswered_call(&self) -> Option<Instant> {
        self.called.filter(|&called| self.answers == Answers::None || self.last_heard < called)
    }
}

impl Keyed for Station {
    type Key = MacKey;

    fn key(&self) -> MacKey {
        MacKey::new(self.partition, self.mac)
    }
}
