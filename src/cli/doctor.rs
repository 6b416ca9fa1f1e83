//! `ipoib doctor`: tries each step of `up`, short of creating an interface, and names what fails.

use std::net::IpAddr;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use ipoib_netstack::PKey;
use ipoib_netstack::internal::can_be_owned;

use crate::daemon::process::output;
use crate::daemon::settings::{Settings, file, parse};
use crate::doctor::{Patient, examine, quote};
use crate::memory::PoolMemory;
use crate::port::DeviceName;
use crate::usage::UsageError;

#[derive(Args)]
pub struct Arguments {
    /// Check the settings of this file for `ipoib up`; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// A verbs port, its GUID, or soft[:NAME] for a software fabric; repeatable [default: the first active InfiniBand port]
    #[arg(long, value_name = "DEV[:PORT]")]
    device: Vec<DeviceName>,
    /// The partition to check [default: the first in the port's table]
    #[arg(long, value_name = "HEX")]
    pkey: Option<PKey>,
    /// The memory to probe: heap, hugepages, file:PATH or dmabuf:PATH [default: heap]
    #[arg(long, value_name = "KIND")]
    pool_memory: Option<PoolMemory>,
    /// Where in that memory the pools begin [default: 0]
    #[arg(long, value_name = "BYTES", value_parser = parse::offset)]
    pool_offset: Option<u64>,
    /// Say why this host does or does not reach that IP address on the link
    ///
    /// Beside a running driver, its port and partition are the defaults.
    #[arg(long, value_name = "ADDRESS", value_parser = peer)]
    peer: Option<IpAddr>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

/// As `ip address` and `ping` print one: a prefix length or an interface may follow it.
fn peer(text: &str) -> Result<IpAddr, String> {
    let address = text.trim().split(['/', '%']).next().and_then(|address| address.parse().ok());
    address.map(|ip: IpAddr| ip.to_canonical()).filter(|&ip| can_be_owned(ip)).ok_or_else(|| {
        format!("`{text}` is not a host's IP address; expected one such as 10.0.0.1 or fd00::1")
    })
}

pub fn run(arguments: Arguments) -> anyhow::Result<ExitCode> {
    let Arguments { config, device, pkey, pool_memory, pool_offset, peer, json } = arguments;
    let flags = (device.iter().map(|device| format!("--device {device}")))
        .chain(pkey.map(|pkey| format!("--pkey {pkey}")))
        .chain(pool_memory.as_ref().map(|it| format!("--pool-memory {}", quote(&it.to_string()))))
        .chain(pool_offset.map(|offset| format!("--pool-offset {offset:#x}")))
        .collect();
    let (config, given) = (
        config.as_deref(),
        Settings { device, pkey, pool_memory, pool_offset, ..Settings::default() },
    );
    let settings = given.or(config.map(file::load).transpose()?.unwrap_or_default().settings);
    if config.is_some() {
        settings.check(config)?;
    }
    settings.placed_memory().map_err(|error| UsageError(error.to_string()))?;
    // The link would log what the findings say anyway.
    if log::max_level() < log::LevelFilter::Debug {
        log::set_max_level(log::LevelFilter::Off);
    }
    let findings = examine(Patient { settings, config, flags, peer });
    log::set_max_level(log::LevelFilter::Error);
    output::print(&if json { findings.to_json() } else { findings.to_string() })?;
    Ok(if findings.is_healthy() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
