//! `--threads`.

use std::fs;
use std::net::UdpSocket;

use crate::node::{Host, stop};
use crate::process::{PATIENCE, assert_fails, succeeds, wait_until};
use crate::sandbox::{Need, sandboxed};
use crate::spares::order;
use crate::steady::without_loss;
use crate::traffic::transfer;

fn queues(host: Host) -> Option<u64> {
    host.link()["linkinfo"]["info_data"]["numqueues"].as_u64()
}

fn wait_for_threads(host: Host, threads: u64) {
    wait_until("the workers run", || host.status()["threads"] == threads);
}

#[test]
fn many_flows_each_keep_their_order_in_both_directions() {
    sandboxed(&[], || {
        let hosts = [1, 2].map(Host::new);
        let _drivers = hosts.map(|host| host.up("--threads 4"));
        hosts[0].ping(hosts[1].ipv4(), "");
        let exchange = |flow: u8| {
            let [a, b] = hosts.map(|host| {
                host.run(&format!("ip address add 10.0.{flow}.{}/24 dev ib0", host.number()));
                let socket =
                    host.within(|| UdpSocket::bind((format!("10.0.{flow}.{}", host.number()), 7)));
                socket.inspect(|it| it.set_read_timeout(Some(PATIENCE)).unwrap()).unwrap()
            });
            let mut buffer = [0; 2000];
            for (round, (from, to)) in (0..60u32).zip([(&a, &b), (&b, &a)].into_iter().cycle()) {
                let datagram = |number: u32| {
                    (round << 8 | number).to_be_bytes().repeat(1 + 20 * number as usize)
                };
                // The first waits for ARP, which is no part of its flow.
                let numbers = 0..if round == 0 { 1 } else { 20 };
                for number in numbers.clone() {
                    from.send_to(&datagram(number), to.local_addr().unwrap()).unwrap();
                }
                for number in numbers {
                    let len = to.recv(&mut buffer).unwrap();
                    assert!(buffer[..len] == datagram(number), "flow {flow}, round {round}");
                }
            }
        };
        std::thread::scope(|scope| {
            (0..8).for_each(|flow| _ = scope.spawn(move || exchange(flow)));
            (0..4).for_each(|_| {
                _ = scope.spawn(|| transfer(hosts[0], hosts[1], hosts[1].ipv6().into()))
            });
        });
        assert_eq!(hosts.map(queues), [Some(3); 2]);
    });
}

#[test]
fn reloads_change_the_threads_with_no_loss_and_the_capture_goes_on() {
    sandboxed(&[Need::Root], || {
        let [host, peer] = [1, 2].map(Host::new);
        let configure = |threads| {
            let fixed = "address = '192.0.2.1/24'\nuser = 'nobody'\ncapture = '/run/trace'";
            fs::write("/run/ib0.toml", format!("{fixed}\nthreads = {threads}")).unwrap();
        };
        configure(3);
        let (first, _peer) = (host.up_bare("--config /run/ib0.toml"), peer.up("--threads 2"));
        without_loss(peer, &[(host, host.ipv4().into())], 300, || {
            for (threads, expected) in [(3, 2), (5, 4), (1, 4), (2, 4)] {
                configure(threads);
                host.run("ipoib reload");
                wait_for_threads(host, threads);
                assert_eq!(queues(host), Some(expected));
                transfer(host, peer, peer.ipv4().into());
            }
        });
        let status = host.status();
        assert!(status["capture"]["written"].as_u64() > Some(1000), "{status:#}");
        stop(first);
        assert!(
            host.run("ipoib replay /run/trace -o /dev/null --json").contains("\"cut_off\": false")
        );
    });
}

#[test]
fn an_interface_keeps_its_kind_and_still_serves_any_number_of_threads() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _peer = peer.up("");
        for (first, second, expected) in [(1, 3, None), (3, 1, Some(1))] {
            stop(host.up(&format!("--persist --threads {first}")));
            let driver = host.up(&format!("--persist --threads {second}"));
            transfer(peer, host, host.ipv4().into());
            assert_eq!((queues(host), &host.status()["threads"]), (expected, &second.into()));
            assert_fails(
                &host.here("ipoib up --device soft --persist --threads 3"),
                1,
                &["is taken"],
            );
            assert_eq!(stop(driver).contains("was made with one queue"), expected.is_none());
            host.run("ip link delete ib0");
        }
    });
}

#[test]
fn workers_follow_a_failover_and_an_adapter_that_returns_and_end_with_the_interface() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (mut driver, _peer) = (host.up("--device soft --device soft --threads 3"), peer.up(""));
        let ports = host.status()["ports"].take();
        for (port, word) in [(0, "down"), (1, "remove"), (1, "remove")] {
            std::thread::scope(|scope| {
                scope.spawn(|| transfer(peer, host, host.ipv4().into()));
                order(&ports[port], word);
            });
            peer.wait_to_reach(host.ipv4());
            wait_for_threads(host, 3);
        }
        assert_eq!(host.status()["counters"]["port_failovers"], 1);
        host.run("ip link delete ib0");
        assert_eq!(driver.wait().code(), Some(1));
        assert!(driver.log().contains("the interface was deleted"));
    });
}

#[test]
fn a_packet_over_the_mtu_is_fragmented_or_answered_as_with_one_thread() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _drivers = [host.up("--threads 3 --mtu 4092 --send-slots 16"), peer.up("")];
        host.ping(peer.ipv4(), "-M dont -s 4000");
        assert!(!succeeds(&host.here("ping -c 1 -M do -s 4000 2001:db8::2")));
        assert!(host.run("ip route get 2001:db8::2").contains("mtu 2044"));
        transfer(host, peer, peer.ipv4().into());
        assert_fails("ipoib up --threads 3 --send-slots 15", 2, &["--send-slots to 16"]);
    });
}
