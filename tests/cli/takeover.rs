//! `ipoib up --takeover`.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::node::{Host, stop};
use crate::process::{Background, assert_fails, run, succeeds, wait_until};
use crate::sandbox::{AS_NOBODY, Need, sandboxed};
use crate::steady::without_loss;

/// Returns the successor once `driver` has gone.
#[track_caller]
fn take_over(host: Host, mut driver: Background, options: &str) -> Background {
    let mut successor = Background::start(host.command(&format!("ipoib up --takeover {options}")));
    wait_until("one of them ends", || driver.has_ended() || successor.has_ended());
    assert!(!successor.has_ended());
    assert_eq!(driver.wait().code(), Some(0));
    assert_eq!(host.status()["pid"], successor.pid());
    successor
}

#[test]
fn three_takeovers_lose_nothing_for_the_host_or_a_guest() {
    sandboxed(&[], || {
        let [host, guest, peer] = [1, 2, 3].map(Host::new);
        host.add_bridge();
        host.plug_in(guest);
        host.run("ip address add 192.0.2.1/24 dev br0");
        let (mut driver, _peer) = (host.up_bare("--bridge br0"), peer.up(""));
        let targets = [
            (host, host.ipv4().into()),
            (guest, guest.ipv6().into()),
            (guest, guest.ipv4().into()),
        ];
        let (before, link) = (host.status(), host.link());
        let carrier_changes = || host.run("cat /sys/class/net/ib0/carrier_changes");
        let changes = carrier_changes();
        let driver = without_loss(peer, &targets, 2000, || {
            for options in ["--device soft --bridge br0", "--no-offload", ""] {
                driver = take_over(host, driver, options);
            }
            driver
        });
        let after = host.status();
        assert_eq!([&after["mac"], &after["port"]], [&before["mac"], &before["port"]]);
        assert!(after["counters"]["received_packets"].as_u64().unwrap() > 6000);
        assert_eq!((&host.link()["ifindex"], carrier_changes()), (&link["ifindex"], changes));
        stop(driver);
        assert!(!succeeds(&host.here("ip link show ib0")));
    });
}

#[test]
fn a_peer_that_ignores_announcements_follows_too() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) = (host.up("--pool-memory file:/dev/shm/pool"), peer.up(""));
        peer.ping(host.ipv4(), "");
        peer.run("ip neighbour change 192.0.2.1 dev ib0 nud permanent");
        let _driver = without_loss(peer, &[(host, host.ipv4().into())], 100, || {
            take_over(host, driver, "--pool-memory file:/dev/shm/pool")
        });
        peer.ping(host.ipv4(), "");
    });
}

#[test]
fn with_no_driver_it_starts_as_usual_and_later_changes_only_what_it_is_given() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let driver = host.up("--takeover --mtu 1500");
        host.run("ip address add 198.51.100.1/24 dev ib0");
        host.run("ip route add 203.0.113.0/24 via 198.51.100.2");
        let _driver = take_over(host, driver, "--address 192.0.2.77/24");
        let addresses = host.run("ip address show ib0");
        for (text, stays) in [
            ("192.0.2.77/", true),
            ("198.51.100.1/", true),
            ("mtu 1500", true),
            ("192.0.2.1/", false),
        ] {
            assert_eq!(addresses.contains(text), stays, "{text} in {addresses}");
        }
        assert!(host.run("ip route").contains("203.0.113.0/24"));
    });
}

#[test]
fn a_successor_that_fails_costs_nothing() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) = (host.up(""), peer.up(""));
        let addresses = || host.run("ip -brief address show ib0 scope global");
        let before = addresses();
        without_loss(peer, &[(host, host.ipv4().into())], 200, || {
            for (line, words) in [
                ("ipoib up --takeover --device no_such_hca", "no_such_hca"),
                ("env IPOIB_SOFT_FAULT=no_read ipoib up --takeover", "cannot read"),
                ("ipoib up --takeover --user no-such-user", "no-such-user"),
                ("ipoib up --takeover --metrics 198.51.100.1:80", "--metrics"),
                ("ipoib up --takeover --capture /run/no/file", "/run/no/file"),
                ("ipoib up --takeover --bridge br9", "br9"),
                ("ipoib up --takeover --mtu 1000 --address 192.0.2.9/24 --link-local guid", ""),
            ] {
                assert_fails(&host.here(line), if words.is_empty() { 2 } else { 1 }, &[words]);
            }
        });
        assert_eq!((&host.status()["pid"], addresses()), (&json!(driver.pid()), before));
    });
}

fn control_socket(host: Host) -> SocketAddr {
    let name = format!("{}-control", host.link()["altnames"][0].as_str().unwrap());
    SocketAddr::from_abstract_name(name).unwrap()
}

/// The exchange as `docs/upgrading.md` gives it. The descriptors are not taken.
struct Script(UnixStream);

impl Script {
    fn say(&mut self, version: u32, message: Value) {
        let text = json!({ "version": version, "message": message }).to_string();
        let frame = [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat();
        self.0.write_all(&frame).unwrap();
    }

    #[track_caller]
    fn hear(&mut self, kind: &str) -> Value {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).unwrap();
        let mut text = vec![0; u32::from_be_bytes(len) as usize];
        self.0.read_exact(&mut text).unwrap();
        let mut frame: Value = serde_json::from_slice(&text).unwrap();
        assert!(frame["version"] == 1 && !frame["message"][kind].is_null(), "{frame}");
        frame["message"][kind].take()
    }
}

