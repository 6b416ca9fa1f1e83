//! The socket on which one VM's process connects, and what is known of that process.

use std::os::unix::fs::{FileTypeExt, MetadataExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{fmt, fs, io};

use anyhow::{anyhow, bail};
use nix::unistd::{Gid, Group, setfsgid};
use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, Shutdown, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::umask;

/// For a VM's process to connect again, after its own restart or the driver's.
const GRACE: Duration = Duration::from_secs(30);

pub struct Socket {
    pub path: PathBuf,
    /// Where it is until it takes its path, which a running driver may have meanwhile.
    draft: PathBuf,
    listener: UnixListener,
    identity: (u64, u64),
    record: Mutex<Record>,
}

pub struct Record {
    pub connection: Option<UnixStream>,
    /// When the last connection ended, or else when the socket was made.
    vacated: Instant,
    pub faults: u64,
    pub last_fault: Option<String>,
}

pub fn find_group(name: &str) -> anyhow::Result<Gid> {
    let found = Group::from_name(name).ok().flatten().map(|group| group.gid);
    found.or(name.parse().ok().map(Gid::from_raw)).ok_or_else(|| {
        anyhow!("there is no group `{name}`; give --vhost-user-group the one that QEMU runs in")
    })
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    path.symlink_metadata().map(|it| (it.dev(), it.ino()))
}

/// It does not wait, as a plain connect would for a listener that has stopped.
fn has_listener(path: &Path) -> io::Result<bool> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let probe = net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
    match net::connect(probe, &SocketAddrUnix::new(path)?) {
        Ok(()) | Err(Errno::AGAIN) => Ok(true),
        Err(Errno::CONNREFUSED | Errno::NOENT) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

/// The mode and the group are right from the first moment. The process has one thread yet.
fn bind(path: &Path, group: Option<Gid>) -> io::Result<UnixListener> {
    let mask = umask(Mode::from_raw_mode(if group.is_some() { 0o117 } else { 0o177 }));
    // The service may become any group, but may not give a file to one.
    let own = group.map(setfsgid);
    let listener = UnixListener::bind(path);
    let given = listener.and_then(|it| lchown(path, None, group.map(Gid::as_raw)).map(|()| it));
    own.map(setfsgid);
    umask(mask);
    given
}

impl Socket {
    /// `is_inherited` if the driver that this one takes over from listens there.
    pub fn open(
        path: &Path,
        number: usize,
        group: Option<Gid>,
        is_inherited: bool,
    ) -> anyhow::Result<Self> {
        let failure = |error| Self::failure(path, error);
        if path.symlink_metadata().is_ok_and(|it| !it.file_type().is_socket()) {
            bail!("{} is not a socket; give --vhost-user a path of its own", path.display());
        } else if !is_inherited && has_listener(path).map_err(failure)? {
            bail!(
                "another program listens at {}; give --vhost-user another path, and QEMU no `server=on`",
                path.display()
            );
        }
        let draft = path.with_file_name(format!(".{:x}.{number:x}", std::process::id()));
        let discard = |_: &_| _ = fs::remove_file(&draft);
        let listener = bind(&draft, group).inspect_err(discard).map_err(failure)?;
        let identity = identity(&draft).map_err(failure)?;
        let record =
            Record { connection: None, vacated: Instant::now(), faults: 0, last_fault: None };
        Ok(Self { path: path.into(), draft, listener, identity, record: record.into() })
    }

    fn failure(path: &Path, error: io::Error) -> anyhow::Error {
        anyhow!(
            "cannot listen at {}: {error}; give --vhost-user a path in a directory that \
             the driver may write to",
            path.display()
        )
    }

    pub fn take_path(&self) -> anyhow::Result<()> {
        fs::rename(&self.draft, &self.path).map_err(|error| Self::failure(&self.path, error))
    }

    /// One that stays, after root has been given up, is replaced at the next start.
    pub fn give_up_path(&self) {
        if identity(&self.path).is_ok_and(|found| found == self.identity) {
            let _ = fs::remove_file(&self.path);
        }
    }

    pub fn accept(&self) -> io::Result<UnixStream> {
        let (connection, _) = self.listener.accept()?;
        self.record().connection = Some(connection.try_clone()?);
        Ok(connection)
    }

    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Returns whether there was a connection.
    pub fn hang_up(&self) -> bool {
        let mut record = self.record();
        let Some(connection) = record.connection.take() else { return false };
        record.vacated = Instant::now();
        let _ = net::shutdown(connection, Shutdown::Both);
        true
    }

    /// Whether its VM has gone, and not merely stopped.
    pub fn is_deserted(&self, now: Instant) -> bool {
        let record = self.record();
        record.connection.is_none() && now >= record.vacated + GRACE
    }

    pub fn fail(&self, cause: impl fmt::Display) {
        if !self.hang_up() {
            return;
        }
        let (mut record, cause) = (self.record(), cause.to_string());
        record.faults += 1;
        // QEMU comes back each second, perhaps with the same fault.
        if record.last_fault.as_ref() != Some(&cause) || record.faults.is_power_of_two() {
            let path = self.path.display();
            log::warn!("the guest at {path} was cut off, because {cause}; restart it, or its card");
        }
        record.last_fault = Some(cause);
    }

    /// Ends the thread that serves it.
    pub fn close(&self) {
        let _ = net::shutdown(&self.listener, Shutdown::Both);
        self.hang_up();
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // It is there only if the start has failed.
        let _ = fs::remove_file(&self.draft);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_deserted_half_a_minute_after_its_vm_has_gone() {
        let folder = tempfile::tempdir().unwrap();
        let (path, identity) = (folder.path().join("vm"), (0, 0));
        // `open` would change the umask of the other tests.
        let listener = UnixListener::bind(&path).unwrap();
        let (vacated, _vm) = (Instant::now(), UnixStream::connect(&path).unwrap());
        let record = Record { connection: None, vacated, faults: 0, last_fault: None }.into();
        let socket = Socket { draft: path.clone(), path, listener, identity, record };
        socket.accept().unwrap();
        let (before, seconds) = (Instant::now(), Duration::from_secs);
        assert!(!socket.is_deserted(before + seconds(3600)));
        assert!(socket.hang_up());
        assert!(!socket.is_deserted(before + seconds(29)));
        assert!(socket.is_deserted(Instant::now() + seconds(30)));
    }
}
