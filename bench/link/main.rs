//! Measures the library with no TAP. Each mode prints `name=value` pairs, for `bench/run`.

#[cfg(feature = "tokio")]
mod asynchronous;
mod frames;
mod packets;
mod scale;
mod segments;
mod tcp;

use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Duration;

use ipoib::internal::Runtime;
use ipoib::{Config, DeviceName, PortOptions};

const USAGE: &str =
    "usage: link packets | tcp | tokio | segments [PACKETS] | scale PEERS GROUPS [PACKETS]";
const RUN_TIME: Duration = Duration::from_secs(2);

fn open(fabric: &DeviceName) -> Runtime {
    Runtime::open(fabric, PortOptions::default(), Config::default()).expect("the software fabric")
}

/// Starts this program again as the other end, on a fabric that only the two share.
fn spawn_peer(mode: &str, fabric: &str) -> Child {
    let program = std::env::current_exe().expect("the program's path");
    Command::new(program)
        .args([mode, fabric])
        .stdin(Stdio::null())
        .spawn()
        .expect("a second process")
}

fn main() -> ExitCode {
    let arguments: Vec<String> =
        std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let words: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let number = |word: &str| word.parse::<usize>().expect(USAGE);
    let fabric = format!("soft:bench-{}", std::process::id());
    match words[..] {
        ["packets"] => packets::receive(&fabric),
        ["packets-sender", fabric] => packets::send(fabric),
        ["tcp"] => tcp::receive(&fabric),
        ["tcp-sender", fabric] => tcp::send(fabric),
        #[cfg(feature = "tokio")]
        ["tokio"] => asynchronous::receive(&fabric),
        #[cfg(feature = "tokio")]
        ["tokio-sender", fabric] => asynchronous::send(fabric),
        ["segments"] => segments::run(2_000_000),
        ["segments", packets] => segments::run(number(packets)),
        ["scale", peers, groups] => scale::run(number(peers), number(groups), 2_000_000),
        ["scale", peers, groups, packets] => {
            scale::run(number(peers), number(groups), number(packets))
        }
        [] => println!("{USAGE}; `make bench` runs them all"),
        _ => {
            eprintln!("{USAGE}");
            return ExitCode::from(2);
        }
    }
    ExitCode::SUCCESS
}
