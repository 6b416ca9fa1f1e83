//! Survives guest memory whose file is cut short, which would otherwise end the process by SIGBUS.
//!
//! The handler puts zeros in the place of the whole mapping, and the access goes on.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{io, mem, ptr};

use rustix::fs::{MemfdFlags, ftruncate, memfd_create};
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap, mmap_anonymous};
use vm_memory::MmapRegion;

/// Two tables of regions for each socket, since a new one is mapped before the old one goes.
const MOST_MAPPINGS: usize = 1024;

struct Watch {
    /// 0 while the entry is free.
    start: AtomicUsize,
    /// Set last and cleared first, so that the handler never sees half of an entry.
    len: AtomicUsize,
    has_fired: AtomicBool,
}

static WATCHES: [Watch; MOST_MAPPINGS] = [const {
    Watch {
        start: AtomicUsize::new(0),
        len: AtomicUsize::new(0),
        has_fired: AtomicBool::new(false),
    }
}; _];
static EARLIER: OnceLock<libc::sigaction> = OnceLock::new();

pub struct Guard(&'static Watch);

impl Guard {
    /// The guard is to be dropped before the mapping.
    pub fn of(mapping: &MmapRegion) -> io::Result<Self> {
        EARLIER.get_or_init(install);
        let (start, len) = (mapping.as_ptr(), mapping.size());
        // SAFETY: the advice changes no byte. It keeps the guest's secrets out of our core dumps.
        unsafe { madvise(start.cast(), len, Advice::LinuxDontDump) }?;
        let take = |it: &&Watch| it.start.compare_exchange(0, start.addr(), SeqCst, SeqCst).is_ok();
        let watch = WATCHES.iter().find(take).ok_or(io::ErrorKind::OutOfMemory)?;
        watch.has_fired.store(false, SeqCst);
        watch.len.store(len, SeqCst);
        Ok(Self(watch))
    }

    pub fn has_fired(&self) -> bool {
        self.0.has_fired.load(SeqCst)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        self.0.len.store(0, SeqCst);
        self.0.start.store(0, SeqCst);
    }
}

fn install() -> libc::sigaction {
    // SAFETY: all zeros are a valid `sigaction`, and the handler has the form that SA_SIGINFO asks for.
    unsafe {
        let [mut action, mut earlier] = mem::zeroed::<[libc::sigaction; 2]>();
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
        libc::sigaction(libc::SIGBUS, &action, &mut earlier);
        earlier
    }
}

/// It uses only atomics and system calls.
extern "C" fn handle(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid record.
    let info = unsafe { &*info };
    // No access would be repeated after these, and the earlier action would stay for good.
    if info.si_code <= 0 || info.si_code == libc::BUS_MCEERR_AO {
        return;
    }
    // SAFETY: the record of a fault has an address.
    let address = unsafe { info.si_addr() }.addr();
    for watch in &WATCHES {
        let (start, len) = (watch.start.load(SeqCst), watch.len.load(SeqCst));
        // Another thread may have given the entry to another mapping between the two loads.
        if address.wrapping_sub(start) < len && watch.start.load(SeqCst) == start {
            watch.has_fired.store(true, SeqCst);
            // SAFETY: the faulting thread has borrowed this mapping, so it is still there.
            if unsafe { replace_with_zeros(start, len) } {
                return;
            }
            std::process::abort();
        }
    }
    if let Some(earlier) = EARLIER.get() {
        // SAFETY: it is what the kernel gave us. The fault happens again, and goes there.
        unsafe { libc::sigaction(libc::SIGBUS, earlier, ptr::null_mut()) };
    }
}

/// After a failure the range may be a hole, so nothing may touch it again.
///
/// # Safety
///
/// The range is a guest's mapping. That is only ever copied, by code that expects its bytes to
/// change at any time.
unsafe fn replace_with_zeros(start: usize, len: usize) -> bool {
    let (start, access) = (ptr::without_provenance_mut(start), ProtFlags::READ | ProtFlags::WRITE);
    let flags = MapFlags::FIXED | MapFlags::NORESERVE;
    // A host that never overcommits charges anonymous memory at once, and a file's page by page.
    let file = memfd_create(c"zeros", MemfdFlags::CLOEXEC);
    // SAFETY: the caller's promise.
    unsafe {
        match file.and_then(|file| ftruncate(&file, len as u64).map(|()| file)) {
            Ok(file) => mmap(start, len, access, flags | MapFlags::SHARED, file, 0),
            Err(_) => mmap_anonymous(start, len, access, flags | MapFlags::PRIVATE),
        }
    }
    .is_ok()
}
