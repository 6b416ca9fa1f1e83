//! The send pipeline, from an Ethernet frame to a staged datagram. `rx` mirrors it.
//!
//! It frees the slot of a packet that it drops, and returns the reason for the caller to count.

mod convert;
mod departure;
mod dhcp;
mod error;
mod fetched;
mod newcomer;
mod oversize;
mod packet;
pub mod search;

use self::departure::{Origin, Packet};
pub use self::error::SendError;
pub use self::fetched::{Burst, send_fetched};
pub use self::packet::{Course, send_datagram, send_own};
use super::inbox::Frame;
use super::parts::Parts;
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::dma::pool::{Sending, Slot};
use crate::translate::ip;
use crate::translate::split::{self, Split};
use crate::wire::arp::Arp;
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::virtio::Offload;
use crate::{DropReason, MacAddress};

/// Copies a frame into one slot or several, and does the work that `offload` has left undone.
#[inline(always)]
pub fn send(
    parts: &mut Parts<impl Adapter>,
    frame: &[u8],
    offload: &Offload,
    next_piece: Option<&mut usize>,
) -> Result<(), SendError> {
    let (header, header_len) = EthernetHeader::parse(frame)?;
    let result = send_copy(parts, (&header, header_len), &frame[header_len..], offload, next_piece);
    if let Err(SendError::Dropped(reason)) = result {
        book_drop(parts, frame, reason);
    }
    result
}

/// The header is read again, so that the usual path need not keep it.
#[cold]
fn book_drop(parts: &mut Parts<impl Adapter>, frame: &[u8], reason: DropReason) {
    if let Ok((header, _)) = EthernetHeader::parse(frame) {
        parts.book_dropped_frame(&header, reason);
    }
}

#[inline(always)]
fn send_copy(
    parts: &mut Parts<impl Adapter>,
    (header, header_len): (&EthernetHeader, usize),
    bytes: &[u8],
    offload: &Offload,
    next_piece: Option<&mut usize>,
) -> Result<(), SendError> {
    let origin =
        Origin::of(parts, header, |parts| newcomer::inspect(parts, header, bytes, offload))?;
    let mtu = parts.fabric.partition(origin.partition).mtu;
    if let Some(split) = Split::offloaded(bytes, offload, mtu) {
        return oversize::send_pieces(parts, &origin, bytes, split, next_piece, None);
    }
    let checksum = offload.checksum_behind(header_len)?;
    let bytes = if bytes.len() > mtu { without_padding(origin.ether_type, bytes)? } else { bytes };
    if bytes.len() > mtu {
        return oversize::send(parts, &origin, bytes, checksum, next_piece);
    }
    let packet = copy_whole(parts, bytes.len(), checksum, |copy| copy.copy_from_slice(bytes))?;
    packet::send(parts, &origin, packet)?;
    Ok(())
}

/// For a packet that fits the MTU, and that `write` copies into its slot.
#[inline(always)]
fn copy_whole(
    parts: &mut Parts<impl Adapter>,
    len: usize,
    checksum: Option<(usize, usize)>,
    write: impl FnOnce(&mut [u8]),
) -> Result<Packet, SendError> {
    let pool = parts.cx.transport.send_pool_mut();
    let slot = pool.take().ok_or(SendError::Busy)?;
    let copy = &mut pool.bytes_mut(&slot)[PACKET..PACKET + len];
    write(copy);
    if let Some(Err(reason)) =
        checksum.map(|(start, offset)| split::finish_checksum(copy, start, offset))
    {
        pool.release(slot);
        return Err(reason.into());
    }
    Ok(Packet { slot, start: PACKET, len })
}

/// Sends a frame that was written straight into a slot.
#[inline]
pub fn send_in_place(
    parts: &mut Parts<impl Adapter>,
    frame: Frame<Slot<Sending>>,
) -> Result<Option<Course>, DropReason> {
    let header = EthernetHeader::parse(frame.read(parts.cx.transport.send_pool()));
    let origin = header.and_then(|(header, len)| {
        let origin = Origin::of(parts, &header, |parts| {
            let bytes = &frame.read(parts.cx.transport.send_pool())[len..];
            newcomer::inspect(parts, &header, bytes, &Offload::default())
        });
        Ok((origin?, len))
    });
    let result = match origin {
        Ok((origin, header_len)) => {
            let (start, len) = (frame.bytes.start + header_len, frame.bytes.len() - header_len);
            packet::send(parts, &origin, Packet { slot: frame.slot, start, len })
        }
        Err(reason) => {
            parts.cx.transport.send_pool_mut().release(frame.slot);
            Err(reason)
        }
    };
    if let (Ok((header, _)), Err(reason)) = (header, result) {
        parts.book_dropped_frame(&header, reason);
    }
    result
}

fn without_padding(ether_type: u16, packet: &[u8]) -> Result<&[u8], DropReason> {
    let len = match ether_type {
        ether_type::ARP => Arp::<MacAddress>::LEN,
        _ => ip::inspect(ether_type, packet)?.len,
    };
    packet.get(..len).ok_or(DropReason::Truncated)
}
