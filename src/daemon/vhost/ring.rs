//! The device's side of a split virtqueue (virtio 1.2 §2.7). Each field of the guest's is read once.
//!
//! virtio-queue's own `Queue` shows each used buffer to the guest at once. The buffers of a merged
//! frame must appear together (§5.1.6.4.1), and so should a burst.

use std::sync::atomic::{AtomicU16, Ordering, fence};

use virtio_bindings::virtio_ring::{VRING_AVAIL_F_NO_INTERRUPT, VRING_USED_F_NO_NOTIFY};
use virtio_queue::desc::split::Descriptor;
use vm_memory::VolatileMemory;

use super::memory::{Memory, Span};
use super::prefetch::prefetch;

/// In one frame. Linux makes at most 47.
pub const MOST_SPANS: usize = 256;
/// What is prefetched: so many descriptors, the start of so many buffers, and so much of one.
const MOST_AHEAD: u16 = 256;
const WARM_STARTS: u16 = 12;
const START_LEN: usize = 80;
const WARM_LEN: usize = 2048;
const DESCRIPTOR: usize = size_of::<Descriptor>();
/// Both rings begin with flags and an index.
const FLAGS: usize = 0;
const INDEX: usize = 2;
const ENTRIES: usize = 4;

/// What a guest has done that no working driver does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Breach(pub &'static str);

const MISPLACED: Breach = Breach("a ring is misaligned, or lies outside its memory");
const OUTSIDE: Breach = Breach("a descriptor points outside its memory");

/// As addresses in the VM's process.
#[derive(Clone, Copy, Default)]
pub struct Layout {
    pub size: u16,
    pub descriptors: u64,
    pub available: u64,
    pub used: u64,
}

/// Buffers are used in the order in which they came, so one position serves both rings.
pub struct Ring {
    size: u16,
    descriptors: Span,
    available: Span,
    used: Span,
    next: u16,
    /// The two indices, as they were last read and last written.
    offered: u16,
    published: u16,
    /// The buffers before this one have been prefetched.
    warmed: u16,
    /// The used ring's new entries, which are written together.
    entries: Box<[u64]>,
}

#[inline(always)]
fn atomic<T>(memory: &Memory, span: Span, at: usize, access: impl FnOnce(&AtomicU16) -> T) -> T {
    access(memory.bytes(span, at, 2).get_atomic_ref(0).expect("the ring is aligned"))
}

impl Ring {
    /// It goes on from the used index. After a crash, nothing else says how far a driver had come.
    pub fn open(memory: &Memory, layout: Layout) -> Result<Self, Breach> {
        let size = usize::from(layout.size);
        if !size.is_power_of_two() {
            return Err(Breach("a ring's size is no power of two"));
        }
        let part = |address, len| {
            let span = memory.locate_in_process(address, len).filter(|span| span.len == len)?;
            memory.bytes(span, 0, 2).get_atomic_ref::<AtomicU16>(0).is_ok().then_some(span)
        };
        let used = part(layout.used, ENTRIES + 8 * size).ok_or(MISPLACED)?;
        let next = u16::from_le(memory.load(used, INDEX));
        Ok(Self {
            size: layout.size,
            descriptors: part(layout.descriptors, DESCRIPTOR * size).ok_or(MISPLACED)?,
            available: part(layout.available, ENTRIES + 2 * size).ok_or(MISPLACED)?,
            used,
            next,
            offered: next,
            published: next,
            warmed: next,
            entries: vec![0; size].into(),
        })
    }

    pub fn position(&self) -> u16 {
        self.next
    }

    /// How many buffers wait. The guest is asked only if fewer than `wanted` are known of.
    #[inline(always)]
    pub fn waiting(&mut self, memory: &Memory, wanted: u16) -> Result<u16, Breach> {
        let known = self.offered.wrapping_sub(self.next);
        if known < wanted { self.look(memory, known) } else { Ok(known) }
    }

    fn look(&mut self, memory: &Memory, known: u16) -> Result<u16, Breach> {
        let index = atomic(memory, self.available, INDEX, |it| it.load(Ordering::Acquire));
        // What has not been published is not the guest's to offer again.
        let count = u16::from_le(index).wrapping_sub(self.next);
        if count > self.size - self.next.wrapping_sub(self.published) {
            return Err(Breach("it offers more buffers than its ring holds"));
        }
        self.offered = u16::from_le(index);
        for ahead in known..count.min(MOST_AHEAD) {
            prefetch(memory.bytes(self.descriptors, self.start_of(memory, ahead), 1), false);
        }
        Ok(count)
    }

    /// Where a waiting buffer's first descriptor is, if its name is valid.
    #[inline(always)]
    fn start_of(&self, memory: &Memory, ahead: u16) -> usize {
        DESCRIPTOR * usize::from(self.head(memory, ahead) & (self.size - 1))
    }

    #[inline]
    fn place(&self, ahead: u16) -> usize {
        usize::from(self.next.wrapping_add(ahead) & (self.size - 1))
    }

