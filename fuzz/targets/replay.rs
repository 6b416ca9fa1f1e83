//! A capture file, through a real link and the software adapter.
#![no_main]

use ipoib::replay::{self, Options};

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(outcome) = replay::run(file, &Options::default()) else { return };
    let summary = &outcome.summary;
    assert_eq!(summary.read, summary.converted + summary.skipped.values().sum::<u64>());
    assert_eq!(summary.written, (outcome.sent.len() + outcome.delivered.len()) as u64);
    assert!(outcome.sent.iter().all(|datagram| datagram.payload.len() <= 2048));
});
