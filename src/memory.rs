//! The memory behind the buffer pools: one mapping, which no child process inherits.
#![allow(unsafe_code)]

#[deny(unsafe_code)]
mod access;
mod dmabuf;
#[deny(unsafe_code)]
mod file;
mod kind;
mod lent;
mod part;

use std::os::fd::{AsFd, BorrowedFd};
use std::{ffi::c_void, fs, io, ptr, ptr::NonNull, sync::Arc};

use ipoib_netstack::{Error, ErrorKind};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

#[cfg(feature = "cli")]
pub(crate) use self::access::trust_next_user;
use self::file::{PoolFile, whole_pages};
pub use self::kind::PoolMemory;
use self::kind::{Placed, Source};
use self::lent::{Lease, Lent, Offer};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// Initialised, page-aligned memory that stays at one address until this is dropped.
#[derive(Debug)]
pub(crate) struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Where the pools begin: in a file, after the mark and the parts that others have.
    pools_offset: usize,
    /// Holds the lock that keeps other drivers out.
    file: Option<PoolFile>,
    /// The part of a dma-buf or of the caller's memory, and its offset there.
    lease: Option<(Lease, u64)>,
}

// SAFETY: a mapping belongs to the process and not to a thread, and this type never reads it.
unsafe impl Send for Mapping {}
// SAFETY: nothing in it changes before it is dropped.
unsafe impl Sync for Mapping {}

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
        let mapping = match memory.placed() {
            None if *memory == PoolMemory::Heap => Self::heap(len)?,
            None => Self::huge_pages(len)?,
            Some(Placed { source: Source::File { path, is_beside }, offset }) => {
                Self::file(PoolFile::open(&path, offset, len, is_beside)?)?
            }
            Some(Placed { source: Source::Allocator(path), offset }) => {
                let buffer = dmabuf::allocate(&path, offset + whole_pages(len) as u64)?;
                Self::lent(&Lent::new(Offer::DmaBuf(buffer)), offset, whole_pages(len))?
            }
            Some(Placed { source: Source::Lent(lent), offset }) => {
                Self::lent(&lent, offset, whole_pages(len))?
            }
        };
        if mapping.is_the_callers() {
            return Ok(mapping);
        }
        // After a fork, copy-on-write could move our pages away from under the adapter.
        // SAFETY: the range is this mapping, and the advice changes none of its contents.
        unsafe { mm::madvise(mapping.start.as_ptr().cast(), mapping.len, Advice::LinuxDontFork) }
            .map_err(|error| {
            Error::new(
                ErrorKind::Memory,
                format!("cannot keep pool memory `{memory}` from child processes: {error}"),
                "choose other pool memory",
            )
            .with_source(io::Error::from(error))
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

    /// The dma-buf that holds `pool`, if one does, and the pool's offset in it.
    #[cfg_attr(not(any(feature = "verbs", test)), expect(dead_code))]
    pub(crate) fn dmabuf(&self, pool: NonNull<[u8]>) -> Option<(BorrowedFd<'_>, u64)> {
        let (lease, offset) = self.lease.as_ref()?;
        let Offer::DmaBuf(buffer) = &lease.lent.offer.0 else { return None };
        Some((buffer.as_fd(), offset + (pool.addr().get() - self.start.addr().get()) as u64))
    }

    fn is_the_callers(&self) -> bool {
        self.lease.as_ref().is_some_and(|(it, _)| matches!(it.lent.offer.0, Offer::Mapped { .. }))
    }

    fn lent(lent: &Arc<Lent>, offset: u64, len: usize) -> Result<Self, Error> {
        let bytes = offset..offset + len as u64;
        match lent.offer.0 {
            Offer::Mapped { memory, .. } => {
                if !memory.addr().get().is_multiple_of(rustix::param::page_size()) {
                    let cause = "the mapped memory does not start on a page";
                    return Err(Error::new(ErrorKind::InvalidInput, cause, "align it to one"));
                }
                let lease = Some((lent.lease(bytes, memory.len() as u64)?, offset));
                // SAFETY: the lease lies inside the memory.
                let start = unsafe { memory.cast::<u8>().add(offset as usize) };
                Ok(Self { start, len, pools_offset: 0, file: None, lease })
            }
            Offer::DmaBuf(ref buffer) => {
                let lease = lent.lease(bytes, dmabuf::measure(buffer)?)?;
                let mut mapping = Self::shared(buffer, offset, len).map_err(|error| {
                    Error::new(
                        ErrorKind::Memory,
                        format!("the CPU cannot map the dma-buf: {error}"),
                        "the CPU writes each packet's headers, so export memory that it can read \
                         and write; a GPU's own memory seldom is, but its pinned host memory is",
                    )
                    .with_source(error)
                })?;
                mapping.lease = Some((lease, offset));
                Ok(mapping)
            }
        }
    }

    fn shared(file: impl AsFd, offset: u64, len: usize) -> io::Result<Self> {
        // SAFETY: the kernel chooses the address, so nothing is replaced.
        let start =
            unsafe { mm::mmap(ptr::null_mut(), len, READ_WRITE, MapFlags::SHARED, file, offset) }?;
        Self::adopt(start, len)
    }

    fn heap(len: usize) -> Result<Self, Error> {
        Self::anonymous(whole_pages(len), MapFlags::empty()).map_err(|error| {
            Error::new(
                ErrorKind::Memory,
                format!("cannot map {len} bytes for the pools: {error}"),
                "free some memory, or raise the address-space limit (ulimit -v)",
            )
            .with_source(error)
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
            .with_source(error)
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
        let mut mapping = Self::shared(&file, file.base(), file.len())
            .map_err(|error| file.cannot_map(&error))?;
        let mark = file.mark();
        // The mark goes through the mapping because hugetlbfs has no write().
        // SAFETY: the file's length includes a page for the mark, which holds no pool.
        unsafe { mapping.start.as_ptr().copy_from_nonoverlapping(mark.as_ptr(), mark.len()) };
        mapping.pools_offset = file.start();
        mapping.file = Some(file);
        Ok(mapping)
    }

    fn adopt(start: *mut c_void, len: usize) -> io::Result<Self> {
        let start = NonNull::new(start.cast()).ok_or(io::ErrorKind::AddrNotAvailable)?;
        Ok(Self { start, len, pools_offset: 0, file: None, lease: None })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        if self.is_the_callers() {
            return;
        }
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
mod tests;
