//! The driver as a process: a link behind a TAP device, with what a service needs around it.

mod capture;
pub mod control;
pub mod event_loop;
mod frontend;
pub mod handover;
mod hints;
pub mod host;
mod monitor;
mod port;
pub mod process;
pub mod settings;
mod start;
#[cfg(feature = "vhost-user")]
mod vhost;

use self::control::mailbox::Mailbox;
use self::event_loop::EventLoop;
pub use self::frontend::{Tap, check_host, check_name, find_bridge};
use self::handover::{Takeover, anchor};
use self::process::stderr;
use self::settings::Settings;
pub use self::start::FailedStart;

/// What `ipoib up` was given.
pub struct Launch {
    pub settings: Settings,
    /// The text of the configuration file, if a reload can read that again.
    pub file: Option<String>,
}

/// Carries traffic until it is asked to stop, or has a successor.
pub fn run(
    launch: Launch,
    takeover: Option<&Takeover>,
    mailbox: &'static Mailbox,
) -> anyhow::Result<()> {
    stderr::stop_waiting();
    let asks_about_port = launch.settings.leave_groups.is_none();
    let driver = match takeover {
        Some(takeover) => Some(start::beside(takeover, launch, mailbox)?),
        None => start::alone(launch, mailbox)?,
    };
    driver.map_or(Ok(()), |driver| carry(driver, asks_about_port, mailbox))
}

fn carry(
    mut driver: EventLoop,
    asks_about_port: bool,
    mailbox: &'static Mailbox,
) -> anyhow::Result<()> {
    if asks_about_port {
        port::watch_users(driver.runtime(), mailbox);
    }
    let outcome = match driver.run() {
        Ok(Some(departure)) => {
            return driver.take_leave(departure).map_or(Ok(()), |anchor| anchor.wait(mailbox));
        }
        outcome => outcome,
    };
    driver.let_go_of_interface();
    // After a failure too, since dropping the driver leaves the groups.
    if asks_about_port {
        let is_shared = port::is_shared(driver.runtime());
        driver.runtime().set_leaves_groups(!is_shared);
    }
    outcome?;
    driver.finish();
    anchor::report_success();
    Ok(())
}