    #[inline(always)]
    fn head(&self, memory: &Memory, ahead: u16) -> u16 {
        u16::from_le(memory.load(self.available, ENTRIES + 2 * self.place(ahead)))
    }

    /// Adds the memory of a waiting buffer to `spans`. Returns the buffer's name and length.
    #[inline(always)]
    pub fn walk(
        &self,
        memory: &Memory,
        ahead: u16,
        is_for_writing: bool,
        spans: &mut Vec<Span>,
    ) -> Result<(u16, usize), Breach> {
        let head = self.head(memory, ahead);
        let (mut table, mut index, mut is_indirect, mut total) = (self.descriptors, head, false, 0);
        for _ in 0..MOST_SPANS {
            let at = DESCRIPTOR * usize::from(index);
            if at + DESCRIPTOR > table.len {
                return Err(Breach("a descriptor lies outside its table"));
            }
            let descriptor: Descriptor = memory.load(table, at);
            let (mut address, mut len) = (descriptor.addr().0, descriptor.len() as usize);
            if descriptor.refers_to_indirect_table() {
                if is_indirect {
                    return Err(Breach("an indirect table names another"));
                }
                table = memory.locate(address, len).ok_or(OUTSIDE)?;
                (index, is_indirect) = (0, true);
                continue;
            }
            if descriptor.is_write_only() != is_for_writing {
                return Err(Breach("a descriptor is for the wrong direction"));
            } else if len == 0 {
                return Err(Breach("a descriptor is empty"));
            }
            while len > 0 && spans.len() < spans.capacity() {
                let span = memory.locate(address, len).ok_or(OUTSIDE)?;
                spans.push(span);
                total = span.len.saturating_add(total);
                (address, len) = (address.wrapping_add(span.len as u64), len - span.len);
            }
            if len > 0 {
                break;
            } else if !descriptor.has_next() {
                return Ok((head, total));
            }
            index = descriptor.next();
        }
        Err(Breach("a chain of descriptors loops, or is too long"))
    }

    /// Prefetches the start of the next few waiting buffers, and more of one that is nearly due, for
    /// frames of about `len` bytes.
    #[inline(always)]
    pub fn warm_up(&mut self, memory: &Memory, len: usize, is_for_writing: bool) {
        let known = self.offered.wrapping_sub(self.next);
        let done = Some(self.warmed.wrapping_sub(self.next)).filter(|&it| it <= self.size);
        for ahead in done.unwrap_or(0)..known.min(WARM_STARTS) {
            self.warm(memory, ahead, len.min(START_LEN), is_for_writing);
            self.warmed = self.next.wrapping_add(ahead + 1);
        }
        if len > START_LEN && known > 2 {
            self.warm(memory, 2, len.min(WARM_LEN), is_for_writing);
        }
    }

    #[inline(always)]
    fn warm(&self, memory: &Memory, ahead: u16, len: usize, is_for_writing: bool) {
        let address = memory.load(self.descriptors, self.start_of(memory, ahead));
        if let Some(span) = memory.locate(u64::from_le(address), len) {
            prefetch(memory.bytes(span, 0, span.len), is_for_writing);
        }
    }

    /// Notes how much was written to a waiting buffer. It counts only after [`Ring::advance`].
    #[inline]
    pub fn fill_in(&mut self, ahead: u16, head: u16, written: usize) {
        self.entries[self.place(ahead)] = (u64::from(head) | (written as u64) << 32).to_le();
    }

    #[inline]
    pub fn advance(&mut self, count: u16) {
        self.next = self.next.wrapping_add(count);
    }

    /// Shows the guest what has been used. Returns whether it wants an interrupt for that.
    #[inline]
    pub fn publish(&mut self, memory: &Memory) -> bool {
        if self.published == self.next {
            return false;
        }
        while self.published != self.next {
            let place = usize::from(self.published & (self.size - 1));
            let entry = memory.bytes(self.used, ENTRIES + 8 * place, 8);
            entry.get_ref(0).expect("it has the size").store(self.entries[place]);
            self.published = self.published.wrapping_add(1);
        }
        atomic(memory, self.used, INDEX, |it| it.store(self.next.to_le(), Ordering::Release));
        // The guest clears the flag and then reads the index, so one of us sees the other's write.
        fence(Ordering::SeqCst);
        u32::from(u16::from_le(memory.load(self.available, FLAGS))) & VRING_AVAIL_F_NO_INTERRUPT
            == 0
    }

    /// After asking, the caller looks at [`Ring::waiting`] once more.
    pub fn ask_for_kicks(&self, memory: &Memory, wants: bool) {
        let flags = if wants { 0 } else { VRING_USED_F_NO_NOTIFY as u16 };
        atomic(memory, self.used, FLAGS, |it| it.store(flags.to_le(), Ordering::Relaxed));
        fence(Ordering::SeqCst);
    }
}
