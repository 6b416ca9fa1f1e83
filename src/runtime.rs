//! A link on an operating system: with a clock, the one way to sleep, and a way back after the
//! adapter has been removed.

use std::collections::BTreeSet;
use std::hash::{BuildHasher, RandomState};
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};
use std::{mem, thread};

use ipoib_netstack::internal::{Detached, HostFacts, LinkExt};
use ipoib_netstack::{
    Config, Counters, DownReason, DropReason, Error, ErrorKind, Link, LinkState, MacAddress,
};
use rustix::event::{PollFd, PollFlags, Timespec, epoll};
use rustix::io::Errno;

use crate::port::{DeviceName, Port, PortOptions};

const REOPEN_INTERVAL: Duration = Duration::from_secs(1);
const LEAVE_LIMIT: Duration = Duration::from_millis(400);
/// The descriptors of one sleep, the runtime's own included.
const MOST_WATCHED: usize = 3;

/// Owns a [`Link`] on a [`Port`], and moves it to a new port when the adapter goes and returns.
///
/// One turn of a loop is [`Runtime::poll`], moving frames through [`Runtime::link_mut`], and when
/// nothing moves, [`Runtime::arm`] and [`Runtime::sleep`]. [`Runtime::run_until`] is such a loop.
pub struct Runtime {
    /// Either this or `away` is present.
    link: Option<Link<Port>>,
    away: Option<Away>,
    reopens: u64,
    device: DeviceName,
    options: PortOptions,
    addresses: BTreeSet<IpAddr>,
    /// The addresses that the link has. They lag behind while the adapter is away.
    applied: BTreeSet<IpAddr>,
    max_addresses: usize,
    is_router: bool,
    leaves_groups: bool,
    started: Instant,
    /// Holds the present port's descriptor, so that the caller's stays the same.
    epoll: OwnedFd,
}

/// What is kept of the link while its adapter is away.
struct Away {
    link: Detached,
    state: LinkState,
    mtu: usize,
    retry_at: Instant,
}

impl Runtime {
    /// Opens the port and registers the pools. A `config.seed` of 0 is replaced by a random one.
    pub fn open(device: &DeviceName, options: PortOptions, config: Config) -> Result<Self, Error> {
        Self::on_port(Port::open(device, &options)?, options, config)
    }

    /// As [`Runtime::open`], for a port that was opened with `options`.
    pub fn on_port(port: Port, options: PortOptions, mut config: Config) -> Result<Self, Error> {
        if config.seed == 0 {
            config.seed = RandomState::new().hash_one(());
        }
        let started = Instant::now();
        let (max_addresses, leaves_groups) = (config.max_addresses, config.leave_groups);
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(no_descriptor)?;
        watch(&epoll, &port)?;
        let link = Link::new(port, config, smoltcp::time::Instant::ZERO)?;
        Ok(Self {
            // If the name was `auto`, the choice is not made again.
            device: link.adapter().name().clone(),
            link: Some(link),
            away: None,
            reopens: 0,
            options,
            addresses: BTreeSet::new(),
            applied: BTreeSet::new(),
            max_addresses,
            is_router: false,
            leaves_groups,
            started,
            epoll,
        })
    }

    /// Takes in completions and events, and runs timers. A port that this call opens is first
    /// polled by the next, so that an observer can be set in between.
    pub fn poll(&mut self) {
        let now = self.now();
        let Some(link) = &mut self.link else { return self.try_attach() };
        link.poll(now);
        if let LinkState::Failed(error) = link.state()
            && error.kind() == ErrorKind::AdapterGone
        {
            let error = error.clone();
            self.detach(error);
        }
    }

    /// Closes the port at once, since the kernel's removal of the device may be waiting for that.
    fn detach(&mut self, why: Error) {
        let Some(link) = self.link.take() else { return };
        // It fails only if the descriptor is not in the set, which is the aim.
        let _ = epoll::delete(&self.epoll, link.adapter());
        self.away = Some(Away {
            mtu: link.mtu(),
            link: link.detach(),
            state: LinkState::Down(DownReason::Adapter(why)),
            retry_at: Instant::now() + REOPEN_INTERVAL,
        });
    }

