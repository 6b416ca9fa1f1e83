//! A link on an operating system: with a clock, the one way to sleep, a way back after the adapter
//! has been removed, and spare ports.

mod clock;
mod failover;
mod member;
mod start;
mod succession;
#[cfg(test)]
mod tests;
mod wait;
mod wishes;

use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{iter, mem, thread};

use ipoib_netstack::internal::{Heritage, HostFacts, LinkExt};
use ipoib_netstack::{Counters, DropReason, Error, Link, LinkState, MacAddress};

pub(crate) use self::clock::Clock;
use self::failover::Watch;
use self::member::Member;
#[cfg(feature = "testing")]
pub(crate) use self::member::no_descriptor;
use self::wishes::Wishes;
#[cfg(feature = "cli")]
pub(crate) use self::{
    member::PortReport,
    start::{Plan, Unopened},
};
use crate::port::{DeviceName, Port};

const LEAVE_LIMIT: Duration = Duration::from_millis(400);

/// Owns a [`Link`] on a [`Port`], and moves it to a new port when the adapter goes and returns, or
/// to a spare.
///
/// One turn of a loop is [`Runtime::poll`], moving frames through [`Runtime::link_mut`], and when
/// nothing moves, [`Runtime::arm`] and [`Runtime::sleep`]. [`Runtime::run_until`] is such a loop.
pub struct Runtime {
    /// The port whose link has the stations and the counters. It has been open at some time.
    active: Member,
    /// Their links stand by.
    spares: Vec<Member>,
    watch: Watch,
    wishes: Wishes,
    /// What was inherited while the adapter was away.
    bequest: Option<Heritage>,
    reopens: u64,
    clock: Clock,
    /// Holds the open ports' descriptors, so that the caller's stays the same.
    epoll: OwnedFd,
}

impl Runtime {
    /// Takes in completions and events, and runs timers. A link that this call opens or makes the
    /// active one is next polled by the next call, so that an observer can be set in between.
    pub fn poll(&mut self) {
        let now = self.now();
        match &mut self.active.link {
            Some(link) => link.poll(now),
            None => self.reopen(),
        }
        if !self.spares.is_empty() {
            self.tend_spares(now);
        }
        self.active.close_if_gone(&self.epoll, &self.clock);
    }

    #[cold]
    fn reopen(&mut self) {
        if self.active.reopen(&self.wishes, &self.epoll, &self.clock) {
            self.reopens += 1;
            let bequest = self.bequest.take();
            self.appoint(bequest.as_ref());
        }
    }

    /// Gives the active port's link what it lacks to carry the traffic.
    fn appoint(&mut self, heritage: Option<&Heritage>) {
        let Some(link) = &mut self.active.link else { return };
        heritage.inspect(|heritage| self.wishes.bequeath(link, heritage));
        if self.wishes.stands_by { link.stand_by() } else { link.take_duty() }
    }

    /// The link's time, which is monotonic.
    pub fn now(&self) -> smoltcp::time::Instant {
        self.clock.now()
    }

    pub(crate) fn clock(&self) -> &Clock {
        &self.clock
    }

    /// While the adapter is away this is `Down`, so `Failed` is final.
    pub fn state(&self) -> &LinkState {
        self.active.state()
    }

    /// `None` while the adapter is away.
    pub fn link(&self) -> Option<&Link<Port>> {
        self.active.link.as_ref()
    }

    /// `None` while the adapter is away.
    pub fn link_mut(&mut self) -> Option<&mut Link<Port>> {
        self.active.link.as_mut()
    }

    /// Traffic, and drops by reason, since the runtime was opened.
    pub fn counters(&self) -> &Counters {
        self.active.either(Link::counters, |kept| kept.counters())
    }

    /// Counts a frame that was dropped before it reached the link.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.active.link.iter_mut().for_each(|link| link.count_drop(reason));
        self.active.kept.iter_mut().for_each(|kept| kept.count_drop(reason));
    }

    /// How many times an adapter has come back.
    pub fn reopens(&self) -> u64 {
        self.reopens
    }

    /// Grows whenever [`Runtime::link`] may be another link than before, which has no observer.
    pub fn link_changes(&self) -> u64 {
        self.reopens + self.watch.moves
    }

    /// The active port.
    pub fn device(&self) -> &DeviceName {
        &self.active.device
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.active.either(Link::mac, |kept| kept.mac())
    }

    /// The untagged partition's IP MTU.
    pub fn mtu(&self) -> usize {
        self.active.mtu()
    }

    /// Sets the addresses that the link announces, up to `max_addresses`.
    pub fn set_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        let most = self.wishes.config.max_addresses;
        self.wishes.addresses = addresses.into_iter().take(most).collect();
        self.update_links();
    }

    /// Sets whether IPv6 announcements say that this host is a router.
    pub fn set_router(&mut self, is_router: bool) {
        self.wishes.is_router = is_router;
        self.update_links();
    }

    /// Passes on what the kernel knows about the Ethernet side.
    pub fn follow_host(&mut self, facts: &HostFacts) {
        for member in self.members_mut() {
            member.link.iter_mut().for_each(|link| link.follow_host(facts));
            member.kept.iter_mut().for_each(|kept| kept.follow_host(facts));
        }
        self.wishes.facts = (!self.spares.is_empty()).then(|| facts.clone());
    }

    /// Sets `Config::leave_groups`, which also decides what [`Runtime::leave_groups`] leaves.
    pub fn set_leaves_groups(&mut self, leaves: bool) {
        self.wishes.config.leave_groups = leaves;
        self.update_links();
    }

    /// Ends the ports' memberships, and waits briefly for the answers. The subnet administrator
    /// would otherwise keep them until the port goes down. A runtime that stands by leaves nothing,
    /// since the memberships are also those of the one on duty.
    pub fn leave_groups(&mut self) {
        if self.wishes.stands_by {
            return;
        }
        self.watch.is_ending = true;
        let as_listener = mem::take(&mut self.wishes.config.leave_groups);
        self.links_mut().for_each(|link| link.leave_groups(as_listener));
        // What cannot be left now stays, as it does after a crash.
        let _ = self.run_until([], LEAVE_LIMIT, |runtime| {
            let mut is_done = true;
            for link in runtime.links_mut() {
                while link.receive(|_| ()).is_some() {}
                let has_failed = matches!(link.state(), LinkState::Failed(_));
                is_done &= !link.is_leaving() || link.sa_is_silent() || has_failed;
            }
            Ok::<_, Error>(is_done)
        });
    }

    /// Tells the links that are there what has changed.
    fn update_links(&mut self) {
        iter::once(&mut self.active).chain(&mut self.spares).for_each(|it| it.update(&self.wishes));
    }

    fn members(&self) -> impl Iterator<Item = &Member> {
        iter::once(&self.active).chain(&self.spares)
    }

    fn members_mut(&mut self) -> impl Iterator<Item = &mut Member> {
        iter::once(&mut self.active).chain(&mut self.spares)
    }

    pub(crate) fn links_mut(&mut self) -> impl Iterator<Item = &mut Link<Port>> {
        self.members_mut().filter_map(|member| member.link.as_mut())
    }
}

/// Only a runtime that was told to leave groups waits for the subnet administrator here.
impl Drop for Runtime {
    fn drop(&mut self) {
        if self.wishes.leaves_groups() && !thread::panicking() {
            self.leave_groups();
        }
    }
}
