//! The task that polls the interface.

use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use ipoib_netstack::{Error, ErrorKind};
use tokio::io::unix::AsyncFd;
use tokio::time::{Sleep, sleep};

use super::Shared;

/// The sockets' own deadlines are not exact, and are looked at this often.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// Nothing wakes the task when the link's last send has completed.
const SETTLING_SLEEP: Duration = Duration::from_millis(10);

pub(super) struct Driver {
    shared: Shared,
    descriptor: AsyncFd<OwnedFd>,
    timer: Pin<Box<Sleep>>,
}

impl Driver {
    pub fn new(shared: Shared, descriptor: AsyncFd<OwnedFd>) -> Self {
        Self { shared, descriptor, timer: Box::pin(sleep(Duration::ZERO)) }
    }
}

impl Future for Driver {
    type Output = ();

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        let Self { shared, descriptor, timer } = self.get_mut();
        // Readiness is cleared before the turn, so that what arrives during it wakes the task.
        loop {
            match descriptor.poll_read_ready(context) {
                Poll::Ready(Ok(mut guard)) => guard.clear_ready(),
                // The runtime is shutting down.
                Poll::Ready(Err(_)) => return Poll::Ready(()),
                Poll::Pending => break,
            }
        }
        let state = &mut *shared.lock();
        let has_woken = state.turn();
        if state.is_finished() {
            return Poll::Ready(());
        }
        state.driver = Some(context.waker().clone());
        let now = Instant::now();
        // A task that was woken is about to give the stack more work.
        let deadline = if has_woken { Some(now) } else { state.interface.arm(&state.sockets) };
        let longest = if state.remains.is_settling() { SETTLING_SLEEP } else { LONGEST_SLEEP };
        let deadline = deadline.into_iter().fold(now + longest, Instant::min);
        let is_due = deadline <= Instant::now() || {
            // A timer that fires early costs one turn, and resetting it costs more.
            if timer.is_elapsed() || deadline < timer.deadline().into_std() {
                timer.as_mut().reset(deadline.into());
            }
            timer.as_mut().poll(context).is_ready()
        };
        if is_due {
            context.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let cause = "the runtime of the stack's task has shut down";
        self.shared.lock().fail(Error::new(
            ErrorKind::Other,
            cause,
            "keep it for as long as the sockets",
        ));
    }
}
