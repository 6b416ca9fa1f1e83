//! How other threads reach the one that runs the link. It never waits for them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use rustix::event::{EventfdFlags, eventfd};

use super::snapshot::Snapshot;
use crate::daemon::host::HostView;

const QUEUE_LEN: usize = 8;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

pub enum Command {
    Snapshot(Sender<Snapshot>),
    HostChanged(HostView),
}

/// Wakes the link's thread. It may be used from a signal handler.
pub struct Doorbell {
    event: OwnedFd,
    stopping: AtomicBool,
}

impl Doorbell {
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    fn ring(&self) {
        // It fails only when the count is at its maximum, and so is readable already.
        let _ = rustix::io::write(&self.event, &1u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable until the next ring.
    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.event, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

/// The end that the link's thread holds.
pub struct Inbox {
    pub commands: Receiver<Command>,
    pub doorbell: Arc<Doorbell>,
}

/// The end that other threads hold.
#[derive(Clone)]
pub struct Remote {
    commands: Sender<Command>,
    pub doorbell: Arc<Doorbell>,
}

pub fn channel() -> io::Result<(Remote, Inbox)> {
    let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
    let doorbell = Arc::new(Doorbell { event, stopping: AtomicBool::new(false) });
    let (sender, commands) = crossbeam_channel::bounded(QUEUE_LEN);
    Ok((Remote { commands: sender, doorbell: doorbell.clone() }, Inbox { commands, doorbell }))
}

impl Remote {
    /// False once the link has stopped.
    pub fn send(&self, command: Command) -> bool {
        let sent = self.commands.send(command).is_ok();
        self.doorbell.ring();
        sent
    }

    pub fn snapshot(&self) -> Option<Snapshot> {
        let (sender, answer) = crossbeam_channel::bounded(1);
        self.send(Command::Snapshot(sender));
        answer.recv_timeout(ANSWER_TIMEOUT).ok()
    }
}
