//! One packet that is in a slot: converted, addressed, given IPoIB's header and handed to the fabric.

use core::ops::Range;

use super::departure::{Audience, Origin, Packet};
use super::{convert, newcomer};
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::dma::pool::{Sending, Slot};
use crate::link::fabric::{Datagram, PeerId, Recipient};
use crate::link::hosts::Search;
use crate::link::ids::StationId;
use crate::link::ledger::{Parties, Tally};
use crate::link::messages;
use crate::link::parts::Parts;
use crate::link::transport::QueueId;
use crate::translate::icmp;
use crate::translate::ip::{self, IpPacket};
use crate::wire::datagram::{ENCAPSULATION_LEN, encapsulation};
use crate::wire::ethernet::ether_type;
use crate::{DropReason, MacAddress};

/// The queue pair that a packet leaves from, and its recipient.
pub type Ends = (QueueId, Recipient);

/// The way that a packet took, which further pieces of the same frame take too.
#[derive(Clone, Copy)]
pub struct Course {
    pub ends: Ends,
    pub parties: Parties,
}

/// Sends a packet or frees its slot.
#[inline(always)]
pub fn send(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: Packet,
) -> Result<Option<Course>, DropReason> {
    send_to(parts, origin, packet, &mut None)
}

/// The same, where the caller may have found the `peer` already. That is cleared if the packet could
/// have changed the link's tables.
#[inline(always)]
pub fn send_to(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    mut packet: Packet,
    peer: &mut Option<PeerId>,
) -> Result<Option<Course>, DropReason> {
    if let Some(course) = convert_plain(parts, origin, &mut packet, *peer) {
        return depart(parts, origin, packet, course);
    }
    *peer = None;
    match convert_any(parts, origin, &mut packet) {
        Ok(Some(course)) => depart(parts, origin, packet, course),
        outcome => {
            parts.cx.transport.send_pool_mut().release(packet.slot);
            outcome
        }
    }
}

#[inline(always)]
fn depart(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: Packet,
    course: Course,
) -> Result<Option<Course>, DropReason> {
    let tally = Tally::one(ENCAPSULATION_LEN + packet.len);
    encapsulate(parts, origin, packet, course.ends)?;
    parts.book_sent(course.parties, tally);
    Ok(Some(course))
}

#[inline(always)]
pub fn encapsulate(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    Packet { slot, start, len }: Packet,
    ends: Ends,
) -> Result<(), DropReason> {
    let bytes = start - ENCAPSULATION_LEN..start + len;
    let header = &mut parts.cx.transport.send_pool_mut().bytes_mut(&slot)[bytes.start..start];
    header.copy_from_slice(&encapsulation(origin.ether_type));
    send_datagram(parts, slot, bytes, ends)
}

/// For `bytes` that start with IPoIB's header.
#[inline(always)]
pub fn send_datagram(
    parts: &mut Parts<impl Adapter>,
    slot: Slot<Sending>,
    bytes: Range<usize>,
    (queue, to): Ends,
) -> Result<(), DropReason> {
    parts.fabric.send(&mut parts.cx, Datagram { slot, bytes, queue, to })
}

/// Nearly all traffic: TCP or UDP to a peer that the last packet reached. [`convert_any`] comes to
/// the same result, slowly.
#[inline(always)]
fn convert_plain(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
    peer: Option<PeerId>,
) -> Option<Course> {
    let plain = ip::plain(origin.ether_type, packet.bytes(parts))?;
    let Parts { cx, fabric, hosts, .. } = parts;
    let queue = fabric.queue(origin.station)?;
    let fits = plain.len <= fabric.partition(origin.partition).mtu;
    if !fits || hosts.is_new_source(origin.station, plain.source) {
        return None;
    }
    let peer = match peer {
        Some(peer) => peer,
        None => fabric.peers().find(origin.partition, origin.destination)?,
    };
    let recipient = fabric.cached_recipient(cx, peer)?;
    packet.len = plain.len;
    let parties = Parties { station: origin.station, peer: Some(peer) };
    Some(Course { ends: (queue, recipient), parties })
}

