//! The status as a person reads it.

use std::fmt::Display;
use std::io::Write;

use ipoib_netstack::DropReason;
use tabwriter::TabWriter;

use crate::daemon::control::status::{Counts, State, Status};

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

pub fn render(status: &Status) -> String {
    let mut text = format!("{}: {}\n", status.interface, state(&status.state));
    text += &columns(summary(status));
    text += &section(
        row!["PARTITION", "VLAN", "MTU", "Q_KEY", "RATE", "STATE"],
        status.partitions.iter().map(|it| {
            let (vlan, mtu) = (or_dash(&it.vlan), or_dash(&it.mtu));
            row![it.pkey, vlan, mtu, or_dash(&it.qkey), or_dash(&it.rate), state(&it.state)]
        }),
    );
    text += &section(
        row!["STATION", "VLAN", "LINK ADDRESS"],
        status.stations.iter().map(|it| row![it.mac, or_dash(&it.vlan), or_dash(&it.link_address)]),
    );
    text += &section(
        row!["PEER", "VLAN", "GID", "QPN", "LID", "PATH"],
        (status.peers.iter())
            .map(|it| row![it.mac, or_dash(&it.vlan), it.gid, it.qpn, or_dash(&it.lid), it.path]),
    );
    text += &section(
        row!["GROUP", "VLAN", "MLID", "ROLE", "JOIN"],
        status.groups.iter().map(|it| {
            let mlid = it.mlid.map(|mlid| format!("{mlid:#06x}"));
            let role = if it.listening { "listening" } else { "sending" };
            row![it.mgid, or_dash(&it.vlan), or_dash(&mlid), role, it.join]
        }),
    );
    text += &section(
        row!["POOL", "SLOTS", "BYTES EACH", "FREE", "HELD", "PARKED", "POSTED"],
        (status.pools.iter().rev()).map(|(name, it)| {
            row![name, it.slots, it.slot_bytes, it.free, it.held, it.parked, it.posted]
        }),
    );
    text += &section(row!["COUNTER", "COUNT"], nonzero(&status.counters));
    text += &section(
        row!["DROPPED", "COUNT", "MEANING"],
        nonzero(&status.drops).map(|mut row| {
            let reason = DropReason::ALL.iter().find(|reason| reason.name() == row[0]);
            row.extend(reason.map(|reason| reason.meaning().into()));
            row
        }),
    );
    text + &section(row!["ADAPTER COUNTER", "COUNT"], nonzero(&status.adapter_counters))
}

fn summary(status: &Status) -> Vec<Vec<String>> {
    let offload = if status.offload { "on" } else { "off" };
    let mut rows = vec![
        row!["ethernet", format!("{}, MTU {}, offloads {offload}", status.mac, status.mtu)],
        row!["device", status.device],
    ];
    if let Some(it) = &status.port {
        let port = format!("{}, LID {}, {}, MTU {}", it.state, it.lid, it.rate, it.mtu);
        let silence = if status.subnet_manager_silent { ", not answering" } else { "" };
        rows.push(row!["port", port]);
        rows.push(row!["GID", it.gid]);
        rows.push(row!["subnet manager", format!("LID {}{silence}", it.sm_lid)]);
    }
    rows.extend(status.addresses.iter().map(|address| row!["address", address]));
    rows.extend(status.dma_probe.iter().map(|probe| row!["DMA probe", probe]));
    rows.extend(status.first_error.iter().map(|error| row!["first error", error]));
    rows.extend((status.capture.iter()).map(|it| {
        row!["capture", format!("{}: {} packets, {} missed", it.file, it.written, it.missed)]
    }));
    rows
}

fn state(State { state, cause, remedy, .. }: &State) -> String {
    match (cause, remedy) {
        (Some(cause), Some(remedy)) => format!("{state}: {cause}; {remedy}"),
        _ => state.clone(),
    }
}

fn nonzero(counts: &Counts) -> impl Iterator<Item = Vec<String>> {
    counts.iter().filter(|&(_, &count)| count != 0).map(|(name, count)| row![name, count])
}

fn or_dash(value: &Option<impl Display>) -> String {
    value.as_ref().map_or_else(|| "-".into(), ToString::to_string)
}

/// Nothing, if there are no rows.
fn section(heading: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rows: Vec<_> = std::iter::once(heading).chain(rows).collect();
    if rows.len() == 1 { String::new() } else { format!("\n{}", columns(rows)) }
}

/// Indented, and aligned with two spaces between the columns.
fn columns(rows: Vec<Vec<String>>) -> String {
    let mut table = TabWriter::new(Vec::new()).minwidth(0).padding(2);
    // Writing to memory cannot fail.
    let _ = rows.iter().try_for_each(|row| writeln!(table, "  {}", row.join("\t")));
    String::from_utf8_lossy(&table.into_inner().unwrap_or_default()).into()
}
