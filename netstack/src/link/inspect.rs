//! What a link tells about itself.

use core::fmt;

use super::Link;
use super::hosts::Station;
use super::parts::Parts;
use crate::adapter::{Adapter, Management, PortInfo};
use crate::{Counters, LinkAddress, LinkState, MacAddress, report};

impl<A: Adapter + Management> Link<A> {
    /// Up if any partition is. Otherwise the state of the untagged one.
    pub fn state(&self) -> &LinkState {
        self.parts.fabric.state()
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.parts.hosts.mac()
    }

    /// The IP MTU of the untagged partition, from its last join. Before the first, it is 2044.
    pub fn mtu(&self) -> usize {
        self.parts.fabric.partitions()[0].mtu
    }

    /// The adapter. It is never lent mutably, since the pools are its memory.
    pub fn adapter(&self) -> &A {
        self.parts.cx.transport.adapter()
    }

    /// The port as it was last read.
    pub fn port(&self) -> &PortInfo {
        self.parts.cx.transport.port()
    }

    /// Traffic, and drops by reason.
    pub fn counters(&self) -> &Counters {
        &self.parts.cx.counters
    }

    /// What the DMA probe showed, once it has passed, and unless a fault has been found since.
    pub fn probe(&self) -> Option<report::Probe> {
        self.probe.result().filter(|_| self.health.fault().is_none())
    }

    /// The first work request that failed after the probe. Later ones are only counted.
    pub fn first_failure(&self) -> Option<report::WorkFailure> {
        self.parts.cx.transport.first_failure()
    }

    /// Whether the subnet administrator has stopped answering. Known peers and groups still work.
    pub fn sa_is_silent(&self) -> bool {
        self.parts.fabric.sa_is_silent()
    }

    /// Who has the slots.
    pub fn pools(&self) -> report::Pools {
        let Parts { cx, fabric, .. } = &*self.parts;
        report::Pools {
            send: cx.transport.send_pool().usage(fabric.parked_slots().len()),
            receive: cx.transport.receive_pool().usage(0),
        }
    }

    /// The untagged partition, then one for each VLAN.
    pub fn partitions(&self) -> impl Iterator<Item = report::Partition<'_>> {
        self.parts.fabric.partitions().iter().map(|partition| partition.report())
    }

    /// The Ethernet addresses on our side, the link's own first.
    pub fn stations(&self) -> impl Iterator<Item = report::Station> {
        let Parts { cx, fabric, hosts, .. } = &*self.parts;
        hosts.stations().iter().map(|(id, &Station { partition, mac, traffic, .. })| {
            let qpn = fabric.queue(id).map(|queue| cx.transport.qpn(queue));
            let address = qpn.map(|qpn| LinkAddress::new(qpn, cx.transport.port().gid));
            report::Station { vlan: fabric.partition(partition).vlan, mac, address, traffic }
        })
    }

    /// The interfaces on the fabric that the link knows.
    pub fn peers(&self) -> impl Iterator<Item = report::Peer> {
        self.parts.fabric.peer_reports()
    }

    /// The IP addresses of the stations and the peers, as ARP and ND have shown them. They come in
    /// no order, and one may come twice.
    pub fn addresses(&self) -> impl Iterator<Item = report::Address> {
        let Parts { fabric, hosts, claims, .. } = &*self.parts;
        let of_stations = hosts.addresses().map(|(id, ip)| (hosts.identity(id), ip));
        let of_peers = claims.holders().filter_map(|((partition, ip), peer)| {
            Some(((partition, fabric.peers().get(peer)?.mac), ip))
        });
        let claimed = of_stations.chain(of_peers).map(|((partition, mac), ip)| report::Address {
            vlan: fabric.partition(partition).vlan,
            mac,
            ip,
        });
        // A kernel that is busy with a peer does not ask again, so after a crash no claim is heard.
        let resolved = self.peers().flat_map(|report::Peer { vlan, mac, .. }| {
            hosts.resolved_to(vlan, mac).map(move |ip| report::Address { vlan, mac, ip })
        });
        claimed.chain(resolved)
    }

    /// The multicast groups that the link listens or sends to.
    pub fn groups(&self) -> impl Iterator<Item = report::Group> {
        self.parts.fabric.group_reports()
    }

    /// Whether the link is up and has a free send slot.
    pub fn can_send(&self) -> bool {
        self.parts.cx.transport.send_pool().free_slots() > 0 && self.state().is_up()
    }
}

impl<A: Adapter + Management> fmt::Debug for Link<A> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut link = f.debug_struct("Link");
        link.field("mac", &self.mac()).field("state", self.state()).finish_non_exhaustive()
    }
}
