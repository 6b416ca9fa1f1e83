//! Guests that come from another host.
//!
//! A guest that moves keeps its addresses and its neighbours' caches, and may say no more than one
//! RARP. So the link inquires about each new MAC on the fabric. The former host answers with the
//! guest's addresses and groups. Each address that the guest confirms is announced, and its new neighbours are told
//! too, since they know it by the MAC that stood for it.

use alloc::collections::VecDeque;
use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::action::{Action, Conditions, SLOT_RETRY};
use super::sources::Sources;
use super::station::Stations;
use super::{Basis, Hosts, Speaker};
use crate::MacAddress;
use crate::link::ids::{PartitionId, StationId};
use crate::link::table::Cursor;
use crate::link::time::{Sweep, Timer};

/// A datagram can be lost, so an inquiry is repeated until it is answered.
const REPEATS: u8 = 3;
const INTERVAL: Duration = Duration::from_millis(700);
/// QEMU's five RARPs take 0.8 s, and are one arrival.
const ONE_ARRIVAL: Duration = Duration::from_secs(1);
/// For this long after an arrival the former host is believed, and the guest introduced.
const SETTLING_TIME: Duration = Duration::from_secs(8);
/// An answer reads whole tables, so one guest is worth only one in this time.
const ANSWER_INTERVAL: Duration = Duration::from_millis(100);
const INTRODUCTIONS_A_GUEST: usize = 8;
const MOST_INTRODUCTIONS: usize = 1024;

/// A station's part in moves.
#[derive(Default)]
pub struct Whereabouts {
    arrived: Option<Instant>,
    /// When the next inquiry is due, and how many are left.
    inquiries: Option<(Instant, u8)>,
    /// Whether another host has had it.
    has_moved: bool,
    /// When a peer last claimed one of its addresses.
    displaced: Option<Instant>,
    /// Whether it has shown no address since then.
    may_be_away: bool,
    /// When the link last told another host about it.
    described: Option<Instant>,
}

fn is_within(span: Duration, since: Option<Instant>, now: Instant) -> bool {
    since.is_some_and(|since| now < since + span)
}

pub struct Moves {
    inquiries: Sweep,
    /// Each goes to every other station, by unicast: a guest that hears an advertisement of its own
    /// address reports a conflict.
    introductions: VecDeque<(StationId, IpAddr)>,
    /// How far the first has come.
    neighbours: Cursor,
    timer: Timer,
}

impl Moves {
    pub fn new(guests: usize) -> Self {
        let capacity = MOST_INTRODUCTIONS.min(guests * INTRODUCTIONS_A_GUEST);
        Self {
            inquiries: Sweep::default(),
            introductions: VecDeque::with_capacity(capacity),
            neighbours: Cursor::default(),
            timer: Timer::default(),
        }
    }

    pub fn timers(&self) -> [Timer; 2] {
        [self.inquiries.timer, self.timer]
    }

    pub fn poll(&mut self, stations: &mut Stations, conditions: &Conditions<'_>) -> Option<Action> {
        self.inquire(stations, conditions).or_else(|| self.introduce(stations, conditions))
    }

    fn inquire(&mut self, stations: &mut Stations, conditions: &Conditions<'_>) -> Option<Action> {
        let now = conditions.now;
        while let Some(id) =
            self.inquiries.next(now, stations, |it| it.whereabouts.inquiries.is_some())
        {
            let is_up = (conditions.is_up)(stations[id].partition);
            let inquiries = &mut stations[id].whereabouts.inquiries;
            let is_sent = inquiries.is_some_and(|(due, _)| due <= now) && conditions.can_send;
            *inquiries = inquiries.filter(|_| is_up).and_then(|(due, left)| match is_sent {
                true => (left > 1).then_some((now + INTERVAL, left - 1)),
                false => Some((if due <= now { now + SLOT_RETRY } else { due }, left)),
            });
            if let Some((due, _)) = *inquiries {
                self.inquiries.timer.no_later_than(due);
            }
            if is_sent && is_up {
                return Some(Action::Inquire(id));
            }
        }
        None
    }

    fn introduce(&mut self, stations: &Stations, conditions: &Conditions<'_>) -> Option<Action> {
        if !self.timer.fire(conditions.now) {
            return None;
        }
        while let Some(&(guest, ip)) = self.introductions.front() {
            if !conditions.can_deliver {
                self.timer.no_later_than(conditions.now + SLOT_RETRY);
                break;
            }
            let neighbour = stations.get(guest).and_then(|own| {
                (self.neighbours)
                    .next(stations, |it| it.partition == own.partition && it.mac != own.mac)
            });
            if let Some(to) = neighbour {
                self.timer.no_later_than(conditions.now);
                return Some(Action::Introduce { guest, ip, to });
            }
            self.introductions.pop_front();
            self.neighbours = Cursor::default();
        }
        None
    }
}

