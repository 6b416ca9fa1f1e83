//! `ipoib demo`: two nodes on a private software fabric, with no root and no hardware.

mod nodes;
mod ping;
mod smoltcp_nodes;
mod story;
mod tap_nodes;

use crate::daemon::process::output;
use crate::port::DeviceName;

pub fn run() -> anyhow::Result<()> {
    let fabric = DeviceName::private_fabric()?;
    let stage = tap_nodes::start(&fabric).or_else(|why| {
        output::print(&format!(
            "TAP nodes are not available here: {why:#}.\nThe demo uses smoltcp nodes instead.\n\n"
        ))?;
        smoltcp_nodes::start(&fabric)
    })?;
    story::tell(stage)
}
