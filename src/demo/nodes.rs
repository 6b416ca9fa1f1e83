//! What the story needs from its two nodes, of whichever kind they are.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use anyhow::{Context, anyhow};
use crossbeam_channel::Receiver;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::report::Pools;
use ipoib_netstack::{Counters, Link, LinkAddress, MacAddress};

use crate::port::Port;

pub const GONE: &str = "the software adapter is gone";
/// The two nodes. The first sends the pings and the TCP stream.
pub const CAST: [Role; 2] = [Role::new("alice", 1), Role::new("bob", 2)];
const ARP: [u8; 2] = [0x08, 0x06];
pub const IPV4_PREFIX_LEN: u8 = 24;
pub const IPV6_PREFIX_LEN: u8 = 64;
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
}

/// The nodes of [`CAST`], with their links up and their neighbour caches empty.
pub trait Nodes {
    /// What they are, to follow the words "Two nodes,".
    fn kind(&self) -> &'static str;

    fn identities(&self) -> [Identity; 2];

    /// One echo from the first node, with `payload_len` bytes. Returns the round trip's time.
    fn ping(&mut self, to: IpAddr, payload_len: usize) -> anyhow::Result<Duration>;

    /// The first node's ARP request for the second, which the first IPv4 ping caused.
    fn arp_request(&mut self) -> anyhow::Result<ArpRequest>;

    /// Sends `data` from the first node to the second over TCP, and returns what arrived.
    fn transfer(&mut self, data: &[u8]) -> anyhow::Result<Vec<u8>>;

    /// Lets the traffic end, audits the links, and stops.
    fn finish(self: Box<Self>) -> anyhow::Result<[Ledger; 2]>;
}

#[derive(Clone, Copy)]
pub struct Identity {
    pub mac: MacAddress,
    pub address: LinkAddress,
    pub mtu: usize,
}

impl Identity {
    pub fn of(link: &Link<Port>) -> anyhow::Result<Self> {
        let address = link.stations().find_map(|station| station.address);
        let address = address.with_context(|| format!("the link is {}", link.state()))?;
        Ok(Self { mac: link.mac(), address, mtu: link.mtu() })
    }
}

/// One packet as it was seen on each side of the link.
pub struct ArpRequest {
    pub frame: Vec<u8>,
    pub envelope: Envelope,
    /// From IPoIB's own header on.
    pub datagram: Vec<u8>,
}

/// Whether this ARP packet, for Ethernet or InfiniBand, is the first node's request for the second.
fn is_question(arp: &[u8]) -> bool {
    etherparse::ArpPacketSlice::from_slice(arp).is_ok_and(|arp| {
        arp.operation() == etherparse::ArpOperation::REQUEST
            && arp.sender_protocol_addr() == CAST[0].ipv4.octets()
            && arp.target_protocol_addr() == CAST[1].ipv4.octets()
    })
}

/// The channel gets the first node's ARP request for the second, when this link carries it.
pub fn watch_for_question(link: &mut Link<Port>) -> Receiver<(Envelope, Vec<u8>)> {
    let (keep, question) = crossbeam_channel::bounded(1);
    link.observe(Box::new(move |&envelope, datagram| {
        if datagram.starts_with(&ARP) && is_question(&datagram[4..]) {
            drop(keep.try_send((envelope, datagram.to_vec())));
        }
    }));
    question
}

pub fn is_question_frame(frame: &[u8]) -> bool {
    frame.get(12..14) == Some(&ARP) && is_question(&frame[14..])
}

pub struct Ledger {
    pub pools: Pools,
    pub counters: Counters,
}

impl Ledger {
    /// Audits a link. `None` while it has sends outstanding.
    pub fn of(link: Option<&Link<Port>>) -> anyhow::Result<Option<Self>> {
        let link = link.context(GONE)?;
        link.audit().map_err(|why| anyhow!("the audit of the pools failed: {why}"))?;
        let (pools, counters) = (link.pools(), link.counters().clone());
        Ok((pools.send.free == pools.send.slots).then_some(Self { pools, counters }))
    }
}
