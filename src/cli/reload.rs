//! `ipoib reload`: has a running driver apply its configuration file again.

use crate::daemon::handover::request;
use crate::daemon::host::InterfaceName;

#[derive(clap::Args)]
pub struct Arguments {
    /// The interface, in this network namespace [default: ib0, or else the only driver's]
    #[arg(value_name = "IFNAME")]
    interface: Option<InterfaceName>,
}

pub fn run(Arguments { interface }: Arguments) -> anyhow::Result<()> {
    let name = request::reload(interface.as_ref())?;
    log::info!("{name}: reloaded");
    Ok(())
}
