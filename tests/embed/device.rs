//! smoltcp on bare links, on a manual clock. A node is polled only when it has asked to be.

use std::net::IpAddr;

use ipoib::netstack::{Gid, PKey};
use ipoib::smoltcp::iface;
use ipoib::smoltcp::time::{Duration, Instant};
use ipoib::smoltcp::wire::IpCidr;
use ipoib::soft::{Fabric, LocalPort, PortConfig};
use ipoib::{Config, Link};

use crate::sockets::{Sockets, addresses_of, ip, stack_on};

const GROUPS: [&str; 5] = ["239.1.1.1", "239.1.1.2", "224.0.0.251", "ff02::fb", "ff05::1:3"];

struct Node {
    link: Link<LocalPort>,
    stack: iface::Interface,
    sockets: Sockets,
    wake_at: Option<Instant>,
}

impl Node {
    fn new(port: LocalPort, addresses: &[(IpAddr, u8)], now: Instant) -> Self {
        let mut link = Link::new(port, Config::smallest(), now).unwrap();
        let stack = stack_on(&mut link, addresses, now);
        Self { link, stack, sockets: Sockets::new(), wake_at: Some(now) }
    }

    /// The loop that docs/porting.md gives for firmware.
    fn turn(&mut self, now: Instant) {
        let Self { link, stack, sockets, .. } = self;
        stack.poll(now, link, &mut sockets.set);
        self.wake_at = if link.arm(now) {
            let for_sockets = stack.poll_at(now, &sockets.set).filter(|_| link.can_send());
            link.deadline().into_iter().chain(for_sockets).min()
        } else {
            Some(now)
        };
    }
}

struct World {
    fabric: Fabric,
    nodes: [Node; 2],
}

impl World {
    fn new() -> Self {
        let fabric = Fabric::new(1);
        let nodes = [1, 2].map(|host| {
            Node::new(fabric.add_port(PortConfig::default()), &addresses_of(host), fabric.now())
        });
        let mut world = Self { fabric, nodes };
        world.run(Duration::from_secs(30));
        world
    }

    /// Returns how many turns the nodes took.
    fn run(&mut self, time: Duration) -> usize {
        let end = self.fabric.now() + time;
        // The test may have given them work.
        self.nodes.iter_mut().for_each(|node| node.wake_at = Some(Instant::ZERO));
        for turns in 0..100_000 {
            let due = |node: &Node| match self.fabric.has_work(node.link.adapter().id()) {
                true => Instant::ZERO,
                false => node.wake_at.unwrap_or(end),
            };
            let node = self.nodes.iter_mut().min_by_key(|node| due(node)).unwrap();
            let now = self.fabric.now();
            if self.fabric.advance(due(node).clamp(now, end) - now) == end {
                return turns;
            }
            node.turn(self.fabric.now());
        }
        panic!("a node never sleeps");
    }

    /// Whether a datagram from the first node reaches the second's socket.
    fn delivers(&mut self, to: IpAddr) -> bool {
        self.nodes[0].sockets.send(b"hello", to);
        self.run(Duration::from_millis(1500));
        self.nodes[1].sockets.receive() == Some(b"hello")
    }

    fn is_attached(&self, group: IpAddr) -> bool {
        let gid = Gid::for_ip_group(group, PKey::DEFAULT);
        self.nodes[1].link.groups().any(|group| group.gid == gid && group.listening)
    }

    fn join_all(&mut self) {
        for group in GROUPS {
            self.nodes[1].stack.join_multicast_group(ip(group)).unwrap();
        }
    }
}

#[test]
fn a_join_takes_effect_at_once() {
    let mut world = World::new();
    world.join_all();
    world.run(Duration::from_millis(10));
    for group in GROUPS.map(ip) {
        assert!(world.is_attached(group), "{group}");
    }
    for group in GROUPS.map(ip) {
        assert!(world.delivers(group), "{group}");
    }
}

#[test]
fn an_idle_node_keeps_its_groups() {
    let mut world = World::new();
    world.join_all();
    // A membership lasts 260 s unless it is reported again.
    let turns = world.run(Duration::from_secs(1000));
    assert!(turns < 2000, "{turns} turns");
    for group in GROUPS.map(ip) {
        assert!(world.delivers(group), "{group}");
    }
}

#[test]
fn a_query_is_answered_within_its_second_with_nothing_else_to_wake_the_node() {
    let mut world = World::new();
    world.run(Duration::from_secs(500));
    // Without an IPv4 address smoltcp sends no report, and never makes up for it.
    world.nodes[1].stack.update_ip_addrs(|addresses| addresses.clear());
    let (address, prefix_len) = addresses_of(2)[0];
    world.nodes[1].link.remove_address(address);
    world.join_all();
    world.run(Duration::from_secs(10));
    assert!(!world.is_attached(ip(GROUPS[0])));

    let Node { link, stack, .. } = &mut world.nodes[1];
    stack.update_ip_addrs(|all| all.push(IpCidr::new(address.into(), prefix_len)).unwrap());
    link.add_address(address);
    world.run(Duration::from_millis(1100));
    for group in GROUPS.map(ip) {
        assert!(world.is_attached(group), "{group}");
    }
}

#[test]
fn a_group_that_was_left_is_detached() {
    let mut world = World::new();
    world.join_all();
    world.run(Duration::from_secs(1));
    let [v4, v6] = [GROUPS[0], GROUPS[4]].map(ip);
    for (group, seconds) in [(v4, 5), (v6, 261)] {
        world.nodes[1].stack.leave_multicast_group(group).unwrap();
        world.run(Duration::from_secs(seconds));
        assert!(!world.is_attached(group), "{group}");
    }
    assert!(GROUPS[1..4].iter().all(|group| world.delivers(ip(group))));
}

#[test]
fn groups_come_back_after_the_subnet_manager_restarts() {
    let mut world = World::new();
    world.join_all();
    world.run(Duration::from_secs(1));
    assert!(GROUPS.iter().all(|group| world.delivers(ip(group))));
    world.fabric.restart_sm();
    world.run(Duration::from_secs(5));
    for group in GROUPS.map(ip) {
        assert!(world.delivers(group), "{group}");
    }
}

#[test]
fn traffic_follows_a_peer_that_restarts_with_a_new_queue_pair() {
    let mut world = World::new();
    assert!(addresses_of(2).iter().all(|&(address, _)| world.delivers(address)));
    let port = world.fabric.add_adapter(world.nodes[1].link.adapter().id());
    world.nodes[1] = Node::new(port, &addresses_of(2), world.fabric.now());
    world.run(Duration::from_secs(1));
    for (address, _) in addresses_of(2) {
        assert!(world.delivers(address), "{address}");
    }
}

#[test]
fn without_carrier_a_packet_waits_in_its_socket_and_the_node_sleeps() {
    let mut world = World::new();
    let port = world.nodes[0].link.adapter().id();
    world.fabric.set_cable(port, false);
    assert!(!world.delivers(addresses_of(2)[0].0));
    let turns = world.run(Duration::from_secs(20));
    assert!(turns < 200, "{turns} turns");

    world.fabric.set_cable(port, true);
    world.run(Duration::from_secs(5));
    assert_eq!(world.nodes[1].sockets.receive(), Some(&b"hello"[..]));
}