    fn try_attach(&mut self) {
        let Some(mut away) = self.away.take_if(|it| it.retry_at <= Instant::now()) else { return };
        let port = Port::open(&self.device, &self.options);
        let attached = match port.and_then(|port| watch(&self.epoll, &port).map(|()| port)) {
            Ok(port) => away.link.attach(port, self.now()),
            Err(error) => Err((away.link, error)),
        };
        match attached {
            Ok(link) => {
                log::info!("the adapter of {} is back", self.device);
                self.link = Some(link);
                self.update_link();
                self.reopens += 1;
            }
            Err((link, error)) => {
                let is_absent =
                    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AdapterGone);
                let state = LinkState::Down(DownReason::Adapter(error));
                if !is_absent && state != away.state {
                    log::warn!("{} is {state}", self.device);
                    away.state = state;
                }
                self.away = Some(Away { link, retry_at: Instant::now() + REOPEN_INTERVAL, ..away });
            }
        }
    }

    /// Asks the adapter for a wake-up, and returns how long the caller may sleep without one: zero
    /// if there is work already, and `None` for no limit.
    pub fn arm(&mut self) -> Option<Duration> {
        let now = self.now();
        let Some(link) = &mut self.link else {
            return Some(self.away.as_ref()?.retry_at.saturating_duration_since(Instant::now()));
        };
        if !link.arm(now) || matches!(link.state(), LinkState::Failed(_)) {
            return Some(Duration::ZERO);
        }
        let micros = link.deadline()?.total_micros().saturating_sub(self.now().total_micros());
        Some(Duration::from_micros(micros.try_into().unwrap_or(0)))
    }

    /// Sleeps until the armed link or one of `others` is ready, a signal arrives, or `timeout` has
    /// passed. Returns the events of `others`, or `None` if a timeout of zero left them unchecked.
    pub fn sleep<const N: usize>(
        &self,
        others: [PollFd<'_>; N],
        timeout: Option<Duration>,
    ) -> Result<Option<[PollFlags; N]>, Error> {
        const { assert!(N < MOST_WATCHED) };
        if timeout == Some(Duration::ZERO) {
            return Ok(None);
        }
        let own = PollFd::new(&self.epoll, PollFlags::IN);
        let mut watched: [_; MOST_WATCHED] =
            std::array::from_fn(|index| others.get(index).unwrap_or(&own).clone());
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match rustix::event::poll(&mut watched[..=N], timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(Some(std::array::from_fn(|it| watched[it].revents()))),
            Err(errno) => Err(Error::new(
                ErrorKind::Other,
                format!("cannot wait for the link: {errno}"),
                "check the process's limits on memory and open files",
            )),
        }
    }

    /// Polls and sleeps until `is_done`, or returns false after `limit`. `others` also end a sleep.
    /// A frame that has arrived prevents sleep until `is_done` takes it.
    pub fn run_until<const N: usize, E: From<Error>>(
        &mut self,
        others: [PollFd<'_>; N],
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let start = Instant::now();
        loop {
            self.poll();
            if is_done(self)? {
                return Ok(true);
            }
            let Some(left) = limit.checked_sub(start.elapsed()) else { return Ok(false) };
            let timeout = self.arm().map_or(left, |timeout| timeout.min(left));
            self.sleep(others.clone(), Some(timeout))?;
        }
    }

    /// The link's time, which is monotonic and starts at zero.
    pub fn now(&self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::from_micros(self.started.elapsed().as_micros() as i64)
    }

    /// While the adapter is away this is `Down`, so `Failed` is final.
    pub fn state(&self) -> &LinkState {
        self.either(Link::state, |away| &away.state)
    }

    /// `None` while the adapter is away.
    pub fn link(&self) -> Option<&Link<Port>> {
        self.link.as_ref()
    }

    /// `None` while the adapter is away.
    pub fn link_mut(&mut self) -> Option<&mut Link<Port>> {
        self.link.as_mut()
    }

    /// Traffic, and drops by reason, since the runtime was opened.
    pub fn counters(&self) -> &Counters {
        self.either(Link::counters, |away| away.link.counters())
    }

    /// Counts a frame that was dropped before it reached the link.
    pub fn count_drop(&mut self, reason: DropReason) {
        self.link.iter_mut().for_each(|link| link.count_drop(reason));
        self.away.iter_mut().for_each(|away| away.link.count_drop(reason));
    }

    /// How many times the adapter has come back. Each time, the link's observer is lost.
    pub fn reopens(&self) -> u64 {
        self.reopens
    }

    /// The port that was opened.
    pub fn device(&self) -> &DeviceName {
        &self.device
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.either(Link::mac, |away| away.link.mac())
    }

    /// The untagged partition's IP MTU.
    pub fn mtu(&self) -> usize {
        self.either(Link::mtu, |away| away.mtu)
    }

    /// Sets the addresses that the link announces, up to `max_addresses`.
    pub fn set_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        self.addresses = addresses.into_iter().take(self.max_addresses).collect();
        self.update_link();
    }

    /// Sets whether IPv6 announcements say that this host is a router.
    pub fn set_router(&mut self, is_router: bool) {
        self.is_router = is_router;
        self.update_link();
    }

    /// Passes on what the kernel knows about the Ethernet side.
    pub fn follow_host(&mut self, facts: &HostFacts) {
        self.link.iter_mut().for_each(|link| link.follow_host(facts));
        self.away.iter_mut().for_each(|away| away.link.follow_host(facts));
    }

    /// Sets [`Config::leave_groups`], which also decides what [`Runtime::leave_groups`] leaves.
    pub fn set_leaves_groups(&mut self, leaves: bool) {
        self.leaves_groups = leaves;
        self.update_link();
    }

    /// Ends the port's memberships, and waits briefly for the answers.
    /// The subnet administrator would otherwise keep them until the port goes down.
    pub fn leave_groups(&mut self) {
        let Some(link) = &mut self.link else { return };
        link.leave_groups(mem::take(&mut self.leaves_groups));
        // What cannot be left now stays, as it does after a crash.
        let _ = self.run_until([], LEAVE_LIMIT, |runtime| {
            let Some(link) = runtime.link_mut() else { return Ok::<_, Error>(true) };
            while link.receive(|_| ()).is_some() {}
            let has_failed = matches!(link.state(), LinkState::Failed(_));
            Ok(!link.is_leaving() || link.sa_is_silent() || has_failed)
        });
    }

    /// Tells the link, if it is there, what has changed.
    fn update_link(&mut self) {
        let Some(link) = &mut self.link else { return };
        link.set_router(self.is_router);
        link.set_leaves_groups(self.leaves_groups);
        self.applied.difference(&self.addresses).for_each(|&old| link.remove_address(old));
        self.addresses.difference(&self.applied).for_each(|&new| link.add_address(new));
        self.applied.clone_from(&self.addresses);
    }

    #[inline]
    fn either<'a, T>(
        &'a self,
        attached: impl FnOnce(&'a Link<Port>) -> T,
        away: impl FnOnce(&'a Away) -> T,
    ) -> T {
        match &self.link {
            Some(link) => attached(link),
            None => away(self.away.as_ref().expect("a link is attached or away")),
        }
    }
}

/// Only a runtime that was told to leave groups waits for the subnet administrator here.
impl Drop for Runtime {
    fn drop(&mut self) {
        if self.leaves_groups && !thread::panicking() {
            self.leave_groups();
        }
    }
}

/// Readable after [`Runtime::arm`] when there is work. It is the same descriptor for ever.
impl AsFd for Runtime {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

fn watch(epoll: &OwnedFd, port: &Port) -> Result<(), Error> {
    epoll::add(epoll, port, epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .map_err(no_descriptor)
}

fn no_descriptor(error: Errno) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("cannot set up the link's descriptor: {error}"),
        "raise the limit of open files (ulimit -n)",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    const PATIENCE: Duration = Duration::from_secs(60);

    fn run_until_up(runtime: &mut Runtime) {
        let is_up = |runtime: &mut Runtime| Ok::<_, Error>(runtime.state().is_up());
        assert_eq!(runtime.run_until([], PATIENCE, is_up), Ok(true));
    }

    fn up(fabric: &DeviceName, options: PortOptions) -> Runtime {
        let mut runtime = Runtime::open(fabric, options, Config::default()).unwrap();
        run_until_up(&mut runtime);
        runtime
    }

    fn unplug(runtime: &mut Runtime) {
        runtime.detach(Error::new(ErrorKind::AdapterGone, "it is unplugged", "plug it in"));
    }

    /// Returns the address that `listener` next hears in an ARP packet.
    fn next_announced(speaker: &mut Runtime, listener: &mut Runtime) -> IpAddr {
        let start = Instant::now();
        loop {
            assert!(start.elapsed() < PATIENCE);
            speaker.poll();
            listener.poll();
            let frame = listener.link_mut().unwrap().receive(<[u8]>::to_vec).unwrap_or_default();
            if frame.get(12..14) == Some(&[0x08, 0x06]) {
                return <[u8; 4]>::try_from(&frame[28..32]).unwrap().into();
            }
        }
    }

    #[test]
    fn counters_stay_and_grow_while_the_adapter_is_away_and_after_it_returns() {
        let fabric = DeviceName::private_fabric().unwrap();
        let [mut runtime, mut peer] = [(); 2].map(|()| up(&fabric, PortOptions::default()));
        runtime.set_addresses([[192, 0, 2, 1].into()]);
        next_announced(&mut runtime, &mut peer);
        runtime.count_drop(DropReason::HostRefused);
        let (mac, sent) = (runtime.mac(), runtime.counters().sent_packets);
        assert!(sent > 0);

        unplug(&mut runtime);
        assert!(runtime.link().is_none());
        assert!(matches!(runtime.state(), LinkState::Down(DownReason::Adapter(_))));
        assert_eq!(runtime.counters().sent_packets, sent);
        runtime.count_drop(DropReason::HostRefused);
        assert_eq!(runtime.counters().dropped(DropReason::HostRefused), 2);

        run_until_up(&mut runtime);
        assert_eq!((runtime.reopens(), runtime.link().unwrap().mac()), (1, mac));
        assert_eq!(runtime.counters().dropped(DropReason::HostRefused), 2);
        assert!(runtime.counters().sent_packets >= sent);
    }

    #[test]
    fn the_addresses_that_are_announced_after_a_return_are_the_present_ones() {
        let fabric = DeviceName::private_fabric().unwrap();
        let mut runtime = up(&fabric, PortOptions::default());
        let [old, new] = [1, 2].map(|host| IpAddr::from([192, 0, 2, host]));
        runtime.set_addresses([old]);
        unplug(&mut runtime);
        runtime.set_addresses([new]);
        let mut peer = up(&fabric, PortOptions::default());
        for _ in 0..2 {
            assert_eq!(next_announced(&mut runtime, &mut peer), new);
        }
    }

    /// Gives `sender` a send-only membership of a group that the returned runtime keeps alive.
    fn send_to_a_listener(fabric: &DeviceName, sender: &mut Runtime) -> Runtime {
        let (mut listener, group) = (up(fabric, PortOptions::default()), [239, 0, 0, 1]);
        listener.follow_host(&HostFacts { groups: vec![(None, group.into())], ..<_>::default() });
        let mut frame = [0; 14 + 20 + 8 + 5];
        let packet =
            etherparse::PacketBuilder::ethernet2(sender.mac().octets(), [1, 0, 94, 0, 0, 1]);
        packet
            .ipv4([192, 0, 2, 1], group, 1)
            .udp(9, 9)
            .write_to_slice(&mut frame, b"hello")
            .unwrap();
        let has_heard = listener.run_until([], Duration::from_secs(20), |listener| {
            let _ = sender.link_mut().unwrap().send(&frame);
            sender.poll();
            let heard = listener.link_mut().unwrap().receive(|frame| frame.ends_with(b"hello"));
            Ok::<_, Error>(heard == Some(true))
        });
        assert_eq!(has_heard, Ok(true));
        listener
    }

    #[test]
    fn a_runtime_that_is_dropped_leaves_its_groups_only_if_told_to() {
        // The class of subnet administration, its version, and Delete or DeleteResp.
        let deletion = |bytes: &[u8]| match *bytes {
            [1, 0x03, 2, method @ (0x15 | 0x95), ..] => Some(method),
            _ => None,
        };
        for may_leave in [false, true] {
            let fabric = DeviceName::private_fabric().unwrap();
            let mut runtime = up(&fabric, PortOptions::default());
            let _listener = send_to_a_listener(&fabric, &mut runtime);
            runtime.set_leaves_groups(may_leave);
            let (sender, methods) = std::sync::mpsc::channel();
            runtime.link_mut().unwrap().observe(Box::new(move |_, bytes| {
                deletion(bytes).into_iter().for_each(|method| sender.send(method).unwrap());
            }));
            drop(runtime);
            let methods: BTreeSet<_> = methods.iter().collect();
            assert_eq!(methods, if may_leave { [0x15, 0x95].into() } else { [].into() });
        }
    }

    #[test]
    fn the_port_is_released_at_once_and_a_failed_reopening_loses_nothing() {
        let fabric = DeviceName::private_fabric().unwrap();
        let options = PortOptions { guid: "0x77".parse().ok(), ..PortOptions::default() };
        let mut runtime = up(&fabric, options.clone());
        runtime.count_drop(DropReason::HostRefused);
        unplug(&mut runtime);
        let unplugged = runtime.state().clone();

        let rival = Port::open(&fabric, &options).unwrap();
        let was_refused = |runtime: &mut Runtime| Ok::<_, Error>(*runtime.state() != unplugged);
        assert_eq!(runtime.run_until([], PATIENCE, was_refused), Ok(true));
        assert!(runtime.link().is_none());
        drop(rival);
        run_until_up(&mut runtime);
        assert_eq!(runtime.counters().dropped(DropReason::HostRefused), 1);
    }
}
