//! Who is at the other end of a Unix socket, and which network namespace this end is in.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use rustix::process::Uid;

/// The user that the other end was when it connected or began to listen.
///
/// rustix's `socket_peercred` must not be used: it reads the PID into a non-zero type, and that of
/// a peer in another PID namespace is 0.
pub fn peer_user(socket: impl AsFd) -> io::Result<Uid> {
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    let (socket, value) = (socket.as_fd().as_raw_fd(), (&raw mut peer).cast());
    // SAFETY: the pointers are to live locals, and `len` is the size of the first.
    match unsafe { libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, value, &mut len) }
    {
        // A socket that has no peer gives -1.
        0 if peer.uid == libc::uid_t::MAX => Err(io::ErrorKind::NotConnected.into()),
        0 => Ok(Uid::from_raw(peer.uid)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A number that no other network namespace has until the next boot. It is 0 before Linux 5.14.
#[cfg(feature = "cli")]
pub fn network_namespace() -> u64 {
    let (mut cookie, mut len) = (0_u64, size_of::<u64>() as libc::socklen_t);
    if let Ok(socket) = std::os::unix::net::UnixDatagram::unbound() {
        let (socket, value) = (socket.as_raw_fd(), (&raw mut cookie).cast());
        // SAFETY: the pointers are to live locals, and `len` is the size of the first.
        unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_NETNS_COOKIE, value, &mut len)
        };
    }
    cookie
}
