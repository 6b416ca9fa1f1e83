//! Log lines, which go to stderr.

use std::io::Write;

use clap::{ArgAction, Args};
use log::{Level, LevelFilter};

use crate::usage::with_flags;

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Logging")]
pub struct Verbosity {
    /// Log more; twice for everything
    #[arg(short, long, global = true, action = ArgAction::Count, conflicts_with = "quiet")]
    verbose: u8,
    /// Log only warnings and errors
    #[arg(short, long, global = true)]
    quiet: bool,
}

impl Verbosity {
    /// Logs at the level that the flags ask for, or at `otherwise` if none was given.
    pub fn apply(self, otherwise: Level) {
        let level = match (self.quiet, self.verbose) {
            (true, _) => Level::Warn,
            (false, 0) => otherwise,
            (false, 1) => Level::Debug,
            (false, _) => Level::Trace,
        };
        log::set_max_level(level.to_level_filter());
    }
}

pub fn start(verbosity: Verbosity) {
    env_logger::Builder::new()
        .filter_level(LevelFilter::Warn)
        .filter_module("ipoib", LevelFilter::Trace)
        .format(|out, record| {
            let prefix = match record.level() {
                Level::Error => "error: ",
                Level::Warn => "warning: ",
                Level::Info => "",
                Level::Debug | Level::Trace => "debug: ",
            };
            writeln!(out, "{prefix}{}", with_flags(&record.args().to_string()))
        })
        .init();
    verbosity.apply(Level::Info);
}