impl Hosts {
    /// A guest is new here, or back.
    pub fn arrived(&mut self, id: StationId, now: Instant) {
        let station = &mut self.stations[id];
        let Some(Speaker { moves, querier, .. }) = self.speaker.as_deref_mut() else { return };
        let whereabouts = &mut station.whereabouts;
        let was_away = core::mem::take(&mut whereabouts.may_be_away);
        if station.mac != self.mac
            && (was_away || !is_within(ONE_ARRIVAL, whereabouts.arrived, now))
        {
            (whereabouts.arrived, whereabouts.has_moved) = (Some(now), false);
            whereabouts.inquiries = Some((now, REPEATS));
            moves.inquiries.timer.no_later_than(now);
            querier.query_soon(now);
        }
    }

    /// A peer has claimed an address of a station. If it comes back, it may just go on sending, so
    /// its next packet must seem its first. Two hosts that both insist on an address would
    /// contradict each other without end, so this is not done twice in a row.
    pub(super) fn displaced(&mut self, id: StationId, now: Instant) {
        let station = &mut self.stations[id];
        let earlier = station.whereabouts.displaced.replace(now);
        if !is_within(ONE_ARRIVAL, earlier, now) {
            (station.sources, station.whereabouts.may_be_away) = (Sources::default(), true);
        }
    }

    /// A station has used an address.
    pub(super) fn notice_return(&mut self, id: StationId, now: Instant) {
        if self.stations[id].whereabouts.may_be_away {
            self.arrived(id, now);
        }
    }

    /// Whether an answer about the station is one that the link has asked for.
    pub fn is_settling(&self, id: StationId, now: Instant) -> bool {
        is_within(SETTLING_TIME, self.stations[id].whereabouts.arrived, now)
    }

    /// Another host has had a guest that is settling here, perhaps with these addresses. It is asked
    /// about them, and about those that it has shown here already.
    pub fn moved_in(
        &mut self,
        id: StationId,
        addresses: impl Iterator<Item = IpAddr>,
        now: Instant,
    ) {
        let Some(Speaker { announcer, .. }) = self.speaker.as_deref_mut() else { return };
        let station = &mut self.stations[id];
        station.whereabouts.inquiries = None;
        if !core::mem::replace(&mut station.whereabouts.has_moved, true) {
            announcer.suspect_all(id, now);
        }
        addresses.for_each(|ip| announcer.suspect(id, (station.partition, ip), now));
    }

    /// A station has answered for `ip`. A neighbour that is not told finds it by its own
    /// reachability check.
    pub(super) fn introduce(&mut self, id: StationId, ip: IpAddr, now: Instant) {
        let is_news = self.stations[id].whereabouts.has_moved && self.is_settling(id, now);
        if let Some(Speaker { moves, .. }) = self.speaker.as_deref_mut().filter(|_| is_news)
            && moves.introductions.len() < moves.introductions.capacity()
        {
            moves.introductions.push_back((id, ip));
            moves.timer.no_later_than(now);
        }
    }

    /// Whether to tell another host about a station that has arrived there.
    pub fn may_describe(&mut self, id: StationId, now: Instant) -> bool {
        let described = &mut self.stations[id].whereabouts.described;
        (!is_within(ANSWER_INTERVAL, *described, now)).then(|| *described = Some(now)).is_some()
    }

    /// The groups that a station has reported. Its firewall may keep it from reporting them again.
    pub fn reported_groups(&self, id: StationId) -> impl Iterator<Item = IpAddr> {
        let all = self.speaker.iter().flat_map(|speaker| speaker.listeners.present());
        all.filter(move |it| (it.0, it.2) == (id, Basis::Report)).map(|(_, group, _)| group)
    }

    /// The addresses that `mac` has claimed as a station, and those that the kernel has for it.
    pub fn addresses_of(
        &self,
        (partition, vlan): (PartitionId, Option<u16>),
        mac: MacAddress,
    ) -> impl Iterator<Item = IpAddr> {
        let known = self.speaker.as_ref().zip(self.find(partition, mac));
        let claimed = known.into_iter().flat_map(|(it, id)| it.announcer.addresses_of(id));
        let is_further = move |&ip: &IpAddr| {
            known.is_none_or(|(it, id)| it.announcer.owner((partition, ip)) != Some(id))
        };
        claimed.chain(self.bridge.addresses_of(vlan, mac).filter(is_further))
    }
}
