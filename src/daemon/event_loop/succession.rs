//! The steps of a handover, as the thread that carries traffic takes them.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use ipoib_netstack::internal::Heritage;
use ipoib_netstack::{Link, LinkState};
use rustix::event::{PollFd, PollFlags};

use super::EventLoop;
use crate::daemon::capture::Capture;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::frontend::{Change, Setup};
use crate::daemon::handover::anchor::Anchor;
use crate::daemon::handover::{Departure, Descriptor, Farewell, Offer};
use crate::daemon::monitor::Monitor;
use crate::daemon::port::Predecessor;
use crate::daemon::settings::Settings;
use crate::runtime::Runtime;

/// How long a successor waits for its joins and paths.
const PREPARATION_LIMIT: Duration = Duration::from_secs(10);
/// How late it may notice what the predecessor says next.
const PROBATION_STEP: Duration = Duration::from_millis(2);

/// The predecessor's steps, in order.
impl EventLoop {
    pub fn offer(&mut self) -> anyhow::Result<(Offer, Vec<(Descriptor, OwnedFd)>)> {
        let partitions = self.runtime.link().into_iter().flat_map(Link::partitions);
        let offer = Offer {
            interface: self.given_name.clone(),
            port: Predecessor::of(&self.runtime),
            setup: self.pump.tap().setup(),
            heritage: self.runtime.heritage(),
            working: partitions.filter(|it| it.state.is_up()).map(|it| it.vlan).collect(),
            metrics: None,
            renewals: 0,
            guests: self.guest_ports(),
        };
        let mut files = vec![(Descriptor::Tap, self.pump.tap().as_fd().try_clone_to_owned()?)];
        for queue in self.pump.tap().queues() {
            files.push((Descriptor::Queue, queue.try_clone()?));
        }
        if let Some(capture) = &self.capture {
            files.push((Descriptor::Capture, capture.as_fd().try_clone_to_owned()?));
        }
        Ok((offer, files))
    }

    /// Leaves the host's frames to the successor, and goes on delivering what arrives.
    pub fn stand_by(&mut self) -> anyhow::Result<Heritage> {
        // The workers may hold frames that were read while the link was still on duty.
        self.pump.dismiss_crew(&mut self.runtime)?;
        self.runtime.stand_by();
        // What has arrived so far should reach the host before anything of the successor's.
        self.pump.turn(&mut self.runtime)?;
        Ok(self.runtime.heritage())
    }

    pub fn received(&mut self) -> u64 {
        self.runtime.counters().received_packets
    }

    /// For peers that may have followed a successor which has since failed.
    pub fn announce(&mut self) {
        if !self.runtime.stands_by() {
            self.runtime.take_duty();
        }
    }

    /// Ends [`EventLoop::run`].
    pub fn depart(&mut self, departure: Departure) {
        self.departure = Some(departure);
    }

    /// Closes the port. Returns an anchor if this process must stay for the successor's sake.
    pub fn take_leave(mut self, departure: Departure) -> Option<Anchor> {
        // Its thread would put back a link-local address that the successor is about to remove.
        self.monitor = Monitor::new(self.pump.tap().controls());
        // The VMs connect again, to the successor.
        self.pump.guests = None;
        let farewell = Farewell {
            counters: self.runtime.counters().clone(),
            reopens: self.reopens(),
            failovers: self.failovers(),
            is_capture_whole: self.capture.take().is_some_and(Capture::finish),
        };
        log::info!("{}: handed over to process {}", self.host.name, departure.pid);
        departure.take_leave(farewell, &mut self.supervisor)
    }
}

