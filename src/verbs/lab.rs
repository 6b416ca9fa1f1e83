//! Tests that need the lab's kernel. `tests/interop/adapters.sh` sets the scene for each, and runs it.

use std::time::{Duration, Instant};
use std::{fs, thread};

use ipoib_netstack::adapter::{Adapter, Management, QueueConfig};
use ipoib_netstack::internal::wire::mad::{Mad, MemberRecord, Method, Record, Status};
use ipoib_netstack::{Lid, QKey, Qpn, conformance};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::VerbsPort;
use super::device::Device;
use super::workshop::SPARES;
use crate::PoolMemory;

const PATIENCE: Duration = Duration::from_secs(60);

/// What the suite checks that RoCE does not have: LIDs, and a subnet administrator.
const NOT_ON_ROCE: [&str; 4] = [
    "a link's DMA probe passes",
    "the port is active, with addresses and a P_Key",
    "the subnet administrator gives paths",
    "multicast loops back while attached",
];

fn vib1() -> VerbsPort {
    VerbsPort::open("vib1", None, &PoolMemory::Heap).unwrap()
}

fn counter(name: &str) -> usize {
    let text = fs::read_to_string(format!("/run/lab/debug/vib/vib1/counters/{name}")).unwrap();
    text.trim().parse().unwrap()
}

/// Arms the port, and returns whether it asks for attention within `limit`.
fn wakes(port: &mut VerbsPort, limit: Duration) -> bool {
    port.arm();
    let limit = Timespec::try_from(limit).unwrap();
    poll(&mut [PollFd::new(port, PollFlags::IN)], Some(&limit)).unwrap() > 0
}

#[test]
#[ignore = "runs in the lab"]
fn soft_roce_conforms() {
    // `VerbsPort::open` would refuse an Ethernet port.
    let open =
        || VerbsPort::new("xroce0".into(), Device::open("xroce0").unwrap(), 1, &PoolMemory::Heap);
    let report = conformance::run(open, || thread::sleep(Duration::from_millis(1))).to_string();
    let is_exempt = |line: &&str| NOT_ON_ROCE.iter().any(|name| line.contains(name));
    let (exempt, others): (Vec<_>, Vec<_>) = report.lines().partition(is_exempt);
    NOT_ON_ROCE.iter().for_each(|name| println!("does not apply without a subnet manager: {name}"));
    others.iter().for_each(|line| println!("{line}"));
    assert_eq!(exempt.len(), NOT_ON_ROCE.len());
    assert!(others.iter().all(|line| line.starts_with("ok ")));
}

#[test]
#[ignore = "runs in the lab"]
fn guests_cost_the_adapter_one_command_a_turn() {
    let mut port = vib1();
    port.register(4096, 4096, 64, 64).unwrap();
    let mut config = QueueConfig::default();
    (config.qkey, config.send_depth) = (QKey::new(0x0b1b), 8);
    // Sleeps between turns as a link does, so a chore that wakes nobody fails the test.
    let settle = |port: &mut VerbsPort, queue_pairs, commands| {
        let end = counter("qp_commands") + commands;
        while counter("qp_commands") < end {
            assert!(wakes(port, PATIENCE));
            let before = counter("qp_commands");
            port.poll_event();
            assert!(counter("qp_commands") <= before + 1);
        }
        for _ in 0..3 {
            while port.poll_event().is_some() {}
        }
        assert!(!wakes(port, Duration::ZERO));
        assert_eq!((counter("live_qps"), counter("qp_commands")), (queue_pairs, end));
    };
    port.open_queue(&config).unwrap();
    settle(&mut port, 1, 0);
    let probe = port.open_queue(&config).unwrap();
    port.close_queue(probe);
    settle(&mut port, 1, 2);
    config.qpn_hint = Qpn::new(0x77);
    let first_guest = port.open_queue(&config).unwrap();
    settle(&mut port, 2 + SPARES, 4 * SPARES);

    let before = counter("qp_commands");
    let second_guest = port.open_queue(&config).unwrap();
    port.close_queue(first_guest);
    port.close_queue(second_guest);
    assert_eq!(counter("qp_commands"), before);
    settle(&mut port, 1 + SPARES, 4 + 2 * 2);
}

#[test]
#[ignore = "runs in the lab"]
fn the_kernel_remembers_a_request_for_as_long_as_a_link_waits() {
    let (mut port, nobody) = (vib1(), Lid::new(0x777));
    let record = Record::Member(MemberRecord::default());
    let request = Mad { method: Method::Get, status: Status::OK, transaction: 1, mask: 0, record };
    let sent = Instant::now();
    port.send_mad(nobody, &request.emit());
    // The kernel hands it back when it gives up. Its clock has coarse ticks.
    assert!(wakes(&mut port, PATIENCE));
    assert!(sent.elapsed() > Duration::from_millis(3900));
    assert!(!port.receive_mad(&mut [0; _]));
    assert!(!wakes(&mut port, Duration::ZERO));
}
