//! `ipoib up`: runs the driver in the foreground.

use std::path::PathBuf;

use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::process::logging::Verbosity;
use crate::daemon::process::{output, signals};
use crate::daemon::settings::{Settings, file};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    settings: Settings,
    /// Read settings from this TOML file; flags override it
    ///
    /// Its keys are the long options, with `interface` and `log-level`. A switch is turned off as
    /// in --persist=false.
    #[arg(long, value_name = "FILE", help_heading = "Service")]
    config: Option<PathBuf>,
    /// Check the settings and print them in TOML as they were understood, without opening anything
    #[arg(long, help_heading = "Service")]
    check: bool,
}

pub fn run(arguments: Arguments, verbosity: Verbosity) -> anyhow::Result<()> {
    // Signals come first, since even reading the file may block.
    let mailbox = Mailbox::create()?;
    signals::stop_on_signals(mailbox)?;

    let file = arguments.config.as_deref().map(file::load).transpose()?.unwrap_or_default();
    verbosity.apply(file.log_level.unwrap_or(log::Level::Info));
    let settings = arguments.settings.or(file.settings);
    settings.check(arguments.config.as_deref())?;
    if arguments.check {
        return output::print(&file::render(&settings));
    }
    crate::daemon::run(&settings, mailbox)
}
