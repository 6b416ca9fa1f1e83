//! `ipoib doctor`: tries each step of `up`, short of creating an interface, and names what fails.

use std::process::ExitCode;

use clap::Args;
use ipoib_netstack::{Config, PKey};

use crate::daemon::process::output;
use crate::memory::PoolMemory;
use crate::port::{DeviceName, PortOptions};

#[derive(Args)]
pub struct Arguments {
    /// A verbs port, or soft[:NAME] for a software fabric [default: the first active InfiniBand port]
    #[arg(long, value_name = "DEV[:PORT]")]
    device: Option<DeviceName>,
    /// The partition to check [default: the first in the port's table]
    #[arg(long, value_name = "HEX")]
    pkey: Option<PKey>,
    /// The memory to probe: heap, hugepages or file:PATH [default: heap]
    #[arg(long, value_name = "KIND")]
    pool_memory: Option<PoolMemory>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    // The link would log what the findings say anyway.
    if log::max_level() < log::LevelFilter::Debug {
        log::set_max_level(log::LevelFilter::Off);
    }
    let pool_memory = arguments.pool_memory.unwrap_or_default();
    let options = PortOptions { pool_memory, ..PortOptions::default() };
    let mut config = Config::default();
    config.pkey = arguments.pkey;

    let findings = crate::doctor::examine(&arguments.device.unwrap_or_default(), options, config);

    log::set_max_level(log::LevelFilter::Error);
    output::print(&if arguments.json { findings.to_json() } else { findings.to_string() })?;
    Ok(if findings.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
