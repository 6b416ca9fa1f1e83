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
        Ok(Self { is_stdout: true, ..Self::in_place(stdout) })
    }

    fn in_place(file: File) -> Self {
        Self { file, is_stdout: false, target: None, temporary_name: None }
    }

    fn open(path: &Path, existing: Option<Metadata>) -> io::Result<Self> {
        let Some(existing) = existing else { return Self::stage(path.to_owned()) };
        if !existing.is_file() {
            return OpenOptions::new().write(true).open(path).map(Self::in_place);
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
            return Ok(Self { target: Some(target), ..Self::in_place(file) });
        }
        let mode = Permissions::from_mode(NEW_FILE_MODE);
        let (file, name) = Builder::new().permissions(mode).tempfile_in(directory)?.into_parts();
        Ok(Self { target: Some(target), temporary_name: Some(name), ..Self::in_place(file) })
    }

    /// Puts the file in place. Dropping it instead leaves things as they were.
    pub fn commit(self) -> anyhow::Result<()> {
        let Some(target) = self.target else { return Ok(()) };
        // A link cannot replace a file, but a rename can.
        let link = |name: &Path| {
            Ok(rustix::fs::linkat(CWD, proc_path(&self.file), CWD, name, AtFlags::SYMLINK_FOLLOW)?)
        };
        let give_name = || Builder::new().make_in(directory_of(&target), link);
        let name = match self.temporary_name {
            Some(name) => name,
            None => give_name().with_context(|| cannot_write(&target))?.into_temp_path(),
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
