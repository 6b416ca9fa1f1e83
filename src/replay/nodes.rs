//! Gives each node in an InfiniBand capture one name, whatever a packet shows of it.
//!
//! A datagram shows a LID and a QPN, connected mode only a LID, and a cooked record only an IP
//! address; ARP, neighbour discovery and GRHs show the link address. A node is named by its link
//! address if that is seen first, and otherwise by a stand-in, which it then keeps. The link derives
//! the MAC from the name.

use std::net::{IpAddr, Ipv6Addr};

use ipoib_netstack::{Gid, Guid, Lid, LinkAddress, PKey, Qpn};

use super::addresses::{Binding, PacketAddresses};
use super::recent::Recent;
use crate::capture::infiniband::{Packet, Part};

/// In a link address: its holder accepts reliable connections.
const CONNECTED_MODE: u8 = 0x80;
/// Stands for the datagram queue pair of a port that has been seen only in connected mode.
const UNKNOWN_QPN: Qpn = Qpn::new(0);

type Name = LinkAddress;
type PartitionPort = (PKey, Lid);

#[derive(Clone, Copy)]
struct Node {
    name: Name,
    /// None while the name is a stand-in that no link address has been matched to.
    gid: Option<Gid>,
}

/// The names of the two ends of a packet. A group has none.
pub(super) struct Ends {
    pub source: Name,
    pub destination: Option<Name>,
}

#[derive(Default)]
pub(super) struct Nodes {
    by_address: Recent<(Qpn, Gid), Name>,
    by_queue: Recent<(PartitionPort, Qpn), Node>,
    by_ip: Recent<IpAddr, Node>,
    /// The datagram queue pair of the interface that a port's connections belong to.
    connected: Recent<PartitionPort, Qpn>,
}

impl Nodes {
    pub fn of_packet(
        &mut self,
        packet: &Packet<'_>,
        addresses: &PacketAddresses<LinkAddress>,
    ) -> Ends {
        let envelope = &packet.envelope;
        let pkey = envelope.pkey.as_full_member();
        let is_datagram = packet.part == Part::Datagram;
        let source = self.end(
            (pkey, envelope.source_lid),
            is_datagram.then_some(envelope.source_qpn),
            envelope.grh.map(|grh| grh.source),
            addresses.sender,
        );
        let destination = (envelope.destination_qpn != Qpn::MULTICAST).then(|| {
            self.end(
                (pkey, envelope.destination_lid),
                is_datagram.then_some(envelope.destination_qpn),
                envelope.grh.map(|grh| grh.route.gid),
                addresses.other.filter(|&(ip, _)| Some(ip) == addresses.destination),
            )
        });
        Ends { source, destination }
    }

    pub fn of_bare(&mut self, addresses: &PacketAddresses<LinkAddress>) -> Ends {
        let [sender, _] =
            [addresses.sender, addresses.other].map(|binding| Some(self.bind(binding?)));
        let mut find = |ip| {
            let node = self.by_ip.get(ip).unwrap_or(Node { name: stand_in_for(ip), gid: None });
            self.by_ip.insert(ip, node);
            node.name
        };
        let source = sender.unwrap_or_else(|| find(addresses.source));
        Ends { source, destination: addresses.destination.map(find) }
    }

    /// The name of a link address that a packet mentions.
    pub fn name_of(&mut self, address: LinkAddress) -> Name {
        self.identify(address, None).name
    }

    /// `qpn` is absent in connected mode. `said` is what the payload gives as this end's address.
    #[inline]
    fn end(
        &mut self,
        port: PartitionPort,
        qpn: Option<Qpn>,
        gid: Option<Gid>,
        said: Option<Binding<LinkAddress>>,
    ) -> Name {
        // A proxy speaks for another queue pair.
        let said = said.map(|(_, said)| said).filter(|said| qpn.is_none_or(|qpn| qpn == said.qpn));
        if let Some(said) = said.filter(|said| said.flags & CONNECTED_MODE != 0) {
            self.connected.insert(port, said.qpn);
        }
        let qpn = qpn.or(said.map(|said| said.qpn)).or_else(|| self.connected.get(port));
        let qpn = qpn.unwrap_or(UNKNOWN_QPN);
        let gid = said.map(|said| said.gid).or(gid);
        let known = self.by_queue.get((port, qpn));
        if let Some(node) = known.filter(|node| gid.is_none() || gid == node.gid) {
            return node.name;
        }

        let earlier = known.or_else(|| self.by_queue.remove((port, UNKNOWN_QPN)));
        let node = match gid.filter(|_| qpn != UNKNOWN_QPN) {
            Some(gid) => self.identify(LinkAddress::new(qpn, gid), earlier),
            None => earlier.unwrap_or_else(|| {
                let guid = Guid::new(u64::from(port.0.get()) << 16 | u64::from(port.1.get()));
                Node { name: LinkAddress::new(qpn, Gid::link_local(guid)), gid: None }
            }),
        };
        self.by_queue.insert((port, qpn), node);
        if qpn != UNKNOWN_QPN && self.connected.get(port).is_none() {
            self.connected.insert(port, qpn);
        }
        node.name
    }

    fn bind(&mut self, (ip, address): Binding<LinkAddress>) -> Name {
        // Every node that has no IP address yet sends from this one.
        if ip.is_unspecified() {
            return self.name_of(address);
        }
        let earlier = self.by_ip.get(ip);
        let node = self.identify(address, earlier);
        self.by_ip.insert(ip, node);
        node.name
    }

    /// An address that is new takes over the stand-in that its holder has had, if any.
    fn identify(
        &mut self,
        LinkAddress { qpn, gid, .. }: LinkAddress,
        earlier: Option<Node>,
    ) -> Node {
        let name = self.by_address.get((qpn, gid)).unwrap_or_else(|| {
            let stand_in = earlier.filter(|node| node.gid.is_none()).map(|node| node.name);
            let name = stand_in.unwrap_or(LinkAddress::new(qpn, gid));
            self.by_address.insert((qpn, gid), name);
            name
        });
        Node { name, gid: Some(gid) }
    }
}

/// For a node of which only an IP address is known.
pub(super) fn stand_in_for(ip: IpAddr) -> LinkAddress {
    let ip: Ipv6Addr = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    LinkAddress::new(Qpn::MANAGEMENT, Gid::new(ip.octets()))
}
