//! What became of the records, for a person or a program.

use ipoib_netstack::{DropReason, Mtu};

use crate::capture::Skip;
use crate::replay::tables::{self, Table};
use crate::replay::{Options, Side, Summary};

/// How many unmapped tags a hint spells out.
const MAX_TAGS_SHOWN: usize = 8;

pub fn json(summary: &Summary) -> String {
    let from_ethernet = summary.from == Side::Ethernet;
    let object = serde_json::json!({
        "converted": summary.converted,
        "cut_off": summary.is_cut_off,
        "damage": summary.damage,
        "from": if from_ethernet { "ethernet" } else { "infiniband" },
        "full_tables": summary.full_tables,
        "read": summary.read,
        "skipped": summary.skipped,
        "unmapped_vlans": summary.unmapped_vlans,
        "written": summary.written,
    });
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
    for skip in Skip::all() {
        if let Some(count) = summary.skipped.get(skip.name()) {
            let (name, meaning) = (skip.name(), skip.meaning());
            text += &format!("  skipped   {count:>width$}  {name}: {meaning}\n");
            text.extend(
                hint(skip, summary, options).map(|hint| format!("{:1$}{hint}\n", "", width + 14)),
            );
        }
    }
    text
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
fn hint(skip: Skip, summary: &Summary, options: &Options) -> Option<String> {
    let from_ethernet = summary.from == Side::Ethernet;
    match skip {
        Skip::Dropped(DropReason::UnmappedVlan) => {
            let flags: String = (summary.unmapped_vlans.iter().take(MAX_TAGS_SHOWN))
                .map(|tag| format!(" --vlan {tag}={:#x}", 0x8000 | tag))
                .collect();
            let more = if summary.unmapped_vlans.len() > MAX_TAGS_SHOWN { " ..." } else { "" };
            Some(format!("To convert them, pass for example{flags}{more}"))
        }
        Skip::Dropped(DropReason::TooBig) if from_ethernet && options.mtu < Mtu::BYTES_4096 => {
            Some("With --mtu 4096, IP packets of up to 4092 bytes fit.".into())
        }
        Skip::OtherDirection => {
            let other = if from_ethernet { "infiniband" } else { "ethernet" };
            Some(format!("To convert those instead, pass --from {other}"))
        }
        _ => None,
    }
}
