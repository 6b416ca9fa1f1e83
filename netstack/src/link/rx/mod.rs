//! The receive pipeline, from a datagram to an Ethernet frame in the inbox. `tx` mirrors it.
//!
//! It frees the slot of a packet that it drops, and returns the reason for the caller to count.

mod arrival;
mod convert;
mod dhcp;
mod inquiry;
mod oversize;

use self::arrival::Arrival;
pub use self::convert::mac_for;
use super::hosts::Station;
use super::ids::PartitionId;
use super::ledger::{Parties, Tally};
use super::parts::Parts;
use crate::adapter::{Adapter, Received};
use crate::dma::engine::{GRH, PACKET, PAYLOAD};
use crate::dma::pool::{Receiving, Slot};
use crate::translate::ip;
use crate::wire::datagram::{ENCAPSULATION_LEN, Envelope, GRH_LEN, Grh};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::{array_at, u16_at};
use crate::{DropReason, Lid, LinkAddress, MacAddress, Qpn};

/// The header of the frame, and the length of the packet behind it.
type Converted = (EthernetHeader, usize);

/// How the plain datagrams from one sender to one queue pair become frames.
struct Framing {
    ends: (Qpn, Lid, Qpn),
    header: EthernetHeader,
    mtu: usize,
    parties: Parties,
    tally: Tally,
}

/// Plain datagrams in a row between the same two ends, which share their lookups and are booked
/// together. The caller ends it before a station or a peer can be removed.
#[derive(Default)]
pub struct Streak(Option<Framing>);

impl Streak {
    #[inline(always)]
    pub fn end(&mut self, parts: &mut Parts<impl Adapter>) {
        if let Some(Framing { parties, tally, .. }) = self.0.take() {
            parts.book_received(parties, tally);
        }
    }
}

#[inline(always)]
pub fn receive(
    parts: &mut Parts<impl Adapter>,
    slot: Slot<Receiving>,
    received: Received,
    streak: &mut Streak,
) -> Result<(), DropReason> {
    if let Some((header, len)) = convert_plain(parts, &slot, received, streak) {
        parts.inbox.push(parts.cx.transport.receive_pool_mut(), slot, &header, len);
        return Ok(());
    }
    // What the link learns from this one may change the framing.
    streak.end(parts);
    let outcome = convert_any(parts, &slot, received);
    book(parts, &received, outcome.err());
    match outcome {
        Ok(Some(((header, len), cuts))) => {
            parts.inbox.push(parts.cx.transport.receive_pool_mut(), slot, &header, len);
            cuts.into_iter().for_each(|mtu| parts.inbox.fragment_last(mtu));
            Ok(())
        }
        outcome => {
            parts.cx.transport.receive_pool_mut().release(slot);
            outcome.map(drop)
        }
    }
}

#[inline(never)]
fn book(parts: &mut Parts<impl Adapter>, received: &Received, drop: Option<DropReason>) {
    let Some(parties) = parts.parties_of_datagram(received) else { return };
    match drop {
        None => parts.book_received(parties, Tally::one(received.len as usize - GRH_LEN)),
        Some(DropReason::OwnEcho | DropReason::StandingBy) => {}
        Some(reason) => parts.book_drop(parties, reason),
    }
}

/// Nearly all traffic: unicast TCP or UDP from another port. [`convert_any`] comes to the same
/// result, slowly.
#[inline(always)]
fn convert_plain(
    parts: &mut Parts<impl Adapter>,
    slot: &Slot<Receiving>,
    received: Received,
    streak: &mut Streak,
) -> Option<Converted> {
    let Received { queue, len, source_lid, source_qpn, has_grh } = received;
    let bytes = parts.cx.transport.receive_pool().bytes(slot);
    let ether_type = u16_at(bytes, PAYLOAD);
    let len = ip::plain(ether_type, bytes.get(PACKET..GRH + len as usize)?)?.len;
    let framing = match &mut streak.0 {
        Some(framing) if !has_grh && framing.ends == (queue, source_lid, source_qpn) => framing,
        _ => {
            let grh = has_grh.then(|| Grh::parse(&array_at(bytes, GRH)));
            streak.end(parts);
            streak.0.insert(framing(parts, received, grh)?)
        }
    };
    (len <= framing.mtu).then(|| {
        framing.tally.add(received.len as usize - GRH_LEN);
        (EthernetHeader { ether_type, ..framing.header }, len)
    })
}

