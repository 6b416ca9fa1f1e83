//! The packets by which the link looks for a MAC, and answers another driver that does.

use core::net::{IpAddr, Ipv4Addr};

use super::departure::{Origin, Packet};
use super::packet::{encapsulate, send_own};
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::link::fabric::{Fabric, PeerId};
use crate::link::hosts::{Hosts, Search, can_be_owned};
use crate::link::ids::{PartitionId, StationId};
use crate::link::messages;
use crate::link::parts::Parts;
use crate::report::Resolution;
use crate::wire::arp::Arp;
use crate::wire::ethernet::ether_type;
use crate::wire::inquiry::{self, Subject};
use crate::{DropReason, LinkAddress, MacAddress};

/// How many of a MAC's addresses one round of a search asks for.
pub const MOST_SOUGHT: usize = 8;

/// One round of a search. The packet's destination may lie behind a router, which answers only for
/// its own addresses. So those that the MAC is known to have are asked for too, and a guest's
/// former host is asked what it knows.
#[cold]
pub fn search(parts: &mut Parts<impl Adapter>, station: StationId, search: Search) {
    let ((partition, own), Search { mac, destination, .. }) =
        (parts.hosts.identity(station), search);
    if !parts.fabric.is_up(partition) || parts.fabric.peers().find(partition, mac).is_some() {
        return;
    }
    let neighbour = station_behind(parts, partition, mac);
    let known_as = neighbour.unwrap_or(mac);
    let known = parts.hosts.addresses_of(with_tag(&parts.fabric, partition), known_as);
    let others = known.filter(|&ip| ip != destination && ip.is_ipv4() == destination.is_ipv4());
    let mut sought = [None; MOST_SOUGHT];
    for (place, ip) in sought.iter_mut().zip([destination].into_iter().chain(others)) {
        *place = Some(ip);
    }
    sought.into_iter().flatten().for_each(|ip| solicit(parts, station, (mac, ip)));
    if own != parts.hosts.mac() && parts.hosts.find(partition, known_as).is_none() {
        inquire(parts, station, mac);
    }
}

/// The MAC of our own station for which other drivers have `stand_in`. A guest brings that along.
fn station_behind(
    parts: &Parts<impl Adapter>,
    partition: PartitionId,
    stand_in: MacAddress,
) -> Option<MacAddress> {
    let Parts { cx, fabric, hosts, .. } = parts;
    hosts.stations().iter().find_map(|(id, station)| {
        let address =
            LinkAddress::new(cx.transport.qpn(fabric.queue(id)?), cx.transport.port().gid);
        let is_meant =
            station.partition == partition && MacAddress::for_peer(address, 0) == stand_in;
        is_meant.then_some(station.mac)
    })
}

fn with_tag(fabric: &Fabric, partition: PartitionId) -> (PartitionId, Option<u16>) {
    (partition, fabric.partition(partition).vlan)
}

/// Asks for `ip` by ARP or ND in the name of a station that searches for `mac`. The question mends
/// the owner's cache and the answer the station's, so the link claims nothing for either.
pub fn solicit(
    parts: &mut Parts<impl Adapter>,
    station: StationId,
    (mac, ip): (MacAddress, IpAddr),
) {
    let source = can_be_owned(ip).then(|| parts.hosts.searcher(station, (mac, ip), parts.cx.now));
    let Some(source) = source.flatten().filter(|&source| source != ip) else { return };
    let (partition, own) = parts.hosts.identity(station);
    let write = |out: &mut [u8]| messages::write_solicitation(out, (own, source), ip);
    let owner = parts.hosts.owner((partition, ip)).filter(|&owner| owner != station);
    if let Some(owner) = owner {
        messages::relay(parts, owner, ip, write);
    }
    // The station that had the address may be the one that has left.
    if owner.is_none_or(|owner| parts.hosts.identity(owner).1 == mac) {
        send_own(parts, (station, MacAddress::BROADCAST), messages::discovery_type(ip), write);
    }
}

/// Asks the other drivers about a guest's own MAC, or one that it sends to.
#[cold]
pub fn inquire(parts: &mut Parts<impl Adapter>, station: StationId, sought: MacAddress) {
    let subject = Subject { guest: parts.hosts.identity(station).1, sought };
    send_inquiry(parts, station, None, |out, _, _| inquiry::emit(out, subject, [], [], []));
}

/// Tells `asker` what the link knows. `station` is the guest's or the sought MAC's.
#[cold]
pub fn answer(
    parts: &mut Parts<impl Adapter>,
    station: StationId,
    asker: PeerId,
    subject: Subject,
) {
    let (partition, _) = parts.hosts.identity(station);
    send_inquiry(parts, station, Some(asker), |out, fabric, hosts| {
        let addresses = hosts.addresses_of(with_tag(fabric, partition), subject.sought);
        if subject.sought != subject.guest {
            let peer = fabric.peers().find(partition, subject.sought);
            return inquiry::emit(
                out,
                subject,
                [],
                addresses,
                peer.map(|it| fabric.peer_address(it)),
            );
        }
        // A RARP has no tag, even from a guest that tags its own frames.
        let others = PartitionId::all(fabric.partitions().len())
            .filter(|&other| other != partition && hosts.find(other, subject.guest).is_some())
            .map(|other| fabric.partition(other).pkey());
        // This host may be switched off before the guest next sends to its gateway.
        let vlan = fabric.partition(partition).vlan;
        let used =
            fabric.peer_reports().filter(|it| it.vlan == vlan && it.path == Resolution::Ready);
        let addresses = addresses.chain(hosts.reported_groups(station));
        inquiry::emit(out, subject, others, addresses, used.map(|peer| peer.address))
    });
}

/// An answer goes to its asker, and a question to all. Nobody awaits the result, so a drop is counted here.
fn send_inquiry(
    parts: &mut Parts<impl Adapter>,
    station: StationId,
    asker: Option<PeerId>,
    write: impl FnOnce(&mut [u8], &Fabric, &Hosts) -> usize,
) {
    let (partition, _) = parts.hosts.identity(station);
    let sent = parts.address_of(station).and_then(|sender| {
        let (operation, recipient) = match asker {
            Some(asker) => (inquiry::ANSWER, parts.fabric.peer_recipient(asker)),
            None => (inquiry::QUESTION, parts.fabric.broadcast_recipient(partition)?),
        };
        let ends = (parts.queue_of(station)?, recipient);
        let Parts { cx, fabric, hosts, .. } = &mut *parts;
        let pool = cx.transport.send_pool_mut();
        let slot = pool.take().ok_or(DropReason::NoBuffer)?;
        let out = &mut pool.bytes_mut(&slot)[PACKET..PACKET + fabric.partition(partition).mtu];
        let (nobody, target) = (Ipv4Addr::UNSPECIFIED, LinkAddress::default());
        let arp = Arp { operation, sender, sender_ip: nobody, target, target_ip: nobody }.emit(out);
        let len = arp + write(&mut out[arp..], fabric, hosts);
        let (destination, ether_type) = (MacAddress::BROADCAST, ether_type::ARP);
        let origin = Origin { partition, station, destination, ether_type, is_own: true };
        encapsulate(parts, &origin, Packet { slot, start: PACKET, len }, ends)
    });
    sent.unwrap_or_else(|reason| _ = parts.cx.counters.count_drop(reason));
}
