//! `--vhost-user`, with guests that misbehave. `tests/vms` has real ones.
#![cfg(feature = "vhost-user")]

mod neighbours;
mod vm;

use std::net::UdpSocket;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{fs, thread};

use etherparse::{PacketBuilder, SlicedPacket, TransportSlice};
use rustix::process::Signal;
use serde_json::json;

use self::vm::Vm;
use crate::host::metrics;
use crate::node::{Host, stop};
use crate::process::{Background, PATIENCE, assert_fails, wait_until};
use crate::sandbox::sandboxed;

const SOCKETS: &str = "--vhost-user /run/vm11 --vhost-user /run/vm12";

impl Vm {
    fn mac(&self) -> [u8; 6] {
        [0x52, 0x54, 0, 0, 0, self.number]
    }

    fn ip(&self) -> [u8; 4] {
        [192, 0, 2, self.number]
    }

    /// RFC 826.
    fn arp(&self, source: [u8; 6], operation: u8, (mac, ip): (&[u8], &[u8])) -> Vec<u8> {
        let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, operation];
        [mac, &source, &header, &source, &self.ip(), mac, ip].concat()
    }

    /// A question that nobody answers.
    fn broadcast_from(&self, source: [u8; 6]) -> Vec<u8> {
        self.arp(source, 1, (&[0xff; 6], &[192, 0, 2, 99]))
    }

    /// Answers ARP until a frame comes that `pick` takes. `None` once there are no more.
    fn find<T>(&mut self, pick: impl Fn(&[u8]) -> Option<T>) -> Option<T> {
        while let Some(frame) = self.receive() {
            if frame[12..14] == [8, 6] && frame[21] == 1 && frame[38..42] == self.ip() {
                self.send(&self.arp(self.mac(), 2, (&frame[22..28], &frame[28..32])));
            } else if let Some(found) = pick(&frame) {
                return Some(found);
            }
        }
        None
    }

    fn wait_for<T>(
        &mut self,
        mut ask: impl FnMut(&mut Self),
        pick: impl Fn(&[u8]) -> Option<T>,
    ) -> T {
        let mut found = None;
        wait_until("the guest gets its frame", || {
            found = self.find(&pick);
            found.is_some() || (ask(self), false).1
        });
        found.unwrap()
    }

    fn resolve(&mut self, ip: [u8; 4]) -> [u8; 6] {
        let question = self.arp(self.mac(), 1, (&[0xff; 6], &ip));
        self.wait_for(
            |vm| vm.send(&question),
            |it| (it[21] == 2 && it[28..32] == ip).then(|| it[22..28].try_into().unwrap()),
        )
    }

    fn datagram(&self, (mac, ip): ([u8; 6], [u8; 4]), port: u16, data: &[u8]) -> Vec<u8> {
        let (builder, mut frame) = (PacketBuilder::ethernet2(self.mac(), mac), Vec::new());
        builder.ipv4(self.ip(), ip, 64).udp(7, port).write(&mut frame, data).unwrap();
        frame
    }

    /// A datagram each way, whose checksum is whole.
    fn talks_to(&mut self, host: Host) {
        let (ip, data) = (host.ipv4().octets(), [self.number; 1500]);
        let socket = host.within(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        let to = (self.resolve(ip), ip);
        self.send(&self.datagram(to, socket.local_addr().unwrap().port(), &data));
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut received = [0; 2000];
        let (len, sender) = socket.recv_from(&mut received).unwrap();
        assert_eq!(received[..len], data);
        socket.send_to(b"answer", sender).unwrap();
        let own = self.ip();
        let is_sound = |frame: &[u8]| match SlicedPacket::from_ethernet(frame).ok()?.transport? {
            TransportSlice::Udp(udp) if udp.payload() == b"answer" => Some(
                udp.to_header().calc_checksum_ipv4_raw(ip, own, b"answer") == Ok(udp.checksum()),
            ),
            _ => None,
        };
        assert!(self.wait_for(|_| {}, is_sound));
    }
}

