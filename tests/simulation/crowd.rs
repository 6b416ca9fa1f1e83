//! A quiet guest and a firewalled one keep their service beside a guest that floods, and guests
//! that come and go.

use ipoib::soft::{Fabric, Impairments, PortConfig, Random};
use ipoib_netstack::{Config, DropReason, LinkAddress, MacAddress};
use smoltcp::time::Duration;

use crate::host::{Flow, Host, Note};
use crate::node::Node;

/// Host numbers. The first four are the places of the hosts behind the crowded link, too.
const QUIET: u8 = 1;
const FIREWALLED: u8 = 2;
const VISITOR: u8 = 3;
const PEER: u8 = 4;

const IGMP: u8 = 2;
const UDP: u8 = 17;

/// Together they last longer than a group does without a report.
const VISITS: u32 = 60;
const STEP: Duration = Duration::from_millis(100);
/// smoltcp resolves a neighbour once a second, and its first request may be the one that is refused.
const VISIT: Duration = Duration::from_secs(7);

struct Crowd {
    fabric: Fabric,
    random: Random,
    nodes: [Node; 2],
    heard: Vec<(u8, Note)>,
    is_flooding: bool,
}

fn mac(kind: u8, number: u64) -> MacAddress {
    let [.., a, b, c, d] = number.to_be_bytes();
    MacAddress::new([0x52, kind, a, b, c, d])
}

fn arp_request(from: MacAddress, own: [u8; 4]) -> Vec<u8> {
    let (from, fixed) = (from.octets(), [8, 6, 0, 1, 8, 0, 6, 4, 0, 1]);
    [&[0xff; 6][..], &from, &fixed, &from, &own, &[0; 6], &[10, 8, 0, 1]].concat()
}

/// With the checksum of RFC 1071 at `offset`.
fn checksummed(bytes: &[u8], offset: usize) -> Vec<u8> {
    let sum: u32 = bytes.chunks(2).map(|pair| u32::from(pair[0]) << 8 | u32::from(pair[1])).sum();
    let sum = 0xffff - (sum % 0xffff) as u16;
    [&bytes[..offset], &sum.to_be_bytes(), &bytes[offset + 2..]].concat()
}

fn ipv4(from: MacAddress, group: [u8; 4], protocol: u8, payload: &[u8]) -> Vec<u8> {
    let fixed = [0x45, 0, 0, 20 + payload.len() as u8, 0, 0, 0, 0, 1, protocol, 0, 0, 10, 9, 0, 0];
    let header = checksummed(&[&fixed[..], &group].concat(), 10);
    [&[1, 0, 0x5e][..], &group[1..], &from.octets(), &[8, 0], &header, payload].concat()
}

impl Crowd {
    fn new(seed: u64) -> Self {
        let fabric = Fabric::new(seed);
        let nodes = [0..PEER, PEER..PEER + 1].map(|numbers| {
            let mut config = Config::smallest();
            (config.mac, config.seed) = (Some(mac(0, numbers.start.into())), seed);
            (config.send_slots, config.receive_slots) = (64, 64);
            (config.max_stations, config.max_groups, config.max_addresses) = (16, 32, 16);
            (config.max_peers, config.station_idle) = (256, std::time::Duration::from_secs(20));
            let hosts = numbers.map(|it| Host::new(it, mac(0, it.into()), None, fabric.now()));
            Node::new(
                fabric.add_port(PortConfig::default()).id(),
                config,
                hosts.collect(),
                true,
                None,
            )
        });
        Self { fabric, random: Random::new(seed), nodes, heard: Vec::new(), is_flooding: false }
    }

    /// New MACs, addresses, groups to listen to and groups to send to.
    fn flood(&mut self) -> Vec<u8> {
        let (number, own) = (self.random.number(), mac(1, 0));
        let [.., a, b] = number.to_be_bytes();
        match self.random.below(4) {
            0 => arp_request(mac(2, number), [10, 9, a, b]),
            1 => arp_request(own, [10, 9, a, b]),
            2 => ipv4(
                own,
                [224, 0, 0, 22],
                IGMP,
                &checksummed(&[0x22, 0, 0, 0, 0, 0, 0, 1, 4, 0, 0, 0, 239, 9, a, b], 2),
            ),
            _ => ipv4(own, [239, 8, a, b], UDP, &[0, 9, 0, 9, 0, 8, 0, 0]),
        }
    }

