//! What an `Interface` does by itself.

use std::net::{IpAddr, Ipv4Addr};

use ipoib::netstack::{DropReason, Mtu, PKey};
use ipoib::smoltcp::socket::{tcp, udp};
use ipoib::smoltcp::wire::IpListenEndpoint;
use ipoib::testing::{Packet, Subnet};

use crate::node::{Node, Pair, ip, seconds};

fn dual_stack() -> Pair {
    let mut pair = Pair::on(Subnet::new());
    pair.client.interface.add_address(ip("fd00::1"), 64).unwrap();
    pair.server.interface.add_address(ip("fd00::2"), 64).unwrap();
    pair
}

#[test]
fn addresses_routes_and_groups_outlast_a_new_mtu() {
    let mut pair = Pair::on(Subnet::new());
    let router = Ipv4Addr::new(10, 0, 0, 2);
    pair.client.interface.routes_mut().add_default_ipv4_route(router).unwrap();
    pair.server.interface.add_address(ip("198.51.100.1"), 32).unwrap();
    pair.server.interface.join_group(ip("239.1.1.1")).unwrap();
    pair.subnet.add_partition(PKey::DEFAULT, Mtu::BYTES_4096);
    pair.run(seconds(15)).unwrap();
    assert_eq!([pair.client.interface.mtu(), pair.server.interface.mtu()], [4092; 2]);
    for to in ["198.51.100.1", "239.1.1.1"] {
        assert!(pair.echoes_at(to, &[7; 4092 - 28]), "{to}");
    }
}

#[test]
fn groups_of_both_families_are_heard() {
    let mut pair = dual_stack();
    for group in ["224.0.0.251", "ff02::fb"] {
        assert!(!pair.echoes_at(group, b"who is there?"));
        pair.server.interface.join_group(ip(group)).unwrap();
        pair.run(seconds(10)).unwrap();
        assert!(pair.echoes_at(group, b"who is there?"), "{group}");
    }
}

#[test]
fn a_restarted_node_announces_its_addresses() {
    let (mut pair, addresses) = (dual_stack(), ["10.0.0.2", "fd00::2"]);
    assert!(addresses.iter().all(|to| pair.echoes_at(to, b"before")));
    // It comes back on another port, and says nothing but what the link says for it.
    pair.server = Node::new(&pair.subnet, &addresses);
    pair.run(seconds(3)).unwrap();
    assert!(addresses.iter().all(|to| pair.echoes_at(to, b"after")));
    assert_eq!(pair.client.interface.link().unwrap().counters().duplicate_addresses, 0);
}

fn dropped(node: &Node, reason: DropReason) -> u64 {
    node.interface.link().unwrap().counters().dropped(reason)
}

#[test]
fn a_datagram_that_cannot_be_delivered_is_counted_and_holds_up_no_other() {
    for (nowhere, server, reason) in [
        ("198.51.100.9", "10.0.0.2", DropReason::NoRoute),
        ("2001:db8::9", "fd00::2", DropReason::NoRoute),
        ("10.0.0.9", "10.0.0.2", DropReason::NoNeighbour),
        ("fd00::9", "fd00::2", DropReason::NoNeighbour),
    ] {
        let mut pair = dual_stack();
        (0..10).for_each(|_| pair.client.ask(nowhere, b"lost"));
        pair.run(seconds(4)).unwrap();
        assert!(pair.echoes_at(server, b"next"), "{nowhere}");
        assert_eq!(dropped(&pair.client, reason), 10, "{nowhere}");
        pair.client.interface.routes_mut().update(|routes| assert!(routes.is_empty()));
    }
}

#[test]
fn a_datagram_that_finds_its_socket_full_is_counted() {
    for (to, port, len, lost) in [
        ("10.0.0.2", 9, 100, 6),
        ("fd00::2", 9, 3000, 8),
        ("10.0.0.255", 9, 8000, 10),
        ("ff02::1", 9, 1, 6),
        ("10.0.0.2", 10, 100, 0),
        ("10.0.0.3", 9, 100, 0),
    ] {
        let mut pair = dual_stack();
        let socket = |places, bytes, at: IpListenEndpoint| {
            let buffer =
                || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; places], vec![0; bytes]);
            let mut socket = udp::Socket::new(buffer(), buffer());
            socket.bind(at).unwrap();
            socket
        };
        let own = if ip(to).is_ipv4() { "10.0.0.2" } else { "fd00::2" };
        pair.server.interface.add_address(ip("10.0.0.3"), 24).unwrap();
        pair.server.sockets.add(socket(4, 7000, (ip(own), 9).into()));
        let mut sender = socket(10, 80_000, 9.into());
        (0..10).for_each(|_| sender.send_slice(&vec![7; len], (ip(to), port)).unwrap());
        pair.client.sockets.add(sender);
        pair.run(seconds(4)).unwrap();
        assert!(pair.echoes(b"another socket has room"));
        assert_eq!(dropped(&pair.server, DropReason::SocketFull), lost, "{len} to {to}, {port}");
    }
}

