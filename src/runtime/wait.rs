//! The one way to sleep.

use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use ipoib_netstack::{Error, ErrorKind};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::Runtime;

/// The descriptors of one sleep, the runtime's own included.
const MOST_WATCHED: usize = 5;

impl Runtime {
    /// Asks the adapter for a wake-up, and returns how long the caller may sleep without one: zero
    /// if there is work already, and `None` for no limit.
    pub fn arm(&mut self) -> Option<Duration> {
        let now = self.now();
        let for_active = self.active.arm(now, &self.clock);
        if self.spares.is_empty() || for_active == Some(Duration::ZERO) {
            return for_active;
        }
        let spares = self.spares.iter_mut().filter_map(|spare| spare.arm(now, &self.clock));
        spares.min().into_iter().chain(for_active).chain(self.next_tending()).min()
    }

    /// Sleeps until the armed link or one of `others` is ready, a signal arrives, or `timeout` has
    /// passed. Returns the events of `others`, or `None` if a timeout of zero left them unchecked.
    /// A manual clock is moved on instead.
    pub fn sleep<const N: usize>(
        &self,
        others: [PollFd<'_>; N],
        timeout: Option<Duration>,
    ) -> Result<Option<[PollFlags; N]>, Error> {
        const { assert!(N < MOST_WATCHED) };
        if timeout == Some(Duration::ZERO) {
            return Ok(None);
        }
        #[cfg(feature = "testing")]
        if let super::Clock::Manual(subnet) = &self.clock {
            subnet.step(timeout);
            return Ok(None);
        }
        let own = PollFd::new(&self.epoll, PollFlags::IN);
        let mut watched: [_; MOST_WATCHED] =
            std::array::from_fn(|index| others.get(index).unwrap_or(&own).clone());
        Self::sleep_on(&mut watched[..=N], timeout)?;
        Ok(Some(std::array::from_fn(|index| watched[index].revents())))
    }

    /// As [`Runtime::sleep`], for a caller that has put the runtime's descriptor among `watched`.
    pub(crate) fn sleep_on(
        watched: &mut [PollFd<'_>],
        timeout: Option<Duration>,
    ) -> Result<(), Error> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match rustix::event::poll(watched, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(errno) => Err(Error::new(
                ErrorKind::Other,
                format!("cannot wait for the link: {errno}"),
                "check the process's limits on memory and open files",
            )
            .with_source(std::io::Error::from(errno))),
        }
    }

    /// Polls and sleeps until `is_done`, or returns false after `limit`. `others` also end a sleep.
    /// A frame that has arrived prevents sleep until `is_done` takes it.
    pub fn run_until<const N: usize, E: From<Error>>(
        &mut self,
        others: [PollFd<'_>; N],
        limit: Duration,
        mut is_done: impl FnMut(&mut Self) -> Result<bool, E>,
    ) -> Result<bool, E> {
        let end = self.now() + limit.into();
        loop {
            self.poll();
            if is_done(self)? {
                return Ok(true);
            }
            let left = self.clock.until(end);
            if left.is_zero() {
                return Ok(false);
            }
            let timeout = self.arm().map_or(left, |timeout| timeout.min(left));
            self.sleep(others.clone(), Some(timeout))?;
        }
    }
}

/// Readable after [`Runtime::arm`] when there is work. It is the same descriptor for ever.
impl AsFd for Runtime {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
