//! The interface that `ipoib up` creates, and what stops it from doing so.

use crate::node::{Host, stop};
use crate::process::{assert_fails, run, succeeds, wait_until};
use crate::sandbox::{AS_NOBODY, Need, sandboxed, set_tun_mode};

#[test]
fn the_interface_has_its_settings_and_goes_with_the_driver() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let driver =
            host.up("--mac 02:00:5e:10:00:01 --mtu 1500 --send-slots 64 --receive-slots 2048");
        let pools = host.status()["pools"].take();
        assert_eq!([&pools["send"]["slots"], &pools["receive"]["slots"]], [64, 2048]);
        assert_eq!([&host.link()["mtu"], &host.status()["mtu"]], [1500; 2]);
        assert_eq!(host.link()["address"], "02:00:5e:10:00:01");
        let addresses = host.run("ip address show ib0");
        for address in ["192.0.2.1/24 brd 192.0.2.255", "2001:db8::1/64"] {
            assert!(addresses.contains(address), "{addresses}");
        }
        stop(driver);
        assert!(!succeeds(&host.here("ip link show ib0")));
    });
}

#[test]
fn any_interface_of_the_same_name_makes_it_taken() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let _driver = host.up("--persist");
        host.run("ip tuntap add kept mode tap");
        host.run("ip tuntap add tunnel mode tun");
        for name in ["lo", "ib0", "ib0 --persist", "kept", "tunnel --persist", "lo --persist"] {
            for path in ["", "--no-offload"] {
                let line = host.here(&format!("ipoib up {name} --device soft {path}"));
                assert_fails(&line, 1, &["is taken", "another"]);
            }
        }
        assert_eq!(host.status()["state"], "up");
    });
}

#[test]
fn what_is_missing_is_named_and_nothing_is_left_behind() {
    sandboxed(&[], || {
        let _occupant = std::net::TcpListener::bind("0.0.0.0:9617").unwrap();
        for (options, words) in [
            ("--device no_such_hca", &["--device soft"][..]),
            ("--device soft --bridge br9", &["ip link add br9 type bridge"]),
            ("--device soft --bridge lo", &["lo is not a bridge"]),
            ("--device soft --user no-such-user", &["no-such-user", "useradd"]),
            ("--device soft --capture /run/no/file", &["/run/no/file"]),
            ("--device soft --metrics 0.0.0.0:9617", &["--metrics"]),
        ] {
            assert_fails(&format!("ipoib up --persist {options}"), 1, words);
            assert!(!succeeds("ip link show ib0"), "{options}");
        }
    });
}

#[test]
fn a_failed_dma_probe_ends_the_start() {
    sandboxed(&[], || {
        for (fault, word) in [
            ("no_read", "cannot read"),
            ("no_write", "cannot write"),
            ("stale_reads", "coherent"),
            ("cannot_register", "register"),
        ] {
            assert_fails(
                &format!("env IPOIB_SOFT_FAULT={fault} ipoib up --device soft"),
                1,
                &[word],
            );
        }
    });
}

#[test]
fn a_missing_privilege_or_tun_device_is_named() {
    sandboxed(&[Need::Root, Need::Program("setpriv")], || {
        for path in ["", "--no-offload"] {
            let line = format!("{AS_NOBODY} ipoib up --device soft {path}");
            set_tun_mode("600");
            assert_fails(&line, 1, &["permission", "/dev/net/tun", "root"]);
            set_tun_mode("666");
            assert_fails(&line, 1, &["permission", "CAP_NET_ADMIN"]);
            run("rm /dev/net/tun");
            assert_fails(&line, 1, &["modprobe tun"]);
        }
    });
}

#[test]
fn deleting_the_interface_ends_the_driver_but_taking_it_down_does_not() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let (mut driver, _peer) = (a.up(""), b.up(""));
        a.run("ip link set ib0 down");
        assert!(!succeeds(&b.here("ping -c 1 -W 0.1 192.0.2.1")));
        wait_until("the refusal is counted", || a.dropped("host_refused") != 0);
        a.run("ip link set ib0 up");
        b.ping(a.ipv4(), "");

        a.run("ip link delete ib0");
        assert_eq!(driver.wait().code(), Some(1));
        assert!(driver.log().contains("error: the interface was deleted"));
    });
}

#[test]
fn after_a_restart_peers_learn_every_address_without_asking() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let (driver, _peer) = (a.up("--persist"), b.up(""));
        let added = ["192.0.2.101/24", "2001:db8::101/64"];
        let ips = added.map(|cidr| cidr.split_once('/').unwrap().0);
        for (cidr, ip) in added.into_iter().zip(ips) {
            a.run(&format!("ip address add {cidr} dev ib0"));
            wait_until("the address answers", || {
                succeeds(&b.here(&format!("ping -c 1 -W 1 {ip}")))
            });
        }
        assert!(added.iter().all(|cidr| a.status()["addresses"].to_string().contains(cidr)));
        stop(driver);
        assert_eq!(a.link()["operstate"], "DOWN");

        let _driver = a.up_bare("--persist --no-offload");
        let qpn = a.status()["stations"][0]["qpn"].clone();
        for ip in ips {
            wait_until("the neighbour entry follows", || {
                let entry = b.run(&format!("ip neighbour show {ip}"));
                b.status()["peers"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .any(|peer| peer["qpn"] == qpn && entry.contains(peer["mac"].as_str().unwrap()))
            });
        }
    });
}

#[test]
fn a_bridged_guest_is_reached_again_after_a_restart() {
    sandboxed(&[], || {
        let [hypervisor, guest, peer] = [1, 2, 3].map(Host::new);
        hypervisor.add_bridge();
        hypervisor.plug_in(guest);
        let _peer = peer.up("");
        peer.never_doubt_neighbours("ib0");
        for _ in 0..2 {
            let driver = hypervisor.up_bare("--bridge br0 --persist");
            let link = hypervisor.link();
            assert_eq!(link["master"], "br0");
            assert_eq!(link["linkinfo"]["info_slave_data"]["multicast_router"], 2);
            guest.addresses().into_iter().for_each(|address| peer.wait_to_reach(address));
            stop(driver);
            assert_eq!(hypervisor.link()["master"], "br0");
        }
    });
}
