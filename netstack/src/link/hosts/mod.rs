//! The hosts on the Ethernet side: stations, their addresses and groups, and the link's questions
//! to them.
//!
//! This part calls no other, and outlives an adapter. [`Hosts::poll_action`] says what it wants sent.

mod action;
mod addresses;
mod announcer;
mod attendance;
mod facts;
mod groups;
mod heritage;
mod listeners;
mod moves;
mod querier;
mod searches;
mod shared;
mod sources;
mod station;

use alloc::boxed::Box;
use alloc::collections::{BTreeMap, BTreeSet};

use smoltcp::time::Instant;

pub use self::action::{Action, Asker, Conditions, Listening};
pub use self::announcer::TRUSTED;
pub use self::announcer::can_be_owned;
use self::announcer::{Announcer, Origin};
pub use self::attendance::Newcomer;
use self::attendance::{Attendance, Evidence};
use self::facts::Bridge;
pub use self::facts::{Guest, HostFacts, Neighbour};
pub use self::heritage::Told;
pub use self::listeners::Basis;
use self::listeners::Listeners;
use self::moves::Moves;
use self::querier::Querier;
pub use self::querier::{LAST_CALL, MEMBERSHIP, QUERIER_V6, RESPONSE_TIME};
pub use self::searches::Search;
use self::searches::Searches;
pub use self::station::Station;
use self::station::Stations;
use super::ids::{MacKey, PartitionId, StationId, StationTag};
use super::once::Once;
use super::table::Table;
use super::time::Timer;
use crate::report::Traffic;
use crate::{Config, MacAddress};

/// All that makes the link write packets of its own.
struct Speaker {
    announcer: Announcer,
    querier: Querier,
    listeners: Listeners,
    attendance: Attendance,
    moves: Moves,
    searches: Searches,
}

pub struct Hosts {
    mac: MacAddress,
    /// It stays the same when `mac` changes.
    driver_mac: MacAddress,
    /// The station of `mac` in each partition.
    homes: Box<[StationId]>,
    stations: Table<Station, StationTag>,
    bridge: Bridge,
    speaker: Option<Box<Speaker>>,
    is_full: Once,
    has_loop: Once,
}

impl Hosts {
    pub fn new(
        config: &Config,
        mac: MacAddress,
        originates: bool,
        seed: u64,
        now: Instant,
    ) -> Self {
        let (capacity, guests) = (config.station_capacity(), config.max_stations - 1);
        let mut stations = Table::new(capacity, seed);
        let homes = PartitionId::all(config.partitions()).map(|partition| {
            let mut home = Station::new(partition, mac, usize::MAX, now);
            home.has_had_queue = true;
            stations.insert(home).expect("room for one station a partition")
        });
        // Guests share groups, and a group that was left is listed a little longer.
        let listeners = config.max_groups * (2 + guests.min(6));
        let speaker = originates.then(|| {
            Box::new(Speaker {
                announcer: Announcer::new(config.max_addresses + guests, capacity, seed),
                querier: Querier::new(config.partitions()),
                listeners: Listeners::new(listeners, capacity, seed),
                attendance: Attendance::new(config.station_idle, now),
                moves: Moves::new(guests),
                searches: Searches::new(capacity),
            })
        });
        let bridge = Bridge::new(&HostFacts::default());
        let (homes, [is_full, has_loop]) = (homes.collect(), Default::default());
        let driver_mac = MacAddress::for_driver(mac);
        Self { mac, driver_mac, homes, stations, bridge, speaker, is_full, has_loop }
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.mac
    }

    /// The source of the frames that the link writes for the Ethernet side.
    pub fn driver_mac(&self) -> MacAddress {
        self.driver_mac
    }

    pub fn stations(&self) -> &Stations {
        &self.stations
    }

    pub fn identity(&self, id: StationId) -> (PartitionId, MacAddress) {
        (self.stations[id].partition, self.stations[id].mac)
    }

    pub fn homes(&self) -> &[StationId] {
        &self.homes
    }

    /// The largest IP packet that reaches every station.
    pub fn narrowest_mtu(&self) -> usize {
        self.bridge.narrowest()
    }

