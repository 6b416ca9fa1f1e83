//! Waiting for udev, which replaces the random MAC of a new interface (`MACAddressPolicy=persistent`
//! in systemd.link(5)).
//!
//! It spares a MAC that was set before it looked, but some time passes between its looking and its
//! writing. So the MAC is set, udev is waited for if it may have looked already, and the MAC is set again.

use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use super::description::HostInterface;

/// It exists from before udev starts on an event until it has none left. So there is no wait where
/// udev is idle or absent.
const QUEUE: &str = "/run/udev/queue";
/// An interface has its entry there once all rules have been applied to it.
const DATABASE: &str = "/run/udev/data";
/// For a udev that is stuck, or that is busy with the devices of another network namespace.
const LIMIT: Duration = Duration::from_secs(5);
const INTERVAL: Duration = Duration::from_millis(5);

impl HostInterface {
    /// Returns once udev has either finished with this new interface, or not begun.
    pub fn wait_for_udev(self) {
        let (entry, start) = (Path::new(DATABASE).join(format!("n{}", self.index)), Instant::now());
        while Path::new(QUEUE).exists() && !entry.exists() && start.elapsed() < LIMIT {
            thread::sleep(INTERVAL);
        }
    }
}
