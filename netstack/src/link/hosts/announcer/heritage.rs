//! Passes the stations' addresses to another link, which then announces them.

use smoltcp::time::{Duration, Instant};

use super::{Announcer, Key, Origin, REPEATS, Task};
use crate::heritage::{self, Age};
use crate::link::hosts::station::{Answers, Stations};
use crate::link::ids::{PartitionId, StationId};

/// A claim this recent needs no question at a change of duty. A Linux peer that is using an
/// address has it confirmed more often than this.
pub const TRUSTED: Duration = Duration::from_secs(60);

impl Announcer {
    /// The caller fills in each record's station.
    pub fn bequeath(&self, now: Instant) -> impl Iterator<Item = (StationId, heritage::Address)> {
        self.addresses.values().map(move |address| {
            let record = heritage::Address {
                station: 0,
                ip: Some(address.key.1),
                is_given: address.origin == Origin::Caller,
                is_listed: address.origin == Origin::Kernel,
                claimed: address.claimed.map(|claimed| Age::of(claimed, now)),
            };
            (address.station, record)
        })
    }

    pub fn forget_by_origin(&mut self, is_meant: impl Fn(Origin) -> bool) {
        self.remove_all(|address| is_meant(address.origin));
    }

    /// Adds an address if there is room and no other station has it. Without an `origin`, it only
    /// adds to what is known of one. Returns whether the address is new.
    pub fn inherit(
        &mut self,
        (station, key): (StationId, Key),
        origin: Option<Origin>,
        claimed: Option<Instant>,
        now: Instant,
    ) -> bool {
        let known = self.addresses.find(key);
        let is_new = known.is_none() && origin.is_some() && self.addresses.room() > 0;
        let id = if is_new { self.remember(station, key, now) } else { known };
        let Some(id) = id.filter(|&id| self.addresses[id].station == station) else { return false };
        let address = &mut self.addresses[id];
        address.origin = address.origin.max(origin.unwrap_or(Origin::Traffic));
        address.claimed = address.claimed.max(claimed);
        is_new
    }

    /// Asks for one address, and announces it if its station answers.
    pub fn verify(&mut self, key: Key, now: Instant) {
        if let Some(id) = self.addresses.find(key) {
            self.addresses[id].announce(now, &mut self.tasks.timer);
        }
    }

    /// The link has been deaf to rivals, so no claim passes for a recent one, and each is asked for.
    pub fn doubt(&mut self, now: Instant, is_meant: impl Fn(PartitionId) -> bool) {
        for address in self.addresses.values_mut().filter(|it| is_meant(it.key.0)) {
            address.claimed = address.claimed.min(Some(now - TRUSTED));
            address.announce(now, &mut self.tasks.timer);
        }
    }

    /// Announces every address as soon as can be, since peers send to queue pairs that are about to
    /// close. A station that answers no question is believed while it is heard from.
    pub fn announce_for_duty(&mut self, stations: &Stations, now: Instant) {
        let is_recent = |then: Instant| now < then + TRUSTED;
        for address in self.addresses.values_mut() {
            let station = &stations[address.station];
            let is_mute = station.answers == Answers::None && is_recent(station.last_heard());
            address.announce(now, &mut self.tasks.timer);
            if address.claimed.is_some_and(|claimed| is_mute || is_recent(claimed)) {
                address.task = Task::Announce;
            } else if station.answers == Answers::Anonymous {
                // It would ignore the first question, which is from the driver.
                address.repeats = REPEATS - 1;
            }
        }
    }
}
