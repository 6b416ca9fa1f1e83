//! Rewrites the packets that hold Ethernet addresses, and learns about the hosts from them.
//! `rx/convert.rs` does the reverse.

use core::net::IpAddr;

use super::departure::{Audience, Origin, Packet};
use super::dhcp;
use crate::adapter::Adapter;
use crate::link::hosts::LAST_CALL;
use crate::link::ids::{PartitionId, StationId};
use crate::link::messages;
use crate::link::parts::Parts;
use crate::translate::icmp;
use crate::translate::ip::{IpPacket, Kind};
use crate::translate::membership::{self, Change};
use crate::translate::nd::{self, Message};
use crate::wire::arp::{self, Arp};
use crate::{DropReason, Gid, LinkAddress, MacAddress, Qpn};

#[inline]
pub fn ip(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
    ip: &IpPacket,
) -> Result<Audience, DropReason> {
    if !origin.is_own && parts.hosts.is_new_source(origin.station, ip.source.into()) {
        let can_deliver = parts.cx.transport.receive_pool().free_slots() > 0;
        if parts.hosts.add_source(origin.station, ip.source, can_deliver) {
            messages::ask_station(parts, origin.station, ip.source);
        }
    }
    let instead = match ip.kind {
        Kind::Plain => None,
        Kind::Discovery => discovery(parts, origin, packet, ip)?,
        Kind::Dhcp => dhcp::convert(parts, origin, packet)?,
        Kind::Membership => {
            membership(parts, origin.partition, packet);
            None
        }
    };
    // The group comes from the IP header, since a multicast MAC keeps too few of its bits.
    Ok(instead.unwrap_or(match origin.destination.is_multicast() {
        true if ip.destination.is_multicast() => Audience::Group(ip.destination),
        true => Audience::Broadcast,
        false => Audience::Unicast,
    }))
}

/// Widens the hardware addresses of ARP to 20 bytes (RFC 4391 §9.2).
pub fn arp(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
) -> Result<Audience, DropReason> {
    let Arp { operation, sender, sender_ip, target, target_ip } =
        Arp::<MacAddress>::parse(packet.bytes(parts))?;
    let (address, _) = claim(parts, origin, sender, sender_ip.into())?;
    let target = match operation {
        arp::REQUEST => None,
        // Linux takes a reply as gratuitous only if these two are equal.
        _ if target == sender => Some(address),
        _ => address_for(parts, origin.partition, target),
    };
    let target = target.unwrap_or_default();
    let arp = Arp { operation, sender: address, sender_ip, target, target_ip };
    packet.len = arp.emit(packet.buffer(parts));
    let to_all = origin.destination.is_multicast() || origin.is_for_unknown_mac(parts);
    Ok(if to_all { Audience::Broadcast } else { Audience::Unicast })
}

/// Widens the link-layer address options of neighbour discovery (RFC 4391 §9.3).
/// Returns the audience, if it is not the usual one.
fn discovery(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
    ip: &IpPacket,
) -> Result<Option<Audience>, DropReason> {
    let bytes = packet.bytes(parts);
    let (summary, [source, target]) = (nd::summary(bytes)?, nd::ethernet_addresses(bytes)?);
    let is_advertisement = summary.message == Message::NeighborAdvertisement;
    let (own, own_ip) = match summary.target {
        Some(ip) if is_advertisement => (target, ip.into()),
        _ => (source, ip.source),
    };
    let (own_address, station) = claim(parts, origin, own.unwrap_or_default(), own_ip)?;
    if let Some((station, is_router)) = station.zip(summary.is_router) {
        parts.hosts.set_router(station, is_router);
    }
    let other = if is_advertisement { source } else { target };
    let other_address = other.and_then(|mac| address_for(parts, origin.partition, mac));
    packet.len = nd::to_infiniband(packet.buffer(parts), packet.len, |_, mac| match Some(mac) {
        mac if mac == own => Some(own_address),
        mac => other_address.filter(|_| mac == other),
    })?;

    let sought = summary.target.filter(|_| summary.message == Message::NeighborSolicitation);
    let Some(sought) = sought else { return Ok(None) };
    if ip.source.is_unspecified() {
        // Duplicate address detection (RFC 4862 §5.4.2): the station must hear a rival.
        parts.listen_for_solicitations(origin.partition, sought.into());
    }
    let group = Audience::Group(icmp::solicited_node(sought).into());
    Ok(origin.is_for_unknown_mac(parts).then_some(group))
}

/// Follows an IGMP or MLD report.
fn membership(parts: &mut Parts<impl Adapter>, partition: PartitionId, packet: &Packet) {
    let (mut report, now) = (core::mem::take(&mut parts.report), parts.cx.now);
    report.clear();
    report.extend(packet.bytes(parts).iter().take(report.capacity()));
    membership::reports(&report, |group, change| match change {
        _ if !reaches_the_link(group) => {}
        Change::Listen => parts.listen(partition, group),
        // smoltcp 0.14 swaps MLD's two kinds of change, so this is its join. A group that it has
        // left expires when the queries go unanswered.
        Change::Leave if parts.ticker.is_smoltcp() && group.is_ipv6() => {
            parts.listen(partition, group)
        }
        // Another station, or another IP group with the same MGID, may still want it. A general
        // query finds both.
        Change::Leave => {
            if parts.fabric.move_expiry((partition, group), |until| until.min(now + LAST_CALL)) {
                parts.hosts.query(now, false);
            }
        }
    });
    parts.report = report;
    parts.ticker.expect_reports(now);
}

/// Interface-local groups never leave their host (RFC 4291 §2.7).
fn reaches_the_link(group: IpAddr) -> bool {
    match group {
        IpAddr::V4(group) => group.is_multicast(),
        IpAddr::V6(group) => group.is_multicast() && group.octets()[1] & 0xf >= 2,
    }
}

/// Learns that `ip` is at `mac`, as an ARP or ND packet says. Returns the link address for it, and
/// the station if one has spoken. That need not be the frame's source: a bond or a virtual router
/// speaks for other MACs.
fn claim(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    mac: MacAddress,
    ip: IpAddr,
) -> Result<(LinkAddress, Option<StationId>), DropReason> {
    let (partition, now) = (origin.partition, parts.cx.now);
    if let Some(peer) = parts.fabric.peers().find(partition, mac) {
        return Ok((parts.fabric.peer_address(peer), None));
    }
    let station =
        if mac.is_unicast() { parts.station_for(partition, mac)? } else { origin.station };
    parts.hosts.touch(station, now);
    let address = parts.address_of(station)?;
    if !origin.is_own && parts.hosts.learn_address(station, ip, origin.destination, now) {
        parts.listen_for_solicitations(partition, ip);
    }
    Ok((address, (!origin.is_own).then_some(station)))
}

/// The link address for a MAC that a packet only mentions.
fn address_for(
    parts: &mut Parts<impl Adapter>,
    partition: PartitionId,
    mac: MacAddress,
) -> Option<LinkAddress> {
    if let Some(peer) = parts.fabric.peers().find(partition, mac) {
        return Some(parts.fabric.peer_address(peer));
    }
    if mac == MacAddress::BROADCAST {
        let gid = Gid::broadcast(parts.fabric.partition(partition).pkey());
        return Some(LinkAddress::new(Qpn::MULTICAST, gid));
    }
    let station = match parts.policy.every_mac_is_a_station && mac.is_unicast() {
        true => parts.station_for(partition, mac).ok(),
        false => parts.hosts.find(partition, mac),
    };
    parts.address_of(station?).ok()
}
