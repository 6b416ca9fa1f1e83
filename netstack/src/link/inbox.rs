//! Frames that wait in receive slots for the Ethernet side.

use alloc::collections::VecDeque;
use core::ops::Range;

use crate::dma::engine::PACKET;
use crate::dma::pool::{Pool, Receiving, Slot};
use crate::translate::coalesce::{MAX_HEADER, MAX_SEGMENTS, Merging, Run};
use crate::wire::ethernet::EthernetHeader;
use crate::wire::virtio::Offload;

/// Captures and firewall rules see merged datagrams as one, so only a flood of them is merged.
const UDP_BACKLOG: usize = 8;

/// An Ethernet frame in a slot.
pub struct Frame<D> {
    pub slot: Slot<D>,
    pub bytes: Range<usize>,
}

impl<D> Frame<D> {
    #[inline]
    pub fn read<'a>(&self, pool: &'a Pool<D>) -> &'a [u8] {
        &pool.bytes(&self.slot)[self.bytes.clone()]
    }
}

/// One front end's queue.
pub struct Inbox(VecDeque<Frame<Receiving>>);

impl Inbox {
    pub fn new(receive_slots: usize) -> Self {
        Self(VecDeque::with_capacity(receive_slots))
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn frames(&self) -> impl Iterator<Item = &Frame<Receiving>> {
        self.0.iter()
    }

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
        self.0.push_back(Frame { slot, bytes });
    }

    /// The caller returns the frame's slot to the pool.
    #[inline]
    pub fn pop(&mut self) -> Option<Frame<Receiving>> {
        self.0.pop_front()
    }

    /// Lends the next frame to `read`, then frees it.
    #[inline]
    pub fn read<R>(
        &mut self,
        pool: &mut Pool<Receiving>,
        read: impl FnOnce(&[u8]) -> R,
    ) -> Option<R> {
        let result = read(self.0.front()?.read(pool));
        self.discard(pool, 1);
        Some(result)
    }

    /// Lends the next frame in parts, with as many segments merged into it as have valid checksums
    /// and follow in order, then frees them. Returns how many frames that was, and `write`'s result.
    #[inline]
    pub fn read_merged(
        &mut self,
        pool: &mut Pool<Receiving>,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> Option<(usize, bool)> {
        let merging = if self.len() < UDP_BACKLOG { Merging::Tcp } else { merging };
        let mut frames = self.0.iter().map(|frame| frame.read(pool));
        let first = frames.next()?;
        let mut run = frames.len().checked_sub(1).and_then(|_| Run::start(first, merging));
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
        self.discard(pool, count);
        Some((count, is_taken))
    }

    #[inline]
    fn discard(&mut self, pool: &mut Pool<Receiving>, count: usize) {
        for _ in 0..count {
            if let Some(frame) = self.0.pop_front() {
                pool.release(frame.slot);
            }
        }
    }
}
