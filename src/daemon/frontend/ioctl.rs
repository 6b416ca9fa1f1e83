//! The TUN driver's ioctls (linux/if_tun.h), each behind a safe function.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd};

use libc::{c_int, c_uint, c_ulong};

use crate::daemon::host::InterfaceName;

/// Creates the interface, or attaches to a persistent one.
pub fn attach(tun: BorrowedFd<'_>, name: &InterfaceName, flags: c_int) -> io::Result<()> {
    // SAFETY: an `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name.iter_mut().zip(name.as_str().bytes()) {
        *to = from as libc::c_char;
    }
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })
}

/// Attaches through tun-tap, which knows plain frames only.
pub fn attach_plain(name: &InterfaceName) -> io::Result<OwnedFd> {
    let tap = tun_tap::Iface::without_packet_info(name.as_str(), tun_tap::Mode::Tap)?;
    // SAFETY: `into_raw_fd` gives up the only ownership of an open descriptor.
    let tap = unsafe { OwnedFd::from_raw_fd(tap.into_raw_fd()) };
    rustix::io::ioctl_fionbio(&tap, true)?;
    Ok(tap)
}

pub fn set_offloads(tun: BorrowedFd<'_>, offloads: c_uint) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETOFFLOAD, c_ulong::from(offloads)) })
}

pub fn set_persistent(tun: BorrowedFd<'_>) -> io::Result<()> {
    // SAFETY: TUNSETPERSIST takes its argument by value.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, 1 as c_ulong) })
}

pub fn set_header_len(tun: BorrowedFd<'_>, len: usize) -> io::Result<()> {
    let len = len as c_int;
    // SAFETY: TUNSETVNETHDRSZ reads one `int`, which outlives the call.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const len) })
}

/// Needs no privilege beyond the descriptor.
pub fn set_carrier(tun: BorrowedFd<'_>, on: bool) -> io::Result<()> {
    let on = c_int::from(on);
    // SAFETY: TUNSETCARRIER reads one `int`, which outlives the call.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETCARRIER, &raw const on) })
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
