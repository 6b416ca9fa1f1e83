//! Frames that wait in receive slots for the Ethernet side.

use alloc::collections::VecDeque;
use alloc::vec::Vec;
use core::ops::Range;

use crate::Mtu;
use crate::dma::engine::PACKET;
use crate::dma::loan::Loan;
use crate::dma::pool::{Pool, Receiving, Slot};
use crate::translate::coalesce::{MAX_HEADER, MAX_SEGMENTS, Merging, Run};
use crate::translate::split::Split;
use crate::wire::ethernet::EthernetHeader;
use crate::wire::virtio::Offload;

/// Captures and firewall rules see merged datagrams as one, so only a flood of them is merged.
const UDP_BACKLOG: usize = 8;

/// A claim on a slot: the link's own, or a tray's.
pub trait Claim {
    /// Where it goes once its frame has been read.
    type Home;

    fn bytes<'a>(&'a self, home: &'a Self::Home) -> &'a [u8];

    fn release(self, home: &mut Self::Home);
}

impl<D> Claim for Slot<D> {
    type Home = Pool<D>;

    #[inline]
    fn bytes<'a>(&'a self, pool: &'a Pool<D>) -> &'a [u8] {
        pool.bytes(self)
    }

    #[inline]
    fn release(self, pool: &mut Pool<D>) {
        pool.release(self);
    }
}

impl<D> Claim for Loan<D> {
    type Home = Vec<Self>;

    #[inline]
    fn bytes<'a>(&'a self, _: &'a Vec<Self>) -> &'a [u8] {
        self.bytes()
    }

    #[inline]
    fn release(self, read: &mut Vec<Self>) {
        read.push(self);
    }
}

/// An Ethernet frame in a slot.
pub struct Frame<C> {
    pub slot: C,
    pub bytes: Range<usize>,
}

impl<C: Claim> Frame<C> {
    #[inline]
    pub fn read<'a>(&'a self, home: &'a C::Home) -> &'a [u8] {
        &self.slot.bytes(home)[self.bytes.clone()]
    }
}

pub struct Queued<C> {
    pub frame: Frame<C>,
    /// The MTU for which the packet is lent in fragments, or 0.
    cuts: u16,
    /// Whether the [`Recipients`] have seen it.
    is_sifted: bool,
}

/// Those who get their frames before the host does.
pub trait Recipients {
    /// If the frame is for one of them alone: how far that one takes merged frames.
    fn claim(&mut self, frame: &[u8]) -> Option<Merging>;

    /// The frame that was last claimed, with those that were merged into it.
    fn take(&mut self, offload: &Offload, parts: &[&[u8]]);
}

impl<C> Queued<C> {
    #[inline]
    pub fn map<T>(self, exchange: impl FnOnce(C) -> T) -> Queued<T> {
        let Self { frame: Frame { slot, bytes }, cuts, is_sifted } = self;
        Queued { frame: Frame { slot: exchange(slot), bytes }, cuts, is_sifted }
    }
}

/// One front end's queue.
pub struct Inbox<C = Slot<Receiving>> {
    queue: VecDeque<Queued<C>>,
    /// Of the first frame. Fragments are made as they are read, so they need no slots.
    next_fragment: usize,
    /// How many frames at the front were refused as one, and now go singly.
    unmerged: usize,
}

impl Inbox {
    /// Puts `header` before the `len` bytes at [`PACKET`], and queues the frame.
    #[inline(always)]
    pub fn push(
        &mut self,
        pool: &mut Pool<Receiving>,
        slot: Slot<Receiving>,
        header: &EthernetHeader,
        len: usize,
    ) {
        let bytes = PACKET - header.header_len()..PACKET + len;
        header.emit(&mut pool.bytes_mut(&slot)[bytes.start..PACKET]);
        self.queue.push_back(Queued { frame: Frame { slot, bytes }, cuts: 0, is_sifted: false });
    }

    /// See [`SideDoor::sift`](crate::internal::SideDoor::sift).
    #[inline]
    pub fn sift(
        &mut self,
        sieve: &mut Self,
        pool: &mut Pool<Receiving>,
        recipients: &mut impl Recipients,
    ) -> bool {
        let count = self.queue.iter().rev().take_while(|queued| !queued.is_sifted).count();
        sieve.queue.extend(self.queue.drain(self.queue.len() - count..));
        while let Some(front) = sieve.queue.front() {
            if let Some(merging) = recipients.claim(front.frame.read(pool)) {
                sieve.read_merged(pool, merging, |offload, parts| {
                    recipients.take(offload, parts);
                    true
                });
            } else if let Some(queued) = sieve.queue.pop_front() {
                self.queue.push_back(Queued { is_sifted: true, ..queued });
            }
        }
        count > 0
    }
}

