//! The driver as a process: a link behind a TAP device, with what a service needs around it.

mod capture;
pub mod control;
pub mod event_loop;
mod frontend;
pub mod host;
pub mod process;
pub mod settings;

use std::thread;

use anyhow::Context;

use self::capture::PendingCapture;
use self::control::channel::{Command, Inbox, Remote};
use self::control::endpoint::StatusEndpoint;
use self::control::metrics::MetricsEndpoint;
use self::event_loop::Driver;
use self::host::Monitor;
use self::process::systemd::Supervisor;
use self::process::user::Account;
use self::settings::Options;

pub fn run(options: &Options, remote: Remote, inbox: Inbox) -> anyhow::Result<()> {
    let account = options.user.as_deref().map(Account::find).transpose()?;

    let mut driver = Driver::open(options, inbox, Supervisor::from_environment())?;
    let metrics = options.metrics.map(MetricsEndpoint::bind).transpose()?;
    let status = StatusEndpoint::publish(driver.interface())
        .inspect_err(|error| log::warn!("`ipoib status` will not work: {error:#}"));
    let monitor = Monitor::new(driver.interface()).context("cannot watch the interface")?;

    let create = |path| PendingCapture::create(path, driver.runtime().link_mut());
    let mut capture = options.capture.clone().map(create).transpose()?;
    if let Some(capture) = capture.take_if(|_| account.is_none()) {
        driver.record(capture.start()?);
    }

    // The MTU is known only after the join, and setting it takes a privilege.
    driver.settle()?;
    driver.follow_host(monitor.view().context("cannot read the interface's settings")?);
    if let Some(account) = account {
        account.assume()?;
    }

    if let Some(capture) = capture {
        driver.record(capture.start()?);
    }
    spawn("monitor", &remote, |remote| follow_host(monitor, &remote))?;
    if let Ok(status) = status {
        spawn("status", &remote, |remote| status.serve(&remote))?;
    }
    if let Some(metrics) = metrics {
        spawn("metrics", &remote, |remote| metrics.serve(&remote))?;
    }
    driver.run()?;
    log::info!("{}: stopped", options.name());
    Ok(())
}

/// The threads end with the process.
fn spawn(
    name: &str,
    remote: &Remote,
    work: impl FnOnce(Remote) + Send + 'static,
) -> anyhow::Result<()> {
    let remote = remote.clone();
    thread::Builder::new().name(name.into()).spawn(|| work(remote)).map(drop).with_context(|| {
        format!("cannot start the {name} thread (is the limit of processes, ulimit -u, too low?)")
    })
}

fn follow_host(mut monitor: Monitor, remote: &Remote) {
    let mut follow = || -> std::io::Result<()> {
        monitor.wait()?;
        while remote.send(Command::HostChanged(monitor.view()?)) {
            monitor.wait()?;
        }
        Ok(())
    };
    if let Err(error) = follow() {
        log::warn!("cannot watch the interface: {error}; new addresses will not be announced");
    }
}
