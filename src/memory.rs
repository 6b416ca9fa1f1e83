//! The memory behind the buffer pools: one mapping, which no child process inherits.
#![allow(unsafe_code)]

#[deny(unsafe_code)]
mod access;
#[deny(unsafe_code)]
mod file;

use std::{ffi::c_void, fmt, fs, io, path::PathBuf, ptr, ptr::NonNull, str::FromStr};

use ipoib_netstack::{Error, ErrorKind};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

#[cfg(feature = "cli")]
pub(crate) use self::access::trust_next_user;
use self::file::{PoolFile, whole_pages};

/// Where the buffer pools live. Memory that cannot be had is an error, never a fallback.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PoolMemory {
    /// Ordinary anonymous memory.
    #[default]
    Heap,
    /// Anonymous huge pages of the default size, which the administrator has reserved.
    HugePages,
    /// What [`PoolMemory::file`] gives, without its promise.
    #[deprecated = "safe code could change the file under borrowed frames: use `PoolMemory::file`"]
    File(PathBuf),
}

impl PoolMemory {
    /// A file on hugetlbfs or in shared memory, or a device that can be mapped.
    ///
    /// A missing file is created, and removed again at the end; in a directory of devices it is an
    /// error. An existing one must be this user's, and be empty, all zeros or an earlier pool. If
    /// others may open it, a private file takes its place.
    ///
    /// # Safety
    ///
    /// While a port has it, nothing else writes to the file or truncates it, in this process or in
    /// another. Frames are lent straight from it, and its lock is only advisory.
    #[expect(deprecated)]
    pub unsafe fn file(path: impl Into<PathBuf>) -> Self {
        Self::File(path.into())
    }
}

/// `heap`, `hugepages` or `file:PATH`.
///
/// This is for an operator's setting: whoever writes `file:PATH` makes the promise of
/// [`PoolMemory::file`]. A program that chooses the path itself calls that function.
#[expect(deprecated)]
impl FromStr for PoolMemory {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.strip_prefix("file:")) {
            ("heap", _) => Ok(Self::Heap),
            ("hugepages", _) => Ok(Self::HugePages),
            (_, Some(path)) if !path.is_empty() => Ok(Self::File(path.into())),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("`{text}` is not a kind of pool memory"),
                "expected heap, hugepages or file:PATH",
            )),
        }
    }
}

#[expect(deprecated)]
impl fmt::Display for PoolMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Heap => f.write_str("heap"),
            Self::HugePages => f.write_str("hugepages"),
            Self::File(path) => write!(f, "file:{}", path.display()),
        }
    }
}

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Initialised, page-aligned memory that stays at one address until this is dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Where the pools begin: after the mark, in a file that has one.
    pools_offset: usize,
    /// Holds the lock that keeps other drivers out.
    file: Option<PoolFile>,
}

// SAFETY: a mapping belongs to the process and not to a thread, and this type never reads it.
unsafe impl Send for Mapping {}

impl Mapping {
    /// The length that [`Mapping::split`] needs for two pools.
    pub(crate) fn len_for(send_bytes: usize, receive_bytes: usize) -> usize {
        whole_pages(send_bytes).saturating_add(whole_pages(receive_bytes))
    }

