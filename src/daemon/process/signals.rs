//! Ends the process on SIGTERM, SIGINT or SIGHUP: in order if it can, and in time whatever happens.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::{io, mem, ptr};

use libc::c_int;

use crate::daemon::control::channel::Doorbell;

/// How long an orderly stop may take. The kernel releases queue pairs, pools and the TAP anyway.
const GRACE: libc::timeval = libc::timeval { tv_sec: 1, tv_usec: 500_000 };

static DOORBELL: OnceLock<Arc<Doorbell>> = OnceLock::new();

pub fn stop_on_signals(doorbell: Arc<Doorbell>) -> io::Result<()> {
    DOORBELL.get_or_init(|| doorbell);
    handle(libc::SIGALRM, exit_now)?;
    handle(libc::SIGTERM, request_stop)?;
    handle(libc::SIGINT, request_stop)?;
    // Under nohup it is ignored, and stays so.
    if swap_action(libc::SIGHUP, None)?.sa_sigaction != libc::SIG_IGN {
        handle(libc::SIGHUP, request_stop)?;
    }
    Ok(())
}

extern "C" fn request_stop(_signal: c_int) {
    let Some(doorbell) = DOORBELL.get().filter(|doorbell| !doorbell.is_stopping()) else { return };
    doorbell.stop();
    let once =
        libc::itimerval { it_interval: libc::timeval { tv_sec: 0, tv_usec: 0 }, it_value: GRACE };
    // SAFETY: a bare system call that reads `once`. It cannot fail, so it leaves errno alone.
    unsafe { libc::setitimer(libc::ITIMER_REAL, &once, ptr::null_mut()) };
}

extern "C" fn exit_now(_signal: c_int) {
    // SAFETY: `_exit` may be called from a signal handler.
    unsafe { libc::_exit(0) }
}

fn handle(signal: c_int, handler: extern "C" fn(c_int)) -> io::Result<()> {
    swap_action(signal, Some(handler)).map(drop)
}

/// Returns the action that was in force.
fn swap_action(
    signal: c_int,
    handler: Option<extern "C" fn(c_int)>,
) -> io::Result<libc::sigaction> {
    // SAFETY: a `sigaction` is plain data; all zeros are the default action and an empty mask.
    let (mut new, mut old): (libc::sigaction, libc::sigaction) = unsafe { mem::zeroed() };
    new.sa_flags = libc::SA_RESTART;
    let new = handler.map_or(ptr::null(), |handler| {
        new.sa_sigaction = handler as libc::sighandler_t;
        &raw const new
    });
    // SAFETY: both pointers outlive the call, and this file's handlers use only atomics and system
    // calls.
    match unsafe { libc::sigaction(signal, new, &mut old) } {
        0 => Ok(old),
        _ => Err(io::Error::last_os_error()),
    }
}
