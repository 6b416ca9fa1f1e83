//! `ipoib replay --device`, at the kernel's stack behind a driver.

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::node::{Host, stop};
use crate::process::{Background, assert_fails, command, run, wait_until};
use crate::sandbox::{Need, sandboxed};

/// The sandbox may hide the checkout.
pub fn unpack() {
    for (name, bytes) in [
        ("ipv4", &include_bytes!("../../pcaps/tap/ipv4.pcap")[..]),
        ("udhcpc", include_bytes!("../../pcaps/tap/udhcpc.pcap")),
        ("wire", include_bytes!("../../pcaps/lab/arp-path-ping4.wire.pcap")),
    ] {
        std::fs::write(format!("/run/{name}.pcap"), bytes).unwrap();
    }
}

pub fn play(name: &str, options: &str) -> Value {
    let line = format!("ipoib replay /run/{name}.pcap --device soft --json {options}");
    serde_json::from_str(&run(&line)).unwrap()
}

fn count(filter: &str) -> usize {
    run(&format!("tshark -r /run/answers.pcap -Y {filter}")).lines().count()
}

#[test]
fn each_pass_is_answered_and_the_live_party_is_left_out() {
    sandboxed(&[Need::Program("tshark")], || {
        unpack();
        let driver = Host::new(1).up("");
        let summary = play("ipv4", "--speed max --loop 3 -o /run/answers.pcap");
        assert_eq!(summary["live"], json!(["192.0.2.1"]));
        // A pass has three pings from 192.0.2.2, and eight packets from 192.0.2.1.
        assert_eq!(summary["skipped"]["live_sender"], 3 * 8, "{summary:#}");
        assert_eq!(count("icmp.type==0&&ip.dst==192.0.2.2"), 3 * 3);
        assert!(!stop(driver).contains("duplicate"));
    });
}

#[test]
fn a_recorded_dhcp_client_gets_an_offer() {
    sandboxed(&[Need::Root, Need::Program("tshark"), Need::Program("dnsmasq")], || {
        unpack();
        let host = Host::new(1);
        let _driver = host.up("");
        let server = Background::start(host.command(
            "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --leasefile-ro \
             --dhcp-range=192.0.2.50,192.0.2.200",
        ));
        wait_until("it serves", || server.log().contains("IP range"));
        play("udhcpc", "-o /run/answers.pcap");
        assert!(count("dhcp.option.dhcp==2&&dhcp.hw.mac_addr==02:00:00:00:00:02") > 0);
    });
}

#[test]
fn ctrl_c_keeps_the_answers_and_gives_the_summary() {
    sandboxed(&[Need::Program("tshark")], || {
        unpack();
        let host = Host::new(1);
        let _driver = host.up("");
        let mut player = Background::start(command(
            "ipoib replay /run/ipv4.pcap --device soft --loop 0 -o /run/answers.pcap",
        ));
        let sent = || host.status()["counters"]["sent_bytes"].as_u64().unwrap();
        wait_until("two large pings are answered", || sent() > 8000);
        player.signal(Signal::INT);
        assert_eq!(player.wait().code(), Some(0));
        assert!(player.log().contains("until it was stopped"));
        assert!(count("icmp.type==0") >= 3);
    });
}

#[test]
fn strict_fails_on_a_skipped_record_and_no_port_is_guessed() {
    sandboxed(&[], || {
        unpack();
        let (ethernet, wire) = ("ipv4.pcap", "wire.pcap");
        run(&format!("ipoib replay /run/{ethernet} --strict -o /run/out.pcap"));
        for (file, options, code, words) in [
            (wire, "--strict -o /run/out.pcap", 1, "--strict"),
            (ethernet, "--strict --device soft --speed max", 1, "--strict"),
            (ethernet, "--device auto", 2, "does not name one port"),
            (ethernet, "--device soft --speed 0", 2, "not a speed"),
        ] {
            assert_fails(&format!("ipoib replay /run/{file} {options}"), code, &[words]);
        }
    });
}

#[test]
fn what_was_answered_before_a_damaged_record_is_kept() {
    sandboxed(&[Need::Program("tshark")], || {
        unpack();
        let _driver = Host::new(1).up("");
        let damaged = [std::fs::read("/run/ipv4.pcap").unwrap(), vec![0x7f; 64]].concat();
        std::fs::write("/run/bad.pcap", damaged).unwrap();
        let line = "ipoib replay /run/bad.pcap --device soft --speed max -o /run/answers.pcap";
        assert_fails(line, 1, &["the record at byte"]);
        assert_eq!(count("icmp.type==0"), 3);
    });
}

#[test]
fn a_node_that_starts_during_the_play_gets_its_ipv6_address() {
    sandboxed(&[], || {
        let [to, from] =
            [1, 2].map(|it| std::net::Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, it).octets());
        let mut packet = [0; 48];
        etherparse::PacketBuilder::ipv6(from, to, 64)
            .udp(9, 9)
            .write_to_slice(&mut packet, &[])
            .unwrap();
        // A pcap file of raw IPv6, with one record.
        let header = [0xa1b2_c3d4, 0x4_0002, 0, 0, 65535, 229, 0, 0, 48, 48].map(u32::to_le_bytes);
        std::fs::write("/run/v6.pcap", [header.as_flattened(), &packet].concat()).unwrap();
        let host = Host::new(1);
        let _driver = host.up("--address fd00::1/64");
        let _player =
            Background::start(command("ipoib replay /run/v6.pcap --device soft --loop 0"));
        // Any advertisement fails an address that has not been probed for yet. So the probe goes at
        // once, and after the station's announcements, which take 2 s, or 20 passes.
        let delay = "/proc/sys/net/ipv6/conf/ib0/router_solicitation_delay";
        host.within(|| std::fs::write(delay, "0").unwrap());
        wait_until("it has been played for 3 s", || {
            let counts: Value = serde_json::from_str(&host.run("nstat -aszj Udp6NoPorts")).unwrap();
            counts["kernel"]["Udp6NoPorts"].as_u64() > Some(30)
        });
        host.run("ip address add fd00::2/64 dev ib0");
        wait_until("it is usable", || !host.run("ip address show tentative").contains("fd00::2"));
    });
}
