//! Packets over the MTU: segmented, fragmented, or refused with an ICMP error.

use core::ops::Range;

use super::outbound::{Origin, Packet};
use super::{Link, SendError};
use crate::DropReason;
use crate::adapter::{Adapter, Management};
use crate::dma::engine::PACKET;
use crate::dma::pool::{Sending, Slot};
use crate::translate::split::Split;
use crate::translate::{checksum, icmp};
use crate::wire::ethernet::EthernetHeader;

/// Where a packet that is too big lies.
pub enum Offender<'a> {
    Outside(&'a [u8]),
    InSlot(&'a Slot<Sending>, Range<usize>),
}

/// A transport checksum to store in the first fragment.
#[derive(Clone, Copy)]
struct Patch {
    position: usize,
    value: u16,
}

impl Patch {
    fn new(packet: &[u8], start: usize, offset: usize, mtu: usize) -> Result<Self, DropReason> {
        // A fragment may be up to seven bytes shorter than the MTU.
        let covered = packet.get(start..).filter(|_| start + offset + 2 + 7 <= mtu);
        let sum = !checksum::sum(covered.ok_or(DropReason::MalformedOffload)?);
        Ok(Self { position: start + offset, value: if sum == 0 { 0xffff } else { sum } })
    }
}

impl<A: Adapter + Management> Link<A> {
    /// `checksum` gives the start and the offset of a transport checksum that is still to be made.
    #[cold]
    pub(super) fn send_oversized(
        &mut self,
        origin: &Origin,
        packet: &[u8],
        checksum: Option<(usize, usize)>,
        next_piece: Option<&mut usize>,
    ) -> Result<(), SendError> {
        let mtu = self.partition(origin.partition).mtu;
        // A capture holds TCP as it was before its sender's adapter segmented it.
        if let Some(Ok(segments)) = self.config.replaying.then(|| Split::tcp(packet, None, mtu)) {
            return self.send_split(origin, packet, Ok(segments), next_piece);
        }
        let patch = checksum.map(|(start, offset)| Patch::new(packet, start, offset, mtu));
        self.send_pieces(
            origin,
            packet,
            Split::fragments(packet, mtu),
            next_piece,
            patch.transpose()?,
        )
    }

    pub(super) fn send_split(
        &mut self,
        origin: &Origin,
        packet: &[u8],
        split: Result<Split, DropReason>,
        next_piece: Option<&mut usize>,
    ) -> Result<(), SendError> {
        self.send_pieces(origin, packet, split, next_piece, None)
    }

    /// Without a `next_piece` to resume from, it starts only if all pieces fit.
    fn send_pieces(
        &mut self,
        origin: &Origin,
        packet: &[u8],
        split: Result<Split, DropReason>,
        next_piece: Option<&mut usize>,
        patch: Option<Patch>,
    ) -> Result<(), SendError> {
        if let Err(DropReason::TooBig) = split {
            self.report_too_big(origin, Offender::Outside(packet));
        }
        let split = split?;
        if next_piece.is_none() && split.count() > self.dma.send.free_slots() {
            let can_ever_fit = split.count() <= self.dma.send.slots();
            return Err(if can_ever_fit { SendError::Busy } else { DropReason::NoBuffer.into() });
        }
        let mut first = 0;
        let next = next_piece.unwrap_or(&mut first);
        let mut way = None;
        while *next < split.count() {
            // A replay can afford to wait for the path, and must not lose what parking cannot hold.
            if self.config.replaying && !self.parked.is_empty() {
                return Err(SendError::Busy);
            }
            let slot = self.dma.send.take().ok_or(SendError::Busy)?;
            let out = &mut self.dma.send.bytes_mut(&slot)[PACKET..];
            let len = split.write(packet, *next, out);
            if let Some(Patch { position, value }) = patch.filter(|_| *next == 0) {
                out[position..position + 2].copy_from_slice(&value.to_be_bytes());
            }
            *next += 1;
            let piece = Packet { slot, start: PACKET, len };
            match way {
                Some(way) => self.encapsulate(origin, piece, way)?,
                None => way = self.dispatch_leading(origin, piece)?,
            }
        }
        Ok(())
    }

    /// Hands the sender an ICMP error, if there is a slot for it.
    #[cold]
    pub(super) fn report_too_big(&mut self, origin: &Origin, offender: Offender<'_>) {
        if self.config.replaying {
            return;
        }
        let partition = self.partition(origin.partition);
        let mtu = partition.mtu;
        let header = EthernetHeader {
            destination: self.stations[origin.station].mac,
            source: self.driver_mac(),
            vlan: partition.vlan,
            ether_type: origin.ether_type,
        };
        let Some(slot) = self.dma.receive.take() else { return };
        let packet = match offender {
            Offender::Outside(packet) => packet,
            Offender::InSlot(slot, bytes) => &self.dma.send.bytes(slot)[bytes],
        };
        let error = icmp::too_big(&mut self.dma.receive.bytes_mut(&slot)[PACKET..], packet, mtu);
        match error {
            Some(len) => self.deliver(slot, &header, len),
            None => self.dma.receive.release(slot),
        }
    }
}
