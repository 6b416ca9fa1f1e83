#![no_main]

/// The daemon's modules are private, so these few are compiled here a second time.
#[path = "../../src/daemon"]
#[expect(dead_code, reason = "the switch uses more of a card")]
mod daemon {
    pub mod vhost {
        mod card;
        mod memory;
        mod prefetch;
        mod ring;
        mod shrinkage;
        pub mod tests {
            pub mod scramble;
        }
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| daemon::vhost::tests::scramble::scramble(bytes));
