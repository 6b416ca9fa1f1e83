//! The hosts on the Ethernet side: stations, their IP addresses, and the link's questions to them.
//!
//! This part calls no other, and outlives an adapter. [`Hosts::poll_action`] says what it wants sent.

mod action;
mod announcer;
mod querier;
mod sources;

use alloc::boxed::Box;
use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};

pub use self::action::{Action, Conditions};
use self::announcer::Announcer;
pub use self::querier::{LAST_CALL, MEMBERSHIP, QUERIER_V6, RESPONSE_TIME};
use self::querier::{Querier, Step};
use self::sources::Sources;
use super::ids::{MacKey, PartitionId, StationId, StationTag};
use super::table::{Keyed, Slab, Table};
use super::time::{Sweep, Timer};
use crate::translate::ip::PackedIp;
use crate::{Config, MacAddress};

/// How often a silent station is asked for a sign of life before it is removed.
const CHECKS: u8 = 3;
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_IDLE: core::time::Duration = core::time::Duration::from_secs(u32::MAX as u64);
/// Searches for unknown MACs are limited in this many lanes, so that one dead MAC cannot use up the
/// share of the others. Each lane allows one search an interval.
const SEARCH_LANES: usize = 16;
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);

/// A MAC on the Ethernet side. The fabric gives each a queue pair of its own.
pub struct Station {
    pub partition: PartitionId,
    pub mac: MacAddress,
    /// Whether peers may have cached an earlier address of it.
    has_had_queue: bool,
    /// Announcing a router without the flag makes its neighbours drop their routes (RFC 4861 §7.2.5).
    pub is_router: bool,
    last_heard: Instant,
    sources: Sources,
    /// How often it has been asked since it fell silent.
    checks: u8,
}

impl Station {
    fn new(partition: PartitionId, mac: MacAddress, last_heard: Instant) -> Self {
        let sources = Sources::default();
        Self {
            partition,
            mac,
            has_had_queue: false,
            is_router: false,
            last_heard,
            sources,
            checks: 0,
        }
    }
}

impl Keyed for Station {
    type Key = MacKey;

    fn key(&self) -> MacKey {
        MacKey::new(self.partition, self.mac)
    }
}

/// All that makes the link write packets of its own.
struct Speaker {
    announcer: Announcer,
    querier: Querier,
    /// Checks and removes stations that have been silent for `idle`.
    ageing: Sweep,
    idle: Duration,
    next_search: [Instant; SEARCH_LANES],
}

pub struct Hosts {
    mac: MacAddress,
    /// The station of `mac` in each partition.
    homes: Box<[StationId]>,
    stations: Table<Station, StationTag>,
    speaker: Option<Speaker>,
}

impl Hosts {
    pub fn new(
        config: &Config,
        mac: MacAddress,
        originates: bool,
        seed: u64,
        now: Instant,
    ) -> Self {
        let mut stations = Table::new(config.station_capacity(), seed);
        let homes = PartitionId::all(config.partitions()).map(|partition| {
            let home = Station { has_had_queue: true, ..Station::new(partition, mac, now) };
            stations.insert(home).expect("room for one station a partition")
        });
        let speaker = originates.then(|| Speaker {
            announcer: Announcer::new(config.max_addresses, seed),
            querier: Querier::new(config.partitions()),
            ageing: Sweep::default(),
            idle: config.station_idle.min(LONGEST_IDLE).into(),
            next_search: [now; SEARCH_LANES],
        });
        Self { mac, homes: homes.collect(), stations, speaker }
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.mac
    }

    /// The source of the frames that the link writes for the Ethernet side.
    pub fn driver_mac(&self) -> MacAddress {
        MacAddress::for_driver(self.mac)
    }

    pub fn stations(&self) -> &Slab<Station, StationTag> {
        &self.stations
    }

    pub fn identity(&self, id: StationId) -> (PartitionId, MacAddress) {
        (self.stations[id].partition, self.stations[id].mac)
    }

    pub fn homes(&self) -> &[StationId] {
        &self.homes
    }

