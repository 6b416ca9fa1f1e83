//! The one thread that carries traffic between a TAP and a link.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use ipoib_netstack::adapter::PortState;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::{DownReason, ErrorKind, Link, LinkState};
use rustix::event::{PollFd, PollFlags};

use super::capture::Capture;
use super::control::mailbox::{Command, Mailbox};
use super::control::snapshot::{LinkSnapshot, Snapshot};
use super::frontend::{self, Appearance, Pump, Tap};
use super::host::{HostInterface, HostView};
use super::monitor::Monitor;
use super::process::systemd::Supervisor;
use super::settings::Settings;
use crate::runtime::Runtime;

/// How long the start waits for a DMA probe or a join that is under way.
const JOIN_LIMIT: Duration = Duration::from_secs(3);
/// How long udev gets to give us access to the device files of an adapter that has returned.
const PERMISSION_LIMIT: Duration = Duration::from_secs(10);

pub struct EventLoop {
    /// Declared first, so that at exit the interface is removed before the slow closing of the port.
    pump: Pump,
    runtime: Runtime,
    mailbox: &'static Mailbox,
    supervisor: Supervisor,
    busy_poll: Duration,
    monitor: Monitor,
    host: Arc<HostView>,
    /// Those of `--address`, which are announced without asking the host.
    given_addresses: Vec<IpAddr>,
    /// What the interface was last given, or should have been.
    appearance: Appearance,
    is_mtu_fixed: bool,
    /// The link's state as the supervisor last heard it, and since when.
    followed: Option<LinkState>,
    followed_at: Instant,
    capture: Option<Capture>,
}

impl EventLoop {
    /// Creates the interface, with no carrier.
    pub fn open(
        settings: &Settings,
        mut runtime: Runtime,
        mailbox: &'static Mailbox,
        supervisor: Supervisor,
    ) -> anyhow::Result<Self> {
        let name = settings.name().to_string();
        let (mac, mtu) = (runtime.mac(), settings.mtu.unwrap_or(runtime.mtu()));
        let tap = Tap::create(settings, mac, mtu)?;
        let given_addresses: Vec<_> = settings.address.iter().map(|cidr| cidr.addr()).collect();
        runtime.set_addresses(given_addresses.iter().copied());
        runtime.set_router(tap.interface().forwards_ipv6());
        log::info!("{name}: on {} as {mac}", runtime.device());
        Ok(Self {
            monitor: Monitor::new(tap.controls(mtu)),
            pump: Pump::new(tap),
            runtime,
            mailbox,
            supervisor,
            busy_poll: settings.busy_poll.unwrap_or_default(),
            host: Arc::new(HostView { name, mtu, ..HostView::default() }),
            given_addresses,
            appearance: Appearance { mtu, megabits: None, has_carrier: false },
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

    /// Waits briefly until each partition is up or has a reason not to be, and sets the MTU and
    /// the speed. The carrier stays off.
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
        self.appearance = Appearance { has_carrier: false, ..self.next_appearance() };
        self.monitor.show(self.appearance);
        let name = &self.host.name;
        self.pump
            .tap()
            .commit()
            .map_err(|error| anyhow!("cannot make {name} persistent: {error}; leave out --persist"))
    }

    /// Sets the carrier and reads the host's side. From then on another thread does both.
    pub fn start_monitor(&mut self) {
        self.update_appearance();
        if let Some(host) = self.monitor.start(self.host.clone(), self.mailbox) {
            self.follow_host(host);
        }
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
        Ok(())
    }

    /// Leaves the groups, and ends the capture.
    pub fn finish(&mut self) {
        self.runtime.leave_groups();
        if let Some(capture) = self.capture.take() {
            capture.finish();
        }
        log::info!("{}: stopped", self.host.name);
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

    /// Makes the interface and the supervisor's status agree with the link.
    fn follow_link(&mut self) -> anyhow::Result<()> {
        self.update_appearance();
        if self.followed.as_ref() != Some(self.runtime.state()) {
            (self.followed, self.followed_at) =
                (Some(self.runtime.state().clone()), Instant::now());
            self.tell_supervisor();
        }
        match self.runtime.state() {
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

    fn tell_supervisor(&mut self) {
        let (HostView { name, obstacle, .. }, Some(state)) = (&*self.host, &self.followed) else {
            return;
        };
        let status = match obstacle.as_ref().filter(|_| state.is_up()) {
            Some(obstacle) => format!("{name} is down: {obstacle}"),
            None => format!("{name} is {state}"),
        };
        self.supervisor.notify("STATUS", &status);
    }

    fn update_appearance(&mut self) {
        let appearance = self.next_appearance();
        if appearance != self.appearance {
            self.appearance = appearance;
            self.monitor.show(appearance);
        }
    }

    fn next_appearance(&self) -> Appearance {
        // A port with no physical link reports a rate that it will not have.
        let port = self.runtime.link().map(Link::port).filter(|it| it.state != PortState::Down);
        Appearance {
            mtu: self.next_mtu().unwrap_or(self.appearance.mtu),
            megabits: port.map_or(self.appearance.megabits, |port| port.rate.megabits()),
            has_carrier: self.runtime.state().is_up(),
        }
    }

    /// A VLAN device cannot exceed its parent's MTU, so the interface takes the largest of any
    /// partition. The link tells senders of a smaller one with ICMP.
    fn next_mtu(&self) -> Option<usize> {
        let link = self.runtime.link().filter(|_| !self.is_mtu_fixed)?;
        let groups = link.partitions().filter_map(|partition| partition.broadcast);
        let largest = groups.map(|group| group.mtu.bytes() - ENCAPSULATION_LEN).max()?;
        // Shrinking would shrink the VLAN devices too, for good, so a partition that is merely down
        // does not cause it.
        let all_joined = || link.partitions().all(|partition| partition.broadcast.is_some());
        (largest >= self.appearance.mtu || all_joined()).then_some(largest)
    }

    fn run_commands(&mut self) {
        for command in self.mailbox.commands() {
            match command {
                // It fails only if the client has stopped waiting.
                Command::Snapshot(answer) => drop(answer.try_send(self.snapshot())),
                Command::HostChanged(host) => self.follow_host(host),
                Command::PortIsShared(is_shared) => self.runtime.set_leaves_groups(!is_shared),
            }
        }
    }

    fn follow_host(&mut self, host: Arc<HostView>) {
        let is_assigned = |address: &IpAddr| host.facts.addresses.contains(address);
        self.runtime.set_router(host.forwards_ipv6);
        self.runtime.set_addresses(self.given_addresses.iter().copied().filter(is_assigned));
        self.runtime.follow_host(&host.facts);
        let old = std::mem::replace(&mut self.host, host);
        if (&old.name, &old.obstacle) != (&self.host.name, &self.host.obstacle) {
            self.tell_supervisor();
        }
        // Guests may have joined groups while their reports could not reach us.
        let is_reconnected = old.master != self.host.master
            || old.obstacle.is_some() && self.host.obstacle.is_none();
        if let Some(link) = self.runtime.link_mut().filter(|_| is_reconnected) {
            link.query_listeners();
        }
    }

    fn snapshot(&self) -> Snapshot {
        Snapshot {
            device: self.runtime.device().clone(),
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
