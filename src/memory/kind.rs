//! The kinds of memory that pools can lie in.

use std::fmt;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::ptr::NonNull;
use std::str::FromStr;
use std::sync::Arc;

use ipoib_netstack::{Error, ErrorKind};

use super::lent::{Lent, Offer};

/// Beyond any device, and far from where a sum of offsets would overflow.
const MOST_OFFSET: u64 = 1 << 48;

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
    /// What the other functions of this type give.
    #[doc(hidden)]
    Placed(Placed),
}

/// Only this crate can make one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    pub(super) source: Source,
    pub(super) offset: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Source {
    /// With `is_beside`, a free part of a file in which a spare port or a predecessor has pools too.
    File {
        path: PathBuf,
        is_beside: bool,
    },
    /// A device that makes dma-bufs.
    Allocator(PathBuf),
    Lent(Arc<Lent>),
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

    /// A dma-buf that the CPU can map. A real port registers it with `ibv_reg_dmabuf_mr`.
    ///
    /// # Safety
    ///
    /// While a port has it, nothing else writes to the part that holds the pools, through any
    /// mapping, file or device. Frames are lent straight from it.
    pub unsafe fn dmabuf(descriptor: OwnedFd) -> Self {
        Self::of(Source::Lent(Lent::new(Offer::DmaBuf(descriptor))))
    }

    /// Memory that the caller has mapped, such as CUDA's pinned host memory. It starts on a page.
    /// `owner` is dropped once nothing can touch the memory any more, so its `Drop` may free it.
    ///
    /// Its mapping is left as it is, so whether a child process inherits it is up to the caller.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the memory is initialised, and valid for reads and writes from any
    /// thread. While a port has it, nothing else reads or writes the part that holds the pools.
    pub unsafe fn mapped(memory: NonNull<[u8]>, owner: impl Send + Sync + 'static) -> Self {
        Self::of(Source::Lent(Lent::new(Offer::Mapped { memory, _owner: Box::new(owner) })))
    }

    /// The same memory from `offset` on, as behind the registers of a device. What lies before that
    /// is never touched. Ports can share a dma-buf or a mapping, at offsets far enough apart.
    ///
    /// # Errors
    ///
    /// For the heap and huge pages, and unless the offset is a multiple of the page size.
    pub fn at_offset(self, offset: u64) -> Result<Self, Error> {
        let page = rustix::param::page_size() as u64;
        if !offset.is_multiple_of(page) || offset > MOST_OFFSET {
            let cause = format!("the pools cannot begin at offset {offset}");
            let remedy = format!("expected a multiple of {page}, up to {MOST_OFFSET:#x}");
            return Err(Error::new(ErrorKind::InvalidInput, cause, remedy));
        }
        match self.placed() {
            Some(placed) => Ok(Self::Placed(Placed { offset, ..placed })),
            None if offset == 0 => Ok(self),
            None => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("pool memory `{self}` has no offsets"),
                "give an offset only with a file, a device or a dma-buf",
            )),
        }
    }

    /// The same memory, for a port that is opened beside another of this driver or its predecessor.
    pub(crate) fn beside_others(self) -> Self {
        match self.placed() {
            Some(Placed { source: Source::File { path, .. }, offset }) => {
                Self::Placed(Placed { source: Source::File { path, is_beside: true }, offset })
            }
            _ => self,
        }
    }

    fn of(source: Source) -> Self {
        Self::Placed(Placed { source, offset: 0 })
    }

    /// `None` for anonymous memory.
    #[expect(deprecated)]
    pub(super) fn placed(&self) -> Option<Placed> {
        match self {
            Self::Heap | Self::HugePages => None,
            Self::File(path) => Some(Placed {
                source: Source::File { path: path.clone(), is_beside: false },
                offset: 0,
            }),
            Self::Placed(placed) => Some(placed.clone()),
        }
    }
}

/// `heap`, `hugepages`, `file:PATH`, or `dmabuf:PATH` for a new dma-buf from `/dev/udmabuf` or from a
/// heap in `/dev/dma_heap`.
///
/// This is for an operator's setting: whoever writes `file:PATH` makes the promise of
/// [`PoolMemory::file`]. A program that chooses the path itself calls that function.
#[expect(deprecated)]
impl FromStr for PoolMemory {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match (text, text.split_once(':').filter(|(_, path)| !path.is_empty())) {
            ("heap", _) => Ok(Self::Heap),
            ("hugepages", _) => Ok(Self::HugePages),
            (_, Some(("file", path))) => Ok(Self::File(path.into())),
            (_, Some(("dmabuf", path))) => Ok(Self::of(Source::Allocator(path.into()))),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                format!("`{text}` is not a kind of pool memory"),
                "expected heap, hugepages, file:PATH or dmabuf:PATH",
            )),
        }
    }
}

impl fmt::Display for PoolMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.placed().map(|placed| placed.source) {
            None if *self == Self::Heap => f.write_str("heap"),
            None => f.write_str("hugepages"),
            Some(Source::File { path, .. }) => write!(f, "file:{}", path.display()),
            Some(Source::Allocator(path)) => write!(f, "dmabuf:{}", path.display()),
            Some(Source::Lent(lent)) => lent.fmt(f),
        }
    }
}
