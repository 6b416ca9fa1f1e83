//! The one thread that carries traffic between a TAP and a link.

use std::time::{Duration, Instant};

use anyhow::Context;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::{DownReason, ErrorKind, Link, LinkState};
use rustix::event::{PollFd, PollFlags};

use super::capture::Capture;
use super::control::mailbox::{Command, Mailbox};
use super::control::snapshot::{LinkSnapshot, Snapshot};
use super::frontend::{self, Pump, Tap};
use super::host::{HostInterface, HostView, InterfaceName};
use super::process::systemd::Supervisor;
use super::settings::Settings;
use crate::runtime::Runtime;

/// How long the start waits for a DMA probe or a join that is under way.
const JOIN_LIMIT: Duration = Duration::from_secs(3);
/// How long udev gets to give us access to the device files of an adapter that has returned.
const PERMISSION_LIMIT: Duration = Duration::from_secs(10);

pub struct EventLoop {
    name: InterfaceName,
    /// Declared first, so that at exit the interface is removed before the slow closing of the port.
    pump: Pump,
    runtime: Runtime,
    mailbox: &'static Mailbox,
    supervisor: Supervisor,
    busy_poll: Duration,
    host: HostView,
    /// The MTU that the interface was last given, or should have been.
    mtu: usize,
    is_mtu_fixed: bool,
    /// The state that the carrier and the supervisor last followed, and since when.
    followed: Option<LinkState>,
    followed_at: Instant,
    capture: Option<Capture>,
}

