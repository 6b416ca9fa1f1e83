//! IP between namespaces on the software fabric. The third node always uses the other TAP path.

use std::io::{Read, Write};
use std::net::{
    IpAddr, Ipv4Addr, Ipv6Addr, Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket,
};
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use rustix::process::Signal;

use crate::node::Host;
use crate::process::{PATIENCE, wait_until};
use crate::sandbox::sandboxed;

#[test]
fn three_nodes_carry_everything_with_offloads() {
    sandboxed(&[], || carry_everything("", "--no-offload", 2044));
}

#[test]
fn three_nodes_carry_everything_without_offloads() {
    sandboxed(&[], || carry_everything("--no-offload", "", 2044));
}

#[test]
fn a_partition_with_mtu_4096_gives_4092() {
    sandboxed(&[], || {
        carry_everything("--device soft:a-4k", "--device soft:a-4k --no-offload", 4092)
    });
}

#[test]
fn busy_polling_carries_everything_too() {
    sandboxed(&[], || carry_everything("--busy-poll 1ms", "--busy-poll 0", 2044));
}

#[test]
fn workers_carry_everything_too() {
    sandboxed(&[], || {
        carry_everything("--threads 3", "--threads 3 --no-offload --busy-poll 1ms", 2044)
    });
}

#[test]
fn a_stopped_or_killed_node_under_load_harms_no_other() {
    sandboxed(&[], || {
        let [busy, steady, victim] = [1, 2, 3].map(Host::new);
        let (_others, mut driver) = ([busy.up(""), steady.up("")], victim.up(""));
        busy.ping(victim.ipv4(), "");
        // Broadcasts keep the victim's ring full even once its address no longer resolves.
        let socket = Arc::new(busy.within(|| UdpSocket::bind((busy.ipv4(), 0)).unwrap()));
        socket.set_broadcast(true).unwrap();
        let flood = Arc::downgrade(&socket);
        std::thread::spawn(move || {
            while let Some(socket) = flood.upgrade() {
                for to in [Ipv4Addr::BROADCAST].into_iter().chain([victim.ipv4(); 20]) {
                    let _ = socket.send_to(&[0; 2000], (to, 9));
                }
                std::thread::sleep(Duration::from_millis(5));
            }
        });
        let others_work = || {
            transfer(busy, steady, steady.ipv4().into());
            transfer(steady, busy, busy.ipv6().into());
        };

        driver.signal(Signal::STOP);
        others_work();
        wait_until("the sender gives up on the stopped node", || {
            busy.status()["adapter_counters"]["drop_peer_stalled"].as_u64() > Some(0)
        });
        others_work();
        driver.signal(Signal::CONT);
        transfer(busy, victim, victim.ipv4().into());

        driver.signal(Signal::KILL);
        others_work();
        driver.wait();
        let _driver = victim.up("");
        transfer(busy, victim, victim.ipv4().into());

        drop(socket);
        for host in [busy, steady] {
            wait_until("every send slot is back", || host.status()["pools"]["send"]["free"] == 512);
            assert!(host.status()["first_error"].is_null());
        }
    });
}

#[test]
fn a_flood_of_datagrams_arrives_apart_and_in_order() {
    sandboxed(&[], || {
        let [from, to] = [1, 2].map(Host::new);
        let (_sender, receiver) = (from.up(""), to.up(""));
        let frames = || to.link()["stats64"]["rx"]["packets"].as_u64().unwrap();
        for (source, address) in from.addresses().into_iter().zip(to.addresses()) {
            from.ping(address, "");
            let listener = to.within(|| UdpSocket::bind((address, 5000)).unwrap());
            listener.set_read_timeout(Some(PATIENCE)).unwrap();
            let socket = from.within(|| UdpSocket::bind((source, 0)).unwrap());
            socket.connect((address, 5000)).unwrap();
            let sent = || from.status()["counters"]["sent_packets"].as_u64().unwrap();
            let (frames_before, sent_before) = (frames(), sent());

            receiver.signal(Signal::STOP);
            let datagram = |number: u8| vec![number; if number == 70 { 33 } else { 101 }];
            (0..100).for_each(|number| _ = socket.send(&datagram(number)).unwrap());
            wait_until("all wait for the receiver", || sent() >= sent_before + 100);
            receiver.signal(Signal::CONT);

            for number in 0..100 {
                let mut buffer = [0; 256];
                let len = listener.recv(&mut buffer).unwrap();
                assert_eq!(buffer[..len], datagram(number));
            }
            assert_eq!(frames() - frames_before < 50, kernel_is_at_least([6, 9]));
        }
    });
}

#[test]
fn a_full_tap_holds_its_sender_back_where_the_kernel_can() {
    sandboxed(&[], || {
        let [from, to] = [1, 2].map(Host::new);
        let (sender, _receiver) = (from.up(""), to.up(""));
        from.ping(to.ipv4(), "");
        let socket = from.within(|| UdpSocket::bind((from.ipv4(), 0)).unwrap());
        socket.set_nonblocking(true).unwrap();
        let dropped = || from.link()["stats64"]["tx"]["dropped"].as_u64().unwrap();
        let before = dropped();

        sender.signal(Signal::STOP);
        let is_held = (0..5000).any(|_| socket.send_to(&[0; 2000], (to.ipv4(), 9)).is_err());
        let expected = kernel_is_at_least([7, 3]);
        assert_eq!((is_held, dropped() == before), (expected, expected));
        sender.signal(Signal::CONT);
        transfer(from, to, to.ipv4().into());
    });
}

