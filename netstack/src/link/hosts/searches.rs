//! Searches for the MACs that stations send to and no peer has.
//!
//! The link may have forgotten the peer or never known it, or the sender or the recipient has moved.

use alloc::vec::Vec;
use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::action::{Action, Conditions, SLOT_RETRY};
use super::{Hosts, Speaker};
use crate::MacAddress;
use crate::link::ids::StationId;
use crate::link::time::Timer;

/// When the rounds after the first begin. Linux ignores another MAC for a second after it has begun
/// to use an idle entry.
const ROUNDS: [Duration; 2] = [Duration::from_millis(400), Duration::from_millis(1200)];
/// The last round's answers have come by then, and a further packet starts another search.
const LIFETIME: Duration = Duration::from_millis(1500);
const SEARCHES_A_STATION: usize = 4;
const MOST_SEARCHES: usize = 512;
/// One station may use the shares of this many.
const MOST_SHARES: usize = 32;
/// A bridge floods frames for a station that has left. One that is heard meanwhile has not.
const SILENCE: Duration = Duration::from_secs(1);

/// The packet that began a search.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Search {
    pub mac: MacAddress,
    pub source: IpAddr,
    pub destination: IpAddr,
}

struct Entry {
    station: StationId,
    search: Search,
    began: Instant,
    due: Option<Instant>,
    /// Whether the last round had no address to ask from.
    is_nameless: bool,
}

pub struct Searches {
    entries: Vec<Entry>,
    timer: Timer,
}

impl Searches {
    pub fn new(stations: usize) -> Self {
        let capacity = MOST_SEARCHES.min(stations * SEARCHES_A_STATION);
        Self { entries: Vec::with_capacity(capacity), timer: Timer::default() }
    }

    pub fn timer(&self) -> Timer {
        self.timer
    }

    pub fn forget(&mut self, station: StationId) {
        self.entries.retain(|entry| entry.station != station);
    }

    /// A station has confirmed an address, which its searches may have lacked.
    pub fn hurry(&mut self, station: StationId, ip: IpAddr, now: Instant) {
        let own = self.entries.iter_mut().filter(|it| it.station == station && it.is_nameless);
        for entry in own.filter(|it| it.search.source.is_ipv4() == ip.is_ipv4()) {
            (entry.due, entry.is_nameless) = (Some(now), false);
            self.timer.no_later_than(now);
        }
    }

    pub fn poll(&mut self, conditions: &Conditions<'_>) -> Option<Action> {
        let now = conditions.now;
        if !self.timer.fire(now) {
            return None;
        }
        self.entries.retain(|entry| now < entry.began + LIFETIME);
        let due = self.entries.iter_mut().find(|entry| entry.due.is_some_and(|due| due <= now));
        let action = due.filter(|_| conditions.can_send).map(|entry| {
            entry.due = ROUNDS.iter().map(|&round| entry.began + round).find(|&due| due > now);
            Action::Search(entry.station, entry.search)
        });
        if let Some(due) = self.entries.iter().filter_map(|entry| entry.due).min() {
            let is_held_up = due <= now && action.is_none();
            self.timer.no_later_than(if is_held_up { now + SLOT_RETRY } else { due });
        }
        action
    }
}

impl Hosts {
    /// A station has sent to a MAC that no peer has. There is one search at a time for each MAC and
    /// IP version.
    pub fn start_search(&mut self, station: StationId, search: Search, now: Instant) {
        let local = self.find(self.stations[station].partition, search.mac);
        let is_here = local.is_some_and(|id| {
            search.mac == self.mac || now < self.stations[id].last_heard() + SILENCE
        });
        let Some(Speaker { searches, .. }) = self.speaker.as_deref_mut().filter(|_| !is_here)
        else {
            return;
        };
        let Searches { entries, timer } = searches;
        entries.retain(|entry| now < entry.began + LIFETIME);
        let own = || entries.iter().filter(|entry| entry.station == station);
        let is_same = |it: &Entry| {
            it.search.mac == search.mac && it.search.source.is_ipv4() == search.source.is_ipv4()
        };
        let (count, room) = (own().count(), entries.capacity() - entries.len());
        // Past its own share it leaves half of the table to the others.
        let has_room = match count < SEARCHES_A_STATION {
            true => room > 0,
            false => count < SEARCHES_A_STATION * MOST_SHARES && room > entries.len(),
        };
        if has_room && !own().any(is_same) {
            entries.push(Entry { station, search, began: now, due: Some(now), is_nameless: false });
            timer.no_later_than(now);
        }
    }

    /// The address in whose name a search for `mac` may ask for `ip`, if one is under way. If the
    /// station has claimed none lately it is asked, and its answer begins another round.
    pub fn searcher(
        &mut self,
        station: StationId,
        (mac, ip): (MacAddress, IpAddr),
        now: Instant,
    ) -> Option<IpAddr> {
        let Speaker { announcer, searches, .. } = self.speaker.as_deref_mut()?;
        let entry = searches.entries.iter_mut().find(|it| {
            let is_meant = it.station == station && it.search.mac == mac;
            is_meant && it.search.source.is_ipv4() == ip.is_ipv4() && now < it.began + LIFETIME
        })?;
        let speaker = announcer.speaker_for(station, entry.search.source, now);
        if speaker.is_none() && !core::mem::replace(&mut entry.is_nameless, true) {
            announcer.ask(now, |other| other == station);
        }
        speaker
    }

    pub fn is_searching(&self, station: StationId, mac: MacAddress, now: Instant) -> bool {
        let mut all = self.speaker.iter().flat_map(|speaker| &speaker.searches.entries);
        all.any(|it| it.station == station && it.search.mac == mac && now < it.began + LIFETIME)
    }
}
