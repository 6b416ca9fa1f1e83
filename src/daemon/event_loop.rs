//! The one thread that carries traffic between a TAP and a link.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::{DownReason, ErrorKind, LinkState};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::capture::Capture;
use super::control::channel::{Command, Inbox};
use super::control::snapshot::Snapshot;
use super::frontend::{self, Pump, Tap};
use super::host::{HostInterface, HostView, InterfaceName};
use super::process::systemd::Supervisor;
use super::settings::Options;
use crate::runtime::Runtime;

/// How long the start waits for a probe or join that is under way.
const SETTLE_LIMIT: Duration = Duration::from_secs(3);
/// How long udev gets to open a returned adapter's device files to us.
const PERMISSION_LIMIT: Duration = Duration::from_secs(10);

pub struct Driver {
    name: InterfaceName,
    /// Declared first, so that the interface goes before the slower adapter does.
    pump: Pump,
    runtime: Runtime,
    inbox: Inbox,
    supervisor: Supervisor,
    busy_poll: Duration,
    host: HostView,
    /// The MTU that the interface was last given, or should have been.
    mtu: usize,
    is_mtu_fixed: bool,
    /// The state that the carrier and the supervisor last followed, and since when.
    followed: Option<(LinkState, Instant)>,
    capture: Option<Capture>,
}

impl Driver {
    /// Opens the port, and creates the interface with no carrier.
    pub fn open(options: &Options, inbox: Inbox, supervisor: Supervisor) -> anyhow::Result<Self> {
        let name = options.name();
        frontend::ensure_name_is_free(&name, options.tap_options())?;
        let bridge = options.bridge.as_ref().map(find_bridge).transpose()?;
        let device = options.device.clone().unwrap_or_default();
        let mut runtime = Runtime::open(&device, options.port_options(), options.link_config())?;
        runtime.set_addresses(options.address.iter().map(|cidr| cidr.addr()));

        let tap = Tap::create(&name, options.tap_options())?;
        let (interface, mac) = (tap.interface(), runtime.mac());
        let mtu = options.mtu.unwrap_or(runtime.mtu());
        (interface.set_mac(mac).and_then(|()| interface.set_mtu(mtu)))
            .and_then(|()| interface.set_up())
            .with_context(|| format!("cannot configure {name}, which takes CAP_NET_ADMIN"))?;
        for &cidr in &options.address {
            interface.add_address(cidr).with_context(|| {
                let hint = if cidr.addr().is_ipv6() {
                    " (is IPv6 disabled, or the MTU under 1280?)"
                } else {
                    ""
                };
                format!("cannot give {name} the address {cidr}{hint}")
            })?;
        }
        if let Some(bridge) = bridge {
            interface.join_bridge(bridge).with_context(|| format!("cannot bridge {name}"))?;
        }
        runtime.set_router(interface.forwards_ipv6());
        log::info!("{name}: on {} as {mac}", runtime.device());
        Ok(Self {
            name,
            pump: Pump::new(tap),
            runtime,
            inbox,
            supervisor,
            busy_poll: options.busy_poll.unwrap_or_default(),
            host: HostView::default(),
            mtu,
            is_mtu_fixed: options.mtu.is_some(),
            followed: None,
            capture: None,
        })
    }

    pub fn interface(&self) -> HostInterface {
        self.pump.tap().interface()
    }

    pub fn runtime(&mut self) -> &mut Runtime {
        &mut self.runtime
    }

    pub fn record(&mut self, capture: Capture) {
        self.capture = Some(capture);
        self.watch_link();
    }

    fn watch_link(&mut self) {
        if let (Some(capture), Some(link)) = (&self.capture, self.runtime.link_mut()) {
            capture.watch(link);
        }
    }

    fn poll(&mut self) {
        let reopens = self.runtime.reopens();
        self.runtime.poll();
        if self.runtime.reopens() != reopens {
            self.watch_link();
        }
    }

    /// Waits briefly until each partition is up or has a reason not to be, and sets the MTU. The
    /// carrier stays off.
    pub fn settle(&mut self) -> anyhow::Result<()> {
        let deadline = Instant::now() + SETTLE_LIMIT;
        loop {
            self.poll();
            self.check_failure()?;
            let is_under_way = self.runtime.link().is_some_and(|link| {
                link.partitions().any(
                    |partition| matches!(partition.state, LinkState::Down(why) if why.is_transient()),
                )
            });
            let left = deadline.saturating_duration_since(Instant::now());
            if !is_under_way || left.is_zero() || self.inbox.doorbell.is_stopping() {
                break;
            }
            // A frame that has arrived keeps the link from sleeping, so it is delivered.
            self.pump.turn(self.runtime.link_mut())?;
            self.sleep(Some(left))?;
        }
        self.follow_mtu();
        self.pump.tap().commit().with_context(|| format!("cannot make {} persistent", self.name))
    }

    /// Returns when asked to stop, or with a failure that waiting cannot mend.
    pub fn run(&mut self) -> anyhow::Result<()> {
        self.follow_link()?;
        self.supervisor.ready();
        let mut idle_since = None;
        while !self.inbox.doorbell.is_stopping() {
            self.poll();
            self.follow_link()?;
            if !self.inbox.commands.is_empty() {
                self.obey();
            }
            if self.pump.turn(self.runtime.link_mut())? {
                idle_since = None;
            } else if !self.busy_poll.is_zero()
                && idle_since.get_or_insert_with(Instant::now).elapsed() < self.busy_poll
            {
                // Whoever we are waiting for may need this very core.
                std::thread::yield_now();
                self.pump.expect_frames();
            } else {
                self.sleep(None)?;
            }
        }
        self.supervisor.stopping();
        if let Some(capture) = self.capture.take() {
            capture.finish();
        }
        Ok(())
    }

