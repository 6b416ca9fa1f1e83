//! One MAC on the Ethernet side, and the evidence that it is still there.

use core::net::IpAddr;

use smoltcp::time::Instant;

use super::sources::Sources;
use crate::MacAddress;
use crate::link::ids::{MacKey, PartitionId, StationTag};
use crate::link::table::{Keyed, Slab};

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
    /// Whether peers may have cached an earlier address of it.
    pub(super) has_had_queue: bool,
    pub(super) sources: Sources,
    pub(super) admitted: Instant,
    pub(super) answers: Answers,
    /// When it was asked for a sign of life that it has not given.
    pub(super) called: Option<Instant>,
    /// When it last answered a membership query, for IPv4 and for IPv6.
    pub(super) reported: [Option<Instant>; 2],
    /// Whether its first report of each IP version has been followed by a query.
    pub(super) was_queried: [bool; 2],
    last_heard: Instant,
    last_reached: Instant,
    is_reached: bool,
    /// Whether it has sent after a peer sent to it, so that some peer relies on its queue pair.
    has_conversed: bool,
}

impl Station {
    pub(super) fn new(partition: PartitionId, mac: MacAddress, mtu: usize, now: Instant) -> Self {
        Self {
            partition,
            mac,
            mtu,
            is_router: false,
            has_had_queue: false,
            sources: Sources::default(),
            admitted: now,
            answers: Answers::None,
            called: None,
            reported: [None; 2],
            was_queried: [false; 2],
            last_heard: now,
            last_reached: now,
            is_reached: false,
            has_conversed: false,
        }
    }

    #[inline(always)]
    pub(super) fn heard(&mut self, now: Instant) {
        (self.last_heard, self.has_conversed) = (now, self.is_reached);
    }

    #[inline(always)]
    pub(super) fn reached(&mut self, now: Instant) {
        (self.last_reached, self.is_reached) = (now, true);
    }

    /// Without carrier it cannot speak, so its silence starts afresh.
    pub(super) fn excuse(&mut self, now: Instant) {
        (self.last_heard, self.called) = (now, None);
    }

    /// Whether it has shown that it answers membership queries of `group`'s IP version.
    pub fn answers_queries(&self, group: IpAddr) -> bool {
        self.reported[usize::from(group.is_ipv6())].is_some()
    }

    pub(super) fn has_conversed(&self) -> bool {
        self.has_conversed
    }

    pub(super) fn last_heard(&self) -> Instant {
        self.last_heard
    }

    /// Since when no traffic has passed in either direction.
    pub(super) fn quiet_since(&self) -> Instant {
        self.last_heard.max(self.last_reached)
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
