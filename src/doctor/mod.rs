//! Tries each step of `ipoib up`, short of creating an interface, and names what fails.

mod fabric;
mod findings;
mod host;

use ipoib_netstack::Config;

use self::findings::Findings;
use crate::port::{DeviceName, PortOptions};

pub fn examine(device: &DeviceName, options: PortOptions, config: Config) -> Findings {
    let mut findings = Findings::new();
    host::check_tun(&mut findings);
    fabric::check(device, options, config, &mut findings);
    findings
}
