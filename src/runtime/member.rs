//! One of a runtime's ports: its link, or what is kept of that while the adapter is away.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use ipoib_netstack::internal::{Detached, LinkExt};
use ipoib_netstack::{DownReason, Error, ErrorKind, Link, LinkState};
use rustix::event::epoll;
use rustix::io::Errno;
use smoltcp::time::Instant;

use super::Clock;
use super::wishes::Wishes;
use crate::port::{DeviceName, Port, PortOptions};

const REOPEN_INTERVAL: Duration = Duration::from_secs(1);
/// For a port that has failed. Registering its pools again holds up another port's traffic.
const FAILED_INTERVAL: Duration = Duration::from_secs(60);

pub(super) struct Member {
    /// Its place in the order of preference.
    pub(super) rank: usize,
    pub(super) named: DeviceName,
    /// The port that the name led to. If the name was `auto`, the choice is not made again.
    pub(super) device: DeviceName,
    options: PortOptions,
    pub(super) link: Option<Link<Port>>,
    /// Present instead of `link`, once there has been one.
    pub(super) kept: Option<Detached>,
    away: Away,
    /// The addresses that the link has. They lag behind while the adapter is away.
    applied: BTreeSet<IpAddr>,
    /// What the log last said of it as a spare.
    pub(super) logged: &'static str,
}

/// It means nothing while there is a link.
struct Away {
    state: LinkState,
    mtu: usize,
    retry_at: Instant,
    /// Whether the link failed with its adapter still there.
    has_failed: bool,
    /// Whether the last attempt to open the port lacked a permission.
    is_denied: bool,
}

impl Away {
    fn new(why: Error, mtu: usize, has_failed: bool, now: Instant) -> Self {
        let interval = if has_failed { FAILED_INTERVAL } else { REOPEN_INTERVAL };
        Self {
            state: LinkState::Down(DownReason::Adapter(why)),
            mtu,
            retry_at: now + interval.into(),
            has_failed,
            is_denied: false,
        }
    }
}

/// One port at one moment.
#[cfg(feature = "cli")]
pub(crate) struct PortReport {
    pub(crate) named: DeviceName,
    pub(crate) device: DeviceName,
    pub(crate) is_active: bool,
    pub(crate) state: LinkState,
    /// These are `None` while the adapter is away.
    pub(crate) guid: Option<ipoib_netstack::Guid>,
    pub(crate) seat: Option<crate::soft::Seat>,
}

impl Member {
    /// It has no link until [`Member::take`].
    pub(super) fn new(rank: usize, named: DeviceName, options: PortOptions) -> Self {
        let unopened = Error::new(ErrorKind::NotReady, "the port is not open yet", "wait");
        Self {
            rank,
            device: named.clone(),
            named,
            options,
            link: None,
            kept: None,
            away: Away::new(unopened, 0, false, Instant::ZERO),
            applied: BTreeSet::new(),
            logged: "",
        }
    }

    /// Starts a link on `port`, or resumes the one that was kept.
    pub(super) fn take(
        &mut self,
        port: Port,
        wishes: &Wishes,
        epoll: &OwnedFd,
        now: Instant,
    ) -> Result<(), Error> {
        epoll::add(epoll, &port, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
            .map_err(no_descriptor)?;
        let link = match self.kept.take() {
            Some(kept) => kept.attach(port, now).map_err(|(kept, error)| {
                self.kept = Some(kept);
                error
            })?,
            None => {
                let mut link = Link::new(port, wishes.config.clone(), now)?;
                wishes.identity.inspect(|&guid| link.identify_as(guid));
                wishes.facts.as_ref().inspect(|facts| link.follow_host(facts));
                link
            }
        };
        self.device = link.adapter().name().clone();
        self.link = Some(link);
        self.update(wishes);
        Ok(())
    }

    /// Tries to open the port if it is time, and returns whether that worked.
    #[cold]
    pub(super) fn reopen(&mut self, wishes: &Wishes, epoll: &OwnedFd, clock: &Clock) -> bool {
        if clock.now() < self.away.retry_at {
            return false;
        }
        // An adapter may come back under another name, but not with another GUID.
        let name = if self.named.guid().is_some() { &self.named } else { &self.device.pinned() };
        let opened = Port::open(name, &self.options);
        let Err(error) = opened.and_then(|port| self.take(port, wishes, epoll, clock.now())) else {
            log::info!("the adapter of {} is back", self.device);
            return true;
        };
        let is_absent = matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AdapterGone);
        self.away.is_denied = error.kind() == ErrorKind::PermissionDenied;
        self.away.retry_at = clock.now() + REOPEN_INTERVAL.into();
        let state = LinkState::Down(DownReason::Adapter(error));
        if !is_absent && state != self.away.state {
            log::warn!("{} is {state}", self.device);
            self.away.state = state;
        }
        false
    }