    /// Whether the kernel's bridge has the MAC on another of its ports.
    pub fn is_bridged(&self, mac: MacAddress) -> bool {
        self.bridge.port_of(mac).is_some()
    }

    #[inline(always)]
    pub fn find(&self, partition: PartitionId, mac: MacAddress) -> Option<StationId> {
        if mac == self.mac {
            return Some(self.homes[partition.index()]);
        }
        self.stations.find(MacKey::new(partition, mac))
    }

    /// Notes traffic from a station.
    #[inline(always)]
    pub fn heard(&mut self, id: StationId, now: Instant) {
        self.stations[id].heard(now);
    }

    /// Notes traffic to a station.
    #[inline(always)]
    pub fn reached(&mut self, id: StationId, now: Instant) -> &Station {
        let station = &mut self.stations[id];
        station.reached(now);
        station
    }

    #[inline(always)]
    pub fn traffic_mut(&mut self, id: StationId) -> &mut Traffic {
        &mut self.stations[id].traffic
    }

    /// Whether to send an ICMP error about a packet from or to the station.
    pub fn may_cause_error(&mut self, id: StationId, now: Instant) -> bool {
        self.speaker.is_some() && self.stations[id].may_cause_error(now)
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
        let id =
            self.stations.insert(Station::new(partition, mac, self.bridge.mtu_of(mac), now))?;
        // Until more is known, it may be one more MAC of a guest that has all the others.
        self.stations[id].handicap = (self.stations.len() - self.homes.len() - 1) as u32;
        if let Some(speaker) = &mut self.speaker {
            speaker.attendance.admitted(now);
            if 3 * self.stations.room() < self.stations.len() {
                speaker.attendance.crowded(now);
            }
            // It may have joined its groups before it was plugged in.
            speaker.querier.query_soon(now);
        }
        Some(id)
    }

    /// There is no room for `mac`. Returns the station that gives way to it, if one does.
    pub fn rival_of(&mut self, mac: MacAddress, what: Newcomer, now: Instant) -> Option<StationId> {
        let Speaker { announcer, attendance, listeners, .. } = self.speaker.as_deref_mut()?;
        if self.stations.room() == 0 && self.is_full.is_first() {
            // The link's own MAC counts once, however many partitions there are.
            let limit = self.stations.len() + 1 - self.homes.len();
            log::warn!(
                "no room for {mac} unless another has left: there are {limit} stations already; raise the limit of stations"
            );
        }
        attendance.crowded(now);
        let evidence = Evidence { own: self.mac, announcer, listeners, now };
        attendance.victim((&self.stations, &self.bridge), &evidence, (mac, what))
    }

    pub fn warn_of_loop(&mut self, source: MacAddress) {
        if self.has_loop.is_first() {
            log::warn!(
                "a frame from the fabric has come back from the Ethernet side, from {source}; \
                 look for a loop, such as two hosts' bridges that Ethernet joins too"
            );
        }
    }

    /// Any guest, if fewer than `wanted` more stations fit.
    pub fn victim(&mut self, wanted: usize) -> Option<StationId> {
        let is_short = self.stations.room() < wanted;
        is_short.then(|| self.stations.victim(|station| station.mac != self.mac))?
    }

