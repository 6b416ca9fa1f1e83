//! A guest's memory. It changes under us, so it is only ever copied, and never lent as a slice.

use std::fs::File;
use std::io;

use vm_memory::{ByteValued, FileOffset, MmapRegion, VolatileMemory, VolatileSlice};

use super::shrinkage::Guard;

/// What one message of the protocol can name.
pub const MOST_REGIONS: usize = 8;

/// Where a region lies for each party, as the VM's process describes it.
#[derive(Clone, Copy)]
pub struct Place {
    pub in_guest: u64,
    pub in_process: u64,
    pub in_file: u64,
    pub len: u64,
}

struct Region {
    /// Declared first, so that it ends before the addresses are free for something else.
    guard: Guard,
    mapping: MmapRegion,
    place: Place,
}

pub struct Memory(Vec<Region>);

/// Bytes that are known to lie in one region.
#[derive(Clone, Copy)]
pub struct Span {
    region: usize,
    offset: usize,
    pub len: usize,
}

impl Memory {
    pub fn map(regions: impl ExactSizeIterator<Item = (Place, File)>) -> io::Result<Self> {
        if regions.len() > MOST_REGIONS {
            return Err(io::Error::other("its memory has more than 8 regions"));
        }
        let map = |(place, file): (Place, File)| {
            // A fault on any other file could wait for a disk or a network, and stall all traffic.
            let system = rustix::fs::fstatfs(&file)?;
            let is_in_memory = match system.f_type as u32 {
                kind if kind == libc::HUGETLBFS_MAGIC as u32 => {
                    place.len.is_multiple_of(system.f_bsize as u64)
                }
                kind => kind == libc::TMPFS_MAGIC as u32,
            };
            if !is_in_memory {
                return Err(io::Error::other("its memory is not a memfd, or whole huge pages"));
            } else if place.in_file.saturating_add(place.len) > file.metadata()?.len() {
                return Err(io::Error::other("its memory is smaller than it says"));
            }
            let len = usize::try_from(place.len).map_err(io::Error::other)?;
            let mapping = MmapRegion::from_file(FileOffset::new(file, place.in_file), len)
                .map_err(io::Error::other)?;
            Ok(Region { guard: Guard::of(&mapping)?, mapping, place })
        };
        regions.map(map).collect::<io::Result<_>>().map(Self)
    }

    /// Whether some of it was found missing. That part has since read as zeros.
    pub fn has_shrunk(&self) -> bool {
        self.0.iter().any(|region| region.guard.has_fired())
    }

    /// As much of these bytes of the guest's as lies in one region.
    #[inline]
    pub fn locate(&self, address: u64, len: usize) -> Option<Span> {
        self.search(address, len, |place| place.in_guest)
    }

    /// The same for an address in the VM's process, which is how the rings are given.
    pub fn locate_in_process(&self, address: u64, len: usize) -> Option<Span> {
        self.search(address, len, |place| place.in_process)
    }

    #[inline(always)]
    fn search(&self, address: u64, len: usize, start: fn(&Place) -> u64) -> Option<Span> {
        self.0.iter().enumerate().find_map(|(region, Region { place, .. })| {
            let offset = address.checked_sub(start(place)).filter(|&it| it < place.len)? as usize;
            Some(Span { region, offset, len: len.min(place.len as usize - offset) })
        })
    }

    /// `len` bytes of a span of this memory, from `at` on.
    #[inline(always)]
    pub fn bytes(&self, span: Span, at: usize, len: usize) -> VolatileSlice<'_> {
        debug_assert!(at + len <= span.len);
        self.0[span.region].mapping.get_slice(span.offset + at, len).expect("it was located")
    }

    #[inline(always)]
    pub fn load<T: ByteValued>(&self, span: Span, at: usize) -> T {
        self.bytes(span, at, size_of::<T>()).get_ref(0).expect("it has the size").load()
    }

    /// Fills `out` from the spans, taken as one, skipping `skip` bytes.
    #[inline(always)]
    pub fn gather(&self, spans: &[Span], mut skip: usize, mut out: &mut [u8]) {
        for &span in spans {
            let at = skip.min(span.len);
            let (now, later) = out.split_at_mut(out.len().min(span.len - at));
            self.bytes(span, at, now.len()).copy_to(now);
            if later.is_empty() {
                return;
            }
            (skip, out) = (skip - at, later);
        }
        out.fill(0);
    }

    /// Writes the parts one after another, as far as the spans have room.
    #[inline(always)]
    pub fn scatter<'a>(&self, spans: &[Span], parts: impl Iterator<Item = &'a [u8]>) {
        let (mut place, mut at) = (0, 0);
        for mut part in parts {
            while let Some(&span) = spans.get(place) {
                let (now, later) = part.split_at(part.len().min(span.len - at));
                self.bytes(span, at, now.len()).copy_from(now);
                if later.is_empty() {
                    at += now.len();
                    break;
                }
                (place, at, part) = (place + 1, 0, later);
            }
        }
    }
}
