//! What the pipelines tell the hosts about IP addresses, and ask them.

use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::Instant;

use super::Hosts;
use super::action::Asker;
use super::announcer::Origin;
use super::station::{Answers, Station};
use crate::MacAddress;
use crate::link::ids::{PartitionId, StationId};
use crate::translate::ip::PackedIp;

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

    /// The station that is known to have an address.
    pub fn owner(&self, key: (PartitionId, IpAddr)) -> Option<StationId> {
        self.speaker.as_ref()?.announcer.owner(key)
    }

    /// Every address that a station is known to have.
    pub fn addresses(&self) -> impl Iterator<Item = (StationId, IpAddr)> {
        self.speaker.iter().flat_map(|speaker| speaker.announcer.addresses())
    }

    /// What the kernel has resolved to `mac`.
    pub fn resolved_to(&self, vlan: Option<u16>, mac: MacAddress) -> impl Iterator<Item = IpAddr> {
        self.bridge.addresses_of(vlan, mac)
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
            speaker.searches.hurry(id, ip, now);
        }
        self.introduce(id, ip, now);
    }

    /// A station has used `ip` as its own in ARP or ND. Returns whether the address is kept.
    pub fn learn_address(&mut self, id: StationId, ip: IpAddr, now: Instant) -> bool {
        self.notice_return(id, now);
        let station = &self.stations[id];
        let is_tested = station.answers != Answers::None || station.mac == self.mac;
        let key = (station.partition, ip);
        self.speaker.as_mut().is_some_and(|it| it.announcer.learn(id, key, is_tested, now))
    }

    #[inline]
    pub fn addresses_learned(&self) -> u64 {
        self.speaker.as_ref().map_or(0, |speaker| speaker.announcer.learned)
    }

    /// How many addresses have made room for others since the last call.
    pub fn take_forgotten_addresses(&mut self) -> u64 {
        self.speaker.as_mut().map_or(0, |speaker| speaker.announcer.take_forgotten())
    }

    /// A station asks whether an address is free.
    pub fn release_address(&mut self, key: (PartitionId, IpAddr), prober: StationId) {
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.release(key, Some(prober));
        }
    }

    /// A peer has used an address as its own.
    pub fn yield_address(&mut self, key: (PartitionId, IpAddr), now: Instant) {
        if let Some(owner) = self.owner(key) {
            self.displaced(owner, now);
        }
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.release(key, None);
        }
    }

    #[inline(always)]
    pub fn is_new_source(&self, id: StationId, ip: PackedIp) -> bool {
        self.stations[id].sources.is_new(ip)
    }

    /// A station has sent from a new address.
    pub fn add_source(&mut self, id: StationId, ip: IpAddr, now: Instant) {
        self.notice_return(id, now);
        let Station { partition, sources, .. } = &mut self.stations[id];
        sources.add(ip.into());
        if let Some(speaker) = &mut self.speaker {
            speaker.announcer.suspect(id, (*partition, ip), now);
        }
    }
}
