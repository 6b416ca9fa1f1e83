//! What one guest can do to, or learn of, the others on its host.

use std::net::UdpSocket;

use etherparse::PacketBuilder;

use super::{SOCKETS, Vm};
use crate::node::Host;
use crate::process::wait_until;
use crate::sandbox::sandboxed;

fn pass_for(vm: &mut Vm, mac: [u8; 6]) {
    vm.send(&vm.broadcast_from(mac));
    wait_until("the frame is taken", || vm.unsent() == 0);
}

/// A macvlan of the host's with this MAC, in the namespace of a host that has no driver.
fn add_container(host: Host, mtu: usize) -> (Host, [u8; 6]) {
    let container = Host::new(3);
    host.run(&format!(
        "ip link add link ib0 name eth0 netns host3 address 02:00:00:00:00:03 mtu {mtu} type macvlan"
    ));
    container.run("ip address add 192.0.2.3/24 dev eth0");
    container.run("ip link set eth0 up");
    (container, [2, 0, 0, 0, 0, 3])
}

#[test]
fn a_stopped_guest_keeps_its_mac_and_its_losses_are_counted() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let _driver = host.up(SOCKETS);
        let (mut rogue, mut stopped) = (Vm::start(11), Vm::start(12));
        stopped.talks_to(host);
        stopped.set_running(false);
        pass_for(&mut rogue, stopped.mac());
        assert_eq!(host.dropped("bad_source"), 1);

        rogue.send(&rogue.datagram((stopped.mac(), stopped.ip()), 7, b"from a guest"));
        let socket = host.within(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        socket.send_to(b"from the host", "192.0.2.12:7").unwrap();
        wait_until("both are counted", || host.dropped("guest_busy") >= 2);
        stopped.set_running(true);
        stopped.talks_to(host);
    });
}

#[test]
fn a_container_wins_its_mac_back_for_good() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _drivers = (host.up(SOCKETS), peer.up(""));
        let ((container, mac), mut rogue) = (add_container(host, 2044), Vm::start(11));
        pass_for(&mut rogue, mac);
        container.ping(peer.ipv4(), "");
        let before = host.dropped("bad_source");
        pass_for(&mut rogue, mac);
        assert_eq!(host.dropped("bad_source"), before + 1);
        assert_eq!(host.status()["vhost_user"][0]["macs"].as_array().unwrap().len(), 0);
    });
}

#[test]
fn no_guest_hears_an_error_that_quotes_a_containers_packet() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _drivers = (host.up(&format!("{SOCKETS} --mtu 4000")), peer.up(""));
        let ((container, _), mut vm) = (add_container(host, 4000), Vm::start(11));
        container.ping(peer.ipv4(), "");
        let socket = container.within(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        socket.connect((peer.ipv4(), 9)).unwrap();
        socket.send(&[7; 3000]).unwrap();
        wait_until("the container is told", || socket.take_error().unwrap().is_some());
        host.status();
        assert_eq!(vm.find(|it| (it[0] & 1 == 0 && it[12..14] == [8, 0]).then_some(())), None);
    });
}

#[test]
fn a_frame_is_not_cut_into_thousands_of_segments() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (_drivers, mut vm) = ((host.up(SOCKETS), peer.up("")), Vm::start(11));
        vm.talks_to(peer);
        let (ip, mut frame) = (peer.ipv4().octets(), Vec::new());
        let builder = PacketBuilder::ethernet2(vm.mac(), vm.resolve(ip)).ipv4(vm.ip(), ip, 64);
        builder.tcp(7, 7, 0, 0).write(&mut frame, &[0; 4000]).unwrap();
        // TCP over IPv4, in segments of one byte (virtio 1.2 §5.1.6).
        vm.queue([1, 1, 54, 0, 1, 0, 34, 0, 16, 0, 0, 0], &frame);
        vm.kick();
        wait_until("it is refused", || host.dropped("malformed_offload") == 1);
    });
}

#[test]
fn the_frames_before_a_fault_are_given_back_and_so_not_sent_again() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let (_driver, mut vm) = (host.up(SOCKETS), Vm::start(11));
        vm.queue([0; _], &vm.broadcast_from(vm.mac()));
        vm.send_a_loop();
        wait_until("it is cut off", || !vm.is_connected());
        assert_eq!(vm.unsent(), 1);
    });
}
