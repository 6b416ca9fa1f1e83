//! The driver follows the kernel: the interface's flags, name, MAC, groups and bridge.

use std::fs;
use std::io::{Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream, UdpSocket};
use std::os::unix::net::UnixDatagram;

use serde_json::Value;

use crate::node::{Host, stop};
use crate::process::{Background, PATIENCE, run, succeeds, wait_until};
use crate::sandbox::{Need, sandboxed};

pub fn metrics(host: Host) -> String {
    let mut stream = host.within(|| TcpStream::connect("127.0.0.1:9617").unwrap());
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    let mut page = String::new();
    stream.read_to_string(&mut page).unwrap();
    page
}

/// A driver with metrics, and a service manager whose messages the function waits for.
fn supervised(host: Host, options: &str) -> (Background, impl Fn(&str) + use<>) {
    let manager = UnixDatagram::bind("/run/notify").unwrap();
    manager.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut up =
        host.command(&format!("ipoib up --device soft --metrics 127.0.0.1:9617 {options}"));
    up.env("NOTIFY_SOCKET", "/run/notify");
    let hears = move |start: &str| {
        let mut buffer = [0; 512];
        while manager
            .recv(&mut buffer)
            .map(|len| !buffer[..len].starts_with(start.as_bytes()))
            .unwrap()
        {}
    };
    let driver = Background::start(up);
    hears("READY=1");
    (driver, hears)
}

#[test]
fn nothing_says_up_while_the_host_lets_nothing_pass() {
    sandboxed(&[], || {
        let host = Host::new(1);
        host.run("ip link add br0 up type bridge");
        let (_driver, manager_hears) = supervised(host, "--bridge br0");
        for (command, off, on, reason, cause) in [
            ("ip link set ib0", "down", "up", "interface_down", "the interface is administ"),
            ("ip link set br0", "down", "up", "master_down", "ib0 is a port of br0"),
            ("bridge link set dev ib0 state", "0", "3", "bridge_port_blocked", "the bridge br0"),
            ("ip link set ib0 carrier", "off", "on", "no_carrier", "the interface has no carrier"),
        ] {
            wait_until("it is up", || host.status()["state"] == "up");
            assert!(metrics(host).contains("ipoib_up{interface=\"ib0\"} 1"));
            host.run(&format!("{command} {off}"));
            manager_hears(&format!("STATUS=ib0 is down: {cause}"));
            wait_until(reason, || host.status()["reason"] == reason);
            let status = host.status();
            assert_eq!([&status["state"], &status["partitions"][0]["state"]], ["down"; 2]);
            assert!(metrics(host).contains("ipoib_up{interface=\"ib0\"} 0"));
            host.run(&format!("{command} {on}"));
            manager_hears("STATUS=ib0 is up");
        }
    });
}

#[test]
fn an_interface_in_another_namespace_is_down_until_it_is_brought_up_there() {
    sandboxed(&[], || {
        let [here, there] = [1, 2].map(Host::new);
        let (driver, manager_hears) = supervised(here, "");
        here.run("ip link set ib0 netns host2");
        manager_hears("STATUS=ib0 is down");
        assert!(metrics(here).contains("ipoib_up{interface=\"ib0\"} 0"));
        there.run("ip link set ib0 up");
        manager_hears("STATUS=ib0 is up");
        assert!(metrics(here).contains("ipoib_mtu_bytes{interface=\"ib0\"} 2044"));
        assert_eq!(stop(driver).matches("has left this network namespace").count(), 1);
    });
}

#[test]
fn a_new_name_and_mac_are_shown_and_keep_the_queue_pair() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let ((driver, manager_hears), _peer) = (supervised(a, "--address 192.0.2.1/24"), b.up(""));
        let qpn = a.status()["stations"][0]["qpn"].take();
        a.run("ip link set ib0 down");
        a.run("ip link set ib0 name stor0 address 02:00:00:00:00:77");
        a.run("ip link set stor0 up");
        manager_hears("STATUS=stor0 is up");
        b.ping(a.ipv4(), "");

        let status: Value = serde_json::from_str(&a.run("ipoib status stor0 --json")).unwrap();
        assert_eq!([&status["interface"], &status["mac"]], ["stor0", "02:00:00:00:00:77"]);
        let [station] = &status["stations"].as_array().unwrap()[..] else { panic!("{status:#}") };
        assert_eq!((&station["mac"], &station["qpn"]), (&status["mac"], &qpn));
        assert!(metrics(a).contains("ipoib_up{interface=\"stor0\"} 1"));
        assert!(stop(driver).ends_with("stor0: stopped\n"));
    });
}

#[test]
fn the_interface_has_the_speed_of_the_port() {
    sandboxed(&[Need::Root], || {
        let host = Host::new(1);
        let _driver = host.up("--user nobody");
        let megabits: u32 = host.run("cat /sys/class/net/ib0/speed").trim().parse().unwrap();
        assert_eq!(host.status()["port"]["rate"], format!("{} Gb/s", megabits / 1000));
        assert_eq!(host.run("cat /sys/class/net/ib0/duplex"), "full\n");
    });
}

