//! Rewrites the packets that hold link addresses, and learns about peers from them.
//! `tx/convert.rs` does the reverse.

use core::net::IpAddr;

use super::arrival::Arrival;
use super::dhcp;
use crate::adapter::{Adapter, Received};
use crate::link::claims::Manner;
use crate::link::fabric::PeerId;
use crate::link::hosts::MEMBERSHIP;
use crate::link::ids::PartitionId;
use crate::link::parts::Parts;
use crate::translate::ip::{self, IpPacket, Kind};
use crate::translate::membership;
use crate::translate::nd::{self, Message};
use crate::wire::arp::{self, Arp};
use crate::{DropReason, LinkAddress, MacAddress};

#[inline]
pub fn ip(parts: &mut Parts<impl Adapter>, arrival: &mut Arrival<'_>) -> Result<(), DropReason> {
    let ip = ip::inspect(arrival.header.ether_type, arrival.bytes(parts))?;
    arrival.len = ip.len;
    if ip.kind == Kind::Discovery && parts.policy.checks_sources {
        nd::validate::<LinkAddress>(arrival.bytes(parts))?;
    }
    if let Some(grh) = arrival.grh {
        if arrival.header.destination.is_multicast() && ip.destination.is_multicast() {
            arrival.header.destination = MacAddress::for_ip_group(ip.destination);
        }
        let sender = LinkAddress::new(arrival.received.source_qpn, grh.source);
        if let Ok(peer) = parts.learn_peer(arrival.partition, sender) {
            parts.fabric.saw_sender(peer, arrival.received.source_lid);
            arrival.header.source = parts.fabric.peers()[peer].mac;
        }
    }
    match ip.kind {
        Kind::Discovery => discovery(parts, arrival, &ip)?,
        Kind::Dhcp => dhcp::convert(parts, arrival)?,
        // An old-style report makes our own listeners hold theirs back (RFC 2236 §3).
        Kind::Membership if membership::is_suppressing_report(arrival.bytes(parts)) => {
            let until = parts.cx.now + MEMBERSHIP;
            parts.fabric.move_expiry((arrival.partition, ip.destination), |_| until);
        }
        Kind::Membership if membership::is_general_query(arrival.bytes(parts)) => {
            parts.heard_querier(arrival.partition, ip.source);
        }
        Kind::Plain | Kind::Membership => {}
    }
    Ok(())
}

/// Replaces the 20-byte hardware addresses of ARP by MACs (RFC 4391 §9.2).
pub fn arp(parts: &mut Parts<impl Adapter>, arrival: &mut Arrival<'_>) -> Result<(), DropReason> {
    let Arp { operation, sender, sender_ip, target, target_ip } =
        Arp::<LinkAddress>::parse(arrival.bytes(parts))?;
    let ip = matches!(operation, arp::REQUEST | arp::REPLY).then_some(IpAddr::V4(sender_ip));
    let is_answer = operation == arp::REPLY && !arrival.header.destination.is_multicast();
    let manner = if is_answer { Manner::Answer } else { Manner::Unasked };
    let sender = claim(parts, arrival, sender, ip.map(|ip| (ip, Some(manner))))?;
    let sender = parts.fabric.peers()[sender].mac;
    arrival.header.source = sender;
    // A request's target address means nothing, and some senders leave rubbish there.
    let target = (operation != arp::REQUEST).then(|| mac_for(parts, arrival.partition, target));
    let target = target.flatten().unwrap_or_default();
    arrival.len =
        Arp { operation, sender, sender_ip, target, target_ip }.emit(arrival.buffer(parts));
    Ok(())
}

/// Replaces the link-layer address options of neighbour discovery by MACs (RFC 4391 §9.3).
fn discovery(
    parts: &mut Parts<impl Adapter>,
    arrival: &mut Arrival<'_>,
    ip: &IpPacket,
) -> Result<(), DropReason> {
    let bytes = arrival.bytes(parts);
    let (summary, [source, target]) = (nd::summary(bytes)?, nd::infiniband_addresses(bytes)?);
    let (own, own_ip, other) = match summary.target {
        Some(ip) if summary.message == Message::NeighborAdvertisement => {
            (target, ip.into(), source)
        }
        _ => (source, ip.source, target),
    };
    let manner = match summary.message {
        // A proxy, or one of several holders, does not override (RFC 4861 §7.2.7, §7.2.8).
        Message::NeighborAdvertisement if !nd::overrides(bytes) => None,
        Message::NeighborAdvertisement if !ip.destination.is_multicast() => Some(Manner::Answer),
        _ => Some(Manner::Unasked),
    };
    let claimed = Some((own_ip, manner));
    let peer = own.map(|address| claim(parts, arrival, address, claimed)).transpose()?;
    let own_mac = peer.map(|peer| parts.fabric.peers()[peer].mac);
    let other_mac = other.and_then(|address| mac_for(parts, arrival.partition, address));
    arrival.len =
        nd::to_ethernet(arrival.buffer(parts), arrival.len, |_, address| match Some(address) {
            address if address == own => own_mac,
            address => other_mac.filter(|_| address == other),
        })?;
    Ok(())
}

/// Learns that `ip` is at `address`, if an ARP or ND packet says so, and returns the peer there.
/// A claim that leaves room for other holders has no manner.
pub fn claim(
    parts: &mut Parts<impl Adapter>,
    arrival: &mut Arrival<'_>,
    address: LinkAddress,
    ip: Option<(IpAddr, Option<Manner>)>,
) -> Result<PeerId, DropReason> {
    if own_mac(parts, address).is_some() {
        return Err(DropReason::BadSource);
    }
    let peer = parts.learn_peer(arrival.partition, address)?;
    if let Some((ip, manner)) = ip {
        manner.inspect(|&manner| parts.note_claim((arrival.partition, ip), peer, manner));
        parts.hosts.yield_address((arrival.partition, ip), parts.cx.now);
    }
    // A proxy speaks for others, and its LID says nothing about theirs.
    let Received { source_lid, source_qpn, .. } = arrival.received;
    let is_sender =
        address.qpn == source_qpn && arrival.grh.is_none_or(|grh| grh.source == address.gid);
    parts.fabric.saw_claim(&mut parts.cx, peer, address.flags, is_sender.then_some(source_lid));
    if is_sender {
        arrival.header.source = parts.fabric.peers()[peer].mac;
    }
    Ok(peer)
}

/// The MAC for a link address that a packet only mentions.
pub fn mac_for(
    parts: &mut Parts<impl Adapter>,
    partition: PartitionId,
    address: LinkAddress,
) -> Option<MacAddress> {
    if address.gid.is_multicast() {
        return Some(MacAddress::BROADCAST);
    }
    if let Some(mac) = own_mac(parts, address) {
        return Some(mac);
    }
    let peer = (address != LinkAddress::default()).then(|| parts.learn_peer(partition, address));
    Some(parts.fabric.peers()[peer?.ok()?].mac)
}

/// The MAC of the station that has `address`.
fn own_mac(parts: &Parts<impl Adapter>, address: LinkAddress) -> Option<MacAddress> {
    let is_ours = parts.policy.checks_sources && address.gid == parts.cx.transport.port().gid;
    let station = is_ours.then(|| parts.cx.transport.station_of(address.qpn))??;
    Some(parts.hosts.identity(station).1)
}
