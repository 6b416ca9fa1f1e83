//! Which stations have left, and which one gives way when there is no room for another.
//!
//! A quiet guest still answers for its addresses, so stations are asked before they are judged:
//! after a long silence, and all together when the table is crowded.

use alloc::collections::BTreeMap;
use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::action::Conditions;
use super::announcer::Announcer;
use super::facts::Bridge;
use super::listeners::Listeners;
use super::station::{Answers, CALL_TIME, Station, Stations};
use crate::MacAddress;
use crate::link::ids::StationId;
use crate::link::time::{Sweep, Timer};

const LONGEST_IDLE: core::time::Duration = core::time::Duration::from_secs(u32::MAX as u64);
/// Added to the idle time, so that traffic with exactly that period causes no question.
const GRACE: Duration = Duration::from_secs(1);
const ROLL_CALL_INTERVAL: Duration = Duration::from_secs(5);
/// Searches for a station that can give way are paced in this many lanes, by the newcomer's kind
/// and port, so that a flood uses up only its own lane's share.
const LANES: usize = 32;
/// It also bounds how fast a flood makes the adapter close and open queue pairs.
const LANE_INTERVAL: Duration = Duration::from_millis(100);

/// What the first frame from a MAC shows.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Newcomer {
    /// It has answered the link's question, so it is real.
    Answering,
    /// It asks for an address, and has none to be asked about.
    Booting,
    /// It could be asked about this address.
    Using(IpAddr),
    Nameless,
    /// Another station's packet speaks for it. Nobody gives way, as that station might be the one.
    Mentioned,
}

pub enum Step {
    /// Ask the stations that have an unanswered call.
    Call,
    Remove(StationId),
}

/// What else bears on whether a station is there, or would be missed.
pub struct Evidence<'a> {
    /// The link's own MAC, which never goes.
    pub own: MacAddress,
    pub announcer: &'a Announcer,
    pub listeners: &'a Listeners,
    pub now: Instant,
}

impl Evidence<'_> {
    /// When a station that has not answered its call has had time enough.
    fn call_ends(&self, station: &Station) -> Option<Instant> {
        Some(station.unanswered_call()? + CALL_TIME)
    }

    fn is_absent(&self, station: &Station) -> bool {
        self.call_ends(station).is_some_and(|end| end <= self.now)
    }

    /// It used to answer, and no longer does.
    fn has_left(&self, station: &Station) -> bool {
        station.answers != Answers::None && self.is_absent(station)
    }

    /// It never answered, and nothing depends on it: it can come back with its next frame.
    fn is_dispensable(&self, id: StationId, station: &Station) -> bool {
        station.answers == Answers::None && !station.is_reached() && !self.listeners.has_groups(id)
    }
}

pub struct Attendance {
    sweep: Sweep,
    idle: Duration,
    /// When the next or the present roll call is, and the earliest time for another.
    roll_call: Option<Instant>,
    next_roll_call: Instant,
    has_called: bool,
    lanes: [Instant; LANES],
}

impl Attendance {
    pub fn new(idle: core::time::Duration, now: Instant) -> Self {
        Self {
            sweep: Sweep::default(),
            idle: idle.min(LONGEST_IDLE).into(),
            roll_call: None,
            next_roll_call: now,
            has_called: false,
            lanes: [now; LANES],
        }
    }

    pub fn timer(&self) -> Timer {
        self.sweep.timer
    }

    pub fn admitted(&mut self, now: Instant) {
        self.sweep.timer.no_later_than(now + self.idle);
    }

    /// Asks every station soon, so that those that have left are known before room is needed.
    pub fn crowded(&mut self, now: Instant) {
        let when = *self.roll_call.get_or_insert(self.next_roll_call.max(now));
        self.sweep.timer.no_later_than(when);
    }

