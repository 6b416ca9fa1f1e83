//! Who else can reach a pool file. It holds every packet, and shrinking it kills the driver.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use ipoib_netstack::{Error, ErrorKind};
use rustix::fs::{major, statfs};
use rustix::process::geteuid;

/// As many as Linux follows.
const MOST_LINKS: usize = 40;
/// That of `/dev/zero` and its like, where each mapping has memory of its own.
const MEMORY_DEVICES: u32 = 1;

pub(super) const MAKE_PRIVATE: &str = "remove it and let the driver create it, or make it as this user with `install -m 600 /dev/null PATH`";

/// The user that this process is going to become. Like its credentials, that is the whole process's.
static NEXT_USER: OnceLock<u32> = OnceLock::new();

/// Lets pool files and devices be this user's, as they must be for it to open them again later.
#[cfg(feature = "cli")]
pub(crate) fn trust_next_user(uid: u32) {
    NEXT_USER.get_or_init(|| uid);
}

/// Follows the symbolic links that `path` ends in, unless another user has planted one. Also
/// returns whether the result is a link in `/proc`, which only the kernel can follow.
pub(super) fn resolve(path: &Path) -> Result<(PathBuf, bool), Error> {
    let mut path = path.to_owned();
    for _ in 0..MOST_LINKS {
        let Some(link) = fs::symlink_metadata(&path).ok().filter(Metadata::is_symlink) else {
            break;
        };
        if is_on(directory_of(&path), libc::PROC_SUPER_MAGIC) {
            return Ok((path, true));
        }
        // The next user's would have root create a file wherever that user likes.
        if link.uid() != 0 && link.uid() != geteuid().as_raw() {
            return Err(anothers("pool link", &path, &link));
        }
        let Ok(target) = fs::read_link(&path) else { break };
        path = directory_of(&path).join(target);
    }
    Ok((path, false))
}

pub(super) fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Whether only a device belongs at `path`: in sysfs, or in `/dev` but not in a file system that is
/// mounted there, such as `/dev/hugepages`.
pub(super) fn is_place_for_a_device(path: &Path) -> bool {
    let existing = directory_of(path).ancestors().find_map(|it| it.canonicalize().ok());
    let Some(directory) = existing else { return false };
    let file_system = |path: &Path| fs::metadata(path).map(|metadata| metadata.dev()).ok();
    // A container's or a chroot's `/dev` can be seen under another name.
    let holds_devices = |directory: &Path| {
        let null = fs::symlink_metadata(directory.join("null"));
        directory == Path::new("/dev") || null.is_ok_and(|null| null.file_type().is_char_device())
    };
    let own = file_system(&directory);
    let mut above = directory.ancestors().take_while(|it| file_system(it) == own);
    is_on(&directory, libc::SYSFS_MAGIC)
        || (!directory.starts_with("/dev/shm") && above.any(holds_devices))
}

fn is_on(path: &Path, magic: impl Into<i128>) -> bool {
    statfs(path).is_ok_and(|file_system| i128::from(file_system.f_type) == magic.into())
}

/// A device may be root's, and open to a group: that is how an administrator lends one.
pub(super) fn check_device(path: &Path, metadata: &Metadata) -> Result<(), Error> {
    if major(metadata.rdev()) == MEMORY_DEVICES {
        return Ok(());
    }
    if metadata.mode() & 0o006 != 0 {
        let cause = format!("pool device {} is open to every user", path.display());
        return Err(Error::new(ErrorKind::InvalidInput, cause, "close it with `chmod o-rw`"));
    }
    if metadata.uid() == 0 { Ok(()) } else { require_own("pool device", path, metadata) }
}

pub(super) fn require_own(what: &str, path: &Path, metadata: &Metadata) -> Result<(), Error> {
    let is_own = metadata.uid() == geteuid().as_raw() || NEXT_USER.get() == Some(&metadata.uid());
    if is_own { Ok(()) } else { Err(anothers(what, path, metadata)) }
}

fn anothers(what: &str, path: &Path, metadata: &Metadata) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!(
            "{what} {} belongs to user {}, who could read every packet",
            path.display(),
            metadata.uid()
        ),
        "name one that belongs to the user who starts the driver, or a new file",
    )
}

/// Whether others may open the file, or it has a second name. One with no name, such as a memfd,
/// is reached only by those who were given it.
pub(super) fn is_shared(metadata: &Metadata) -> bool {
    metadata.nlink() > 1 || (metadata.nlink() == 1 && metadata.mode() & 0o066 != 0)
}
