//! Which records are logged, and the form of their lines.

use std::sync::LazyLock;
use std::{env, io};

use clap::{ArgAction, Args};
use log::{Level, Log, Metadata, Record};

use super::stderr;
use crate::usage::{printable, with_flags};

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
            stderr::write(line(record.level(), &with_flags(&record.args().to_string())));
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

/// One line, whatever `text` holds.
pub(super) fn line(level: Level, text: &str) -> String {
    static IS_JOURNAL: LazyLock<bool> = LazyLock::new(is_journal);
    // The journal takes a line's priority from a prefix (sd-daemon(3)).
    let (priority, word) = match level {
        Level::Error => ("<3>", "error: "),
        Level::Warn => ("<4>", "warning: "),
        Level::Info => ("<6>", ""),
        Level::Debug | Level::Trace => ("<7>", "debug: "),
    };
    format!("{}{word}{}\n", if *IS_JOURNAL { priority } else { "" }, printable(text))
}

/// The variable is inherited even where stderr was redirected, so it names the stream
/// (systemd.exec(5)).
fn is_journal() -> bool {
    let stream = rustix::fs::fstat(io::stderr()).map(|it| format!("{}:{}", it.st_dev, it.st_ino));
    stream.is_ok_and(|stream| env::var("JOURNAL_STREAM") == Ok(stream))
}
