//! How other threads and signal handlers reach the thread that runs the link. It never waits for them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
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

/// Its descriptor becomes readable with each command, and with the request to stop.
pub struct Mailbox {
    sender: Sender<Command>,
    receiver: Receiver<Command>,
    doorbell: OwnedFd,
    stopping: AtomicBool,
}

impl Mailbox {
    /// It is never freed, since signal handlers and threads use it until the process ends.
    pub fn create() -> io::Result<&'static Self> {
        let doorbell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let (sender, receiver) = crossbeam_channel::bounded(QUEUE_LEN);
        Ok(Box::leak(Box::new(Self { sender, receiver, doorbell, stopping: false.into() })))
    }

    /// Waits while the queue is full.
    pub fn send(&self, command: Command) {
        // It cannot fail while the receiver lives.
        let _ = self.sender.send(command);
        self.ring();
    }

    pub fn ask_for_snapshot(&self) -> Option<Snapshot> {
        let (sender, answer) = crossbeam_channel::bounded(1);
        self.send(Command::Snapshot(sender));
        answer.recv_timeout(ANSWER_TIMEOUT).ok()
    }

    /// The commands that are waiting now, so that a busy sender cannot hold the link's thread.
    pub fn commands(&self) -> impl Iterator<Item = Command> {
        self.receiver.try_iter().take(self.receiver.len())
    }

    /// May be called from a signal handler.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    fn ring(&self) {
        // It fails only when the count is at its maximum, and so is readable already.
        let _ = rustix::io::write(&self.doorbell, &1u64.to_ne_bytes());
    }

    /// Makes the descriptor unreadable until the next command.
    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.doorbell, &mut [0; 8]);
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
