//! One seed's fabric, nodes and traffic, from the first storm to the last check.

use std::collections::BTreeMap;
use std::fmt::{self, Write};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex};

use ipoib::soft::{Fabric, PartitionConfig, PortConfig, Random};
use ipoib_netstack::report::Resolution;
use ipoib_netstack::{Config, MacAddress, Mtu, PKey, Vlan};
use smoltcp::time::{Duration, Instant};

use crate::cache::Upkeep;
use crate::faults;
use crate::host::{Flow, Host, MAX_PAYLOAD, Note};
use crate::node::Node;

pub const PARTITIONS: [(Option<u16>, PKey); 3] =
    [(None, PKey::DEFAULT), (Some(10), PKey::new(0x8001)), (Some(20), PKey::new(0x8002))];

const STORMS: usize = 3;
/// The worst case is in series: a link rejoins within a minute, and smoltcp, which ignores
/// announcements, then keeps a dead neighbour for another.
const RECOVERY_LIMIT: Duration = Duration::from_secs(150);

/// What a run covered.
#[derive(Default)]
pub struct Summary {
    pub steps: u64,
    pub faults: BTreeMap<&'static str, u64>,
    /// Of every datagram on the wire in the last world.
    pub digest: u64,
    time: Duration,
    delivered: u64,
    link_starts: u64,
    link_failures: u64,
    recoveries: Vec<Duration>,
}

impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { steps, delivered, link_starts, link_failures, .. } = self;
        let (faults, mut recoveries) = (self.faults.values().sum::<u64>(), self.recoveries.clone());
        recoveries.sort();
        let [median, worst] = [recoveries.len() / 2, recoveries.len().saturating_sub(1)]
            .map(|index| recoveries.get(index).map_or(0, Duration::secs));
        write!(
            f,
            "{steps} steps over {} s; {faults} faults; {delivered} datagrams delivered; \
             {link_starts} links started, {link_failures} ended by a fault; {} storms, after which \
             every flow was back in {median} s (median) or {worst} s (worst)",
            self.time.secs(),
            recoveries.len(),
        )
    }
}

/// Where a host is.
#[derive(Clone, Copy)]
struct Place {
    node: usize,
    index: usize,
    vlan: Option<u16>,
}

pub struct World<'a> {
    pub fabric: Fabric,
    pub random: Random,
    pub nodes: Vec<Node>,
    /// A node that does not run until some time.
    pub stopped: Option<(usize, Instant)>,
    /// By host number.
    places: Vec<Place>,
    heard: Vec<(u8, Note)>,
    /// The present storm's faults, for a failure's report.
    history: String,
    digest: Arc<Mutex<DefaultHasher>>,
    summary: &'a mut Summary,
}

impl<'a> World<'a> {
    pub fn new(seed: u64, summary: &'a mut Summary) -> Self {
        let (fabric, digest) = (Fabric::new(seed), Arc::<Mutex<DefaultHasher>>::default());
        let hasher = digest.clone();
        fabric.set_tap(move |envelope, payload| {
            let head = &payload[..payload.len().min(80)];
            (envelope.source_qpn, envelope.destination_lid, head)
                .hash(&mut *hasher.lock().unwrap());
        });
        PARTITIONS.iter().for_each(|&(_, pkey)| fabric.add_partition(PartitionConfig::new(pkey)));
        let mut world = Self {
            fabric,
            random: Random::new(!seed),
            nodes: Vec::new(),
            stopped: None,
            places: Vec::new(),
            heard: Vec::new(),
            history: String::new(),
            digest,
            summary,
        };
        for _ in 0..world.pick([3, 5, 8, 12]) {
            world.add_node();
        }
        world
    }

    pub fn pick<T: Copy, const N: usize>(&mut self, choices: [T; N]) -> T {
        choices[self.random.below(N as u64) as usize]
    }

    pub fn new_mac(&mut self) -> MacAddress {
        let [_, _, _, a, b, c, d, e] = self.random.number().to_be_bytes();
        MacAddress::new([0x52, a, b, c, d, e])
    }

