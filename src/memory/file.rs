//! Decides whether a file may back the pools, locks it and gives it its size.

use std::{
    fs::{self, File, Metadata, OpenOptions, TryLockError},
    io,
    os::fd::{AsFd, BorrowedFd},
    os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt, fchown},
    path::{Path, PathBuf},
};

use ipoib_netstack::{Error, ErrorKind};
use rustix::fs::{FallocateFlags, SeekFrom, fallocate, fstatfs, makedev, seek};
use rustix::io::Errno;

use super::{access, part};
use crate::os_error::CausedBy;

/// Written at the start of a regular pool file, so that a later run knows that it may overwrite it.
const MARK: &[u8] = b"ipoib buffer pool: scratch memory, safe to delete when no driver runs\n";

/// Follows the mark in a file that a driver created, and that its last user removes.
const TEMPORARY: u8 = b'T';

const SUITABLE: &str = "name a file on hugetlbfs or in /dev/shm, or a device that can be mapped";

/// A locked file that is long enough, holds nothing of value, and is closed to other users.
#[derive(Debug)]
pub(super) struct PoolFile {
    file: File,
    path: PathBuf,
    /// Where the mapping begins in the file. Nothing before that is read or written.
    base: u64,
    /// Where our part begins and ends, in the mapping.
    start: usize,
    len: usize,
    is_device: bool,
    is_temporary: bool,
}

impl PoolFile {
    /// Unless `is_beside`, a file that is in use is refused.
    pub(super) fn open(
        path: &Path,
        base: u64,
        pool_bytes: usize,
        is_beside: bool,
    ) -> Result<Self, Error> {
        if let Some(kind) = fs::metadata(path).ok().as_ref().and_then(unsuitable_kind) {
            let cause = format!("pool file {} is {kind}", path.display());
            return Err(Error::new(ErrorKind::InvalidInput, cause, SUITABLE));
        }
        let (path, is_descriptor) = &access::resolve(path)?;
        let (file, created) = open_or_create(path, *is_descriptor)?;
        let alone = file.try_lock();
        let is_temporary = created || alone.is_err() && is_marked_temporary(&file, base);
        let allowed = if is_beside { Ok(()) } else { alone };
        allowed.and_then(|()| file.try_lock_shared()).map_err(|error| match error {
            TryLockError::Error(error) => failure("lock", path, &error),
            TryLockError::WouldBlock => Error::new(
                ErrorKind::Memory,
                format!("pool file {} is in use by another driver", path.display()),
                "give each driver a file of its own",
            ),
        })?;
        let mut pool = Self {
            file,
            path: path.into(),
            base,
            start: 0,
            len: 0,
            is_device: false,
            is_temporary,
        };
        pool.prepare(pool_bytes)?;
        Ok(pool)
    }

    pub(super) fn base(&self) -> u64 {
        self.base
    }

    /// How much to map.
    pub(super) fn len(&self) -> usize {
        self.len
    }

    /// Where the pools begin.
    pub(super) fn start(&self) -> usize {
        self.start
    }

    /// What to write on a page of its own before the pools. Device memory gets nothing.
    pub(super) fn mark(&self) -> Vec<u8> {
        let fate = if self.is_temporary { TEMPORARY } else { 0 };
        if self.is_device { Vec::new() } else { [MARK, &[fate]].concat() }
    }

    pub(super) fn cannot_map(&self, error: &io::Error) -> Error {
        let remedy = match Errno::from_io_error(error) {
            Some(Errno::INVAL | Errno::NXIO) => {
                "check that the device is that large, and that its alignment allows that size"
            }
            Some(Errno::NOMEM) => "free some memory; on hugetlbfs, raise vm.nr_hugepages",
            _ => SUITABLE,
        };
        let path = self.path.display();
        let cause = format!("cannot map {} bytes of pool file {path}: {error}", self.len);
        Error::new(ErrorKind::Memory, cause, remedy).caused_by(error)
    }

