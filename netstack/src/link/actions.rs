//! Carries out what the hosts want sent.

use core::net::IpAddr;

use super::hosts::{Action, Conditions, Station};
use super::ids::StationId;
use super::parts::Parts;
use super::{messages, tx};
use crate::MacAddress;
use crate::adapter::Adapter;
use crate::translate::icmp;
use crate::wire::ethernet::ether_type;

#[cold]
pub fn run(parts: &mut Parts<impl Adapter>) {
    loop {
        let conditions = Conditions {
            now: parts.cx.now,
            is_up: &|partition| parts.fabric.is_up(partition),
            can_send: parts.cx.transport.send_pool().free_slots() > 0,
            can_deliver: parts.cx.transport.receive_pool().free_slots() > 0,
        };
        match parts.hosts.poll_action(&conditions) {
            Some(Action::Ask(station, ip, asker)) => {
                messages::ask(parts, parts.hosts.identity(station), ip, asker)
            }
            Some(Action::Announce(station, ip)) => announce(parts, station, ip),
            Some(Action::Query { partition, source, destination }) => {
                messages::query(parts, partition, source, destination);
            }
            Some(Action::Solicited(station, ip)) => parts.hear_solicitations(station, ip),
            // A group that finds no room was counted when it was reported.
            Some(Action::Listen(station, listening)) => _ = parts.receive_group(station, listening),
            Some(Action::LastCall(station, group)) => parts.last_call(station, group),
            Some(Action::Remove(station)) => parts.remove_station(station),
            None => break,
        }
    }
    parts.cx.counters.addresses_forgotten += parts.hosts.take_forgotten_addresses();
}

/// A gratuitous ARP (RFC 5227 §2.3) or an unsolicited advertisement (RFC 4861 §7.2.6).
fn announce(parts: &mut Parts<impl Adapter>, station: StationId, ip: IpAddr) {
    let Station { mac, is_router, .. } = parts.hosts.stations()[station];
    match ip {
        IpAddr::V4(ip) => {
            tx::send_own(parts, (station, MacAddress::BROADCAST), ether_type::ARP, |out| {
                messages::arp_request(mac, ip, ip).emit(out)
            })
        }
        IpAddr::V6(ip) => {
            tx::send_own(parts, (station, MacAddress::BROADCAST), ether_type::IPV6, |out| {
                icmp::unsolicited_advertisement(out, ip, mac, is_router)
            })
        }
    }
}
