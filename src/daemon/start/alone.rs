//! A start with no other driver running. One that has crashed may have left its interface and hints.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use ipoib_netstack::ErrorKind;
use rustix::event::{PollFd, PollFlags, poll};

use super::{FailedStart, Privileges, open_guests};
use crate::daemon::capture::PendingCapture;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::control::sockets::Sockets;
use crate::daemon::event_loop::EventLoop;
use crate::daemon::frontend::{self, Tap};
use crate::daemon::hints::Notebook;
use crate::daemon::host::HostInterface;
use crate::daemon::process::systemd::Supervisor;
use crate::daemon::settings::Settings;
use crate::daemon::{Launch, port};
use crate::runtime::{Runtime, Unopened};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// `None` if it was asked to stop meanwhile.
pub fn alone(launch: Launch, mailbox: &'static Mailbox) -> anyhow::Result<Option<EventLoop>> {
    let kept = Supervisor::kept_descriptor().and_then(frontend::reclaim);
    let started = start(&launch, kept.as_ref(), mailbox);
    if !matches!(started, Ok(Some(_))) {
        kept.iter().for_each(frontend::cut_carrier);
    }
    started.map_err(|error| if may_pass(&error) { error } else { FailedStart(error).into() })
}

/// An adapter that is being reset fails in many ways, none of which is the fault of the settings.
fn may_pass(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(ipoib_netstack::Error::kind);
    matches!(kind, Some(ErrorKind::AdapterGone | ErrorKind::Exhausted | ErrorKind::Other))
}

fn start(
    launch: &Launch,
    kept: Option<&OwnedFd>,
    mailbox: &'static Mailbox,
) -> anyhow::Result<Option<EventLoop>> {
    let (settings, privileges) = (&launch.settings, Privileges::new(launch)?);
    let mut supervisor = Supervisor::from_environment();
    let Some(runtime) = open_port(settings, kept, &mut supervisor, mailbox)? else {
        return Ok(None);
    };
    let guests = open_guests(settings, &[])?;
    let notebook = Notebook::open(&settings.name());
    let hints = notebook.as_ref().and_then(Notebook::read);
    let (mac, mtu) = (runtime.mac(), runtime.mtu());
    let (kept_tap, earlier) = (kept.map(OwnedFd::try_clone), hints.as_ref().map(|it| &it.setup));
    let tap = Tap::create(settings, mac, mtu, runtime.guid(), kept_tap.transpose()?, earlier)?;
    let sockets = Sockets::open(tap.interface(), settings.metrics, supervisor.is_present())?;
    let mut driver = EventLoop::new(settings, tap, runtime, mailbox, supervisor);
    driver.log_arrival();
    let create = |path| PendingCapture::create(path, None, driver.runtime());
    let capture = settings.capture.clone().map(create).transpose()?;

    // The MTU is known only after the join, and setting it takes a privilege.
    driver.wait_for_joins()?;
    let (capture, scribe) = capture.map(PendingCapture::make_room).transpose()?.unzip();
    capture.into_iter().for_each(|capture| driver.record(capture));
    driver.welcome(guests)?;
    privileges.give_up(&mut driver)?;

    scribe.into_iter().for_each(|scribe| scribe.start(true));
    if kept.is_none() {
        driver.deposit_interface();
    }
    driver.keep_hints(notebook, hints.map(|hints| hints.link));
    privileges.open_doors(Arc::new(sockets), 0, mailbox);
    Ok(Some(driver))
}

/// Waits for whatever may still come. `None` if asked to stop meanwhile.
fn open_port(
    settings: &Settings,
    kept: Option<&OwnedFd>,
    supervisor: &mut Supervisor,
    mailbox: &Mailbox,
) -> anyhow::Result<Option<Runtime>> {
    let mut reported = None;
    while !mailbox.is_stopping() {
        // At boot an adapter or a bridge may come late, but on a command line that is a mistake.
        let is_patient = supervisor.is_present() || reported.is_some();
        let lack = match try_port(settings, kept.is_some(), is_patient)? {
            Ok(runtime) => return Ok(Some(runtime)),
            Err(lack) => lack,
        };
        let news = format!("{} is waiting: {lack}", settings.name());
        if reported.as_ref() != Some(&news) {
            log::warn!("{news}");
            kept.into_iter().for_each(frontend::cut_carrier);
            // Like a missing subnet manager, this must not hold up the boot.
            supervisor.notify("STATUS", &news);
            supervisor.notify("READY", "1");
            reported = Some(news);
        }
        let pause = supervisor.retry().map_or(RETRY_INTERVAL, |due| due.min(RETRY_INTERVAL));
        // A failure only shortens the pause.
        let _ = poll(&mut [PollFd::new(mailbox, PollFlags::IN)], pause.try_into().ok().as_ref());
    }
    Ok(None)
}

/// The inner error is what is worth waiting for.
fn try_port(
    settings: &Settings,
    has_interface: bool,
    is_patient: bool,
) -> anyhow::Result<Result<Runtime, anyhow::Error>> {
    if !has_interface {
        frontend::check_name(settings)?;
    }
    if let Err(error) = frontend::find_bridge(settings) {
        let is_absent = |name| matches!(HostInterface::find(name), Ok(None));
        let may_come = is_patient && settings.bridge.as_ref().is_some_and(is_absent);
        return if may_come { Ok(Err(error)) } else { Err(error) };
    }
    match port::open(settings) {
        Ok(runtime) => Ok(Ok(runtime)),
        // A virtual function takes its GUID only when it has been unbound and bound again.
        Err(Unopened::Absent(error)) if is_patient || error.kind() == ErrorKind::NotReady => {
            Ok(Err(error.into()))
        }
        Err(unopened) => Err(unopened.into_error().into()),
    }
}
