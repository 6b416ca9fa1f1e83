//! Tells other drivers that a station has a new link address, and follows what they tell.
//!
//! A driver's MAC for a peer derives from the peer's link address, and a host that ignores
//! announcements goes on sending to that MAC. So a successor broadcasts a notice for each station:
//! an ARP request from 0.0.0.0 for 0.0.0.0, whose target hardware address is the station's former
//! one. That field means nothing in a request (RFC 826), and nobody answers for that address.

use alloc::vec::Vec;
use core::net::Ipv4Addr;

use smoltcp::time::{Duration, Instant};

use crate::adapter::{Adapter, Received};
use crate::dma::engine::{GRH, PACKET, PAYLOAD};
use crate::dma::pool::{Receiving, Slot};
use crate::link::fabric::Datagram;
use crate::link::ids::{PartitionId, StationId};
use crate::link::parts::Parts;
use crate::link::time::Timer;
use crate::wire::arp::{self, Arp};
use crate::wire::datagram::Grh;
use crate::wire::ethernet::ether_type;
use crate::wire::{array_at, put, u16_at};
use crate::{DropReason, Gid, LinkAddress, Qpn};

/// A datagram can be lost, so each notice is repeated.
const REPEATS: u8 = 3;
const INTERVAL: Duration = Duration::from_secs(1);
/// The wait for a slot, or for a partition to come up.
const RETRY: Duration = Duration::from_millis(10);
/// By then the other link has sent all that was parked, and its addresses may be given out again.
const OVERLAP: Duration = Duration::from_secs(10);

struct Former {
    address: (Gid, Qpn),
    /// `None` if this link has no room for it.
    station: Option<StationId>,
    repeats: u8,
    due: Instant,
}

/// The addresses of the link that was on duty before this one.
#[derive(Default)]
pub struct Predecessor {
    /// Sorted by address.
    stations: Vec<Former>,
    /// Set once this link is on duty.
    forgotten_at: Option<Instant>,
    timer: Timer,
}

impl Predecessor {
    pub fn replace(&mut self, addresses: impl Iterator<Item = (LinkAddress, Option<StationId>)>) {
        let former = |(LinkAddress { gid, qpn, .. }, station)| Former {
            address: (gid, qpn),
            station,
            repeats: 0,
            due: Instant::ZERO,
        };
        *self = Self { stations: addresses.map(former).collect(), ..Self::default() };
        self.stations.sort_unstable_by_key(|former| former.address);
    }

    /// A successor has taken a station, and may yet die and leave it to this link again.
    fn add(&mut self, LinkAddress { gid, qpn, .. }: LinkAddress, station: StationId) {
        self.stations
            .retain(|former| former.station.is_none_or(|it| it.index() != station.index()));
        let (address, station) = ((gid, qpn), Some(station));
        let place = self.stations.partition_point(|former| former.address < address);
        self.stations.insert(place, Former { address, station, repeats: 0, due: Instant::ZERO });
    }

    fn has(&self, LinkAddress { gid, qpn, .. }: LinkAddress) -> bool {
        self.stations.binary_search_by_key(&(gid, qpn), |former| former.address).is_ok()
    }

    pub fn begin_notices(&mut self, now: Instant) {
        if !self.stations.is_empty() && self.forgotten_at.is_none() {
            self.stations.iter_mut().for_each(|it| (it.repeats, it.due) = (REPEATS, now));
            self.forgotten_at = Some(now + OVERLAP);
            self.timer.no_later_than(now);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.timer.due()
    }
}

impl<A: Adapter> Parts<A> {
    #[inline]
    pub(in crate::link) fn send_due_notices(&mut self) {
        if self.succession.predecessor.timer.fire(self.cx.now) {
            self.send_notices();
        }
    }

