//! Stations: the Ethernet addresses on our side, each with a queue pair of its own.

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::introductions::Sources;
use super::partitions::PartitionId;
use super::queues::QueueId;
use super::table::{Cursor, Id, Keyed};
use crate::adapter::{Adapter, Management};
use crate::{DropReason, LinkAddress, MacAddress};

/// How often a silent station is asked for a sign of life before it is removed.
const PROBES: u8 = 3;
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

pub type StationId = Id<Station>;

/// A partition and an Ethernet address in one word, which hashes in one step.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct MacKey(u64);

impl MacKey {
    #[inline]
    pub fn new(partition: PartitionId, mac: MacAddress) -> Self {
        let [a, b, c, d, e, f] = mac.octets();
        Self(u64::from_le_bytes([a, b, c, d, e, f, partition.0, 0]))
    }
}

pub struct Station {
    pub partition: PartitionId,
    pub mac: MacAddress,
    pub queue: Option<QueueId>,
    /// Whether peers may have cached an earlier address of it.
    pub has_had_queue: bool,
    /// Announcing a router without the flag would make its neighbours drop their routes.
    pub is_router: bool,
    pub last_heard: Instant,
    pub sources: Sources,
    probes: u8,
}

impl Station {
    pub fn new(partition: PartitionId, mac: MacAddress, now: Instant) -> Self {
        let (has_had_queue, is_router) = (false, false);
        Self {
            partition,
            mac,
            queue: None,
            has_had_queue,
            is_router,
            last_heard: now,
            sources: Sources::default(),
            probes: 0,
        }
    }
}

impl Keyed for Station {
    type Key = MacKey;

    fn key(&self) -> MacKey {
        MacKey::new(self.partition, self.mac)
    }
}

impl<A: Adapter + Management> Link<A> {
    #[inline(always)]
    pub(super) fn find_station(
        &self,
        partition: PartitionId,
        mac: MacAddress,
    ) -> Option<StationId> {
        if mac == self.mac {
            return Some(self.partition(partition).home);
        }
        self.stations.find(MacKey::new(partition, mac))
    }

    /// Finds a station or admits a new one.
    #[inline(always)]
    pub(super) fn station_for(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
    ) -> Result<StationId, DropReason> {
        match self.find_station(partition, mac) {
            Some(station) => Ok(station),
            None => self.admit(partition, mac),
        }
    }

    #[cold]
    fn admit(&mut self, partition: PartitionId, mac: MacAddress) -> Result<StationId, DropReason> {
        // A peer's MAC on the Ethernet side is a frame of ours that a loop has brought back.
        let is_looped = mac == self.driver_mac() || self.find_peer(partition, mac).is_some();
        if mac.is_multicast() || (!self.config.replaying && (is_looped || !mac.is_unicast())) {
            return Err(DropReason::BadSource);
        }
        let Some(station) = self.stations.insert(Station::new(partition, mac, self.now)) else {
            if self.counters.dropped(DropReason::StationLimit) == 0 {
                let limit = self.config.max_stations;
                log::warn!(
                    "refusing {mac}: there are {limit} stations already; raise max-stations"
                );
            }
            return Err(DropReason::StationLimit);
        };
        if !self.config.replaying {
            self.timers.stations.no_later_than(self.now + self.station_idle());
            // It may have joined its groups before it was plugged in.
            self.query_soon();
        }
        Ok(station)
    }

    /// What peers call a station.
    pub(super) fn address_of(&mut self, station: StationId) -> Result<LinkAddress, DropReason> {
        let queue = self.queue_of(station)?;
        Ok(LinkAddress::new(self.queues[queue].qpn, self.port.gid))
    }

    pub(super) fn remove_station(&mut self, id: StationId) {
        self.forget_addresses(|address| address.station == id);
        self.close_queue(id);
        self.stations.remove(id);
        self.counters.stations_removed += 1;
    }

    fn station_idle(&self) -> Duration {
        const LONGEST: core::time::Duration = core::time::Duration::from_secs(u32::MAX as u64);
        self.config.station_idle.min(LONGEST).into()
    }

    /// A quiet guest still answers for its addresses, so only one that has left is removed.
    pub(super) fn tend_stations(&mut self) {
        let (idle, home) = (self.station_idle(), self.mac);
        let mut stations = Cursor::default();
        while let Some(id) = stations.next(&self.stations, |station| station.mac != home) {
            let is_up = self.partition(self.stations[id].partition).state.is_up();
            let station = &mut self.stations[id];
            if !is_up {
                // Without carrier it cannot speak.
                station.last_heard = self.now;
            }
            if self.now <= station.last_heard + idle {
                station.probes = 0;
            }
            let due = station.last_heard + idle + PROBE_INTERVAL * u32::from(station.probes + 1);
            if self.now < due {
                self.timers.stations.no_later_than(due);
            } else if station.probes < PROBES {
                station.probes += 1;
                self.probe_station(id);
                self.timers.stations.no_later_than(self.now + PROBE_INTERVAL);
            } else {
                self.remove_station(id);
            }
        }
    }
}
