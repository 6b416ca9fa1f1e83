//! The output file, which appears whole or not at all.

use std::fs::{self, File, Metadata, OpenOptions, Permissions};
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::Context;
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags};
use tempfile::{Builder, TempPath};

use crate::usage::UsageError;

/// The umask narrows it.
const NEW_FILE_MODE: u32 = 0o666;

pub struct Destination {
    file: File,
    kind: Kind,
}

enum Kind {
    Stdout,
    /// A pipe or a device, which cannot be replaced.
    Stream,
    /// A file with no name yet, so that even `kill -9` leaves nothing behind.
    Unnamed {
        target: PathBuf,
    },
    /// For a file system that has no unnamed files.
    Temporary {
        name: TempPath,
        target: PathBuf,
    },
}

impl Destination {
    pub fn create(path: &Path, input: &File) -> anyhow::Result<Self> {
        let stdout = as_file(io::stdout().as_fd())?;
        let existing = if is_dash(path) { stdout.metadata() } else { path.metadata() }.ok();
        let is = |file: &File| {
            let identity = |metadata: &Metadata| (metadata.dev(), metadata.ino());
            file.metadata()
                .is_ok_and(|file| existing.as_ref().map(identity) == Some(identity(&file)))
        };
        if is(input) && existing.as_ref().is_some_and(Metadata::is_file) {
            let message = "the output is the same file as the input; give -o another name";
            return Err(UsageError(message.into()).into());
        }
        if !is(&stdout) || path == Path::new("/dev/null") {
            return Self::open(path, existing).with_context(|| cannot_write(path));
        }
        if stdout.is_terminal() {
            let message = "a capture is not text; give -o a file, or pipe it to a program";
            return Err(UsageError(message.into()).into());
        }
        Ok(Self { file: stdout, kind: Kind::Stdout })
    }

    fn open(path: &Path, existing: Option<Metadata>) -> io::Result<Self> {
        let Some(existing) = existing else { return Self::stage(path.to_owned()) };
        if !existing.is_file() {
            return Ok(Self {
                file: OpenOptions::new().write(true).open(path)?,
                kind: Kind::Stream,
            });
        }
        // Behave like writing in place: follow a link, respect a read-only file, keep the mode.
        rustix::fs::access(path, Access::WRITE_OK)?;
        let destination = Self::stage(fs::canonicalize(path)?)?;
        destination.file.set_permissions(existing.permissions())?;
        Ok(destination)
    }

    fn stage(target: PathBuf) -> io::Result<Self> {
        let directory = directory_of(&target);
        // A missing directory fails here, so that the error does not name a temporary file.
        directory.metadata()?;
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let unnamed = rustix::fs::open(directory, flags, Mode::from(NEW_FILE_MODE)).map(File::from);
        if let Some(file) = unnamed.ok().filter(|file| proc_path(file).exists()) {
            return Ok(Self { file, kind: Kind::Unnamed { target } });
        }
        let mode = Permissions::from_mode(NEW_FILE_MODE);
        let (file, name) = Builder::new().permissions(mode).tempfile_in(directory)?.into_parts();
        Ok(Self { file, kind: Kind::Temporary { name, target } })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn is_stdout(&self) -> bool {
        matches!(self.kind, Kind::Stdout)
    }

    /// Puts the file in place. Dropping it instead leaves things as they were.
    pub fn commit(self) -> anyhow::Result<()> {
        let (name, target) = match self.kind {
            Kind::Stdout | Kind::Stream => return Ok(()),
            Kind::Temporary { name, target } => (name, target),
            // A link cannot replace a file, but a rename can.
            Kind::Unnamed { target } => {
                let link = |name: &Path| {
                    let (from, follow) = (proc_path(&self.file), AtFlags::SYMLINK_FOLLOW);
                    Ok(rustix::fs::linkat(CWD, from, CWD, name, follow)?)
                };
                let name = Builder::new().make_in(directory_of(&target), link);
                (name.with_context(|| cannot_write(&target))?.into_temp_path(), target)
            }
        };
        name.persist(&target).map_err(io::Error::from).with_context(|| cannot_write(&target))
    }
}

pub fn is_dash(path: &Path) -> bool {
    path == Path::new("-")
}

/// A standard stream as a file, which has metadata and no buffer.
pub fn as_file(stream: BorrowedFd<'_>) -> io::Result<File> {
    stream.try_clone_to_owned().map(File::from)
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn proc_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