    /// Sleeps until there is work, unless there is some already.
    fn sleep(&mut self, limit: Option<Duration>) -> anyhow::Result<()> {
        if !self.runtime.arm() {
            self.pump.expect_frames();
            return Ok(());
        }
        let timeout = [limit, self.runtime.timeout()].into_iter().flatten().min();
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        // While a frame waits for slots, the next ones wait in the kernel.
        let frames = if self.pump.is_blocked() { PollFlags::empty() } else { PollFlags::IN };
        let mut watched = [
            PollFd::from_borrowed_fd(self.pump.tap().as_fd(), frames),
            PollFd::from_borrowed_fd(self.inbox.doorbell.as_fd(), PollFlags::IN),
            PollFd::from_borrowed_fd(self.runtime.as_fd(), PollFlags::IN),
        ];
        match poll(&mut watched, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(error) => return Err(error).context("cannot wait for traffic"),
        }
        let [tap, doorbell, _] = watched.map(|watched| watched.revents());
        if tap.contains(PollFlags::ERR) {
            return Err(frontend::deleted());
        }
        if !tap.is_empty() {
            self.pump.expect_frames();
        }
        if !doorbell.is_empty() {
            self.inbox.doorbell.silence();
        }
        Ok(())
    }

    /// Makes the MTU, the carrier and the supervisor's status agree with the link.
    fn follow_link(&mut self) -> anyhow::Result<()> {
        self.follow_mtu();
        let state = self.runtime.state();
        if self.followed.as_ref().is_none_or(|(followed, _)| followed != state) {
            self.pump.tap().set_carrier(state.is_up()).map_err(|_| frontend::deleted())?;
            self.supervisor.status(&format!("{} is {state}", self.name));
            self.followed = Some((state.clone(), Instant::now()));
        }
        self.check_failure()
    }

    fn check_failure(&self) -> anyhow::Result<()> {
        match self.runtime.state() {
            LinkState::Failed(error) => Err(error.clone().into()),
            // Only a new start, as root, can open the device again, and a supervisor will make one.
            LinkState::Down(DownReason::Adapter(error))
                if error.kind() == ErrorKind::PermissionDenied
                    && self.runtime.link().is_none()
                    && self.supervisor.is_present()
                    && self
                        .followed
                        .as_ref()
                        .is_some_and(|it| it.1.elapsed() > PERMISSION_LIMIT) =>
            {
                Err(error.clone()).context("the adapter is back, but only a restart can open it")
            }
            _ => Ok(()),
        }
    }

    /// A VLAN device cannot exceed its parent's MTU, so the interface takes the largest of any
    /// partition. The link tells senders of a smaller one with ICMP.
    fn follow_mtu(&mut self) {
        let Some(link) = self.runtime.link().filter(|_| !self.is_mtu_fixed) else { return };
        let groups = link.partitions().filter_map(|partition| partition.broadcast);
        let Some(largest) = groups.map(|group| group.mtu.bytes() - ENCAPSULATION_LEN).max() else {
            return;
        };
        // Shrinking would shrink the VLAN devices too, for good, so a partition that is merely down
        // does not cause it.
        let all_joined = || link.partitions().all(|partition| partition.broadcast.is_some());
        if largest == self.mtu || largest < self.mtu && !all_joined() {
            return;
        }
        self.mtu = largest;
        let name = &self.name;
        match self.interface().set_mtu(largest) {
            Ok(()) => log::debug!("{name}: MTU {largest}"),
            Err(error) => log::warn!(
                "{name}: cannot change the MTU to {largest}: {error}; traffic still passes, but run \
                 `ip link set {name} mtu {largest}`, and next time give --mtu {largest}"
            ),
        }
    }

    fn obey(&mut self) {
        for _ in 0..self.inbox.commands.len() {
            match self.inbox.commands.try_recv() {
                // The asker may have given up.
                Ok(Command::Snapshot(answer)) => drop(answer.try_send(self.snapshot())),
                Ok(Command::HostChanged(host)) => self.follow_host(host),
                Err(_) => break,
            }
        }
    }

    pub fn follow_host(&mut self, host: HostView) {
        // Under another MAC the host is a station like any guest, and the link learns of it so.
        let is_ours = host.mac == Some(self.runtime.mac());
        let usable = host.addresses.iter().filter(|assigned| is_ours && !assigned.is_tentative);
        self.runtime.set_router(host.forwards_ipv6);
        self.runtime.set_addresses(usable.map(|assigned| assigned.cidr.addr()));
        if let Some(link) = self.runtime.link_mut()
            && host.mac != self.host.mac
            && !is_ours
        {
            link.query_listeners();
        }
        self.host = host;
    }

    fn snapshot(&self) -> Snapshot {
        let capture = self.capture.as_ref().map(Capture::report);
        Snapshot::take(&self.name, &self.runtime, &self.pump, &self.host, capture)
    }
}

fn find_bridge(name: &InterfaceName) -> anyhow::Result<HostInterface> {
    match HostInterface::find(name)? {
        Some(found) if found.is_bridge => Ok(found.interface),
        Some(_) => bail!("{name} is not a bridge; give --bridge a Linux bridge"),
        None => bail!("there is no bridge {name}; create it with `ip link add {name} type bridge`"),
    }
}
