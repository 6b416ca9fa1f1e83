//! A guest's virtio-net card while it runs (virtio 1.2 §5.1): frames out of one ring, and into the other.

use std::fs::File;
use std::io::Write;
use std::iter;
use std::sync::Arc;

use ipoib_netstack::internal::wire::virtio::Offload;
use virtio_bindings::virtio_config::{VIRTIO_F_ANY_LAYOUT, VIRTIO_F_IN_ORDER, VIRTIO_F_VERSION_1};
use virtio_bindings::virtio_net as net;
use virtio_bindings::virtio_ring::VIRTIO_RING_F_INDIRECT_DESC;

use super::memory::{Memory, Span};
use super::ring::{Breach, Layout, MOST_SPANS, Ring};

const TAKES_CHECKSUMS: u64 = 1 << net::VIRTIO_NET_F_GUEST_CSUM;
const TAKES_SEGMENTS: u64 = TAKES_CHECKSUMS
    | 1 << net::VIRTIO_NET_F_GUEST_TSO4
    | 1 << net::VIRTIO_NET_F_GUEST_TSO6
    | 1 << net::VIRTIO_NET_F_GUEST_ECN;
const MERGES_BUFFERS: u64 = 1 << net::VIRTIO_NET_F_MRG_RXBUF;

/// A guest that reconnects must find all that it had, so no later release may offer less.
pub const FEATURES: u64 = TAKES_SEGMENTS
    | MERGES_BUFFERS
    | 1 << net::VIRTIO_NET_F_CSUM
    | 1 << net::VIRTIO_NET_F_HOST_TSO4
    | 1 << net::VIRTIO_NET_F_HOST_TSO6
    | 1 << net::VIRTIO_NET_F_HOST_ECN
    | 1 << VIRTIO_RING_F_INDIRECT_DESC
    | 1 << VIRTIO_F_ANY_LAYOUT
    | 1 << VIRTIO_F_IN_ORDER
    | 1 << VIRTIO_F_VERSION_1;

/// The offload header, and the count of buffers behind it.
const LONG_HEADER: usize = Offload::LEN + 2;
/// An Ethernet header with a VLAN tag.
pub const PEEK: usize = 18;

/// What the VM's process has said of a ring.
#[derive(Clone, Default)]
pub struct Queue {
    pub layout: Layout,
    /// The guest writes to one for our attention, and we write to the other for its.
    pub kick: Option<Arc<File>>,
    pub call: Option<Arc<File>>,
}

impl Queue {
    fn interrupt(&self) {
        // It does not wait, and if it is full then an interrupt is due already.
        let _ = self.call.as_deref().map(|mut call| call.write(&1u64.to_ne_bytes()));
    }
}

/// A frame that is still in the guest's memory.
#[derive(Clone, Copy)]
pub struct Glimpse {
    pub offload: Offload,
    pub len: usize,
    /// The descriptors that it has.
    pub parts: usize,
    head: u16,
}

impl Glimpse {
    /// About how many segments it is to be cut into. 0 if it is whole.
    #[inline]
    pub fn pieces(&self) -> usize {
        self.len.checked_div(self.offload.gso_size.into()).unwrap_or(0)
    }
}

/// Why a frame was not delivered.
#[derive(Debug, PartialEq, Eq)]
pub enum Refusal {
    NoBuffer,
    /// For one buffer, of a guest that does not merge them. A shorter frame may still fit.
    TooLong,
    Broken(Breach),
}

impl From<Breach> for Refusal {
    fn from(breach: Breach) -> Self {
        Self::Broken(breach)
    }
}

pub struct Card {
    memory: Arc<Memory>,
    features: u64,
    header_len: usize,
    receive: Ring,
    send: Ring,
    queues: [Queue; 2],
    /// Those of the frame that is being read, and of the one that is being written.
    reading: Vec<Span>,
    writing: Vec<Span>,
    asks_for_kicks: bool,
}

/// The header's integers are little-endian in the guest's memory.
fn swapped(it: Offload) -> Offload {
    let [hdr_len, gso_size, csum_start, csum_offset] =
        [it.hdr_len, it.gso_size, it.csum_start, it.csum_offset].map(u16::to_le);
    Offload { hdr_len, gso_size, csum_start, csum_offset, ..it }
}

impl Card {
    /// With the queue that the guest receives on, and then the one that it sends on.
    pub fn new(memory: Arc<Memory>, features: u64, queues: [Queue; 2]) -> Result<Self, Breach> {
        let (receive, send) =
            (Ring::open(&memory, queues[0].layout)?, Ring::open(&memory, queues[1].layout)?);
        // A frame that finds no buffer is dropped, so new buffers are no news.
        receive.ask_for_kicks(&memory, false);
        send.ask_for_kicks(&memory, false);
        // An earlier card may have used buffers, and then not told the guest, or told another file.
        queues.iter().for_each(Queue::interrupt);
        let is_short = features & (MERGES_BUFFERS | 1 << VIRTIO_F_VERSION_1) == 0;
        Ok(Self {
            memory,
            features,
            header_len: if is_short { Offload::LEN } else { LONG_HEADER },
            receive,
            send,
            queues,
            reading: Vec::with_capacity(MOST_SPANS),
            writing: Vec::with_capacity(2 * MOST_SPANS),
            asks_for_kicks: false,
        })
    }

    pub fn positions(&self) -> [u16; 2] {
        [self.receive.position(), self.send.position()]
    }

