//! A start after a crash or a stop: what is remembered, and what is left alone.

use std::fs;
use std::path::PathBuf;

use rustix::process::Signal;

use crate::node::{Host, stop};
use crate::process::{Background, assert_fails, run, succeeds, wait_until};
use crate::sandbox::sandboxed;

/// The hints of the driver that was started first.
fn hints() -> PathBuf {
    let files = fs::read_dir("/run/ipoib").unwrap().map(|entry| entry.unwrap().path());
    files.min_by_key(|path| path.metadata().unwrap().created().ok()).unwrap()
}

fn crash(mut driver: Background) {
    driver.signal(Signal::KILL);
    driver.wait();
}

#[test]
fn peers_find_a_silent_guest_without_asking_and_one_that_has_left_is_not_announced() {
    sandboxed(&[], || {
        let [host, guest, leaver, peer] = [1, 2, 3, 4].map(Host::new);
        host.add_bridge();
        [guest, leaver].into_iter().for_each(|guest| host.plug_in(guest));
        let mut driver = host.up_bare("--bridge br0");
        let (file, _peer) = (hints(), peer.up(""));
        peer.never_doubt_neighbours("ib0");
        guest.never_doubt_neighbours("eth0");
        let addresses = [guest.ipv4().into(), guest.ipv6().into(), leaver.addresses()[0]];
        addresses.iter().for_each(|&address| peer.ping(address, ""));
        let has =
            |address: &_| fs::read_to_string(&file).unwrap().contains(&format!("\"{address}\""));
        wait_until("they are written down", || addresses.iter().all(has));
        leaver.run("ip link delete eth0");
        // Not the entry's state, which changes with time.
        let leavers_mac =
            || peer.run("ip neighbour show 192.0.2.3").split(' ').nth(4).unwrap().to_owned();
        let stale = leavers_mac();

        for options in ["--bridge br0 --persist"; 2] {
            crash(driver);
            driver = host.up_bare(options);
            guest.addresses().into_iter().for_each(|address| peer.wait_to_reach(address));
        }
        assert_eq!(leavers_mac(), stale);
        wait_until("it is forgotten", || !has(&addresses[2]));
    });
}

#[test]
fn what_others_set_on_a_persistent_interface_stays_and_what_is_no_longer_given_goes() {
    sandboxed(&[], || {
        let host = Host::new(1);
        for (end, number) in [(crash as fn(Background), 2), (|driver| drop(stop(driver)), 3)] {
            let driver = host.up_bare("--persist --address 192.0.2.1/24");
            let is_noted = || fs::read_to_string(hints()).unwrap().contains("192.0.2.1/24");
            wait_until("it is written down", is_noted);
            host.run(&format!("ip link set ib0 address 02:11:22:33:44:0{number} mtu 150{number}"));
            host.run(&format!("ip address add 198.51.100.{number}/24 dev ib0"));
            host.run("ip route replace 203.0.113.0/24 via 198.51.100.1");
            end(driver);

            let driver = host.up_bare("--persist --address 192.0.2.9/24");
            let shown = host.run("ip address show ib0") + &host.run("ip route");
            for text in ["mtu 150N", "44:0N", "198.51.100.N/", "192.0.2.9/", "203.0.113.0/24"] {
                assert!(shown.contains(&text.replace('N', &number.to_string())), "{text}: {shown}");
            }
            assert!(!shown.contains("192.0.2.1/"), "{shown}");
            assert!(stop(driver).contains(&format!(" as 02:11:22:33:44:0{number}")));
        }
    });
}

#[test]
fn hints_that_are_damaged_later_or_unwritable_never_stop_a_start() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        stop(host.up("--persist"));
        let (file, _peer) = (hints(), peer.up(""));
        let text = fs::read_to_string(&file).unwrap();
        assert!(text.starts_with(r#"{"version":1,"#), "{text}");
        let later = text.replace(r#""version":1"#, r#""version":2"#);
        for content in ["", "\0\0\0", "[]", &text[..text.len() / 2], &later, &text.repeat(2)] {
            fs::write(&file, content).unwrap();
            let driver = host.up("--persist");
            peer.wait_to_reach(host.ipv4());
            assert!(!stop(driver).contains("warning"), "{content}");
        }
        run("chmod 777 /run/ipoib");
        assert!(stop(host.up("--persist")).contains("cannot keep hints"));
    });
}

#[test]
fn under_a_service_manager_a_bridge_is_waited_for_and_a_failed_start_has_its_own_status() {
    sandboxed(&[], || {
        run("ip link set lo up");
        let _manager = std::os::unix::net::UnixDatagram::bind("/run/notify").unwrap();
        let up =
            "env NOTIFY_SOCKET=/run/notify IPOIB_FAILED_START_STATUS=78 ipoib up --device soft";
        for options in ["--bridge lo", "--capture /run/no/file", "--user no-such-user", "lo"] {
            assert_fails(&format!("{up} {options}"), 78, &[]);
        }
        let line = format!("{up} --bridge br0 --metrics 198.51.100.1:9617");
        let driver = Background::start(crate::process::command(&line));
        wait_until("it says so", || driver.log().contains("is waiting: there is no bridge br0"));
        assert!(!succeeds("ip link show ib0"));
        run("ip link add br0 up type bridge");
        run("ipoib status --wait 40s");
        run("ip address add 198.51.100.1/24 dev br0");
        std::net::TcpStream::connect("198.51.100.1:9617").unwrap();
    });
}

#[test]
fn a_gateway_is_found_again_with_no_hints() {
    sandboxed(&[], || {
        let [host, gateway] = [1, 2].map(Host::new);
        let (driver, _gateway) = (host.up("--persist"), gateway.up(""));
        gateway.within(|| fs::write("/proc/sys/net/ipv4/conf/all/arp_ignore", "1").unwrap());
        gateway.run("ip address add 203.0.113.1/32 dev lo");
        host.run("ip route add 203.0.113.0/24 via 192.0.2.2");
        host.ping([203, 0, 113, 1], "");
        // It is then not flushed with the carrier, as a bond's is not.
        host.run("ip neighbour change 192.0.2.2 dev ib0 nud permanent");
        gateway.never_doubt_neighbours("ib0");
        wait_until("its announcements are over", || {
            let heard = || host.status()["counters"]["received_packets"].clone();
            let before = heard();
            std::thread::sleep(std::time::Duration::from_millis(1500));
            heard() == before
        });
        crash(driver);
        run("rm -r /run/ipoib");
        let _driver = host.up("--persist");
        host.wait_to_reach([203, 0, 113, 1]);
    });
}
