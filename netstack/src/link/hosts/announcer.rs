//! The IP addresses of our stations, remembered so that peers can be told when a station's link
//! address changes. Peers cache queue pair numbers, which do not outlive a process (RFC 4391 §9.4).
//!
//! An address is announced only if the caller gave it, or its station has just claimed it. A load
//! balancer holds addresses that it hides, and a router sends from addresses that are not its own.

mod heritage;

use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};

pub use self::heritage::TRUSTED;
use super::action::{Action, Asker, Conditions, SLOT_RETRY};
use super::shared::{Held, Shared};
use super::station::{Answers, Stations};
use crate::link::ids::{PartitionId, StationId};
use crate::link::once::Once;
use crate::link::table::{Cursor, Id, Keyed};
use crate::link::time::{Sweep, Timer};

/// A datagram can be lost, so each announcement or question is repeated.
const REPEATS: u8 = 3;
const INTERVAL: Duration = Duration::from_secs(1);
/// For this long after a claim, the link may speak in the address's name.
const FRESH: Duration = Duration::from_secs(10);

/// An IP address in a partition.
type Key = (PartitionId, IpAddr);

/// How the link knows of an address, from the weakest reason to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Origin {
    Traffic,
    Kernel,
    Caller,
}

struct Address {
    key: Key,
    station: StationId,
    origin: Origin,
    /// When the station last used it in ARP or ND.
    claimed: Option<Instant>,
    /// Whether the present task began with a packet from the address.
    is_in_use: bool,
    task: Task,
    repeats: u8,
    due: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    None,
    /// Checks that a station is there.
    Ask,
    /// Checks that the station still has the address: announcing one that has moved would steal it.
    AskThenAnnounce,
    Announce,
}

impl Address {
    fn begin(&mut self, task: Task, now: Instant, timer: &mut Timer) {
        (self.task, self.repeats, self.due, self.is_in_use) = (task, REPEATS, now, false);
        timer.no_later_than(now);
    }

    fn announce(&mut self, now: Instant, timer: &mut Timer) {
        let is_given = self.origin == Origin::Caller;
        self.begin(if is_given { Task::Announce } else { Task::AskThenAnnounce }, now, timer);
    }

    fn is_owned(&self) -> bool {
        self.origin == Origin::Caller || self.claimed.is_some()
    }

    /// A question from nobody comes only second, and not about an address that the station may be
    /// about to probe for (RFC 5227 §2.1.1), unless it answers no other.
    fn asker(&self, answers: Answers) -> Asker {
        let is_held = self.is_in_use || self.origin > Origin::Traffic;
        let may_be_needed = answers == Answers::Anonymous || is_held;
        if may_be_needed && self.repeats < REPEATS { Asker::Nobody } else { Asker::Driver }
    }
}

impl Keyed for Address {
    type Key = Key;

    fn key(&self) -> Key {
        self.key
    }
}

impl Held for Address {
    fn holder(&self) -> usize {
        self.station.index()
    }
}

/// Whether an interface can have the address as its own.
pub fn can_be_owned(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && !ip.is_loopback() && ip != Ipv4Addr::BROADCAST
}

pub struct Announcer {
    addresses: Shared<Address>,
    tasks: Sweep,
    renewal: Sweep,
    forgotten: u64,
    /// How many addresses have been claimed for the first time.
    pub learned: u64,
    is_full: Once,
}

impl Announcer {
    pub fn new(capacity: usize, stations: usize, seed: u64) -> Self {
        Self {
            addresses: Shared::new(capacity, stations, seed),
            tasks: Sweep::default(),
            renewal: Sweep::default(),
            forgotten: 0,
            learned: 0,
            is_full: Once::default(),
        }
    }

    pub fn timers(&self) -> [Timer; 2] {
        [self.tasks.timer, self.renewal.timer]
    }

    pub fn has_any(&self, station: StationId) -> bool {
        self.addresses.count(station.index()) > 0
    }

    /// How many addresses have made room for others since the last call.
    pub fn take_forgotten(&mut self) -> u64 {
        core::mem::take(&mut self.forgotten)
    }

    pub fn owner(&self, key: Key) -> Option<StationId> {
        let address = &self.addresses[self.addresses.find(key)?];
        address.is_owned().then_some(address.station)
    }

    pub fn addresses_of(&self, station: StationId) -> impl Iterator<Item = IpAddr> {
        self.of(station).map(|address| address.key.1)
    }

