//! The send pipeline, from an Ethernet frame to a staged datagram. `rx` mirrors it.
//!
//! It frees the slot of a packet that it drops, and returns the reason for the caller to count.

mod convert;
mod departure;
mod dhcp;
mod error;
mod newcomer;
mod oversize;
mod packet;

use self::departure::{Origin, Packet};
pub use self::error::SendError;
pub use self::packet::send_own;
use super::inbox::Frame;
use super::parts::Parts;
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::dma::pool::Sending;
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
    let bytes = &frame[header_len..];
    let origin =
        Origin::of(parts, &header, |parts| newcomer::inspect(parts, &header, bytes, offload))?;
    let mtu = parts.fabric.partition(origin.partition).mtu;
    if offload.segmentation() != Offload::GSO_NONE {
        let size = usize::from(offload.gso_size);
        let split = match offload.segmentation() {
            Offload::GSO_TCPV4 | Offload::GSO_TCPV6 => Split::tcp(bytes, Some(size), mtu),
            Offload::GSO_UDP_L4 => Split::udp(bytes, size, mtu),
            _ => Err(DropReason::MalformedOffload),
        };
        return oversize::send_pieces(parts, &origin, bytes, split, next_piece, None);
    }
    let checksum = if offload.needs_checksum() {
        let start = usize::from(offload.csum_start).checked_sub(header_len);
        Some((start.ok_or(DropReason::MalformedOffload)?, usize::from(offload.csum_offset)))
    } else {
        None
    };
    let bytes = if bytes.len() > mtu { without_padding(origin.ether_type, bytes)? } else { bytes };
    if bytes.len() > mtu {
        return oversize::send(parts, &origin, bytes, checksum, next_piece);
    }
    let pool = parts.cx.transport.send_pool_mut();
    let slot = pool.take().ok_or(SendError::Busy)?;
    let copy = &mut pool.bytes_mut(&slot)[PACKET..PACKET + bytes.len()];
    copy.copy_from_slice(bytes);
    if let Some(Err(reason)) =
        checksum.map(|(start, offset)| split::finish_checksum(copy, start, offset))
    {
        pool.release(slot);
        return Err(reason.into());
    }
    packet::send(parts, &origin, Packet { slot, start: PACKET, len: bytes.len() })?;
    Ok(())
}

/// Sends a frame that was written straight into a slot.
#[inline]
pub fn send_in_place(
    parts: &mut Parts<impl Adapter>,
    frame: Frame<Sending>,
) -> Result<(), DropReason> {
    let header = EthernetHeader::parse(frame.read(parts.cx.transport.send_pool()));
    let origin = header.and_then(|(header, len)| {
        let origin = Origin::of(parts, &header, |parts| {
            let bytes = &frame.read(parts.cx.transport.send_pool())[len..];
            newcomer::inspect(parts, &header, bytes, &Offload::default())
        });
        Ok((origin?, len))
    });
    match origin {
        Ok((origin, header_len)) => {
            let (start, len) = (frame.bytes.start + header_len, frame.bytes.len() - header_len);
            packet::send(parts, &origin, Packet { slot: frame.slot, start, len }).map(drop)
        }
        Err(reason) => {
            parts.cx.transport.send_pool_mut().release(frame.slot);
            Err(reason)
        }
    }
}

fn without_padding(ether_type: u16, packet: &[u8]) -> Result<&[u8], DropReason> {
    let len = match ether_type {
        ether_type::ARP => Arp::<MacAddress>::LEN,
        _ => ip::inspect(ether_type, packet)?.len,
    };
    packet.get(..len).ok_or(DropReason::Truncated)
}
