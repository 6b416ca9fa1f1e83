//! Passes the stations, with their addresses and groups, to another link.

use alloc::collections::BTreeMap;
use alloc::vec::Vec;

use smoltcp::time::Instant;

use super::action::Listening;
use super::announcer::Origin;
use super::listeners::{Basis, Step};
use super::station::Answers;
use super::{Hosts, Speaker};
use crate::heritage::{self, Age, Heritage, Hex};
use crate::link::ids::{PartitionId, StationId};
use crate::{LinkAddress, MacAddress};

/// Who has spoken to this link itself. What they say is newer than any heritage.
#[derive(Clone, Copy, Default)]
pub struct Told {
    pub by_kernel: bool,
    pub by_caller: bool,
}

impl Told {
    fn overrules(self, origin: Origin) -> bool {
        match origin {
            Origin::Traffic => false,
            Origin::Kernel => self.by_kernel,
            Origin::Caller => self.by_caller,
        }
    }
}

impl Hosts {
    /// A heritage of stations, addresses and listeners alone.
    pub fn bequeath(
        &self,
        address_of: impl Fn(StationId) -> Option<LinkAddress>,
        now: Instant,
    ) -> Heritage {
        let stations = self.stations.iter().map(|(id, station)| heritage::Station {
            partition: station.partition.0,
            mac: (station.mac != self.mac).then(|| station.mac.into()),
            link_address: address_of(id).map(|address| Hex(address.octets())),
            is_router: station.is_router,
            answers: station.answers != Answers::None,
            answers_only_nobody: station.answers == Answers::Anonymous,
            heard: Some(Age::of(station.last_heard(), now)),
            reached: station.is_reached().then(|| Age::of(station.quiet_since(), now)),
            traffic: Some(station.traffic),
        });
        let mut heritage = Heritage { stations: stations.collect(), ..Heritage::default() };
        let Some(Speaker { announcer, listeners, .. }) = self.speaker.as_deref() else {
            return heritage;
        };
        let places: BTreeMap<_, _> =
            self.stations.iter().map(|(id, _)| id.index()).zip(0..).collect();
        heritage.addresses = (announcer.bequeath(now))
            .map(|(id, record)| heritage::Address { station: places[&id.index()], ..record })
            .collect();
        heritage.listeners = (listeners.present())
            .map(|(id, group, basis)| heritage::Listener {
                station: places[&id.index()],
                group: Some(group),
                is_leased: basis == Basis::Lease,
                is_listed: basis == Basis::Kernel,
            })
            .collect();
        heritage
    }

    /// The caller has removed any guest that has `mac`.
    pub fn take_mac(&mut self, mac: MacAddress) {
        self.homes.iter().for_each(|&home| self.stations.rekey(home, |it| it.mac = mac));
        self.mac = mac;
    }

    /// Answers to the other link's questions are still to come, and are addressed to this.
    pub fn take_driver_mac(&mut self, mac: MacAddress) {
        if MacAddress::for_driver(MacAddress::for_driver(mac)) == mac {
            self.driver_mac = mac;
        }
    }

    /// The station that a record describes, if it is here already.
    pub fn find_recorded(
        &self,
        partition: PartitionId,
        record: &heritage::Station,
    ) -> Option<StationId> {
        self.find(partition, record.mac.map_or(self.mac, Hex::mac))
    }

    /// Forgets the addresses and listeners that a heritage is about to replace.
    pub fn forget_inherited(&mut self, told: Told) {
        if let Some(Speaker { announcer, listeners, .. }) = self.speaker.as_deref_mut() {
            announcer.forget_by_origin(|origin| !told.overrules(origin));
            listeners.forget_by_basis(|basis| basis != Basis::Kernel || !told.by_kernel);
        }
    }

    /// `ids` has the station here for each of the heritage's. New addresses are asked for if their
    /// partition `is_up`, and otherwise when it comes up.
    pub fn inherit(
        &mut self,
        heritage: &Heritage,
        ids: &[Option<StationId>],
        (told, is_up): (Told, &dyn Fn(PartitionId) -> bool),
        now: Instant,
    ) {
        for (record, id) in heritage.stations.iter().zip(ids) {
            id.iter().for_each(|&id| self.inherit_station(id, record, now));
        }
        let Some(Speaker { announcer, listeners, .. }) = self.speaker.as_deref_mut() else {
            return;
        };
        let station_at = |place: u32| *ids.get(place as usize)?;
        for record in heritage.addresses.iter() {
            let Some((id, ip)) = station_at(record.station).zip(record.ip) else { continue };
            let key @ (partition, _) = (self.stations[id].partition, ip);
            let origin = match id == self.homes[0] {
                true if record.is_given => Origin::Caller,
                true if record.is_listed => Origin::Kernel,
                _ => Origin::Traffic,
            };
            let origin = Some(origin).filter(|&origin| !told.overrules(origin));
            let claimed = record.claimed.map(|age| age.before(now));
            if announcer.inherit((id, key), origin, claimed, now) && is_up(partition) {
                announcer.verify(key, now);
            }
        }
        for record in heritage.listeners.iter().filter(|it| !(it.is_listed && told.by_kernel)) {
            let basis = match record {
                heritage::Listener { is_listed: true, .. } => Basis::Kernel,
                heritage::Listener { is_leased: true, .. } => Basis::Lease,
                _ => Basis::Report,
            };
            if let Some((id, group)) = station_at(record.station).zip(record.group)
                && listeners.has_room()
            {
                listeners.add(id, group, basis, now);
            }
        }
    }

    fn inherit_station(&mut self, id: StationId, record: &heritage::Station, now: Instant) {
        let station = &mut self.stations[id];
        station.traffic = record.traffic.unwrap_or(station.traffic);
        // Hints have no ages, and may be older than what is known here.
        if record.answers && (record.heard.is_some() || station.answers == Answers::None) {
            let is_anonymous = record.answers_only_nobody;
            station.answers = if is_anonymous { Answers::Anonymous } else { Answers::Any };
        }
        if let Some(heard) = record.heard.map(|age| age.before(now)) {
            let is_new = station.admitted == now;
            station.heard(if is_new { heard } else { heard.max(station.last_heard()) });
            station.is_router = record.is_router;
        }
        if let Some(reached) = record.reached {
            station.reached(reached.before(now).max(station.quiet_since()));
        }
    }

    /// Every group that a station listens to, for the fabric to receive.
    pub fn all_listening(&mut self, now: Instant) -> Vec<(StationId, Listening)> {
        let Some(Speaker { listeners, .. }) = self.speaker.as_deref_mut() else {
            return Vec::new();
        };
        listeners.renew(now);
        let steps = core::iter::from_fn(|| listeners.poll(&self.stations, now));
        let renewal =
            |step| if let Step::Renew(id, group) = step { Some((id, group)) } else { None };
        steps.filter_map(renewal).collect()
    }

    pub fn doubt_addresses(&mut self, now: Instant) {
        self.speaker.iter_mut().for_each(|speaker| speaker.announcer.doubt(now, |_| true));
    }

    /// The link has taken another's place.
    pub fn took_duty(&mut self, now: Instant) {
        let Some(Speaker { announcer, querier, listeners, .. }) = self.speaker.as_deref_mut()
        else {
            return;
        };
        // No question was put while it stood by, so none has gone unanswered.
        self.stations.values_mut().for_each(|station| station.called = None);
        querier.restart(now);
        listeners.renew(now);
        announcer.renew_solicited_groups(now);
        announcer.announce_for_duty(&self.stations, now);
    }
}