    pub fn kick(&self) -> Option<&File> {
        self.queues[1].kick.as_deref()
    }

    pub fn takes_segments(&self) -> bool {
        self.features & TAKES_SEGMENTS == TAKES_SEGMENTS
    }

    /// Whether the guest can do the work that is left on a frame.
    #[inline]
    pub fn takes(&self, offload: &Offload) -> bool {
        match offload.segmentation() {
            Offload::GSO_NONE => !offload.needs_checksum() || self.features & TAKES_CHECKSUMS != 0,
            Offload::GSO_TCPV4 | Offload::GSO_TCPV6 => self.takes_segments(),
            _ => false,
        }
    }

    /// The next frame that the guest has sent, whose `start` is copied. It stays until [`Card::finish`].
    #[inline(always)]
    pub fn glimpse(&mut self, start: &mut [u8; PEEK]) -> Result<Option<Glimpse>, Breach> {
        let memory = &*self.memory;
        if self.send.waiting(memory, 1)? == 0 {
            return Ok(None);
        }
        if std::mem::take(&mut self.asks_for_kicks) {
            self.send.ask_for_kicks(memory, false);
        }
        self.reading.clear();
        let (head, total) = self.send.walk(memory, 0, false, &mut self.reading)?;
        let len = total.checked_sub(self.header_len).ok_or(Breach("a frame has no header"))?;
        self.send.warm_up(memory, total, false);
        let mut bytes = [0; 16];
        match self.reading[..] {
            // Two loads cost much less than two calls to copy.
            [span, ..] if span.len >= LONG_HEADER + PEEK => {
                bytes = memory.load::<u128>(span, 0).to_ne_bytes();
                start[..16]
                    .copy_from_slice(&memory.load::<u128>(span, self.header_len).to_ne_bytes());
                start[16..]
                    .copy_from_slice(&memory.load::<u16>(span, self.header_len + 16).to_ne_bytes());
            }
            _ => {
                let mut slowly = [0; Offload::LEN];
                memory.gather(&self.reading, 0, &mut slowly);
                bytes[..Offload::LEN].copy_from_slice(&slowly);
                memory.gather(&self.reading, self.header_len, start);
            }
        }
        let mut offload = swapped(Offload::parse(&bytes).unwrap_or_default());
        // Only a device may say that a checksum has been verified.
        offload.flags &= Offload::NEEDS_CSUM;
        if offload.segmentation() == Offload::GSO_NONE {
            (offload.gso_type, offload.gso_size) = (Offload::GSO_NONE, 0);
        }
        Ok(Some(Glimpse { offload, len, parts: self.reading.len(), head }))
    }

    /// Copies a part of the frame of the last glimpse.
    #[inline(always)]
    pub fn fetch(&self, at: usize, out: &mut [u8]) {
        self.memory.gather(&self.reading, self.header_len + at, out);
    }

    #[inline]
    pub fn finish(&mut self, frame: &Glimpse) {
        self.send.fill_in(0, frame.head, 0);
        self.send.advance(1);
    }

    #[inline(always)]
    pub fn deliver(&mut self, offload: &Offload, parts: &[&[u8]]) -> Result<(), Refusal> {
        let memory = &*self.memory;
        let mut left = self.header_len + parts.iter().map(|part| part.len()).sum::<usize>();
        let mut count = 0;
        self.writing.clear();
        while left > 0 {
            if count > 0 && self.features & MERGES_BUFFERS == 0 {
                return Err(Refusal::TooLong);
            }
            let waiting = self.receive.waiting(memory, count + 1)?;
            if waiting <= count || self.writing.len() >= MOST_SPANS {
                return Err(Refusal::NoBuffer);
            } else if count == 0 {
                self.receive.warm_up(memory, left, true);
            }
            let (head, room) = self.receive.walk(memory, count, true, &mut self.writing)?;
            if room < self.header_len {
                return Err(Breach("a receive buffer is shorter than its header").into());
            }
            self.receive.fill_in(count, head, room.min(left));
            (count, left) = (count + 1, left.saturating_sub(room));
        }
        let mut header = [0; LONG_HEADER];
        // Any other guest must find zeros there (§5.1.6.4.1).
        if self.features & TAKES_CHECKSUMS != 0 {
            swapped(*offload).emit(&mut header);
        }
        header[Offload::LEN..].copy_from_slice(&count.to_le_bytes());
        let header = iter::once(&header[..self.header_len]);
        memory.scatter(&self.writing, header.chain(parts.iter().copied()));
        self.receive.advance(count);
        Ok(())
    }

    /// Shows the guest all that was done since the last time.
    #[inline]
    pub fn publish(&mut self) -> Result<(), Breach> {
        for (ring, queue) in [&mut self.receive, &mut self.send].into_iter().zip(&self.queues) {
            if ring.publish(&self.memory) {
                queue.interrupt();
            }
        }
        if self.memory.has_shrunk() { Err(Breach("its memory has shrunk")) } else { Ok(()) }
    }

    /// Asks for a kick at the next frame. Returns whether there is none yet.
    pub fn arm(&mut self) -> bool {
        if !std::mem::replace(&mut self.asks_for_kicks, true) {
            self.send.ask_for_kicks(&self.memory, true);
        }
        self.send.waiting(&self.memory, 1) == Ok(0) && !self.memory.has_shrunk()
    }
}
