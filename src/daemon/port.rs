//! The port as the driver meets it: not ready yet, or shared with others.

use std::thread;
use std::time::{Duration, Instant};

use ipoib_netstack::ErrorKind;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::control::mailbox::{Command, Mailbox};
use super::process::systemd::Supervisor;
use super::process::threads::spawn;
use super::settings::Settings;
use crate::runtime::Runtime;

const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How often the kernel is asked who else uses the port.
const USERS_INTERVAL: Duration = Duration::from_secs(5);
/// The pause after asking is at least this many times as long as the asking.
const USERS_PAUSE_FACTOR: u32 = 20;

/// Opens the port, and waits for one that is not ready. `None` if asked to stop meanwhile.
pub fn open(
    settings: &Settings,
    mailbox: &Mailbox,
    supervisor: &mut Supervisor,
) -> anyhow::Result<Option<Runtime>> {
    let (name, device) = (settings.name(), settings.device.clone().unwrap_or_default());
    let mut is_waiting = false;
    while !mailbox.is_stopping() {
        let error = match Runtime::open(&device, settings.port_options(), settings.link_config()) {
            Ok(runtime) => return Ok(Some(runtime)),
            Err(error) => error,
        };
        match error.kind() {
            ErrorKind::NotReady if !is_waiting => {
                is_waiting = true;
                log::warn!("{name} is waiting: {error}");
                // Like a missing subnet manager, this must not hold up the boot.
                supervisor.notify("STATUS", &format!("{name} is waiting: {error}"));
                supervisor.notify("READY", "1");
            }
            // A virtual function takes its GUID only when it is bound to its driver again.
            ErrorKind::NotReady | ErrorKind::NotFound | ErrorKind::AdapterGone if is_waiting => {}
            _ => return Err(error.into()),
        }
        // A failure only shortens the pause.
        let _ = poll(&mut [PollFd::new(mailbox, PollFlags::IN)], Some(&RETRY_INTERVAL));
        supervisor.retry();
    }
    Ok(None)
}

/// Has the link leave unused groups for as long as that cuts off nobody else.
pub fn watch_users(runtime: &mut Runtime, mailbox: &'static Mailbox) {
    let device = runtime.device().clone();
    if device.is_soft() {
        return runtime.set_leaves_groups(true);
    }
    spawn("port", "unused groups are not left", move || {
        loop {
            let start = Instant::now();
            let is_shared = device.is_shared();
            let pause = USERS_INTERVAL.max(start.elapsed() * USERS_PAUSE_FACTOR);
            // An answer that is not renewed soon is too stale to act on.
            mailbox.send(Command::PortIsShared(is_shared || pause > USERS_INTERVAL));
            thread::sleep(pause);
        }
    });
}
