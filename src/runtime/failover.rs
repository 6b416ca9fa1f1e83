//! Keeps the spare ports ready, and moves the traffic to one when the active port cannot carry it.
//!
//! Each port has a link of its own, so a move opens nothing and needs no privilege. The traffic
//! stays where it is for as long as that port works, even if a preferred one returns.

use std::{iter, mem};

use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::{Counters, DropReason, ErrorKind, LinkState};
use smoltcp::time::{Duration, Instant};

use super::Runtime;
use super::member::Member;

/// How long a preferred port that is on its way up is waited for, once a spare is up.
const HEAD_START: Duration = Duration::from_secs(2);
/// The spares learn of new stations, paths and groups at most this often.
const BRIEFING_INTERVAL: Duration = Duration::from_secs(2);

/// What is remembered from one poll to the next.
#[derive(Default)]
pub(super) struct Watch {
    /// Changes of the active port.
    pub(super) moves: u64,
    /// Those that came after the link had been up and on duty.
    failovers: u64,
    /// The groups are being left, so no port is better than another.
    pub(super) is_ending: bool,
    has_been_up: bool,
    /// The count of carrier losses at the last poll, if that found the link up.
    losses_while_up: Option<u64>,
    /// When the active port's head start ends.
    patience: Option<Instant>,
    /// The active link's SA requests and stations when the spares were last briefed.
    briefed: Option<(u64, usize)>,
    next_briefing: Option<Instant>,
}

impl Runtime {
    /// How many times a spare has taken over from a port that had carried traffic.
    pub fn failovers(&self) -> u64 {
        self.watch.failovers
    }

    /// Every port, in order of preference.
    #[cfg(feature = "cli")]
    pub(crate) fn ports(&self) -> Vec<super::PortReport> {
        let mut members: Vec<_> = self.members().collect();
        members.sort_by_key(|member| member.rank);
        members.iter().map(|member| member.report(member.rank == self.active.rank)).collect()
    }

    #[inline(never)]
    pub(super) fn tend_spares(&mut self, now: Instant) {
        (0..self.spares.len()).for_each(|index| self.poll_spare(index, now));
        match self.best_spare() {
            Some(index) if self.has_head_start(index) => {
                if now >= *self.watch.patience.get_or_insert(now + HEAD_START) {
                    self.move_to(index);
                }
            }
            Some(index) => self.move_to(index),
            None => self.watch.patience = None,
        }
        let is_up = self.state().is_up();
        self.watch.has_been_up |= is_up && !self.wishes.stands_by;
        self.watch.losses_while_up = is_up.then(|| self.counters().carrier_losses);
        if is_up && self.watch.next_briefing.is_none_or(|due| due <= now) {
            self.brief_spares(now);
        }
        self.close_failed_ports();
        self.spares.iter_mut().for_each(log_spare);
    }

    /// How soon [`Runtime::tend_spares`] has work. Arming a link can change its state.
    pub(super) fn next_tending(&self) -> Option<std::time::Duration> {
        let requests = self.watch.briefed.map(|(requests, _)| requests);
        let due = match self.best_spare() {
            Some(index) => self.watch.patience.filter(|_| self.has_head_start(index)),
            None if self.state().is_up() && requests != Some(self.counters().sa_requests) => {
                self.watch.next_briefing
            }
            None => return None,
        };
        Some(due.map(|due| self.clock.until(due)).unwrap_or_default())
    }

    fn poll_spare(&mut self, index: usize, now: Instant) {
        let spare = &mut self.spares[index];
        let Some(link) = &mut spare.link else {
            if spare.reopen(&self.wishes, &self.epoll, &self.clock) {
                spare.link.iter_mut().for_each(|link| link.stand_by());
                self.reopens += 1;
                self.watch.briefed = None;
            }
            return;
        };
        link.poll(now);
        // They come from peers that have not heard of a move, which will ask again.
        let strays = iter::from_fn(|| link.receive(|_| ())).count();
        (0..strays).for_each(|_| self.count_drop(DropReason::LinkDown));
    }

