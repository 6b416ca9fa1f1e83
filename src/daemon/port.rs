//! The port as the driver meets it: not ready yet, or shared with others.

use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use ipoib_netstack::ErrorKind;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::control::mailbox::{Command, Mailbox};
use super::host::Notifications;
use super::process::systemd::Supervisor;
use super::process::threads::spawn;
use super::settings::Settings;
use crate::runtime::Runtime;

const RETRY_INTERVAL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// How long the kernel's answer to who else uses the port is trusted.
const USERS_INTERVAL: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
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
        let tell = |is_shared| mailbox.send(Command::PortIsShared(is_shared));
        loop {
            // Opened first, so that it hears of all that the answer misses.
            match Notifications::open(&[libc::RTNLGRP_LINK]) {
                Ok(interfaces) => ask_once(|| device.is_shared(), interfaces, USERS_INTERVAL, tell),
                Err(_) => _ = poll(&mut [], Some(&USERS_INTERVAL)),
            }
        }
    });
}

/// Tells the answer, and takes it back after `life`, or once `interfaces` has news: the kernel's own
/// interface may just have come up, and would never notice that it has lost a group.
fn ask_once(
    is_shared: impl Fn() -> bool,
    interfaces: impl AsFd,
    life: Timespec,
    tell: impl Fn(bool),
) {
    let start = Instant::now();
    tell(is_shared());
    let next = Instant::now() + start.elapsed() * USERS_PAUSE_FACTOR;
    // A failure only shortens the answer's life.
    let _ = poll(&mut [PollFd::new(&interfaces, PollFlags::IN)], Some(&life));
    tell(true);
    thread::sleep(next - Instant::now());
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::daemon::process::threads::Doorbell;

    #[test]
    fn the_port_counts_as_shared_from_a_change_of_an_interface_until_the_next_answer() {
        let (interfaces, told) = (Doorbell::new().unwrap(), RefCell::new(Vec::new()));
        interfaces.ring();
        let for_ever = Timespec { tv_sec: i32::MAX.into(), tv_nsec: 0 };
        ask_once(|| false, &interfaces, for_ever, |is_shared| told.borrow_mut().push(is_shared));
        assert_eq!(told.take(), [false, true]);
    }
}
