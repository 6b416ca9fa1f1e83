//! Opens a file that a capture is to be written to, unless that would harm it or its other user.
//!
//! A driver holds a `flock` on its capture and on its pool file, which is how "in use" is known.

use std::fs::{self, File, Metadata, OpenOptions, TryLockError};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt, PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{PROC_SUPER_MAGIC, statfs};
use rustix::io::Errno;

use super::reader::is_capture;

/// As many as Linux follows.
const MAX_LINKS: usize = 40;
/// A file with such a name is taken for a capture even if its start is destroyed.
const CAPTURE_SUFFIXES: [&str; 3] = [".pcap", ".pcapng", ".cap"];

/// A pipe, a character device, an empty file or a capture, which is locked and as yet unchanged.
pub struct Claim {
    pub file: File,
    pub metadata: Metadata,
    /// Its own name, behind any symbolic links.
    pub path: PathBuf,
}

impl Claim {
    /// Opens `path` for writing, and as `options` say besides. A refusal has no OS error code, and
    /// its text gives the remedy.
    pub fn new(path: &Path, options: &mut OpenOptions) -> io::Result<Self> {
        let path = follow_links(path)?;
        let kind = path.metadata().map(|metadata| metadata.file_type()).ok();
        if kind.is_some_and(|kind| kind.is_block_device()) {
            return Err(io::Error::other("it is a block device; name a file"));
        }
        if kind.is_none_or(|kind| kind.is_file()) {
            options.read(true);
        }
        // A link that has appeared since they were checked must not be followed.
        let no_links = if is_in_proc(&path) { 0 } else { libc::O_NOFOLLOW };
        let file = options.write(true).custom_flags(libc::O_NOCTTY | no_links).open(&path)?;
        lock(&file)?;
        let metadata = file.metadata()?;
        // Whoever had the lock may have moved the file before letting go.
        if !is_same_file(&metadata, &path.metadata()?) {
            return Err(in_use());
        }
        if metadata.is_file() && metadata.len() > 0 && !is_capture(&file) && !is_named_so(&path) {
            return Err(io::Error::other(
                "it holds something other than a capture; choose another name, or remove it first",
            ));
        }
        Ok(Self { file, metadata, path })
    }

    /// Gives the file that takes this one's place its mode and, if we may, its owner.
    pub fn bequeath(&self, successor: &File) -> io::Result<()> {
        successor.set_permissions(fs::Permissions::from_mode(self.metadata.mode() & 0o777))?;
        let _ = fchown(successor, Some(self.metadata.uid()), Some(self.metadata.gid()));
        Ok(())
    }
}

/// Keeps other writers of captures out until the file is closed. `/dev/null` can be shared.
pub fn lock(file: &File) -> io::Result<()> {
    if file.metadata()?.file_type().is_char_device() {
        return Ok(());
    }
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(in_use()),
        // A file system without locks can still hold a capture.
        Ok(()) | Err(TryLockError::Error(_)) => Ok(()),
    }
}

/// The name that `path` stands for, which need not exist. A link is refused if someone else may
/// have put it there to steer our writing to a file that is not theirs.
pub fn follow_links(path: &Path) -> io::Result<PathBuf> {
    let mut path = path.to_owned();
    for _ in 0..MAX_LINKS {
        let link = path.symlink_metadata().ok().filter(Metadata::is_symlink);
        let Some(link) = link else { return Ok(path) };
        let target = directory_of(&path).join(path.read_link()?);
        if is_in_proc(&path) {
            return Ok(if target.is_file() { target } else { path });
        }
        let place = target.symlink_metadata().or_else(|_| directory_of(&target).metadata())?;
        if ![0, rustix::process::geteuid().as_raw(), place.uid()].contains(&link.uid()) {
            return Err(io::Error::other(format!(
                "it leads through a symbolic link that user {} made to a file that is not theirs; \
                 remove the link, or name the file itself",
                link.uid()
            )));
        }
        path = target;
    }
    Err(Errno::LOOP.into())
}

pub fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn is_same_file(one: &Metadata, other: &Metadata) -> bool {
    (one.dev(), one.ino()) == (other.dev(), other.ino())
}

/// The links there, which `/dev/stdout` and `/dev/fd/N` end in, lead to open files, which may have
/// no name.
fn is_in_proc(path: &Path) -> bool {
    statfs(directory_of(path)).is_ok_and(|filesystem| filesystem.f_type == PROC_SUPER_MAGIC)
}

fn is_named_so(path: &Path) -> bool {
    let name = path.to_string_lossy();
    CAPTURE_SUFFIXES.iter().any(|suffix| name.trim_end_matches(".gz").ends_with(suffix))
}

fn in_use() -> io::Error {
    io::Error::other("it is in use by a driver or another program; choose another name")
}
