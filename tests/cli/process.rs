//! Running programs, and waiting for what they do.

use std::fs;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

/// Generous, since it is reached only when a test fails.
pub const PATIENCE: Duration = Duration::from_secs(40);

/// A command from words with no spaces in them. `ipoib` is the binary under test.
pub fn command(line: &str) -> Command {
    let mut words = line
        .split_whitespace()
        .map(|word| if word == "ipoib" { crate::sandbox::binary() } else { word });
    let mut command = Command::new(words.next().unwrap());
    command.args(words).stdin(Stdio::null()).env_remove("NOTIFY_SOCKET").env("LC_ALL", "C");
    command
}

/// Standard output of a command that must succeed.
#[track_caller]
pub fn run(line: &str) -> String {
    let output = command(line).output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.success(), "{line}\n{stdout}{}", String::from_utf8_lossy(&output.stderr));
    stdout
}

pub fn succeeds(line: &str) -> bool {
    command(line).output().is_ok_and(|output| output.status.success())
}

/// Checks that the command gives exactly one error, with each of `words` in it.
#[track_caller]
pub fn assert_fails(line: &str, code: i32, words: &[&str]) {
    let mut process = Background::start(command(line));
    let (status, log) = (process.wait(), process.log());
    assert_eq!(status.code(), Some(code), "{line}\n{log}");
    let errors: Vec<_> = log.lines().filter(|line| line.starts_with("error: ")).collect();
    assert_eq!(errors.len(), 1, "{line}\n{log}");
    for word in words {
        assert!(errors[0].contains(word), "{line}: no `{word}` in\n{log}");
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "timed out waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A program that is killed when dropped, and whose output is shown if the test has failed.
pub struct Background {
    child: Child,
    log: NamedTempFile,
}

impl Background {
    pub fn start(command: Command) -> Self {
        Self::start_with(command, None)
    }

    /// What goes to `stderr` is not in the log.
    pub fn start_with(mut command: Command, stderr: Option<Stdio>) -> Self {
        let log = NamedTempFile::new().unwrap();
        let open = || fs::File::options().append(true).open(&log).unwrap();
        let stderr = stderr.unwrap_or_else(|| open().into());
        Self { child: command.stdout(open()).stderr(stderr).spawn().unwrap(), log }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn has_ended(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until("the process has ended", || self.has_ended());
        self.child.wait().unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
        if std::thread::panicking() {
            eprintln!("--- output of process {}\n{}", self.pid(), self.log());
        }
    }
}
