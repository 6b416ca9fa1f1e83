//! Who is who: addresses and rates in `status`, the metrics of stations, and `doctor --peer`.

use serde_json::Value;

use crate::doctor::assert_blames;
use crate::host::metrics;
use crate::node::{Host, stop};
use crate::process::{Background, succeeds, wait_until};
use crate::sandbox::sandboxed;

pub fn having<'a>(parties: &'a Value, ip: &str) -> Option<&'a Value> {
    let has_it = |it: &&Value| it["addresses"].as_array().unwrap().contains(&ip.into());
    parties.as_array().unwrap().iter().find(has_it)
}

#[test]
fn a_guests_addresses_and_traffic_show_at_both_ends_and_in_the_metrics() {
    sandboxed(&[], || {
        let [hypervisor, guest, peer] = [1, 2, 3].map(Host::new);
        hypervisor.add_bridge();
        hypervisor.plug_in(guest);
        let _drivers = [hypervisor.up_bare("--bridge br0 --metrics 127.0.0.1:9617"), peer.up("")];
        guest.addresses().into_iter().for_each(|ip| peer.wait_to_reach(ip));
        peer.run("ping -c 50 -i 0.005 -s 972 192.0.2.2");

        for (host, list) in [(hypervisor, "stations"), (peer, "peers")] {
            wait_until(list, || {
                let status = host.status();
                let party = having(&status[list], "192.0.2.2").unwrap();
                assert_eq!(having(&status[list], "2001:db8::2"), Some(party));
                let bytes = |key: &str| party["traffic"][key].as_u64().unwrap();
                [bytes("sent_bytes"), bytes("received_bytes")].map(|it| it / 10_000) == [5; 2]
            });
            assert!(host.run("ipoib status").contains("192.0.2.2 2001:db8::2"));
        }
        hypervisor.run("ip link set ib0 down");
        let reason = r#"ipoib_down_reason{interface="ib0",reason="interface_down"} 1"#;
        wait_until(reason, || metrics(hypervisor).contains(reason));
        for line in [
            r#"ipoib_station_sent_bytes_total{interface="ib0",mac="52:54:00:00:00:02"} 5"#,
            r#"guid="0x0002c90300000001"} 1"#,
            r#"ipoib_port_rate_bytes_per_second{interface="ib0"} 12500000000"#,
        ] {
            assert!(metrics(hypervisor).contains(line), "{line}\n{}", metrics(hypervisor));
        }
    });
}

#[test]
fn watch_shows_rates_and_outlasts_a_restart() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) = (host.up(""), peer.up(""));
        let _pings = Background::start(peer.command("ping -q -i 0.01 192.0.2.1"));
        let [json, text] = ["--json", ""]
            .map(|it| Background::start(host.command(&format!("ipoib status --watch {it}"))));
        let sees_pings = |since: usize| {
            let log = json.log();
            let mut samples = log[since..].lines().filter_map(|it| serde_json::from_str(it).ok());
            samples.any(|rates: Value| {
                let rate = having(&rates["peers"], "192.0.2.2").map(|it| &it["per_second"]);
                rate.is_some_and(|it| it["received_packets"].as_f64() > Some(5.0))
            })
        };
        wait_until("it shows the pings", || sees_pings(0) && text.log().contains("192.0.2.2"));
        stop(driver);
        wait_until("it misses the driver", || text.log().contains("no ipoib driver"));
        let (since, _driver) = (json.log().len(), host.up(""));
        wait_until("it shows them again", || sees_pings(since));
    });
}

#[test]
fn doctor_says_why_a_peer_is_not_reached() {
    sandboxed(&[], || {
        let [host, healthy, small, apart] = [1, 2, 3, 4].map(Host::new);
        let driver = host.up("--vlan 7=0x8007");
        let _peers = [healthy.up(""), small.up("--mtu 1500"), apart.up("--pkey 0x8007")];
        for ip in healthy.addresses() {
            let report = host.run(&format!("ipoib doctor --peer {ip}"));
            assert!(report.contains("pings of 2044 bytes come back whole"), "{report}");
        }
        healthy.run("ip address add fd05::2/64 dev ib0 nodad");
        for (peer, check, words) in [
            ("fd05::2", "driver", "no route"),
            ("192.0.2.9", "peer_answer", "no answer"),
            ("192.0.2.3", "peer_mtu", "smaller MTU"),
            ("2001:db8::3", "peer_mtu", "smaller MTU"),
            ("192.0.2.4", "peer_partition", "another partition, 0x8007"),
        ] {
            assert_blames(&host.here(&format!("ipoib doctor --peer {peer}")), check, words);
        }
        host.ping(healthy.ipv4(), "");
        assert!(!stop(driver).contains("duplicate"));
    });
}

