//! The handover as the running driver goes through it. The thread that carries traffic is only asked
//! to take each step, and never waits for the successor.

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use anyhow::Context;

use super::anchor::{self, Anchor};
use super::channel::{Broken, Channel};
use super::message::{Descriptor, Farewell, Message, Offer};
use super::starter::Starter;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::control::sockets::Sockets;
use crate::daemon::event_loop::EventLoop;
use crate::daemon::process::systemd::Supervisor;
use crate::daemon::process::threads::spawn;

const WHO: &str = "the new driver";
/// How long the successor may take to open its port and join its groups.
const READY_LIMIT: Duration = Duration::from_secs(25);
/// How long nobody may read the interface.
const CARRYING_LIMIT: Duration = Duration::from_secs(3);
/// Stragglers are delivered until none has come for the first time, and at most for the second.
const QUIET: Duration = Duration::from_millis(500);
const STRAGGLER_LIMIT: Duration = Duration::from_secs(5);

/// A successor that carries the traffic, and awaits the farewell.
pub struct Departure {
    pub(super) successor: Channel,
    pub pid: u32,
    /// In a reload.
    pub(super) starter: Option<Starter>,
    /// The `ipoib reload` that waits.
    pub(super) client: Option<Channel>,
}

/// After an error this driver carries on as before.
pub(super) fn hand_over(
    successor: Channel,
    sockets: &Sockets,
    renewals: u32,
    mailbox: &'static Mailbox,
) -> anyhow::Result<Departure> {
    let mut exchange = Exchange { successor, mailbox, stands_by: false };
    match exchange.run(sockets, renewals) {
        Ok(pid) => {
            Ok(Departure { successor: exchange.successor, pid, starter: None, client: None })
        }
        Err(error) => {
            exchange.withdraw(&error);
            Err(error)
        }
    }
}

struct Exchange {
    successor: Channel,
    mailbox: &'static Mailbox,
    stands_by: bool,
}

impl Exchange {
    /// Returns the successor's process id.
    fn run(&mut self, sockets: &Sockets, renewals: u32) -> anyhow::Result<u32> {
        let blame = |broken: Broken| broken.blame(WHO);
        let (offer, files) = self.ask(EventLoop::offer)??;
        let offer = Offer { metrics: sockets.metrics_setting(), renewals, ..offer };
        let files = files.iter().map(|(name, file)| (*name, file.as_fd()));
        let descriptors: Vec<_> = files.chain(sockets.descriptors()).collect();
        self.successor.send_with(&Message::Offer(offer.into()), &descriptors).map_err(blame)?;

        let Message::Ready { pid } = self.successor.receive(READY_LIMIT).map_err(blame)? else {
            return Err(blame(Broken::out_of_turn()));
        };
        self.stands_by = true;
        let heritage = self.ask(EventLoop::stand_by)??;
        self.expect_carrying(&Message::Duty(heritage.into())).map_err(blame)?;

        let start = Instant::now();
        let mut received = self.ask(EventLoop::received)?;
        loop {
            self.successor.expect_silence(QUIET).map_err(blame)?;
            let before = std::mem::replace(&mut received, self.ask(EventLoop::received)?);
            if received == before || start.elapsed() > STRAGGLER_LIMIT {
                return self.expect_carrying(&Message::Parting {}).map(|()| pid).map_err(blame);
            }
        }
    }

    /// The answer comes from the thread that carries the successor's traffic.
    fn expect_carrying(&self, prompt: &Message) -> Result<(), Broken> {
        self.successor.send(prompt)?;
        match self.successor.receive(CARRYING_LIMIT)? {
            Message::Carrying {} => Ok(()),
            _ => Err(Broken::out_of_turn()),
        }
    }

    fn withdraw(self, why: &anyhow::Error) {
        let Self { successor, mailbox, stands_by } = self;
        if stands_by {
            mailbox.call(|driver| driver.take_duty(None));
        }
        if successor.refuse(why) && stands_by {
            // A successor that hangs may yet wake and announce itself, before it reads the refusal.
            spawn("successor", "peers may follow it", move || {
                while successor.receive_with(None).is_ok() {}
                mailbox.call(EventLoop::announce);
            });
        }
    }

    fn ask<T: Send + 'static>(&self, step: fn(&mut EventLoop) -> T) -> anyhow::Result<T> {
        self.mailbox.ask(step).context(
            "the running driver is too busy to hand over, or hangs; try again, or restart it",
        )
    }
}

impl Departure {
    /// Leaves all to the successor. Returns an anchor if this process must stay for its sake.
    pub fn take_leave(self, farewell: Farewell, supervisor: &mut Supervisor) -> Option<Anchor> {
        let needs_lifeline = self.starter.is_some() && !supervisor.is_present();
        match self.starter {
            Some(starter) => {
                starter.dismiss();
                supervisor.hand_to(self.pid);
            }
            None => anchor::report_success(),
        }
        // Without descriptors for a lifeline, the successor runs on alone.
        let (lifeline, anchor) = needs_lifeline.then(anchor::pass_on).and_then(Result::ok).unzip();
        let lifeline = lifeline.iter().map(|it| (Descriptor::Lifeline, it.as_fd()));
        let client = self.client.iter().map(|it| (Descriptor::Client, it.as_fd()));
        let descriptors: Vec<_> = lifeline.chain(client).collect();
        // A successor that is not there to hear has ended, and that is reported where it ended.
        let _ = self.successor.send_with(&Message::Farewell(farewell.into()), &descriptors);
        anchor.flatten()
    }
}
