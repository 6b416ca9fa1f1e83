//! Reports to the service manager (sd_notify(3)), and feeds its watchdog. A driver that carries
//! traffic never waits for it.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{env, io, process, thread};

use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};

use crate::usage::printable;

/// How soon a message is offered again to a manager that did not take it.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// How long a driver that has been replaced waits for the manager to take its last message.
const HAND_OVER_LIMIT: Duration = Duration::from_secs(10);
/// More than the customary two, so that most of the watchdog's period is left for a slow step.
const FEEDS_PER_PERIOD: u32 = 4;
/// The first descriptor that a manager passes on (sd_listen_fds(3)).
const FIRST_PASSED: RawFd = 3;
const STORE: &str = "FDSTORE";

/// Does nothing where no manager listens.
#[derive(Default)]
pub struct Supervisor(Option<Manager>);

struct Manager {
    socket: UnixDatagram,
    address: SocketAddr,
    /// The manager listens only to the service's main process.
    is_main: bool,
    /// The latest value of each variable, in order.
    unsent: VecDeque<(&'static str, String)>,
    /// What goes with an unsent [`STORE`].
    deposit: Option<OwnedFd>,
    retry_at: Instant,
    has_warned: bool,
    watchdog: Option<Watchdog>,
}

struct Watchdog {
    interval: Duration,
    feed_at: Instant,
}

impl Watchdog {
    /// `microseconds` is the value of WATCHDOG_USEC.
    fn parse(microseconds: &str) -> Option<Self> {
        let period = Duration::from_micros(microseconds.parse().ok().filter(|&it| it > 0)?);
        Some(Self { interval: period / FEEDS_PER_PERIOD, feed_at: Instant::now() })
    }
}

impl Supervisor {
    /// Connects at once, since the socket may be out of reach after root is dropped.
    pub fn from_environment() -> Self {
        let is_watched =
            env::var("WATCHDOG_PID").map_or(true, |pid| pid.parse() == Ok(process::id()));
        Self::connect(true, is_watched)
    }

    /// For a driver that is to replace the service's main process. It keeps what it is given to
    /// say until [`Supervisor::become_main`]. WATCHDOG_PID names the first of its predecessors.
    pub fn as_successor() -> Self {
        Self::connect(false, true)
    }

    fn connect(is_main: bool, is_watched: bool) -> Self {
        let Some(name) = env::var_os("NOTIFY_SOCKET") else { return Self(None) };
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&name),
        };
        let warn = |error: &io::Error| {
            let name = name.display();
            log::warn!("cannot reach the service manager at {name}: {error}; check NOTIFY_SOCKET");
        };
        let period = env::var("WATCHDOG_USEC").ok().filter(|_| is_watched);
        let watchdog = period.as_deref().and_then(Watchdog::parse);
        let manager = address.and_then(Manager::connect).inspect_err(warn).ok();
        Self(manager.map(|manager| Manager { is_main, watchdog, ..manager }))
    }

    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    /// Whether the manager holds a descriptor open for the service, from one run to the next.
    pub fn keeps_descriptors(&self) -> bool {
        self.is_present() && env::var(STORE).is_ok_and(|room| room != "0")
    }

    /// Has the manager keep `tap`, in place of any earlier one.
    pub fn deposit(&mut self, tap: impl AsFd) {
        let copy = self.keeps_descriptors().then(|| tap.as_fd().try_clone_to_owned().ok());
        if let Some((manager, tap)) = self.0.as_mut().zip(copy.flatten()) {
            manager.deposit = Some(tap);
            manager.unsent.push_back(("FDSTOREREMOVE", "1\nFDNAME=tap".into()));
            // A manager that polled it would be called for every frame.
            manager.unsent.push_back((STORE, "1\nFDNAME=tap\nFDPOLL=0".into()));
            manager.send();
        }
    }

    /// What an earlier run has given to [`Supervisor::deposit`].
    pub fn kept_descriptor() -> Option<RawFd> {
        let is_ours = env::var("LISTEN_PID").ok()?.parse() == Ok(process::id());
        let place = env::var("LISTEN_FDNAMES").ok()?.split(':').position(|name| name == "tap")?;
        is_ours.then_some(FIRST_PASSED.checked_add(place.try_into().ok()?)?)
    }

    /// Sends one assignment, such as `READY=1`, or keeps it for [`Supervisor::retry`].
    pub fn notify(&mut self, variable: &'static str, value: &str) {
        if let Some(manager) = &mut self.0 {
            manager.notify(variable, value);
        }
    }

    /// Feeds the watchdog, and sends what the manager had no room for. Returns how soon it must be
    /// called again, if at all. Only the thread that carries traffic may call it, since that is the
    /// one whose hang must be noticed.
    #[inline]
    pub fn retry(&mut self) -> Option<Duration> {
        let has_work = |it: &&mut Manager| it.watchdog.is_some() || !it.unsent.is_empty();
        self.0.as_mut().filter(|it| it.is_main).filter(has_work)?.catch_up(Instant::now())
    }

    /// Says all that was kept. Call it once the predecessor has named this process, or has ended.
    pub fn become_main(&mut self) {
        if let Some(manager) = &mut self.0 {
            manager.is_main = true;
            manager.send();
            manager.catch_up(Instant::now());
        }
    }

    /// Names the service's new main process, and says nothing more. This waits if it must, because
    /// a manager that has not heard takes our exit for the end of the service.
    pub fn hand_to(&mut self, pid: u32) {
        let Some(mut manager) = self.0.take() else { return };
        let deadline = Instant::now() + HAND_OVER_LIMIT;
        manager.notify("MAINPID", &pid.to_string());
        while !manager.unsent.is_empty() {
            if Instant::now() > deadline {
                return log::warn!(
                    "the service manager has not heard of the new driver, and may stop it; start \
                     the service again if it does"
                );
            }
            thread::sleep(RETRY_INTERVAL);
            manager.send();
        }
    }
}

