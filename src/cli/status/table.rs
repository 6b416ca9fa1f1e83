//! The status as a person reads it.

use std::io::Write;
use std::iter::once;

use indicatif::HumanBytes;
use ipoib_netstack::DropReason;
use serde_json::Value;
use tabwriter::TabWriter;

use crate::usage::printable;

/// The JSON has them all.
const ADDRESSES_SHOWN: usize = 4;

pub type Row = Vec<String>;

/// The key of each list in the JSON, its table's headings, and the key of each column.
const LISTS: [(&str, &[&str], &[&str]); 4] = [
    (
        "partitions",
        &["PARTITION", "VLAN", "MTU", "Q_KEY", "RATE", "STATE"],
        &["pkey", "vlan", "mtu", "qkey", "rate", "state"],
    ),
    ("stations", &["STATION", "VLAN", "LINK ADDRESS"], &["mac", "vlan", "link_address"]),
    (
        "peers",
        &["PEER", "VLAN", "GID", "QPN", "LID", "PATH"],
        &["mac", "vlan", "gid", "qpn", "lid", "path"],
    ),
    (
        "groups",
        &["GROUP", "VLAN", "MLID", "ROLE", "JOIN"],
        &["mgid", "vlan", "mlid", "listening", "join"],
    ),
];

/// The lists whose items have traffic, each with a heading for it.
pub const PARTIES: [(&str, &str); 2] = [("stations", "STATION TRAFFIC"), ("peers", "PEER TRAFFIC")];

pub fn render(status: &Value) -> String {
    let mut text = headline(status);
    text += &columns(summary(status));
    let ports = status["ports"].as_array().filter(|ports| ports.len() > 1).into_iter().flatten();
    let row = |port| ["device", "guid", "role", "state"].map(|key| cell(port, key)).into();
    text += &section(&["PORT", "GUID", "ROLE", "STATE"], ports.map(row));
    for (list, headings, keys) in LISTS {
        let items = status[list].as_array().into_iter().flatten();
        text += &section(headings, items.map(|it| keys.iter().map(|key| cell(it, key)).collect()));
    }
    let guests = status["vhost_user"].as_array().into_iter().flatten().map(|it| {
        let macs = it["macs"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let macs = macs.take(ADDRESSES_SHOWN).collect::<Vec<_>>().join(" ");
        vec![cell(it, "path"), cell(it, "state"), macs, cell(it, "faults"), cell(it, "last_fault")]
    });
    text += &section(&["VHOST-USER", "STATE", "STATIONS", "FAULTS", "LAST FAULT"], guests);
    for (list, heading) in PARTIES {
        let items = status[list].as_array().into_iter().flatten();
        // A driver of the first release counts none.
        let rows = items.filter(|it| it["traffic"].is_object()).map(traffic);
        text += &section(&[heading, "VLAN", "SENT", "RECEIVED", "DROPPED", "ADDRESSES"], rows);
    }
    let pools = status["pools"].as_object().into_iter().flatten().rev().map(|(name, pool)| {
        let cells = ["slots", "slot_bytes", "free", "held", "parked", "posted"];
        once(name.clone()).chain(cells.map(|key| cell(pool, key))).collect()
    });
    text += &section(&["POOL", "SLOTS", "BYTES EACH", "FREE", "HELD", "PARKED", "POSTED"], pools);
    text += &section(&["COUNTER", "COUNT"], nonzero(&status["counters"]));
    let drops = nonzero(&status["drops"]).map(|mut row| {
        let reason = DropReason::ALL.iter().find(|reason| reason.name() == row[0]);
        row.extend(reason.map(|reason| reason.meaning().into()));
        row
    });
    text += &section(&["DROPPED", "COUNT", "MEANING"], drops);
    text + &section(&["ADAPTER COUNTER", "COUNT"], nonzero(&status["adapter_counters"]))
}

pub fn headline(status: &Value) -> String {
    format!("{}: {}\n", cell(status, "interface"), cell(status, "state"))
}

fn traffic(party: &Value) -> Row {
    let traffic = &party["traffic"];
    let amount = |packets, bytes| {
        let bytes = HumanBytes(traffic[bytes].as_u64().unwrap_or_default());
        format!("{} ({bytes})", cell(traffic, packets))
    };
    let last =
        traffic["last_drop"].as_str().map(|reason| format!(" (last: {})", printable(reason)));
    vec![
        cell(party, "mac"),
        cell(party, "vlan"),
        amount("sent_packets", "sent_bytes"),
        amount("received_packets", "received_bytes"),
        cell(traffic, "dropped") + &last.unwrap_or_default(),
        cell(party, "addresses"),
    ]
}

fn summary(status: &Value) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |name: &str, text: String| rows.push(vec![name.into(), text]);
    let [mac, mtu, device] = ["mac", "mtu", "device"].map(|key| cell(status, key));
    let offload = if status["offload"] == true { "on" } else { "off" };
    let threads = status["threads"].as_u64().filter(|&threads| threads > 1);
    let threads = threads.map(|threads| format!(", {threads} threads")).unwrap_or_default();
    add("ethernet", format!("{mac}, MTU {mtu}, offloads {offload}{threads}"));
    add("device", device);
    if let port @ Value::Object(_) = &status["port"] {
        let [state, lid, rate, mtu] = ["state", "lid", "rate", "mtu"].map(|key| cell(port, key));
        let silence = if status["subnet_manager_silent"] == true { ", not answering" } else { "" };
        add("port", format!("{state}, LID {lid}, {rate}, MTU {mtu}"));
        add("GID", cell(port, "gid"));
        add("subnet manager", format!("LID {}{silence}", port["sm_lid"]));
    }
    for address in status["addresses"].as_array().into_iter().flatten().filter_map(Value::as_str) {
        add("address", address.into());
    }
    for (name, key) in [("DMA probe", "dma_probe"), ("first error", "first_error")] {
        if let Some(text) = status[key].as_str() {
            add(name, printable(text));
        }
    }
    if let capture @ Value::Object(_) = &status["capture"] {
        let [file, written, missed] = ["file", "written", "missed"].map(|key| cell(capture, key));
        add("capture", format!("{file}: {written} packets, {missed} missed"));
    }
    rows
}

