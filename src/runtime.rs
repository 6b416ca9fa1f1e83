//! A link on an operating system: with a clock, a descriptor to sleep on, and a way back after the
//! adapter has been removed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::{Config, DownReason, Error, ErrorKind, Link, LinkState, MacAddress};
use rustix::event::epoll;

use crate::{DeviceName, Port, PortOptions};

const REOPEN_INTERVAL: Duration = Duration::from_secs(1);

/// Owns a [`Link`] on a [`Port`], and replaces it when the adapter disappears and returns.
///
/// Call [`Runtime::poll`], move frames through [`Runtime::link_mut`], and when nothing moves and
/// [`Runtime::arm`] agrees, sleep on the descriptor for at most [`Runtime::timeout`].
pub struct Runtime {
    /// `None` while the adapter is away.
    link: Option<Link<Port>>,
    /// The state while there is no link.
    absence: LinkState,
    reopen_at: Instant,
    reopens: u64,
    device: DeviceName,
    options: PortOptions,
    config: Config,
    mac: MacAddress,
    mtu: usize,
    addresses: BTreeSet<IpAddr>,
    is_router: bool,
    clock: Clock,
    /// Holds the present port's descriptor, so that the caller's stays the same.
    epoll: OwnedFd,
}

impl Runtime {
    /// Opens the port and registers the pools. A `config.seed` of 0 is replaced by a random one.
    pub fn open(
        device: &DeviceName,
        options: PortOptions,
        mut config: Config,
    ) -> Result<Self, Error> {
        if config.seed == 0 {
            config.seed = random_seed();
        }
        let clock = Clock(Instant::now());
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(no_descriptor)?;
        let link = open_link(device, &options, &config, &epoll, clock)?;
        // The default device, and the MAC that derives from it, are chosen once.
        let device = link.adapter().name().clone();
        config.mac = Some(link.mac());
        Ok(Self {
            mac: link.mac(),
            mtu: link.mtu(),
            link: Some(link),
            absence: LinkState::Down(DownReason::PortDown),
            reopen_at: clock.0,
            reopens: 0,
            device,
            options,
            config,
            addresses: BTreeSet::new(),
            is_router: false,
            clock,
            epoll,
        })
    }

    /// Takes in completions and events, and runs timers. A link that this call opens is first
    /// polled by the next.
    pub fn poll(&mut self) {
        let Some(link) = &mut self.link else { return self.try_reopen() };
        link.poll(self.clock.now());
        if let LinkState::Failed(error) = link.state()
            && error.kind() == ErrorKind::AdapterGone
        {
            // The kernel's removal of the device may be waiting for us to let go.
            self.absence = LinkState::Down(DownReason::Adapter(error.clone()));
            self.mtu = link.mtu();
            // It fails only if the descriptor is not in the set, which is the aim.
            let _ = epoll::delete(&self.epoll, link.adapter());
            self.link = None;
            self.reopen_at = Instant::now() + REOPEN_INTERVAL;
        }
    }

    fn try_reopen(&mut self) {
        if Instant::now() < self.reopen_at {
            return;
        }
        self.config.seed = random_seed();
        match open_link(&self.device, &self.options, &self.config, &self.epoll, self.clock) {
            Ok(mut link) => {
                log::info!("the adapter of {} is back", self.device);
                link.set_router(self.is_router);
                for &address in &self.addresses {
                    link.add_address(address);
                }
                self.link = Some(link);
                self.reopens += 1;
            }
            // Still away, which is the reason already given.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::AdapterGone) => {}
            Err(error) => {
                let absence = LinkState::Down(DownReason::Adapter(error));
                if absence != self.absence {
                    log::warn!("{} is {absence}", self.device);
                    self.absence = absence;
                }
            }
        }
        self.reopen_at = Instant::now() + REOPEN_INTERVAL;
    }

    /// Asks for a wake-up. False means that there is work already: poll instead of sleeping.
    pub fn arm(&mut self) -> bool {
        let now = self.clock.now();
        self.link.as_mut().is_none_or(|link| link.arm(now))
    }

    /// How long the caller may sleep if the descriptor stays quiet.
    pub fn timeout(&self) -> Option<Duration> {
        let Some(link) = &self.link else {
            return Some(self.reopen_at.saturating_duration_since(Instant::now()));
        };
        let micros = link.deadline()?.total_micros().saturating_sub(self.now().total_micros());
        Some(Duration::from_micros(micros.try_into().unwrap_or(0)))
    }

    /// The link's time, which is monotonic and starts at zero.
    pub fn now(&self) -> smoltcp::time::Instant {
        self.clock.now()
    }

    /// While the adapter is away this is `Down`, so `Failed` is final.
    pub fn state(&self) -> &LinkState {
        self.link.as_ref().map_or(&self.absence, Link::state)
    }

    /// `None` while the adapter is away.
    pub fn link(&self) -> Option<&Link<Port>> {
        self.link.as_ref()
    }

    /// `None` while the adapter is away.
    pub fn link_mut(&mut self) -> Option<&mut Link<Port>> {
        self.link.as_mut()
    }

    /// How many times the adapter has come back. Each time the link is new, with fresh counters.
    pub fn reopens(&self) -> u64 {
        self.reopens
    }

    /// The port that was opened.
    pub fn device(&self) -> &DeviceName {
        &self.device
    }

    /// The link's own Ethernet address, which never changes.
    pub fn mac(&self) -> MacAddress {
        self.mac
    }

    /// The untagged partition's IP MTU.
    pub fn mtu(&self) -> usize {
        self.link.as_ref().map_or(self.mtu, Link::mtu)
    }

    /// Sets the addresses that this link and its successors announce, up to `max_addresses`.
    pub fn set_addresses(&mut self, addresses: impl IntoIterator<Item = IpAddr>) {
        let addresses: BTreeSet<_> =
            addresses.into_iter().take(self.config.max_addresses).collect();
        if let Some(link) = &mut self.link {
            for &old in self.addresses.difference(&addresses) {
                link.remove_address(old);
            }
            for &new in addresses.difference(&self.addresses) {
                link.add_address(new);
            }
        }
        self.addresses = addresses;
    }

    /// Sets whether IPv6 announcements say that this host is a router.
    pub fn set_router(&mut self, is_router: bool) {
        self.is_router = is_router;
        if let Some(link) = &mut self.link {
            link.set_router(is_router);
        }
    }
}

/// Readable after [`Runtime::arm`] when there is work. It is the same descriptor for ever.
impl AsFd for Runtime {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

#[derive(Clone, Copy)]
struct Clock(Instant);

impl Clock {
    fn now(self) -> smoltcp::time::Instant {
        smoltcp::time::Instant::from_micros(self.0.elapsed().as_micros() as i64)
    }
}

fn open_link(
    device: &DeviceName,
    options: &PortOptions,
    config: &Config,
    epoll: &OwnedFd,
    clock: Clock,
) -> Result<Link<Port>, Error> {
    let link = Link::new(Port::open(device, options)?, config.clone(), clock.now())?;
    epoll::add(epoll, link.adapter(), epoll::EventData::new_u64(0), epoll::EventFlags::IN)
        .map_err(no_descriptor)?;
    Ok(link)
}

fn no_descriptor(error: rustix::io::Errno) -> Error {
    Error::new(
        ErrorKind::Other,
        format!("cannot set up the link's descriptor: {error}"),
        "raise the limit of open files (ulimit -n)",
    )
}

fn random_seed() -> u64 {
    use std::hash::BuildHasher;
    std::hash::RandomState::new().hash_one(())
}