#[test]
fn an_answer_in_a_version_of_ip_that_has_no_address_holds_up_no_other() {
    for (everyone, other, has_route) in [
        ("255.255.255.255", "fd00::2", false),
        ("255.255.255.255", "fd00::2", true),
        ("ff02::1", "10.0.0.2", false),
        ("ff02::1", "10.0.0.2", true),
    ] {
        let mut pair = dual_stack();
        let server = &mut pair.server.interface;
        for own in server.addresses().to_vec() {
            if own.address() != ip(other).into() {
                server.remove_address(own.address());
            }
        }
        if has_route {
            server.routes_mut().add_default_ipv4_route([10, 0, 0, 1].into()).unwrap();
            server.routes_mut().add_default_ipv6_route("fd00::1".parse().unwrap()).unwrap();
        }
        assert!(!pair.echoes_at(everyone, b"lost"), "{everyone}");
        assert!(pair.echoes_at(other, b"next"), "{everyone}");
        assert_eq!(dropped(&pair.server, DropReason::NoRoute), 1, "{everyone}");
    }
}

#[test]
fn a_router_outside_the_subnet_is_no_route() {
    let (mut pair, router) = (dual_stack(), Ipv4Addr::new(172, 16, 0, 1));
    pair.client.interface.routes_mut().add_default_ipv4_route(router).unwrap();
    assert!(!pair.echoes_at("198.51.100.9", b"lost") && pair.echoes(b"next"));
    assert_eq!(dropped(&pair.client, DropReason::NoRoute), 1);
    let route = pair.client.interface.routes_mut().get_default_ipv4_route().unwrap();
    assert_eq!(route.via_router, router.into());
}

#[test]
fn a_neighbour_or_a_route_that_comes_late_is_used() {
    let mut pair = dual_stack();
    for (late, prefix_len) in [("10.0.0.9", 24), ("fd00::9", 64), ("198.51.100.9", 32)] {
        assert!(!pair.echoes_at(late, b"early") && !pair.echoes_at(late, b"early"));
        // Its announcement is lost, so only a question can find it.
        pair.subnet.set_loss(100);
        pair.server.interface.add_address(ip(late), prefix_len).unwrap();
        pair.run(seconds(10)).unwrap();
        pair.subnet.set_loss(0);
        pair.run(seconds(10)).unwrap();
        if prefix_len == 32 {
            pair.client
                .interface
                .routes_mut()
                .add_default_ipv4_route([10, 0, 0, 2].into())
                .unwrap();
        }
        assert!((0..3).any(|attempt| pair.echoes_at(late, &[attempt])), "{late}");
    }
}

#[test]
fn a_datagram_for_everyone_is_answered_from_the_nodes_own_address() {
    let mut pair = dual_stack();
    for (all, own) in
        [("10.0.0.255", "10.0.0.2"), ("255.255.255.255", "10.0.0.2"), ("ff02::1", "fd00::2")]
    {
        pair.subnet.take_packets();
        assert!(pair.echoes_at(all, b"who is there?"), "{all}");
        let packets = pair.subnet.take_packets();
        let answer = packets.iter().rfind(|it| it.payload.ends_with(b"who is there?")).unwrap();
        let source =
            match etherparse::IpSlice::from_slice(answer.ip().unwrap()).unwrap().source_addr() {
                IpAddr::V6(source) if source.is_unicast_link_local() => ip(own),
                source => source,
            };
        assert_eq!(source, ip(own));
    }
}

#[test]
fn large_datagrams_cross_in_fragments_and_incomplete_ones_are_counted() {
    let mut pair = dual_stack();
    for to in ["10.0.0.2", "fd00::2"] {
        for len in [1996, 1997, 2017, 3000, 30_000] {
            let data: Vec<_> = (0..len).map(|at| (at % 251) as u8).collect();
            assert!(pair.echoes_at(to, &data), "{len} to {to}");
        }
    }
    assert!(pair.subnet.take_packets().iter().all(|packet| packet.payload.len() <= 2048));
    pair.subnet.set_loss(50);
    for _ in 0..30 {
        pair.client.ask("10.0.0.2", &[0; 60_000]);
        pair.run(seconds(1) / 10).unwrap();
    }
    pair.run(seconds(10)).unwrap();
    assert_eq!(dropped(&pair.server, DropReason::ReassemblyFailed), 30);
}

#[test]
fn tcp_offers_the_links_segment_size_and_follows_a_smaller_mtu() {
    let subnet = Subnet::new();
    subnet.add_partition(PKey::DEFAULT, Mtu::BYTES_4096);
    let mut pair = Pair::on(subnet);
    let socket = || {
        tcp::Socket::new(
            tcp::SocketBuffer::new(vec![0; 1 << 15]),
            tcp::SocketBuffer::new(vec![0; 1 << 15]),
        )
    };
    let (mut sender, mut receiver) = (socket(), socket());
    receiver.listen(80).unwrap();
    sender.connect(pair.client.interface.context(), (ip("10.0.0.2"), 80), 5000).unwrap();
    let (sender, receiver) = (pair.client.sockets.add(sender), pair.server.sockets.add(receiver));
    pair.run(seconds(2)).unwrap();
    // RFC 9293 §3.7.1: 4092 less the two headers is 0x0fd4.
    let offers =
        |it: &&Packet| it.ip().is_some_and(|ip| ip.get(40..44) == Some(&[2, 4, 0x0f, 0xd4]));
    assert_eq!(pair.subnet.take_packets().iter().filter(offers).count(), 2);

    pair.subnet.add_partition(PKey::DEFAULT, Mtu::BYTES_2048);
    pair.run(seconds(15)).unwrap();
    pair.client.sockets.get_mut::<tcp::Socket>(sender).send_slice(&[7; 20_000]).unwrap();
    pair.run(seconds(5)).unwrap();
    assert_eq!(pair.server.sockets.get::<tcp::Socket>(receiver).recv_queue(), 20_000);
}
