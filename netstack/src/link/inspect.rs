//! What a link tells about itself.

use super::groups::Listening;
use super::probe::Stage;
use super::{Link, LinkState};
use crate::adapter::{Adapter, Management, PortInfo};
use crate::{Counters, LinkAddress, MacAddress, report};

impl<A: Adapter + Management> Link<A> {
    /// Up if any partition is. Otherwise the state of the untagged one.
    pub fn state(&self) -> &LinkState {
        let up = self.partitions.iter().find(|partition| partition.state.is_up());
        &up.unwrap_or(&self.partitions[0]).state
    }

    /// The link's own Ethernet address.
    pub fn mac(&self) -> MacAddress {
        self.mac
    }

    /// The IP MTU of the untagged partition, from its last join. Before the first, it is 2044.
    pub fn mtu(&self) -> usize {
        self.partitions[0].mtu
    }

    /// The adapter. It is never lent mutably, since the pools are its memory.
    pub fn adapter(&self) -> &A {
        self.dma.adapter()
    }

    /// The port as it was last read.
    pub fn port(&self) -> &PortInfo {
        &self.port
    }

    /// Traffic, and drops by reason.
    pub fn counters(&self) -> &Counters {
        &self.counters
    }

    /// What the DMA probe showed, once it has passed.
    pub fn probe(&self) -> Option<report::Probe> {
        match self.probe {
            Stage::Passed(result) => Some(result),
            _ => None,
        }
    }

    /// The first work request that failed after the probe. Later ones are only counted.
    pub fn first_failure(&self) -> Option<report::WorkFailure> {
        self.first_failure
    }

    /// Whether the subnet administrator has stopped answering. Known peers and groups still work.
    pub fn sa_is_silent(&self) -> bool {
        self.sa.is_silent()
    }

    /// Who has the slots.
    pub fn pools(&self) -> report::Pools {
        report::Pools {
            send: self.dma.send.usage(self.parked.len()),
            receive: self.dma.receive.usage(0),
        }
    }

    /// The untagged partition, then one for each VLAN.
    pub fn partitions(&self) -> impl Iterator<Item = report::Partition<'_>> {
        self.partitions.iter().map(|partition| {
            let record = &partition.parameters;
            let broadcast =
                record.mtu.filter(|_| partition.state.is_up()).map(|mtu| report::Broadcast {
                    gid: record.path.route.gid,
                    lid: record.path.lid,
                    qkey: record.qkey,
                    mtu,
                    rate: record.path.rate,
                });
            report::Partition {
                vlan: partition.vlan,
                pkey: partition.pkey(),
                state: &partition.state,
                broadcast,
            }
        })
    }

    /// The Ethernet addresses on our side, the link's own first.
    pub fn stations(&self) -> impl Iterator<Item = report::Station> {
        self.stations.values().map(|station| report::Station {
            vlan: self.partition(station.partition).vlan,
            mac: station.mac,
            address: station
                .queue
                .map(|queue| LinkAddress::new(self.queues[queue].qpn, self.port.gid)),
        })
    }

    /// The interfaces on the fabric that the link knows.
    pub fn peers(&self) -> impl Iterator<Item = report::Peer> {
        self.peers.values().map(|peer| {
            let route = &self.routes[peer.route];
            report::Peer {
                vlan: self.partition(peer.partition).vlan,
                mac: peer.mac,
                address: self.address_of_peer(peer),
                lid: route
                    .path
                    .map(|path| path.lid)
                    .or(Some(peer.lid).filter(|lid| lid.is_unicast())),
                path: route.resolution(),
            }
        })
    }

    /// The multicast groups that the link listens or sends to.
    pub fn groups(&self) -> impl Iterator<Item = report::Group> {
        self.groups.values().map(|group| {
            let route = &self.routes[group.route];
            report::Group {
                vlan: self.partition(group.partition).vlan,
                gid: route.gid,
                lid: route.path.map(|path| path.lid),
                listening: group.listening != Listening::No,
                join: route.resolution(),
            }
        })
    }

    /// Checks that each slot has exactly one owner, and that what sends keep alive adds up.
    pub(crate) fn audit(&self) -> Result<(), &'static str> {
        let parked = self.parked.iter().map(|parked| &parked.datagram.slot);
        let sending = self.outbox.iter().map(|frame| &frame.slot).chain(parked);
        let in_flight = self.in_flight.iter().flatten().count();
        let probing = usize::from(matches!(self.probe, Stage::Running(_)));
        let queue_users: usize = self.queues.values().map(|queue| queue.users as usize).sum();
        let queue_owners = self.stations.values().filter(|station| station.queue.is_some()).count();
        let handle_users: usize = self.handles.values().map(|handle| handle.users as usize).sum();
        let handle_owners = self.routes.values().filter(|route| route.handle.is_some()).count();
        let waiting: usize = self.routes.values().map(|route| usize::from(route.parked)).sum();
        let checks = [
            (self.dma.send.accounts_for(sending), "a send slot has no owner, or two"),
            (
                self.dma
                    .receive
                    .accounts_for(self.inbox.iter().chain(&self.lent).map(|frame| &frame.slot)),
                "a receive slot has no owner, or two",
            ),
            (self.dma.is_consistent(), "staged or posted slots are miscounted"),
            (
                in_flight == self.dma.staged_sends() + self.dma.posted_sends(),
                "a send has no record",
            ),
            (waiting == self.parked.len(), "parked packets are miscounted"),
            (
                queue_users == queue_owners + probing + in_flight + waiting,
                "a queue pair's users are miscounted",
            ),
            (
                handle_users == handle_owners + probing + in_flight,
                "an address handle's users are miscounted",
            ),
        ];
        checks.into_iter().try_for_each(|(holds, fault)| if holds { Ok(()) } else { Err(fault) })
    }
}