    fn add_node(&mut self) {
        let node = self.nodes.len();
        // Some share a port, as our driver does with the kernel's.
        let shares_port = node > 0 && self.random.chance(20);
        let id = if shares_port {
            self.nodes[node - 1].id
        } else {
            let pkeys = PARTITIONS.map(|(_, pkey)| pkey).into();
            self.fabric.add_port(PortConfig { pkeys, ..PortConfig::default() }).id()
        };
        let partitions = &PARTITIONS[..if node < 2 { 3 } else { self.pick([1, 2, 3]) }];
        let (mac, now) = (self.new_mac(), self.fabric.now());
        let mut members: Vec<_> = partitions.iter().map(|&(vlan, _)| (mac, vlan)).collect();
        for _ in 0..self.pick([1, 1, 2, 3]) {
            let (vlan, _) = partitions[self.random.below(partitions.len() as u64) as usize];
            members.push((self.new_mac(), vlan));
        }
        let hosts: Vec<_> = (members.into_iter().enumerate())
            .map(|(index, (mac, vlan))| {
                self.places.push(Place { node, index, vlan });
                Host::new(self.places.len() as u8 - 1, mac, vlan, now)
            })
            .collect();

        let mut config = Config::smallest();
        (config.mac, config.seed) = (Some(mac), self.random.number());
        config.pkey = self.pick([None, Some(PKey::DEFAULT)]);
        let tagged = partitions.iter().filter_map(|&(vlan, pkey)| Vlan::new(vlan?, pkey).ok());
        config.vlans = tagged.collect();
        config.max_mtu = self.pick([Mtu::BYTES_2048, Mtu::BYTES_4096]);
        (config.send_slots, config.receive_slots) =
            (self.pick([4, 16, 64]), self.pick([4, 24, 64]));
        config.max_stations = hosts.len() - config.vlans.len() + self.pick([0, 8]);
        config.max_peers = self.pick([16, 256]);
        config.max_groups = self.pick([24, 128]);
        config.max_addresses = self.pick([4, 32]);
        config.station_idle = std::time::Duration::from_secs(self.pick([5, 20]));
        config.leave_groups = self.random.chance(30);
        let knows_addresses = self.random.chance(50);
        let pace = self.random.chance(40).then(|| Random::new(self.random.number()));
        let mut node = Node::new(id, config, hosts, knows_addresses, pace);
        node.upkeep = self.pick([Upkeep::Coherent, Upkeep::Coherent, Upkeep::Complete]);
        self.nodes.push(node);
    }

    pub fn live(mut self) {
        for _ in 0..STORMS {
            self.storm();
            faults::end_all(&mut self);
            self.recover();
        }
        self.come_to_rest();
        for node in &self.nodes {
            self.summary.link_starts += node.starts;
            self.summary.link_failures += node.failures;
        }
        self.summary.time += self.fabric.now() - Instant::ZERO;
        self.summary.digest = self.digest.lock().unwrap().finish();
    }

    fn storm(&mut self) {
        self.history.clear();
        let (steps, fault_chance) = (self.pick([100, 400, 1200]), self.pick([1, 4, 15]));
        for _ in 0..steps {
            if self.random.chance(fault_chance) {
                let (name, strike) =
                    faults::ALL[self.random.below(faults::ALL.len() as u64) as usize];
                let node = self.random.below(self.nodes.len() as u64) as usize;
                writeln!(self.history, "{} node {node}: {name}", self.fabric.now()).unwrap();
                *self.summary.faults.entry(name).or_default() += 1;
                strike(self, node);
            }
            let from = self.random.below(self.places.len() as u64) as u8;
            let (to, flow, count) =
                (self.partner(from), self.pick(Flow::ALL), self.pick([1, 1, 2, 30]));
            self.send(from, to, flow, count);
            let pause = self.pick([0, 1, 1, 5, 20, 20, 100, 400]);
            self.step(pause);
        }
    }

    /// Every host must reach another by each flow, with a datagram sent after the storm.
    fn recover(&mut self) {
        let calm = self.fabric.now() + Duration::from_micros(1);
        let pairs: Vec<_> =
            (0..self.places.len() as u8).map(|from| (from, self.partner(from))).collect();
        let mut missing: Vec<_> =
            pairs.iter().flat_map(|&(from, to)| Flow::ALL.map(|flow| (from, to, flow))).collect();
        for round in 0.. {
            self.step(100);
            for &(by, note) in self.heard.iter().filter(|(_, note)| note.sent >= calm) {
                missing.retain(|&flow| flow != (note.from, by, note.flow));
            }
            if missing.is_empty() {
                break;
            }
            assert!(self.fabric.now() < calm + RECOVERY_LIMIT, "{missing:?} never resumed\n{self}");
            if round % 10 == 0 {
                // smoltcp resolves one neighbour a second, so a dead flow would starve the next.
                self.nodes.iter_mut().flat_map(|node| &mut node.hosts).for_each(Host::fall_silent);
                for &(from, to, flow) in &missing {
                    if self.random.chance(70) {
                        self.send(from, to, flow, 1);
                    }
                }
            }
        }
        self.summary.recoveries.push(self.fabric.now() - calm);
    }

