//! A report as a person reads it.

use std::fmt::Display;

use ipoib_netstack::DropReason;

use crate::daemon::control::report::{Counts, Report, State};

macro_rules! row {
    ($($cell:expr),* $(,)?) => { vec![$($cell.to_string()),*] };
}

pub fn render(report: &Report) -> String {
    let mut text = format!("{}: {}\n", report.interface, state(&report.state));
    text += &columns(summary(report));
    text += &section(
        row!["PARTITION", "VLAN", "MTU", "Q_KEY", "RATE", "STATE"],
        report.partitions.iter().map(|it| {
            row![it.pkey, or_dash(&it.vlan), or_dash(&it.mtu), or_dash(&it.qkey)]
                .into_iter()
                .chain([or_dash(&it.rate), state(&it.state)])
                .collect()
        }),
    );
    text += &section(
        row!["STATION", "VLAN", "LINK ADDRESS"],
        report.stations.iter().map(|it| row![it.mac, or_dash(&it.vlan), or_dash(&it.link_address)]),
    );
    text += &section(
        row!["PEER", "VLAN", "GID", "QPN", "LID", "PATH"],
        (report.peers.iter())
            .map(|it| row![it.mac, or_dash(&it.vlan), it.gid, it.qpn, or_dash(&it.lid), it.path]),
    );
    text += &section(
        row!["GROUP", "VLAN", "MLID", "ROLE", "JOIN"],
        report.groups.iter().map(|it| {
            let mlid = it.mlid.map(|mlid| format!("{mlid:#06x}"));
            let role = if it.listening { "listening" } else { "sending" };
            row![it.mgid, or_dash(&it.vlan), or_dash(&mlid), role, it.join]
        }),
    );
    text += &section(
        row!["POOL", "SLOTS", "BYTES EACH", "FREE", "HELD", "PARKED", "POSTED"],
        (report.pools.iter().rev()).map(|(name, it)| {
            row![name, it.slots, it.slot_bytes, it.free, it.held, it.parked, it.posted]
        }),
    );
    text += &section(row!["COUNTER", "COUNT"], nonzero(&report.counters));
    text += &section(
        row!["DROPPED", "COUNT", "MEANING"],
        nonzero(&report.drops).map(|mut row| {
            let reason = DropReason::ALL.iter().find(|reason| reason.name() == row[0]);
            row.extend(reason.map(|reason| reason.meaning().into()));
            row
        }),
    );
    text + &section(row!["ADAPTER COUNTER", "COUNT"], nonzero(&report.adapter_counters))
}

fn summary(report: &Report) -> Vec<Vec<String>> {
    let offload = if report.offload { "on" } else { "off" };
    let mut rows = vec![
        row!["ethernet", format!("{}, MTU {}, offloads {offload}", report.mac, report.mtu)],
        row!["device", report.device],
    ];
    if let Some(it) = &report.port {
        let port = format!("{}, LID {}, {}, MTU {}", it.state, it.lid, it.rate, it.mtu);
        let silence = if report.subnet_manager_silent { ", not answering" } else { "" };
        rows.push(row!["port", port]);
        rows.push(row!["GID", it.gid]);
        rows.push(row!["subnet manager", format!("LID {}{silence}", it.sm_lid)]);
    }
    rows.extend(report.addresses.iter().map(|address| row!["address", address]));
    rows.extend(report.dma_probe.iter().map(|probe| row!["DMA probe", probe]));
    rows.extend(report.first_error.iter().map(|error| row!["first error", error]));
    rows.extend((report.capture.iter()).map(|it| {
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

fn columns(rows: Vec<Vec<String>>) -> String {
    let width = |column| rows.iter().filter_map(|row| row.get(column)).map(String::len).max();
    let widths: Vec<usize> = (0..).map_while(|column: usize| width(column)).collect();
    let lines = rows.iter().map(|row| {
        let cells = row.iter().zip(&widths).map(|(cell, width)| format!("  {cell:width$}"));
        format!("{}\n", cells.collect::<String>().trim_end())
    });
    lines.collect()
}
