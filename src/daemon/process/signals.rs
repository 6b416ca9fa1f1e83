//! SIGTERM, SIGINT and SIGHUP ask the event loop to stop, and end the process if it does not.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::{io, mem, ptr};

use signal_hook::consts::{SIGALRM, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use crate::daemon::control::mailbox::Mailbox;

/// How long an orderly stop may take. The kernel releases queue pairs, pools and the TAP anyway.
const GRACE: libc::itimerval = libc::itimerval {
    it_value: libc::timeval { tv_sec: 1, tv_usec: 500_000 },
    it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 },
};

pub fn stop_on_signals(mailbox: &'static Mailbox) -> io::Result<()> {
    signal_hook::flag::register_conditional_shutdown(SIGALRM, 0, Arc::new(AtomicBool::new(true)))?;
    // A log or capture that outgrows `ulimit -f` then fails its write, and does not end the link.
    signal_hook::flag::register(SIGXFSZ, Arc::default())?;
    // Under nohup, SIGHUP is ignored and stays so.
    for signal in [SIGTERM, SIGINT].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP)) {
        // SAFETY: `request_stop` uses only atomics and bare system calls, and does not panic.
        unsafe { signal_hook::low_level::register(signal, move || request_stop(mailbox)) }?;
    }
    Ok(())
}

/// May be called from a signal handler.
pub fn request_stop(mailbox: &Mailbox) {
    if !mailbox.is_stopping() {
        mailbox.stop();
        // SAFETY: it only reads the constant.
        unsafe { libc::setitimer(libc::ITIMER_REAL, &GRACE, ptr::null_mut()) };
    }
}

/// From now on a child that ends leaves no zombie.
pub fn reap_children() {
    // SAFETY: ignoring a signal runs no code.
    unsafe { libc::signal(libc::SIGCHLD, libc::SIG_IGN) };
}

fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: a `sigaction` is plain data. Given no new action, the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    }
}
