//! The JSON of `ipoib status --json`. Fields may be added, but never renamed or removed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub type Counts = BTreeMap<String, u64>;

#[derive(Debug, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Status {
    pub interface: String,
    pub device: String,
    pub version: String,
    pub pid: u32,
    #[serde(flatten)]
    pub state: State,
    pub mac: String,
    pub mtu: usize,
    pub offload: bool,
    pub addresses: Vec<String>,
    /// Absent while the adapter is.
    pub port: Option<PortStatus>,
    pub dma_probe: Option<String>,
    pub subnet_manager_silent: bool,
    pub first_error: Option<String>,
    pub partitions: Vec<PartitionStatus>,
    pub stations: Vec<Station>,
    pub peers: Vec<Peer>,
    pub groups: Vec<Group>,
    pub pools: BTreeMap<String, Pool>,
    pub counters: Counts,
    pub drops: Counts,
    pub adapter_counters: Counts,
    pub capture: Option<CaptureStatus>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct State {
    /// "up", "down" or "failed".
    pub state: String,
    /// A stable name, unless it is up.
    pub reason: Option<String>,
    pub cause: Option<String>,
    pub remedy: Option<String>,
}

impl State {
    pub fn is_up(&self) -> bool {
        self.state == "up"
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub struct PortStatus {
    pub state: String,
    pub guid: String,
    pub gid: String,
    pub lid: u16,
    pub sm_lid: u16,
    pub mtu: usize,
    pub rate: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct PartitionStatus {
    pub vlan: Option<u16>,
    pub pkey: String,
    #[serde(flatten)]
    pub state: State,
    /// The IP MTU. This and the rest come from the broadcast group.
    pub mtu: Option<usize>,
    pub qkey: Option<String>,
    pub rate: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Station {
    pub vlan: Option<u16>,
    pub mac: String,
    pub qpn: Option<String>,
    pub link_address: Option<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Peer {
    pub vlan: Option<u16>,
    pub mac: String,
    pub gid: String,
    pub qpn: String,
    pub lid: Option<u16>,
    pub path: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Group {
    pub vlan: Option<u16>,
    pub mgid: String,
    pub mlid: Option<u16>,
    pub listening: bool,
    pub join: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Pool {
    pub slots: usize,
    pub slot_bytes: usize,
    pub free: usize,
    pub held: usize,
    pub parked: usize,
    pub posted: usize,
}

impl Pool {
    pub fn owners(&self) -> [(&'static str, usize); 4] {
        [("free", self.free), ("held", self.held), ("parked", self.parked), ("posted", self.posted)]
    }
}

#[derive(Debug, Deserialize, Serialize)]
pub struct CaptureStatus {
    pub file: String,
    pub written: u64,
    pub missed: u64,
}
