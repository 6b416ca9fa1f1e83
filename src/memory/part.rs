//! Divides a pool file among the ports of a driver, and those of its successor.
//!
//! Each locks the bytes that it uses. The lock belongs to the open file, so it also keeps out the
//! same process's other ports, and the kernel frees it however the process ends.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// More than a driver's ports can have at once, with those of its predecessors.
const MOST_PARTS: usize = 64;

/// Locks the first `len` free bytes from `start` on, and returns where they begin.
pub(super) fn claim(file: &File, mut start: usize, len: usize) -> io::Result<usize> {
    for _ in 0..MOST_PARTS {
        match lock(file, libc::F_OFD_SETLK, libc::F_WRLCK, start, len) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result.map(|_| start),
        }
        let other = lock(file, libc::F_OFD_GETLK, libc::F_WRLCK, start, len)?;
        if i32::from(other.l_type) != libc::F_UNLCK {
            let end = usize::try_from(other.l_start.saturating_add(other.l_len));
            start = super::whole_pages(end.map_err(io::Error::other)?).max(start);
        }
    }
    Err(io::ErrorKind::WouldBlock.into())
}

pub(super) fn release(file: &File) {
    // A length of zero reaches to the end. What this leaves is freed when the file is closed.
    let _ = lock(file, libc::F_OFD_SETLK, libc::F_UNLCK, 0, 0);
}

fn lock(file: &File, command: i32, kind: i32, start: usize, len: usize) -> io::Result<libc::flock> {
    let offset = |bytes: usize| libc::off_t::try_from(bytes).map_err(io::Error::other);
    let mut range = libc::flock {
        l_type: kind as libc::c_short,
        l_whence: libc::SEEK_SET as libc::c_short,
        l_start: offset(start)?,
        l_len: offset(len)?,
        l_pid: 0,
    };
    // SAFETY: the file is open, and both commands take a `flock` that they may write.
    match unsafe { libc::fcntl(file.as_raw_fd(), command, &raw mut range) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(range),
    }
}