    fn step(&mut self) {
        self.fabric.advance(STEP);
        for _ in 0..if self.is_flooding { 4 } else { 0 } {
            let frame = self.flood();
            self.nodes[0].hosts[0].cable.outbound.push_back(frame);
        }
        // The firewall passes nothing that the link makes up: no query and no question.
        let firewalled = &mut self.nodes[0].hosts[usize::from(FIREWALLED)].cable;
        firewalled.inbound.retain(|frame| frame[6] & 0xf != 0xe);
        self.nodes.iter_mut().for_each(|node| node.step(&self.fabric, &mut self.heard));
    }

    fn send(&mut self, from: u8, to: u8, flow: Flow) {
        let note = Note { from, to, flow, sent: self.fabric.now(), link_start: 0 };
        let mut hosts = self.nodes.iter_mut().flat_map(|node| &mut node.hosts);
        hosts.find(|host| host.number == from).unwrap().send(&note, 64, 1);
    }

    /// Sends one datagram on each flow, and gives them all a visit's time.
    fn assert_arrive(&mut self, flows: &[(u8, u8, Flow)]) {
        self.heard.clear();
        flows.iter().for_each(|&(from, to, flow)| self.send(from, to, flow));
        let end = self.fabric.now() + VISIT;
        while self.fabric.now() < end {
            self.step();
        }
        for &(from, to, flow) in flows {
            let has_arrived =
                |&(by, note): &(u8, Note)| (note.from, by, note.flow) == (from, to, flow);
            assert!(
                self.heard.iter().any(has_arrived),
                "{flow:?} from {from} to {to} was lost at {end}"
            );
        }
    }

    fn queue_pairs(&self) -> Vec<Option<LinkAddress>> {
        let stations = self.nodes[0].link.as_ref().unwrap().stations();
        let residents = [QUIET, FIREWALLED].map(|number| mac(0, number.into()));
        stations.filter(|it| residents.contains(&it.mac)).map(|it| it.address).collect()
    }
}

#[test]
fn quiet_guests_keep_their_service_among_a_flood_and_visitors() {
    let mut crowd = Crowd::new(crate::setting("IPOIB_SIM_SEED").unwrap_or(1));
    // The firewalled guest reports its IPv4 group once. smoltcp's one report for IPv6 reads as a leave.
    let mut residents = Flow::ALL.map(|flow| (PEER, QUIET, flow)).to_vec();
    residents.extend(
        [Flow::Unicast4, Flow::Unicast6, Flow::Multicast4].map(|flow| (PEER, FIREWALLED, flow)),
    );
    crowd.assert_arrive(&[]);
    crowd.nodes[0].hosts[usize::from(FIREWALLED)] =
        Host::new(FIREWALLED, mac(0, 2), None, crowd.fabric.now());
    for guest in [QUIET, FIREWALLED] {
        crowd.assert_arrive(&[(guest, PEER, Flow::Unicast4), (guest, PEER, Flow::Unicast6)]);
        crowd.assert_arrive(&[(PEER, guest, Flow::Unicast4), (PEER, guest, Flow::Unicast6)]);
        crowd.assert_arrive(&[(guest, PEER, Flow::Unicast4)]);
    }
    let queue_pairs = crowd.queue_pairs();
    assert_eq!(queue_pairs.len(), 2);
    crowd.is_flooding = true;
    crowd.fabric.set_impairments(Impairments { mad_loss: 2, ..Impairments::default() });
    for visit in 0..VISITS {
        let now = crowd.fabric.now();
        crowd.nodes[0].hosts[usize::from(VISITOR)] =
            Host::new(VISITOR, mac(3, visit.into()), None, now);
        // The residents go unused for longer than the idle time between checks.
        let mut flows = vec![(VISITOR, PEER, Flow::Unicast6)];
        flows.extend(residents.iter().filter(|&&(_, to, _)| visit % 6 == u32::from(to)));
        crowd.assert_arrive(&flows);
        assert_eq!(crowd.queue_pairs(), queue_pairs);
    }
    let counters = crowd.nodes[0].link.as_ref().unwrap().counters();
    let limits = [DropReason::StationLimit, DropReason::GroupLimit];
    assert!(
        limits.iter().all(|&limit| counters.dropped(limit) > 0) && counters.addresses_forgotten > 0
    );
}
