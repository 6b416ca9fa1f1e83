//! The one suite that every adapter passes, and the proof that it can fail.

use std::time::Duration;
use std::{env, thread};

use ipoib::soft::{Addressing, Fabric, Faults, Impossible, PortConfig, SharedPort};
use ipoib::{PoolMemory, Port, PortOptions};
use ipoib_netstack::conformance::{self, Report};

fn pause() {
    thread::sleep(Duration::from_millis(1));
}

fn run_locally(faults: Faults, send_delay_ms: u64) -> Report {
    let millis = smoltcp::time::Duration::from_millis;
    let fabric = Fabric::new(1);
    let first = fabric.add_port(PortConfig { faults, ..PortConfig::default() }).id();
    let open = || {
        let port = fabric.add_adapter(first);
        fabric.set_send_delay(port.id(), millis(send_delay_ms));
        Ok(port)
    };
    conformance::run(open, || _ = fabric.advance(millis(1)))
}

#[test]
fn the_local_adapter_conforms_however_it_addresses_memory_and_however_slow() {
    for addressing in [Addressing::Wide, Addressing::Bits32, Addressing::ScatteredIommu] {
        for delay in [0, 5] {
            let report = run_locally(Faults { addressing, ..Faults::default() }, delay);
            assert!(report.passed() && report.skipped() == 0, "{addressing:?}\n{report}");
        }
    }
}

#[test]
fn the_shared_adapter_conforms() {
    let directory = tempfile::tempdir().unwrap();
    let open = || SharedPort::open_in(directory.path(), "test", None, &PoolMemory::Heap);
    let report = conformance::run(open, pause);
    assert!(report.passed() && report.skipped() == 0, "{report}");
}

#[test]
fn optional_abilities_are_skipped() {
    let faults = Faults { max_queues: Some(1), no_inline: true, ..Faults::default() };
    let report = run_locally(Faults { max_send_depth: Some(1), ..faults }, 0);
    assert!(report.passed() && report.skipped() == 2, "{report}");
}

#[test]
fn a_faulty_adapter_fails() {
    let named = "no_read no_write stale_reads lost_writes negative_poll cannot_register truncated_addresses";
    let impossible = [Impossible::UnknownId, Impossible::Repeated, Impossible::Length]
        .map(|kind| Faults { impossible_completions: Some(kind), ..Faults::default() });
    let hole = Faults { unmapped_page: Some(3), ..Faults::default() };
    for faults in named.split(' ').map(|name| name.parse().unwrap()).chain(impossible).chain([hole])
    {
        assert!(!run_locally(faults, 0).passed(), "{faults:?}");
    }
}

#[test]
#[ignore = "needs InfiniBand ports, named in IPOIB_TEST_PORTS"]
fn named_ports_conform() {
    let names = env::var("IPOIB_TEST_PORTS").expect("set IPOIB_TEST_PORTS, such as to 'mlx5_0:1'");
    assert!(!names.trim().is_empty(), "IPOIB_TEST_PORTS names no port");
    for name in names.split_whitespace() {
        let open = || Port::open(&name.parse()?, &PortOptions::default());
        let report = conformance::run(open, pause);
        println!("{name}\n{report}");
        assert!(report.passed());
    }
}
