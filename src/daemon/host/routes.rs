//! Which way the kernel sends a packet.

use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

use netlink_packet_core::{Emitable, parse_u32};
use netlink_packet_route::route::{RouteAttribute, RouteHeader, RouteMessage};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::description::{Description, HostInterface, Kind};
use super::netlink::{Request, find};

/// Whether the route to `ip` leaves by the interface `name`, or by a bridge, bond, VLAN or macvlan
/// above it. An interface of a VRF has routes of its own, which are not looked at.
pub fn leaves_by(name: &str, ip: IpAddr) -> io::Result<bool> {
    let all = HostInterface::describe_all()?;
    let own = all.iter().find(|it| it.name == name).ok_or(io::ErrorKind::NotFound)?;
    let above = above(own, &all);
    let is_in_vrf = |it: &Description| it.master.is_some() && it.port.is_none();
    if all.iter().any(|it| above.contains(&it.interface) && is_in_vrf(it)) {
        return Ok(true);
    }
    let mut route = RouteMessage::default();
    route.header.address_family =
        if ip.is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
    route.attributes.push(RouteAttribute::Destination(ip.into()));
    let exits = Request::new(RouteNetlinkMessage::GetRoute(route), 0).ask(1, |body| {
        let all = body.get(RouteHeader::default().buffer_len()..)?;
        Some(HostInterface { index: parse_u32(find(all, libc::RTA_OIF)?).ok()? })
    });
    // The kernel has an error number for each kind of route that leads nowhere.
    Ok(exits.is_ok_and(|exits| exits.iter().any(|exit| above.contains(exit))))
}

fn above(own: &Description, all: &[Description]) -> BTreeSet<HostInterface> {
    let (mut found, mut count) = (BTreeSet::from([own.interface]), 0);
    while std::mem::replace(&mut count, found.len()) < found.len() {
        for it in all {
            if found.contains(&it.interface) {
                found.extend(it.port.map(|(master, _)| master));
            } else if matches!(it.kind, Kind::Child { parent, .. } if found.contains(&parent)) {
                found.insert(it.interface);
            }
        }
    }
    found
}