impl EventLoop {
    /// Opens the port, and creates the interface with no carrier.
    pub fn open(
        settings: &Settings,
        mailbox: &'static Mailbox,
        supervisor: Supervisor,
    ) -> anyhow::Result<Self> {
        let name = settings.name();
        frontend::check_host(settings)?;
        let device = settings.device.clone().unwrap_or_default();
        let mut runtime = Runtime::open(&device, settings.port_options(), settings.link_config())?;
        let (mac, mtu) = (runtime.mac(), settings.mtu.unwrap_or(runtime.mtu()));
        let tap = Tap::create(settings, mac, mtu)?;
        runtime.set_addresses(settings.address.iter().map(|cidr| cidr.addr()));
        runtime.set_router(tap.interface().forwards_ipv6());
        log::info!("{name}: on {} as {mac}", runtime.device());
        Ok(Self {
            name,
            pump: Pump::new(tap),
            runtime,
            mailbox,
            supervisor,
            busy_poll: settings.busy_poll.unwrap_or_default(),
            host: HostView::default(),
            mtu,
            is_mtu_fixed: settings.mtu.is_some(),
            followed: None,
            followed_at: Instant::now(),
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
        capture.watch(&mut self.runtime);
        self.capture = Some(capture);
    }

    /// Waits briefly until each partition is up or has a reason not to be, and sets the MTU. The
    /// carrier stays off.
    pub fn wait_for_joins(&mut self) -> anyhow::Result<()> {
        let mailbox = self.mailbox;
        self.runtime.run_until([PollFd::new(mailbox, PollFlags::IN)], JOIN_LIMIT, |runtime| {
            if let LinkState::Failed(error) = runtime.state() {
                return Err(error.clone().into());
            }
            let is_under_way = runtime.link().into_iter().flat_map(Link::partitions).any(
                |partition| matches!(partition.state, LinkState::Down(why) if why.is_transient()),
            );
            if is_under_way {
                self.pump.turn(runtime)?;
            }
            anyhow::Ok(!is_under_way || mailbox.is_stopping())
        })?;
        self.follow_mtu();
        self.pump.tap().commit().with_context(|| format!("cannot make {} persistent", self.name))
    }

    /// Returns when asked to stop, or with a failure that waiting cannot mend.
    pub fn run(&mut self) -> anyhow::Result<()> {
        self.follow_link()?;
        self.supervisor.notify("READY", "1");
        let mut idle_since = None;
        while !self.mailbox.is_stopping() {
            let reopens = self.runtime.reopens();
            self.runtime.poll();
            if self.runtime.reopens() != reopens
                && let Some(capture) = &self.capture
            {
                capture.watch(&mut self.runtime);
            }
            self.follow_link()?;
            self.run_commands();
            let retry = self.supervisor.retry();
            if self.pump.turn(&mut self.runtime)? {
                idle_since = None;
            } else if !self.busy_poll.is_zero()
                && idle_since.get_or_insert_with(Instant::now).elapsed() < self.busy_poll
            {
                // The process whose packet we are polling for may need this core to send it.
                std::thread::yield_now();
                self.pump.expect_frames();
            } else {
                self.sleep(retry)?;
            }
        }
        self.supervisor.notify("STOPPING", "1");
        if let Some(capture) = self.capture.take() {
            capture.finish();
        }
        Ok(())
    }

    /// Sleeps until there is work, unless there is some already, and for at most `retry`.
    fn sleep(&mut self, retry: Option<Duration>) -> anyhow::Result<()> {
        let timeout = self.runtime.arm().into_iter().chain(retry).min();
        // While a frame waits for send slots, the next ones wait in the kernel.
        let frames = if self.pump.is_blocked() { PollFlags::empty() } else { PollFlags::IN };
        let tap = PollFd::new(self.pump.tap(), frames);
        let mail = PollFd::new(self.mailbox, PollFlags::IN);
        let Some([tap, mail]) = self.runtime.sleep([tap, mail], timeout)? else {
            self.pump.expect_frames();
            return Ok(());
        };
        if tap.contains(PollFlags::ERR) {
            return Err(frontend::deleted());
        }
        if !tap.is_empty() {
            self.pump.expect_frames();
        }
        if !mail.is_empty() {
            self.mailbox.silence();
        }
        Ok(())
    }

    /// Makes the MTU, the carrier and the supervisor's status agree with the link.
    fn follow_link(&mut self) -> anyhow::Result<()> {
        self.follow_mtu();
        let state = self.runtime.state();
        if self.followed.as_ref() != Some(state) {
            self.pump.tap().set_carrier(state.is_up()).map_err(|_| frontend::deleted())?;
            self.supervisor.notify("STATUS", &format!("{} is {state}", self.name));
            (self.followed, self.followed_at) = (Some(state.clone()), Instant::now());
        }
        match state {
            LinkState::Failed(error) => Err(error.clone().into()),
            // After `--user`, only a new start as root can open the device, and systemd makes one.
            LinkState::Down(DownReason::Adapter(error))
                if error.kind() == ErrorKind::PermissionDenied
                    && self.runtime.link().is_none()
                    && self.supervisor.is_present()
                    && self.followed_at.elapsed() > PERMISSION_LIMIT =>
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

    fn run_commands(&mut self) {
        for command in self.mailbox.commands() {
            match command {
                // It fails only if the client has stopped waiting.
                Command::Snapshot(answer) => drop(answer.try_send(self.snapshot())),
                Command::HostChanged(host) => self.follow_host(host),
            }
        }
    }

    pub fn follow_host(&mut self, host: HostView) {
        // If the host uses another MAC, as behind a bridge, its addresses are not the link's own.
        // The link then learns them from traffic, as it does a guest's.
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
        Snapshot {
            interface: self.name.to_string(),
            device: self.runtime.device().to_string(),
            state: self.runtime.state().clone(),
            mac: self.runtime.mac(),
            offload: self.pump.tap().merging().is_some(),
            host: self.host.clone(),
            counters: self.runtime.counters().clone(),
            reopens: self.runtime.reopens(),
            capture: self.capture.as_ref().map(Capture::status),
            link: self.runtime.link().map(LinkSnapshot::of).unwrap_or_default(),
        }
    }
}
