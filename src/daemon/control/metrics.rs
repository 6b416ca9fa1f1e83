//! The counters over HTTP, in Prometheus's text format 0.0.4.

use std::collections::BTreeSet;
use std::fmt;
use std::net::{SocketAddr, TcpListener};

use anyhow::anyhow;
use ipoib_netstack::LinkState;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use super::http;
use super::mailbox::Mailbox;
use super::server::{self, Protocol};
use super::snapshot::{Counts, Snapshot};

/// The labels and the value of one line.
type Series = (Vec<(&'static str, String)>, u64);

pub fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address).map_err(|error| {
        anyhow!(
            "cannot serve metrics at {address}: {error}; give --metrics a free port on an \
             address of this host"
        )
    })?;
    listener.set_nonblocking(true)?;
    log::info!("metrics at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

pub fn serve(listener: TcpListener, mailbox: &Mailbox) {
    let protocol = Protocol {
        name: "the metrics",
        parse: http::parse,
        encode: |now| http::response("200 OK", CONTENT_TYPE, &render(&now)),
        apology: http::refusal("503 Service Unavailable"),
    };
    server::serve(listener.into(), &protocol, || mailbox.ask_for_snapshot());
}

/// No label takes its values from the traffic, so the number of series is fixed.
fn render(now: &Snapshot) -> String {
    let mut page = Registry::with_prefix("ipoib");
    // The registry adds `_total` to a counter's name, and a full stop to each help text.
    let mut add = |kind, name, help: &str, mut series: Vec<Series>| {
        for (labels, _) in &mut series {
            labels.insert(0, ("interface", now.host.name.clone()));
        }
        page.register(name, help.trim_end_matches('.'), Family { kind, series });
    };
    let one = |value| vec![(Vec::new(), value)];
    let by = |label, counts: &Counts| {
        counts.iter().map(|(&name, &count)| (vec![(label, name.into())], count)).collect()
    };

    let link = &now.link;
    let passes = |state: &LinkState| state.is_up() && now.host.obstacle.is_none();
    let silent = link.sa_is_silent;
    for (name, help, value) in [
        ("up", "Whether the interface carries traffic", passes(&now.state).into()),
        ("subnet_manager_silent", "Whether the subnet manager fails to answer", silent.into()),
        ("mtu_bytes", "The interface's MTU", now.host.mtu),
        ("stations", "Ethernet addresses on this side", link.stations.len()),
        ("peers", "Known interfaces on the fabric", link.peers.len()),
        ("groups", "Multicast groups in use", link.groups.len()),
    ] {
        add(Gauge, name, help, one(value as u64));
    }
    // A VLAN's partition can turn out to be the untagged one, and no series may appear twice.
    let mut seen = BTreeSet::new();
    let partitions = link.partitions.iter().map(|(vlan, pkey, state, _)| {
        let mut labels = vec![("pkey", pkey.to_string())];
        let is_repeated = !seen.insert(pkey.to_string());
        labels.extend(vlan.filter(|_| is_repeated).map(|id| ("vlan", id.to_string())));
        (labels, passes(state).into())
    });
    add(Gauge, "partition_up", "Whether the partition carries traffic", partitions.collect());
    let slots = link.pools.iter().flat_map(|(&pool, it)| {
        [("free", it.free), ("held", it.held), ("parked", it.parked), ("posted", it.posted)]
            .map(|(owner, len)| (vec![("pool", pool.into()), ("owner", owner.into())], len as u64))
    });
    add(Gauge, "pool_slots", "Buffer slots, by who has them", slots.collect());

    for (name, help, count) in now.totals() {
        add(Counter, name, help, one(count));
    }
    add(Counter, "dropped", "Packets dropped, by reason", by("reason", &now.drops()));
    let events = by("event", &link.adapter_counters);
    add(Counter, "adapter_events", "The adapter's own counters", events);
    if let Some(capture) = &now.capture {
        add(Counter, "capture_missed", "Packets left out of the capture", one(capture.missed));
    }

    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &page);
    text
}

/// The crate's own family is a hash map, whose series change places from one scrape to the next.
#[derive(Debug)]
struct Family {
    kind: MetricType,
    series: Vec<Series>,
}

impl EncodeMetric for Family {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.series.iter().try_for_each(|(labels, value)| match self.kind {
            Counter => {
                encoder.encode_family(labels)?.encode_counter::<NoLabelSet, _, u64>(value, None)
            }
            _ => encoder.encode_family(labels)?.encode_gauge(value),
        })
    }

    fn metric_type(&self) -> MetricType {
        self.kind
    }
}

#[cfg(test)]
mod tests {
    use ipoib_netstack::{DownReason, MacAddress};

    use super::*;
    use crate::daemon::host::HostView;

    fn down(interface: &str) -> Snapshot {
        Snapshot {
            device: Default::default(),
            state: LinkState::Down(DownReason::PortDown),
            mac: MacAddress::new([2; 6]),
            offload: false,
            host: HostView { name: interface.into(), ..HostView::default() }.into(),
            counters: Default::default(),
            reopens: 0,
            capture: None,
            link: Default::default(),
        }
    }

    #[test]
    fn the_series_of_a_family_are_in_order() {
        let page = render(&down("ib0"));
        let drops: Vec<_> = page.lines().filter(|it| it.starts_with("ipoib_dropped")).collect();
        assert!(drops.len() > 10 && drops.is_sorted(), "{page}");
    }

    #[test]
    fn an_interface_name_is_escaped() {
        let page = render(&down(r#"a"b\c"#));
        assert!(page.contains(r#"ipoib_up{interface="a\"b\\c"} 0"#), "{page}");
    }

    #[test]
    fn a_partition_that_is_named_twice_has_two_different_series() {
        let (mut now, pkey) = (down("ib0"), "0xffff".parse().unwrap());
        now.link.partitions =
            vec![(None, pkey, LinkState::Up, None), (Some(10), pkey, now.state.clone(), None)];
        let page = render(&now);
        let series: Vec<_> = page.lines().filter(|it| it.starts_with("ipoib_partition")).collect();
        assert_eq!(
            series,
            [
                r#"ipoib_partition_up{interface="ib0",pkey="0xffff"} 1"#,
                r#"ipoib_partition_up{interface="ib0",pkey="0xffff",vlan="10"} 0"#
            ]
        );
    }
}
