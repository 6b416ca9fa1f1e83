//! What a packet costs one `Link` and its software adapter, by how many peers and groups it knows.
//!
//! Each step sends one packet to a peer and receives one from another. Peers take turns in a
//! shuffled order, which is the worst case for the processor's caches.

use std::time::Instant;

use ipoib::soft::{Fabric, LocalPort, PortConfig, Random};
use ipoib::{Config, Link};
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{Gid, Guid, Lid, LinkAddress, MacAddress, PKey, Qpn};

use crate::frames::{arp_request, frame, report, udp};

const BATCH: usize = 32;

struct Subnet {
    fabric: Fabric,
    link: Link<LocalPort>,
    /// To the link, from whichever peer is filled in.
    envelope: Envelope,
    peers: Vec<(MacAddress, Lid)>,
}

impl Subnet {
    fn new(peers: usize, groups: usize) -> Self {
        let fabric = Fabric::permissive(1);
        let port = fabric.add_port(PortConfig::default());
        let mut link = Link::new(port, Config::default(), fabric.now()).expect("a link");
        while !link.state().is_up() {
            link.poll(fabric.now());
        }
        let own = link.stations().find_map(|station| station.address).expect("a queue pair");
        let broadcast =
            link.partitions().find_map(|partition| partition.broadcast).expect("a join");
        let envelope = Envelope {
            source_qpn: Qpn::new(0x48),
            destination_lid: link.port().lid,
            destination_qpn: own.qpn,
            pkey: PKey::DEFAULT,
            qkey: broadcast.qkey,
            ..Envelope::default()
        };
        let mut subnet = Self { fabric, link, envelope, peers: Vec::new() };
        (0..peers).for_each(|number| subnet.meet(number));
        for group in 0..groups {
            subnet.link.send(&report(subnet.link.mac(), group as u16)).expect("a report");
            subnet.run_until_quiet();
        }
        assert_eq!(subnet.link.groups().filter(|group| group.listening).count(), groups + 3);
        let known = subnet.link.peers().map(|peer| (peer.mac, peer.lid.expect("a path")));
        subnet.peers = known.collect();
        assert_eq!(subnet.peers.len(), peers);
        let mut random = Random::new(1);
        (0..peers)
            .for_each(|index| subnet.peers.swap(index, random.below(index as u64 + 1) as usize));
        subnet
    }

    /// Hears an ARP request from a new peer, and finds the path to it.
    fn meet(&mut self, number: usize) {
        let gid = Gid::link_local(Guid::new(0x0002_c903_0000_1000 + number as u64));
        let mut request = [0; 60];
        request[..2].copy_from_slice(&[8, 6]);
        arp_request(LinkAddress::new(self.envelope.source_qpn, gid)).emit(&mut request[4..]);
        self.fabric.inject(self.link.adapter().id(), &self.envelope, &request);
        self.link.poll(self.fabric.now());
        let mut mac = MacAddress::BROADCAST;
        while self.link.receive(|frame| mac = crate::frames::source_of(frame)).is_some() {}
        self.link.send(&frame(mac, self.link.mac(), 0x0800, &udp())).expect("a known peer");
        self.run_until_quiet();
    }

    fn run_until_quiet(&mut self) {
        while !self.link.arm(self.fabric.now()) {
            while self.link.receive(|_| ()).is_some() {}
        }
    }

    /// Named, so that callgrind can count it alone.
    #[inline(never)]
    fn exchange_packets(&mut self, steps: usize) {
        let mut outgoing = frame(MacAddress::BROADCAST, self.link.mac(), 0x0800, &udp());
        let incoming = [&[8, 0, 0, 0][..], &udp()].concat();
        let (id, now, mut received) = (self.link.adapter().id(), self.fabric.now(), 0);
        let senders = self.peers.iter().rev().cycle();
        for (step, (to, from)) in self.peers.iter().cycle().zip(senders).take(steps).enumerate() {
            outgoing[..6].copy_from_slice(&to.0.octets());
            self.link.send(&outgoing).expect("a path and a slot");
            self.fabric.inject(id, &Envelope { source_lid: from.1, ..self.envelope }, &incoming);
            if step % BATCH == BATCH - 1 {
                self.link.poll(now);
                while self.link.receive(|_| received += 1).is_some() {}
            }
        }
        assert_eq!(received, steps / BATCH * BATCH);
    }
}

fn resident_kib() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").expect("/proc");
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:"));
    line.and_then(|line| line.split_whitespace().next()?.parse().ok()).expect("RssAnon")
}

pub fn run(peers: usize, groups: usize, steps: usize) {
    let mut subnet = Subnet::new(peers, groups);
    subnet.fabric.take_sa_requests();
    let start = Instant::now();
    subnet.exchange_packets(steps);
    let nanoseconds = start.elapsed().as_secs_f64() * 1e9 / (2 * steps) as f64;
    println!("packet_ns={nanoseconds:.1} resident_kib={}", resident_kib());
}
