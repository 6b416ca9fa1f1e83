//! Keeps the first process alive over reloads, where no service manager can be told of the next.
//!
//! A shell, a container or a simple supervisor knows the driver by that process. So it stays, idle,
//! and a socket, the lifeline, ties it to the present driver: each ends when the other does.

use std::io::{self, Read, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::OnceLock;

use anyhow::ensure;
use rustix::event::{PollFd, PollFlags, poll};

use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::process::{signals, threads};

/// The driver's end. It closes only with the process.
static LIFELINE: OnceLock<UnixStream> = OnceLock::new();

/// The first process's end.
pub struct Anchor(UnixStream);

/// Stops this driver when the first process asks for that, or has gone.
pub(super) fn hold(lifeline: OwnedFd, mailbox: &'static Mailbox) {
    let mut lifeline = LIFELINE.get_or_init(|| lifeline.into());
    threads::spawn("anchor", "this driver outlives the first process", move || {
        let _ = io::copy(&mut lifeline, &mut io::sink());
        signals::request_stop(mailbox);
    });
}

/// The lifeline for a successor, and the anchor if this is the first process.
pub(super) fn pass_on() -> io::Result<(OwnedFd, Option<Anchor>)> {
    match LIFELINE.get() {
        Some(lifeline) => Ok((lifeline.try_clone()?.into(), None)),
        None => UnixStream::pair().map(|(near, far)| (far.into(), Some(Anchor(near)))),
    }
}

/// Makes the first process exit with status 0 once this one has ended.
pub fn report_success() {
    // It fails only if that process has gone.
    let _ = LIFELINE.get().map(|mut lifeline| lifeline.write_all(b"0"));
}

impl Anchor {
    /// Returns when the last driver has ended, and passes a request to stop on to it.
    pub fn wait(mut self, mailbox: &Mailbox) -> anyhow::Result<()> {
        // In a container, the drivers that have handed over become this process's children.
        signals::reap_children();
        loop {
            mailbox.silence();
            if mailbox.is_stopping() {
                self.0.shutdown(Shutdown::Write)?;
                break;
            }
            let mut watched =
                [PollFd::new(&self.0, PollFlags::IN), PollFd::new(mailbox, PollFlags::IN)];
            if poll(&mut watched, None).is_ok() && !watched[0].revents().is_empty() {
                break;
            }
        }
        let mut report = Vec::new();
        self.0.read_to_end(&mut report)?;
        ensure!(
            !report.is_empty() || mailbox.is_stopping(),
            "the reloaded driver has failed or was killed; see the lines above, and start it again"
        );
        Ok(())
    }
}
