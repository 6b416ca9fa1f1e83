//! The threads that wait, so that the one that carries traffic need not.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, thread};

use rustix::event::{EventfdFlags, eventfd};

/// Starts a thread that ends with the process. If it cannot, warns of the `loss` and returns false.
pub fn spawn(name: &str, loss: &str, work: impl FnOnce() + Send + 'static) -> bool {
    let spawned = thread::Builder::new().name(name.into()).spawn(work);
    let warn = |error: &_| {
        log::warn!(
            "cannot start the {name} thread: {error}, so {loss}; raise the limit of tasks \
             (ulimit -u, or TasksMax=) and restart"
        );
    };
    spawned.inspect_err(warn).is_ok()
}

/// Wakes a thread from `poll`. It is readable from a ring until it is silenced, and never waits.
pub struct Doorbell(OwnedFd);

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        Ok(Self(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?))
    }

    /// May be called from a signal handler.
    pub fn ring(&self) {
        // It fails only when the count is at its maximum, and so is readable already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only when it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
