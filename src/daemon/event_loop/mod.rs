//! The thread that keeps the link, and by default carries all traffic between it and the TAP.

mod reports;
mod succession;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use ipoib_netstack::adapter::PortState;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::internal::{Heritage, LinkExt};
use ipoib_netstack::{DownReason, ErrorKind, Link, LinkState};
use rustix::event::{PollFd, PollFlags};

use self::reports::Told;
use super::capture::Capture;
use super::control::mailbox::{Command, Mailbox};
use super::frontend::{self, Appearance, Guests, MOST_QUEUES, Pump, Tap};
use super::handover::Departure;
use super::hints::{Hints, Secretary};
use super::host::HostView;
use super::monitor::Monitor;
use super::process::systemd::Supervisor;
use super::process::threads::Doorbell;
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
    workers: usize,
    busy_poll: Duration,
    idle_since: Option<Instant>,
    monitor: Monitor,
    host: Arc<HostView>,
    /// The interface's name in the settings. It may have been renamed since.
    given_name: String,
    /// Those of `--address`, which are announced without asking the host.
    given_addresses: Vec<IpAddr>,
    /// What the interface was last given, or should have been.
    appearance: Appearance,
    is_mtu_fixed: bool,
    told: Option<Told>,
    told_at: Instant,
    capture: Option<Capture>,
    secretary: Option<Secretary>,
    /// An earlier run's hints, until the link can use them.
    unrecalled: Option<Heritage>,
    /// Rung for a reload that wins back root, if there can be one.
    renewal: Option<Arc<Doorbell>>,
    has_rung_for_renewal: bool,
    /// The predecessors' counts of adapters that came back, and of failovers.
    earlier: (u64, u64),
    /// A successor that has taken over.
    departure: Option<Departure>,
}

impl EventLoop {
    pub fn new(
        settings: &Settings,
        tap: Tap,
        mut runtime: Runtime,
        mailbox: &'static Mailbox,
        supervisor: Supervisor,
    ) -> Self {
        let (name, controls) = (settings.name().to_string(), tap.controls());
        let (appearance, mtu) = (controls.appearance(), controls.appearance().mtu);
        let given_addresses: Vec<_> = settings.address.iter().map(|cidr| cidr.addr()).collect();
        runtime.set_addresses(given_addresses.iter().copied());
        runtime.set_router(tap.interface().forwards_ipv6());
        Self {
            pump: Pump::new(tap),
            runtime,
            mailbox,
            supervisor,
            workers: settings.workers(),
            busy_poll: settings.busy_poll.unwrap_or_default(),
            idle_since: None,
            monitor: Monitor::new(controls),
            host: Arc::new(HostView { name: name.clone(), mtu, ..HostView::default() }),
            given_name: name,
            given_addresses,
            appearance,
            is_mtu_fixed: settings.mtu.is_some(),
            told: None,
            told_at: Instant::now(),
            capture: None,
            secretary: None,
            unrecalled: None,
            renewal: None,
            has_rung_for_renewal: false,
            earlier: (0, 0),
            departure: None,
        }
    }

    pub fn runtime(&mut self) -> &mut Runtime {
        &mut self.runtime
    }

    /// VMs can connect from now on, and are served once the loop runs.
    pub fn welcome(&mut self, guests: Option<Box<dyn Guests>>) -> anyhow::Result<()> {
        self.pump.guests = guests;
        self.pump.guests.iter().try_for_each(|guests| guests.take_paths())
    }

    pub fn record(&mut self, capture: Capture) {
        capture.watch(&mut self.runtime);
        self.capture = Some(capture);
    }

