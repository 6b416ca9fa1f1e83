//! `--device` given twice.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::{fs, mem};

use serde_json::Value;

use crate::node::{Host, stop};
use crate::peers::having;
use crate::process::{Background, assert_fails, succeeds, wait_until};
use crate::sandbox::{Need, sandboxed};

/// Writes `down`, `up` or `remove` to the socket of one of the ports in the status.
pub fn order(port: &Value, word: &str) {
    let end = format!("{}.port", port["guid"].as_str().unwrap().trim_start_matches("0x"));
    let user = fs::read_dir("/dev/shm").unwrap().next().unwrap().unwrap();
    let fabric = fs::File::open(user.path().join("default")).unwrap();
    let entries = fs::read_dir(format!("/proc/self/fd/{}", fabric.as_raw_fd())).unwrap();
    let socket = entries.flatten().find(|entry| entry.path().to_string_lossy().ends_with(&end));
    UnixStream::connect(socket.unwrap().path()).unwrap().write_all(word.as_bytes()).unwrap();
}

fn roles(host: Host) -> String {
    let ports = host.status()["ports"].take();
    let role = |port: &Value| format!("{} {}", port["role"], port["state"]).replace('"', "");
    ports.as_array().unwrap().iter().map(role).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_spare_takes_over_with_the_same_mac_guests_counters_and_carrier() {
    sandboxed(&[], || {
        let [host, guest, peer] = [1, 2, 3].map(Host::new);
        host.add_bridge();
        host.plug_in(guest);
        let options = "--device soft --device soft --bridge br0 --capture /run/trace";
        let (driver, _peer) = (host.up_bare(options), peer.up(""));
        peer.never_doubt_neighbours("ib0");
        guest.never_doubt_neighbours("eth0");
        guest.addresses().into_iter().for_each(|address| peer.wait_to_reach(address));
        wait_until("both are up", || roles(host) == "active up, spare up");
        peer.run("ping -c 200 -A -w 60 192.0.2.2");
        let carrier_changes = || host.run("cat /sys/class/net/ib0/carrier_changes");
        let (mut before, changes) = (host.status(), carrier_changes());
        let [first, second] = [0, 1].map(|rank| before["ports"][rank].clone());

        for (port, word, then, mended) in [
            (&first, "down", "spare down, active up", "spare up, active up"),
            (&second, "remove", "active up, spare ", "active up, spare up"),
        ] {
            order(port, word);
            wait_until(then, || roles(host).starts_with(then));
            guest.addresses().into_iter().for_each(|address| peer.wait_to_reach(address));
            let after = host.status();
            let grown =
                |path| [&after, &before].map(|it| it.pointer(path).unwrap().as_u64().unwrap());
            for path in ["/counters/sent_packets", "/counters/port_failovers", "/capture/written"] {
                wait_until(path, || {
                    host.status().pointer(path).unwrap().as_u64() > Some(grown(path)[1])
                });
            }
            for (list, ip) in [("stations", "192.0.2.2"), ("peers", "192.0.2.3")] {
                let [now, then] = [&after, &before]
                    .map(|it| having(&it[list], ip).unwrap()["traffic"]["sent_packets"].as_u64());
                assert!(now > then && then >= Some(200), "{list}: {then:?}, and now {now:?}");
            }
            assert_eq!(after["mac"], before["mac"]);
            assert_ne!(after["port"]["guid"], before["port"]["guid"]);
            if word == "down" {
                order(port, "up");
            }
            wait_until(mended, || roles(host) == mended);
            before = after;
        }
        assert_eq!(
            (carrier_changes(), &before["counters"]["carrier_losses"]),
            (changes, &0.into())
        );
        assert!(host.run("ipoib status").contains("0x0003c90300000001  spare"));

        [&first, &second].into_iter().for_each(|port| order(port, "down"));
        wait_until("the carrier goes", || host.link()["operstate"] == "DOWN");
        order(&second, "up");
        peer.wait_to_reach(guest.ipv4());
        stop(driver);
    });
}

#[test]
fn a_lease_and_the_link_local_address_outlast_a_failover_and_a_takeover() {
    sandboxed(&[Need::Program("dnsmasq"), Need::Program("udhcpc")], || {
        let [host, server] = [1, 2].map(Host::new);
        let options = "--device soft --device soft --link-local guid";
        let (mut driver, _server) = (host.up_bare(options), server.up(""));
        let _dnsmasq = crate::dhcp::serve_range(server);
        let lease = || crate::dhcp::ask_once(host, "ib0");
        let leased = lease();
        order(&host.status()["ports"][0], "down");
        wait_until("the spare is active", || roles(host) == "spare down, active up");
        assert_eq!(lease(), leased);

        let line = format!("ipoib up --takeover --guid 0x0002c90300000001 {options}");
        let mut successor = Background::start(host.command(&line));
        assert_eq!(driver.wait().code(), Some(0));
        assert!(roles(host).ends_with("active up"));
        assert_eq!(host.status()["counters"]["port_failovers"], 1);
        assert_eq!(lease(), leased);
        wait_until("it answers", || {
            succeeds(&server.here("ping -c 1 -W 1 fe80::202:c903:0:1%ib0"))
        });

        // The way back to the first port, and then to ports that it has never had.
        order(&host.status()["ports"][0], "up");
        for (guid, options) in [(1, "--device soft"), (1, options), (9, options)] {
            let guid = format!("0x0002c9030000000{guid}");
            let line = format!("ipoib up --takeover --guid {guid} {options}");
            let mut predecessor =
                mem::replace(&mut successor, Background::start(host.command(&line)));
            assert_eq!(predecessor.wait().code(), Some(0));
            assert!(!predecessor.log().contains("until its next start"));
            assert_eq!(host.status()["port"]["guid"], guid);
            assert_eq!(lease(), leased);
        }
        assert!(successor.log().contains("until its next start"));
    });
}

#[test]
fn ports_that_cannot_be_told_apart_are_refused() {
    assert_fails("ipoib up --check --device auto --device mlx5_0", 2, &["`auto` could be any"]);
    assert_fails(&format!("ipoib up --check {}", "--device soft ".repeat(9)), 2, &["8 times"]);
}