    fn prepare(&mut self, pool_bytes: usize) -> Result<(), Error> {
        let unreadable = |error: io::Error| failure("read", &self.path, &error);
        let metadata = self.file.metadata().map_err(unreadable)?;
        let filesystem = fstatfs(&self.file).map_err(|error| unreadable(error.into()))?;
        let is_on = |magic| i128::from(filesystem.f_type) == i128::from(magic);
        let size = metadata.len();

        // A PCI BAR is a regular file in sysfs.
        self.is_device = !metadata.is_file() || is_on(libc::SYSFS_MAGIC);
        let unlocked = |error| failure("lock", &self.path, &error);
        let base = usize::try_from(self.base).map_err(io::Error::other).map_err(unlocked)?;
        let first = base + whole_pages(self.mark().len());
        self.start =
            part::claim(&self.file, first, whole_pages(pool_bytes)).map_err(unlocked)? - base;
        self.len = self.start + whole_pages(pool_bytes);
        if self.is_device {
            access::check_device(&self.path, &metadata)?;
            return if metadata.is_file() { self.require_size(size) } else { Ok(()) };
        }
        access::require_own("pool file", &self.path, &metadata)?;
        if is_on(libc::HUGETLBFS_MAGIC) {
            self.len = self.len.next_multiple_of(filesystem.f_bsize as usize);
        }
        if size > 0 && !has_mark(&self.file, self.base) {
            if !is_all_zeros(&self.file, self.base).map_err(unreadable)? {
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!(
                        "pool file {} holds data, which packets would overwrite",
                        self.path.display()
                    ),
                    "name a new or empty file",
                ));
            }
            self.require_size(size)?;
        }
        if access::is_shared(&metadata) {
            self.replace(&metadata).map_err(|error| {
                let path = self.path.display();
                let cause =
                    format!("pool file {path} is open to others, and cannot be replaced: {error}");
                Error::new(ErrorKind::InvalidInput, cause, access::MAKE_PRIVATE)
            })?;
        }
        self.allocate(size)
    }

    /// Puts a private file in its place. A change of mode would not stop those who have it open.
    fn replace(&mut self, old: &Metadata) -> io::Result<()> {
        if self.base > 0 && old.len() > 0 {
            return Err(io::Error::other("what lies before the offset would be lost"));
        }
        let new = tempfile::NamedTempFile::new_in(access::directory_of(&self.path))?;
        if access::is_shared(&new.as_file().metadata()?) {
            return Err(io::Error::other("its file system has no private files"));
        }
        new.as_file().set_len(old.len())?;
        fchown(&new, Some(old.uid()), None)?;
        new.as_file().try_lock_shared()?;
        part::claim(new.as_file(), self.base as usize + self.start, self.len - self.start)?;
        self.file = new.persist(&self.path)?;
        log::info!("replaced pool file {}, which others could open", self.path.display());
        Ok(())
    }

    fn require_size(&self, size: u64) -> Result<(), Error> {
        let end = self.base + self.len as u64;
        if size >= end {
            return Ok(());
        }
        Err(Error::new(
            ErrorKind::Memory,
            format!(
                "pool file {} has a size of {size} bytes, and the pools need {end}",
                self.path.display(),
            ),
            "name a larger file, or a new or empty one",
        ))
    }

    /// A sparse file on a full file system would raise SIGBUS at some later packet.
    fn allocate(&self, size: u64) -> Result<(), Error> {
        let len = self.len as u64;
        match fallocate(&self.file, FallocateFlags::empty(), self.base, len) {
            Err(Errno::OPNOTSUPP) => self.file.set_len(size.max(self.base + len)),
            result => result.map_err(io::Error::from),
        }
        .map_err(|error| {
            Error::new(
                ErrorKind::Memory,
                format!(
                    "cannot allocate {len} bytes in pool file {}: {error}",
                    self.path.display()
                ),
                "make room on its file system; on hugetlbfs, raise vm.nr_hugepages",
            )
            .with_source(error)
        })
    }
}

pub(super) fn whole_pages(bytes: usize) -> usize {
    bytes.checked_next_multiple_of(rustix::param::page_size()).unwrap_or(usize::MAX)
}

impl AsFd for PoolFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for PoolFile {
    fn drop(&mut self) {
        let identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
        if self.is_temporary
            && self.file.try_lock().is_ok()
            && let (Ok(ours), Ok(named)) = (self.file.metadata(), fs::symlink_metadata(&self.path))
            && identity(ours) == identity(named)
        {
            // If it stays, its mark lets the next driver use it.
            let _ = fs::remove_file(&self.path);
        }
        // A child between fork and exec would otherwise keep the locks.
        part::release(&self.file);
        let _ = self.file.unlock();
    }
}

fn unsuitable_kind(metadata: &Metadata) -> Option<&'static str> {
    let kind = metadata.file_type();
    if kind.is_block_device() {
        Some("a block device, whose data packets would overwrite")
    } else if kind.is_char_device() {
        (metadata.rdev() == makedev(1, 1)).then_some("the whole of physical memory")
    } else {
        (!kind.is_file()).then_some("neither a file nor a device")
    }
}

/// Also tells whether it created the file.
fn open_or_create(path: &Path, follows_link: bool) -> Result<(File, bool), Error> {
    let flags = libc::O_NOCTTY | libc::O_NONBLOCK | if follows_link { 0 } else { libc::O_NOFOLLOW };
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(flags);
    match options.open(path) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        Err(_) if access::is_place_for_a_device(path) => {
            return Err(Error::new(
                ErrorKind::NotFound,
                format!("pool device {} does not exist", path.display()),
                "load its driver first; for an ordinary file, name one on hugetlbfs or in /dev/shm",
            ));
        }
        Err(_) => options.create_new(true).open(path).map(|file| (file, true)),
        Ok(file) => Ok((file, false)),
    }
    .map_err(|error| failure("open", path, &error))
}

fn has_mark(file: &File, base: u64) -> bool {
    let mut start = [0; MARK.len()];
    file.read_exact_at(&mut start, base).is_ok() && start == MARK
}

fn is_marked_temporary(file: &File, base: u64) -> bool {
    let mut fate = [0];
    has_mark(file, base)
        && file.read_exact_at(&mut fate, base + MARK.len() as u64).is_ok()
        && fate == [TEMPORARY]
}

fn is_all_zeros(file: &File, mut offset: u64) -> io::Result<bool> {
    let mut chunk = vec![0; 1 << 16];
    loop {
        offset = match seek(file, SeekFrom::Data(offset)) {
            Ok(next_data) => next_data,
            Err(Errno::NXIO) => return Ok(true),
            Err(_) => offset,
        };
        let len = file.read_at(&mut chunk, offset)?;
        if len == 0 || chunk[..len].iter().any(|&byte| byte != 0) {
            return Ok(len == 0);
        }
        offset += len as u64;
    }
}

fn failure(action: &str, path: &Path, error: &io::Error) -> Error {
    let (kind, remedy) = match error.kind() {
        io::ErrorKind::PermissionDenied => {
            (ErrorKind::PermissionDenied, "name a file that this user may read and write")
        }
        io::ErrorKind::NotFound => (ErrorKind::NotFound, "create its directory first"),
        _ => (ErrorKind::Memory, SUITABLE),
    };
    Error::new(kind, format!("cannot {action} pool file {}: {error}", path.display()), remedy)
        .caused_by(error)
}
