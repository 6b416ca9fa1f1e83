//! `ipoib up`: runs the driver in the foreground.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::daemon::control::channel;
use crate::daemon::process::logging::{self, Verbosity};
use crate::daemon::process::signals;
use crate::daemon::settings::{Options, file as config};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    options: Options,
    /// Read settings from this TOML file; flags override it
    #[arg(long, value_name = "FILE", help_heading = "Service")]
    config: Option<PathBuf>,
    /// Check the settings and print them as they were understood, without opening anything
    #[arg(long, help_heading = "Service")]
    check: bool,
}

pub fn run(arguments: Arguments, verbosity: Verbosity) -> anyhow::Result<ExitCode> {
    let (remote, inbox) = channel::channel()?;
    signals::stop_on_signals(remote.doorbell.clone())?;

    let file = arguments.config.as_deref().map(config::load).transpose()?.unwrap_or_default();
    if let Some(level) = verbosity.level().or(file.log_level) {
        logging::set_level(level);
    }
    let options = arguments.options.or(file.options);
    options.check()?;
    if arguments.check {
        super::output::print(&config::render(&options))?;
        return Ok(ExitCode::SUCCESS);
    }
    crate::daemon::run(&options, remote, inbox)?;
    Ok(ExitCode::SUCCESS)
}
