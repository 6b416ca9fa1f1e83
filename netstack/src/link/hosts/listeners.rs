//! Which station listens to which group, and what may end that.
//!
//! The fabric receives a group for a limited time after it was last asked to. This table asks again
//! after each round of queries, for every listener that has neither left nor shown its silence to
//! mean something: a guest's firewall may drop the queries, and a kernel needs none.

use core::net::IpAddr;

use smoltcp::time::Instant;

use super::action::Listening;
use super::querier::{LAST_CALL, MEMBERSHIP, ONE_ANSWER};
use super::shared::{Held, Shared};
use super::station::Stations;
use crate::link::ids::StationId;
use crate::link::table::{Cursor, Keyed};
use crate::link::time::{Sweep, Timer};
use crate::translate::icmp;

/// Why a station counts as a listener, from the weakest reason to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Basis {
    /// It has left. The entry stays for the last call, so that joining and leaving in a flood counts
    /// against the station.
    Left,
    /// The kernel no longer lists the group, and the fabric has yet to be told.
    Unlisted,
    /// It ends unless it is repeated.
    Lease,
    Report,
    /// The kernel lists it, or the link's caller has joined it.
    Kernel,
}

struct Listener {
    station: StationId,
    group: IpAddr,
    basis: Basis,
    heard: Instant,
    rank: u32,
}

/// Solicited-node groups are counted apart, so that a station's other groups never crowd them out.
fn holder(station: StationId, group: IpAddr) -> usize {
    let is_solicited = matches!(group, IpAddr::V6(group) if icmp::solicited_node(group) == group);
    2 * station.index() + usize::from(is_solicited)
}

/// Interface-local groups never leave their host (RFC 4291 §2.7).
fn reaches_the_link(group: IpAddr) -> bool {
    match group {
        IpAddr::V4(group) => group.is_multicast(),
        IpAddr::V6(group) => group.is_multicast() && group.octets()[1] & 0xf >= 2,
    }
}

impl Keyed for Listener {
    type Key = (usize, IpAddr);

    fn key(&self) -> Self::Key {
        (self.station.index(), self.group)
    }
}

impl Held for Listener {
    fn holder(&self) -> usize {
        holder(self.station, self.group)
    }
}

pub enum Step {
    Renew(StationId, Listening),
    LastCall(StationId, IpAddr),
}

pub struct Listeners {
    table: Shared<Listener>,
    renewal: Sweep,
}

impl Listeners {
    pub fn new(capacity: usize, stations: usize, seed: u64) -> Self {
        Self { table: Shared::new(capacity, 2 * stations, seed), renewal: Sweep::default() }
    }

    pub fn timer(&self) -> Timer {
        self.renewal.timer
    }

    pub fn renew(&mut self, now: Instant) {
        self.renewal.timer.no_later_than(now);
    }

    pub fn has_groups(&self, station: StationId) -> bool {
        self.table.count(2 * station.index()) + self.table.count(2 * station.index() + 1) > 0
    }

    /// Returns the group's rank, unless it is of no concern to the link. A listener that finds no room is served all the same, for as long
    /// as it answers queries.
    pub fn add(
        &mut self,
        station: StationId,
        group: IpAddr,
        basis: Basis,
        now: Instant,
    ) -> Option<u32> {
        if !reaches_the_link(group) {
            return None;
        }
        let holder = holder(station, group);
        let count = self.table.count(holder);
        if let Some(id) = self.table.find((station.index(), group)) {
            let known = &mut self.table[id];
            (known.basis, known.heard) = (known.basis.max(basis), now);
            known.rank = known.rank.min(count - 1);
            return Some(known.rank);
        }
        if self.table.room() == 0
            && let most = self.table.most(holder)
            && most > count + 1
            && let Some(victim) = self.table.victim(most, |_| true)
        {
            self.table.remove(victim);
        }
        self.table.insert(Listener { station, group, basis, heard: now, rank: count });
        Some(count)
    }

    pub fn leave(&mut self, station: StationId, group: IpAddr, now: Instant) {
        let id = self.table.find((station.index(), group));
        if let Some(id) = id.filter(|&id| self.table[id].basis != Basis::Kernel) {
            (self.table[id].basis, self.table[id].heard) = (Basis::Left, now);
        }
    }

    pub fn has(&self, station: StationId, group: IpAddr) -> bool {
        self.table.find((station.index(), group)).is_some()
    }

    pub fn unlist(&mut self, station: StationId, group: IpAddr, now: Instant) {
        let id = self.table.find((station.index(), group));
        if let Some(id) = id.filter(|&id| self.table[id].basis == Basis::Kernel) {
            self.table[id].basis = Basis::Unlisted;
            self.renew(now);
        }
    }

    /// Replaces the groups that the kernel lists.
    pub fn follow_kernel(&mut self, all: impl Iterator<Item = (StationId, IpAddr)>, now: Instant) {
        for listener in self.table.values_mut().filter(|it| it.basis == Basis::Kernel) {
            listener.basis = Basis::Unlisted;
        }
        all.for_each(|(station, group)| _ = self.add(station, group, Basis::Kernel, now));
        self.renew(now);
    }

    pub fn has_room(&self) -> bool {
        self.table.room() > 0
    }

    /// Those that have not left.
    pub fn present(&self) -> impl Iterator<Item = (StationId, IpAddr, Basis)> {
        let present = self.table.values().filter(|it| it.basis >= Basis::Lease);
        present.map(|it| (it.station, it.group, it.basis))
    }

    pub fn forget_by_basis(&mut self, is_meant: impl Fn(Basis) -> bool) {
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.table, |listener| is_meant(listener.basis)) {
            self.table.remove(id);
        }
    }

    pub fn forget(&mut self, station: StationId) {
        let mut all = Cursor::default();
        while self.has_groups(station)
            && let Some(id) = all.next(&self.table, |listener| listener.station == station)
        {
            self.table.remove(id);
        }
    }

    pub fn poll(&mut self, stations: &Stations, now: Instant) -> Option<Step> {
        while let Some(id) = self.renewal.next(now, &self.table, |_| true) {
            let Listener { station, group, basis, heard, rank } = self.table[id];
            let reported = stations[station].reported[usize::from(group.is_ipv6())];
            let is_omitted = reported.is_some_and(|reported| reported > heard + ONE_ANSWER);
            // Hosts need not report these (RFC 4541 §2.1.2).
            let is_link_local = matches!(group, IpAddr::V4(ip) if ip.octets()[..3] == [224, 0, 0]);
            let until = match basis {
                Basis::Unlisted => {
                    self.leave(station, group, now);
                    return Some(Step::LastCall(station, group));
                }
                Basis::Left => heard + LAST_CALL,
                Basis::Lease | Basis::Report if is_link_local => now + MEMBERSHIP,
                Basis::Lease => heard + MEMBERSHIP,
                Basis::Report if is_omitted => heard + MEMBERSHIP,
                Basis::Report | Basis::Kernel => now + MEMBERSHIP,
            };
            if until <= now {
                self.table.remove(id);
            } else if basis != Basis::Left {
                let rank = rank + stations[station].handicap;
                return Some(Step::Renew(station, Listening { group, until, rank }));
            }
        }
        None
    }
}
