//! Gathers a report. The link's thread only copies the large tables; the asker formats them.

use ipoib_netstack::adapter::PortInfo;
use ipoib_netstack::internal::totals;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::{Counters, DropReason, Lid, LinkState, report as link};

use super::report::{Capture, Group, Partition, Peer, Pool, Port, Report, State, Station};
use crate::daemon::frontend::Pump;
use crate::daemon::host::{HostView, InterfaceName};
use crate::runtime::Runtime;

pub struct Snapshot {
    report: Report,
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
        capture: Option<Capture>,
    ) -> Self {
        let link = runtime.link();
        let counters = link.map_or_else(Counters::default, |link| link.counters().clone());
        let outside_the_link = |reason| match reason {
            DropReason::LinkDown => pump.lost().no_adapter,
            DropReason::MalformedOffload => pump.lost().malformed_offload,
            DropReason::HostRefused => pump.lost().host_refused,
            _ => 0,
        };
        let totals = totals(&counters).map(|(name, _, count)| (name, count));
        let mut report = Report {
            interface: name.to_string(),
            device: runtime.device().to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            state: runtime.state().into(),
            mac: runtime.mac().to_string(),
            mtu: host.mtu,
            offload: pump.tap().has_offload(),
            addresses: host.addresses.iter().map(|assigned| assigned.cidr.to_string()).collect(),
            counters: (totals.chain([("adapter_reopens", runtime.reopens())]))
                .map(|(name, count)| (name.into(), count))
                .collect(),
            drops: (counters.drops())
                .map(|(reason, count)| (reason.name().into(), count + outside_the_link(reason)))
                .collect(),
            capture,
            ..Report::default()
        };
        let Some(link) = link else {
            return Self { report, stations: Vec::new(), peers: Vec::new(), groups: Vec::new() };
        };
        let pools = link.pools();
        report.pools =
            [("send".into(), pools.send.into()), ("receive".into(), pools.receive.into())].into();
        report.port = Some(link.port().into());
        report.dma_probe = link.probe().map(|probe| match probe {
            link::Probe::Verified(count) => format!("passed: {count} datagrams came back intact"),
            _ => "passed for sends only: a limited member cannot hear itself".into(),
        });
        report.subnet_manager_silent = link.sa_is_silent();
        report.first_error = link.first_failure().map(|failure| failure.to_string());
        report.partitions = link.partitions().map(Into::into).collect();
        report.adapter_counters = link
            .adapter()
            .counters()
            .into_iter()
            .map(|(name, count)| (name.into(), count))
            .collect();
        Self {
            report,
            stations: link.stations().collect(),
            peers: link.peers().collect(),
            groups: link.groups().collect(),
        }
    }

    pub fn into_report(mut self) -> Report {
        self.peers.sort_by_key(|peer| (peer.vlan, peer.address.gid, peer.address.qpn));
        self.groups.sort_by_key(|group| (group.vlan, group.gid));
        Report {
            stations: self.stations.into_iter().map(Into::into).collect(),
            peers: self.peers.into_iter().map(Into::into).collect(),
            groups: self.groups.into_iter().map(Into::into).collect(),
            ..self.report
        }
    }
}

impl From<&LinkState> for State {
    fn from(state: &LinkState) -> Self {
        let not_up = |state: &str, reason: &str, cause: String, remedy: &str| Self {
            state: state.into(),
            reason: Some(reason.into()),
            cause: Some(cause),
            remedy: Some(remedy.into()),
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

impl From<&PortInfo> for Port {
    fn from(port: &PortInfo) -> Self {
        Self {
            state: port.state.to_string(),
            guid: port.gid.guid().to_string(),
            gid: port.gid.to_string(),
            lid: port.lid.get(),
            sm_lid: port.sm_lid.get(),
            mtu: port.mtu.bytes(),
            rate: port.rate.to_string(),
        }
    }
}

impl From<link::Partition<'_>> for Partition {
    fn from(link::Partition { vlan, pkey, state, broadcast, .. }: link::Partition<'_>) -> Self {
        Self {
            vlan,
            pkey: pkey.to_string(),
            state: state.into(),
            mtu: broadcast.map(|group| group.mtu.bytes() - ENCAPSULATION_LEN),
            qkey: broadcast.map(|group| group.qkey.to_string()),
            rate: broadcast.map(|group| group.rate.to_string()),
        }
    }
}

impl From<link::Station> for Station {
    fn from(link::Station { vlan, mac, address, .. }: link::Station) -> Self {
        Self {
            vlan,
            mac: mac.to_string(),
            qpn: address.map(|address| address.qpn.to_string()),
            link_address: address.map(|address| address.to_string()),
        }
    }
}

impl From<link::Peer> for Peer {
    fn from(link::Peer { vlan, mac, address, lid, path, .. }: link::Peer) -> Self {
        Self {
            vlan,
            mac: mac.to_string(),
            gid: address.gid.to_string(),
            qpn: address.qpn.to_string(),
            lid: lid.map(Lid::get),
            path: path.to_string(),
        }
    }
}

impl From<link::Group> for Group {
    fn from(link::Group { vlan, gid, lid, listening, join, .. }: link::Group) -> Self {
        let (mgid, join) = (gid.to_string(), join.to_string());
        Self { vlan, mgid, mlid: lid.map(Lid::get), listening, join }
    }
}

impl From<link::PoolUse> for Pool {
    fn from(pool: link::PoolUse) -> Self {
        let link::PoolUse { slots, slot_bytes, free, held, parked, posted, .. } = pool;
        Self { slots, slot_bytes, free, held, parked, posted }
    }
}
