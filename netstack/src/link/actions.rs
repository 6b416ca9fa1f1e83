//! Carries out what the hosts want sent.

use core::net::IpAddr;

use super::hosts::{Action, Conditions, Station};
use super::ids::StationId;
use super::parts::Parts;
use super::{messages, tx};
use crate::MacAddress;
use crate::adapter::Adapter;
use crate::translate::icmp;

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
            Some(Action::Announce(station, ip)) => {
                announce_to(parts, station, ip, MacAddress::BROADCAST)
            }
            Some(Action::Introduce { guest, ip, to }) => {
                messages::relay(parts, to, ip, announcement(&parts.hosts.stations()[guest], ip))
            }
            Some(Action::Inquire(guest)) => {
                tx::search::inquire(parts, guest, parts.hosts.identity(guest).1)
            }
            Some(Action::Search(station, search)) => tx::search::search(parts, station, search),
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

/// Tells the fabric of an address, or one peer on it.
pub fn announce_to(parts: &mut Parts<impl Adapter>, owner: StationId, ip: IpAddr, to: MacAddress) {
    let write = announcement(&parts.hosts.stations()[owner], ip);
    tx::send_own(parts, (owner, to), messages::discovery_type(ip), write);
}

/// A gratuitous ARP (RFC 5227 §2.3) or an unsolicited advertisement (RFC 4861 §7.2.6).
fn announcement(owner: &Station, ip: IpAddr) -> impl FnOnce(&mut [u8]) -> usize + use<> {
    let Station { mac, is_router, .. } = *owner;
    move |out| match ip {
        IpAddr::V4(ip) => messages::arp_request(mac, ip, ip).emit(out),
        IpAddr::V6(ip) => icmp::unsolicited_advertisement(out, ip, mac, is_router),
    }
}
