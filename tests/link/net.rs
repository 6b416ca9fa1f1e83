//! Links on one fabric, with everything that they send and deliver kept for inspection.

use std::net::Ipv4Addr;
use std::sync::{Arc, Mutex};

use ipoib::soft::{Fabric, LocalPort, PortConfig, PortId, SaRequest};
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::internal::wire::mad::Record;
use ipoib_netstack::{Config, DownReason, DropReason, Link, LinkAddress, LinkState, MacAddress};
use smoltcp::time::Duration;

use crate::packets::*;

pub struct Node {
    pub link: Link<LocalPort>,
    pub id: PortId,
    /// What it has delivered to its Ethernet side.
    pub frames: Vec<Vec<u8>>,
}

type Wire = Vec<(Envelope, Vec<u8>)>;

pub struct Net {
    pub fabric: Fabric,
    pub nodes: Vec<Node>,
    wire: Arc<Mutex<Wire>>,
}

fn is_inquiry(payload: &[u8]) -> bool {
    matches!(payload, [8, 6, _, _, _, _, _, _, _, _, 0, 24 | 25, ..])
}

pub fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn millis(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Node `n` has this address in the helpers below.
pub fn ip(node: usize) -> Ipv4Addr {
    Ipv4Addr::new(10, 0, 0, node as u8 + 1)
}

/// Small enough to audit after every poll.
pub fn config(change: impl FnOnce(&mut Config)) -> Config {
    let mut config = Config::default();
    (config.send_slots, config.receive_slots) = (64, 64);
    (config.max_peers, config.max_groups) = (2048, 64);
    change(&mut config);
    config
}

impl Net {
    pub fn empty() -> Self {
        crate::warnings::start_keeping();
        let (fabric, wire) = (Fabric::new(1), Arc::<Mutex<Vec<_>>>::default());
        let tapped = wire.clone();
        fabric.set_tap(move |envelope, payload| {
            tapped.lock().unwrap().push((*envelope, payload.to_vec()))
        });
        Self { fabric, nodes: Vec::new(), wire }
    }

    /// That many links, all up.
    pub fn of(count: usize) -> Self {
        let mut net = Self::empty();
        (0..count).for_each(|_| _ = net.add(config(|_| ())));
        net
    }

    pub fn add(&mut self, config: Config) -> usize {
        self.add_on(PortConfig::default(), config)
    }

    pub fn add_on(&mut self, port: PortConfig, config: Config) -> usize {
        let node = self.start(self.fabric.add_port(port), config);
        self.nodes.push(node);
        self.run(millis(100));
        self.forget();
        self.nodes.len() - 1
    }

    /// A second link on the same port.
    pub fn add_beside(&mut self, node: usize, config: Config) -> usize {
        let node = self.start(self.fabric.add_adapter(self.nodes[node].id), config);
        self.nodes.push(node);
        self.run(millis(100));
        self.forget();
        self.nodes.len() - 1
    }

    /// Replaces a link by a new one on its port, which has not been polled yet.
    pub fn restart(&mut self, node: usize, config: Config) {
        self.nodes[node] = self.start(self.fabric.add_adapter(self.nodes[node].id), config);
    }

    fn start(&self, port: LocalPort, config: Config) -> Node {
        let id = port.id();
        Node { link: Link::new(port, config, self.fabric.now()).unwrap(), id, frames: Vec::new() }
    }

    pub fn link(&mut self, node: usize) -> &mut Link<LocalPort> {
        &mut self.nodes[node].link
    }

    pub fn id(&self, node: usize) -> PortId {
        self.nodes[node].id
    }

    pub fn mac(&self, node: usize) -> MacAddress {
        self.nodes[node].link.mac()
    }

    pub fn address(&self, node: usize) -> LinkAddress {
        self.nodes[node].link.stations().next().unwrap().address.unwrap()
    }

    pub fn is_up(&self, node: usize) -> bool {
        self.nodes[node].link.state().is_up()
    }

    pub fn down_reason(&self, node: usize) -> DownReason {
        match self.nodes[node].link.state() {
            LinkState::Down(reason) => reason.clone(),
            state => panic!("the link is {state}"),
        }
    }

    pub fn dropped(&self, node: usize, reason: DropReason) -> u64 {
        self.nodes[node].link.counters().dropped(reason)
    }

    /// Polls until every link would sleep, without moving the clock.
    pub fn poll_until_quiet(&mut self) {
        for _ in 0..10_000 {
            let mut is_quiet = true;
            for Node { link, frames, .. } in &mut self.nodes {
                link.poll(self.fabric.now());
                while link.receive(|frame| frames.push(frame.to_vec())).is_some() {}
                is_quiet &= link.arm(self.fabric.now());
                link.audit().unwrap();
            }
            let is_idle = |node: &Node| {
                matches!(node.link.state(), LinkState::Failed(_))
                    || (!self.fabric.has_work(node.id)
                        && node.link.deadline().is_none_or(|due| due > self.fabric.now()))
            };
            if is_quiet && self.nodes.iter().all(is_idle) {
                return;
            }
        }
        panic!("the links never come to rest");
    }

    /// Moves the clock on, waking only at the links' own deadlines. Returns how often it woke.
    pub fn run(&mut self, time: Duration) -> usize {
        let end = self.fabric.now() + time;
        let mut wake_ups = 0;
        self.poll_until_quiet();
        while self.fabric.now() < end {
            let deadlines = self.nodes.iter().filter_map(|node| node.link.deadline());
            self.fabric.advance(deadlines.fold(end, Ord::min) - self.fabric.now());
            self.poll_until_quiet();
            wake_ups += 1;
        }
        wake_ups
    }

    /// Offers a frame, whether or not it is dropped, and settles.
    pub fn send(&mut self, node: usize, frame: &[u8]) {
        assert_ne!(self.link(node).send(frame), Err(ipoib_netstack::SendError::Busy));
        self.poll_until_quiet();
    }

    /// Hands a node a datagram from an interface that is not one of ours.
    pub fn inject(&mut self, node: usize, from: &Stranger, payload: &[u8]) {
        let envelope = from.envelope(self.nodes[node].link.port().lid, self.address(node));
        self.fabric.inject(self.id(node), &envelope, payload);
        self.poll_until_quiet();
    }

    /// Takes what a node has delivered, less the link's own queries and probes.
    pub fn delivered(&mut self, node: usize) -> Vec<Vec<u8>> {
        let frames = std::mem::take(&mut self.nodes[node].frames);
        frames.into_iter().filter(|frame| !is_from_the_driver(frame)).collect()
    }

    /// Takes the frames that a node's link has made up.
    pub fn made_up(&mut self, node: usize) -> Vec<Vec<u8>> {
        self.nodes[node].frames.extract_if(.., |frame| is_from_the_driver(frame)).collect()
    }

    #[track_caller]
    pub fn delivered_one(&mut self, node: usize) -> Vec<u8> {
        let mut frames = self.delivered(node);
        assert_eq!(frames.len(), 1, "{frames:02x?}");
        frames.remove(0)
    }

    /// Takes what has crossed the fabric, less what the drivers ask each other about MACs.
    pub fn wire(&self) -> Vec<(Envelope, Vec<u8>)> {
        let mut all = std::mem::take(&mut *self.wire.lock().unwrap());
        all.retain(|(_, payload)| !is_inquiry(payload));
        all
    }

    /// Takes those questions and answers.
    pub fn inquiries(&self) -> Vec<(Envelope, Vec<u8>)> {
        self.wire.lock().unwrap().extract_if(.., |(_, payload)| is_inquiry(payload)).collect()
    }

    #[track_caller]
    pub fn wire_one(&self) -> (Envelope, Vec<u8>) {
        let mut packets = self.wire();
        assert_eq!(packets.len(), 1, "{packets:02x?}");
        packets.remove(0)
    }

    pub fn forget(&mut self) {
        self.wire();
        self.nodes.iter_mut().for_each(|node| node.frames.clear());
    }

    pub fn path_queries(&self) -> Vec<SaRequest> {
        let requests = self.fabric.take_sa_requests().into_iter();
        requests.filter(|request| matches!(request.mad.record, Record::Path(_))).collect()
    }

    /// An ARP exchange from `a` to `b`. Returns the MAC by which `a` knows `b`.
    pub fn introduce(&mut self, a: usize, b: usize) -> MacAddress {
        self.forget();
        self.send(a, &arp_request(self.mac(a), ip(a), ip(b)));
        let asker = source(&self.delivered_one(b));
        self.send(b, &arp_reply(self.mac(b), ip(b), asker, ip(a)));
        let answerer = source(&self.delivered_one(a));
        self.forget();
        answerer
    }

    /// Whether a packet from `a` to the MAC `to` comes out of `b`, unchanged.
    pub fn reaches(&mut self, a: usize, to: MacAddress, b: usize) -> bool {
        let packet = udp(ip(a).into(), ip(b).into(), 9, b"unicast");
        self.send(a, &frame(to, self.mac(a), &packet));
        self.delivered(b).iter().any(|frame| frame[14..] == packet)
    }

    /// Whether a packet from `a` to a group comes out of `b`, unchanged.
    pub fn group_reaches(&mut self, a: usize, group: &str, b: usize) -> bool {
        let frame = to_group(self.mac(a), group);
        self.send(a, &frame);
        self.delivered(b).iter().any(|other| other[..6] == frame[..6] && other[12..] == frame[12..])
    }

    #[track_caller]
    pub fn assert_all_slots_are_back(&mut self) {
        self.run(seconds(5));
        for node in &self.nodes {
            let pools = node.link.pools();
            assert_eq!(pools.send.free, pools.send.slots);
            assert_eq!(pools.receive.free + pools.receive.posted, pools.receive.slots);
            let counters = self.fabric.counters(node.id);
            assert!(counters.kept_contract(), "{counters:?}");
        }
    }
}
