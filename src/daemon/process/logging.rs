//! Which records are logged.

use clap::{ArgAction, Args};
use log::{Level, Log, Metadata, Record};

use super::stderr;
use crate::usage::with_flags;

#[derive(Args, Clone, Copy, Default)]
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

struct Logger;

impl Log for Logger {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.level() <= Level::Warn || metadata.target().starts_with("ipoib")
    }

    fn log(&self, record: &Record<'_>) {
        if self.enabled(record.metadata()) {
            stderr::write(stderr::line(record.level(), &with_flags(&record.args().to_string())));
        }
    }

    fn flush(&self) {
        stderr::flush();
    }
}

pub fn start() {
    // It fails only if the program that called `run_command_line` has a logger of its own.
    let _ = log::set_logger(&Logger);
    Verbosity::default().apply(Level::Info);
}