/// The successor's steps, in order.
impl EventLoop {
    /// Joins all that the predecessor has, and adds the new addresses to the interface. Returns
    /// what that is to have in the end, and the additions.
    pub fn prepare(
        &mut self,
        settings: &Settings,
        offer: &Offer,
    ) -> anyhow::Result<(Setup, Change)> {
        // Leases and neighbours hang on the MAC, so another port or partition does not change it.
        let mac = settings.mac.or(offer.setup.derived_mac()).unwrap_or(self.runtime.mac());
        let guids = self.runtime.guid().zip(offer.heritage.guid());
        if mac != self.runtime.mac() || guids.is_some_and(|(ours, theirs)| ours != theirs) {
            log::warn!(
                "{} keeps the identity of its former port or partition only until its next start; \
                 give `mac = \"{mac}\"` to keep the MAC, and expect new DHCP identities",
                settings.name()
            );
        }
        self.runtime.inherit(&offer.heritage);
        let mailbox = self.mailbox;
        let is_done = |runtime: &mut Runtime| {
            while runtime.link_mut().and_then(|link| link.receive(|_| ())).is_some() {}
            check_not_stopped(mailbox).map(|()| runtime.is_prepared())
        };
        self.runtime.run_until(
            [PollFd::new(mailbox, PollFlags::IN)],
            PREPARATION_LIMIT,
            is_done,
        )?;
        self.check_fitness(&offer.working)?;

        let mtu = settings.mtu.unwrap_or(self.next_appearance().mtu);
        let wanted = self.pump.tap().wish(settings, mac, mtu, self.runtime.guid())?;
        let additions = self.pump.change_tap(|tap| tap.add_from(&wanted))?;
        // For now the interface keeps its MTU.
        self.is_mtu_fixed = true;
        if let Some(host) = self.monitor.look(self.host.clone()) {
            self.follow_host(host);
        }
        Ok((wanted, additions))
    }

    /// A partition that is `working` for the predecessor must work here, unless it was given up.
    fn check_fitness(&self, working: &[Option<u16>]) -> anyhow::Result<()> {
        match (self.runtime.state(), self.runtime.link()) {
            (LinkState::Failed(error), _) => Err(error.clone().into()),
            (state, None) if !working.is_empty() => bail!("the new driver's port is {state}"),
            (_, link) => link.into_iter().flat_map(Link::partitions).try_for_each(|it| {
                let is_fit = it.state.is_up() || !working.contains(&it.vlan);
                ensure!(is_fit, "for the new driver, partition {} is {}", it.pkey, it.state);
                Ok(())
            }),
        }
    }

    /// With the other driver's last `heritage`, if it has left one.
    pub fn take_duty(&mut self, heritage: Option<&Heritage>) {
        heritage.inspect(|heritage| self.runtime.inherit(heritage));
        self.runtime.take_duty();
        self.pump.expect_frames();
        // The other driver may have changed the carrier.
        self.appearance = self.next_appearance();
        self.monitor.show(self.appearance);
    }

    /// Carries traffic for a moment, while the predecessor can still take its work back.
    pub fn serve_on_probation(&mut self) -> anyhow::Result<()> {
        check_not_stopped(self.mailbox)?;
        self.turn(Some(PROBATION_STEP))
    }

    /// The predecessor has gone for good. After an error the interface is as it was.
    pub fn succeed(
        &mut self,
        settings: &Settings,
        wanted: Setup,
        farewell: &Farewell,
    ) -> anyhow::Result<()> {
        self.runtime.add_counters(&farewell.counters);
        self.earlier = (farewell.reopens, farewell.failovers);
        self.supervisor.become_main();
        let outcome = self
            .pump
            .change_tap(|tap| tap.change_to(wanted).and_then(|_| tap.add_queues(settings)));
        let controls = self.pump.tap().controls();
        (self.appearance, self.is_mtu_fixed) = (controls.appearance(), settings.mtu.is_some());
        self.monitor = Monitor::new(controls);
        // It may be the last chance to set the speed.
        self.update_appearance();
        outcome.context("the new driver has taken over, but the interface has not changed")
    }
}

fn check_not_stopped(mailbox: &Mailbox) -> anyhow::Result<()> {
    ensure!(!mailbox.is_stopping(), "the new driver was stopped before it took over");
    Ok(())
}
