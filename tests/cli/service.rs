//! Running for real: signals, readiness, `--user`, `--metrics` and `--capture`.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixDatagram;

use rustix::process::Signal;

use crate::node::{Host, stop};
use crate::process::{Background, PATIENCE, command, run, succeeds, wait_until};
use crate::sandbox::{Need, sandboxed};
use crate::steady::ping_round;

#[test]
fn each_signal_ends_a_busy_driver_in_order() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let _peer = b.up("");
        for signal in [Signal::TERM, Signal::INT] {
            let mut driver = a.up("--busy-poll 1h");
            let _flood = Background::start(a.command("ping -q -f -s 30000 192.0.2.2"));
            a.ping(b.ipv4(), "");
            driver.signal(signal);
            assert_eq!(driver.wait().code(), Some(0));
            assert!(driver.log().ends_with("ib0: stopped\n"));
        }
    });
}

#[test]
fn sighup_ends_the_driver_unless_it_runs_under_nohup() {
    sandboxed(&[Need::Program("nohup")], || {
        let start = |prefix| {
            let driver = Background::start(command(&format!("{prefix} ipoib up --device soft")));
            wait_until("the driver answers", || succeeds("ipoib status"));
            driver.signal(Signal::HUP);
            driver
        };
        let mut driver = start("env --default-signal=HUP");
        assert_eq!(driver.wait().code(), Some(0));
        assert!(driver.log().ends_with("ib0: stopped\n"));

        let driver = start("nohup");
        let ignored = u64::from_str_radix(&field(driver.pid(), driver.pid(), "SigIgn"), 16);
        assert_eq!(ignored.unwrap() >> (libc::SIGHUP - 1) & 1, 1);
        assert!(run("ipoib status").starts_with("ib0: up"));
        stop(driver);
    });
}

#[test]
fn sigterm_ends_a_driver_that_is_stuck_in_a_system_call() {
    sandboxed(&[], || {
        run("mkfifo /run/never-written");
        let driver = Background::start(command("ipoib up --config /run/never-written"));
        wait_until("the driver handles SIGTERM", || {
            let caught = u64::from_str_radix(&field(driver.pid(), driver.pid(), "SigCgt"), 16);
            caught.unwrap() >> (libc::SIGTERM - 1) & 1 == 1
        });
        stop(driver);
    });
}

fn field(pid: u32, thread: u32, name: &str) -> String {
    let status = fs::read_to_string(format!("/proc/{pid}/task/{thread}/status")).unwrap();
    let value = status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    value.unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
}

#[test]
fn the_service_manager_hears_of_readiness_once_there_is_carrier() {
    sandboxed(&[], || {
        let manager = UnixDatagram::bind("/run/notify").unwrap();
        manager.set_read_timeout(Some(PATIENCE)).unwrap();
        let next = || {
            let mut buffer = [0; 512];
            let len = manager.recv(&mut buffer).unwrap();
            String::from_utf8(buffer[..len].into()).unwrap()
        };
        let mut up = command("ipoib up --device soft");
        up.env("NOTIFY_SOCKET", "/run/notify");
        let driver = Background::start(up);
        assert_eq!([next(), next()], ["STATUS=ib0 is up", "READY=1"]);
        assert!(run("ip link show ib0").contains("LOWER_UP"));
        stop(driver);
        assert_eq!(next(), "STOPPING=1");
    });
}

#[test]
fn user_leaves_no_privilege_in_any_thread_and_the_link_works() {
    sandboxed(&[Need::Root], || {
        let [a, b, c] = [1, 2, 3].map(Host::new);
        let _earlier = b.up("--device soft:a-4k");
        let driver =
            a.up("--device soft:a-4k --user nobody --capture /run/trace --metrics 127.0.0.1:80");
        let threads = fs::read_dir(format!("/proc/{}/task", driver.pid())).unwrap();
        let threads: Vec<u32> =
            threads.map(|it| it.unwrap().file_name().to_str().unwrap().parse().unwrap()).collect();
        assert_eq!(threads.len(), 8);
        for thread in threads {
            let field = |name| field(driver.pid(), thread, name);
            assert_eq!([field("Uid"), field("Gid")], ["65534 65534 65534 65534"; 2]);
            assert_eq!([field("Groups"), field("NoNewPrivs")], ["", "1"]);
            let sets = ["CapInh", "CapPrm", "CapEff", "CapBnd", "CapAmb"];
            assert_eq!(sets.map(field), ["0000000000000000"; 5]);
        }
        assert_eq!(a.link()["mtu"], 4092);

        let _later = c.up("--device soft:a-4k --user nobody");
        for (from, to) in [(a, b), (a, c), (b, c)] {
            to.addresses().into_iter().for_each(|address| from.ping(address, ""));
        }
        assert_eq!(a.status()["capture"]["missed"], 0);
        assert!(!stop(driver).contains("warning"));
    });
}

