//! A host that runs short, or refuses something: one feature suffers, and the log says which.
#![allow(unsafe_code)]

use std::net::UdpSocket;

use libc::{BPF_ABS, BPF_JEQ, BPF_JGT, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
use rustix::process::Signal;

use crate::node::{Host, stop};
use crate::process::{Background, PATIENCE, run, succeeds, wait_until};
use crate::sandbox::{Need, sandboxed};
use crate::traffic::transfer;

/// Makes each `writev` of more than two parts fail with EINVAL, in this thread and its children.
fn refuse_merged_writes() {
    let step = |code: u32, k, jf| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    // In `struct seccomp_data`, the low half of the third argument.
    let count = if cfg!(target_endian = "little") { 32 } else { 36 };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_writev as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, count, 0),
        step(BPF_JMP | BPF_JGT | BPF_K, 2, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: the kernel copies the program, which outlives the call.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}

#[test]
fn a_kernel_that_refuses_merged_writes_gets_every_frame_plainly_and_one_warning() {
    sandboxed(&[], || {
        let [from, to] = [1, 2].map(Host::new);
        let _sender = from.up("");
        let receiver = to.within(|| {
            refuse_merged_writes();
            to.up("")
        });
        from.ping(to.ipv4(), "");
        let listener = to.within(|| UdpSocket::bind((to.ipv4(), 5000)).unwrap());
        listener.set_read_timeout(Some(PATIENCE)).unwrap();
        let socket = from.within(|| UdpSocket::bind((from.ipv4(), 0)).unwrap());
        let sent = || from.status()["counters"]["sent_packets"].as_u64().unwrap();
        let before = sent();

        receiver.signal(Signal::STOP);
        (0..100).for_each(|number| _ = socket.send_to(&[number; 99], (to.ipv4(), 5000)).unwrap());
        wait_until("all wait for the receiver", || sent() >= before + 100);
        receiver.signal(Signal::CONT);
        for number in 0..100 {
            let mut buffer = [0; 256];
            let len = listener.recv(&mut buffer).unwrap();
            assert_eq!(buffer[..len], [number; 99]);
        }
        to.addresses().into_iter().for_each(|address| transfer(from, to, address));

        assert_eq!(to.dropped("host_refused"), 0);
        assert_eq!(stop(receiver).matches("warning: the kernel refuses merged").count(), 1);
    });
}

#[test]
fn with_no_thread_to_spare_it_carries_traffic_and_names_each_loss() {
    sandboxed(&[Need::Root, Need::Program("prlimit")], || {
        let [a, b] = [1, 2].map(Host::new);
        let _peer = b.up("");
        let driver = Background::start(a.command(
            "prlimit --nproc=1 ipoib up --device soft --address 192.0.2.1/24 --user nobody \
             --metrics 127.0.0.1:9617 --capture /run/trace",
        ));
        wait_until("it answers", || succeeds(&b.here("ping -c 1 -W 1 192.0.2.1")));
        let log = stop(driver);
        for loss in ["log thread", "monitor thread", "status thread", "metrics thread", "capture"] {
            let is_named = |line: &str| line.starts_with("warning: ") && line.contains(loss);
            assert!(log.lines().any(is_named), "no {loss} in\n{log}");
        }
    });
}

#[test]
fn with_no_descriptor_to_spare_it_still_gives_its_status_and_catches_up_later() {
    sandboxed(&[Need::Program("prlimit")], || {
        let host = Host::new(1);
        let driver = host.up("");
        let is_open = |fd: &u32| succeeds(&format!("test -L /proc/{}/fd/{fd}", driver.pid()));
        let limit = |files| run(&format!("prlimit --pid {} --nofile={files}:", driver.pid()));
        // The descriptors that come and go lie above the lasting ones.
        wait_until("it runs out", || {
            limit((0..).find(|fd| !is_open(fd)).unwrap());
            host.status()["state"] == "up" && driver.log().contains("`ipoib status` have to wait")
        });
        host.run("ip address add 192.0.2.77/24 dev ib0");
        wait_until("the loss is named", || driver.log().contains("cannot watch the interface"));
        limit(1024);
        wait_until("it follows", || host.status()["addresses"].to_string().contains("192.0.2.77"));
    });
}
