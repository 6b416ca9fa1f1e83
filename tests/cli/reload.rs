//! `ipoib reload`, and the reloads by which a driver wins back root.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use rustix::process::{Pid, Signal, kill_process};

use crate::node::{Host, stop};
use crate::process::{Background, PATIENCE, assert_fails, succeeds, wait_until};
use crate::sandbox::{Need, sandboxed};
use crate::steady::without_loss;

const FILE: &str = "/run/ib0.toml";

fn configure(more: &str) {
    fs::write(FILE, format!("address = ['192.0.2.1/24'{more}\n")).unwrap();
}

fn driver_of(host: Host) -> Pid {
    Pid::from_raw(host.status()["pid"].as_i64().unwrap() as i32).unwrap()
}

#[test]
fn a_reload_applies_the_file_with_no_loss_and_a_wrong_file_changes_nothing() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        configure(", '192.0.2.50/24']\nmetrics = '127.0.0.1:9617'");
        let (mut first, _peer) = (host.up_bare(&format!("--config {FILE}")), peer.up(""));
        let reload = host.here("ipoib reload");
        without_loss(peer, &[(host, host.ipv4().into())], 400, || {
            configure(", '192.0.2.60/24']\nmetrics = '127.0.0.1:9617'\nvlan = '10=0x8001'");
            host.run("ipoib reload");
            let status = host.status();
            for (mistake, words) in [
                ("]\n\nmtu = 'large'", &[FILE, "line 3", "mtu"][..]),
                ("]\ncapture = '/run/no/file'", &["/run/no/file"]),
                ("]\ninterface = 'other'", &["cannot change the interface"]),
            ] {
                configure(mistake);
                assert_fails(&reload, 1, words);
                assert_eq!(host.status()["pid"], status["pid"]);
            }
            assert_eq!(status["partitions"][1]["state"], "up");
            let addresses = host.status()["addresses"].to_string();
            assert!(addresses.contains(".60/") && !addresses.contains(".50/"), "{addresses}");
            configure("]\nmetrics = '127.0.0.1:9617'");
            host.run("ipoib reload ib0");
        });
        let mut stream = host.within(|| TcpStream::connect("127.0.0.1:9617").unwrap());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
        let mut page = String::new();
        stream.read_to_string(&mut page).unwrap();
        assert!(page.contains("ipoib_up{interface=\"ib0\"} 1"), "{page}");

        // The process that was started still stands for the driver.
        assert!(!first.has_ended());
        assert!(stop(first).ends_with("ib0: stopped\n"));
        assert!(!succeeds(&host.here("ip link show ib0")));
    });
}

#[test]
fn the_first_process_and_the_reloaded_driver_end_together() {
    sandboxed(&[], || {
        configure("]");
        for (host, kills_first) in [(Host::new(1), true), (Host::new(2), false)] {
            let mut first = host.up_bare(&format!("--config {FILE}"));
            host.run("ipoib reload");
            if kills_first {
                first.signal(Signal::KILL);
            } else {
                kill_process(driver_of(host), Signal::KILL).unwrap();
                assert_eq!(first.wait().code(), Some(1));
            }
            wait_until("the interface goes", || !succeeds(&host.here("ip link show ib0")));
            wait_until("both have ended", || !succeeds("pgrep --runstates R,S,D ipoib"));
        }
    });
}

#[test]
fn a_reload_puts_back_what_the_file_gives_and_takes_away_what_it_no_longer_does() {
    sandboxed(&[], || {
        let host = Host::new(1);
        configure(", '2001:db8::1/64']\nlink-local = 'guid'");
        let _driver = host.up_bare(&format!("--config {FILE}"));
        host.run("ip link set ib0 mtu 1400");
        host.run("ip address flush ib0 scope global");
        configure(", '2001:db8::1/64', '192.0.2.7/24']\nmtu = 2044\nmetrics = '192.0.2.7:9617'");
        host.run("ipoib reload");
        let shown = host.run("ip address show ib0");
        for text in ["mtu 2044", "192.0.2.1/24", "2001:db8::1/64", "ff:fe"] {
            assert!(shown.contains(text), "{text}: {shown}");
        }
        assert!(!shown.contains("fe80::202:c903:0:1"), "{shown}");
    });
}

#[test]
fn without_a_file_a_reload_says_what_to_do() {
    sandboxed(&[], || {
        let host = Host::new(1);
        assert_fails(&host.here("ipoib reload"), 1, &["no ipoib driver"]);
        let _driver = host.up("");
        assert_fails(&host.here("ipoib reload"), 1, &["--config", "--takeover"]);
    });
}

#[test]
fn a_service_manager_hears_of_the_new_process_and_the_old_one_ends() {
    sandboxed(&[Need::Root], || {
        let host = Host::new(1);
        configure("]");
        let manager = UnixDatagram::bind("/run/notify").unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut up = host.command(&format!("ipoib up --device soft --config {FILE} --user nobody"));
        up.env("NOTIFY_SOCKET", "/run/notify");
        let mut first = Background::start(up);
        host.run("ipoib status --wait 40s");
        configure("]\nmtu = 1400");
        host.run("ipoib reload");
        assert_eq!(first.wait().code(), Some(0));
        assert_eq!(host.link()["mtu"], 1400);

        let next = || {
            let mut buffer = [0; 512];
            let len = manager.recv(&mut buffer).unwrap();
            String::from_utf8(buffer[..len].into()).unwrap()
        };
        let mut heard = std::iter::repeat_with(next).skip_while(|it| !it.starts_with("MAINPID"));
        let successor = driver_of(host).as_raw_pid();
        assert_eq!(heard.next(), Some(format!("MAINPID={successor}")));
        assert!(heard.any(|it| it == "READY=1"));
        let status = fs::read_to_string(format!("/proc/{successor}/status")).unwrap();
        assert!(status.contains("Uid:\t65534\t65534\t65534"), "{status}");
    });
}

#[test]
fn what_takes_root_is_done_by_a_reload_that_ignores_changes_to_the_file() {
    sandboxed(&[Need::Root], || {
        let host = Host::new(1);
        fs::write(FILE, "link-local = 'guid'").unwrap();
        let driver = host.up_bare(&format!("--config {FILE} --user nobody"));
        // RFC 4391 §8.
        let has_it = || host.run("ip address show ib0").contains("fe80::202:c903:0:1/64");
        assert!(has_it());
        assert_eq!(host.run("ip -6 -oneline address show ib0").lines().count(), 1);
        fs::write(FILE, "half an edit").unwrap();
        host.run("ip link set ib0 down");
        host.run("ip link set ib0 up");
        wait_until("the address is back", || has_it() && host.status()["pid"] != driver.pid());
        assert!(!stop(driver).contains("warning"));
    });
}