pub fn cell(object: &Value, key: &str) -> String {
    match (key, &object[key]) {
        (_, Value::Null) => "-".into(),
        ("state", Value::String(state)) if object["cause"].is_string() => {
            format!("{state}: {}; {}", cell(object, "cause"), cell(object, "remedy"))
        }
        ("mlid", mlid) => format!("{:#06x}", mlid.as_u64().unwrap_or_default()),
        ("listening", Value::Bool(true)) => "listening".into(),
        ("listening", _) => "sending".into(),
        (_, Value::Array(all)) if all.is_empty() => "-".into(),
        (_, Value::Array(all)) => {
            let shown = all.iter().take(ADDRESSES_SHOWN).filter_map(Value::as_str).map(printable);
            let rest = all.len().saturating_sub(ADDRESSES_SHOWN);
            shown
                .chain((rest > 0).then(|| format!("and {rest} more")))
                .collect::<Vec<_>>()
                .join(" ")
        }
        (_, Value::String(text)) => printable(text),
        (_, number) => number.to_string(),
    }
}

fn nonzero(counts: &Value) -> impl Iterator<Item = Row> {
    let counts = counts.as_object().into_iter().flatten().filter(|&(_, count)| count != 0);
    counts.map(|(name, count)| vec![name.clone(), count.to_string()])
}

/// Nothing, if there are no rows.
pub fn section(headings: &[&str], rows: impl Iterator<Item = Row>) -> String {
    let rows: Vec<_> = once(headings.iter().map(|&it| it.into()).collect()).chain(rows).collect();
    if rows.len() == 1 { String::new() } else { format!("\n{}", columns(rows)) }
}

/// Indented, and aligned with two spaces between the columns.
fn columns(rows: Vec<Row>) -> String {
    let mut table = TabWriter::new(Vec::new()).minwidth(0).padding(2);
    // Writing to memory cannot fail.
    let _ = rows.iter().try_for_each(|row| writeln!(table, "  {}", row.join("\t")));
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into()
}
