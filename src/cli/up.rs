//! `ipoib up`: runs the driver in the foreground.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::daemon::Launch;
use crate::daemon::control::mailbox::Mailbox;
use crate::daemon::handover::Takeover;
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

pub fn run(arguments: Arguments, verbosity: Verbosity) -> anyhow::Result<ExitCode> {
    // Signals come first, since even reading the file may block.
    let mailbox = Mailbox::create()?;
    signals::stop_on_signals(mailbox)?;

    let (mut takeover, text) = Takeover::launched()?.unzip();
    let is_check = arguments.check;
    let outcome = understand(arguments, text.flatten(), verbosity).and_then(|launch| {
        if is_check {
            return output::print(&file::render(&launch.settings));
        }
        if takeover.is_none() && launch.settings.takeover == Some(true) {
            takeover = Takeover::of(&launch.settings.name())?;
        }
        crate::daemon::run(launch, takeover.as_ref(), mailbox)
    });
    match (outcome, takeover) {
        // The driver that carries on reports it, in the same log.
        (Err(error), Some(takeover)) if takeover.give_up(&error) && takeover.is_reload() => {
            Ok(ExitCode::FAILURE)
        }
        (outcome, _) => outcome.map(|()| ExitCode::SUCCESS),
    }
}

/// `text` takes the place of what the file holds now.
fn understand(
    Arguments { settings, config, .. }: Arguments,
    text: Option<String>,
    verbosity: Verbosity,
) -> anyhow::Result<Launch> {
    let read = |path| text.map_or_else(|| file::load(path), |text| file::understand(path, &text));
    let file = config.as_deref().map(read).transpose()?.unwrap_or_default();
    verbosity.apply(file.log_level.unwrap_or(log::Level::Info));
    let settings = settings.or(file.settings);
    settings.check(config.as_deref())?;
    // A pipe can be read only once.
    Ok(Launch { settings, file: config.is_some_and(|path| path.is_file()).then_some(file.text) })
}
