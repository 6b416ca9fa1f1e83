//! The counters over HTTP, in Prometheus's text format 0.0.4.

use std::net::{SocketAddr, TcpListener};

use anyhow::anyhow;
use ipoib_netstack::Counters;
use ipoib_netstack::internal::totals;
use prometheus_client::encoding::prometheus_text::{CONTENT_TYPE, encode};
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::mailbox::Mailbox;
use super::server::{self, Request};
use super::status::Status;

const MOST_HEADERS: usize = 256;

type Labelled<Metric> = Family<Vec<(&'static str, String)>, Metric>;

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
    server::serve(listener.into(), mailbox, parse, |status| response("200 OK", &render(status)));
}

fn parse(bytes: &[u8]) -> Request {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut request = httparse::Request::new(&mut headers);
    let parsed = request.parse(bytes);
    let refusal = match (parsed, request.method, request.path.and_then(|it| it.split('?').next())) {
        (Ok(httparse::Status::Partial), ..) => return Request::Incomplete,
        (Ok(_), Some("GET"), Some("/metrics" | "/")) => return Request::ForStatus,
        (Ok(_), Some("GET"), _) => "404 Not Found",
        (Ok(_), ..) => "405 Method Not Allowed",
        (Err(_), ..) => "400 Bad Request",
    };
    Request::Refused(response(refusal, ""))
}

fn response(code: &str, body: &str) -> Vec<u8> {
    let head = format!("HTTP/1.1 {code}\r\nAllow: GET\r\nConnection: close\r\n");
    let len = body.len();
    format!("{head}Content-Length: {len}\r\nContent-Type: {CONTENT_TYPE}\r\n\r\n{body}").into()
}

/// No label takes its values from the traffic, so the number of series is fixed.
fn render(status: &Status) -> String {
    let interface = [("interface".into(), status.interface.clone().into())];
    // The registry adds `_total` to a counter's name, and a full stop to each help text.
    let mut page = Registry::with_prefix_and_labels("ipoib", interface.into_iter());
    add_gauges(status, &mut page);
    add_counters(status, &mut page);
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = encode(&mut text, &page);
    text
}

fn add_gauges(status: &Status, page: &mut Registry) {
    let silent = status.subnet_manager_silent;
    for (name, help, value) in [
        ("up", "Whether the interface has carrier", status.state.is_up().into()),
        ("subnet_manager_silent", "Whether the subnet manager fails to answer", silent.into()),
        ("mtu_bytes", "The interface's MTU", status.mtu),
        ("stations", "Ethernet addresses on this side", status.stations.len()),
        ("peers", "Known interfaces on the fabric", status.peers.len()),
        ("groups", "Multicast groups in use", status.groups.len()),
    ] {
        page.register(name, help, ConstGauge::new(value as i64));
    }
    let (partitions, slots) = <(Labelled<Gauge>, Labelled<Gauge>)>::default();
    for it in &status.partitions {
        partitions.get_or_create(&vec![("pkey", it.pkey.clone())]).set(it.state.is_up().into());
    }
    for (name, pool) in &status.pools {
        for (owner, count) in pool.owners() {
            let labels = vec![("pool", name.clone()), ("owner", owner.into())];
            slots.get_or_create(&labels).set(count as i64);
        }
    }
    page.register("partition_up", "Whether the partition carries traffic", partitions);
    page.register("pool_slots", "Buffer slots, by who has them", slots);
}

fn add_counters(status: &Status, page: &mut Registry) {
    let reopens = ("adapter_reopens", "Times that the adapter came back", 0);
    for (name, help, _) in totals(&Counters::default()).chain([reopens]) {
        let count = status.counters.get(name).map_or(0, |&count| count);
        page.register(name, help.trim_end_matches('.'), ConstCounter::new(count));
    }
    for (name, help, label, counts) in [
        ("dropped", "Packets dropped, by reason", "reason", &status.drops),
        ("adapter_events", "The adapter's own counters", "event", &status.adapter_counters),
    ] {
        let family = Labelled::<Counter>::default();
        for (value, &count) in counts {
            family.get_or_create(&vec![(label, value.clone())]).inc_by(count);
        }
        page.register(name, help, family);
    }
    if let Some(capture) = &status.capture {
        let missed = ConstCounter::new(capture.missed);
        page.register("capture_missed", "Packets left out of the capture", missed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_name_is_escaped() {
        let page = render(&Status { interface: r#"a"b\c"#.into(), ..Status::default() });
        assert!(page.contains(r#"ipoib_up{interface="a\"b\\c"} 0"#), "{page}");
    }

    #[test]
    fn a_request_is_answered_once_it_is_whole() {
        for whole in ["GET /metrics?a=b HTTP/1.1\r\nHost: a\r\n\r\n", "GET / HTTP/1.0\n\n"] {
            let whole = whole.as_bytes();
            assert!(matches!(parse(whole), Request::ForStatus));
            assert!(
                (0..whole.len()).all(|len| matches!(parse(&whole[..len]), Request::Incomplete))
            );
        }
        assert!(matches!(parse(b"\x16\x03\x01"), Request::Refused(_)));
    }
}
