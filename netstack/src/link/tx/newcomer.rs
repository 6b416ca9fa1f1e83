//! The first frame from a MAC. Only a valid one makes a station.

use core::net::IpAddr;

use crate::adapter::Adapter;
use crate::link::hosts::{Asker, Newcomer, can_be_owned};
use crate::link::ids::{PartitionId, StationId};
use crate::link::messages;
use crate::link::parts::Parts;
use crate::translate::ip::{self, Kind};
use crate::translate::nd;
use crate::wire::arp::{self, Arp};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::virtio::Offload;
use crate::{DropReason, MacAddress};

#[cold]
pub fn inspect(
    parts: &Parts<impl Adapter>,
    header: &EthernetHeader,
    packet: &[u8],
    offload: &Offload,
) -> Result<Newcomer, DropReason> {
    if !parts.policy.checks_sources {
        return Ok(Newcomer::Nameless);
    }
    if header.ether_type == ether_type::RARP {
        return check_arrival(header.source, packet).map(|()| Newcomer::Nameless);
    }
    let (source, is_reply) = if header.ether_type == ether_type::ARP {
        let arp = Arp::<MacAddress>::parse(packet)?;
        (IpAddr::V4(arp.sender_ip), arp.operation == arp::REPLY)
    } else {
        let ip = ip::inspect(header.ether_type, packet)?;
        // Segmentation writes the header's checksum anew.
        if offload.segmentation() == Offload::GSO_NONE && !ip::has_sound_header(packet) {
            return Err(DropReason::MalformedIp);
        }
        match ip.kind {
            Kind::Dhcp if ip.source.is_unspecified() => return Ok(Newcomer::Booting),
            Kind::Discovery if !offload.needs_checksum() => {
                nd::validate::<MacAddress>(packet)?;
            }
            _ => {}
        }
        (ip.source, ip.kind == Kind::Discovery)
    };
    Ok(match source {
        _ if is_reply && header.destination == parts.hosts.driver_mac() => Newcomer::Answering,
        _ if can_be_owned(source) => Newcomer::Using(source),
        _ => Newcomer::Nameless,
    })
}

/// The only RARP that matters is a guest's question about itself, by which QEMU tells of its arrival.
#[cold]
pub fn check_arrival(source: MacAddress, packet: &[u8]) -> Result<(), DropReason> {
    let is_arrival = Arp::<MacAddress>::parse(packet)
        .is_ok_and(|rarp| rarp.operation == arp::REVERSE_REQUEST && rarp.target == source);
    is_arrival.then_some(()).ok_or(DropReason::NotIp)
}

/// A MAC that finds no room is asked for its address, and nothing is kept of it. A real guest's
/// answer then takes the place of a station that gives none, whatever flood goes on meanwhile.
#[cold]
pub fn admit(
    parts: &mut Parts<impl Adapter>,
    (partition, mac): (PartitionId, MacAddress),
    newcomer: Newcomer,
) -> Result<StationId, DropReason> {
    let admitted = parts.admit(partition, mac, newcomer);
    if let Ok(station) = admitted {
        parts.hosts.arrived(station, parts.cx.now);
    }
    // The last slot is left for the link's other questions.
    if let Err(DropReason::StationLimit | DropReason::NoQueue) = admitted
        && let Newcomer::Using(ip) = newcomer
        && parts.cx.transport.receive_pool().free_slots() > 1
    {
        // It is using the address, so it is past probing for it and either form is safe.
        let asker = if parts.cx.now.secs() % 2 == 0 { Asker::Driver } else { Asker::Nobody };
        messages::ask(parts, (partition, mac), ip, asker);
    }
    admitted
}
