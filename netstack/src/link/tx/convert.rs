//! Rewrites the packets that hold Ethernet addresses, and learns about the hosts from them.
//! `rx/convert.rs` does the reverse.

use core::net::IpAddr;

use super::departure::{Audience, Origin, Packet};
use super::dhcp;
use crate::adapter::Adapter;
use crate::link::hosts::{Asker, Basis};
use crate::link::ids::{PartitionId, StationId};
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
        parts.hosts.add_source(origin.station, ip.source, parts.cx.now);
    }
    let instead = match ip.kind {
        Kind::Plain => None,
        Kind::Discovery => discovery(parts, origin, packet, ip)?,
        Kind::Dhcp => dhcp::convert(parts, origin, packet)?,
        Kind::Membership => {
            membership(parts, origin, packet, ip);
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
    let is_claim = matches!(operation, arp::REQUEST | arp::REPLY);
    let (address, station) = claim(parts, origin, sender, is_claim.then_some(sender_ip.into()))?;
    if let Some(station) = station {
        if operation == arp::REQUEST && sender_ip.is_unspecified() {
            // It is probing (RFC 5227 §2.1.1), so the address is not its own yet.
            parts.hosts.release_address((origin.partition, target_ip.into()), station);
        } else if operation == arp::REPLY
            && station == origin.station
            && origin.destination == parts.hosts.driver_mac()
        {
            let asker = if target_ip.is_unspecified() { Asker::Nobody } else { Asker::Driver };
            parts.hosts.answered(station, asker, sender_ip.into(), parts.cx.now);
            parts.claims.answered((origin.partition, sender_ip.into()), station, parts.cx.now);
        }
    }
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
    if parts.policy.checks_sources {
        nd::validate::<MacAddress>(bytes)?;
    }
    let (summary, [source, target]) = (nd::summary(bytes)?, nd::ethernet_addresses(bytes)?);
    let is_advertisement = summary.message == Message::NeighborAdvertisement;
    let (own, own_ip) = match summary.target {
        Some(ip) if is_advertisement => (target, ip.into()),
        _ => (source, ip.source),
    };
    let is_answer = is_advertisement && origin.destination == parts.hosts.driver_mac();
    // A proxy, or one of several holders, does not override (RFC 4861 §7.2.7, §7.2.8). Neither does
    // an owner that leaves its MAC out, but that one answers from the address itself.
    let is_owner = own.is_none() && ip.source == own_ip;
    let is_shared = is_advertisement && !is_answer && !is_owner && !nd::overrides(bytes);
    let (own_address, station) =
        claim(parts, origin, own.unwrap_or_default(), (!is_shared).then_some(own_ip))?;
    if let Some(station) = station.filter(|&station| is_answer && station == origin.station) {
        parts.hosts.answered(station, Asker::Driver, own_ip, parts.cx.now);
        parts.claims.answered((origin.partition, own_ip), station, parts.cx.now);
    }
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
        parts.hosts.release_address((origin.partition, sought.into()), origin.station);
        parts.hear_solicitations(origin.station, sought.into());
    }
    let is_for_all =
        origin.destination.is_multicast() && ip.destination == icmp::solicited_node(sought);
    let is_search = is_for_all || origin.is_for_unknown_mac(parts);
    Ok(is_search.then_some(Audience::Solicited(icmp::solicited_node(sought))))
}

/// Follows an IGMP or MLD message.
fn membership(parts: &mut Parts<impl Adapter>, origin: &Origin, packet: &Packet, ip: &IpPacket) {
    let (mut report, now) = (core::mem::take(&mut parts.report), parts.cx.now);
    report.clear();
    report.extend(packet.bytes(parts).iter().take(report.capacity()));
    if membership::is_general_query(&report) {
        parts.heard_querier(origin.partition, ip.source);
    }
    let (station, is_smoltcp) = (origin.station, parts.ticker.is_smoltcp());
    membership::reports(&report, |group, change| match change {
        // smoltcp has no firewall, so its silence ends a group. Version 0.14 swaps MLD's two kinds
        // of change, so what looks like a leave is its join.
        _ if is_smoltcp && (change != Change::Leave || group.is_ipv6()) => {
            parts.listen(station, group, Basis::Lease);
        }
        Change::Listen => parts.listen(station, group, Basis::Report),
        Change::Answer => {
            parts.hosts.answered_query(station, group, now);
            parts.listen(station, group, Basis::Report);
        }
        // It may want other sources of the group, and would not say so when asked.
        Change::Block if !parts.hosts.stations()[station].answers_queries(group) => {}
        Change::Leave | Change::Block => {
            parts.hosts.leave(station, group, now);
            parts.last_call(station, group);
        }
    });
    parts.report = report;
    parts.ticker.expect_reports(now);
}

/// Learns that `ip` is at `mac`, if an ARP or ND packet says so. Returns the link address for it, and
/// the station if one has spoken. That need not be the frame's source: a bond or a virtual router
/// speaks for other MACs.
fn claim(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    mac: MacAddress,
    ip: Option<IpAddr>,
) -> Result<(LinkAddress, Option<StationId>), DropReason> {
    let (partition, now) = (origin.partition, parts.cx.now);
    if let Some(peer) = parts.fabric.peers().find(partition, mac) {
        return Ok((parts.fabric.peer_address(peer), None));
    }
    let station =
        if mac.is_unicast() { parts.station_for(partition, mac)? } else { origin.station };
    parts.hosts.heard(station, now);
    let address = parts.address_of(station)?;
    if let Some(ip) = ip.filter(|&ip| !origin.is_own && parts.hosts.learn_address(station, ip, now))
    {
        parts.hear_solicitations(station, ip);
    }
    parts.cx.counters.addresses_forgotten += parts.hosts.take_forgotten_addresses();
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
