//! The port as the driver meets it: its own, shared with others, or a predecessor's.

mod predecessor;

use std::os::fd::AsFd;
use std::thread;
use std::time::Instant;

use ipoib_netstack::ErrorKind;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Resource, geteuid, getrlimit};

pub use self::predecessor::Predecessor;
use super::control::mailbox::{Command, Mailbox};
use super::host::Notifications;
use super::process::threads::spawn;
use super::settings::Settings;
use crate::port::DeviceName;
use crate::runtime::{Plan, Runtime, Unopened};

/// How long the kernel's answer to who else uses the port is trusted.
const USERS_INTERVAL: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
/// The pause after asking is at least this many times as long as the asking.
const USERS_PAUSE_FACTOR: u32 = 20;
/// Room for the larger pools, twice over, and for the guests' queue pairs.
const AMPLE_LOCKED_MEMORY: u64 = 64 << 20;

pub fn open(settings: &Settings) -> Result<Runtime, Unopened> {
    follow(settings, || Plan::new(&settings.devices()))
}

/// Opens the ports while `predecessor` has its own, and stands by. It never waits.
pub fn open_beside(settings: &Settings, predecessor: &Predecessor) -> anyhow::Result<Runtime> {
    follow(settings, || predecessor.plan(&settings.devices(), &settings.port_options()))
        .map_err(|why| why.into_error().into())
}

/// The usual limit on locked memory, 8 MiB, has room only for the smaller pools. It spares a root
/// that has CAP_IPC_LOCK, which only an attempt can show.
fn follow(settings: &Settings, plan: impl Fn() -> Plan) -> Result<Runtime, Unopened> {
    let open = |config| Runtime::follow(plan(), &settings.port_options(), config);
    let may_fit = getrlimit(Resource::Memlock).current.is_none_or(|it| it >= AMPLE_LOCKED_MEMORY)
        || geteuid().is_root() && settings.user.is_none();
    match settings.ample_link_config().filter(|_| may_fit).map(open) {
        Some(Err(Unopened::Refused(error))) if error.kind() == ErrorKind::Memory => {
            open(settings.link_config()).inspect(|_| {
                log::warn!("the receive pool is small, so bursts may be lost: {error}");
            })
        }
        Some(opened) => opened,
        None => open(settings.link_config()),
    }
}

/// Whether anything but this process may be listening to groups on any of the ports.
pub fn is_shared(runtime: &Runtime) -> bool {
    runtime.ports().iter().any(|port| port.device.is_shared())
}

/// Has the link leave unused groups for as long as that cuts off nobody else.
pub fn watch_users(runtime: &mut Runtime, mailbox: &'static Mailbox) {
    let devices: Vec<_> = runtime.ports().into_iter().map(|port| port.device).collect();
    if devices.iter().all(DeviceName::is_soft) {
        return runtime.set_leaves_groups(true);
    }
    spawn("port", "unused groups are not left", move || {
        let tell = |is_shared| mailbox.send(Command::PortIsShared(is_shared));
        let is_shared = || devices.iter().any(DeviceName::is_shared);
        loop {
            // Opened first, so that it hears of all that the answer misses.
            match Notifications::open(&[libc::RTNLGRP_LINK]) {
                Ok(interfaces) => ask_once(is_shared, interfaces, USERS_INTERVAL, tell),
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