    /// Maps at least `len` bytes.
    pub(crate) fn new(memory: &PoolMemory, len: usize) -> Result<Self, Error> {
        if len == 0 || len > isize::MAX as usize / 2 {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the pools cannot be {len} bytes long"),
                "choose another number of buffers",
            ));
        }
        let mapping = match memory {
            PoolMemory::Heap => Self::heap(len)?,
            PoolMemory::HugePages => Self::huge_pages(len)?,
            #[expect(deprecated)]
            PoolMemory::File(path) => Self::file(PoolFile::open(path, len)?)?,
        };
        // After a fork, copy-on-write could move our pages away from under the adapter.
        // SAFETY: the range is this mapping, and the advice changes none of its contents.
        unsafe { mm::madvise(mapping.start.as_ptr().cast(), mapping.len, Advice::LinuxDontFork) }
            .map_err(|error| {
            Error::new(
                ErrorKind::Memory,
                format!("cannot keep pool memory `{memory}` from child processes: {error}"),
                "choose other pool memory",
            )
        })?;
        Ok(mapping)
    }

    /// The send and the receive pool, on separate pages since their access rights differ.
    ///
    /// # Panics
    ///
    /// If the mapping is shorter than [`Mapping::len_for`] says.
    pub(crate) fn split(&self, send_bytes: usize, receive_bytes: usize) -> [NonNull<[u8]>; 2] {
        assert!(Self::len_for(send_bytes, receive_bytes) <= self.len - self.pools_offset);
        [(0, send_bytes), (whole_pages(send_bytes), receive_bytes)].map(|(offset, len)| {
            // SAFETY: the assertion keeps both pools inside the mapping.
            let start = unsafe { self.start.add(self.pools_offset + offset) };
            NonNull::slice_from_raw_parts(start, len)
        })
    }

    fn heap(len: usize) -> Result<Self, Error> {
        Self::anonymous(whole_pages(len), MapFlags::empty()).map_err(|error| {
            Error::new(
                ErrorKind::Memory,
                format!("cannot map {len} bytes for the pools: {error}"),
                "free some memory, or raise the address-space limit (ulimit -v)",
            )
        })
    }

    fn huge_pages(len: usize) -> Result<Self, Error> {
        let page = meminfo("Hugepagesize").filter(|&size| size > 0).ok_or_else(|| {
            Error::new(
                ErrorKind::Memory,
                "this kernel offers no huge pages",
                "choose the pool memory `heap`",
            )
        })? * 1024;
        let pages = len.div_ceil(page);
        Self::anonymous(pages * page, MapFlags::HUGETLB).map_err(|error| {
            let [total, free, promised] = ["HugePages_Total", "HugePages_Free", "HugePages_Rsvd"]
                .map(|field| meminfo(field).unwrap_or(0));
            Error::new(
                ErrorKind::Memory,
                format!(
                    "cannot map {pages} huge pages of {} KiB for the pools, with {} free: {error}",
                    page / 1024,
                    free.saturating_sub(promised),
                ),
                format!("reserve more with `sysctl vm.nr_hugepages={}`", total + pages),
            )
        })
    }

    fn anonymous(len: usize, flags: MapFlags) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, MapFlags::PRIVATE | flags)
        }?;
        Self::adopt(start, len)
    }

    fn file(file: PoolFile) -> Result<Self, Error> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start = unsafe {
            mm::mmap(ptr::null_mut(), file.len(), READ_WRITE, MapFlags::SHARED, &file, 0)
        };
        let mut mapping = start
            .map_err(io::Error::from)
            .and_then(|start| Self::adopt(start, file.len()))
            .map_err(|error| file.cannot_map(&error))?;
        let mark = file.mark();
        // The mark goes through the mapping because hugetlbfs has no write().
        // SAFETY: the file's length includes a page for the mark, and its lock is ours.
        unsafe { mapping.start.as_ptr().copy_from_nonoverlapping(mark.as_ptr(), mark.len()) };
        mapping.pools_offset = whole_pages(mark.len());
        mapping.file = Some(file);
        Ok(mapping)
    }

    fn adopt(start: *mut c_void, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len, pools_offset: 0, file: None })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: the range is this mapping. Its users hold raw pointers, and stop before they drop it.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}

