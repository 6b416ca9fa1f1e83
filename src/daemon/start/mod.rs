//! The two ways to start: alone, or beside a driver that is to hand over.
//!
//! Both do what needs privileges, give them up, and only then start other threads.

mod alone;
mod beside;

use std::sync::Arc;
use std::{fmt, io};

use rustix::process::{Uid, geteuid};

pub use self::alone::alone;
pub use self::beside::beside;
use super::Launch;
use super::control::mailbox::Mailbox;
use super::control::sockets::Sockets;
use super::event_loop::EventLoop;
use super::frontend::{GuestPort, Guests};
use super::handover::starter::Starter;
use super::handover::{Door, Renewal};
use super::process::stderr;
use super::process::threads::{Doorbell, spawn};
use super::process::user::Account;
use super::settings::Settings;
use crate::os_error::in_full;

/// A start that would fail again, until someone changes the settings or the host.
#[derive(Debug)]
pub struct FailedStart(anyhow::Error);

impl fmt::Display for FailedStart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&in_full(&self.0))
    }
}

impl std::error::Error for FailedStart {}

/// `earlier` are the sockets of the driver that this one takes over from.
#[cfg(feature = "vhost-user")]
fn open_guests(
    settings: &Settings,
    earlier: &[GuestPort],
) -> anyhow::Result<Option<Box<dyn Guests>>> {
    (!settings.vhost_user.is_empty()).then(|| super::vhost::open(settings, earlier)).transpose()
}

#[cfg(not(feature = "vhost-user"))]
fn open_guests(settings: &Settings, _: &[GuestPort]) -> anyhow::Result<Option<Box<dyn Guests>>> {
    // A takeover may have added sockets to the settings.
    settings.check(None)?;
    Ok(None)
}

/// Who the driver is to become, and its way back to what it is now.
struct Privileges {
    account: Option<Account>,
    owner: Uid,
    starter: Option<Starter>,
    /// The driver rings it for a reload, when it needs what it has given up.
    need: Option<Arc<Doorbell>>,
}

impl Privileges {
    fn new(Launch { settings, file }: &Launch) -> anyhow::Result<Self> {
        let account = settings.user.as_deref().map(Account::find).transpose()?;
        let warn = |error: &anyhow::Error| {
            log::warn!(
                "`ipoib reload` will not work: {error:#}; raise the limit of tasks (ulimit -u, or \
                 TasksMax=) and restart"
            );
        };
        let starter = file.clone().and_then(|file| Starter::spawn(file).inspect_err(warn).ok());
        let can_renew = account.is_some() && starter.is_some();
        let need = can_renew.then(|| io::Result::Ok(Doorbell::new()?.into())).transpose()?;
        Ok(Self { account, owner: geteuid(), starter, need })
    }

    /// Finds out whether [`Privileges::give_up`] can work.
    fn check(&self) -> anyhow::Result<()> {
        self.account.as_ref().map_or(Ok(()), Account::check)
    }

    /// Also starts the threads that had to wait for that.
    fn give_up(&self, driver: &mut EventLoop) -> anyhow::Result<()> {
        self.account.as_ref().map(Account::assume).transpose()?;
        stderr::start_thread();
        driver.start_monitor(self.need.clone());
        Ok(())
    }

    /// Serves the sockets. `renewals` is how many reloads for want of root have come in a row.
    fn open_doors(self, sockets: Arc<Sockets>, renewals: u32, mailbox: &'static Mailbox) {
        let (servers, renewal) =
            (sockets.serve(mailbox), self.need.map(|it| Renewal::new(it, renewals)));
        let door = Door { sockets, starter: self.starter, owner: self.owner, renewal, mailbox };
        spawn("control", "takeovers and reloads will not work", move || door.keep(servers));
    }
}