    pub fn addresses(&self) -> impl Iterator<Item = (StationId, IpAddr)> {
        let held =
            self.addresses.values().filter(|it| it.is_owned() || it.origin == Origin::Kernel);
        held.map(|address| (address.station, address.key.1))
    }

    fn of(&self, station: StationId) -> impl Iterator<Item = &Address> {
        self.addresses.values().filter(move |it| it.station == station && it.is_owned())
    }

    /// One of a station's, by preference one that the caller gave.
    pub fn ipv4_address(&self, station: StationId) -> Option<IpAddr> {
        let own = self.of(station).filter(|address| address.key.1.is_ipv4());
        own.map(|address| (address.origin, address.key.1)).max().map(|(_, ip)| ip)
    }

    /// An address in whose name the link may ask for a station that is sending from `source`.
    pub fn speaker_for(&self, station: StationId, source: IpAddr, now: Instant) -> Option<IpAddr> {
        let is_sure = |it: &&Address| {
            let is_fresh = it.claimed.is_some_and(|claimed| now < claimed + FRESH);
            it.key.1 == source || it.origin == Origin::Caller || is_fresh
        };
        let sure = self.of(station).filter(is_sure).map(|address| address.key.1);
        sure.filter(|ip| ip.is_ipv4() == source.is_ipv4()).max_by_key(|&ip| ip == source)
    }

    fn remember(&mut self, station: StationId, key: Key, due: Instant) -> Option<Id<Address>> {
        match self.addresses.find(key) {
            _ if !can_be_owned(key.1) => return None,
            Some(id) if self.addresses[id].station == station => return Some(id),
            Some(id) if self.addresses[id].origin > Origin::Traffic => return None,
            Some(moved) => self.addresses.remove(moved),
            None if self.addresses.room() == 0 => self.make_room(station)?,
            None => {}
        }
        let (origin, task) = (Origin::Traffic, Task::None);
        let (claimed, is_in_use, repeats) = (None, false, 0);
        self.addresses.insert(Address {
            key,
            station,
            origin,
            claimed,
            is_in_use,
            task,
            repeats,
            due,
        })
    }

    /// No station loses its last address to another.
    #[cold]
    fn make_room(&mut self, station: StationId) -> Option<()> {
        if self.is_full.is_first() {
            log::warn!(
                "the address table is full, so the station with most addresses has some that are not announced; \
                 give it fewer"
            );
        }
        self.forgotten += 1;
        let is_spare = |address: &Address| address.origin != Origin::Caller;
        let most = self.addresses.most(station.index()).max(2);
        let victim = (self.addresses.victim(most, is_spare))
            .or_else(|| self.addresses.victim(2, is_spare))
            .or_else(|| self.addresses.victim(1, |it| it.station == station && is_spare(it)))?;
        self.addresses.remove(victim);
        Some(())
    }

    /// The caller or the kernel names an address of the link's own. Returns whether that is news, or
    /// `None` if it cannot be kept.
    pub fn assign(
        &mut self,
        station: StationId,
        key: Key,
        origin: Origin,
        now: Instant,
    ) -> Option<bool> {
        let id = self.remember(station, key, now)?;
        let address = &mut self.addresses[id];
        let is_new = address.origin < origin;
        if is_new {
            address.origin = origin;
            address.announce(now, &mut self.tasks.timer);
        }
        Some(is_new)
    }

    /// Forgets the addresses that the kernel no longer lists.
    pub fn unassign(&mut self, is_listed: impl Fn(IpAddr) -> bool) {
        self.remove_all(|address| address.origin == Origin::Kernel && !is_listed(address.key.1));
    }

    /// A station has sent from an address, though perhaps only as a router.
    pub fn suspect(&mut self, station: StationId, key: Key, now: Instant) {
        let is_settled = |it: &Address| it.station != station || it.origin > Origin::Traffic;
        if self.addresses.find(key).is_none_or(|id| !is_settled(&self.addresses[id]))
            && let Some(id) = self.remember(station, key, now)
            && self.addresses[id].task != Task::Announce
        {
            self.addresses[id].begin(Task::AskThenAnnounce, now, &mut self.tasks.timer);
            self.addresses[id].is_in_use = true;
        }
    }

    /// Asks a station for each of its addresses, and announces those that it confirms.
    pub fn suspect_all(&mut self, station: StationId, now: Instant) {
        for address in self.addresses.values_mut().filter(|it| it.station == station) {
            address.begin(Task::AskThenAnnounce, now, &mut self.tasks.timer);
            address.is_in_use = true;
        }
    }