impl<C: Claim> Inbox<C> {
    pub fn new(receive_slots: usize) -> Self {
        Self { queue: VecDeque::with_capacity(receive_slots), next_fragment: 0, unmerged: 0 }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame<C>> {
        self.queue.iter().map(|queued| &queued.frame)
    }

    /// A frame of which some fragments have been read will be read from its start.
    #[inline]
    pub fn drain(&mut self) -> impl Iterator<Item = Queued<C>> {
        (self.next_fragment, self.unmerged) = (0, 0);
        self.queue.drain(..)
    }

    #[inline]
    pub fn push_queued(&mut self, queued: Queued<C>) {
        self.queue.push_back(queued);
    }

    /// The last frame holds an IPv4 packet that may be fragmented, and must be for `mtu`.
    pub fn fragment_last(&mut self, mtu: u16) {
        if let Some(last) = self.queue.back_mut() {
            last.cuts = mtu;
        }
    }

    /// The caller returns the frame's slot to the pool.
    #[inline]
    pub fn pop(&mut self) -> Option<Frame<C>> {
        self.queue.pop_front().map(|queued| queued.frame)
    }

    /// Lends the next frame to `read`, then frees it.
    #[inline]
    pub fn read<R>(&mut self, home: &mut C::Home, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let Queued { frame, cuts: 0, .. } = self.queue.front()? else {
            return self.read_fragment(home, read);
        };
        let result = read(frame.read(home));
        self.discard(home, 1);
        Some(result)
    }

    /// The fragment is lent from the stack. It is past the adapter, which never sees it.
    #[cold]
    #[inline(never)]
    fn read_fragment<R>(&mut self, home: &mut C::Home, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let Queued { frame, cuts, .. } = self.queue.front()?;
        let (header, packet) = frame.read(home).split_at(PACKET - frame.bytes.start);
        let split = Split::fragments(packet, usize::from(*cuts)).expect("checked on arrival");
        let mut fragment = [0; PACKET + Mtu::BYTES_4096.bytes()];
        fragment[..header.len()].copy_from_slice(header);
        let len = split.write(packet, self.next_fragment, &mut fragment[header.len()..]);
        let result = read(&fragment[..header.len() + len]);
        self.next_fragment += 1;
        if self.next_fragment == split.count() {
            self.next_fragment = 0;
            self.discard(home, 1);
        }
        Some(result)
    }

    /// Lends the next frame in parts, with as many segments merged into it as have valid checksums
    /// and follow in order, then frees them. Returns whether a frame was lost to `write`'s refusal.
    #[inline]
    pub fn read_merged(
        &mut self,
        home: &mut C::Home,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> Option<bool> {
        if self.unmerged > 0 || merging == Merging::Nothing || self.queue.front()?.cuts != 0 {
            self.unmerged = self.unmerged.saturating_sub(1);
            return self.read(home, |frame| !write(&Offload::default(), &[frame]));
        }
        let merging = if self.len() < UDP_BACKLOG { Merging::Tcp } else { merging };
        let mut frames =
            self.queue.iter().map_while(|it| (it.cuts == 0).then(|| it.frame.read(home)));
        let first = frames.next()?;
        let mut run = (self.len() > 1).then(|| Run::start(first, merging)).flatten();
        let second = run
            .as_mut()
            .zip(frames.next())
            .and_then(|(run, next)| next.get(run.append(first, next)?..));
        let (count, is_taken) = match run.zip(second) {
            None => (1, write(&Offload::default(), &[first])),
            Some((mut run, second)) => {
                let mut parts: [&[u8]; 1 + MAX_SEGMENTS] = [second; _];
                for (part, next) in parts[3..].iter_mut().zip(frames) {
                    let Some(payload) = run.append(first, next) else { break };
                    *part = &next[payload..];
                }
                let mut header = [0; MAX_HEADER];
                let (offload, header_len) = run.finish(first, &mut header);
                (parts[0], parts[1]) = (&header[..header_len], &first[header_len..]);
                (run.segments(), write(&offload, &parts[..=run.segments()]))
            }
        };
        if is_taken || count == 1 {
            self.discard(home, count);
        } else {
            self.unmerged = count;
        }
        Some(!is_taken && count == 1)
    }

    #[inline]
    fn discard(&mut self, home: &mut C::Home, count: usize) {
        for _ in 0..count {
            if let Some(frame) = self.pop() {
                frame.slot.release(home);
            }
        }
    }
}