    #[cold]
    fn send_notices(&mut self) {
        let (mut predecessor, now) =
            (core::mem::take(&mut self.succession.predecessor), self.cx.now);
        let Some(end) = predecessor.forgotten_at.filter(|&end| now < end) else { return };
        predecessor.timer.no_later_than(end);
        for former in predecessor.stations.iter_mut().filter(|former| former.repeats > 0) {
            let is_here = |&id: &StationId| self.hosts.stations().get(id).is_some();
            let Some(station) = former.station.filter(is_here) else { continue };
            if former.due <= now {
                let (gid, qpn) = former.address;
                let is_sent = self.send_notice(station, LinkAddress::new(qpn, gid)).is_some();
                former.repeats -= u8::from(is_sent);
                former.due = now + if is_sent { INTERVAL } else { RETRY };
            }
            predecessor.timer.no_later_than(former.due);
        }
        self.succession.predecessor = predecessor;
    }

    fn send_notice(&mut self, station: StationId, former: LinkAddress) -> Option<()> {
        let (partition, _) = self.hosts.identity(station);
        let queue = self.fabric.queue(station).filter(|_| self.fabric.is_up(partition))?;
        let to = self.fabric.broadcast_recipient(partition).ok()?;
        let sender = LinkAddress::new(self.cx.transport.qpn(queue), self.cx.transport.port().gid);
        let [sender_ip, target_ip] = [Ipv4Addr::UNSPECIFIED; 2];
        let notice = Arp { operation: arp::REQUEST, sender, sender_ip, target: former, target_ip };
        let pool = self.cx.transport.send_pool_mut();
        let slot = pool.take()?;
        let [high, low] = ether_type::ARP.to_be_bytes();
        put(pool.bytes_mut(&slot), PAYLOAD, &[high, low, 0, 0]);
        let bytes = PAYLOAD..PACKET + notice.emit(&mut pool.bytes_mut(&slot)[PACKET..]);
        if let Err(reason) = self.fabric.send(&mut self.cx, Datagram { slot, bytes, queue, to }) {
            self.cx.counters.count_drop(reason);
        }
        Some(())
    }
}

/// Looks at a multicast datagram before it is converted, and follows it if it is a notice, which
/// then goes no further. Returns whether it was one.
pub fn screen(
    parts: &mut Parts<impl Adapter>,
    partition: PartitionId,
    slot: &Slot<Receiving>,
    received: &Received,
) -> Result<bool, DropReason> {
    let Parts { cx, fabric, succession, policy, .. } = parts;
    let bytes = cx.transport.receive_pool().bytes(slot);
    let sender = LinkAddress::new(received.source_qpn, Grh::parse(&array_at(bytes, GRH)).source);
    let is_arp = u16_at(bytes, PAYLOAD) == ether_type::ARP && policy.originates;
    let packet = bytes.get(PACKET..GRH + received.len as usize).filter(|_| is_arp);
    let former = packet.and_then(|packet| former_address(packet, sender));
    if fabric.is_standing_by() {
        let ours = former.filter(|former| former.gid == cx.transport.port().gid);
        if let Some(station) = ours.and_then(|former| cx.transport.station_of(former.qpn)) {
            succession.predecessor.add(sender, station);
        }
        return Err(DropReason::StandingBy);
    }
    if succession.predecessor.has(sender) {
        return Err(DropReason::OwnEcho);
    }
    if let Some(former) = former {
        fabric.follow_move(cx, partition, former, sender);
    }
    Ok(former.is_some())
}

/// The address that a notice from `sender` replaces.
fn former_address(packet: &[u8], sender: LinkAddress) -> Option<LinkAddress> {
    let arp = Arp::<LinkAddress>::parse(packet).ok()?;
    let is_notice = arp.operation == arp::REQUEST
        && arp.sender_ip.is_unspecified()
        && arp.target_ip.is_unspecified()
        && arp.sender.same_interface(sender);
    (is_notice && !arp.target.same_interface(sender)).then_some(arp.target)
}
