//! The running driver's control socket: who may ask for a takeover or a reload, one at a time.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{SocketFlags, accept_with};
use rustix::process::{Uid, geteuid};

use super::channel::{Broken, Channel};
use super::message::Message;
use super::predecessor::{Departure, hand_over};
use super::renewal::Renewal;
use super::starter::Starter;
use crate::credentials::peer_user;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::control::sockets::{Servers, Sockets};

/// How long a caller may take to say what it wants, or a launched successor to read its file.
const WISH_LIMIT: Duration = Duration::from_secs(10);
/// The pause after each caller, which bounds what a flood of strangers costs.
const REST: Duration = Duration::from_millis(1);

pub struct Door {
    pub sockets: Arc<Sockets>,
    /// `None` without a configuration file.
    pub starter: Option<Starter>,
    /// Who started this process. With `--user` that is not who it is now.
    pub owner: Uid,
    /// `None` if a reload would bring no privilege.
    pub renewal: Option<Renewal>,
    pub mailbox: &'static Mailbox,
}

impl Door {
    /// Returns once the driver has a successor, and has been told to depart.
    pub fn keep(mut self, servers: Servers) {
        let departure = loop {
            self.wait();
            match self.renew().or_else(|| self.answer()) {
                Some(Ok(departure)) => break departure,
                Some(Err(error)) => log::warn!("this driver carries on as it was: {error:#}"),
                None => thread::sleep(REST),
            }
        };
        servers.retire();
        self.mailbox.call(|driver| driver.depart(departure));
    }

    fn wait(&mut self) {
        let due = self.renewal.as_ref().and_then(|it| it.due_in(Instant::now()));
        let need = self.renewal.iter().map(|it| PollFd::new(it, PollFlags::IN));
        let callers = self.sockets.control().map(|it| PollFd::from_borrowed_fd(it, PollFlags::IN));
        let mut watched: Vec<_> = need.chain(callers).collect();
        // After an interruption or any other failure, there is just nothing to do.
        let _ = poll(&mut watched, due.and_then(|due| Timespec::try_from(due).ok()).as_ref());
        let is_first_ready = watched.first().is_some_and(|it| !it.revents().is_empty());
        if let Some(renewal) = self.renewal.as_mut().filter(|_| is_first_ready) {
            renewal.hear();
        }
    }

    /// Reloads with the file as it was, since nobody has asked for its changes to be applied.
    fn renew(&mut self) -> Option<anyhow::Result<Departure>> {
        let now = Instant::now();
        let renewal = self.renewal.as_mut().filter(|it| it.due_in(now) == Some(Duration::ZERO))?;
        if self.mailbox.ask(|driver| driver.needs_privilege()) == Some(false) {
            renewal.cancel();
            return None;
        }
        renewal.begin(now);
        log::info!("the port or the interface needs root again, so a new process takes over");
        Some(self.reload(false))
    }

    /// `None` if nobody has called who may.
    fn answer(&mut self) -> Option<anyhow::Result<Departure>> {
        let caller = accept_with(self.sockets.control()?, SocketFlags::CLOEXEC).ok()?;
        let (user, caller) = (peer_user(&caller).ok()?, Channel::new(caller));
        let is_owner = user.is_root() || user == self.owner;
        let refuse = || {
            caller.refuse(format_args!(
                "no permission to take over or reload this driver, which user {} started; run as \
                 that user, or as root",
                self.owner.as_raw()
            ));
            None
        };
        // A reload gives nothing away, so the account of `--user` may ask for that too.
        if !is_owner && user != geteuid() {
            return refuse();
        }
        match greet(&caller).ok()? {
            Message::Reload {} => Some(match self.reload(true) {
                Ok(departure) => Ok(Departure { client: Some(caller), ..departure }),
                Err(error) => {
                    caller.refuse(&error);
                    Err(error)
                }
            }),
            Message::TakeOver {} if is_owner => {
                Some(hand_over(caller, &self.sockets, 0, self.mailbox))
            }
            _ => refuse(),
        }
    }

    fn reload(&mut self, rereads: bool) -> anyhow::Result<Departure> {
        let starter = self.starter.as_ref().context(
            "this driver has no configuration file to read again; start it with --config and a \
             regular file, or give new options to `ipoib up --takeover`",
        )?;
        let renewals = self.renewal.as_ref().filter(|_| !rereads).map_or(0, Renewal::in_a_row);
        let attempt = || {
            let successor = starter.start(rereads)?;
            match greet(&successor).map_err(|broken| broken.blame("the new driver"))? {
                Message::TakeOver {} => hand_over(successor, &self.sockets, renewals, self.mailbox),
                _ => bail!(Broken::out_of_turn().blame("the new driver")),
            }
        };
        let departure = attempt().inspect_err(|_| starter.abandon())?;
        Ok(Departure { starter: self.starter.take(), ..departure })
    }
}

/// Returns what the other end wants.
fn greet(channel: &Channel) -> Result<Message, Broken> {
    // After a failure to send, what is left to read says more.
    let _ = channel.send(&Message::Hello {});
    channel.receive(WISH_LIMIT)
}
