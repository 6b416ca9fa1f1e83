//! The TUN driver's ioctls (linux/if_tun.h) and ethtool's (linux/ethtool.h), each behind a safe function.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering};

use libc::{c_int, c_uint, c_ulong};

use crate::daemon::host::InterfaceName;

/// True until this process has a TAP that something in it owns.
static HAS_NO_TAP: AtomicBool = AtomicBool::new(true);

/// Takes a descriptor that this process was started with, if that is a TAP which still exists.
pub fn reclaim(descriptor: RawFd) -> Option<OwnedFd> {
    let mut request = request_for("");
    // SAFETY: TUNGETIFF writes one `ifreq`, which outlives the call. Any other file refuses it.
    check(unsafe { libc::ioctl(descriptor, libc::TUNGETIFF, &raw mut request) }).ok()?;
    HAS_NO_TAP.swap(false, Ordering::Relaxed).then_some(())?;
    // SAFETY: it is open and a TAP, and so far nothing here has owned one.
    let tap = unsafe { OwnedFd::from_raw_fd(descriptor) };
    rustix::io::fcntl_setfd(&tap, rustix::io::FdFlags::CLOEXEC).ok()?;
    // systemd clears this flag when it passes a descriptor on.
    rustix::io::ioctl_fionbio(&tap, true).ok()?;
    Some(tap)
}

/// Creates the interface, or attaches to a persistent one.
pub fn attach(tun: BorrowedFd<'_>, name: &str, flags: c_int) -> io::Result<()> {
    HAS_NO_TAP.store(false, Ordering::Relaxed);
    let mut request = request_for(name);
    request.ifr_ifru.ifru_flags = flags as libc::c_short;
    // SAFETY: TUNSETIFF reads and writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETIFF, &raw mut request) })
}

/// From now on the kernel sends nothing to this queue of several. It can still be written to.
pub fn detach_queue(tun: BorrowedFd<'_>) -> io::Result<()> {
    let mut request = request_for("");
    request.ifr_ifru.ifru_flags = libc::IFF_DETACH_QUEUE as libc::c_short;
    // SAFETY: TUNSETQUEUE reads one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETQUEUE, &raw const request) })
}

/// Attaches through tun-tap, which knows plain frames only.
pub fn attach_plain(name: &InterfaceName) -> io::Result<OwnedFd> {
    HAS_NO_TAP.store(false, Ordering::Relaxed);
    let tap = tun_tap::Iface::without_packet_info(name.as_str(), tun_tap::Mode::Tap)?;
    // SAFETY: `into_raw_fd` gives up the only ownership of an open descriptor.
    let tap = unsafe { OwnedFd::from_raw_fd(tap.into_raw_fd()) };
    rustix::io::ioctl_fionbio(&tap, true)?;
    Ok(tap)
}

/// The present name of the interface that `tun` is attached to, and its `IFF_` flags.
pub fn attachment(tun: BorrowedFd<'_>) -> io::Result<(String, c_int)> {
    HAS_NO_TAP.store(false, Ordering::Relaxed);
    let mut request = request_for("");
    // SAFETY: TUNGETIFF writes one `ifreq`, which outlives the call.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNGETIFF, &raw mut request) })?;
    // SAFETY: every byte of the union is initialised, and any are valid for an integer.
    let flags = unsafe { request.ifr_ifru.ifru_flags };
    let name = request.ifr_name.map(|byte| byte as u8);
    Ok((String::from_utf8_lossy(&name).trim_end_matches('\0').into(), flags.into()))
}

pub fn set_offloads(tun: BorrowedFd<'_>, offloads: c_uint) -> io::Result<()> {
    // SAFETY: TUNSETOFFLOAD takes its argument by value.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETOFFLOAD, c_ulong::from(offloads)) })
}

pub fn set_persistent(tun: BorrowedFd<'_>, persists: bool) -> io::Result<()> {
    // SAFETY: TUNSETPERSIST takes its argument by value.
    check(unsafe { libc::ioctl(tun.as_raw_fd(), libc::TUNSETPERSIST, c_ulong::from(persists)) })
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

/// `struct ethtool_cmd`, with the fields that we leave at zero merged.
#[repr(C)]
#[derive(Default)]
struct LinkSettings {
    command: u32,
    modes: [u32; 2],
    speed_low: u16,
    duplex: u8,
    medium: [u8; 13],
    speed_high: u16,
    rest: [u8; 14],
}

/// Sets the speed that the interface reports, which is all that a TAP does with it.
pub fn set_speed(name: &str, megabits: Option<u32>) -> io::Result<()> {
    const ETHTOOL_SSET: u32 = 2;
    const DUPLEX_FULL: u8 = 1;
    const SPEED_UNKNOWN: u32 = u32::MAX;
    const { assert!(size_of::<LinkSettings>() == 44) };
    let speed = megabits.unwrap_or(SPEED_UNKNOWN);
    let mut settings = LinkSettings {
        command: ETHTOOL_SSET,
        duplex: DUPLEX_FULL,
        speed_low: speed as u16,
        speed_high: (speed >> 16) as u16,
        ..LinkSettings::default()
    };
    let (socket, mut request) = (UnixDatagram::unbound()?, request_for(name));
    request.ifr_ifru.ifru_data = (&raw mut settings).cast();
    // SAFETY: SIOCETHTOOL reads one `ifreq`, and for this command one `ethtool_cmd` that it points
    // to. Both outlive the call.
    check(unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCETHTOOL as _, &raw mut request) })
}

fn request_for(name: &str) -> libc::ifreq {
    // SAFETY: an `ifreq` is plain data, for which all zeros are valid.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (to, from) in request.ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *to = from as libc::c_char;
    }
    request
}

fn check(result: c_int) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