    /// A station has used the address in ARP or ND. Its first is asked for at once, to find out
    /// whether its silence will mean anything. Returns whether the address is kept.
    pub fn learn(&mut self, station: StationId, key: Key, is_tested: bool, now: Instant) -> bool {
        let is_first = !self.has_any(station);
        let Some(id) = self.remember(station, key, now) else { return false };
        let address = &mut self.addresses[id];
        self.learned += u64::from(address.claimed.replace(now).is_none());
        match address.task {
            Task::AskThenAnnounce if !address.is_in_use => {
                address.begin(Task::Announce, now, &mut self.tasks.timer)
            }
            Task::None if is_first && !is_tested => {
                address.begin(Task::Ask, now, &mut self.tasks.timer);
            }
            _ => {}
        }
        true
    }

    pub fn answered(&mut self, key: Key, now: Instant) {
        let Some(id) = self.addresses.find(key) else { return };
        let address = &mut self.addresses[id];
        match address.task {
            Task::Ask => address.task = Task::None,
            Task::AskThenAnnounce => address.begin(Task::Announce, now, &mut self.tasks.timer),
            Task::None | Task::Announce => {}
        }
    }

    /// Stops asking about an address and speaking for it: a peer has claimed it or, if one is
    /// named, its station is only probing for it.
    pub fn release(&mut self, key: Key, station: Option<StationId>) {
        let Some(id) = self.addresses.find(key) else { return };
        let address = &mut self.addresses[id];
        match address.origin {
            _ if station.is_some_and(|station| station != address.station) => {}
            Origin::Traffic => self.addresses.remove(id),
            Origin::Kernel => (address.claimed, address.task) = (None, Task::None),
            Origin::Caller => {}
        }
    }

    /// Forgets one address of a station, or all of them.
    pub fn forget(&mut self, station: StationId, only: Option<IpAddr>) {
        self.remove_all(|it| it.station == station && only.is_none_or(|ip| ip == it.key.1));
    }

    fn remove_all(&mut self, is_meant: impl Fn(&Address) -> bool) {
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.addresses, &is_meant) {
            self.addresses.remove(id);
        }
    }

    pub fn announce(&mut self, now: Instant, is_meant: impl Fn(PartitionId, StationId) -> bool) {
        for address in self.addresses.values_mut().filter(|it| is_meant(it.key.0, it.station)) {
            address.announce(now, &mut self.tasks.timer);
        }
    }

    /// Asks some stations for each of their addresses.
    pub fn ask(&mut self, now: Instant, is_meant: impl Fn(StationId) -> bool) {
        let is_free = |it: &&mut Address| it.task == Task::None && is_meant(it.station);
        for address in self.addresses.values_mut().filter(is_free) {
            address.begin(Task::Ask, now, &mut self.tasks.timer);
        }
    }

    /// Keeps the stations of a stack that sends no MLD reports reachable.
    pub fn renew_solicited_groups(&mut self, now: Instant) {
        self.renewal.timer.no_later_than(now);
    }

    pub fn poll(&mut self, stations: &mut Stations, conditions: &Conditions<'_>) -> Option<Action> {
        let now = conditions.now;
        let is_solicited = |address: &Address| address.key.1.is_ipv6() && address.is_owned();
        if let Some(id) = self.renewal.next(now, &self.addresses, is_solicited) {
            return Some(Action::Solicited(self.addresses[id].station, self.addresses[id].key.1));
        }
        while let Some(id) = self.tasks.next(now, &self.addresses, |it| it.task != Task::None) {
            let address = &mut self.addresses[id];
            let (station, (partition, ip), is_due) =
                (address.station, address.key, address.due <= now);
            // A task is dropped without carrier, since all are announced when the partition comes up.
            if (address.repeats == 0 && is_due) || !(conditions.is_up)(partition) {
                address.task = Task::None;
                if address.origin == Origin::Traffic && !address.is_owned() {
                    self.addresses.remove(id);
                }
                continue;
            }
            let (action, has_slot) = match address.task {
                Task::Announce => (Action::Announce(station, ip), conditions.can_send),
                _ => {
                    let asker = address.asker(stations[station].answers);
                    (Action::Ask(station, ip, asker), conditions.can_deliver)
                }
            };
            if is_due {
                address.repeats -= u8::from(has_slot);
                address.due = now + if has_slot { INTERVAL } else { SLOT_RETRY };
            }
            self.tasks.timer.no_later_than(address.due);
            if is_due && has_slot {
                return Some(action);
            } else if is_due && address.task != Task::Announce {
                stations[station].prolong_call(now);
            }
        }
        None
    }
}