    pub fn poll(
        &mut self,
        stations: &mut Stations,
        evidence: &Evidence<'_>,
        conditions: &Conditions<'_>,
    ) -> Option<Step> {
        let now = conditions.now;
        let is_roll_call = self.roll_call.is_some_and(|when| when <= now);
        while let Some(id) = self.sweep.next(now, stations, |it| it.mac != evidence.own) {
            let station = &mut stations[id];
            if !(conditions.is_up)(station.partition) {
                station.excuse(now);
            }
            station.called = station.unanswered_call();
            let overdue = station.quiet_since() + self.idle + GRACE;
            let is_silent = station.answers == Answers::None || station.last_heard() + GRACE < now;
            let is_due = overdue <= now && station.called < Some(overdue);
            let next = match evidence.call_ends(station) {
                end if is_due || (is_roll_call && is_silent && end.is_none()) => {
                    (station.called, self.has_called) = (Some(now), true);
                    overdue.max(now + CALL_TIME)
                }
                _ if now < overdue => overdue,
                Some(end) if now < end => end,
                _ if evidence.has_left(station) || evidence.is_dispensable(id, station) => {
                    return Some(Step::Remove(id));
                }
                // It has never shown that it answers, so its silence says nothing.
                _ => now + self.idle.max(ROLL_CALL_INTERVAL),
            };
            self.sweep.timer.no_later_than(next);
        }
        match self.roll_call {
            Some(_) if is_roll_call => {
                (self.roll_call, self.next_roll_call) = (None, now + ROLL_CALL_INTERVAL);
                self.has_called = true;
            }
            Some(when) => self.sweep.timer.no_later_than(when),
            None => {}
        }
        core::mem::take(&mut self.has_called).then_some(Step::Call)
    }

    /// The station that gives way to `mac`, if any does. Of equals it is the newest, since a guest
    /// that was there before a flood is no part of it.
    pub fn victim(
        &mut self,
        (stations, bridge): (&Stations, &Bridge),
        evidence: &Evidence<'_>,
        (mac, newcomer): (MacAddress, Newcomer),
    ) -> Option<StationId> {
        let now = evidence.now;
        let (port, is_real) = (bridge.port_of(mac), newcomer == Newcomer::Answering);
        let kind = match newcomer {
            Newcomer::Mentioned => return None,
            Newcomer::Answering => 0,
            Newcomer::Booting => 1,
            Newcomer::Using(_) | Newcomer::Nameless => 2,
        };
        let lane = &mut self.lanes[(port.unwrap_or(0) as usize % LANES * 3 + kind) % LANES];
        if now < *lane {
            return None;
        }
        let guests = || stations.iter().filter(|(_, station)| station.mac != evidence.own);
        let newest = |is_spare: &dyn Fn(StationId, &Station) -> bool| {
            let spare = guests().filter(|&(id, station)| is_spare(id, station));
            spare.max_by_key(|(_, station)| station.admitted).map(|(id, _)| id)
        };
        let is_absent = |station: &Station| evidence.is_absent(station);
        let is_mute = |station: &Station| station.answers == Answers::None;
        let is_stale =
            |it: &Station| is_absent(it) && (!is_mute(it) || it.quiet_since() + self.idle <= now);
        // A few that give no answer are guests with firewalls, or with no known address to be asked
        // about. Many are a flood, or have left.
        let of_many = |share: usize, is_one: &dyn Fn(&Station) -> bool| {
            let is_many = guests().filter(|(_, it)| is_one(it)).count() > stations.len() / share;
            newest(&|_, station| is_many && is_one(station))
        };
        let has_left = newest(&|id, it| evidence.has_left(it) && evidence.announcer.has_any(id));
        let victim = has_left
            .or_else(|| newest(&|id, it| is_absent(it) && evidence.is_dispensable(id, it)))
            .or_else(|| newest(&|id, it| is_real && evidence.is_dispensable(id, it)))
            .or_else(|| of_many(8, &is_stale))
            .or_else(|| of_many(2, &is_mute).filter(|&id| is_real || is_absent(&stations[id])))
            .or_else(|| {
                let fullest = fuller_port(guests().map(|(_, it)| bridge.port_of(it.mac)), port?)?;
                newest(&|_, station| bridge.port_of(station.mac) == Some(fullest))
            });
        if has_left.or(victim.filter(|_| is_real)).is_none() {
            *lane = now + LANE_INTERVAL;
        }
        victim
    }
}

/// The bridge port with most stations, if it would have no fewer than `own` after giving it one.
fn fuller_port(ports: impl Iterator<Item = Option<u32>>, own: u32) -> Option<u32> {
    let mut counts = BTreeMap::<u32, usize>::new();
    ports.flatten().for_each(|port| *counts.entry(port).or_default() += 1);
    let (&fullest, &count) = counts.iter().max_by_key(|&(_, count)| count)?;
    (count >= counts.get(&own).unwrap_or(&0) + 2).then_some(fullest)
}