#[test]
fn groups_are_joined_and_left_with_no_report_also_above_the_interface() {
    sandboxed(&[Need::Program("tc")], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _drivers = [host.up(""), peer.up("")];
        // Nothing that the host sends reaches the driver.
        host.run("tc qdisc replace dev ib0 root pfifo limit 0");
        for (number, name, setup) in [
            (1, "ib0", &[][..]),
            (2, "m0", &["add link ib0 name m0 up type macvlan"]),
            (3, "br0", &["delete m0", "add br0 up type bridge", "set ib0 master br0"]),
        ] {
            setup.iter().for_each(|step| _ = host.run(&format!("ip link {step}")));
            let groups: [(IpAddr, _); 2] = [
                (Ipv4Addr::new(239, 0, 0, number).into(), format!("ff12:401b:ffff::f00:{number}")),
                (
                    Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 7, number.into()).into(),
                    format!("ff12:601b:ffff::7:{number}"),
                ),
            ];
            for ((group, mgid), source) in groups.into_iter().zip(peer.addresses()) {
                let listener = host.within(|| UdpSocket::bind((group, 5000)).unwrap());
                listener.set_nonblocking(true).unwrap();
                join(host, name, &listener, group);
                let sender = peer.within(|| UdpSocket::bind((source, 0)).unwrap());
                wait_until(&format!("{name} hears {group}"), || {
                    sender.send_to(b"hello", (group, 5000)).unwrap();
                    listener.recv(&mut [0; 8]).is_ok()
                });
                assert!(listens(host, &mgid));
                drop(listener);
                wait_until("the group is left", || !listens(host, &mgid));
            }
        }
    });
}

fn join(host: Host, interface: &str, socket: &UdpSocket, group: IpAddr) {
    let index =
        host.run(&format!("cat /sys/class/net/{interface}/ifindex")).trim().parse().unwrap();
    match group {
        IpAddr::V4(group) => {
            let any = Ipv4Addr::UNSPECIFIED;
            rustix::net::sockopt::set_ip_add_membership_with_ifindex(socket, &group, &any, index)
                .unwrap();
        }
        IpAddr::V6(group) => socket.join_multicast_v6(&group, index as u32).unwrap(),
    }
}

fn listens(host: Host, mgid: &str) -> bool {
    let groups = host.status()["groups"].take();
    groups.as_array().unwrap().iter().any(|it| it["mgid"] == mgid && it["listening"] == true)
}

#[test]
fn an_address_that_the_host_hides_is_not_announced_but_one_that_it_answers_for_is() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _drivers = [host.up(""), peer.up("")];
        // The host then answers for no address whose scope is the host.
        host.within(|| fs::write("/proc/sys/net/ipv4/conf/ib0/arp_ignore", "3").unwrap());
        // The peer then makes an entry for whatever is announced.
        peer.within(|| fs::write("/proc/sys/net/ipv4/conf/ib0/arp_accept", "1").unwrap());
        let knows = |ip| peer.run(&format!("ip neighbour show {ip}")).contains("lladdr");
        host.run("ip address add 192.0.2.100/32 dev ib0 scope host");
        host.run("ip address add 192.0.2.101/32 dev ib0");
        wait_until("the second is announced", || knows("192.0.2.101"));
        assert!(!knows("192.0.2.100"));
    });
}

#[test]
fn a_packet_too_large_for_a_guests_port_is_refused_or_fragmented_beside_a_flood_of_macs() {
    sandboxed(&[], || {
        let [hypervisor, guest, peer] = [1, 2, 3].map(Host::new);
        hypervisor.run("ip link add br0 up type bridge");
        hypervisor.run("ip link add flood up mtu 2044 master br0 type veth");
        hypervisor.run("ip link add port up master br0 type veth peer name eth0 netns host2");
        let entry = |n: u32| {
            format!("fdb add 02:0:0:0:{:x}:{:x} dev flood master static\n", n >> 8, n & 255)
        };
        fs::write("/run/macs", (0..10_000).map(entry).collect::<String>()).unwrap();
        hypervisor.run("bridge -batch /run/macs");
        guest.run("ip link set eth0 up");
        guest.run("ip address add 192.0.2.2/24 dev eth0");
        guest.run("ip address add 2001:db8::2/64 dev eth0 nodad");
        let _drivers = [hypervisor.up_bare("--bridge br0"), peer.up("")];

        let ping = |options: &str| succeeds(&peer.here(&format!("ping -c 1 -W 1 {options}")));
        wait_until("it is fragmented", || ping("-M dont -s 1900 192.0.2.2"));
        for address in guest.addresses() {
            wait_until("the peer learns the MTU", || {
                assert!(!ping(&format!("-M do -s 1900 {address}")));
                run(&peer.here(&format!("ip route get {address}"))).contains("mtu 1500")
            });
        }
    });
}
