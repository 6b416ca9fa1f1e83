//! The IP addresses of our stations, remembered so that peers can be told when a station's link
//! address changes. Peers cache queue pair numbers, which do not outlive a process (RFC 4391 §9.4).

use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};

use super::action::{Action, Conditions, SLOT_RETRY};
use crate::link::ids::{PartitionId, StationId};
use crate::link::table::{Cursor, Id, Keyed, Table};
use crate::link::time::{Sweep, Timer};

/// A datagram can be lost, so each announcement or question is repeated.
const REPEATS: u8 = 3;
const INTERVAL: Duration = Duration::from_secs(1);

/// An IP address in a partition.
type Key = (PartitionId, IpAddr);

struct Address {
    key: Key,
    station: StationId,
    /// Given by the caller, rather than seen in ARP or ND.
    is_configured: bool,
    task: Task,
    repeats: u8,
    due: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    None,
    /// Checks that a silent station is there.
    Ask,
    /// Checks that the station still has the address: announcing one that has moved would steal it.
    AskThenAnnounce,
    Announce,
}

impl Address {
    fn begin(&mut self, task: Task, now: Instant, timer: &mut Timer) {
        (self.task, self.repeats, self.due) = (task, REPEATS, now);
        timer.no_later_than(now);
    }

    fn announce(&mut self, now: Instant, timer: &mut Timer) {
        self.begin(
            if self.is_configured { Task::Announce } else { Task::AskThenAnnounce },
            now,
            timer,
        );
    }
}

impl Keyed for Address {
    type Key = Key;

    fn key(&self) -> Key {
        self.key
    }
}

fn can_be_owned(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && ip != Ipv4Addr::BROADCAST
}

pub struct Announcer {
    addresses: Table<Address>,
    tasks: Sweep,
    renewal: Sweep,
}

impl Announcer {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self {
            addresses: Table::new(capacity, seed),
            tasks: Sweep::default(),
            renewal: Sweep::default(),
        }
    }

    pub fn timers(&self) -> [Timer; 2] {
        [self.tasks.timer, self.renewal.timer]
    }

    pub fn knows(&self, key: Key) -> bool {
        self.addresses.find(key).is_some()
    }

    /// A station's addresses, each with whether the caller gave it.
    pub fn of(&self, station: StationId) -> impl Iterator<Item = (bool, IpAddr)> {
        let own = self.addresses.values().filter(move |address| address.station == station);
        own.map(|address| (address.is_configured, address.key.1))
    }

    /// Whether a station could have the address, and the caller has not had it announced already.
    pub fn is_worth_asking_about(&self, key: Key) -> bool {
        let known = self.addresses.find(key);
        can_be_owned(key.1) && known.is_none_or(|id| !self.addresses[id].is_configured)
    }

    fn remember(&mut self, station: StationId, key: Key, due: Instant) -> Option<Id<Address>> {
        if !can_be_owned(key.1) {
            return None;
        }
        let new = Address { key, station, is_configured: false, task: Task::None, repeats: 0, due };
        if let Some(id) = self.addresses.find(key) {
            if self.addresses[id].station != station {
                self.addresses[id] = new;
            }
            return Some(id);
        }
        if self.addresses.room() == 0 {
            let victim = self.addresses.victim(|address| !address.is_configured)?;
            self.addresses.remove(victim);
        }
        self.addresses.insert(new)
    }

    /// Returns whether the caller had not given the address before, or `None` if it cannot be kept.
    pub fn configure(&mut self, station: StationId, key: Key, now: Instant) -> Option<bool> {
        let id = self.remember(station, key, now)?;
        let is_new = !core::mem::replace(&mut self.addresses[id].is_configured, true);
        if is_new {
            self.addresses[id].announce(now, &mut self.tasks.timer);
        }
        Some(is_new)
    }

    /// A station has used the address in ARP or ND. `is_news` says whether to announce it even if
    /// that was not planned. Returns whether the address is kept.
    pub fn learn(
        &mut self,
        station: StationId,
        key: Key,
        now: Instant,
        is_news: impl FnOnce() -> bool,
    ) -> bool {
        let Some(id) = self.remember(station, key, now) else { return false };
        let address = &mut self.addresses[id];
        if is_news() || address.task == Task::AskThenAnnounce {
            address.begin(Task::Announce, now, &mut self.tasks.timer);
        } else if address.task == Task::Ask {
            address.task = Task::None;
        }
        true
    }

    /// A peer has used the address as its own.
    pub fn yield_to_peer(&mut self, key: Key) {
        if let Some(id) = self.addresses.find(key).filter(|&id| !self.addresses[id].is_configured) {
            self.addresses.remove(id);
        }
    }

    /// Forgets one address of a station, or all of them.
    pub fn forget(&mut self, station: StationId, only: Option<IpAddr>) {
        let is_meant = |it: &Address| it.station == station && only.is_none_or(|ip| ip == it.key.1);
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.addresses, is_meant) {
            self.addresses.remove(id);
        }
    }

    pub fn announce(&mut self, now: Instant, is_meant: impl Fn(PartitionId, StationId) -> bool) {
        for address in self.addresses.values_mut().filter(|it| is_meant(it.key.0, it.station)) {
            address.announce(now, &mut self.tasks.timer);
        }
    }

    /// Asks a silent station for each of its addresses.
    pub fn ask(&mut self, station: StationId, now: Instant) {
        let is_free = |it: &&mut Address| it.station == station && it.task == Task::None;
        for address in self.addresses.values_mut().filter(is_free) {
            address.begin(Task::Ask, now, &mut self.tasks.timer);
        }
    }

    /// Keeps the stations of a stack that sends no MLD reports reachable.
    pub fn renew_solicited_groups(&mut self, now: Instant) {
        self.renewal.timer.no_later_than(now);
    }

    pub fn poll_action(&mut self, conditions: &Conditions<'_>) -> Option<Action> {
        let now = conditions.now;
        if let Some(id) = self.renewal.next(now, &self.addresses, |it| it.key.1.is_ipv6()) {
            let (partition, ip) = self.addresses[id].key;
            return Some(Action::Listen(partition, ip));
        }
        while let Some(id) = self.tasks.next(now, &self.addresses, |it| it.task != Task::None) {
            let address = &mut self.addresses[id];
            let (partition, ip) = address.key;
            // A task is dropped without carrier, since all are announced when the partition comes up.
            if address.repeats == 0 || !(conditions.is_up)(partition) {
                address.task = Task::None;
                continue;
            }
            let (action, has_slot) = match address.task {
                Task::Announce => (Action::Announce(address.station, ip), conditions.can_send),
                _ => (Action::Ask(address.station, ip), conditions.can_deliver),
            };
            let is_due = address.due <= now;
            if is_due {
                address.repeats -= u8::from(has_slot);
                address.due = now + if has_slot { INTERVAL } else { SLOT_RETRY };
            }
            self.tasks.timer.no_later_than(address.due);
            if is_due && has_slot {
                return Some(action);
            }
        }
        None
    }
}
