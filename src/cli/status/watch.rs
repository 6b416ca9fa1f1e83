//! `ipoib status --watch`: the counts of two statuses, as rates.

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Map, Value, json};

use super::table::{self, PARTIES, Row, cell, section};
use super::{Answers, ask};
use crate::daemon::control::drivers::PATIENCE;
use crate::daemon::host::InterfaceName;
use crate::daemon::process::output;
use crate::usage::printable;

const INTERVAL: Duration = Duration::from_secs(1);
/// The busiest stations, and as many peers. The JSON has them all.
const MOST_ROWS: usize = 16;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const COUNTS: [&str; 5] =
    ["sent_packets", "sent_bytes", "received_packets", "received_bytes", "dropped"];

/// Ends when its reader has gone. It outlasts a driver that restarts, but needs one to begin with.
pub fn run(interface: Option<&InterfaceName>, is_json: bool) -> anyhow::Result<()> {
    let sample = || (ask(interface, false, Instant::now() + PATIENCE), Instant::now());
    let (Answers { statuses: mut before, mut failures, .. }, mut then) = sample();
    if let Some(failure) = failures.pop().filter(|_| before.is_empty()) {
        return Err(failure);
    }
    loop {
        thread::sleep(INTERVAL);
        let (Answers { statuses, failures, .. }, now) = sample();
        let all = statuses.iter().map(|status| {
            let earlier = before.iter().find(|it| it["interface"] == status["interface"]);
            rates(earlier.unwrap_or(status), status, (now - then).as_secs_f64())
        });
        let text: String = if is_json {
            failures.iter().for_each(|failure| log::warn!("{failure:#}"));
            all.map(|rates| format!("{rates}\n")).collect()
        } else {
            let top = io::stdout().is_terminal().then(|| CLEAR_SCREEN.into());
            let failures = failures.iter().map(|it| printable(&format!("{it:#}")) + "\n");
            let parts = all.map(|rates| render(&rates)).chain(failures).map(|part| part + "\n");
            top.into_iter().chain(parts).collect()
        };
        if !output::print_if_read(&text)? {
            return Ok(());
        }
        (before, then) = (statuses, now);
    }
}

/// A count that has shrunk has begun again, with a new process or a new entry.
fn growth(before: &Value, after: &Value) -> u64 {
    let [before, after] = [before, after].map(|count| count.as_u64().unwrap_or_default());
    after.checked_sub(before).unwrap_or(after)
}

fn rate(before: &Value, after: &Value, seconds: f64) -> Value {
    json!((growth(before, after) as f64 / seconds * 10.0).round() / 10.0)
}

/// Each second's share of what was counted between two statuses.
fn rates(before: &Value, after: &Value, seconds: f64) -> Value {
    let of = |before: &Value, after: &Value, keys: &mut dyn Iterator<Item = &str>| {
        let rates = keys.map(|key| (key.into(), rate(&before[key], &after[key], seconds)));
        Value::Object(rates.collect())
    };
    let mut result = Map::new();
    for key in ["interface", "state", "reason", "cause", "remedy"] {
        result.insert(key.into(), after[key].clone());
    }
    let totals = of(&before["counters"], &after["counters"], &mut COUNTS[..4].iter().copied());
    result.insert("per_second".into(), totals);
    // Not even the host is listed while the adapter is away. All return with their counts.
    let was_listing = !before["stations"][0].is_null();
    let is_new = |party: &Value| {
        was_listing
            || ["sent_packets", "received_packets"].into_iter().all(|key| {
                let of_link = growth(&before["counters"][key], &after["counters"][key]);
                party["traffic"][key].as_u64().is_none_or(|count| count <= of_link)
            })
    };
    for (list, _) in PARTIES {
        let name =
            |party: &Value| (party["vlan"].as_u64(), party["mac"].as_str().map(String::from));
        let earlier = before[list].as_array().into_iter().flatten();
        let earlier: HashMap<_, _> = earlier.map(|it| (name(it), &it["traffic"])).collect();
        let parties = after[list].as_array().into_iter().flatten().map(|party| {
            let start = if is_new(party) { &Value::Null } else { &party["traffic"] };
            let before = earlier.get(&name(party)).copied().unwrap_or(start);
            json!({
                "mac": party["mac"], "vlan": party["vlan"], "addresses": party["addresses"],
                "per_second": of(before, &party["traffic"], &mut COUNTS.into_iter()),
            })
        });
        result.insert(list.into(), parties.collect());
    }
    let mut reasons =
        after["drops"].as_object().into_iter().flat_map(Map::keys).map(String::as_str);
    result.insert("drops_per_second".into(), of(&before["drops"], &after["drops"], &mut reasons));
    Value::Object(result)
}