#[test]
fn a_successor_that_dies_or_hangs_at_any_step_costs_nothing() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) = (host.up(""), peer.up(""));
        let address = control_socket(host);
        let go_as_far_as = |steps: usize| {
            let mut successor = Script(host.within(|| UnixStream::connect_addr(&address).unwrap()));
            successor.hear("hello");
            successor.say(1, json!({ "take-over": {} }));
            successor.hear("offer");
            if steps > 0 {
                successor.say(1, json!({ "ready": { "pid": 1 } }));
                successor.hear("duty");
            }
            if steps > 1 {
                successor.say(1, json!({ "carrying": {} }));
            }
            if steps > 2 {
                successor.hear("parting");
            }
            successor
        };
        let failures = || driver.log().matches("this driver carries on as it was").count();
        without_loss(peer, &[(host, host.ipv4().into())], 200, || {
            for steps in 0..3 {
                drop(go_as_far_as(steps));
                wait_until("it carries on", || failures() == steps + 1);
            }
        });
        for steps in [1, 3] {
            let reason = go_as_far_as(steps).hear("refusal");
            assert!(reason.as_str().unwrap().contains("is silent"), "{reason}");
            peer.ping(host.ipv4(), "");
        }
        stop(take_over(host, driver, ""));
    });
}

#[test]
fn a_successor_that_is_ended_has_taken_nothing_from_the_interface() {
    sandboxed(&[Need::Root], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) = (host.up("--user nobody"), peer.up(""));
        let shown = || host.run("ip address show ib0");
        let line = "ipoib up --takeover --user nobody --address 198.51.100.1/24 --mtu 1400";
        for signal in [Signal::TERM, Signal::KILL] {
            // What arrives every 10 ms keeps the handover open.
            let _pings = Background::start(peer.command("ping -b -i 0.01 192.0.2.255"));
            let mut successor = Background::start(host.command(line));
            wait_until("it has begun", || shown().contains("198.51.100.1"));
            successor.signal(signal);
            successor.wait();
            peer.wait_to_reach(host.ipv4());
            assert!(shown().contains("mtu 2044") && host.status()["pid"] == driver.pid());
            assert_eq!(shown().contains("198.51.100.1"), signal == Signal::KILL);
        }
    });
}

#[test]
fn a_driver_that_cannot_hand_over_or_speaks_another_version_is_left_alone() {
    sandboxed(&[], || {
        // The first release has only the status socket.
        run("ip link add ib0 type veth");
        run("ip link property add dev ib0 altname ipoib-status-0-1");
        let listen = |name| UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap());
        let status = listen("ipoib-status-0-1").unwrap();
        std::thread::spawn(move || status.incoming().for_each(|it| drop(it.unwrap().write(b"{}"))));
        let before = run("ip address show ib0");
        let lines = ["ipoib up --takeover --device soft --address 192.0.2.1/24", "ipoib reload"];
        for line in lines {
            assert_fails(line, 1, &["earlier release", "nothing was changed"]);
        }

        let control = listen("ipoib-status-0-1-control").unwrap();
        let greet = |caller| Script(caller).say(2, json!({ "greeting": [] }));
        std::thread::spawn(move || control.incoming().flatten().for_each(greet));
        for line in lines {
            assert_fails(line, 1, &["speaks version 2", "version 1"]);
        }
        assert_eq!(run("ip address show ib0"), before);
    });
}

#[test]
fn another_user_can_neither_take_over_nor_reload() {
    sandboxed(&[Need::Root, Need::Program("setpriv")], || {
        let host = Host::new(1);
        std::fs::write("/run/ib0.toml", "").unwrap();
        let driver = host.up("--config /run/ib0.toml --user daemon");
        for command in ["up --takeover", "reload"] {
            let line = host.here(&format!("{AS_NOBODY} ipoib {command}"));
            assert_fails(&line, 1, &["no permission", "user 0"]);
        }
        // The account that it has become must not get root's descriptors.
        let line = host.here("setpriv --reuid=1 --regid=1 --clear-groups ipoib up --takeover");
        assert_fails(&line, 1, &["no permission"]);
        stop(take_over(host, driver, "--user nobody"));
    });
}

#[test]
fn a_capture_goes_on_in_the_same_file() {
    sandboxed(&[Need::Program("tshark")], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) = (host.up("--capture /run/trace"), peer.up(""));
        let mut pings = Background::start(peer.command("ping -i 0.01 -c 300 -w 60 192.0.2.1"));
        wait_until("they have begun", || pings.log().contains("icmp_seq=2 "));
        let driver = take_over(host, driver, "--capture /run/trace");
        assert!(pings.wait().success());
        stop(driver);
        for kind in [8, 0] {
            let filter = format!("icmp.type=={kind}&&icmp.seq<=300");
            assert_eq!(run(&format!("tshark -n -r /run/trace -Y {filter}")).lines().count(), 300);
        }
        assert!(!succeeds("test -e /run/trace.1"));
    });
}
