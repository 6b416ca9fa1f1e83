//! Gives each node in an InfiniBand capture one name, whatever a packet shows of it.
//!
//! A datagram shows a LID and a QPN, connected mode only a LID, and a cooked record only an IP
//! address; ARP, neighbour discovery and GRHs show the link address. A node is named by its link
//! address if that is seen first, and otherwise by a stand-in, which it then keeps. The link derives
//! the MAC from the name.

use std::net::{IpAddr, Ipv6Addr};

use ipoib_netstack::{Gid, Guid, Lid, LinkAddress, PKey, Qpn};

use super::addresses::{Binding, PacketAddresses};
use super::recent::{Recent, is_full, recent};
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

/// The names of a packet's sender and receiver. A multicast packet has no `destination`.
pub(super) struct Ends {
    pub source: Name,
    pub destination: Option<Name>,
}

pub(super) struct Nodes {
    by_address: Recent<(Qpn, Gid), Name>,
    by_queue: Recent<(PartitionPort, Qpn), Node>,
    by_ip: Recent<IpAddr, Node>,
    /// The datagram queue pair of the interface that a port's connections belong to.
    connected: Recent<PartitionPort, Qpn>,
}

impl Nodes {
    pub fn new() -> Self {
        Self { by_address: recent(), by_queue: recent(), by_ip: recent(), connected: recent() }
    }

    pub fn is_full(&self) -> bool {
        let Self { by_address, by_queue, by_ip, connected } = self;
        is_full(by_address) || is_full(by_queue) || is_full(by_ip) || is_full(connected)
    }

    pub fn of_packet(&mut self, packet: &Packet, addresses: &PacketAddresses<LinkAddress>) -> Ends {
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
        let stand_in = |ip| Node { name: stand_in_for(ip), gid: None };
        let mut find = |ip| self.by_ip.get_or_insert(ip, || stand_in(ip)).name;
        let source = sender.unwrap_or_else(|| find(addresses.source));
        Ends { source, destination: addresses.destination.map(find) }
    }

    /// The name of a link address that a packet mentions.
    pub fn name_of(&mut self, address: LinkAddress) -> Name {
        self.identify(address, None).name
    }

    /// The name of one end of a packet. `qpn` is absent in connected mode. `stated` is the address
    /// that the packet's ARP or neighbour discovery gives for this end.
    #[inline]
    fn end(
        &mut self,
        port: PartitionPort,
        qpn: Option<Qpn>,
        gid: Option<Gid>,
        stated: Option<Binding<LinkAddress>>,
    ) -> Name {
        // An address with another QPN than the packet's is proxy ARP or ND, and names another node.
        let stated = stated
            .map(|(_, stated)| stated)
            .filter(|stated| qpn.is_none_or(|qpn| qpn == stated.qpn));
        if let Some(stated) = stated.filter(|stated| stated.flags & CONNECTED_MODE != 0) {
            self.connected.put(port, stated.qpn);
        }
        let qpn =
            qpn.or(stated.map(|stated| stated.qpn)).or_else(|| self.connected.get(&port).copied());
        let qpn = qpn.unwrap_or(UNKNOWN_QPN);
        let gid = stated.map(|stated| stated.gid).or(gid);
        let known = self.by_queue.get(&(port, qpn)).copied();
        if let Some(node) = known.filter(|node| gid.is_none() || gid == node.gid) {
            return node.name;
        }

        let earlier = known.or_else(|| self.by_queue.pop(&(port, UNKNOWN_QPN)));
        let node = match gid.filter(|_| qpn != UNKNOWN_QPN) {
            Some(gid) => self.identify(LinkAddress::new(qpn, gid), earlier),
            None => earlier.unwrap_or_else(|| {
                let guid = Guid::new(u64::from(port.0.get()) << 16 | u64::from(port.1.get()));
                Node { name: LinkAddress::new(qpn, Gid::link_local(guid)), gid: None }
            }),
        };
        self.by_queue.put((port, qpn), node);
        if qpn != UNKNOWN_QPN {
            self.connected.get_or_insert(port, || qpn);
        }
        node.name
    }

    fn bind(&mut self, (ip, address): Binding<LinkAddress>) -> Name {
        // 0.0.0.0 and :: identify nobody: every node without an address sends from them.
        if ip.is_unspecified() {
            return self.name_of(address);
        }
        let earlier = self.by_ip.get(&ip).copied();
        let node = self.identify(address, earlier);
        self.by_ip.put(ip, node);
        node.name
    }

    /// The node with this link address. If it is new and `earlier` has a stand-in name, it keeps that.
    fn identify(&mut self, address: LinkAddress, earlier: Option<Node>) -> Node {
        let LinkAddress { qpn, gid, .. } = address;
        let stand_in = earlier.filter(|node| node.gid.is_none()).map(|node| node.name);
        let name = stand_in.unwrap_or(LinkAddress::new(qpn, gid));
        let name = *self.by_address.get_or_insert((qpn, gid), || name);
        Node { name, gid: Some(gid) }
    }
}

/// A made-up link address for a node of which only an IP address is known.
pub(super) fn stand_in_for(ip: IpAddr) -> LinkAddress {
    let ip: Ipv6Addr = match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    };
    LinkAddress::new(Qpn::MANAGEMENT, Gid::new(ip.octets()))
}