#[inline(always)]
fn framing(
    parts: &mut Parts<impl Adapter>,
    received: Received,
    grh: Option<Grh>,
) -> Option<Framing> {
    let Received { queue, source_lid, source_qpn, .. } = received;
    let Parts { cx, fabric, hosts, .. } = parts;
    if source_lid == cx.transport.port().lid || cx.transport.is_observed() {
        return None;
    }
    let station = cx.transport.station_of(queue)?;
    let &Station { partition, mac: destination, mtu, .. } = hosts.reached(station, cx.now);
    let peer = match grh {
        Some(grh) if grh.route.gid.is_multicast() => return None,
        Some(grh) => {
            let sender = LinkAddress::new(source_qpn, grh.source);
            Some(fabric.known_sender(partition, source_lid, sender)?)
        }
        None => fabric.peers().find_sender(partition, source_lid, source_qpn),
    };
    let source = match peer {
        Some(peer) => fabric.peers()[peer].mac,
        None => MacAddress::for_unidentified(source_lid, source_qpn),
    };
    let vlan = fabric.partition(partition).vlan;
    let header = EthernetHeader { destination, source, vlan, ether_type: 0 };
    fabric.is_up(partition).then_some(Framing {
        ends: (queue, source_lid, source_qpn),
        header,
        mtu,
        parties: Parties { station, peer },
        tally: Tally::default(),
    })
}

/// Also returns the size to cut the packet into, if it is too large for the Ethernet side.
/// `None` for what another driver says to this one.
#[inline(never)]
fn convert_any(
    parts: &mut Parts<impl Adapter>,
    slot: &Slot<Receiving>,
    received: Received,
) -> Result<Option<(Converted, Option<u16>)>, DropReason> {
    let bytes = parts.cx.transport.receive_pool().bytes(slot);
    let grh = received.has_grh.then(|| Grh::parse(&array_at(bytes, GRH)));
    // IPoIB's header is the type and two reserved bytes, which a receiver ignores (RFC 4391 §6).
    let ether_type = u16_at(bytes, PAYLOAD);
    if is_echo(parts, &received, grh.as_ref()) {
        return Err(DropReason::OwnEcho);
    }
    let station = parts.cx.transport.station_of(received.queue).ok_or(DropReason::NoStation)?;
    let (partition, own_mac) = parts.hosts.identity(station);
    if parts.cx.transport.is_observed() {
        let (envelope, end) =
            (envelope(parts, partition, &received, grh), GRH + received.len as usize);
        parts.cx.transport.observe(&envelope, |_, pool| &pool.bytes(slot)[PAYLOAD..end]);
    }
    if !parts.fabric.is_up(partition) {
        return Err(DropReason::LinkDown);
    }
    let is_multicast = grh.is_some_and(|grh| grh.route.gid.is_multicast());
    if is_multicast && super::duty::screen(parts, partition, slot, &received)? {
        return Ok(None);
    }
    let header = EthernetHeader {
        destination: if is_multicast { MacAddress::BROADCAST } else { own_mac },
        source: parts.fabric.peers().mac_of_sender(
            partition,
            received.source_lid,
            received.source_qpn,
        ),
        vlan: parts.fabric.partition(partition).vlan,
        ether_type,
    };
    let len = (received.len as usize).checked_sub(GRH_LEN + ENCAPSULATION_LEN);
    let len = len.ok_or(DropReason::Truncated)?;
    let mut arrival = Arrival { slot, received, grh, partition, header, len };
    match ether_type {
        ether_type::IPV4 | ether_type::IPV6 => convert::ip(parts, &mut arrival)?,
        ether_type::ARP if inquiry::take(parts, &mut arrival)? => return Ok(None),
        ether_type::ARP => convert::arp(parts, &mut arrival)?,
        _ => return Err(DropReason::NotIp),
    }
    // Any host answers ARP, whether or not it has business with the asker.
    if ether_type != ether_type::ARP {
        parts.hosts.reached(station, parts.cx.now);
    }
    let is_large = arrival.len > parts.hosts.narrowest_mtu() && ether_type != ether_type::ARP;
    let cuts = if is_large { oversize::fit(parts, station, &arrival)? } else { None };
    Ok(Some(((arrival.header, arrival.len), cuts)))
}

/// Whether the datagram is one of ours that the fabric has brought back. Any of our queue pairs
/// counts, since a bridge has already flooded a guest's multicast to the other guests.
#[inline]
fn is_echo(parts: &Parts<impl Adapter>, received: &Received, grh: Option<&Grh>) -> bool {
    let port = parts.cx.transport.port();
    received.source_lid == port.lid
        && parts.policy.checks_sources
        && grh.is_none_or(|grh| grh.source.guid() == port.gid.guid())
        && parts.cx.transport.has_queue(received.source_qpn)
}

/// The headers that the datagram had on the wire, as far as the link can tell.
#[cold]
fn envelope(
    parts: &Parts<impl Adapter>,
    id: PartitionId,
    received: &Received,
    grh: Option<Grh>,
) -> Envelope {
    let (partition, own_lid) = (parts.fabric.partition(id), parts.cx.transport.port().lid);
    let group = grh.map(|grh| grh.route.gid).filter(|gid| gid.is_multicast());
    let path = group.and_then(|gid| parts.fabric.path_to(id, gid));
    let path = path.unwrap_or(partition.parameters.path);
    Envelope {
        source_lid: received.source_lid,
        source_qpn: received.source_qpn,
        destination_lid: if group.is_some() { path.lid } else { own_lid },
        destination_qpn: if group.is_some() { Qpn::MULTICAST } else { received.queue },
        service_level: path.service_level,
        pkey: partition.pkey(),
        qkey: partition.parameters.qkey,
        grh,
    }
}
