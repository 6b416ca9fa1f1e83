//! Makes a dma-buf with one of the kernel's two allocators.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::path::Path;

use ipoib_netstack::{Error, ErrorKind};
use rustix::fs::{self, MemfdFlags, SealFlags, SeekFrom};
use rustix::ioctl::opcode;

/// From linux/magic.h.
const DMA_BUF_MAGIC: i128 = 0x444d_4142;

/// `struct udmabuf_create` of linux/udmabuf.h.
#[repr(C)]
struct UdmabufCreate {
    memfd: u32,
    flags: u32,
    offset: u64,
    size: u64,
}

/// `struct dma_heap_allocation_data` of linux/dma-heap.h.
#[repr(C)]
struct HeapAllocation {
    len: u64,
    fd: u32,
    fd_flags: u32,
    heap_flags: u64,
}

const UDMABUF_CLOEXEC: u32 = 1;

/// Another device would take the request for something else, so they are told by their names.
pub(super) fn allocate(path: &Path, len: u64) -> Result<OwnedFd, Error> {
    let failure = |error: io::Error| {
        let (kind, remedy) = match error.kind() {
            io::ErrorKind::NotFound => (
                ErrorKind::NotFound,
                "it takes a kernel with CONFIG_UDMABUF or CONFIG_DMABUF_HEAPS",
            ),
            io::ErrorKind::PermissionDenied => {
                (ErrorKind::PermissionDenied, "give this user the device with a udev rule")
            }
            _ => (ErrorKind::Memory, "use fewer slots, or for udmabuf raise its size_limit_mb"),
        };
        let cause = format!("cannot get a dma-buf of {len} bytes from {}: {error}", path.display());
        Error::new(kind, cause, remedy).with_source(error)
    };
    let device = path.canonicalize().map_err(failure)?;
    let make = if device.ends_with("udmabuf") {
        from_udmabuf
    } else if device.parent().is_some_and(|parent| parent.ends_with("dma_heap")) {
        |device: &File, len| from_heap(device, len, libc::O_RDWR)
    } else {
        let cause = format!("{} does not make dma-bufs", path.display());
        let remedy =
            "name /dev/udmabuf or a heap in /dev/dma_heap; for other devices, use file:PATH";
        return Err(Error::new(ErrorKind::InvalidInput, cause, remedy));
    };
    File::open(&device).and_then(|device| make(&device, len)).map_err(failure)
}

fn from_udmabuf(device: &File, size: u64) -> io::Result<OwnedFd> {
    let pages = fs::memfd_create("ipoib-pools", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
    fs::ftruncate(&pages, size)?;
    fs::fcntl_add_seals(&pages, SealFlags::SHRINK)?;
    let request =
        UdmabufCreate { memfd: pages.as_raw_fd() as u32, flags: UDMABUF_CLOEXEC, offset: 0, size };
    let code = opcode::write::<UdmabufCreate>(b'u', 0x42);
    // SAFETY: the request has the kernel's layout, and the result is a new descriptor.
    match unsafe { libc::ioctl(device.as_raw_fd(), code as _, &raw const request) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: as above.
        buffer => Ok(unsafe { OwnedFd::from_raw_fd(buffer) }),
    }
}

pub(super) fn from_heap(device: &File, len: u64, access: i32) -> io::Result<OwnedFd> {
    let fd_flags = (access | libc::O_CLOEXEC) as u32;
    let mut request = HeapAllocation { len, fd: 0, fd_flags, heap_flags: 0 };
    let code = opcode::read_write::<HeapAllocation>(b'H', 0);
    // SAFETY: the request has the kernel's layout, and on success it holds a new descriptor.
    match unsafe { libc::ioctl(device.as_raw_fd(), code as _, &raw mut request) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: as above.
        _ => Ok(unsafe { OwnedFd::from_raw_fd(request.fd as i32) }),
    }
}

/// Its size. Any other file could shrink under its mapping.
pub(super) fn measure(buffer: impl AsFd) -> Result<u64, Error> {
    let is_one = fs::fstatfs(&buffer).is_ok_and(|it| i128::from(it.f_type) == DMA_BUF_MAGIC);
    is_one.then(|| fs::seek(buffer, SeekFrom::End(0)).ok()).flatten().ok_or_else(|| {
        let remedy = "export the buffer first, or for a file use PoolMemory::file";
        Error::new(ErrorKind::InvalidInput, "the descriptor is not a dma-buf", remedy)
    })
}
