//! Log lines, which go to stderr.

use std::io::Write;

use clap::{ArgAction, Args, ValueEnum};
use log::{Level, LevelFilter};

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
    /// The level that the flags ask for, if any was given.
    pub fn level(self) -> Option<LogLevel> {
        match (self.quiet, self.verbose) {
            (true, _) => Some(LogLevel::Warn),
            (false, 0) => None,
            (false, 1) => Some(LogLevel::Debug),
            (false, _) => Some(LogLevel::Trace),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum LogLevel {
    Error,
    Warn,
    Info,
    Debug,
    Trace,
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
            writeln!(out, "{prefix}{}", record.args())
        })
        .init();
    set_level(verbosity.level().unwrap_or(LogLevel::Info));
}

pub fn set_level(level: LogLevel) {
    log::set_max_level(match level {
        LogLevel::Error => LevelFilter::Error,
        LogLevel::Warn => LevelFilter::Warn,
        LogLevel::Info => LevelFilter::Info,
        LogLevel::Debug => LevelFilter::Debug,
        LogLevel::Trace => LevelFilter::Trace,
    });
}
