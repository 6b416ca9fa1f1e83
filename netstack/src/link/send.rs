//! The ways into the send pool.

use core::fmt;

use super::outbound::{Origin, Packet};
use super::stations::StationId;
use super::{Frame, Link};
use crate::adapter::{Adapter, Management};
use crate::dma::engine::{BATCH, PACKET};
use crate::translate::split::{self, Split};
use crate::wire::ethernet::EthernetHeader;
use crate::wire::virtio::Offload;
use crate::{DropReason, MacAddress};

/// A TAP's sender always has more. Running further ahead of the adapter than this gains nothing,
/// and pushes the slots out of the processor's cache before they are read.
const WARM_SENDS: usize = 128;

/// Why [`Link::send`] did not send a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError {
    /// The send pool is full. Nothing was counted: poll, and offer the frame again.
    Busy,
    /// The frame was dropped, and counted under this reason.
    Dropped(DropReason),
}

impl From<DropReason> for SendError {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy => "The send pool is full; poll the link and try again.",
            Self::Dropped(reason) => reason.meaning(),
        })
    }
}

impl core::error::Error for SendError {}

impl<A: Adapter + Management> Link<A> {
    /// Copies an Ethernet frame into the send pool and converts it. It leaves with the next
    /// [`flush`](Self::flush) or [`poll`](Self::poll), or when its path is known.
    ///
    /// An IP packet over the MTU is fragmented if IPv4 allows that. Otherwise an ICMP error for the
    /// sender comes out of [`receive`](Self::receive).
    #[inline]
    pub fn send(&mut self, frame: &[u8]) -> Result<(), SendError> {
        let result = self.take_frame(frame, &Offload::default(), None);
        self.settle(result)
    }

    /// Sends a frame that a TAP has left to be segmented or checksummed. After [`SendError::Busy`],
    /// call it again with the same `next_piece`, which is 0 for a new frame and again once it is done.
    pub(crate) fn send_offloaded(
        &mut self,
        frame: &[u8],
        offload: &Offload,
        next_piece: &mut usize,
    ) -> Result<(), SendError> {
        let ahead = self.dma.staged_sends() + self.dma.posted_sends();
        if ahead >= WARM_SENDS && self.state().is_up() && !self.config.replaying {
            return Err(SendError::Busy);
        }
        let result = self.take_frame(frame, offload, Some(next_piece));
        if result != Err(SendError::Busy) {
            *next_piece = 0;
        }
        self.settle(result)
    }

    #[inline(always)]
    fn settle(&mut self, result: Result<(), SendError>) -> Result<(), SendError> {
        if let Err(SendError::Dropped(reason)) = result {
            self.counters.count_drop(reason);
        }
        if self.dma.staged_sends() >= BATCH && !self.stalled && !self.has_failed() {
            self.dma.post_sends();
        }
        result
    }

    #[inline(always)]
    fn take_frame(
        &mut self,
        frame: &[u8],
        offload: &Offload,
        next_piece: Option<&mut usize>,
    ) -> Result<(), SendError> {
        let (header, header_len) = EthernetHeader::parse(frame)?;
        let origin = self.origin_of(&header)?;
        let bytes = &frame[header_len..];
        let mtu = self.partition(origin.partition).mtu;
        if offload.segmentation() != Offload::GSO_NONE {
            let size = usize::from(offload.gso_size);
            let split = match offload.segmentation() {
                Offload::GSO_TCPV4 | Offload::GSO_TCPV6 => Split::tcp(bytes, Some(size), mtu),
                Offload::GSO_UDP_L4 => Split::udp(bytes, size, mtu),
                _ => Err(DropReason::MalformedOffload),
            };
            return self.send_split(&origin, bytes, split, next_piece);
        }
        let checksum = if offload.needs_checksum() {
            let start = usize::from(offload.csum_start).checked_sub(header_len);
            Some((start.ok_or(DropReason::MalformedOffload)?, usize::from(offload.csum_offset)))
        } else {
            None
        };
        let bytes = if bytes.len() > mtu { origin.without_padding(bytes)? } else { bytes };
        if bytes.len() > mtu {
            return self.send_oversized(&origin, bytes, checksum, next_piece);
        }
        let slot = self.dma.send.take().ok_or(SendError::Busy)?;
        let copy = &mut self.dma.send.bytes_mut(&slot)[PACKET..PACKET + bytes.len()];
        copy.copy_from_slice(bytes);
        if let Some(Err(reason)) =
            checksum.map(|(start, offset)| split::finish_checksum(copy, start, offset))
        {
            self.dma.send.release(slot);
            return Err(reason.into());
        }
        Ok(self.dispatch(&origin, Packet { slot, start: PACKET, len: bytes.len() })?)
    }

    /// Converts the frames that smoltcp has written into slots.
    #[inline]
    pub(crate) fn drain_outbox(&mut self) {
        while let Some(Frame { slot, bytes }) = self.outbox.pop_front() {
            let header = EthernetHeader::parse(&self.dma.send.bytes(&slot)[bytes.clone()]);
            let result = match header.and_then(|(header, len)| Ok((self.origin_of(&header)?, len)))
            {
                Ok((origin, header_len)) => {
                    let (start, len) = (bytes.start + header_len, bytes.len() - header_len);
                    self.dispatch(&origin, Packet { slot, start, len })
                }
                Err(reason) => {
                    self.dma.send.release(slot);
                    Err(reason)
                }
            };
            // Counted there; smoltcp has no use for the reason.
            let _ = self.settle(result.map_err(SendError::Dropped));
        }
    }

    /// Sends a group packet that the link makes up in a station's name. `write` gives its Ethernet form.
    pub(super) fn originate(
        &mut self,
        station: StationId,
        ether_type: u16,
        write: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<(), SendError> {
        let slot = self.dma.send.take().ok_or(SendError::Busy)?;
        let len = write(&mut self.dma.send.bytes_mut(&slot)[PACKET..]);
        let origin = Origin {
            partition: self.stations[station].partition,
            station,
            destination: MacAddress::BROADCAST,
            ether_type,
            is_made_up: true,
        };
        let result = self.dispatch(&origin, Packet { slot, start: PACKET, len });
        self.settle(result.map_err(SendError::Dropped))
    }
}