    #[inline(always)]
    pub fn find(&self, partition: PartitionId, mac: MacAddress) -> Option<StationId> {
        if mac == self.mac {
            return Some(self.homes[partition.index()]);
        }
        self.stations.find(MacKey::new(partition, mac))
    }

    /// Notes traffic from or to a station, which keeps it from ageing out. Returns its identity.
    #[inline(always)]
    pub fn touch(&mut self, id: StationId, now: Instant) -> (PartitionId, MacAddress) {
        let station = &mut self.stations[id];
        station.last_heard = now;
        (station.partition, station.mac)
    }

    pub fn set_router(&mut self, id: StationId, is_router: bool) {
        self.stations[id].is_router = is_router;
    }

    /// `None` if the table is full.
    pub fn admit(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
        now: Instant,
    ) -> Option<StationId> {
        let station = self.stations.insert(Station::new(partition, mac, now))?;
        if let Some(speaker) = &mut self.speaker {
            speaker.ageing.timer.no_later_than(now + speaker.idle);
            // It may have joined its groups before it was plugged in.
            speaker.querier.query_soon(now);
        }
        Some(station)
    }

    /// A guest to remove, if fewer than `wanted` more stations fit.
    pub fn victim(&mut self, wanted: usize) -> Option<StationId> {
        let is_short = self.stations.room() < wanted;
        is_short.then(|| self.stations.victim(|station| station.mac != self.mac))?
    }

