//! What `--capture` does to the file that it is given, and to those beside it.

use std::fs;
use std::os::unix::fs::{MetadataExt, lchown, symlink};

use rustix::process::Signal;
use serde_json::Value;

use crate::node::{Host, stop};
use crate::process::{assert_fails, run, wait_until};
use crate::sandbox::{Need, sandboxed};

const ETHERNET_CAPTURE: &[u8] = include_bytes!("../../pcaps/tap/ipv4.pcap");

fn read(path: &str) -> Vec<u8> {
    fs::read(path).unwrap()
}

fn names() -> Vec<String> {
    run("ls /run/logs").lines().map(String::from).collect()
}

/// Runs a driver once, and returns what it has left in the file.
fn record(host: Host, path: &str) -> Vec<u8> {
    stop(host.up(&format!("--capture {path}")));
    read(path)
}

/// How many records a file has, which must be whole.
fn records(path: &str) -> u64 {
    let summary = run(&format!("ipoib replay {path} -o /dev/null --json"));
    let summary: Value = serde_json::from_str(&summary).unwrap();
    assert!(summary["cut_off"] == false && summary["damage"].is_null(), "{summary}");
    summary["read"].as_u64().unwrap()
}

fn assert_refused(path: &str, words: &str) {
    assert_fails(&format!("ipoib up --device soft --capture {path}"), 1, &[path, words]);
}

#[test]
fn the_files_of_a_running_driver_are_refused_to_another_and_to_replay() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        fs::write("/run/in", ETHERNET_CAPTURE).unwrap();
        run("mkfifo /run/pipe");
        symlink("trace", "/run/link").unwrap();
        let driver = a.up("--capture /run/trace --pool-memory file:/run/pool");
        let _peer = b.up("--capture /run/pipe");
        for path in ["/run/trace", "/run/link", "/run/pool", "/run/pipe"] {
            assert_refused(path, "in use");
            assert_fails(&format!("ipoib replay /run/in -o {path}"), 1, &["in use"]);
        }
        a.ping(b.ipv4(), "");
        let log = stop(driver);
        assert!(log.contains(&format!(" {} packets recorded", records("/run/trace"))), "{log}");
    });
}

#[test]
fn any_number_of_drivers_may_record_to_dev_null() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        let drivers = [a, b].map(|host| host.up("--capture /dev/null"));
        a.ping(b.ipv4(), "");
        assert!(drivers.map(stop).iter().all(|log| log.contains("recorded, 0 missed")));
    });
}

#[test]
fn the_recording_of_a_crashed_run_is_kept_with_its_mode() {
    sandboxed(&[], || {
        let a = Host::new(1);
        let mut driver = a.up("--capture /run/trace");
        wait_until("the join is recorded", || a.status()["capture"]["written"] != 0);
        driver.signal(Signal::KILL);
        driver.wait();
        run("chmod 640 /run/trace");
        let crashed = read("/run/trace");
        assert!(record(a, "/run/trace") != crashed && read("/run/trace.1") == crashed);
        assert_eq!(fs::metadata("/run/trace").unwrap().mode() & 0o777, 0o640);
    });
}

#[test]
fn five_numbered_names_are_used_and_other_files_under_them_stay() {
    sandboxed(&[], || {
        let [a, b] = [1, 2].map(Host::new);
        fs::create_dir("/run/logs").unwrap();
        fs::write("/run/logs/t", ETHERNET_CAPTURE).unwrap();
        fs::write("/run/logs/t.3", "notes").unwrap();
        let other = b.up("--capture /run/logs/t.4");
        let runs = [(); 4].map(|()| record(a, "/run/logs/t"));
        assert_eq!(names(), ["t", "t.1", "t.2", "t.3", "t.4", "t.5"]);
        let kept = [1, 2, 3, 5].map(|number| read(&format!("/run/logs/t.{number}")));
        assert!(kept == [ETHERNET_CAPTURE, &runs[2], b"notes", &runs[1]]);
        let log = stop(other);
        assert!(log.contains(&format!(" {} packets recorded", records("/run/logs/t.4"))), "{log}");
    });
}