#[test]
fn metrics_are_off_unless_asked_for_and_agree_with_the_status() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let _drivers = [a.up("--metrics 127.0.0.1:9617"), b.up("")];
        assert_eq!(b.run("cat /proc/net/tcp").lines().count(), 1);
        a.ping(b.ipv4(), "-s 20000");

        let connect = || a.within(|| TcpStream::connect("127.0.0.1:9617").unwrap());
        let _silent: Vec<_> = (0..40).map(|_| connect()).collect();
        let ask = |request: &str| {
            let (mut stream, mut answer) = (connect(), String::new());
            stream.set_read_timeout(Some(PATIENCE)).unwrap();
            stream.write_all(request.as_bytes()).unwrap();
            stream.read_to_string(&mut answer).unwrap();
            answer
        };
        assert!(ask("GET /other HTTP/1.1\r\n\r\n").starts_with("HTTP/1.1 404"));
        let upload = "x".repeat(100_000);
        let post = format!("POST /metrics HTTP/1.1\r\nContent-Length: 100000\r\n\r\n{upload}");
        assert!(ask(&post).starts_with("HTTP/1.1 405"));
        assert!(ask(&upload).starts_with("HTTP/1.1 431"));
        let head = ask(&format!("HEAD /metrics HTTP/1.0\r\nCookie: {}\r\n\r\n", &upload[..40_000]));
        assert!(head.starts_with("HTTP/1.1 200") && head.ends_with("\r\n\r\n"), "{head}");

        let sent = || a.status()["counters"]["sent_bytes"].as_u64().unwrap();
        let (before, answer, after) =
            (sent(), ask("GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n"), sent());
        let (head, body) = answer.split_once("\r\n\r\n").unwrap();
        assert!(
            head.starts_with("HTTP/1.1 200") && head.contains(&format!("Length: {}", body.len()))
        );
        let value = |series: &str| -> u64 {
            let value = body.lines().find_map(|line| line.strip_prefix(series));
            value.unwrap_or_else(|| panic!("no {series} in\n{body}")).trim().parse().unwrap()
        };
        assert_eq!(value(r#"ipoib_up{interface="ib0"}"#), 1);
        assert_eq!(value(r#"ipoib_dropped_total{interface="ib0",reason="too_big"}"#), 0);
        assert!(before > 20_000);
        assert!((before..=after).contains(&value(r#"ipoib_sent_bytes_total{interface="ib0"}"#)));
        assert!(body.contains("# TYPE ipoib_sent_bytes_total counter\n"));
    });
}

#[test]
fn a_capture_holds_the_first_join_the_traffic_and_the_last_leave() {
    sandboxed(&[Need::Root, Need::Program("tshark")], || {
        let [a, b] = [1, 2].map(Host::new);
        let _peer = b.up("");
        for (options, leaves) in [("", 1), ("--user nobody", 1), ("--leave-groups=false", 0)] {
            let driver = a.up(&format!("--capture /run/trace {options}"));
            a.ping(b.ipv4(), "");
            assert!(stop(driver).contains("recorded, 0 missed"));
            let count =
                |filter: &str| run(&format!("tshark -n -r /run/trace -Y {filter}")).lines().count();
            // Set and Delete, and the answer to each.
            let methods = ["0x02", "0x81", "0x15", "0x95"].map(|method| {
                let group = "infiniband.mcmemberrecord.mgid==ff12:401b:ffff::ffff:ffff";
                count(&format!("{group}&&infiniband.mad.method=={method}"))
            });
            assert_eq!(methods, [1, 1, leaves, leaves]);
            assert_eq!([count("icmp.type==8"), count("icmp.type==0")], [1, 1]);
        }
    });
}

#[test]
fn a_capture_into_a_stuck_pipe_costs_the_link_nothing() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let _peer = b.up("");
        run("mkfifo /run/stuck");
        let driver = a.up("--capture /run/stuck");
        a.ping(b.ipv4(), "");
        ping_round(a, b.ipv4().into(), 100, "-A -s 60000");
        assert!(a.status()["capture"]["missed"].as_u64().unwrap() > 3000);
        assert!(!stop(driver).contains(" 0 missed"));
    });
}