    /// The most preferred spare that can do better than the active port. A subnet manager that
    /// falls silent takes no link down, and so causes no move.
    fn best_spare(&self) -> Option<usize> {
        if self.state().is_up() || self.watch.is_ending {
            return None;
        }
        let best = |is_fit: &dyn Fn(&Member) -> bool| {
            let fit = self.spares.iter().enumerate().filter(|(_, spare)| is_fit(spare));
            fit.min_by_key(|(_, spare)| spare.rank).map(|(index, _)| index)
        };
        // The start waits for the active port's join, so that had better be one that can come.
        let is_stuck_at_start = !self.watch.has_been_up && !self.active.is_under_way();
        best(&|spare| spare.state().is_up())
            .or_else(|| best(&|spare| is_stuck_at_start && spare.is_under_way()))
    }

    /// When ports come up together the preferred one should win. Carrier is never given up for that.
    fn has_head_start(&self, spare: usize) -> bool {
        self.active.is_under_way()
            && self.watch.losses_while_up.is_none()
            && self.active.rank < self.spares[spare].rank
    }

    #[cold]
    fn move_to(&mut self, index: usize) {
        let (old, new) = (&self.active.device, &self.spares[index].device);
        log::info!("{new} takes over from {old}");
        let heritage = self.heritage();
        let mut counters = self.take_counters();
        // The interface keeps its carrier.
        counters.carrier_losses = self.watch.losses_while_up.unwrap_or(counters.carrier_losses);
        if let Some(link) = self.link_mut() {
            link.stop_capture();
            link.stand_by();
        }

        mem::swap(&mut self.active, &mut self.spares[index]);
        // What it counted as a spare was not the interface's traffic.
        self.take_counters();
        self.add_counters(&counters);
        self.bequest = None;
        self.appoint(Some(&heritage));
        if self.watch.losses_while_up.is_none() {
            self.active.link.iter_mut().for_each(LinkExt::doubt_addresses);
        }

        self.spares[index].logged = "";
        self.watch.moves += 1;
        self.watch.failovers += u64::from(self.watch.has_been_up);
        (self.watch.patience, self.watch.briefed) = (None, None);
    }

    fn take_counters(&mut self) -> Counters {
        let Member { link, kept, .. } = &mut self.active;
        let of_link = link.as_mut().map(|link| link.take_counters());
        of_link.or_else(|| kept.as_mut().map(|kept| kept.take_counters())).unwrap_or_default()
    }

    /// Has the spares open queue pairs, join groups and resolve paths before they are needed, so
    /// that a move needs neither the adapter's firmware nor the subnet manager.
    #[cold]
    fn brief_spares(&mut self, now: Instant) {
        self.watch.next_briefing = Some(now + BRIEFING_INTERVAL);
        let summary = self.link().map(|it| (it.counters().sa_requests, it.stations().count()));
        if mem::replace(&mut self.watch.briefed, summary) != summary {
            let heritage = self.heritage();
            let links = self.spares.iter_mut().filter_map(|spare| spare.link.as_mut());
            links.for_each(|link| self.wishes.bequeath(link, &heritage));
        }
    }

    /// One port's failure does not end the runtime while another may still work.
    fn close_failed_ports(&mut self) {
        for member in iter::once(&mut self.active).chain(&mut self.spares) {
            let Some(error) = member.failure().cloned() else { continue };
            if error.kind() != ErrorKind::AdapterGone {
                log::warn!(
                    "the port {} has failed, and is closed for a minute: {error}",
                    member.device
                );
                member.logged = "adapter";
            }
            member.close(error, &self.epoll, self.clock.now());
        }
        if self.members().all(Member::has_failed) {
            self.active.give_up();
        }
    }
}

/// A link that stands by logs nothing of its own state.
fn log_spare(spare: &mut Member) {
    let (news, level) = match spare.state() {
        LinkState::Down(why) if !why.is_transient() => (why.name(), log::Level::Warn),
        LinkState::Up => ("up", log::Level::Info),
        _ => return,
    };
    if mem::replace(&mut spare.logged, news) != news {
        log::log!(level, "the spare port {} is {}", spare.device, spare.state());
    }
}
