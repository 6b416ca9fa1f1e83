//! Ways to make a software adapter misbehave.

use std::str::FromStr;

use ipoib_netstack::adapter::WorkError;

use crate::{Error, ErrorKind};

/// Where the device finds the pools. It is never where the CPU does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Addressing {
    /// At addresses that use all 64 bits.
    #[default]
    Wide,
    /// Below 4 GiB, the most that the device can reach.
    Bits32,
    /// Behind an IOMMU, which scatters the pools over its address space in any order, aligned to
    /// no more than 64 bytes, with nothing mapped between them.
    ScatteredIommu,
}

/// A completion that no working adapter reports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Impossible {
    /// Each completion is followed by one whose id was never posted.
    UnknownId,
    /// Each completion is reported twice.
    Repeated,
    /// Each receive claims to be longer than its buffer.
    Length,
}

/// One adapter's faults and limits. The default is a healthy adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Faults {
    /// Sends fail with a protection error. Receives and inline sends work.
    pub no_read: bool,
    /// Receives fail with a protection error.
    pub no_write: bool,
    /// Sends succeed, but carry garbage. Inline sends work.
    pub stale_reads: bool,
    /// Receives succeed, but the buffer does not change.
    pub lost_writes: bool,
    /// The completion queue holds garbage.
    pub impossible_completions: Option<Impossible>,
    /// Polling fails.
    pub negative_poll: bool,
    /// Registration fails.
    pub cannot_register: bool,
    /// Takes effect at registration.
    pub addressing: Addressing,
    /// The device drops the upper 32 bits of each address, wherever the pools are.
    pub truncated_addresses: bool,
    /// The IOMMU has no mapping for this 4 KiB page of either pool.
    pub unmapped_page: Option<usize>,
    /// Fails one send, which stops its queue's sending.
    pub fail_next_send: Option<WorkError>,
    /// Fails one receive, which stops its queue pair.
    pub fail_next_receive: Option<WorkError>,
    /// The most queue pairs that may be open.
    pub max_queues: Option<usize>,
    /// The most address handles that may exist.
    pub max_addresses: Option<usize>,
    /// The most groups that may be attached.
    pub max_groups: Option<usize>,
    /// The deepest that a new send queue is, whatever was asked for.
    pub max_send_depth: Option<u32>,
    /// The adapter takes no inline sends.
    pub no_inline: bool,
    /// A datagram that finds no posted receive is dropped, as on hardware, instead of waiting.
    pub overruns: bool,
}

type Switch = fn(&mut Faults);

const NAMED: [(&str, Switch); 12] = [
    ("no_read", |faults| faults.no_read = true),
    ("no_write", |faults| faults.no_write = true),
    ("stale_reads", |faults| faults.stale_reads = true),
    ("lost_writes", |faults| faults.lost_writes = true),
    ("impossible_completions", |faults| {
        faults.impossible_completions = Some(Impossible::UnknownId);
    }),
    ("negative_poll", |faults| faults.negative_poll = true),
    ("cannot_register", |faults| faults.cannot_register = true),
    ("truncated_addresses", |faults| faults.truncated_addresses = true),
    ("no_inline", |faults| faults.no_inline = true),
    ("overruns", |faults| faults.overruns = true),
    ("address_limit_32", |faults| faults.addressing = Addressing::Bits32),
    ("scattered_iommu", |faults| faults.addressing = Addressing::ScatteredIommu),
];

/// Names joined by commas, such as `no_read,no_inline`.
impl FromStr for Faults {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut faults = Self::default();
        for word in text.split(',').map(str::trim).filter(|word| !word.is_empty()) {
            let (_, switch) = NAMED.iter().find(|(name, _)| *name == word).ok_or_else(|| {
                Error::new(
                    ErrorKind::InvalidInput,
                    format!("`{word}` is not a fault of the software adapter"),
                    format!("expected any of {}", NAMED.map(|(name, _)| name).join(", ")),
                )
            })?;
            switch(&mut faults);
        }
        Ok(faults)
    }
}