    pub fn remove(&mut self, id: StationId) {
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.forget(id, None);
        }
        self.stations.remove(id);
    }

    /// A station has a new queue pair, which peers that knew an earlier one must be told.
    pub fn got_queue(&mut self, id: StationId, now: Instant) {
        let had_one = core::mem::replace(&mut self.stations[id].has_had_queue, true);
        if let Some(speaker) = self.speaker.as_mut().filter(|_| had_one) {
            speaker.announcer.announce(now, |_, station| station == id);
        }
    }

    pub fn came_up(&mut self, partition: PartitionId, now: Instant) {
        if let Some(Speaker { announcer, querier, .. }) = &mut self.speaker {
            querier.restart(now);
            announcer.renew_solicited_groups(now);
            announcer.announce(now, |other, _| other == partition);
        }
    }

    /// Asks for membership reports soon. With `repeatedly`, it does so a few times more.
    pub fn query(&mut self, now: Instant, repeatedly: bool) {
        match &mut self.speaker {
            Some(speaker) if repeatedly => speaker.querier.restart(now),
            Some(speaker) => speaker.querier.query_soon(now),
            None => {}
        }
    }

    /// Gives the link an untagged address of its own. Returns whether that is new, or `None` if it
    /// cannot be kept.
    pub fn add_address(&mut self, ip: IpAddr, now: Instant) -> Option<bool> {
        self.speaker.as_mut()?.announcer.configure(self.homes[0], (PartitionId::UNTAGGED, ip), now)
    }

    pub fn remove_address(&mut self, ip: IpAddr) {
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.forget(self.homes[0], Some(ip));
        }
    }

    /// Whether any station is known to have `ip`.
    pub fn has_address(&self, partition: PartitionId, ip: IpAddr) -> bool {
        self.speaker.as_ref().is_some_and(|speaker| speaker.announcer.knows((partition, ip)))
    }

    /// One of the link's own, by preference one that the caller gave.
    pub fn own_ipv4_address(&self) -> Option<Ipv4Addr> {
        let own = self.speaker.as_ref()?.announcer.of(self.homes[0]);
        match own.filter(|(_, ip)| ip.is_ipv4()).max()? {
            (_, IpAddr::V4(ip)) => Some(ip),
            _ => None,
        }
    }

    /// A station has used `ip` as its own in ARP or ND, in a frame for `to`. Returns whether the
    /// address is kept.
    pub fn learn_address(
        &mut self,
        id: StationId,
        ip: IpAddr,
        to: MacAddress,
        now: Instant,
    ) -> bool {
        let is_answer = to == self.driver_mac();
        let Station { partition, sources, .. } = &mut self.stations[id];
        self.speaker.as_mut().is_some_and(|Speaker { announcer, .. }| {
            announcer.learn(id, (*partition, ip), now, || is_answer && sources.confirm(ip.into()))
        })
    }

    /// A peer has used `ip` as its own.
    pub fn yield_address(&mut self, partition: PartitionId, ip: IpAddr) {
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.yield_to_peer((partition, ip));
        }
    }

    #[inline(always)]
    pub fn is_new_source(&self, id: StationId, ip: PackedIp) -> bool {
        self.stations[id].sources.is_new(ip)
    }

    /// A station has sent from a new address, though perhaps only as a router. Returns whether to
    /// ask it. Without a slot for the question, the next packet tries again.
    pub fn add_source(&mut self, id: StationId, ip: IpAddr, can_deliver: bool) -> bool {
        let Station { partition, sources, .. } = &mut self.stations[id];
        let speaker = self.speaker.as_ref();
        let asks = speaker.is_some_and(|it| it.announcer.is_worth_asking_about((*partition, ip)));
        if can_deliver || !asks {
            sources.add(ip.into(), asks);
        }
        asks && can_deliver
    }

    /// A station has sent a packet from `source` to a MAC that no peer has. Returns the address in
    /// whose name to search for that peer, unless there was a search just now.
    pub fn start_search(
        &mut self,
        id: StationId,
        source: IpAddr,
        unknown: MacAddress,
        now: Instant,
    ) -> Option<IpAddr> {
        let speaker = self.speaker.as_mut()?;
        let next = &mut speaker.next_search[usize::from(unknown.octets()[5]) % SEARCH_LANES];
        (*next <= now).then(|| *next = now + SEARCH_INTERVAL)?;
        // A forwarded packet's source is not the station's own, so one that is known to be is better.
        let own = speaker.announcer.of(id).map(|(_, ip)| ip);
        let usable = own.filter(|ip| ip.is_ipv4() == source.is_ipv4());
        Some(usable.max_by_key(|&ip| ip == source).unwrap_or(source))
    }

    #[inline]
    fn timers(&self) -> [Timer; 4] {
        self.speaker.as_ref().map_or_else(Default::default, |speaker| {
            let [tasks, renewal] = speaker.announcer.timers();
            [tasks, renewal, speaker.querier.timer(), speaker.ageing.timer]
        })
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.timers().iter().any(|timer| timer.is_due(now))
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timers().into_iter().filter_map(Timer::due).min()
    }

    /// The next thing that is due. The caller does it and calls again, until there is none: that
    /// takes a number of calls proportional to the size of the tables.
    pub fn poll_action(&mut self, conditions: &Conditions<'_>) -> Option<Action> {
        let (speaker, now) = (self.speaker.as_mut()?, conditions.now);
        match speaker.querier.poll(conditions) {
            Some(Step::Send(query)) => return Some(query),
            Some(Step::RoundEnded) => speaker.announcer.renew_solicited_groups(now),
            None => {}
        }
        // A quiet guest still answers for its addresses, so only one that has left is removed.
        while let Some(id) = speaker.ageing.next(now, &self.stations, |it| it.mac != self.mac) {
            let station = &mut self.stations[id];
            if !(conditions.is_up)(station.partition) {
                // Without carrier it cannot speak.
                station.last_heard = now;
            }
            let silent_from = station.last_heard + speaker.idle;
            if now <= silent_from {
                station.checks = 0;
            }
            let due = silent_from + CHECK_INTERVAL * u32::from(station.checks + 1);
            if now < due {
                speaker.ageing.timer.no_later_than(due);
            } else if station.checks < CHECKS {
                station.checks += 1;
                speaker.announcer.ask(id, now);
                // One whose addresses are not known may still answer a query.
                speaker.querier.query_soon(now);
                speaker.ageing.timer.no_later_than(now + CHECK_INTERVAL);
            } else {
                return Some(Action::Remove(id));
            }
        }
        speaker.announcer.poll_action(conditions)
    }
}

#[cfg(test)]
mod tests;
