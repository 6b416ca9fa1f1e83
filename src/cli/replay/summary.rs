//! What became of the records, for a person or a program.

use ipoib_netstack::{DropReason, Mtu};
use serde_json::{Value, json};

use crate::capture::Skip;
use crate::port::DeviceName;
use crate::replay::live::Played;
use crate::replay::tables::{self, Table};
use crate::replay::{Options, Side, Summary};

/// How many tags or addresses a line spells out.
const MAX_SHOWN: usize = 8;

pub fn json(summary: &Summary) -> String {
    let own = json!({ "converted": summary.converted, "written": summary.written });
    with_shared_keys(own, summary)
}

pub fn json_of_play(played: &Played, is_stopped: bool) -> String {
    let Played { summary, answered, live, dropped, .. } = played;
    let own = json!({
        "answered": answered.values().sum::<u64>(),
        "answers": answered,
        "dropped": dropped,
        "interrupted": is_stopped,
        "live": live,
        "sent": summary.converted,
    });
    with_shared_keys(own, summary)
}

fn with_shared_keys(mut object: Value, summary: &Summary) -> String {
    let from = if summary.from == Side::Ethernet { "ethernet" } else { "infiniband" };
    for (key, value) in [
        ("cut_off", json!(summary.is_cut_off)),
        ("damage", json!(summary.damage)),
        ("from", json!(from)),
        ("full_tables", json!(summary.full_tables)),
        ("read", json!(summary.read)),
        ("skipped", json!(summary.skipped)),
        ("unmapped_vlans", json!(summary.unmapped_vlans)),
    ] {
        object[key] = value;
    }
    object.sort_all_objects();
    format!("{object:#}\n")
}

pub fn text(summary: &Summary, options: &Options) -> String {
    let title = match summary.from {
        Side::Ethernet => "Ethernet to InfiniBand",
        _ => "InfiniBand to Ethernet",
    };
    let width = summary.read.max(summary.written).to_string().len();
    let mut text = format!("{title}\n");
    let totals =
        [("read", summary.read), ("converted", summary.converted), ("written", summary.written)];
    for (name, count) in totals {
        text += &format!("  {name:<9} {count:>width$}\n");
    }
    text + &skips(summary, width, options.mtu < Mtu::BYTES_4096)
}

pub fn text_of_play(played: &Played, device: &DeviceName, is_stopped: bool) -> String {
    let Played { summary, answered, live, dropped, .. } = played;
    let answers: u64 = answered.values().sum();
    let width = summary.read.max(answers).to_string().len();
    let kinds = answered.iter().filter(|&(_, &count)| count > 0);
    let kinds: Vec<_> = kinds.map(|(kind, count)| format!("{count} {kind}")).collect();
    let live = match live.len() {
        0 => "none of the capture's addresses; check --device and --pkey".into(),
        _ => some_of(live.iter().map(ToString::to_string)),
    };
    [
        format!("Played onto {device}{}\n", if is_stopped { ", until it was stopped" } else { "" }),
        format!("  read      {:>width$}\n", summary.read),
        format!("  sent      {:>width$}\n", summary.converted),
        skips(summary, width, false),
        dropped
            .iter()
            .map(|(name, count)| format!("  dropped   {count:>width$}  {name}\n"))
            .collect(),
        format!("  answered  {answers:>width$}  {}", kinds.join(", ")).trim_end().to_owned(),
        format!("\n  live      {live}\n"),
    ]
    .concat()
}

fn skips(summary: &Summary, width: usize, has_larger_mtu: bool) -> String {
    let mut text = String::new();
    for skip in Skip::all() {
        if let Some(count) = summary.skipped.get(skip.name()) {
            let (name, meaning) = (skip.name(), skip.meaning());
            text += &format!("  skipped   {count:>width$}  {name}: {meaning}\n");
            let hint = hint(skip, summary, has_larger_mtu);
            text.extend(hint.map(|hint| format!("{:1$}{hint}\n", "", width + 14)));
        }
    }
    text
}

fn some_of(words: impl ExactSizeIterator<Item = String>) -> String {
    let more = (words.len() > MAX_SHOWN).then(|| "...".into());
    words.take(MAX_SHOWN).chain(more).collect::<Vec<_>>().join(" ")
}

pub fn warn_of_full_tables(summary: &Summary) {
    for (Table { name, limit }, harm) in [
        (tables::ADDRESSES, "a node that was long silent may have come back with another address"),
        (tables::STATIONS, "two MACs may have had one queue pair number, or one MAC two"),
        (tables::GROUPS, "a group that was long silent may have come back with another LID"),
        (tables::DHCP, "some replies may have another chaddr or option 61 than their requests"),
        (tables::CONNECTIONS, "unfinished connected-mode messages were skipped"),
    ] {
        if summary.full_tables.contains(name) {
            log::warn!(
                "the table `{name}` filled up at {limit} entries, so {harm}; filter the capture, \
                 or convert it in parts"
            );
        }
    }
}

/// The flag that would bring those records back.
fn hint(skip: Skip, summary: &Summary, has_larger_mtu: bool) -> Option<String> {
    let from_ethernet = summary.from == Side::Ethernet;
    match skip {
        Skip::Dropped(DropReason::UnmappedVlan) => {
            let flag = |tag| format!("--vlan {tag}={:#x}", 0x8000 | tag);
            let flags = some_of(summary.unmapped_vlans.iter().map(flag));
            Some(format!("To convert them, pass for example {flags}"))
        }
        Skip::Dropped(DropReason::TooBig) if from_ethernet && has_larger_mtu => {
            Some("With --mtu 4096, IP packets of up to 4092 bytes fit.".into())
        }
        Skip::OtherDirection => {
            let other = if from_ethernet { "infiniband" } else { "ethernet" };
            Some(format!("To convert those instead, pass --from {other}"))
        }
        _ => None,
    }
}
