//! One packet that is in a slot: converted, addressed, given IPoIB's header and handed to the fabric.

use core::net::IpAddr;

use super::convert;
use super::departure::{Audience, Origin, Packet};
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::link::fabric::{Datagram, Recipient};
use crate::link::ids::StationId;
use crate::link::messages;
use crate::link::parts::Parts;
use crate::link::transport::QueueId;
use crate::translate::icmp;
use crate::translate::ip::{self, IpPacket};
use crate::wire::datagram::ENCAPSULATION_LEN;
use crate::wire::ethernet::ether_type;
use crate::{DropReason, MacAddress};

/// The queue pair that a packet leaves from, and its recipient.
pub type Ends = (QueueId, Recipient);

/// Sends a packet or frees its slot. Returns its ends, for further pieces of the same frame.
#[inline(always)]
pub fn send(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    mut packet: Packet,
) -> Result<Option<Ends>, DropReason> {
    if let Some(ends) = convert_plain(parts, origin, &mut packet) {
        return encapsulate(parts, origin, packet, ends).map(|()| Some(ends));
    }
    match convert_any(parts, origin, &mut packet) {
        Ok(Some(ends)) => encapsulate(parts, origin, packet, ends).map(|()| Some(ends)),
        outcome => {
            parts.cx.transport.send_pool_mut().release(packet.slot);
            outcome
        }
    }
}

/// Puts the type and two reserved bytes before the packet (RFC 4391 §6).
#[inline(always)]
pub fn encapsulate(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    Packet { slot, start, len }: Packet,
    (queue, to): Ends,
) -> Result<(), DropReason> {
    let bytes = start - ENCAPSULATION_LEN..start + len;
    let [high, low] = origin.ether_type.to_be_bytes();
    let header = &mut parts.cx.transport.send_pool_mut().bytes_mut(&slot)[bytes.start..start];
    header.copy_from_slice(&[high, low, 0, 0]);
    parts.fabric.send(&mut parts.cx, Datagram { slot, bytes, queue, to })
}

/// Nearly all traffic: TCP or UDP to a peer that the last packet reached. [`convert_any`] comes to
/// the same result, slowly.
#[inline(always)]
fn convert_plain(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
) -> Option<Ends> {
    let plain = ip::plain(origin.ether_type, packet.bytes(parts))?;
    let Parts { cx, fabric, hosts, .. } = parts;
    let queue = fabric.queue(origin.station)?;
    let fits = plain.len <= fabric.partition(origin.partition).mtu;
    if !fits || hosts.is_new_source(origin.station, plain.source) {
        return None;
    }
    let peer = fabric.peers().find(origin.partition, origin.destination)?;
    let recipient = fabric.cached_recipient(cx, peer)?;
    packet.len = plain.len;
    Some((queue, recipient))
}

/// `None` for a station's answer to the link's own question, which goes no further.
#[inline(never)]
fn convert_any(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
) -> Result<Option<Ends>, DropReason> {
    let Origin { partition, station, destination, ether_type, .. } = *origin;
    let (audience, ip) = if ether_type == ether_type::ARP {
        (convert::arp(parts, origin, packet)?, None)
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
    let recipient = match audience {
        Audience::Unicast => match parts.fabric.peers().find(partition, destination) {
            Some(peer) => parts.fabric.peer_recipient(peer),
            None if destination == parts.hosts.driver_mac() => return Ok(None),
            None => other_recipient(parts, origin, ip.as_ref())?,
        },
        Audience::Peer(peer) => parts.fabric.peer_recipient(peer),
        Audience::Group(group) => {
            parts.fabric.group_recipient(&mut parts.cx, (partition, group))?
        }
        Audience::Solicited(group) => {
            parts.fabric.solicitation_recipient(&mut parts.cx, partition, group)?
        }
        Audience::Broadcast => parts.fabric.broadcast_recipient(partition)?,
    };
    Ok(Some((queue, recipient)))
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
    if parts.hosts.find(partition, destination).is_some() {
        return Err(DropReason::LocalDestination);
    }
    if let Some(ip) = ip.filter(|ip| !ip.destination.is_multicast()) {
        search_for_peer(parts, origin, ip);
    }
    Err(DropReason::UnknownDestination)
}

/// Heals the peer table by asking for the packet's destination in ARP or ND. If that lies behind a
/// router, nobody answers, and the sender's own reachability check heals the table instead.
fn search_for_peer(parts: &mut Parts<impl Adapter>, origin: &Origin, ip: &IpPacket) {
    let (station, (_, mac)) = (origin.station, parts.hosts.identity(origin.station));
    let source = parts.hosts.start_search(station, ip.source, origin.destination, parts.cx.now);
    match (source, ip.destination) {
        (Some(IpAddr::V4(source)), IpAddr::V4(sought)) => {
            let request = messages::arp_request(mac, source, sought);
            send_own(parts, (station, MacAddress::BROADCAST), ether_type::ARP, |out| {
                request.emit(out)
            });
        }
        (Some(IpAddr::V6(source)), IpAddr::V6(sought)) if !source.is_unspecified() => {
            send_own(parts, (station, MacAddress::BROADCAST), ether_type::IPV6, |out| {
                icmp::neighbor_solicitation(out, source, icmp::solicited_node(sought), sought, mac)
            });
        }
        _ => {}
    }
}

/// Sends a packet that the link writes in a station's name, if there is a slot. `write` gives
/// its Ethernet form. Nobody awaits the result, so a drop is counted here.
pub fn send_own(
    parts: &mut Parts<impl Adapter>,
    (station, destination): (StationId, MacAddress),
    ether_type: u16,
    write: impl FnOnce(&mut [u8]) -> usize,
) {
    let pool = parts.cx.transport.send_pool_mut();
    let Some(slot) = pool.take() else { return };
    let len = write(&mut pool.bytes_mut(&slot)[PACKET..]);
    let (partition, _) = parts.hosts.identity(station);
    let origin = Origin { partition, station, destination, ether_type, is_own: true };
    if let Err(reason) = send(parts, &origin, Packet { slot, start: PACKET, len }) {
        parts.cx.counters.count_drop(reason);
    }
}
