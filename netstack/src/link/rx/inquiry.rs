//! Other drivers' questions about MACs, and their answers to ours.
//!
//! An answer is only a hint. An IP address in it is asked for by ARP or ND before anything is
//! claimed, and a link address leads only to the MAC that derives from it.

use core::net::IpAddr;

use super::arrival::Arrival;
use super::convert::{claim, mac_for};
use crate::adapter::Adapter;
use crate::link::hosts::Basis;
use crate::link::ids::{PartitionId, StationId};
use crate::link::parts::Parts;
use crate::link::tx::search::{self, MOST_SOUGHT};
use crate::wire::arp::Arp;
use crate::wire::inquiry::{ANSWER, Inquiry, QUESTION, Subject};
use crate::{DropReason, LinkAddress};

/// Returns whether the ARP packet was one of them, in which case it goes no further.
pub fn take(
    parts: &mut Parts<impl Adapter>,
    arrival: &mut Arrival<'_>,
) -> Result<bool, DropReason> {
    let Arp { operation, sender, .. } = Arp::<LinkAddress>::parse(arrival.bytes(parts))?;
    if !matches!(operation, QUESTION | ANSWER) || !parts.policy.originates {
        return Ok(false);
    }
    let mut copy = core::mem::take(&mut parts.report);
    copy.clear();
    copy.extend(arrival.bytes(parts).iter().skip(Arp::<LinkAddress>::LEN).take(copy.capacity()));
    let taken = Inquiry::parse(&copy).map(|inquiry| match operation {
        QUESTION => question(parts, arrival, sender, inquiry.subject),
        _ => {
            answer(parts, arrival.partition, &inquiry);
            Ok(())
        }
    });
    parts.report = copy;
    Ok(taken.transpose()?.is_some())
}

/// Many drivers know a gateway, so only those answer that have had the guest or have the MAC.
fn question(
    parts: &mut Parts<impl Adapter>,
    arrival: &mut Arrival<'_>,
    sender: LinkAddress,
    subject @ Subject { guest, sought }: Subject,
) -> Result<(), DropReason> {
    let partition = arrival.partition;
    let station = parts.hosts.find(partition, sought).or(parts.hosts.find(partition, guest));
    let Some(station) = station else { return Ok(()) };
    if sought != guest || parts.hosts.may_describe(station, parts.cx.now) {
        let asker = claim(parts, arrival, sender, None)?;
        search::answer(parts, station, asker, subject);
    }
    Ok(())
}

fn answer(parts: &mut Parts<impl Adapter>, partition: PartitionId, inquiry: &Inquiry<'_>) {
    let (Subject { guest, sought }, now) = (inquiry.subject, parts.cx.now);
    let Some(station) = parts.hosts.find(partition, guest) else { return };
    if sought == guest && parts.hosts.is_settling(station, now) {
        parts.hosts.moved_in(station, inquiry.addresses(), now);
        let groups = inquiry.addresses().filter(IpAddr::is_multicast);
        groups.for_each(|group| parts.listen(station, group, Basis::Report));
        follow_to_other_partitions(parts, station, inquiry);
    } else if parts.hosts.is_searching(station, sought, now) {
        for is_ipv4 in [true, false] {
            let addresses = inquiry.addresses().filter(|ip| ip.is_ipv4() == is_ipv4);
            addresses
                .take(MOST_SOUGHT)
                .for_each(|ip| search::solicit(parts, station, (sought, ip)));
        }
    } else {
        return;
    }
    inquiry.peers().for_each(|address| _ = mac_for(parts, partition, address));
}

/// A bridge that keeps the guest off one of them also keeps the link's questions from it.
fn follow_to_other_partitions(
    parts: &mut Parts<impl Adapter>,
    station: StationId,
    inquiry: &Inquiry<'_>,
) {
    let (own, guest) = parts.hosts.identity(station);
    for other in PartitionId::all(parts.fabric.partitions().len()) {
        let pkey = parts.fabric.partition(other).pkey();
        let is_named = inquiry.partitions().any(|named| named.same_partition(pkey));
        if is_named && other != own && parts.fabric.is_up(other) {
            match parts.station_for(other, guest) {
                Ok(station) => parts.hosts.arrived(station, parts.cx.now),
                Err(reason) => _ = parts.cx.counters.count_drop(reason),
            }
        }
    }
}