impl Manager {
    fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.connect_addr(&address)?;
        socket.set_nonblocking(true)?;
        Ok(Self {
            socket,
            address,
            is_main: true,
            unsent: VecDeque::new(),
            deposit: None,
            retry_at: Instant::now(),
            has_warned: false,
            watchdog: None,
        })
    }

    fn notify(&mut self, variable: &'static str, value: &str) {
        self.unsent.retain(|&(other, _)| other != variable);
        self.unsent.push_back((variable, printable(value)));
        self.send();
    }

    fn catch_up(&mut self, now: Instant) -> Option<Duration> {
        if let Some(watchdog) = self.watchdog.as_mut().filter(|it| it.feed_at <= now) {
            watchdog.feed_at = now + watchdog.interval;
            self.notify("WATCHDOG", "1");
        } else if !self.unsent.is_empty() && self.retry_at <= now {
            self.send();
        }
        let feed = self.watchdog.as_ref().map(|watchdog| watchdog.feed_at - now);
        feed.into_iter().chain((!self.unsent.is_empty()).then_some(RETRY_INTERVAL)).min()
    }

    fn send(&mut self) {
        self.retry_at = Instant::now() + RETRY_INTERVAL;
        while let Some((variable, value)) = self.unsent.front().filter(|_| self.is_main) {
            let message = format!("{variable}={value}");
            let file = self.deposit.as_ref().filter(|_| *variable == STORE);
            let (has_file, send) = (file.is_some(), || send_with(&self.socket, &message, file));
            let result = send().or_else(|error| {
                // A manager that has executed itself again has a new socket at the old address.
                self.socket.connect_addr(&self.address).map_err(|_| error)?;
                send()
            });
            match result {
                Ok(_) => drop((self.unsent.pop_front(), self.deposit.take_if(|_| has_file))),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) if self.has_warned => return,
                Err(error) => {
                    self.has_warned = true;
                    return log::warn!(
                        "cannot tell the service manager {message}: {error}; it is tried again \
                         until the manager is back"
                    );
                }
            }
        }
    }
}

