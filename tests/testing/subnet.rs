//! The clock, and the packets that were sent.

use ipoib::netstack::report::Probe;
use ipoib::replay::{self, CaptureWriter};
use ipoib::smoltcp::iface::SocketSet;
use ipoib::testing::{Subnet, write_pcap};
use ipoib::{Config, Error, ErrorKind, Interface, Link, Port, PortOptions};

use crate::node::{Node, Pair, ip, seconds};

fn lossy_packets(seed: u64) -> Vec<ipoib::testing::Packet> {
    let mut pair = Pair::on(Subnet::with_seed(seed));
    pair.subnet.set_loss(20);
    (0..10).for_each(|round| _ = pair.echoes(&[round]));
    pair.subnet.take_packets()
}

#[test]
fn the_seed_decides_everything() {
    assert_eq!(lossy_packets(1), lossy_packets(1));
    assert_ne!(lossy_packets(1), lossy_packets(2));
}

#[test]
fn packets_say_where_they_went_and_can_be_saved() {
    let mut pair = Pair::on(Subnet::new());
    assert!(pair.echoes(b"hello"));
    let packets = pair.subnet.take_packets();
    assert!(pair.subnet.take_packets().is_empty());
    let hellos = packets.iter().filter(|it| it.ip().is_some_and(|ip| ip.ends_with(b"hello")));
    let ways: Vec<_> = hellos.map(|it| (it.source, it.destination, it.group)).collect();
    let (client, server) = (pair.client.port.lid(), pair.server.port.lid());
    assert_eq!(ways, [(client, server, None), (server, client, None)]);
    let arp = packets.iter().find(|it| it.ip().is_none()).unwrap();
    // RFC 4391 §4.
    assert_eq!(arp.group.unwrap().to_string(), "ff12:401b:ffff::ffff:ffff");

    let mut file = Vec::new();
    write_pcap(&mut file, &packets).unwrap();
    let outcome = replay::run(&file[..], &replay::Options::default()).unwrap();
    assert_eq!(outcome.summary.read, packets.len() as u64);
    assert_eq!(outcome.delivered.iter().filter(|it| it.bytes.ends_with(b"hello")).count(), 2);
}

#[test]
fn a_bare_link_runs_on_the_subnets_clock() {
    let subnet = Subnet::new();
    let port = Port::open(&subnet.add_port().device(), &PortOptions::default()).unwrap();
    let mut link = Link::new(port, Config::default(), subnet.now()).unwrap();
    let is_up = subnet.run_until(seconds(1), || {
        link.poll(subnet.now());
        Ok::<_, Error>(link.state().is_up())
    });
    assert!(is_up.unwrap());
    assert!(matches!(link.probe(), Some(Probe::Verified(1..))));
}

#[test]
fn a_programs_own_loop_moves_the_clock_by_waiting() {
    let subnet = Subnet::new();
    let mut interface = Interface::open(&subnet.add_port().device()).unwrap();
    let mut sockets = SocketSet::new(vec![]);
    while interface.now().secs() < 600 {
        interface.poll(&mut sockets).unwrap();
        interface.wait(&sockets, None).unwrap();
    }
    assert!(interface.state().is_up());
    assert_eq!(subnet.now().secs(), 600);
}

#[test]
fn a_user_of_raw_frames_joins_a_group_and_captures() {
    let (subnet, group) = (Subnet::new(), ip("239.1.2.3"));
    let mut sender = Node::new(&subnet, &["10.0.0.1"]);
    let port = Port::open(&subnet.add_port().device(), &PortOptions::default()).unwrap();
    let mut link = Link::new(port, Config::smallest(), subnet.now()).unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = CaptureWriter::new(file.reopen().unwrap()).unwrap();
    link.start_capture(move |datagram| writer.write(datagram).unwrap());
    link.join_group(group).unwrap();
    assert_eq!(link.join_group(ip("10.0.0.9")).unwrap_err().kind(), ErrorKind::InvalidInput);

    let mut hears = |link: &mut Link<Port>, pause| {
        let mut is_heard = false;
        for time in [pause, 5] {
            let turn = || {
                link.poll(subnet.now());
                while link.receive(|frame| is_heard |= frame.ends_with(b"hello")).is_some() {}
                sender.turn()
            };
            subnet.run(seconds(time), turn).unwrap();
            (time == pause).then(|| sender.ask("239.1.2.3", b"hello"));
        }
        is_heard
    };
    // It sends no IGMP, so only the join can keep the group for that long.
    assert!(hears(&mut link, 1) && hears(&mut link, 900));
    link.leave_group(group);
    assert!(!hears(&mut link, 30));
    let outcome = replay::run(file.reopen().unwrap(), &replay::Options::default()).unwrap();
    assert_eq!(outcome.delivered.iter().filter(|it| it.bytes.ends_with(b"hello")).count(), 2);

    let refusal = (1..=100).find_map(|last| link.join_group([239, 0, 0, last].into()).err());
    assert_eq!(refusal.unwrap().kind(), ErrorKind::Exhausted);
}
