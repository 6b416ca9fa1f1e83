//! What the pipelines tell the hosts about IP addresses, and ask them.

use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};

use super::action::Asker;
use super::announcer::Origin;
use super::station::{Answers, Station};
use super::{Hosts, SEARCH_LANES, Speaker};
use crate::MacAddress;
use crate::link::ids::{PartitionId, StationId};
use crate::translate::ip::PackedIp;

/// Each lane allows one search in this time.
const SEARCH_INTERVAL: Duration = Duration::from_millis(500);

impl Hosts {
    /// Gives the link an untagged address of its own. Returns whether that is new, or `None` if it
    /// cannot be kept.
    pub fn add_address(&mut self, ip: IpAddr, now: Instant) -> Option<bool> {
        let key = (PartitionId::UNTAGGED, ip);
        self.speaker.as_mut()?.announcer.assign(self.homes[0], key, Origin::Caller, now)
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
        match self.speaker.as_ref()?.announcer.ipv4_address(self.homes[0])? {
            IpAddr::V4(ip) => Some(ip),
            IpAddr::V6(_) => None,
        }
    }

    /// A station has answered the link's question about `ip`.
    pub fn answered(&mut self, id: StationId, asker: Asker, ip: IpAddr, now: Instant) {
        let station = &mut self.stations[id];
        station.called = None;
        if !self.bridge.exists() {
            station.handicap = 0;
        }
        // An answer for IPv6 says nothing of which ARP gets through.
        if ip.is_ipv4() || station.answers == Answers::None {
            station.answers =
                if asker == Asker::Nobody { Answers::Anonymous } else { Answers::Any };
        }
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.answered((station.partition, ip), now);
        }
    }

    /// A station has used `ip` as its own in ARP or ND. Returns whether the address is kept.
    pub fn learn_address(&mut self, id: StationId, ip: IpAddr, now: Instant) -> bool {
        let station = &self.stations[id];
        let is_tested = station.answers != Answers::None || station.mac == self.mac;
        let key = (station.partition, ip);
        self.speaker.as_mut().is_some_and(|it| it.announcer.learn(id, key, is_tested, now))
    }

    /// How many addresses have made room for others since the last call.
    pub fn take_forgotten_addresses(&mut self) -> u64 {
        self.speaker.as_mut().map_or(0, |speaker| speaker.announcer.take_forgotten())
    }

    /// A peer has used `ip` as its own, or the station `prober` asks whether it is free.
    pub fn release_address(&mut self, key: (PartitionId, IpAddr), prober: Option<StationId>) {
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.release(key, prober);
        }
    }

    #[inline(always)]
    pub fn is_new_source(&self, id: StationId, ip: PackedIp) -> bool {
        self.stations[id].sources.is_new(ip)
    }

    /// A station has sent from a new address.
    pub fn add_source(&mut self, id: StationId, ip: IpAddr, now: Instant) {
        let Station { partition, sources, .. } = &mut self.stations[id];
        sources.add(ip.into());
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.suspect(id, (*partition, ip), now);
        }
    }

    /// A station has sent a packet from `source` to a MAC that no peer has. Returns the address in
    /// whose name to search for that peer, unless there was a search just now. If the station has
    /// claimed none lately, it is asked, for the sake of its next packet.
    pub fn start_search(
        &mut self,
        id: StationId,
        source: IpAddr,
        unknown: MacAddress,
        now: Instant,
    ) -> Option<IpAddr> {
        let Speaker { announcer, next_search, .. } = self.speaker.as_mut()?;
        // Each station keeps to a quarter of the lanes.
        let lane = (id.index() * 5 + usize::from(unknown.octets()[5]) % 4) % SEARCH_LANES;
        let next = &mut next_search[lane];
        (*next <= now).then(|| *next = now + SEARCH_INTERVAL)?;
        announcer.speaker_for(id, source, now).or_else(|| {
            announcer.ask(now, |station| station == id);
            None
        })
    }
}
