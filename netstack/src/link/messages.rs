//! The frames that the link itself writes for the Ethernet side. Each needs a free receive slot,
//! and is left out if there is none.

use core::net::{IpAddr, Ipv4Addr};

use etherparse::ArpHardwareId;

use super::hosts::{Asker, QUERIER_V6, RESPONSE_TIME};
use super::ids::{PartitionId, StationId};
use super::parts::Parts;
use crate::MacAddress;
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::dma::pool::{Pool, Sending};
use crate::translate::{icmp, membership};
use crate::wire::arp::{self, Arp};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::put_u16;

/// The sender of ARP questions: the dummy address of RFC 7600, which no host has.
const ASKER_V4: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

pub fn arp_request(
    sender: MacAddress,
    sender_ip: Ipv4Addr,
    target_ip: Ipv4Addr,
) -> Arp<MacAddress> {
    Arp { operation: arp::REQUEST, sender, sender_ip, target: MacAddress::default(), target_ip }
}

/// The EtherType of the protocol that resolves `ip`.
pub fn discovery_type(ip: IpAddr) -> u16 {
    if ip.is_ipv4() { ether_type::ARP } else { ether_type::IPV6 }
}

/// A request for `sought` as a host with this MAC and address would broadcast it. Linux names its
/// MAC only in the answer to a solicitation that went to a group.
pub fn write_solicitation(
    out: &mut [u8],
    (mac, own): (MacAddress, IpAddr),
    sought: IpAddr,
) -> usize {
    match (own, sought) {
        (IpAddr::V4(own), IpAddr::V4(sought)) => arp_request(mac, own, sought).emit(out),
        (IpAddr::V6(own), IpAddr::V6(sought)) => {
            icmp::neighbor_solicitation(out, own, icmp::solicited_node(sought), sought, mac)
        }
        _ => 0,
    }
}

/// Gives one station ARP or ND about `ip` in another's name. The frame's source is the driver's, or
/// a bridge would look for that other behind our port.
pub fn relay(
    parts: &mut Parts<impl Adapter>,
    to: StationId,
    ip: IpAddr,
    write: impl FnOnce(&mut [u8]) -> usize,
) {
    deliver(parts, parts.hosts.identity(to), discovery_type(ip), |out, _| Some(write(out)));
}

/// Asks a MAC on the Ethernet side whether it has `ip`.
#[cold]
pub fn ask(
    parts: &mut Parts<impl Adapter>,
    to: (PartitionId, MacAddress),
    ip: IpAddr,
    asker: Asker,
) {
    let from = parts.hosts.driver_mac();
    match ip {
        IpAddr::V4(ip) if asker == Asker::Driver => {
            deliver(parts, to, ether_type::ARP, |out, _| {
                Some(arp_request(from, ASKER_V4, ip).emit(out))
            })
        }
        // From 0.0.0.0 it has the form of a rival's probe (RFC 5227 §2.1.1). Linux's kernel answers
        // IEEE 802's hardware type, while the programs that watch for rivals accept only Ethernet's.
        IpAddr::V4(ip) => deliver(parts, to, ether_type::ARP, |out, _| {
            let len = arp_request(from, Ipv4Addr::UNSPECIFIED, ip).emit(out);
            put_u16(out, 0, ArpHardwareId::IEEE802.0);
            Some(len)
        }),
        IpAddr::V6(ip) => deliver(parts, to, ether_type::IPV6, |out, _| {
            Some(icmp::neighbor_solicitation(out, QUERIER_V6, ip, ip, from))
        }),
    }
}

/// A general membership query, or for the snoopers' group a multicast router advertisement.
///
/// A query goes to the broadcast MAC, which a Linux bridge floods unseen. So it takes no part in
/// the bridge's election of a querier, and does not make the bridge start filtering by reports.
pub fn query(parts: &mut Parts<impl Adapter>, partition: PartitionId, source: IpAddr, all: IpAddr) {
    let ether_type = if source.is_ipv4() { ether_type::IPV4 } else { ether_type::IPV6 };
    if membership::is_for_snoopers(all) {
        deliver(parts, (partition, MacAddress::for_ip_group(all)), ether_type, |out, _| {
            Some(membership::emit_router_advertisement(out, source))
        });
    } else {
        deliver(parts, (partition, MacAddress::BROADCAST), ether_type, |out, _| {
            Some(membership::emit_query(out, source, None, RESPONSE_TIME.total_millis() as u32))
        });
    }
}

/// Tells a station that its packet exceeds the MTU (RFC 1191 §4, RFC 4443 §3.2). `write` is given
/// the space for the message, the send pool, in which the packet may lie, and the MTU.
#[cold]
pub fn too_big(
    parts: &mut Parts<impl Adapter>,
    station: StationId,
    ether_type: u16,
    write: impl FnOnce(&mut [u8], &Pool<Sending>, usize) -> Option<usize>,
) {
    let to @ (partition, _) = parts.hosts.identity(station);
    let mtu = parts.fabric.partition(partition).mtu;
    // A guest leaves the last slot for the link's questions, however many MACs it has.
    let has_slot = parts.cx.transport.receive_pool().free_slots() > 1 || to.1 == parts.hosts.mac();
    if has_slot && parts.hosts.may_cause_error(station, parts.cx.now) {
        deliver(parts, to, ether_type, |out, pool| write(out, pool, mtu));
    }
}

fn deliver(
    parts: &mut Parts<impl Adapter>,
    (partition, destination): (PartitionId, MacAddress),
    ether_type: u16,
    write: impl FnOnce(&mut [u8], &Pool<Sending>) -> Option<usize>,
) {
    let (source, vlan) = (parts.hosts.driver_mac(), parts.fabric.partition(partition).vlan);
    let header = EthernetHeader { destination, source, vlan, ether_type };
    let (send, receive) = parts.cx.transport.pools_mut();
    let Some(slot) = receive.take() else { return };
    match write(&mut receive.bytes_mut(&slot)[PACKET..], send) {
        Some(len) => parts.inbox.push(receive, slot, &header, len),
        None => receive.release(slot),
    }
}