fn send_with(socket: &UnixDatagram, message: &str, file: Option<&OwnedFd>) -> io::Result<usize> {
    let file = file.map(AsFd::as_fd);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut rights = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        rights.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    Ok(sendmsg(socket, &[IoSlice::new(message.as_bytes())], &mut rights, SendFlags::NOSIGNAL)?)
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    fn listen(address: &SocketAddr) -> UnixDatagram {
        let socket = UnixDatagram::bind_addr(address).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    }

    fn read(manager: &UnixDatagram) -> Vec<String> {
        let mut buffer = [0; 64];
        let next = || {
            let len = manager.recv(&mut buffer).ok()?;
            String::from_utf8(buffer[..len].into()).ok()
        };
        iter::from_fn(next).collect()
    }

    /// Reads until the supervisor has nothing left to send.
    fn hear(manager: &UnixDatagram, supervisor: &mut Supervisor) -> Vec<String> {
        let mut heard = Vec::new();
        loop {
            let is_done = supervisor.retry().is_none();
            heard.extend(read(manager));
            if is_done {
                return heard;
            }
        }
    }

    fn pair(name: &str) -> (SocketAddr, UnixDatagram, Supervisor) {
        let name = format!("ipoib-test-{name}-{}", process::id());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let manager = listen(&address);
        (address.clone(), manager, Supervisor(Some(Manager::connect(address).unwrap())))
    }

    fn fill(supervisor: &mut Supervisor) {
        while supervisor.retry().is_none() {
            supervisor.notify("STATUS", "filler");
        }
    }

    #[test]
    fn a_busy_manager_later_hears_of_readiness_and_the_latest_status() {
        let (_, manager, mut supervisor) = pair("busy");
        fill(&mut supervisor);
        supervisor.notify("READY", "1");
        supervisor.notify("STATUS", "a\nMAINPID=1");
        let mut heard = hear(&manager, &mut supervisor);
        heard.dedup();
        assert_eq!(heard, ["STATUS=filler", "READY=1", r"STATUS=a\nMAINPID=1"]);
    }

    #[test]
    fn a_manager_that_returns_hears_what_it_missed() {
        let (address, manager, mut supervisor) = pair("returning");
        drop(manager);
        supervisor.notify("READY", "1");
        assert_eq!(hear(&listen(&address), &mut supervisor), ["READY=1"]);
    }

    #[test]
    fn the_watchdog_is_fed_four_times_a_period() {
        let (_, manager, supervisor) = pair("watchdog");
        let mut ours = Manager { watchdog: Watchdog::parse("8000000"), ..supervisor.0.unwrap() };
        let start = Instant::now();
        for (elapsed, left, feeds) in [(0, 2000, 1), (1500, 500, 0), (2000, 2000, 1)] {
            let next = ours.catch_up(start + Duration::from_millis(elapsed));
            assert_eq!(next, Some(Duration::from_millis(left)));
            assert_eq!(read(&manager), vec!["WATCHDOG=1"; feeds]);
        }
        assert!(["", "0", "-1", "10s"].iter().all(|text| Watchdog::parse(text).is_none()));
        ours.watchdog = Watchdog::parse(&u64::MAX.to_string());
        assert!(ours.catch_up(Instant::now()).is_some());
    }

    #[test]
    fn a_successor_is_silent_until_it_is_the_main_process() {
        let (_, manager, supervisor) = pair("successor");
        let watchdog = Watchdog::parse("3600000000");
        let mut supervisor =
            Supervisor(supervisor.0.map(|it| Manager { is_main: false, watchdog, ..it }));
        supervisor.notify("READY", "1");
        assert_eq!((supervisor.retry(), read(&manager).len()), (None, 0));
        supervisor.become_main();
        assert_eq!(read(&manager), ["READY=1", "WATCHDOG=1"]);
    }

    #[test]
    fn a_busy_manager_hears_of_the_successor_and_then_nothing() {
        let (_, manager, mut supervisor) = pair("predecessor");
        fill(&mut supervisor);
        let predecessor = thread::spawn(move || {
            supervisor.hand_to(42);
            supervisor.notify("STOPPING", "1");
        });
        let mut heard = Vec::new();
        while !predecessor.is_finished() {
            heard.extend(read(&manager));
            thread::yield_now();
        }
        heard.extend(read(&manager));
        heard.dedup();
        assert_eq!(heard, ["STATUS=filler", "MAINPID=42"]);
    }
}
