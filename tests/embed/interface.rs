//! `Interface`, on the software fabric and the real clock.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use ipoib::netstack::{PKey, Vlan};
use ipoib::smoltcp::config::{IFACE_MAX_ADDR_COUNT, IFACE_MAX_MULTICAST_GROUP_COUNT};
use ipoib::smoltcp::socket::dhcpv4;
use ipoib::smoltcp::wire::Ipv4Cidr;
use ipoib::{Config, DeviceName, ErrorKind, Interface, PortOptions};
use rustix::event::{PollFd, PollFlags, Timespec};

use crate::heap;
use crate::sockets::{Sockets, Stream, addresses_of, ip};

const PATIENCE: Duration = Duration::from_secs(60);

struct Node {
    interface: Interface,
    sockets: Sockets,
}

fn open(fabric: &DeviceName, host: u8) -> Node {
    let mut interface = Interface::open(fabric).unwrap();
    for (address, prefix_len) in addresses_of(host) {
        interface.add_address(address, prefix_len).unwrap();
    }
    Node { interface, sockets: Sockets::new() }
}

fn pair() -> [Node; 2] {
    let fabric = DeviceName::private_fabric().unwrap();
    [1, 2].map(|host| open(&fabric, host))
}

fn alone() -> Interface {
    Interface::open(&DeviceName::private_fabric().unwrap()).unwrap()
}

/// An event loop of the caller's own, which sleeps on both descriptors until the earlier deadline.
#[track_caller]
fn run_until(nodes: &mut [Node; 2], mut is_done: impl FnMut(&mut [Node; 2]) -> bool) {
    let give_up = Instant::now() + PATIENCE;
    loop {
        nodes.iter_mut().for_each(|node| node.interface.poll(&mut node.sockets.set).unwrap());
        if is_done(nodes) {
            return;
        }
        assert!(Instant::now() < give_up, "it never happened");
        let deadlines = nodes.iter_mut().filter_map(|node| node.interface.arm(&node.sockets.set));
        let timeout = deadlines.fold(give_up, Instant::min).duration_since(Instant::now());
        let mut descriptors =
            nodes.each_ref().map(|node| PollFd::new(&node.interface, PollFlags::IN));
        rustix::event::poll(&mut descriptors, Some(&Timespec::try_from(timeout).unwrap())).unwrap();
    }
}

fn wait_until_up(nodes: &mut [Node; 2]) {
    run_until(nodes, |nodes| nodes.iter().all(|node| node.interface.state().is_up()));
}

#[test]
fn a_tcp_stream_crosses_with_no_allocation() {
    for (to, _) in addresses_of(2) {
        let mut nodes = pair();
        wait_until_up(&mut nodes);
        let [first, second] = &mut nodes;
        let mut stream =
            Stream::open(&mut first.sockets, first.interface.context(), &mut second.sockets, to);
        let mut carry = |len| {
            run_until(&mut nodes, |[first, second]| {
                stream.pump(&mut first.sockets, &mut second.sockets);
                stream.arrived >= len
            });
        };
        // The software fabric sets up its rings as ports first meet.
        carry(1 << 18);
        assert_eq!(heap::measure(|| carry(2 << 20)).1, 0);
    }
}

#[test]
fn private_fabrics_are_apart() {
    let [first, second] =
        [alone(), alone()].map(|interface| (interface.link().unwrap().port().lid, interface));
    // On one fabric, no two live ports have one LID.
    assert_eq!(first.0, second.0);
}

#[test]
fn an_idle_interface_sleeps() {
    let (mut interface, mut sockets) = (alone(), Sockets::new());
    let (end, mut turns) = (Instant::now() + Duration::from_secs(2), 0);
    while let Some(left) = end.checked_duration_since(Instant::now()) {
        interface.poll(&mut sockets.set).unwrap();
        interface.wait(&sockets.set, Some(left)).unwrap();
        turns += 1;
    }
    assert!(turns < 100, "{turns} turns");
}

#[test]
fn an_interface_can_move_to_another_thread() {
    let interface = alone();
    assert_eq!(std::thread::spawn(move || interface.mtu()).join().unwrap(), 2044);
}

#[test]
fn what_smoltcp_would_panic_on_is_an_error() {
    let mut interface = alone();
    for (address, prefix_len) in [
        ("192.0.2.1", 33),
        ("2001:db8::1", 129),
        ("224.0.0.1", 4),
        ("255.255.255.255", 32),
        ("::", 0),
    ] {
        let error = interface.add_address(ip(address), prefix_len).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{address}");
    }
    assert_eq!(interface.join_group([192, 0, 2, 1]).unwrap_err().kind(), ErrorKind::InvalidInput);

    // The link-local address has taken one place in each table.
    let room =
        (1..).take_while(|&host| interface.add_address([192, 0, 2, host], 24).is_ok()).count();
    assert_eq!(room, IFACE_MAX_ADDR_COUNT - 1);
    interface.add_address([192, 0, 2, 1], 25).unwrap();
    let room = (1..).take_while(|&group| interface.join_group([239, 0, 0, group]).is_ok()).count();
    assert_eq!(room, IFACE_MAX_MULTICAST_GROUP_COUNT - 1);

    let mut config = Config::default();
    config.vlans.push(Vlan::new(1, PKey::new(0x8001)).unwrap());
    let fabric = DeviceName::private_fabric().unwrap();
    let error = Interface::open_with(&fabric, PortOptions::default(), config).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_lease_replaces_only_what_the_last_one_set() {
    let lease = |host, router: [u8; 4]| {
        let server = Ipv4Addr::new(192, 0, 2, 254);
        dhcpv4::Event::Configured(dhcpv4::Config {
            server: dhcpv4::ServerInfo { address: server, identifier: server },
            address: Ipv4Cidr::new(Ipv4Addr::new(192, 0, 2, host), 24),
            router: Some(router.into()),
            dns_servers: Default::default(),
            packet: None,
        })
    };
    let mut interface = alone();
    interface.add_address([198, 51, 100, 1], 24).unwrap();
    for (event, expected) in [
        (lease(5, [192, 0, 2, 254]), "198.51.100.1/24 192.0.2.5/24 via 192.0.2.254"),
        (lease(5, [192, 0, 2, 253]), "198.51.100.1/24 192.0.2.5/24 via 192.0.2.253"),
        (lease(6, [0; 4]), "198.51.100.1/24 192.0.2.6/24"),
        (lease(6, [192, 0, 2, 254]), "198.51.100.1/24 192.0.2.6/24 via 192.0.2.254"),
        (dhcpv4::Event::Deconfigured, "198.51.100.1/24"),
    ] {
        interface.apply_dhcp(&event).unwrap();
        let mut words: Vec<_> =
            interface.addresses()[1..].iter().map(ToString::to_string).collect();
        interface.routes_mut().update(|routes| {
            words.extend(routes.iter().map(|route| format!("via {}", route.via_router)));
        });
        assert_eq!(words.join(" "), expected);
    }
}
