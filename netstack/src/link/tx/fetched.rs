//! Frames that are copied from memory which may change meanwhile. Only the copy is looked at.

use super::departure::Origin;
use super::{SendError, copy_whole, oversize, packet};
use crate::adapter::Adapter;
use crate::link::fabric::PeerId;
use crate::link::parts::Parts;
use crate::translate::split::Split;
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::virtio::Offload;

/// Room for the IP and TCP headers of a frame that is to be cut.
const HEADERS: usize = 192;

/// Plain frames in a row with one Ethernet header, which share their lookups. It holds only while
/// nothing else is done with the link.
#[derive(Default)]
pub struct Burst(Option<(EthernetHeader, Origin, PeerId)>);

#[inline(never)]
fn look_up(parts: &mut Parts<impl Adapter>, header: EthernetHeader) -> Option<(Origin, PeerId)> {
    let EthernetHeader { destination, source, vlan, ether_type } = header;
    let partition = parts.fabric.partition_for(vlan).ok()?;
    let station = parts.hosts.find(partition, source)?;
    let peer = parts.fabric.peers().find(partition, destination)?;
    parts.hosts.heard(station, parts.cx.now);
    let is_ip = matches!(ether_type, ether_type::IPV4 | ether_type::IPV6);
    is_ip.then_some((Origin { partition, station, destination, ether_type, is_own: false }, peer))
}

/// See [`SideDoor::send_fetched`](crate::internal::SideDoor::send_fetched).
#[inline(always)]
pub fn send_fetched(
    parts: &mut Parts<impl Adapter>,
    burst: &mut Burst,
    outline: &mut [u8],
    offload: &Offload,
    next_piece: &mut usize,
    fetch: impl Fn(usize, &mut [u8]),
) -> Option<Result<(), SendError>> {
    let last = burst.0.take();
    let (header, header_len) = EthernetHeader::parse(outline).ok()?;
    let (origin, peer) = match last {
        Some((last, origin, peer)) if last == header => (origin, peer),
        _ => look_up(parts, header)?,
    };
    let (bytes, mtu) = (&mut outline[header_len..], parts.fabric.partition(origin.partition).mtu);
    let is_whole = offload.segmentation() == Offload::GSO_NONE;
    if is_whole && bytes.len() > mtu {
        return None;
    } else if parts.cx.transport.unfinished_sends() >= parts.policy.send_window {
        return Some(Err(SendError::Busy));
    }
    let fetch = |at, out: &mut [u8]| fetch(header_len + at, out);
    let result = if is_whole {
        let checksum = offload.checksum_behind(header_len).ok()?;
        let mut peer = Some(peer);
        let result = match copy_whole(parts, bytes.len(), checksum, |copy| fetch(0, copy)) {
            Ok(copy) => packet::send_to(parts, &origin, copy, &mut peer).map_err(SendError::from),
            Err(error) => Err(error),
        };
        burst.0 = peer.map(|peer| (header, origin, peer));
        result.map(drop)
    } else {
        let known = bytes.len().min(HEADERS);
        if *next_piece == 0 {
            fetch(0, &mut bytes[..known]);
        }
        let split = Split::offloaded(bytes, offload, mtu)?.ok()?;
        split.tcp_data().filter(|&data| data <= known)?;
        let write = |index, out: &mut [u8]| split.write_fetched(bytes, index, out, fetch);
        oversize::send_written(parts, &origin, &split, Some(next_piece), None, write)
    };
    if let Err(SendError::Dropped(reason)) = result {
        parts.book_dropped_frame(&header, reason);
    }
    Some(result)
}
