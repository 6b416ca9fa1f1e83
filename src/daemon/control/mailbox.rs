//! How other threads and signal handlers reach the thread that runs the link. It never waits for them.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};

use super::snapshot::Snapshot;
use crate::daemon::event_loop::EventLoop;
use crate::daemon::host::HostView;
use crate::daemon::process::threads::Doorbell;

const QUEUE_LEN: usize = 8;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(3);

pub enum Command {
    Call(Box<dyn FnOnce(&mut EventLoop) + Send>),
    HostChanged(Arc<HostView>),
    /// Whether anything else may be listening to groups on the port.
    PortIsShared(bool),
}

/// Its descriptor becomes readable with each command, and with the request to stop.
pub struct Mailbox {
    sender: Sender<Command>,
    receiver: Receiver<Command>,
    doorbell: Doorbell,
    stopping: AtomicBool,
}

impl Mailbox {
    /// It is never freed, since signal handlers and threads use it until the process ends.
    pub fn create() -> io::Result<&'static Self> {
        let doorbell = Doorbell::new()?;
        let (sender, receiver) = crossbeam_channel::bounded(QUEUE_LEN);
        Ok(Box::leak(Box::new(Self { sender, receiver, doorbell, stopping: false.into() })))
    }

    /// Waits while the queue is full.
    pub fn send(&self, command: Command) {
        // It cannot fail while the receiver lives.
        let _ = self.sender.send(command);
        self.doorbell.ring();
    }

    /// Has the link's thread do `work` between two turns.
    pub fn call(&self, work: impl FnOnce(&mut EventLoop) + Send + 'static) {
        self.send(Command::Call(Box::new(work)));
    }

    /// As [`Mailbox::call`], and waits for the result. `None` if that takes too long, though the
    /// work may still be done.
    pub fn ask<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut EventLoop) -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, answer) = crossbeam_channel::bounded(1);
        // It fails only if we have stopped waiting.
        self.call(move |driver| drop(sender.try_send(work(driver))));
        answer.recv_timeout(ANSWER_TIMEOUT).ok()
    }

    pub fn ask_for_snapshot(&self) -> Option<Snapshot> {
        let mut snapshot = self.ask(EventLoop::snapshot)?;
        // These may take a firmware command, and so are read by the thread that asks.
        snapshot.link.adapter_counters.extend(snapshot.device.port_wide_counters());
        Some(snapshot)
    }

    /// The commands that are waiting now, so that a busy sender cannot hold the link's thread.
    pub fn commands(&self) -> impl Iterator<Item = Command> {
        self.receiver.try_iter().take(self.receiver.len())
    }

    /// May be called from a signal handler.
    pub fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        self.doorbell.ring();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// Makes the descriptor unreadable until the next command.
    pub fn silence(&self) {
        self.doorbell.silence();
    }
}

impl AsFd for Mailbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.doorbell.as_fd()
    }
}