/// `None` for what is meant for the link itself: an answer to its question, or a guest's RARP.
#[inline(never)]
fn convert_any(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
) -> Result<Option<Course>, DropReason> {
    let Origin { partition, station, destination, ether_type, .. } = *origin;
    let (audience, ip) = if ether_type == ether_type::ARP {
        (convert::arp(parts, origin, packet)?, None)
    } else if ether_type == ether_type::RARP {
        newcomer::check_arrival(parts.hosts.identity(station).1, packet.bytes(parts))?;
        parts.hosts.arrived(station, parts.cx.now);
        return Ok(None);
    } else {
        let ip = ip::inspect(ether_type, packet.bytes(parts))?;
        packet.len = ip.len;
        (convert::ip(parts, origin, packet, &ip)?, Some(ip))
    };
    if packet.len > parts.fabric.partition(partition).mtu {
        // The sender can do nothing about a message that only our conversion made too big.
        if ip.is_some_and(|ip| ip.len == packet.len) {
            messages::too_big(parts, station, ether_type, |out, pool, mtu| {
                icmp::too_big(out, &pool.bytes(&packet.slot)[packet.range()], mtu)
            });
        }
        return Err(DropReason::TooBig);
    }
    let queue = parts.queue_of(station)?;
    let peer = match audience {
        Audience::Unicast => parts.fabric.peers().find(partition, destination),
        Audience::Peer(peer) => Some(peer),
        _ => None,
    };
    let recipient = match audience {
        Audience::Unicast | Audience::Peer(_) => match peer {
            Some(peer) => parts.fabric.peer_recipient(peer),
            None if destination == parts.hosts.driver_mac() => return Ok(None),
            None => other_recipient(parts, origin, ip.as_ref())?,
        },
        Audience::Group(group) => {
            parts.fabric.group_recipient(&mut parts.cx, (partition, group))?
        }
        Audience::Solicited(group) => {
            parts.fabric.solicitation_recipient(&mut parts.cx, partition, group)?
        }
        Audience::Broadcast => parts.fabric.broadcast_recipient(partition)?,
    };
    Ok(Some(Course { ends: (queue, recipient), parties: Parties { station, peer } }))
}

/// For a unicast MAC that no peer has.
#[cold]
fn other_recipient(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    ip: Option<&IpPacket>,
) -> Result<Recipient, DropReason> {
    let Origin { partition, destination, .. } = *origin;
    if parts.policy.every_mac_is_a_station {
        let station = parts.station_for(partition, destination)?;
        let address = parts.address_of(station)?;
        return parts
            .fabric
            .own_recipient(partition, address, parts.cx.now)
            .ok_or(DropReason::NoPath);
    }
    if let Some(ip) = ip.filter(|ip| !ip.destination.is_multicast()) {
        let search = Search { mac: destination, source: ip.source, destination: ip.destination };
        parts.hosts.start_search(origin.station, search, parts.cx.now);
    }
    Err(match parts.hosts.find(partition, destination) {
        Some(_) => DropReason::LocalDestination,
        None => DropReason::UnknownDestination,
    })
}

/// Sends a packet that the link writes in a station's name, if there is a slot. `write` gives
/// its Ethernet form. Nobody awaits the result, so a drop is counted here.
pub fn send_own(
    parts: &mut Parts<impl Adapter>,
    (station, destination): (StationId, MacAddress),
    ether_type: u16,
    write: impl FnOnce(&mut [u8]) -> usize,
) {
    // Peers would learn a queue pair that is about to close, or is not in use yet.
    if parts.fabric.is_standing_by() {
        return;
    }
    let pool = parts.cx.transport.send_pool_mut();
    let Some(slot) = pool.take() else { return };
    let len = write(&mut pool.bytes_mut(&slot)[PACKET..]);
    let (partition, _) = parts.hosts.identity(station);
    let origin = Origin { partition, station, destination, ether_type, is_own: true };
    if let Err(reason) = send(parts, &origin, Packet { slot, start: PACKET, len }) {
        parts.cx.counters.count_drop(reason);
    }
}
