//! What the story needs from its two nodes, of whichever kind they are.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::Context;
use crossbeam_channel::Receiver;
use ipnet::IpNet;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{LinkAddress, MacAddress};

use crate::runtime::Runtime;

pub const GONE: &str = "the software adapter is gone";
/// The two nodes. The first sends the pings and the TCP stream.
pub const CAST: [Role; 2] = [Role::new("alice", 1), Role::new("bob", 2)];
const ARP: [u8; 2] = [0x08, 0x06];
/// The most that any one step may take.
pub const PATIENCE: Duration = Duration::from_secs(10);

pub struct Role {
    pub name: &'static str,
    pub ipv4: Ipv4Addr,
    pub ipv6: Ipv6Addr,
}

impl Role {
    /// The addresses are those kept for documentation (RFC 5737, RFC 3849).
    const fn new(name: &'static str, host: u8) -> Self {
        let ipv6 = Ipv6Addr::new(0x2001, 0xdb8, 0, 0, 0, 0, 0, host as u16);
        Self { name, ipv4: Ipv4Addr::new(192, 0, 2, host), ipv6 }
    }

    pub fn addresses(&self) -> [IpNet; 2] {
        [IpNet::new_assert(self.ipv4.into(), 24), IpNet::new_assert(self.ipv6.into(), 64)]
    }
}

/// The nodes of [`CAST`], with their links up and their neighbour caches empty.
pub struct Stage {
    /// What they are, to follow the words "Two nodes,".
    pub kind: &'static str,
    pub identities: [Identity; 2],
    pub nodes: Box<dyn Nodes>,
}

pub trait Nodes {
    /// One echo from the first node, with `payload_len` bytes. Returns the round trip's time.
    fn ping(&mut self, to: IpAddr, payload_len: usize) -> anyhow::Result<Duration>;

    /// The ARP request that the first IPv4 ping caused, as the first node's stack wrote it.
    fn arp_frame(&mut self) -> anyhow::Result<Vec<u8>>;

    /// Sends `data` from the first node to the second over TCP, and returns what arrived.
    fn transfer(&mut self, data: &[u8]) -> anyhow::Result<Vec<u8>>;

    /// Stops both stacks, and lends their links.
    fn stop(&mut self) -> anyhow::Result<[&mut Runtime; 2]>;
}

pub struct Identity {
    pub mac: MacAddress,
    pub address: LinkAddress,
    pub mtu: usize,
    /// Gets the first node's ARP request for the second, as this node's link carried it.
    pub arp_datagram: Receiver<(Envelope, Vec<u8>)>,
}

impl Identity {
    pub fn of(runtime: &mut Runtime) -> anyhow::Result<Self> {
        let link = runtime.link_mut().context(GONE)?;
        let address = link.stations().find_map(|station| station.address);
        let address = address.with_context(|| format!("the link is {}", link.state()))?;
        let (keep, arp_datagram) = crossbeam_channel::bounded(1);
        link.observe(Box::new(move |&envelope, datagram| {
            if datagram.starts_with(&ARP) && datagram.get(4..).is_some_and(asks_for_second_node) {
                drop(keep.try_send((envelope, datagram.to_vec())));
            }
        }));
        Ok(Self { mac: link.mac(), address, mtu: link.mtu(), arp_datagram })
    }
}

/// Whether this ARP packet, for Ethernet or InfiniBand, is the first node's request for the second.
fn asks_for_second_node(arp: &[u8]) -> bool {
    etherparse::ArpPacketSlice::from_slice(arp).is_ok_and(|arp| {
        arp.operation() == etherparse::ArpOperation::REQUEST
            && arp.sender_protocol_addr() == CAST[0].ipv4.octets()
            && arp.target_protocol_addr() == CAST[1].ipv4.octets()
    })
}

pub fn is_arp_request(frame: &[u8]) -> bool {
    frame.get(12..14) == Some(&ARP) && asks_for_second_node(&frame[14..])
}
