//! The counters over HTTP, in Prometheus's text format 0.0.4.

use std::net::{SocketAddr, TcpListener};

use anyhow::anyhow;
use ipoib_netstack::Counters;
use ipoib_netstack::internal::totals;

use super::channel::Remote;
use super::report::{Counts, Report};
use super::server::{self, Protocol};

pub struct MetricsEndpoint(TcpListener);

impl MetricsEndpoint {
    pub fn bind(address: SocketAddr) -> anyhow::Result<Self> {
        let listener = TcpListener::bind(address).map_err(|error| {
            anyhow!(
                "cannot serve metrics at {address}: {error}; give --metrics a free port on an \
                 address of this host"
            )
        })?;
        listener.set_nonblocking(true)?;
        log::info!("metrics at http://{}/metrics", listener.local_addr()?);
        Ok(Self(listener))
    }

    pub fn serve(self, remote: &Remote) {
        server::serve::<Http>(self.0.into(), remote);
    }
}

struct Http;

impl Protocol for Http {
    fn is_complete(request: &[u8]) -> bool {
        request.windows(3).any(|bytes| bytes == b"\n\r\n" || bytes.ends_with(b"\n\n"))
    }

    fn refusal(request: &[u8]) -> Option<Vec<u8>> {
        let mut words = request.split(|byte| b" ?\r\n".contains(byte));
        let status = match (words.next(), words.next()) {
            (Some(b"GET"), Some(b"/metrics" | b"/")) => return None,
            (Some(b"GET"), _) => "404 Not Found",
            _ => "405 Method Not Allowed",
        };
        Some(response(status, ""))
    }

    fn answer(report: &Report) -> Vec<u8> {
        response("200 OK", &render(report))
    }
}

fn response(status: &str, body: &str) -> Vec<u8> {
    let head = format!(
        "HTTP/1.1 {status}\r\nAllow: GET\r\nConnection: close\r\nContent-Length: {}\r\n\
         Content-Type: text/plain; version=0.0.4; charset=utf-8\r\n\r\n",
        body.len()
    );
    (head + body).into()
}

/// No label takes its values from the traffic, so the number of series is fixed.
fn render(report: &Report) -> String {
    let mut page = Page { text: String::new(), interface: label("interface", &report.interface) };
    page.single("up", "Whether the interface has carrier.", report.state.is_up().into());
    page.family(
        "partition_up",
        "Whether the partition carries traffic.",
        report.partitions.iter().map(|it| (label("pkey", &it.pkey), it.state.is_up().into())),
    );
    let silent = report.subnet_manager_silent.into();
    page.single("subnet_manager_silent", "Whether the subnet manager fails to answer.", silent);
    page.single("mtu_bytes", "The interface's MTU.", report.mtu as u64);
    page.single("stations", "Ethernet addresses on this side.", report.stations.len() as u64);
    page.single("peers", "Known interfaces on the fabric.", report.peers.len() as u64);
    page.single("groups", "Multicast groups in use.", report.groups.len() as u64);
    let slots = report.pools.iter().flat_map(|(pool, it)| {
        it.owners()
            .map(|(owner, slots)| (label("pool", pool) + &label("owner", owner), slots as u64))
    });
    page.family("pool_slots", "Buffer slots, by who has them.", slots);

    let meanings = Counters::default();
    let meanings = totals(&meanings).map(|(name, meaning, _)| (name, meaning));
    for (name, meaning) in
        meanings.chain([("adapter_reopens", "Times that the adapter came back.")])
    {
        page.single(&format!("{name}_total"), meaning, report.counters.get(name).map_or(0, |&n| n));
    }
    page.family("dropped_total", "Packets dropped, by reason.", by("reason", &report.drops));
    let events = by("event", &report.adapter_counters);
    page.family("adapter_events_total", "The adapter's own counters.", events);
    if let Some(capture) = &report.capture {
        page.single("capture_missed_total", "Packets left out of the capture.", capture.missed);
    }
    page.text
}

struct Page {
    text: String,
    interface: String,
}

impl Page {
    fn single(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, help, [(String::new(), value)]);
    }

    fn family(&mut self, name: &str, help: &str, series: impl IntoIterator<Item = (String, u64)>) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.text += &format!("# HELP ipoib_{name} {help}\n# TYPE ipoib_{name} {kind}\n");
        for (labels, value) in series {
            self.text += &format!("ipoib_{name}{{{}{labels}}} {value}\n", &self.interface[1..]);
        }
    }
}

fn by<'a>(name: &'a str, counts: &'a Counts) -> impl Iterator<Item = (String, u64)> + 'a {
    counts.iter().map(move |(value, &count)| (label(name, value), count))
}

/// With the comma that comes before it.
fn label(name: &str, value: &str) -> String {
    format!(",{name}=\"{}\"", value.replace('\\', r"\\").replace('"', "\\\""))
}