    fn come_to_rest(&mut self) {
        self.nodes.iter_mut().flat_map(|node| &mut node.hosts).for_each(Host::fall_silent);
        let limit = self.fabric.now() + RECOVERY_LIMIT;
        while !self.nodes.iter().all(|node| node.is_at_rest(&self.fabric)) {
            assert!(self.fabric.now() < limit, "slots or handles never came back\n{self}");
            self.step(100);
        }
        self.nodes.iter().for_each(|node| node.check_contract(&self.fabric));
    }

    /// A host in the same VLAN behind another link.
    fn partner(&mut self, host: u8) -> u8 {
        let here = self.places[usize::from(host)];
        loop {
            let other = self.random.below(self.places.len() as u64) as usize;
            if self.places[other].vlan == here.vlan && self.places[other].node != here.node {
                return other as u8;
            }
        }
    }

    fn send(&mut self, from: u8, to: u8, flow: Flow, count: u64) {
        let (place, len) =
            (self.places[usize::from(from)], self.pick([20, 64, 64, 700, MAX_PAYLOAD]));
        let node = &mut self.nodes[place.node];
        let note = Note { from, to, flow, sent: self.fabric.now(), link_start: node.starts };
        node.hosts[place.index].send(&note, len, count);
    }

    fn step(&mut self, milliseconds: u64) {
        let now = self.fabric.advance(Duration::from_millis(milliseconds));
        self.heard.clear();
        for (index, node) in self.nodes.iter_mut().enumerate() {
            if !self.stopped.is_some_and(|(stopped, until)| stopped == index && now < until) {
                node.step(&self.fabric, &mut self.heard);
            }
        }
        for (by, note) in &self.heard {
            let [from, here] = [note.from, *by].map(|host| self.places[usize::from(host)]);
            // An adapter that loses writes shows old datagrams again, and those can be anyone's.
            if self.nodes[here.node].may_fail {
                continue;
            }
            let is_unicast = matches!(note.flow, Flow::Unicast4 | Flow::Unicast6);
            assert!(!is_unicast || note.to == *by, "host {by} heard {note:?}");
            // A link that follows P_Key index 0 goes wherever the subnet manager puts it.
            let may_stray =
                |place: Place| place.vlan.is_none() && self.nodes[place.node].config.pkey.is_none();
            let is_contained = from.vlan == here.vlan || may_stray(from) || may_stray(here);
            assert!(is_contained, "{note:?} crossed to host {by}'s partition\n{self}");
            let is_echo = from.node == here.node && note.link_start == self.nodes[here.node].starts;
            assert!(!is_echo, "{note:?} came back to its own link's host {by}\n{self}");
        }
        self.summary.steps += 1;
        self.summary.delivered += self.heard.len() as u64;
    }
}

/// All that helps to understand a failure.
impl fmt::Display for World<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{}{} now", self.history, self.fabric.now())?;
        for (index, node) in self.nodes.iter().enumerate() {
            let hosts: Vec<_> = node.hosts.iter().map(|host| (host.number, host.vlan)).collect();
            let (lid, held) = (self.fabric.port_info(node.id).lid, self.fabric.resources(node.id));
            writeln!(f, "node {index}, LID {lid}, hosts {hosts:?}: {held:?}")?;
            let Some(link) = &node.link else { continue };
            for partition in link.partitions().filter(|partition| !partition.state.is_up()) {
                writeln!(f, "    VLAN {:?} is {}", partition.vlan, partition.state)?;
            }
            for group in
                link.groups().filter(|group| group.listening && group.join != Resolution::Ready)
            {
                writeln!(f, "    {group:?}")?;
            }
            let drops: Vec<_> = link.counters().drops().filter(|&(_, count)| count > 0).collect();
            writeln!(f, "    {:?}\n    dropped {drops:?}", link.pools().send)?;
        }
        Ok(())
    }
}
