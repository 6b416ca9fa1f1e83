//! Packets over the MTU (RFC 4391 §7): segmented, fragmented, or refused with an ICMP error.

use super::departure::{Origin, Packet};
use super::error::SendError;
use super::packet::{self, Course};
use crate::DropReason;
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::link::ledger::Tally;
use crate::link::messages;
use crate::link::parts::Parts;
use crate::translate::split::Split;
use crate::translate::{checksum, icmp};
use crate::wire::datagram::ENCAPSULATION_LEN;

/// A transport checksum to store in the first fragment.
#[derive(Clone, Copy)]
pub struct Patch {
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

/// `checksum` gives the start and the offset of a transport checksum that is still to be made.
#[cold]
pub fn send(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    bytes: &[u8],
    checksum: Option<(usize, usize)>,
    next_piece: Option<&mut usize>,
) -> Result<(), SendError> {
    let mtu = parts.fabric.partition(origin.partition).mtu;
    if let Some(Ok(segments)) = parts.policy.segments_tcp.then(|| Split::tcp(bytes, None, mtu)) {
        return send_pieces(parts, origin, bytes, Ok(segments), next_piece, None);
    }
    let patch =
        checksum.map(|(start, offset)| Patch::new(bytes, start, offset, mtu)).transpose()?;
    send_pieces(parts, origin, bytes, Split::fragments(bytes, mtu), next_piece, patch)
}

/// Without a `next_piece` to resume from, it starts only if all pieces fit.
pub fn send_pieces(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    bytes: &[u8],
    split: Result<Split, DropReason>,
    next_piece: Option<&mut usize>,
    patch: Option<Patch>,
) -> Result<(), SendError> {
    if let Err(DropReason::TooBig) = split {
        let write = |out: &mut [u8], _: &_, mtu| icmp::too_big(out, bytes, mtu);
        messages::too_big(parts, origin.station, origin.ether_type, write);
    }
    let split = split?;
    send_written(parts, origin, &split, next_piece, patch, |index, out| {
        split.write(bytes, index, out)
    })
}

/// `write` puts the piece with an index into a slot, and returns its length.
#[inline(always)]
pub fn send_written(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    split: &Split,
    next_piece: Option<&mut usize>,
    patch: Option<Patch>,
    write: impl Fn(usize, &mut [u8]) -> usize,
) -> Result<(), SendError> {
    let pool = parts.cx.transport.send_pool();
    if next_piece.is_none() && split.count() > pool.free_slots() {
        let can_ever_fit = split.count() <= pool.slots();
        return Err(if can_ever_fit { SendError::Busy } else { DropReason::NoBuffer.into() });
    }
    let mut first = 0;
    let next = next_piece.unwrap_or(&mut first);
    let (mut course, mut followers, mut result) = (None, Tally::default(), Ok(()));
    for index in *next..split.count() {
        let is_waiting = parts.policy.waits_for_paths && parts.fabric.parked_slots().len() > 0;
        let pool = parts.cx.transport.send_pool_mut();
        let Some(slot) = (!is_waiting).then(|| pool.take()).flatten() else {
            (*next, result) = (index, Err(SendError::Busy));
            break;
        };
        let len = write(index, &mut pool.bytes_mut(&slot)[PACKET..]);
        let piece = Packet { slot, start: PACKET, len };
        if let Some(Course { ends, .. }) = course {
            if let Err(reason) = packet::encapsulate(parts, origin, piece, ends) {
                result = Err(reason.into());
                break;
            }
            followers.add(ENCAPSULATION_LEN + len);
            continue;
        }
        if let Some(Patch { position, value }) = patch.filter(|_| index == 0) {
            piece.buffer(parts)[position..position + 2].copy_from_slice(&value.to_be_bytes());
        }
        course = packet::send(parts, origin, piece)?;
    }
    if let Some(Course { parties, .. }) = course {
        parts.book_sent(parties, followers);
    }
    result?;
    parts.cx.counters.packets_fragmented += u64::from(split.makes_fragments());
    Ok(())
}
