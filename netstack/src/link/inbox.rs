//! Frames that wait in receive slots for the Ethernet side.

use core::ops::Range;

use super::Link;
use super::partitions::PartitionId;
use crate::adapter::{Adapter, Management};
use crate::dma::engine::PACKET;
use crate::dma::pool::{Receiving, Slot};
use crate::translate::coalesce::{MAX_HEADER, MAX_SEGMENTS, Merging, Run};
use crate::wire::ethernet::EthernetHeader;
use crate::wire::virtio::Offload;
use crate::{DropReason, MacAddress};

/// The most receive slots kept back for frames that the link makes up.
const RESERVE: usize = 8;
/// Captures and firewall rules see merged datagrams as one, so only a flood of them is merged.
const UDP_BACKLOG: usize = 8;

/// An Ethernet frame in a slot.
pub struct Frame<D> {
    pub slot: Slot<D>,
    pub bytes: Range<usize>,
}

impl<A: Adapter + Management> Link<A> {
    /// Lends the next Ethernet frame to `read`, straight from its pool slot. `None` if the last
    /// [`poll`](Self::poll) left no more.
    #[inline]
    pub fn receive<R>(&mut self, read: impl FnOnce(&[u8]) -> R) -> Option<R> {
        let result = read(self.frame(self.inbox.front()?));
        self.discard(1);
        Some(result)
    }

    /// Lends the next frame in parts, with as many segments merged into it as have valid
    /// checksums and follow in order. `write` returns whether the host took it.
    pub(crate) fn receive_coalesced(
        &mut self,
        merging: Merging,
        write: impl FnOnce(&Offload, &[&[u8]]) -> bool,
    ) -> bool {
        let merging = if self.inbox.len() < UDP_BACKLOG { Merging::Tcp } else { merging };
        let mut frames = self.inbox.iter().map(|frame| self.frame(frame));
        let Some(first) = frames.next() else { return false };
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
        if !is_taken {
            (0..count).for_each(|_| _ = self.counters.count_drop(DropReason::HostRefused));
        }
        self.discard(count);
        true
    }

    #[inline]
    fn frame(&self, frame: &Frame<Receiving>) -> &[u8] {
        &self.dma.receive.bytes(&frame.slot)[frame.bytes.clone()]
    }

    #[inline]
    pub(crate) fn take_back_lent_frame(&mut self) {
        if let Some(frame) = self.lent.take() {
            self.dma.receive.release(frame.slot);
        }
    }

    #[inline]
    fn discard(&mut self, count: usize) {
        for _ in 0..count {
            if let Some(frame) = self.inbox.pop_front() {
                self.dma.receive.release(frame.slot);
            }
        }
    }

    /// Puts `header` before the `len` bytes at [`PACKET`], and queues the frame.
    #[inline(always)]
    pub(super) fn deliver(&mut self, slot: Slot<Receiving>, header: &EthernetHeader, len: usize) {
        let bytes = PACKET - header.header_len()..PACKET + len;
        header.emit(&mut self.dma.receive.bytes_mut(&slot)[bytes.start..PACKET]);
        self.inbox.push_back(Frame { slot, bytes });
    }

    /// Queues a frame of the link's own making. Returns false if there is no slot for it.
    pub(super) fn notify(
        &mut self,
        partition: PartitionId,
        destination: MacAddress,
        ether_type: u16,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> bool {
        let Some(slot) = self.dma.receive.take() else { return false };
        let len = write(&mut self.dma.receive.bytes_mut(&slot)[PACKET..]);
        let (source, vlan) = (self.driver_mac(), self.partition(partition).vlan);
        self.deliver(slot, &EthernetHeader { destination, source, vlan, ether_type }, len);
        true
    }

    /// The source of those frames.
    pub(super) fn driver_mac(&self) -> MacAddress {
        MacAddress::for_driver(self.mac)
    }

    pub(super) fn inbox_reserve(&self) -> usize {
        RESERVE.min(self.dma.receive.slots().div_ceil(8))
    }
}
