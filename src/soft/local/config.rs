//! The settings that a [`Fabric`](super::Fabric) takes, and the records that it gives back.

use ipoib_netstack::internal::wire::mad::{Mad, Status};
use ipoib_netstack::{Guid, Lid, Mtu, PKey, Rate};
use smoltcp::time::{Duration, Instant};

use crate::soft::faults::Faults;
use crate::soft::sa;

/// Names one adapter, and the port that it is on, in a [`Fabric`](super::Fabric)'s controls.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortId(pub(super) usize);

/// What a new port is like.
#[derive(Clone, Debug)]
pub struct PortConfig {
    /// By default it derives from the LID.
    pub guid: Option<Guid>,
    /// By default the next one that is free.
    pub lid: Option<Lid>,
    /// 4096 by default.
    pub mtu: Mtu,
    /// 100 Gb/s by default.
    pub rate: Rate,
    /// The P_Key table; full membership of the default partition by default.
    pub pkeys: Vec<PKey>,
    /// Whether a new queue pair gets its `qpn_hint`, or a free number after it.
    pub honours_qpn_hints: bool,
    /// What its adapters start with.
    pub faults: Faults,
}

impl Default for PortConfig {
    fn default() -> Self {
        Self {
            guid: None,
            lid: None,
            mtu: Mtu::BYTES_4096,
            rate: sa::PORT_RATE,
            pkeys: vec![PKey::DEFAULT],
            honours_qpn_hints: false,
            faults: Faults::default(),
        }
    }
}

/// What happens between ports. Chances are in percent; the default is a perfect fabric.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Impairments {
    /// The chance of losing a packet on its way to each port.
    pub loss: u8,
    /// The chance of losing a request to the subnet administrator, and again of losing its answer.
    pub mad_loss: u8,
    /// The chance of a packet or an answer arriving twice.
    pub duplication: u8,
    /// The chance of a packet or an answer being held back until the clock has moved.
    pub reordering: u8,
    /// The longest that one is held back.
    pub max_delay: Duration,
    /// A packet that finds no posted receive is dropped, as on hardware, instead of waiting.
    pub receivers_overrun: bool,
}

/// How the subnet administrator treats requests.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SaState {
    /// It answers.
    #[default]
    Serving,
    /// Requests vanish.
    Silent,
    /// Its host answers at once with status 0x000c.
    Dead,
}

/// One request that an adapter sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SaRequest {
    /// When.
    pub time: Instant,
    /// Who sent it.
    pub from: PortId,
    /// The request.
    pub mad: Mad,
    /// The answer's status, unless there was no answer.
    pub status: Option<Status>,
}
