//! Gathers a heritage from the parts of a link.

use smoltcp::time::Instant;

use crate::LinkAddress;
use crate::adapter::{Adapter, Management};
use crate::heritage::{self, Heritage, Hex};
use crate::link::Link;
use crate::link::parts::Parts;

impl<A: Adapter + Management> Link<A> {
    /// The stations' ages are as they will be at `as_of`.
    pub(in crate::link) fn bequeath(&self, as_of: Instant) -> Heritage {
        let Parts { cx, fabric, hosts, claims, dhcp, succession, dhcp_identity, .. } = &*self.parts;
        let port = cx.transport.port();
        let address_of =
            |station| Some(LinkAddress::new(cx.transport.qpn(fabric.queue(station)?), port.gid));
        let waiting =
            |index: usize| succession.waiting.iter().find(|it| it.partition.index() == index);
        let partitions = fabric.partitions().iter().enumerate().map(|(index, partition)| {
            let pkey = waiting(index).map_or(partition.pkey(), |neighbours| neighbours.pkey);
            heritage::Partition {
                vlan: partition.vlan,
                pkey: pkey.as_full_member().get(),
                is_up: partition.state.is_up(),
            }
        });
        // Their paths may be from an earlier port.
        let waiting_peers = succession.waiting.iter().flat_map(|neighbours| {
            let partition = neighbours.partition.0;
            neighbours.peers.iter().map(move |it| heritage::Peer { partition, path: None, ..*it })
        });
        let claims = claims.holders().filter_map(|((partition, ip), peer)| {
            let mac = fabric.peers().get(peer)?.mac.into();
            Some(heritage::Claim { partition: partition.0, mac, ip: Some(ip) })
        });
        let waiting_claims = succession.waiting.iter().flat_map(|neighbours| {
            neighbours.claims.iter().map(|&(mac, ip)| heritage::Claim {
                partition: neighbours.partition.0,
                mac: mac.into(),
                ip: Some(ip),
            })
        });
        Heritage {
            identity: Some(heritage::Identity {
                mac: hosts.mac().into(),
                configured_mac: self.config.mac.map(Hex::from),
                driver_mac: hosts.driver_mac().into(),
                guid: Hex(dhcp_identity.guid.get().to_be_bytes()),
            }),
            port: Some(heritage::Port {
                gid: Hex(port.gid.octets()),
                lid: port.lid.get(),
                is_closed: self.has_failed(),
            }),
            partitions: partitions.collect(),
            peers: fabric.bequeath_peers().chain(waiting_peers).collect(),
            claims: claims.chain(waiting_claims).collect(),
            sent_groups: fabric.bequeath_sent_groups().collect(),
            dhcp: dhcp.bequeath(cx.now),
            ..hosts.bequeath(address_of, as_of)
        }
    }
}