fn kernel_is_at_least(version: [u32; 2]) -> bool {
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge(version)
}

fn carry_everything(two: &str, third: &str, mtu: usize) {
    let hosts = [1, 2, 3].map(Host::new);
    let _drivers = [hosts[0].up(two), hosts[1].up(two), hosts[2].up(third)];
    for (from, to) in [(0, 1), (1, 0), (0, 2), (2, 0), (2, 1)].map(|(a, b)| (hosts[a], hosts[b])) {
        assert_eq!(from.link()["mtu"], mtu);
        for (address, headers) in to.addresses().into_iter().zip([28, 48]) {
            from.run("ip neighbour flush all");
            to.run("ip neighbour flush all");
            from.ping(address, "");
            from.ping(address, &format!("-M do -s {}", mtu - headers));
            from.ping(address, "-s 20000");
            transfer(from, to, address);
        }
    }
    for (number, sender) in (1..).zip(hosts) {
        multicast(sender, hosts, Ipv4Addr::new(239, 255, 0, number).into());
        multicast(sender, hosts, Ipv6Addr::new(0xff05, 0, 0, 0, 0, 0, 7, number.into()).into());
    }
    hosts.into_iter().for_each(assert_nothing_went_wrong);
}

/// Sends a stream, and has it sent back.
pub fn transfer(from: Host, to: Host, address: IpAddr) {
    let data: Vec<u8> = (0..300_001u32).flat_map(u32::to_le_bytes).collect();
    let listener = to.within(|| TcpListener::bind((address, 0)).unwrap());
    let server = listener.local_addr().unwrap();
    let mut client = from.within(|| TcpStream::connect_timeout(&server, PATIENCE).unwrap());
    let (mut server, _) = listener.accept().unwrap();
    let receive = |stream: &mut TcpStream| {
        let mut arrived = Vec::new();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        stream.read_to_end(&mut arrived).unwrap();
        arrived
    };
    let echo = std::thread::spawn(move || {
        let arrived = receive(&mut server);
        server.write_all(&arrived).unwrap();
    });
    client.write_all(&data).unwrap();
    client.shutdown(Shutdown::Write).unwrap();
    assert!(receive(&mut client) == data, "the stream to {address} was damaged");
    echo.join().unwrap();
}

fn multicast(sender: Host, hosts: [Host; 3], group: IpAddr) {
    let destination = SocketAddr::new(group, 5000);
    let others = hosts.into_iter().filter(|host| host.ipv4() != sender.ipv4());
    let listeners: Vec<_> = others.map(|host| listen(host, destination)).collect();
    let source = if group.is_ipv4() { sender.addresses()[0] } else { sender.addresses()[1] };
    let socket = sender.within(|| UdpSocket::bind((source, 0)).unwrap());
    for listener in listeners {
        // A join takes a moment, and what is sent meanwhile is lost.
        wait_until("the group's datagram arrives", || {
            socket.send_to(b"to the group", destination).unwrap();
            let mut buffer = [0; 64];
            listener.recv_from(&mut buffer).is_ok_and(|(len, from)| {
                assert_eq!((&buffer[..len], from.ip()), (&b"to the group"[..], source));
                true
            })
        });
    }
}

fn listen(host: Host, group: SocketAddr) -> UdpSocket {
    let socket = host.within(|| UdpSocket::bind(group).unwrap());
    socket.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    match group.ip() {
        IpAddr::V4(group) => socket.join_multicast_v4(&group, &host.ipv4()).unwrap(),
        IpAddr::V6(group) => {
            let index = host.link()["ifindex"].as_u64().unwrap() as u32;
            sockopt::set_ipv6_add_membership(&socket, &group, index).unwrap();
        }
    }
    socket
}

fn assert_nothing_went_wrong(host: Host) {
    wait_until("every send has ended", || {
        let status = host.status();
        let pool = &status["pools"]["send"];
        // Idle workers keep some slots.
        pool["posted"] == 0 && pool["parked"] == 0 && (pool["held"] == 0 || status["threads"] != 1)
    });
    let status = host.status();
    assert!(status["first_error"].is_null(), "{status:#}");
    for (reason, count) in status["drops"].as_object().unwrap() {
        assert!(count == 0 || ["own_echo", "no_listener"].contains(&&**reason), "{status:#}");
    }
    // Only segmentation makes more datagrams than frames.
    let frames = host.link()["stats64"]["tx"]["packets"].as_u64().unwrap();
    let datagrams = status["counters"]["sent_packets"].as_u64().unwrap();
    assert_eq!(datagrams > frames + 200, status["offload"] == true, "{frames} frames: {status:#}");
}
