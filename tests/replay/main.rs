//! Replay: the files it reads, what it makes of them, and the command around it.

mod build;
#[cfg(feature = "cli")]
mod command;
mod containers;
mod damage;
mod ethernet;
mod framing;
mod infiniband;
mod recordings;
mod tables;

use std::path::{Path, PathBuf};

use ipoib::replay::{Options, Outcome, Summary};

fn recording_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("pcaps").join(name)
}

fn recording(name: &str) -> Vec<u8> {
    std::fs::read(recording_path(name)).unwrap()
}

fn replay(capture: &[u8]) -> Outcome {
    replay_with(capture, |_| {})
}

/// Also checks that every record is accounted for.
fn replay_with(capture: &[u8], change: impl FnOnce(&mut Options)) -> Outcome {
    let mut options = Options::default();
    change(&mut options);
    let outcome = ipoib::replay::run(capture, &options).unwrap();
    let summary = &outcome.summary;
    assert_eq!(summary.read, summary.converted + summary.skipped.values().sum::<u64>());
    assert_eq!(summary.written as usize, outcome.sent.len() + outcome.delivered.len());
    outcome
}

fn refusal(capture: &[u8]) -> String {
    ipoib::replay::run(capture, &Options::default()).unwrap_err().to_string()
}

fn skipped(summary: &Summary) -> Vec<(&'static str, u64)> {
    summary.skipped.clone().into_iter().collect()
}