    /// Closes the port at once, since the kernel's removal of the device may be waiting for that.
    #[inline]
    pub(super) fn close_if_gone(&mut self, epoll: &OwnedFd, clock: &Clock) {
        if let Some(error) = self.failure().filter(|it| it.kind() == ErrorKind::AdapterGone) {
            self.close(error.clone(), epoll, clock.now());
        }
    }

    /// Keeps the link's stations and counters, and tries the port again later.
    #[cold]
    pub(super) fn close(&mut self, why: Error, epoll: &OwnedFd, now: Instant) {
        let has_failed = self.link.is_some() && why.kind() != ErrorKind::AdapterGone;
        self.away = Away::new(why, self.mtu(), has_failed, now);
        if let Some(link) = self.link.take() {
            // It fails only if the descriptor is not in the set, which is the aim.
            let _ = epoll::delete(epoll, link.adapter());
            self.kept = Some(link.detach());
        }
    }

    /// Makes a failure final, since no other port is left either.
    pub(super) fn give_up(&mut self) {
        if let LinkState::Down(DownReason::Adapter(error)) = &self.away.state {
            self.away.state = LinkState::Failed(error.clone());
        }
    }

    /// As [`super::Runtime::arm`].
    pub(super) fn arm(&mut self, now: Instant, clock: &Clock) -> Option<Duration> {
        let Some(link) = &mut self.link else { return Some(clock.until(self.away.retry_at)) };
        if !link.arm(now) || matches!(link.state(), LinkState::Failed(_)) {
            return Some(Duration::ZERO);
        }
        Some(clock.until(link.deadline()?))
    }

    /// Tells the link, if it is there, what has changed.
    pub(super) fn update(&mut self, wishes: &Wishes) {
        let Some(link) = &mut self.link else { return };
        link.set_router(wishes.is_router);
        link.set_leaves_groups(wishes.leaves_groups());
        self.applied.difference(&wishes.addresses).for_each(|&old| link.remove_address(old));
        wishes.addresses.difference(&self.applied).for_each(|&new| link.add_address(new));
        self.applied.clone_from(&wishes.addresses);
    }

    #[inline]
    pub(super) fn state(&self) -> &LinkState {
        self.link.as_ref().map_or(&self.away.state, Link::state)
    }

    /// Why the open link has ended.
    #[inline]
    pub(super) fn failure(&self) -> Option<&Error> {
        match self.link.as_ref()?.state() {
            LinkState::Failed(error) => Some(error),
            _ => None,
        }
    }

    pub(super) fn has_failed(&self) -> bool {
        self.link.is_none() && self.away.has_failed
    }

    pub(super) fn is_denied(&self) -> bool {
        self.link.is_none() && self.away.is_denied
    }

    /// Whether its link is on its way up, with nothing amiss.
    pub(super) fn is_under_way(&self) -> bool {
        matches!(self.state(), LinkState::Down(why) if why.is_transient())
    }

    #[inline]
    pub(super) fn mtu(&self) -> usize {
        self.link.as_ref().map_or(self.away.mtu, Link::mtu)
    }

    /// Only for a port that has been open.
    #[inline]
    pub(super) fn either<'a, T>(
        &'a self,
        open: impl FnOnce(&'a Link<Port>) -> T,
        away: impl FnOnce(&'a Detached) -> T,
    ) -> T {
        match &self.link {
            Some(link) => open(link),
            None => away(self.kept.as_ref().expect("a link is open or kept")),
        }
    }

    #[cfg(feature = "cli")]
    pub(super) fn report(&self, is_active: bool) -> PortReport {
        PortReport {
            named: self.named.clone(),
            device: self.device.clone(),
            is_active,
            state: self.state().clone(),
            guid: self.link.as_ref().map(|link| link.port().gid.guid()),
            seat: self.link.as_ref().and_then(|link| link.adapter().seat()),
        }
    }
}

pub(crate) fn no_descriptor(error: Errno) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("cannot set up the link's descriptor: {error}"),
        "raise the limit of open files (ulimit -n)",
    )
    .with_source(std::io::Error::from(error))
}