fn meminfo(field: &str) -> Option<usize> {
    let text = fs::read_to_string("/proc/meminfo").ok()?;
    let line = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'))?;
    line.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
    use std::path::Path;

    use super::*;

    const POOL: usize = 10_000;

    fn map(memory: &PoolMemory) -> Result<Mapping, Error> {
        Mapping::new(memory, Mapping::len_for(POOL, POOL))
    }

    fn map_file(path: &Path) -> Result<Mapping, Error> {
        // SAFETY: no test borrows from a pool.
        map(&unsafe { PoolMemory::file(path) })
    }

    fn fill(mapping: &Mapping) {
        for pool in mapping.split(POOL, POOL) {
            // SAFETY: the pool is mapped, and nothing else uses it.
            unsafe { pool.cast::<u8>().write_bytes(0xa5, pool.len()) };
        }
    }

    #[test]
    fn kinds_read_back_as_they_print() {
        for text in ["heap", "hugepages", "file:/dev/shm/a:b"] {
            assert_eq!(text.parse::<PoolMemory>().unwrap().to_string(), text);
        }
        for text in ["", "file:", "file", "/dev/shm/pool"] {
            assert!(text.parse::<PoolMemory>().is_err(), "{text}");
        }
    }

    #[test]
    fn pools_share_no_page_and_no_child_inherits_them() {
        let mapping = map(&PoolMemory::Heap).unwrap();
        let [send, receive] = mapping.split(POOL, POOL).map(|pool| pool.addr().get());
        assert_eq!([send, receive].map(|start| start % rustix::param::page_size()), [0, 0]);
        assert!(send + POOL <= receive);

        let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
        let holds_pool = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            Some((start?..end?).contains(&send))
        };
        let mut entry = smaps.lines().skip_while(|line| holds_pool(line) != Some(true));
        let flags = entry.find(|line| line.starts_with("VmFlags:")).unwrap();
        assert!(flags.split(' ').any(|flag| flag == "dc"), "{flags}");
    }

    #[test]
    fn missing_huge_pages_are_an_error_with_a_remedy() {
        let error = Mapping::new(&PoolMemory::HugePages, 1 << 42).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Memory);
        assert!(error.cause().contains("huge pages"), "{error}");
    }

    #[test]
    fn a_file_that_holds_data_is_left_alone() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("pool");
        let data_after_zeros = [vec![0; 1 << 20], vec![1]].concat();
        for contents in [b"precious".to_vec(), vec![7; 1 << 20], data_after_zeros] {
            fs::write(&path, &contents).unwrap();
            let error = map_file(&path).unwrap_err();
            assert!(error.cause().contains("holds data"), "{error}");
            assert!(fs::read(&path).unwrap() == contents);
        }
    }

    #[test]
    fn a_prepared_file_must_be_large_enough_and_keeps_its_size() {
        let file = tempfile::NamedTempFile::new().unwrap();
        file.as_file().set_len(100).unwrap();
        let error = map_file(file.path()).unwrap_err();
        assert!(error.cause().contains("100 bytes"), "{error}");

        file.as_file().set_len(1 << 20).unwrap();
        fill(&map_file(file.path()).unwrap());
        assert_eq!(fs::metadata(file.path()).unwrap().len(), 1 << 20);
    }

    #[test]
    fn a_file_serves_one_driver_at_a_time_and_again_after_a_crash() {
        let directory = tempfile::tempdir().unwrap();
        let [path, left_behind] = ["pool", "crashed"].map(|name| directory.path().join(name));
        let mapping = map_file(&path).unwrap();
        fill(&mapping);
        let error = map_file(&path).unwrap_err();
        assert!(error.cause().contains("in use"), "{error}");

        fs::copy(&path, &left_behind).unwrap();
        drop(mapping);
        assert!(!path.exists());
        #[expect(deprecated)]
        let memory = PoolMemory::File(left_behind.clone());
        fill(&Mapping::new(&memory, 1 << 20).unwrap());
        assert!(left_behind.exists());
    }

    #[test]
    fn only_what_can_be_mapped_is_accepted() {
        fill(&map_file(Path::new("/dev/zero")).unwrap());
        let directory = tempfile::tempdir().unwrap();
        for path in [Path::new("/dev/null"), directory.path(), &directory.path().join("no/pool")] {
            let error = map_file(path).unwrap_err();
            assert!(error.cause().contains(path.to_str().unwrap()), "{error}");
        }
    }

    fn create(path: &Path, mode: u32) -> fs::File {
        let file = fs::File::create_new(path).unwrap();
        file.set_permissions(fs::Permissions::from_mode(mode)).unwrap();
        file
    }

    #[test]
    fn a_missing_device_is_not_created_even_through_a_link() {
        let directory = tempfile::tempdir().unwrap();
        let [device, link] =
            [Path::new("/dev"), directory.path()].map(|it| it.join("ipoib-absent"));
        symlink(&device, &link).unwrap();
        for path in
            [&device, &link, Path::new("/dev/shm/../ipoib-absent"), Path::new("/sys/absent")]
        {
            let error = map_file(path).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NotFound, "{error}");
            assert!(error.cause().contains("pool device"), "{error}");
        }
        assert!(!device.exists());
    }

    #[test]
    fn a_missing_file_is_created_for_its_owner_alone_even_through_a_link() {
        let directory = tempfile::tempdir_in("/dev/shm").unwrap();
        let [pool, link] = ["pool", "link"].map(|name| directory.path().join(name));
        symlink("pool", &link).unwrap();
        for path in [&pool, &link] {
            let _mapping = map_file(path).unwrap();
            assert_eq!(fs::metadata(&pool).unwrap().mode() & 0o777, 0o600);
        }
    }

    #[test]
    fn whoever_has_opened_or_linked_a_file_sees_no_packet() {
        for (mode, is_linked) in [(0o644, false), (0o620, false), (0o600, true)] {
            let directory = tempfile::tempdir().unwrap();
            let [pool, link] = ["pool", "link"].map(|name| directory.path().join(name));
            let opened_before = create(&pool, mode);
            if is_linked {
                fs::hard_link(&pool, &link).unwrap();
            }
            let mapping = map_file(&pool).unwrap();
            fill(&mapping);
            assert_eq!(opened_before.metadata().unwrap().len(), 0);
            assert_eq!(fs::metadata(&pool).unwrap().mode() & 0o777, 0o600);
            assert!(fs::read(&pool).unwrap().contains(&0xa5));
            assert!(map_file(&pool).unwrap_err().cause().contains("in use"));
            drop(mapping);
            assert!(pool.exists());
        }
    }

    #[test]
    fn a_private_or_nameless_file_is_used_as_it_is() {
        let directory = tempfile::tempdir().unwrap();
        let [private, removed] = ["private", "removed"].map(|name| directory.path().join(name));
        let files = [create(&private, 0o600), create(&removed, 0o666)];
        fs::remove_file(removed).unwrap();
        let by_descriptor = format!("/proc/self/fd/{}", files[1].as_raw_fd()).into();
        for (path, file) in [private, by_descriptor].iter().zip(&files) {
            fill(&map_file(path).unwrap());
            assert!(file.metadata().unwrap().len() > 2 * POOL as u64);
        }
    }

    #[test]
    fn another_users_file_or_link_is_refused_untouched() {
        let directory = tempfile::tempdir().unwrap();
        let [theirs, ours, link] = ["theirs", "ours", "link"].map(|it| directory.path().join(it));
        let files = [create(&theirs, 0o600), create(&ours, 0o600)];
        symlink(&ours, &link).unwrap();
        for path in [theirs, link] {
            if let Err(error) = lchown(&path, Some(65534), None) {
                assert!(std::env::var("CI").as_deref() != Ok("true"), "it needs root: {error}");
                return eprintln!("skipped, since it needs root: {error}");
            }
            let error = map_file(&path).unwrap_err();
            assert!(error.cause().contains("belongs to user 65534"), "{error}");
        }
        assert_eq!(files.map(|file| file.metadata().unwrap().len()), [0, 0]);
    }
}
