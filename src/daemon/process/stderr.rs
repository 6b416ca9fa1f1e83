//! Gets log lines to stderr. A command waits for its reader, but the driver never does.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, thread};

use log::Level;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::threads;
use crate::usage::printable;

/// Past this, the oldest line makes room: the last ones say why the driver ended.
const MOST_LINES: usize = 1024;
/// How long a stalled reader may hold up the exit.
const FLUSH_LIMIT: Duration = Duration::from_millis(500);
const FLUSH_STEP: Duration = Duration::from_millis(1);

/// Who writes a line.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Writer {
    /// Whoever logs it, however long that takes.
    Caller,
    /// Whoever logs it or a later one, if stderr has room. A process that is yet to give up root
    /// must have no second thread.
    CallerIfRoom,
    Thread,
}

struct Backlog {
    writer: Writer,
    lines: VecDeque<String>,
    is_writing: bool,
    lost: u64,
    /// Lost lines that the log has not been told of.
    unreported: u64,
}

impl Backlog {
    const fn new() -> Self {
        let lines = VecDeque::new();
        Self { writer: Writer::Caller, lines, is_writing: false, lost: 0, unreported: 0 }
    }

    fn push(&mut self, line: String) {
        if self.lines.len() == MOST_LINES {
            self.lines.pop_front();
            self.lost += 1;
            self.unreported += 1;
        }
        self.lines.push_back(line);
    }
}

/// It is never held during a write.
static BACKLOG: Mutex<Backlog> = Mutex::new(Backlog::new());
static QUEUED: Condvar = Condvar::new();

fn backlog() -> MutexGuard<'static, Backlog> {
    BACKLOG.lock().unwrap_or_else(PoisonError::into_inner)
}

/// From now on a line that stderr has no room for is queued.
pub fn stop_waiting() {
    backlog().writer = Writer::CallerIfRoom;
}

/// From now on no caller writes, since a file has room even while its disk or server hangs.
pub fn start_thread() {
    let write_for_ever = || {
        loop {
            drop(QUEUED.wait_while(backlog(), |it| it.lines.is_empty() || it.is_writing));
            write_next();
        }
    };
    if threads::spawn("log", "a log file that hangs stops traffic", write_for_ever) {
        backlog().writer = Writer::Thread;
    }
}

pub fn lost_lines() -> u64 {
    backlog().lost
}

pub fn write(line: String) {
    let mut backlog = backlog();
    if backlog.writer == Writer::Caller {
        drop(backlog);
        return drop(write_all(&line));
    }
    backlog.push(line);
    drop(backlog);
    pass_on();
}

/// Waits briefly for the queued lines to be written.
pub fn flush() {
    let deadline = Instant::now() + FLUSH_LIMIT;
    let is_done = |backlog: &Backlog| backlog.lines.is_empty() && !backlog.is_writing;
    while !is_done(&backlog()) && Instant::now() < deadline {
        pass_on();
        thread::sleep(FLUSH_STEP);
    }
}

fn pass_on() {
    QUEUED.notify_one();
    if backlog().writer == Writer::CallerIfRoom {
        while has_room(Some(&Timespec::default())) && write_next() {}
    }
}

/// Returns false if there is no line, or another thread is writing one.
fn write_next() -> bool {
    let (mut text, unreported) = {
        let mut backlog = backlog();
        let next = if backlog.is_writing { None } else { backlog.lines.pop_front() };
        let Some(line) = next else { return false };
        backlog.is_writing = true;
        (line, mem::take(&mut backlog.unreported))
    };
    if unreported > 0 {
        let notice = format!(
            "{unreported} log lines were lost, because stderr did not take them; check its reader \
             or its disk"
        );
        text.insert_str(0, &line(Level::Warn, &notice));
    }
    let has_failed = write_all(&text).is_err();
    let mut backlog = backlog();
    backlog.is_writing = false;
    if has_failed {
        backlog.lost += 1;
        backlog.unreported += unreported + 1;
    }
    QUEUED.notify_one();
    true
}

fn write_all(text: &str) -> io::Result<()> {
    let mut rest = text.as_bytes();
    while !rest.is_empty() {
        match io::stderr().write(rest) {
            Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
            Ok(len) => rest = &rest[len..],
            // Any process that shares the descriptor can make it non-blocking.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => _ = has_room(None),
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Also true if a write would fail at once.
fn has_room(timeout: Option<&Timespec>) -> bool {
    poll(&mut [PollFd::new(&io::stderr(), PollFlags::OUT)], timeout) == Ok(1)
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
    stream.is_ok_and(|stream| std::env::var("JOURNAL_STREAM") == Ok(stream))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_backlog_keeps_the_last_lines_and_counts_the_others() {
        let mut backlog = Backlog::new();
        (0..MOST_LINES + 3).for_each(|number| backlog.push(number.to_string()));
        assert!(backlog.lines.iter().cloned().eq((3..MOST_LINES + 3).map(|it| it.to_string())));
        assert_eq!((backlog.lost, backlog.unreported), (3, 3));
    }
}