#[test]
fn guests_reach_the_host_a_peer_and_each_other_in_every_mode() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _peer = peer.up("");
        for mode in ["", "--threads 3", "--busy-poll 1ms --no-offload"] {
            let driver = host.up(&format!("{SOCKETS} {mode}"));
            let (mut one, mut other) = (Vm::start(11), Vm::start(12));
            for to in [host, peer] {
                one.talks_to(to);
                other.talks_to(to);
            }
            let frame = one.datagram((other.mac(), other.ip()), 7, b"hello");
            one.send(&frame);
            other.wait_for(|_| {}, |it| (it == frame).then_some(()));
            // Neither sees what is for the other, or for the host.
            peer.ping(host.ipv4(), "");
            other.talks_to(peer);
            assert_eq!(one.find(|it| (it[0] & 1 == 0 && it[12..14] == [8, 0]).then_some(())), None);
            stop(driver);
            assert!(!fs::exists(Vm::socket(11)).unwrap());
        }
    });
}

#[test]
fn a_broken_guest_is_cut_off_and_counted_and_the_other_goes_on() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (driver, _peer) =
            (host.up(&format!("{SOCKETS} --metrics 127.0.0.1:9617")), peer.up(""));
        let mut sound = Vm::start(12);
        let shrink = |vm: &mut Vm| (vm.memory.set_len(0).unwrap(), vm.kick()).1;
        let faults: [(fn(&mut Vm), _); 2] = [(Vm::send_a_loop, "loops"), (shrink, "has shrunk")];
        for (count, (fault, cause)) in (1..).zip(faults) {
            let mut broken = Vm::start(11);
            broken.talks_to(peer);
            fault(&mut broken);
            wait_until("it is cut off", || !broken.is_connected());
            let status = &host.status()["vhost_user"][0];
            assert_eq!([&status["state"], &status["faults"]], [&json!("waiting"), &json!(count)]);
            assert!(status["last_fault"].as_str().unwrap().contains(cause), "{status}");
            wait_until("it is logged", || driver.log().contains(cause));
            sound.talks_to(peer);
        }
        let page = metrics(host);
        assert!(
            page.contains(
                "ipoib_vhost_user_faults_total{interface=\"ib0\",socket=\"/run/vm11\"} 2"
            ),
            "{page}"
        );
    });
}

#[test]
fn a_guest_that_floods_forges_and_never_reads_harms_only_itself() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let _drivers = (host.up(SOCKETS), peer.up(""));
        let (mut rogue, mut sound, is_over) =
            (Vm::start(11), Vm::start(12), AtomicBool::new(false));
        let victims = [host, peer].map(|it| rogue.resolve(it.ipv4().octets()));
        sound.talks_to(host);
        let invented = (0..200).map(|number| [2, 0, 0, 0, 1, number]);
        for mac in victims.into_iter().chain([sound.mac()]).chain(invented) {
            rogue.send(&rogue.broadcast_from(mac));
        }
        wait_until("its MACs are refused", || host.dropped("station_limit") == 200 - 31);
        assert_eq!(host.dropped("bad_source"), 3);

        let sink = peer.within(|| UdpSocket::bind("0.0.0.0:9").unwrap());
        let flood = rogue.datagram((victims[1], peer.ipv4().octets()), 9, &[0; 1400]);
        peer.run("ip neighbour flush all");
        rogue.talks_to(peer);
        thread::scope(|scope| {
            let start = std::time::Instant::now();
            let (is_over, rogue) = (&is_over, &mut rogue);
            scope.spawn(move || {
                while !is_over.load(Relaxed) && start.elapsed() < PATIENCE {
                    rogue.send(&flood);
                }
            });
            wait_until("its ring is full", || {
                (0..100).for_each(|_| _ = sink.send_to(b"unread", "192.0.2.11:7").unwrap());
                host.dropped("guest_busy") > 0
            });
            sound.talks_to(host);
            sound.resolve(peer.ipv4().octets());
            host.ping(peer.ipv4(), "-w 30");
            is_over.store(true, Relaxed);
        });
    });
}

