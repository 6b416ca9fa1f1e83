//! `ipoib status`.

use std::io::Write;
use std::iter::repeat;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::process::Signal;
use rustix::thread::{Uid, set_thread_res_uid};
use serde_json::{Value, json};

use crate::node::{Host, stop};
use crate::process::{Background, assert_fails, command, run, wait_until};
use crate::sandbox::{AS_NOBODY, Need, sandboxed};

#[test]
fn each_namespace_sees_its_own_driver_and_its_peers() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let drivers = [a.up(""), b.up("")];
        a.ping(b.ipv4(), "");
        let (status, other) = (a.status(), b.status());
        assert_eq!([&status["pid"], &other["pid"]], drivers.each_ref().map(|it| it.pid()));
        assert_eq!((&status["state"], &status["reason"]), (&json!("up"), &json!(null)));
        assert_eq!(status["mac"], a.link()["address"]);
        assert_eq!(status["port"]["guid"], "0x0002c90300000001");
        let peer = &status["peers"][0];
        assert_eq!(peer["gid"], "fe80::2:c903:0:2");
        assert_eq!(
            (&peer["lid"], &peer["qpn"]),
            (&other["port"]["lid"], &other["stations"][0]["qpn"])
        );

        let table = a.run("ipoib status");
        assert!(table.starts_with("ib0: up\n"), "{table}");
        for text in
            ["192.0.2.1/24", "fe80::2:c903:0:2", "ff12:401b:ffff::ffff:ffff", "sent_packets"]
        {
            assert!(table.contains(text), "no {text} in\n{table}");
        }
        assert_fails("ipoib status", 1, &["no ipoib driver", "ipoib up"]);
        assert_fails("ipoib status ib0", 1, &["no interface ib0", "ipoib up"]);
        assert_fails("ipoib status lo", 1, &["no ipoib driver"]);
    });
}

#[test]
fn a_container_that_cannot_see_the_drivers_process_gets_its_status() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let _driver = host.up("");
        assert!(host.run("unshare --pid --fork ipoib status").starts_with("ib0: up"));
    });
}

fn socket_address(host: Host) -> SocketAddr {
    let names = host.link()["altnames"].take();
    assert_eq!(names.as_array().unwrap().len(), 1);
    SocketAddr::from_abstract_name(names[0].as_str().unwrap()).unwrap()
}

#[test]
fn clients_that_never_read_hold_up_neither_traffic_nor_other_clients() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let _drivers = [a.up(""), b.up("")];
        let address = socket_address(a);
        let clients: Vec<_> =
            a.within(|| (0..100).map(|_| UnixStream::connect_addr(&address).unwrap()).collect());
        for mut client in &clients {
            // The driver may have closed the connection already.
            let _ = client.write(b"stop\n");
        }
        a.ping(b.ipv4(), "");
        assert_eq!(a.status()["state"], "up");
    });
}