#[test]
fn doctor_knows_the_driver_of_a_file_that_names_no_interface() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let file = "device = 'soft'\naddress = '192.0.2.1/24'\nmetrics = '127.0.0.1:9617'\n";
        std::fs::write("/run/site.toml", file).unwrap();
        std::fs::write("/run/draft.toml", file).unwrap();
        let _others = (host.up_bare("--device soft:elsewhere"), peer.up(""));
        let mut command = host.command("ipoib up site0 --config=site.toml");
        command.current_dir("/run");
        let _driver = Background::start(command);
        host.run("ipoib status site0 --wait 30s");
        for (options, words) in [
            ("site.toml --peer 192.0.2.2", "the driver of site0"),
            ("site.toml", "`ipoib reload site0`"),
            ("draft.toml", "`ipoib up site0 --config /run/draft.toml --takeover`"),
        ] {
            let report = host.run(&format!("ipoib doctor --config /run/{options}"));
            assert!(report.contains(words), "{report}");
        }
    });
}

#[test]
fn doctor_asks_the_last_of_many_partitions_on_a_host_with_many_addresses() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let options = |id| format!("--vlan {id}={:#x} --address 10.0.{id}.1/24 ", 0x8000 + id);
        let _drivers =
            (host.up_bare(&(1..=60).map(options).collect::<String>()), peer.up("--pkey 0x803c"));
        // The peer's announcements would pass for an answer.
        std::thread::sleep(std::time::Duration::from_secs(5));
        let report = host.command("ipoib doctor --peer 192.0.2.2").output().unwrap().stdout;
        let report = String::from_utf8_lossy(&report);
        assert!(report.contains("0x803c, which this host is on"), "{report}");
    });
}

#[test]
fn a_duplicate_address_is_found_by_doctor_and_logged_once_with_both_gids() {
    sandboxed(&[], || {
        let [host, first, second] = [1, 2, 3].map(Host::new);
        let drivers = [host.up(""), first.up(""), second.up("")];
        second.run("ip address add 192.0.2.2/24 dev ib0");
        let line = host.here("ipoib doctor --peer 192.0.2.2");
        assert_blames(&line, "duplicate_address", "the peer's 192.0.2.2");
        wait_until("each has noticed", || {
            host.run("ip neighbour flush all");
            succeeds(&host.here("ping -c 1 -W 1 192.0.2.2"));
            drivers.iter().all(|driver| driver.log().contains("duplicate address"))
        });
        for log in drivers.map(stop) {
            let lines: Vec<_> = log.lines().filter(|line| line.contains("duplicate")).collect();
            let [line] = lines[..] else { panic!("{log}") };
            assert!(line.contains("::2:c903:0:2 ") && line.contains("::2:c903:0:3 "), "{line}");
        }
    });
}

#[test]
fn a_host_behind_proxy_arp_is_live_for_doctor_and_for_the_player() {
    sandboxed(&[], || {
        let [router, behind, host] = [1, 2, 3].map(Host::new);
        let _drivers = [router.up(""), host.up("")];
        router.run("ip link add inner up type veth peer name eth0 netns host2");
        router.run("ip route add 192.0.2.2/32 dev inner");
        router.run("sysctl net.ipv4.ip_forward=1 net.ipv4.conf.all.proxy_arp=1 net.ipv4.conf.all.rp_filter=2");
        router.run("ip route add default dev inner");
        behind.run("ip link set dev eth0 up");
        behind.run("ip address add 192.0.2.2/24 dev eth0");
        host.wait_to_reach(behind.ipv4());
        let report = host.command("ipoib doctor --peer 192.0.2.2").output().unwrap().stdout;
        assert!(String::from_utf8_lossy(&report).contains("192.0.2.2 is at"));
        crate::play::unpack();
        assert_eq!(crate::play::play("ipv4", "--speed max")["sent"], 0);
    });
}
