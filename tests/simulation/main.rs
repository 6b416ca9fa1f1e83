//! Many links on one fabric and a manual clock, through storms of faults.
//!
//! A seed decides a whole world. After every step each slot must have exactly one owner; after every
//! storm all traffic must resume unaided; at the end every slot must be back.
//!
//! `IPOIB_SIM_STEPS` sets how long it runs, and `IPOIB_SIM_SEED` the first world's seed.

extern crate alloc;

#[path = "../../netstack/examples/firmware/cache.rs"]
mod cache;
mod crew;
mod crowd;
mod faults;
mod host;
mod node;
mod world;

use std::{env, thread};

use crate::world::{Summary, World};

const QUICK_STEPS: u64 = 30_000;

fn setting(name: &str) -> Option<u64> {
    env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} is no number")))
}

/// Names the seed if its world panics, wherever that happens.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!(
                "seed {0} failed; repeat it with\n    \
                 IPOIB_SIM_SEED={0} IPOIB_SIM_STEPS=1 cargo test --test simulation storms",
                self.0
            );
        }
    }
}

fn live(seed: u64, summary: &mut Summary) {
    let _seed = Seed(seed);
    World::new(seed, summary).live();
}

#[test]
fn links_outlive_storms_of_faults() {
    let first = setting("IPOIB_SIM_SEED").unwrap_or(1);
    let steps = setting("IPOIB_SIM_STEPS").unwrap_or(QUICK_STEPS);
    let (mut summary, mut seed) = (Summary::default(), first);
    while summary.steps < steps {
        live(seed, &mut summary);
        seed = seed.wrapping_add(1);
    }
    println!("seeds {first} to {}: {summary}", seed.wrapping_sub(1));
    if steps >= QUICK_STEPS {
        assert_eq!(summary.faults.len(), faults::ALL.len(), "some fault never struck");
    }
}

#[test]
fn a_seed_decides_every_packet() {
    let digest = |seed| {
        let mut summary = Summary::default();
        live(seed, &mut summary);
        summary.digest
    };
    let first = digest(1);
    assert_eq!(first, digest(1));
    assert_ne!(first, digest(2));
}
