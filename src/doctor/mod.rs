//! Tries each step of `ipoib up`, short of creating an interface, and names what fails.

mod fabric;
mod host;
mod report;

use self::report::Report;
use crate::{Config, DeviceName, PortOptions};

pub fn examine(device: &DeviceName, options: &PortOptions, config: Config) -> Report {
    let mut report = Report::default();
    host::check_tun(&mut report);
    fabric::check(device, options, config, &mut report);
    report
}
