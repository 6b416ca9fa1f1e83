//! Memory that the caller lends, and which parts of it ports have.

use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::panic::AssertUnwindSafe;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use ipoib_netstack::{Error, ErrorKind};

pub(super) enum Offer {
    DmaBuf(OwnedFd),
    Mapped { memory: NonNull<[u8]>, _owner: Box<dyn Send + Sync> },
}

// SAFETY: the caller of `PoolMemory::mapped` vouches that the memory is valid from any thread.
unsafe impl Send for Offer {}
// SAFETY: this type never reads it.
unsafe impl Sync for Offer {}

pub(super) struct Lent {
    /// It never changes, so a panic cannot leave it half changed.
    pub offer: AssertUnwindSafe<Offer>,
    taken: Mutex<Vec<Range<u64>>>,
}

/// One port's part, which no other gets until this is dropped.
#[derive(Debug)]
pub(super) struct Lease {
    pub lent: Arc<Lent>,
    bytes: Range<u64>,
}

impl Lent {
    pub fn new(offer: Offer) -> Arc<Self> {
        Arc::new(Self { offer: AssertUnwindSafe(offer), taken: Mutex::default() })
    }

    /// `size` is that of the whole.
    pub fn lease(self: &Arc<Self>, bytes: Range<u64>, size: u64) -> Result<Lease, Error> {
        if bytes.end > size {
            let cause =
                format!("{self} has {size} bytes, and the pools would end at {}", bytes.end);
            return Err(Error::new(
                ErrorKind::Memory,
                cause,
                "give more, or configure fewer slots",
            ));
        }
        let mut taken = self.taken.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(other) = taken.iter().find(|it| it.start < bytes.end && bytes.start < it.end) {
            let cause = format!("another port has its pools in {self}, up to offset {}", other.end);
            return Err(Error::new(
                ErrorKind::Memory,
                cause,
                "give each port an offset of its own",
            ));
        }
        taken.push(bytes.clone());
        Ok(Lease { lent: self.clone(), bytes })
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.lent
            .taken
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .retain(|it| *it != self.bytes);
    }
}

impl PartialEq for Lent {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Lent {}

impl fmt::Display for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.offer.0 {
            Offer::DmaBuf(_) => "the dma-buf",
            Offer::Mapped { .. } => "the mapped memory",
        })
    }
}

impl fmt::Debug for Lent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