#[test]
fn a_silent_guest_is_reached_after_a_takeover_and_after_a_crash() {
    sandboxed(&[], || {
        let [host, peer] = [1, 2].map(Host::new);
        let (mut driver, _peer, mut vm) = (host.up(SOCKETS), peer.up(""), Vm::start(11));
        vm.talks_to(peer);
        peer.never_doubt_neighbours("ib0");
        let socket = peer.within(|| UdpSocket::bind("0.0.0.0:0").unwrap());
        let is_reached = |vm: &mut Vm, text: &[u8]| {
            vm.reconnect();
            let send = |_: &mut Vm| _ = socket.send_to(text, "192.0.2.11:7").unwrap();
            vm.wait_for(send, |frame| frame.ends_with(text).then_some(()));
        };

        assert_fails(
            &host.here(&format!("ipoib up --takeover {SOCKETS} --vhost-user /run/no/such")),
            1,
            &["cannot listen"],
        );
        assert!(vm.is_connected());
        let mut successor = Background::start(host.command("ipoib up --takeover"));
        assert!(driver.wait().success());
        wait_until("the successor answers", || host.status()["pid"] == successor.pid());
        is_reached(&mut vm, b"after the takeover");

        wait_until("the hints have the guest", || {
            let hints = fs::read_dir("/run/ipoib").unwrap().flatten();
            hints
                .filter_map(|it| fs::read_to_string(it.path()).ok())
                .any(|it| it.contains("192.0.2.11"))
        });
        successor.signal(Signal::KILL);
        successor.wait();
        let _driver = host.up(SOCKETS);
        is_reached(&mut vm, b"after the crash");
    });
}

#[test]
fn an_idle_guest_costs_no_wake_up() {
    sandboxed(&[], || {
        let host = Host::new(1);
        let (driver, mut vm) = (host.up(SOCKETS), Vm::start(11));
        vm.talks_to(host);
        let switches = || -> u64 {
            let tasks = fs::read_dir(format!("/proc/{}/task", driver.pid())).unwrap().flatten();
            let texts = tasks.map(|it| fs::read_to_string(it.path().join("status")).unwrap());
            let ours = texts.filter(|it| {
                it.contains("vhost-user") || it.contains(&format!("\nPid:\t{}\n", driver.pid()))
            });
            ours.map(|it| {
                it.split("voluntary_ctxt_switches:")
                    .nth(1)
                    .unwrap()
                    .split_whitespace()
                    .next()
                    .unwrap()
                    .parse::<u64>()
                    .unwrap()
            })
            .sum()
        };
        // The link has timers of its own, but seconds apart.
        wait_until("a quarter of a second passes with no wake-up", || {
            let before = switches();
            thread::sleep(std::time::Duration::from_millis(250));
            let stat = fs::read_to_string(format!("/proc/{}/stat", driver.pid())).unwrap();
            switches() == before && stat.contains(") S ")
        });
        vm.talks_to(host);
    });
}

#[test]
fn the_socket_is_private_and_displaces_nothing() {
    sandboxed(&[], || {
        let [host, other] = [1, 2].map(Host::new);
        let mode = || fs::metadata(Vm::socket(11)).unwrap().mode() & 0o777;
        let driver = host.up(SOCKETS);
        assert_eq!(mode(), 0o600);
        fs::write("/run/file", "mine").unwrap();
        for (options, code, words) in [
            ("/run/vm11", 1, "another program listens"),
            ("/run/file", 1, "is not a socket"),
            ("/run/a --vhost-user /run/./a", 2, "twice"),
            ("/run/a --vhost-user-group no-such", 1, "there is no group"),
            (&format!("/run/{}", "a".repeat(91)), 2, "cannot name a socket"),
        ] {
            assert_fails(
                &other.here(&format!("ipoib up --device soft --vhost-user {options}")),
                code,
                &[words],
            );
        }
        assert_eq!(host.status()["vhost_user"][0]["faults"], 0);
        stop(driver);
        let _driver = host.up(&format!("{SOCKETS} --vhost-user-group root"));
        assert_eq!(mode(), 0o660);
    });
}
