//! What a new port is put through: the conformance suite, traffic, and each hook left out in turn.

use alloc::string::ToString;
use core::fmt::Arguments;

use ipoib_netstack::{Error, ErrorKind, conformance};

use super::boards;
use super::cache::Upkeep;
use super::memory::DmaMemory;
use super::nic::Nic;
use super::subnet::Subnet;

/// The suite asks for more than the smallest link does.
static DMA: DmaMemory<{ 2 * 132 * 1024 }> = DmaMemory::new();

fn check(upkeep: Upkeep) -> conformance::Report {
    let subnet = Subnet::new();
    // This adapter has finished when a call returns, so there is nothing to wait for.
    conformance::run(|| Ok(boards::behind_cache(Nic::new(DMA.take()?, &subnet, 0), upkeep)), || {})
}

fn failure(cause: &'static str) -> Error {
    Error::new(ErrorKind::Other, cause, "see the lines above")
}

/// `booted` is called last of all that allocates, before the traffic.
pub fn run(mut say: impl FnMut(Arguments<'_>), booted: impl FnOnce()) -> Result<(), Error> {
    let report = check(Upkeep::Complete);
    say(format_args!("{report}"));
    if !report.passed() {
        return Err(failure("the adapter does not conform"));
    }
    for hook in ["before_send", "before_receive", "after_receive"] {
        let upkeep = Upkeep::Without(hook);
        let error = boards::run(upkeep, || {}).err().map(|it| it.to_string()).unwrap_or_default();
        say(format_args!("Without {hook}: {error}"));
        if !error.contains(hook) || !check(upkeep).to_string().contains(hook) {
            return Err(failure("the link or the suite did not name that hook"));
        }
    }
    let counters = boards::run(Upkeep::Complete, booted)?;
    say(format_args!(
        "\nWith all hooks, {} full-sized datagrams came back intact. The client sent {} packets and \
         received {}.",
        boards::ECHOES,
        counters.sent_packets,
        counters.received_packets
    ));
    Ok(())
}
