//! The counters over HTTP, in Prometheus's text format 0.0.4.

use std::collections::BTreeSet;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::{fmt, io};

use anyhow::anyhow;
use ipoib_netstack::LinkState;
use ipoib_netstack::report::Traffic;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::encoding::{EncodeMetric, MetricEncoder, NoLabelSet};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

use super::mailbox::Mailbox;
use super::server::{self, Protocol};
use super::snapshot::{Counts, Snapshot};
use super::{http, status};
use crate::daemon::frontend::GuestPort;
use crate::daemon::process::threads::Doorbell;
use crate::runtime::PortReport;

/// Stations with series of their own: all that there can be, unless `--max-stations` is raised.
const MOST_STATIONS: usize = 128;

/// The labels and the value of one line.
type Series = (Vec<(&'static str, String)>, u64);

/// A name, a help text, and where the value is.
type StationCounter = (&'static str, &'static str, fn(&Traffic) -> u64);

const STATION_COUNTERS: [StationCounter; 5] = [
    ("station_sent_packets", "Datagrams from the station", |it| it.sent_packets),
    ("station_sent_bytes", "Bytes from the station", |it| it.sent_bytes),
    ("station_received_packets", "Datagrams for the station", |it| it.received_packets),
    ("station_received_bytes", "Bytes for the station", |it| it.received_bytes),
    ("station_dropped", "Packets dropped, from or for the station", |it| it.dropped),
];

/// With `is_patient`, the address may be one that the host has yet to get.
pub fn listen(address: SocketAddr, is_patient: bool) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address).or_else(|error| match error.kind() {
        io::ErrorKind::AddrNotAvailable if is_patient => listen_ahead(address),
        _ => Err(error),
    });
    let listener = listener.map_err(|error| {
        anyhow!(
            "cannot serve metrics at {address}: {error}; give --metrics a free port on an \
             address of this host"
        )
    })?;
    listener.set_nonblocking(true)?;
    log::info!("metrics at http://{}/metrics", listener.local_addr()?);
    Ok(listener)
}

fn listen_ahead(address: SocketAddr) -> io::Result<TcpListener> {
    let family = if address.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let socket = net::socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::sockopt::set_ip_freebind(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, libc::SOMAXCONN)?;
    let ip = address.ip();
    log::warn!("no metrics are served until this host has the address {ip}; check --metrics");
    Ok(socket.into())
}

pub fn serve(listener: &OwnedFd, retirement: &Doorbell, mailbox: &Mailbox) {
    let protocol = Protocol {
        name: "the metrics",
        parse: http::parse,
        encode: |now| http::response("200 OK", CONTENT_TYPE, &render(&now)),
        apology: http::refusal("503 Service Unavailable"),
    };
    server::serve(listener, retirement, &protocol, || mailbox.ask_for_snapshot());
}

/// Only the stations' labels take their values from the traffic, so the number of series is bounded.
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
    let (_, reason, ..) = status::explain(&now.state, &now.host);
    let reason = reason.map(|reason| (vec![("reason", reason.into())], 1));
    add(Gauge, "down_reason", "Why the interface carries no traffic", Vec::from_iter(reason));
    let identity = link.port.map(|port| {
        (vec![("device", now.device.to_string()), ("guid", port.gid.guid().to_string())], 1)
    });
    add(Gauge, "port_info", "The port in use", Vec::from_iter(identity));
    let megabits = link.port.and_then(|port| port.rate.megabits());
    let rate = megabits.map(|megabits| one(u64::from(megabits) * 125_000)).unwrap_or_default();
    add(Gauge, "port_rate_bytes_per_second", "The rate of the port in use", rate);
    // A VLAN's partition can turn out to be the untagged one, and no series may appear twice.
    let mut seen = BTreeSet::new();
    let partitions = link.partitions.iter().map(|(vlan, pkey, state, _)| {
        let mut labels = vec![("pkey", pkey.to_string())];
        let is_repeated = !seen.insert(pkey.to_string());
        labels.extend(vlan.filter(|_| is_repeated).map(|id| ("vlan", id.to_string())));
        (labels, passes(state).into())
    });
    add(Gauge, "partition_up", "Whether the partition carries traffic", partitions.collect());
    // A software fabric can be named twice, so the name alone would not do.
    let of_ports = |value: fn(&PortReport) -> bool| {
        let labels = |rank: usize, port: &PortReport| {
            vec![("port", (rank + 1).to_string()), ("device", port.named.to_string())]
        };
        now.ports.iter().enumerate().map(|(at, it)| (labels(at, it), value(it).into())).collect()
    };
    add(Gauge, "port_up", "Whether the port can carry traffic", of_ports(|it| it.state.is_up()));
    add(Gauge, "port_active", "Whether the port is the one in use", of_ports(|it| it.is_active));
    let slots = link.pools.iter().flat_map(|(&pool, it)| {
        [("free", it.free), ("held", it.held), ("parked", it.parked), ("posted", it.posted)]
            .map(|(owner, len)| (vec![("pool", pool.into()), ("owner", owner.into())], len as u64))
    });
    add(Gauge, "pool_slots", "Buffer slots, by who has them", slots.collect());

    for (name, help, count) in now.totals() {
        add(Counter, name, help, one(count));
    }
    add(Counter, "dropped", "Packets dropped, by reason", by("reason", &now.drops()));
    for (name, help, count) in STATION_COUNTERS {
        let series = link.stations.iter().take(MOST_STATIONS).map(|station| {
            let vlan = station.vlan.map(|id| ("vlan", id.to_string()));
            (
                [("mac", station.mac.to_string())].into_iter().chain(vlan).collect(),
                count(&station.traffic),
            )
        });
        add(Counter, name, help, series.collect());
    }
    let of_guests = |value: fn(&GuestPort) -> u64| {
        let labels = |it: &GuestPort| vec![("socket", it.path.display().to_string())];
        now.guests.iter().map(|it| (labels(it), value(it))).collect()
    };
    let running = of_guests(|it| (it.state == "running").into());
    add(Gauge, "vhost_user_running", "Whether the guest's card runs", running);
    add(
        Counter,
        "vhost_user_faults",
        "Times that the guest was cut off",
        of_guests(|it| it.faults),
    );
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
            threads: 1,
            host: HostView { name: interface.into(), ..HostView::default() }.into(),
            counters: Default::default(),
            reopens: 0,
            failovers: 0,
            ports: Vec::new(),
            guests: Vec::new(),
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
