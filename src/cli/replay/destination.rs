//! The output file, which appears whole or not at all.

use std::fs::{File, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{AtFlags, CWD, Mode, OFlags};
use tempfile::{Builder, TempPath};

use crate::capture::claim::{Claim, directory_of, follow_links, is_same_file};
use crate::usage::UsageError;

/// The umask narrows it.
const NEW_FILE_MODE: u32 = 0o666;

pub struct Destination {
    pub file: File,
    pub is_stdout: bool,
    /// Where the file goes once it is whole. `None` for a pipe or a device, which is written in place.
    target: Option<PathBuf>,
    /// The file has no name meanwhile, so that even `kill -9` leaves nothing behind, unless its file
    /// system has no unnamed files.
    temporary_name: Option<TempPath>,
}

impl Destination {
    pub fn create(path: &Path, input: &File) -> anyhow::Result<Self> {
        let stdout = as_file(io::stdout().as_fd())?;
        let existing = if is_dash(path) { stdout.metadata() } else { path.metadata() }.ok();
        let is = |file: &File| {
            existing.iter().zip(file.metadata()).any(|(output, file)| is_same_file(output, &file))
        };
        // A socket or a terminal has a stream each way.
        if is(input) && existing.iter().any(|it| it.is_file() || it.file_type().is_fifo()) {
            let message = "the output is the same file as the input; give -o another name";
            return Err(UsageError(message.into()).into());
        }
        if !is(&stdout) || path == Path::new("/dev/null") {
            return Self::open(path).with_context(|| cannot_write(path));
        }
        if stdout.is_terminal() {
            let message = "a capture is not text; give -o a file, or pipe it to a program";
            return Err(UsageError(message.into()).into());
        }
        Ok(Self { is_stdout: true, ..Self::in_place(stdout) })
    }

    fn in_place(file: File) -> Self {
        Self { file, is_stdout: false, target: None, temporary_name: None }
    }

    /// Behaves like writing in place: it follows a link, and respects a read-only file.
    fn open(path: &Path) -> io::Result<Self> {
        match claim_existing(path)? {
            None => Self::stage(follow_links(path)?),
            Some(old) if old.metadata.is_file() => {
                let new = Self::stage(old.path.clone())?;
                old.bequeath(&new.file).map(|()| new)
            }
            Some(stream) => Ok(Self::in_place(stream.file)),
        }
    }

    fn stage(target: PathBuf) -> io::Result<Self> {
        let directory = directory_of(&target);
        // A missing directory fails here, so that the error does not name a temporary file.
        directory.metadata()?;
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let unnamed = rustix::fs::open(directory, flags, Mode::from(NEW_FILE_MODE)).map(File::from);
        if let Some(file) = unnamed.ok().filter(|file| proc_path(file).exists()) {
            return Ok(Self { target: Some(target), ..Self::in_place(file) });
        }
        let mode = Permissions::from_mode(NEW_FILE_MODE);
        let (file, name) = Builder::new().permissions(mode).tempfile_in(directory)?.into_parts();
        Ok(Self { target: Some(target), temporary_name: Some(name), ..Self::in_place(file) })
    }

    /// Puts the file in place. Dropping it instead leaves things as they were.
    pub fn commit(self) -> anyhow::Result<()> {
        let Some(target) = self.target.clone() else { return Ok(()) };
        self.replace(&target).with_context(|| cannot_write(&target))
    }

    fn replace(self, target: &Path) -> io::Result<()> {
        // Claimed again, because a driver may have begun to record there while the replay ran.
        let _old = claim_existing(target)?;
        // A link cannot replace a file, but a rename can.
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(CWD, proc_path(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        let name = match self.temporary_name {
            Some(name) => name,
            None => Builder::new().make_in(directory_of(target), link)?.into_temp_path(),
        };
        Ok(name.persist(target)?)
    }
}

fn claim_existing(path: &Path) -> io::Result<Option<Claim>> {
    match Claim::new(path, &mut File::options()) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        claim => claim.map(Some),
    }
}

pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

/// A standard stream as a file, which has metadata and no buffer.
pub fn as_file(stream: BorrowedFd<'_>) -> io::Result<File> {
    stream.try_clone_to_owned().map(File::from)
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