    pub fn remove(&mut self, id: StationId) {
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.forget(id, None);
            speaker.listeners.forget(id);
            speaker.searches.forget(id);
        }
        self.stations.remove(id);
    }

    /// A guest that has the MAC which the link's own is about to become. The host can use a new MAC
    /// before the kernel has told of it.
    pub fn usurper(&self, facts: &HostFacts) -> Option<StationId> {
        let mac = facts.mac.filter(|&mac| mac != self.mac)?;
        PartitionId::all(self.homes.len()).find_map(|partition| self.find(partition, mac))
    }

    /// The caller has removed each [`Self::usurper`].
    pub fn follow(&mut self, facts: &HostFacts, config: &Config, now: Instant) {
        let new_mac = facts.mac.filter(|&mac| mac != self.mac && mac.is_unicast());
        if let Some(mac) = new_mac {
            self.homes.iter().for_each(|&home| self.stations.rekey(home, |it| it.mac = mac));
            self.mac = mac;
        }
        self.bridge = Bridge::new(facts);
        let mut on_port = BTreeMap::<u32, u32>::new();
        for station in self.stations.values_mut() {
            station.mtu = self.bridge.mtu_of(station.mac);
            if let Some(port) = self.bridge.port_of(station.mac).filter(|_| station.mac != self.mac)
            {
                let earlier = on_port.entry(port).or_default();
                (station.handicap, *earlier) = (*earlier, *earlier + 1);
            }
        }
        let Some(Speaker { announcer, listeners, .. }) = self.speaker.as_deref_mut() else {
            return;
        };
        let listed: BTreeSet<_> = facts.addresses.iter().collect();
        announcer.unassign(|ip| listed.contains(&ip));
        for &ip in listed {
            announcer.assign(self.homes[0], (PartitionId::UNTAGGED, ip), Origin::Kernel, now);
        }
        if new_mac.is_some() {
            announcer.announce(now, |_, station| self.homes.contains(&station));
        }
        let home_of = |tag: Option<u16>| match tag {
            None => Some(self.homes[0]),
            Some(tag) => Some(self.homes[1 + config.vlans.iter().position(|it| it.id == tag)?]),
        };
        let groups = facts.groups.iter().filter_map(|&(tag, ip)| Some((home_of(tag)?, ip)));
        listeners.follow_kernel(groups, now);
    }

    /// A station has a new queue pair, which peers that knew an earlier one must be told.
    pub fn got_queue(&mut self, id: StationId, now: Instant) {
        let had_one = core::mem::replace(&mut self.stations[id].has_had_queue, true);
        if let Some(speaker) = self.speaker.as_mut().filter(|_| had_one) {
            speaker.announcer.announce(now, |_, station| station == id);
        }
    }

    pub fn came_up(&mut self, partition: PartitionId, now: Instant) {
        if let Some(Speaker { announcer, querier, listeners, .. }) = self.speaker.as_deref_mut() {
            querier.restart(now);
            listeners.renew(now);
            announcer.renew_solicited_groups(now);
            announcer.doubt(now, |other| other == partition);
        }
    }

    #[inline]
    fn timers(&self) -> [Timer; 8] {
        self.speaker.as_ref().map_or_else(Default::default, |it| {
            let [tasks, renewal] = it.announcer.timers();
            let [inquiries, introductions] = it.moves.timers();
            let (queries, groups) = (it.querier.timer(), it.listeners.timer());
            let (calls, searches) = (it.attendance.timer(), it.searches.timer());
            [tasks, renewal, queries, groups, calls, inquiries, introductions, searches]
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
        let now = conditions.now;
        let Speaker { announcer, querier, listeners, attendance, moves, searches } =
            self.speaker.as_deref_mut()?;
        let evidence = Evidence { own: self.mac, announcer, listeners, now };
        match attendance.poll(&mut self.stations, &evidence, conditions) {
            Some(attendance::Step::Remove(id)) => return Some(Action::Remove(id)),
            Some(attendance::Step::Call) => {
                announcer.ask(now, |id| self.stations[id].called.is_some());
                // One whose addresses are not known may still answer a query.
                querier.query_soon(now);
            }
            None => {}
        }
        match querier.poll(conditions) {
            Some(querier::Step::Send(query)) => return Some(query),
            Some(querier::Step::Pause) => {
                announcer.renew_solicited_groups(now);
                listeners.renew(now);
            }
            None => {}
        }
        match listeners.poll(&self.stations, now) {
            Some(listeners::Step::Renew(id, listening)) => Some(Action::Listen(id, listening)),
            Some(listeners::Step::LastCall(id, group)) => Some(Action::LastCall(id, group)),
            None => (announcer.poll(&mut self.stations, conditions))
                .or_else(|| searches.poll(conditions))
                .or_else(|| moves.poll(&mut self.stations, conditions)),
        }
    }
}

#[cfg(test)]
mod tests;
