//! The driver at one moment. The event loop only copies its state, and the thread that serves a
//! client formats it.

use std::collections::BTreeMap;
use std::sync::Arc;

use ipoib_netstack::adapter::PortInfo;
use ipoib_netstack::report::{
    Address, Broadcast, Group, Peer, PoolUse, Probe, Station, WorkFailure,
};
use ipoib_netstack::{Counters, Link, LinkState, MacAddress, PKey};

use crate::daemon::capture::CaptureStatus;
use crate::daemon::frontend::GuestPort;
use crate::daemon::host::HostView;
use crate::daemon::process::stderr;
use crate::port::{DeviceName, Port};
use crate::runtime::PortReport;

pub type Counts = BTreeMap<&'static str, u64>;

pub struct Snapshot {
    pub device: DeviceName,
    pub state: LinkState,
    pub mac: MacAddress,
    pub offload: bool,
    /// Those that carry traffic.
    pub threads: usize,
    pub host: Arc<HostView>,
    pub counters: Counters,
    pub reopens: u64,
    pub failovers: u64,
    pub ports: Vec<PortReport>,
    pub guests: Vec<GuestPort>,
    pub capture: Option<CaptureStatus>,
    /// Empty while the adapter is away.
    pub link: LinkSnapshot,
}

impl Snapshot {
    /// Each counter's name, meaning and value.
    pub fn totals(&self) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
        let reopens = ("adapter_reopens", "Times that the adapter came back.", self.reopens);
        let moves = ("port_failovers", "Times that a spare port took over.", self.failovers);
        let lost = ("log_lines_lost", "Log lines that stderr did not take.", stderr::lost_lines());
        ipoib_netstack::internal::totals(&self.counters).chain([reopens, moves, lost])
    }

    pub fn drops(&self) -> Counts {
        self.counters.drops().map(|(reason, count)| (reason.name(), count)).collect()
    }
}

#[derive(Default)]
pub struct LinkSnapshot {
    pub port: Option<PortInfo>,
    pub probe: Option<Probe>,
    pub sa_is_silent: bool,
    pub first_failure: Option<WorkFailure>,
    /// Each one's tag, key, state and broadcast group.
    pub partitions: Vec<(Option<u16>, PKey, LinkState, Option<Broadcast>)>,
    pub stations: Vec<Station>,
    pub peers: Vec<Peer>,
    pub addresses: Vec<Address>,
    pub groups: Vec<Group>,
    pub pools: BTreeMap<&'static str, PoolUse>,
    pub adapter_counters: Counts,
}

impl LinkSnapshot {
    pub fn of(link: &Link<Port>) -> Self {
        let partitions = link.partitions();
        Self {
            port: Some(*link.port()),
            probe: link.probe(),
            sa_is_silent: link.sa_is_silent(),
            first_failure: link.first_failure(),
            partitions: partitions
                .map(|p| (p.vlan, p.pkey, p.state.clone(), p.broadcast))
                .collect(),
            stations: link.stations().collect(),
            peers: link.peers().collect(),
            addresses: link.addresses().collect(),
            groups: link.groups().collect(),
            pools: [("send", link.pools().send), ("receive", link.pools().receive)].into(),
            adapter_counters: link.adapter().counters().into_iter().collect(),
        }
    }
}
