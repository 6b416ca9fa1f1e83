//! The driver as a process: a link behind a TAP device, with what a service needs around it.

mod capture;
pub mod control;
pub mod event_loop;
mod frontend;
pub mod host;
pub mod process;
pub mod settings;

use anyhow::Context;

use self::capture::PendingCapture;
use self::control::mailbox::{Command, Mailbox};
use self::control::{endpoint, metrics};
use self::event_loop::EventLoop;
use self::host::Monitor;
use self::process::stderr;
use self::process::systemd::Supervisor;
use self::process::threads::spawn;
use self::process::user::Account;
use self::settings::Settings;

/// Does what needs privileges, gives them up, starts the other threads, and carries traffic until
/// it is asked to stop.
pub fn run(settings: &Settings, mailbox: &'static Mailbox) -> anyhow::Result<()> {
    stderr::stop_waiting();
    let account = settings.user.as_deref().map(Account::find).transpose()?;
    let mut driver = EventLoop::open(settings, mailbox, Supervisor::from_environment())?;
    let metrics = settings.metrics.map(metrics::listen).transpose()?;
    let status = endpoint::publish(driver.interface())
        .inspect_err(|error| log::warn!("`ipoib status` will not work: {error:#}"));
    let monitor = Monitor::new(driver.interface()).context("cannot watch the interface")?;

    let create = |path| PendingCapture::create(path, driver.runtime());
    let mut capture = settings.capture.clone().map(create).transpose()?;
    if let Some(capture) = capture.take_if(|_| account.is_none()) {
        driver.record(capture.start()?);
    }

    // The MTU is known only after the join, and setting it takes a privilege.
    driver.wait_for_joins()?;
    driver.follow_host(monitor.view().context("cannot read the interface's settings")?);
    if let Some(account) = account {
        account.assume()?;
    }

    stderr::start_thread();
    if let Some(capture) = capture {
        driver.record(capture.start()?);
    }
    spawn("monitor", "new addresses will not be announced", move || {
        let Err(error) = monitor.follow(|host| mailbox.send(Command::HostChanged(host)));
        log::warn!("cannot watch the interface: {error}; new addresses will not be announced");
    });
    if let Ok(listener) = status {
        spawn("status", "`ipoib status` will not work", move || endpoint::serve(listener, mailbox));
    }
    if let Some(listener) = metrics {
        spawn("metrics", "no metrics are served", move || metrics::serve(listener, mailbox));
    }
    driver.run()?;
    log::info!("{}: stopped", settings.name());
    Ok(())
}
