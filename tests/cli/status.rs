//! `ipoib status`.

use std::io::Write;
use std::iter::repeat;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use rustix::thread::{Uid, set_thread_res_uid};
use serde_json::json;

use crate::node::{Host, stop};
use crate::process::{assert_fails, run};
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
        assert_fails("ipoib status", 1, &["no interface ib0", "ipoib up"]);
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
