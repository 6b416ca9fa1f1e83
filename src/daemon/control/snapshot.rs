//! Gathers the status. The event loop only copies the large tables, and the thread that serves
//! the client formats them.

use ipoib_netstack::internal::totals;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::{Lid, LinkState, report as link};

use super::status::{
    CaptureStatus, Counts, Group, PartitionStatus, Peer, Pool, PortStatus, State, Station, Status,
};
use crate::daemon::frontend::Pump;
use crate::daemon::host::{HostView, InterfaceName};
use crate::runtime::Runtime;
use crate::usage::with_flags;

#[derive(Default)]
pub struct Snapshot {
    status: Status,
    stations: Vec<link::Station>,
    peers: Vec<link::Peer>,
    groups: Vec<link::Group>,
}

impl Snapshot {
    pub fn take(
        name: &InterfaceName,
        runtime: &Runtime,
        pump: &Pump,
        host: &HostView,
        capture: Option<CaptureStatus>,
    ) -> Self {
        let counters = runtime.counters();
        let totals = totals(counters).map(|(name, _, count)| (name, count));
        let mut status = Status {
            interface: name.to_string(),
            device: runtime.device().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            state: runtime.state().into(),
            mac: runtime.mac().to_string(),
            mtu: host.mtu,
            offload: pump.tap().merging().is_some(),
            addresses: host.addresses.iter().map(|assigned| assigned.cidr.to_string()).collect(),
            counters: counts(totals.chain([("adapter_reopens", runtime.reopens())])),
            drops: counts(counters.drops().map(|(reason, count)| (reason.name(), count))),
            capture,
            ..Status::default()
        };
        let Some(link) = runtime.link() else { return Self { status, ..Self::default() } };
        let (port, pools) = (link.port(), link.pools());
        status.port = Some(PortStatus {
            state: port.state.to_string(),
            guid: port.gid.guid().to_string(),
            gid: port.gid.to_string(),
            lid: port.lid.get(),
            sm_lid: port.sm_lid.get(),
            mtu: port.mtu.bytes(),
            rate: port.rate.to_string(),
        });
        for (name, pool) in [("send", pools.send), ("receive", pools.receive)] {
            let link::PoolUse { slots, slot_bytes, free, held, parked, posted, .. } = pool;
            status
                .pools
                .insert(name.into(), Pool { slots, slot_bytes, free, held, parked, posted });
        }
        status.partitions.extend(link.partitions().map(|it| PartitionStatus {
            vlan: it.vlan,
            pkey: it.pkey.to_string(),
            state: it.state.into(),
            mtu: it.broadcast.map(|group| group.mtu.bytes() - ENCAPSULATION_LEN),
            qkey: it.broadcast.map(|group| group.qkey.to_string()),
            rate: it.broadcast.map(|group| group.rate.to_string()),
        }));
        status.dma_probe = link.probe().map(|probe| match probe {
            link::Probe::Verified(count) => format!("passed: {count} datagrams came back intact"),
            _ => "passed for sends only: a limited member cannot hear itself".into(),
        });
        status.subnet_manager_silent = link.sa_is_silent();
        status.first_error = link.first_failure().map(|failure| failure.to_string());
        status.adapter_counters = counts(link.adapter().counters());
        Self {
            status,
            stations: link.stations().collect(),
            peers: link.peers().collect(),
            groups: link.groups().collect(),
        }
    }

    pub fn into_status(mut self) -> Status {
        self.peers.sort_by_key(|peer| (peer.vlan, peer.address.gid, peer.address.qpn));
        self.groups.sort_by_key(|group| (group.vlan, group.gid));
        self.status.stations.extend(self.stations.iter().map(|station| Station {
            vlan: station.vlan,
            mac: station.mac.to_string(),
            qpn: station.address.map(|address| address.qpn.to_string()),
            link_address: station.address.map(|address| address.to_string()),
        }));
        self.status.peers.extend(self.peers.iter().map(|peer| Peer {
            vlan: peer.vlan,
            mac: peer.mac.to_string(),
            gid: peer.address.gid.to_string(),
            qpn: peer.address.qpn.to_string(),
            lid: peer.lid.map(Lid::get),
            path: peer.path.to_string(),
        }));
        self.status.groups.extend(self.groups.iter().map(|group| Group {
            vlan: group.vlan,
            mgid: group.gid.to_string(),
            mlid: group.lid.map(Lid::get),
            listening: group.listening,
            join: group.join.to_string(),
        }));
        self.status
    }
}

fn counts(named: impl IntoIterator<Item = (&'static str, u64)>) -> Counts {
    named.into_iter().map(|(name, count)| (name.into(), count)).collect()
}

impl From<&LinkState> for State {
    fn from(state: &LinkState) -> Self {
        let not_up = |state: &str, reason: &str, cause: String, remedy: &str| Self {
            state: state.into(),
            reason: Some(reason.into()),
            cause: Some(cause),
            remedy: Some(with_flags(remedy)),
        };
        match state {
            LinkState::Down(why) => {
                not_up("down", why.name(), why.cause().to_string(), why.remedy())
            }
            LinkState::Failed(why) => not_up("failed", "failed", why.cause().into(), why.remedy()),
            other => Self { state: other.to_string(), ..Self::default() },
        }
    }
}
