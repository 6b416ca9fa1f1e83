//! Heals the peer table: a frame for a MAC that the link does not know starts ARP or ND again.

use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::stations::StationId;
use super::{Link, addresses};
use crate::MacAddress;
use crate::adapter::{Adapter, Management};
use crate::translate::icmp;
use crate::translate::ip::IpPacket;
use crate::wire::ethernet::ether_type;

const INTERVAL: Duration = Duration::from_millis(500);
const LANES: usize = 16;

/// Each lane allows one request an interval, so that one dead MAC cannot use up the others' share.
pub struct Limiter([Instant; LANES]);

impl Limiter {
    pub fn new(now: Instant) -> Self {
        Self([now; LANES])
    }

    fn allows(&mut self, mac: MacAddress, now: Instant) -> bool {
        let next = &mut self.0[usize::from(mac.octets()[5]) % LANES];
        let is_allowed = *next <= now;
        if is_allowed {
            *next = now + INTERVAL;
        }
        is_allowed
    }
}

impl<A: Adapter + Management> Link<A> {
    /// Asks for the packet's destination. If that lies behind a router, nobody answers, and the
    /// sender's own reachability probe, which goes to the group, heals the table instead.
    #[cold]
    pub(super) fn rediscover(
        &mut self,
        station: StationId,
        unknown: MacAddress,
        packet: &IpPacket,
    ) {
        if packet.destination.is_multicast() || !self.rediscovery.allows(unknown, self.now) {
            return;
        }
        // A forwarded packet's source is not ours to ask with, so an address known to be is better.
        let own = self.addresses.values().filter(|address| address.station == station);
        let usable =
            own.map(|address| address.ip).filter(|ip| ip.is_ipv4() == packet.source.is_ipv4());
        let source = usable.max_by_key(|&ip| ip == packet.source).unwrap_or(packet.source);
        let mac = self.stations[station].mac;
        // Without a slot, the next frame tries again.
        let _ = match (source, packet.destination) {
            (IpAddr::V4(source), IpAddr::V4(target)) => {
                self.originate(station, ether_type::ARP, |out| {
                    addresses::request(mac, source, target).emit(out)
                })
            }
            (IpAddr::V6(source), IpAddr::V6(target)) if !source.is_unspecified() => {
                self.originate(station, ether_type::IPV6, |out| {
                    icmp::neighbor_solicitation(
                        out,
                        source,
                        icmp::solicited_node(target),
                        target,
                        mac,
                    )
                })
            }
            _ => Ok(()),
        };
    }
}