#[test]
fn a_start_that_fails_changes_no_file() {
    sandboxed(&[], || {
        fs::create_dir("/run/logs").unwrap();
        let earlier = record(Host::new(1), "/run/logs/t");
        let line = "env IPOIB_SOFT_FAULT=no_read ipoib up --device soft --capture /run/logs/t";
        assert_fails(line, 1, &["cannot read"]);
        assert!(names() == ["t"] && read("/run/logs/t") == earlier);
    });
}

#[test]
fn a_recording_that_cannot_be_moved_goes_on_after_its_last_whole_record() {
    sandboxed(&[], || {
        let a = Host::new(1);
        let earlier = record(a, "/run/trace");
        let before = records("/run/trace");
        fs::write("/run/trace", [&earlier, &earlier[24..60]].concat()).unwrap();
        // As a container is given one file.
        run("mount --bind /run/trace /run/trace");
        let log = stop(a.up("--capture /run/trace"));
        assert!(log.contains("warning: cannot move the earlier /run/trace aside"), "{log}");
        assert!(read("/run/trace").starts_with(&earlier));
        assert!(log.contains(&format!(" {} packets", records("/run/trace") - before)), "{log}");
    });
}

#[test]
fn a_file_that_is_no_capture_is_refused() {
    sandboxed(&[], || {
        fs::write("/run/notes", "precious").unwrap();
        assert_refused("/run/notes", "something other than a capture");
        assert_eq!(read("/run/notes"), b"precious");
    });
}

#[test]
fn a_link_is_followed_unless_another_user_has_aimed_it_at_our_files() {
    sandboxed(&[Need::Root], || {
        let a = Host::new(1);
        fs::create_dir("/run/logs").unwrap();
        fs::write("/run/in", ETHERNET_CAPTURE).unwrap();
        symlink("logs/t", "/run/planted").unwrap();
        lchown("/run/planted", Some(65534), None).unwrap();
        symlink("planted", "/run/ours").unwrap();
        for path in ["/run/planted", "/run/ours"] {
            assert_refused(path, "symbolic link that user 65534 made");
            assert_fails(&format!("ipoib replay /run/in -o {path}"), 1, &["symbolic link"]);
        }
        assert_eq!(names(), [""; 0]);

        lchown("/run/planted", Some(0), None).unwrap();
        let runs = [(); 2].map(|()| record(a, "/run/ours"));
        assert!([read("/run/logs/t.1"), read("/run/logs/t")] == runs);

        // As with sudo: the link and the file are one user's, and stay so.
        run("chown --no-dereference 65534 /run/planted /run/logs/t");
        record(a, "/run/planted");
        run("ipoib replay /run/in -o /run/planted");
        assert_eq!(fs::metadata("/run/logs/t").unwrap().uid(), 65534);
    });
}

#[test]
fn a_block_device_is_refused() {
    sandboxed(&[Need::Root], || {
        // No driver has major number 0.
        run("mknod /run/disk b 0 1");
        assert_refused("/run/disk", "block device");
    });
}

#[test]
fn the_limit_on_file_size_stops_only_the_capture() {
    sandboxed(&[Need::Program("prlimit")], || {
        let [a, b] = [1, 2].map(Host::new);
        let _peer = b.up("");
        let driver = a.up("--capture /run/trace");
        a.ping(b.ipv4(), "");
        run(&format!("prlimit --pid {} --fsize=20000", driver.pid()));
        a.ping(b.ipv4(), "-s 30000");
        wait_until("the capture has stopped", || a.status()["capture"]["missed"] != 0);
        a.ping(b.ipv4(), "");
        assert!(stop(driver).contains("the capture has stopped"));
    });
}