#[test]
fn an_answer_that_breaks_off_is_asked_for_again_and_the_version_is_not_blamed() {
    sandboxed(&[], || {
        run("ip link add ib0 type veth");
        run("ip link property add dev ib0 altname ipoib-status-0-1");
        let address = SocketAddr::from_abstract_name("ipoib-status-0-1").unwrap();
        let listener = UnixListener::bind_addr(&address).unwrap();
        let answers = ["", r#"{"state": "#, r#"{"state": "up"}"#].into_iter().chain(repeat("{"));
        std::thread::spawn(move || {
            for (client, answer) in listener.incoming().zip(answers) {
                client.unwrap().write_all(answer.as_bytes()).unwrap();
            }
        });
        assert_eq!(run("ipoib status --json"), "{\n  \"state\": \"up\"\n}\n");
        assert_fails("ipoib status", 1, &["breaks off its answer"]);
    });
}

#[test]
fn another_user_may_read_the_status_but_not_stand_in_for_the_driver() {
    sandboxed(&[Need::Root, Need::Program("setpriv")], || {
        let host = Host::new(1);
        let driver = host.up("--persist");
        assert!(run(&host.here(&format!("{AS_NOBODY} ipoib status"))).starts_with("ib0: up"));
        let address = socket_address(host);
        stop(driver);

        let _squatter = host.within(|| {
            let nobody = Uid::from_raw(65534);
            set_thread_res_uid(nobody, nobody, nobody).unwrap();
            UnixListener::bind_addr(&address).unwrap()
        });
        assert_fails(&host.here("ipoib status"), 1, &["no ipoib driver"]);
        let driver = host.up("--persist");
        assert_eq!(host.status()["pid"], driver.pid());
    });
}

fn start(name: &str, options: &str) -> Background {
    let driver = Background::start(command(&format!("ipoib up {name} --device soft {options}")));
    run(&format!("ipoib status {name} --wait 40s"));
    driver
}

fn json_of(line: &str) -> Value {
    serde_json::from_str(&run(line)).unwrap()
}

/// The first line of each driver's tables.
fn headlines() -> Vec<String> {
    let text = run("ipoib status");
    text.lines().filter(|line| line.starts_with(char::is_alphabetic)).map(Into::into).collect()
}

#[test]
fn with_no_name_every_driver_is_found_and_json_prefers_ib0() {
    sandboxed(&[], || {
        stop(start("gone", "--persist"));
        run("ip link add ib0 type veth");
        let _storage = start("storage", "");
        assert_eq!(headlines(), ["storage: up"]);
        assert_eq!(json_of("ipoib status --json")["interface"], "storage");

        let compute = start("compute", "");
        assert_eq!(headlines(), ["compute: up", "storage: up"]);
        let both = json_of("ipoib status --json");
        assert_eq!([&both[0]["interface"], &both[1]["interface"]], ["compute", "storage"]);

        run("ip link delete ib0");
        let _default = start("ib0", "");
        assert_eq!(headlines(), ["ib0: up", "compute: up", "storage: up"]);
        compute.signal(Signal::STOP);
        assert_eq!(json_of("ipoib status --json")["interface"], "ib0");
        assert_fails("ipoib status --wait 0", 1, &["the driver of compute does not answer"]);
    });
}

#[test]
fn a_wait_that_begins_before_the_driver_ends_when_the_first_packet_passes() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _peer = peer.up("");
        // First there is no interface, and then one that has no driver.
        for name in ["ib0", ""] {
            let line = format!("ipoib status {name} --wait 40s");
            let mut waiter = Background::start(host.command(&line));
            assert_fails(&host.here(&format!("ipoib status {name} --wait 200ms")), 1, &["no i"]);
            assert!(!waiter.has_ended());
            let up = "ipoib up --device soft --persist --address 192.0.2.1/24";
            let driver = Background::start(host.command(up));
            assert_eq!(waiter.wait().code(), Some(0));
            assert_eq!(host.link()["operstate"], "UP");
            host.ping(peer.ipv4(), "");
            assert!(waiter.log().starts_with("ib0: up\n"));
            stop(driver);
        }
    });
}

#[test]
fn a_health_check_fails_for_a_link_that_is_down_and_for_a_driver_that_is_stopped() {
    sandboxed(&[], || {
        let driver = start("ib0", "");
        run("ip link set ib0 down");
        wait_until("it is down", || json_of("ipoib status --json")["state"] == "down");
        assert_fails("ipoib status --wait 0", 1, &["ib0 is not up", "administratively down"]);
        run("ip link set ib0 up");
        run("ipoib status --wait 40s");
        assert_eq!(json_of("ipoib status ib0 --wait 0 --json")["state"], "up");

        driver.signal(Signal::STOP);
        // Without --wait it would be patient for 8 s, and `timeout` would give 124.
        assert_fails("timeout 7 ipoib status ib0 --wait 100ms", 1, &["does not answer"]);
        assert_fails("ipoib status --wait soon", 2, &["not a duration"]);
    });
}