fn number(rates: &Value, key: &str) -> f64 {
    rates[key].as_f64().unwrap_or_default()
}

/// Packets and bits, in one direction.
fn flow(rates: &Value, direction: &str) -> String {
    let bits = 8.0 * number(rates, &format!("{direction}_bytes"));
    let (unit, size) = match bits {
        ..1e6 => ("kb/s", 1e3),
        1e6..1e9 => ("Mb/s", 1e6),
        _ => ("Gb/s", 1e9),
    };
    format!("{:.0}/s, {:.1} {unit}", number(rates, &format!("{direction}_packets")), bits / size)
}

fn render(rates: &Value) -> String {
    let [sent, received] = ["sent", "received"].map(|it| flow(&rates["per_second"], it));
    let mut text = table::headline(rates) + &format!("  sent {sent}; received {received}\n");
    for (list, heading) in PARTIES {
        let mut parties: Vec<_> = rates[list].as_array().into_iter().flatten().collect();
        let load =
            |it: &Value| COUNTS.iter().map(|key| number(&it["per_second"], key)).sum::<f64>();
        parties.sort_by(|one, other| load(other).total_cmp(&load(one)));
        let row = |party: &&Value| -> Row {
            let rates = &party["per_second"];
            let [mac, vlan, addresses] = ["mac", "vlan", "addresses"].map(|key| cell(party, key));
            let dropped = format!("{:.0}/s", number(rates, "dropped"));
            vec![mac, vlan, flow(rates, "sent"), flow(rates, "received"), dropped, addresses]
        };
        let headings = [heading, "VLAN", "SENT", "RECEIVED", "DROPPED", "ADDRESSES"];
        text += &section(&headings, parties.iter().take(MOST_ROWS).map(row));
        if parties.len() > MOST_ROWS {
            text += &format!("  and {} more\n", parties.len() - MOST_ROWS);
        }
    }
    let drops = rates["drops_per_second"].as_object().into_iter().flatten();
    let drops =
        drops.filter_map(|(reason, rate)| Some((reason, rate.as_f64().filter(|&it| it > 0.0)?)));
    text + &section(
        &["DROPPED", "RATE"],
        drops.map(|(why, it)| vec![printable(why), format!("{it:.0}/s")]),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn status(packets: u64, peers: &[(&str, u64)]) -> Value {
        let peer = |&(mac, bytes)| json!({"mac": mac, "addresses": ["10.0.0.1"], "traffic": {"sent_bytes": bytes}});
        json!({
            "interface": "ib0", "state": "up",
            "counters": {"sent_packets": packets}, "drops": {"no_path": packets, "too_big": 3},
            "peers": Value::from_iter(peers.iter().map(peer)),
        })
    }

    #[test]
    fn rates_follow_each_party_through_reordering_arrival_and_a_restart() {
        let before = status(100, &[("old", 1000), ("restarted", 9000)]);
        let after = status(300, &[("new", 500_000), ("restarted", 400), ("old", 3000)]);
        let rates = rates(&before, &after, 2.0);
        let sent = |peer: usize| number(&rates["peers"][peer]["per_second"], "sent_bytes");
        assert_eq!([0, 1, 2].map(sent), [250_000.0, 200.0, 1000.0]);
        assert_eq!(rates["drops_per_second"], json!({"no_path": 100.0, "too_big": 0.0}));

        let text = render(&rates);
        let places =
            ["new", "old", "restarted"].map(|name| text.find(&format!("  {name} ")).unwrap());
        assert!(places.is_sorted() && text.contains("0/s, 2.0 Mb/s"), "{text}");
        assert!(text.contains("no_path  100/s") && !text.contains("too_big"), "{text}");
    }

    #[test]
    fn a_party_that_returns_with_its_adapter_shows_no_burst() {
        let mut after = status(300, &[("new", 0), ("back", 0)]);
        after["peers"][0]["traffic"]["sent_packets"] = 200.into();
        after["peers"][1]["traffic"]["sent_packets"] = 201.into();
        let rates = rates(&status(100, &[]), &after, 1.0);
        let sent = |peer: usize| number(&rates["peers"][peer]["per_second"], "sent_packets");
        assert_eq!([0, 1].map(sent), [200.0, 0.0]);
    }

    #[test]
    fn a_new_partys_count_may_be_ahead_of_the_links_which_waits_for_completions() {
        let (mut before, mut after) = (status(100, &[]), status(300, &[("new", 0)]));
        before["stations"] = json!([{"mac": "host"}]);
        after["peers"][0]["traffic"]["sent_packets"] = 230.into();
        let rates = rates(&before, &after, 1.0);
        assert_eq!(number(&rates["peers"][0]["per_second"], "sent_packets"), 230.0);
    }
}