    /// Waits briefly until each partition is up or has a reason not to be, and sets the MTU and
    /// the speed. The carrier stays as it is.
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
        let has_carrier = self.appearance.has_carrier;
        self.appearance = Appearance { has_carrier, ..self.next_appearance() };
        self.monitor.show(self.appearance);
        let name = &self.host.name;
        self.pump
            .tap()
            .commit()
            .map_err(|error| anyhow!("cannot make {name} persistent: {error}; leave out --persist"))
    }

    /// Sets the carrier and reads the host's side. From then on another thread does both.
    pub fn start_monitor(&mut self, renewal: Option<Arc<Doorbell>>) {
        if renewal.is_some() {
            self.monitor.leave_refusals_to_a_reload();
        }
        self.renewal = renewal;
        self.update_appearance();
        if let Some(host) = self.monitor.start(self.host.clone(), self.mailbox) {
            self.follow_host(host);
        }
    }

    /// Has the service manager hold the interface open, if it can, so that it outlives a crash.
    pub fn deposit_interface(&mut self) {
        self.supervisor.deposit(self.pump.tap());
    }

    /// Returns when asked to stop, when a successor has taken over, or with a failure that waiting
    /// cannot mend.
    pub fn run(&mut self) -> anyhow::Result<Option<Departure>> {
        // Root can be given up only while there is one thread.
        self.pump.hire(self.workers, self.busy_poll);
        self.pump.guests.iter().for_each(|guests| guests.serve());
        self.follow_link()?;
        self.supervisor.notify("READY", "1");
        while self.departure.is_none() && !self.mailbox.is_stopping() {
            self.turn(None)?;
        }
        self.pump.dismiss_crew(&mut self.runtime)?;
        if self.departure.is_none() {
            self.supervisor.notify("STOPPING", "1");
        }
        Ok(self.departure.take())
    }

    /// Does what there is to do, or else sleeps, for at most `limit`.
    fn turn(&mut self, limit: Option<Duration>) -> anyhow::Result<()> {
        let link_changes = self.runtime.link_changes();
        self.runtime.poll();
        if self.runtime.link_changes() != link_changes
            && let Some(capture) = &self.capture
        {
            capture.watch(&mut self.runtime);
        }
        self.run_commands();
        self.follow_link()?;
        let retry = self.supervisor.retry();
        if self.pump.turn(&mut self.runtime)? || self.departure.is_some() {
            self.idle_since = None;
        } else if !self.busy_poll.is_zero()
            && self.idle_since.get_or_insert_with(Instant::now).elapsed() < self.busy_poll
        {
            // The process whose packet we are polling for may need this core to send it.
            std::thread::yield_now();
            self.pump.expect_frames();
        } else {
            self.sleep(retry.into_iter().chain(limit).min())?;
        }
        Ok(())
    }

    /// For a driver that ends with no successor. An interface that stays is left without carrier,
    /// and with hints for its next driver.
    pub fn let_go_of_interface(&mut self) {
        self.pump.guests.iter().for_each(|guests| guests.give_up_paths());
        let Some(Hints { setup, link }) = self.hints() else { return };
        let is_kept = self.supervisor.keeps_descriptors();
        if is_kept {
            frontend::cut_carrier(self.pump.tap());
        }
        let stays = is_kept || setup.persists();
        let hints = stays.then(|| Hints { setup: setup.after_orderly_stop(), link });
        if let Some(secretary) = self.secretary.take() {
            secretary.dismiss(hints.unwrap_or_default());
        }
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
        if timeout == Some(Duration::ZERO) || !self.pump.arm() {
            self.pump.expect_frames();
            return Ok(());
        }
        let mut watched: [_; 3 + MOST_QUEUES] =
            std::array::from_fn(|_| PollFd::new(&self.runtime, PollFlags::IN));
        watched[1] = PollFd::new(self.mailbox, PollFlags::IN);
        let places = watched[2..].iter_mut().zip(self.pump.watched(&self.runtime));
        let end = 2 + places.map(|(place, watch)| *place = watch).count();
        Runtime::sleep_on(&mut watched[..end], timeout)?;
        if !watched[1].revents().is_empty() {
            self.mailbox.silence();
        }
        let events = watched[2..end].iter().fold(PollFlags::empty(), |all, it| all | it.revents());
        self.pump.wake(events)
    }

    /// Makes the interface and the supervisor's status agree with the link.
    fn follow_link(&mut self) -> anyhow::Result<()> {
        self.update_appearance();
        self.follow_hints();
        if !self.told.as_ref().is_some_and(|told| told.still_holds(&self.runtime)) {
            (self.told, self.told_at) = (Some(Told::of(&self.runtime)), Instant::now());
            self.tell_supervisor();
        }
        if let Some(renewal) = &self.renewal {
            let has_need = self.needs_privilege();
            if !std::mem::replace(&mut self.has_rung_for_renewal, has_need) && has_need {
                renewal.ring();
            }
        }
        match self.runtime.state() {
            LinkState::Failed(error) => Err(error.clone().into()),
            // Where no reload wins back root, only a new start can, and systemd makes one.
            LinkState::Down(DownReason::Adapter(error))
                if error.kind() == ErrorKind::PermissionDenied
                    && self.runtime.link().is_none()
                    && self.supervisor.is_present()
                    && self.told_at.elapsed() > PERMISSION_LIMIT =>
            {
                Err(error.clone()).context("the adapter is back, but only a restart can open it")
            }
            _ => Ok(()),
        }
    }

    pub fn needs_privilege(&self) -> bool {
        self.runtime.needs_privilege() || self.monitor.needs_privilege()
    }

    fn update_appearance(&mut self) {
        let appearance = self.next_appearance();
        if appearance != self.appearance && !self.runtime.stands_by() {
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
                Command::Call(work) => work(self),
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
}
