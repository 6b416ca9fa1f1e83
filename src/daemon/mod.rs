//! The driver as a process: a link behind a TAP device, with what a service needs around it.

mod capture;
pub mod control;
pub mod event_loop;
mod frontend;
pub mod host;
mod monitor;
mod port;
pub mod process;
pub mod settings;

use self::capture::PendingCapture;
use self::control::mailbox::Mailbox;
use self::control::{endpoint, metrics};
use self::event_loop::EventLoop;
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
    let mut supervisor = Supervisor::from_environment();
    frontend::check_host(settings)?;
    let Some(runtime) = port::open(settings, mailbox, &mut supervisor)? else { return Ok(()) };
    let mut driver = EventLoop::open(settings, runtime, mailbox, supervisor)?;
    let metrics = settings.metrics.map(metrics::listen).transpose()?;
    let status = endpoint::publish(driver.interface())
        .inspect_err(|error| log::warn!("`ipoib status` will not work: {error:#}"));
    let create = |path| PendingCapture::create(path, driver.runtime());
    let mut capture = settings.capture.clone().map(create).transpose()?;

    // The MTU is known only after the join, and setting it takes a privilege.
    driver.wait_for_joins()?;
    capture.as_mut().map(PendingCapture::make_room).transpose()?;
    if let Some(account) = account {
        account.assume()?;
    }

    stderr::start_thread();
    if let Some(capture) = capture {
        driver.record(capture.start()?);
    }
    driver.start_monitor();
    if let Ok(listener) = status {
        spawn("status", "`ipoib status` will not work", move || endpoint::serve(listener, mailbox));
    }
    if let Some(listener) = metrics {
        spawn("metrics", "no metrics are served", move || metrics::serve(listener, mailbox));
    }
    let asks_about_port = settings.leave_groups.is_none();
    if asks_about_port {
        port::watch_users(driver.runtime(), mailbox);
    }
    let outcome = driver.run();
    // After a failure too, since dropping the driver leaves the groups.
    if asks_about_port {
        let is_shared = driver.runtime().device().is_shared();
        driver.runtime().set_leaves_groups(!is_shared);
    }
    outcome.map(|()| driver.finish())
}
