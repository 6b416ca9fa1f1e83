//! The JSON of `ipoib status --json`. Keys may be added, but never renamed or removed.

use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::report::{Address, PoolUse, Probe, Traffic};
use ipoib_netstack::{DropReason, Lid, LinkState, MacAddress};
use serde_json::{Value, json};

use super::snapshot::{Counts, Snapshot};
use crate::daemon::host::HostView;
use crate::usage::with_flags;

pub fn to_json(mut now: Snapshot) -> Value {
    now.link.peers.sort_by_key(|peer| (peer.vlan, peer.address.gid, peer.address.qpn));
    now.link.groups.sort_by_key(|group| (group.vlan, group.gid));
    now.link.addresses.sort();
    now.link.addresses.dedup();
    let link = &now.link;
    let (state, reason, cause, remedy) = explain(&now.state, &now.host);
    json!({
        "interface": now.host.name,
        "device": now.device.to_string(),
        "version": env!("CARGO_PKG_VERSION"),
        "pid": std::process::id(),
        "state": state, "reason": reason, "cause": cause, "remedy": remedy,
        "mac": now.mac.to_string(),
        "mtu": now.host.mtu,
        "offload": now.offload,
        "threads": now.threads,
        "addresses": list(&now.host.addresses, |cidr| cidr.to_string().into()),
        "port": link.port.map(|port| json!({
            "state": port.state.to_string(),
            "guid": port.gid.guid().to_string(),
            "gid": port.gid.to_string(),
            "lid": port.lid.get(),
            "sm_lid": port.sm_lid.get(),
            "mtu": port.mtu.bytes(),
            "rate": port.rate.to_string(),
        })),
        "ports": list(&now.ports, |port| {
            let (state, reason, cause, remedy) = explain(&port.state, &HostView::default());
            json!({
                "device": port.device.to_string(),
                "named": port.named.to_string(),
                "guid": port.guid.map(|guid| guid.to_string()),
                "role": if port.is_active { "active" } else { "spare" },
                "state": state, "reason": reason, "cause": cause, "remedy": remedy,
            })
        }),
        "dma_probe": link.probe.map(|probe| match probe {
            Probe::Verified(count) => format!("passed: {count} datagrams came back intact"),
            _ => "passed for sends only: a limited member cannot hear itself".into(),
        }),
        "subnet_manager_silent": link.sa_is_silent,
        "first_error": link.first_failure.map(|failure| failure.to_string()),
        "partitions": list(&link.partitions, |(vlan, pkey, state, broadcast)| {
            let (state, reason, cause, remedy) = explain(state, &now.host);
            json!({
                "vlan": vlan,
                "pkey": pkey.to_string(),
                "state": state, "reason": reason, "cause": cause, "remedy": remedy,
                "mtu": broadcast.map(|group| group.mtu.bytes() - ENCAPSULATION_LEN),
                "qkey": broadcast.map(|group| group.qkey.to_string()),
                "rate": broadcast.map(|group| group.rate.to_string()),
            })
        }),
        "stations": list(&link.stations, |station| json!({
            "vlan": station.vlan,
            "mac": station.mac.to_string(),
            "qpn": station.address.map(|address| address.qpn.to_string()),
            "link_address": station.address.map(|address| address.to_string()),
            "addresses": addresses_of(&link.addresses, station.vlan, station.mac),
            "traffic": traffic(&station.traffic),
        })),
        "peers": list(&link.peers, |peer| json!({
            "vlan": peer.vlan,
            "mac": peer.mac.to_string(),
            "gid": peer.address.gid.to_string(),
            "qpn": peer.address.qpn.to_string(),
            "lid": peer.lid.map(Lid::get),
            "path": peer.path.to_string(),
            "addresses": addresses_of(&link.addresses, peer.vlan, peer.mac),
            "traffic": traffic(&peer.traffic),
        })),
        "groups": list(&link.groups, |group| json!({
            "vlan": group.vlan,
            "mgid": group.gid.to_string(),
            "mlid": group.lid.map(Lid::get),
            "listening": group.listening,
            "join": group.join.to_string(),
        })),
        "pools": Value::from_iter(link.pools.iter().map(|(&name, it)| (name, pool(it)))),
        "counters": Counts::from_iter(now.totals().map(|(name, _, count)| (name, count))),
        "drops": now.drops(),
        "adapter_counters": link.adapter_counters,
        "capture": now.capture,
        "vhost_user": now.guests,
    })
}

fn list<T>(items: &[T], describe: impl Fn(&T) -> Value) -> Value {
    items.iter().map(describe).collect()
}

fn addresses_of(sorted: &[Address], vlan: Option<u16>, mac: MacAddress) -> Value {
    let rest = &sorted[sorted.partition_point(|it| (it.vlan, it.mac) < (vlan, mac))..];
    let own = rest.iter().take_while(|it| (it.vlan, it.mac) == (vlan, mac));
    own.map(|it| it.ip.to_string()).collect()
}

fn traffic(traffic: &Traffic) -> Value {
    json!({
        "sent_packets": traffic.sent_packets, "sent_bytes": traffic.sent_bytes,
        "received_packets": traffic.received_packets, "received_bytes": traffic.received_bytes,
        "dropped": traffic.dropped, "last_drop": traffic.last_drop.map(DropReason::name),
    })
}

fn pool(pool: &PoolUse) -> Value {
    json!({
        "slots": pool.slots, "slot_bytes": pool.slot_bytes,
        "free": pool.free, "held": pool.held, "parked": pool.parked, "posted": pool.posted,
    })
}

/// "up", "down" or "failed", and unless it is up, a stable name for why, the cause and the remedy.
pub(super) fn explain(
    state: &LinkState,
    host: &HostView,
) -> (&'static str, Option<&'static str>, Option<String>, Option<String>) {
    let (state, reason, cause, remedy) = match state {
        LinkState::Down(why) => ("down", why.name(), why.cause().to_string(), why.remedy()),
        LinkState::Failed(why) => ("failed", "failed", why.cause().into(), why.remedy()),
        _ => match &host.obstacle {
            Some(it) => ("down", it.reason, it.cause.clone(), &*it.remedy),
            None => return ("up", None, None, None),
        },
    };
    (state, Some(reason), Some(cause), Some(with_flags(remedy)))
}
