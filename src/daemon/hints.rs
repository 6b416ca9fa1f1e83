//! What a driver leaves for its next start, in a file under `/run`: what it has set on the interface,
//! and which stations and peers it had.
//!
//! It is only a hint. A file that is missing, damaged or of a later version counts as empty.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Read};
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt};
use std::sync::{Arc, Mutex, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ipoib_netstack::internal::Heritage;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

use super::control::mailbox::Mailbox;
use super::event_loop::EventLoop;
use super::frontend::Setup;
use super::host::InterfaceName;
use super::process::threads::{Doorbell, spawn};
use crate::credentials::network_namespace;

const DIRECTORY: &str = "/run/ipoib";
const VERSION: u32 = 1;
const LONGEST_FILE: u64 = 64 << 20;
/// A new address is written at once, and any other change within this time.
const INTERVAL: Timespec = Timespec { tv_sec: 5, tv_nsec: 0 };
const SHORTEST_REST: Duration = Duration::from_millis(50);
/// The rest after writing, as a multiple of the time that it took.
const REST_FACTOR: u32 = 100;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Hints {
    pub setup: Setup,
    pub link: Heritage,
}

#[derive(Serialize, Deserialize)]
struct Page {
    version: u32,
    /// The number in the file's name is given to another namespace once this one has gone.
    namespace: u64,
    hints: Hints,
}

/// The open file, which can still be written after root is dropped.
pub struct Notebook {
    file: File,
    namespace: u64,
    written: Option<Hints>,
}

impl Notebook {
    pub fn open(interface: &InterfaceName) -> Option<Self> {
        let tell = |error: &io::Error| {
            log::info!(
                "cannot keep hints in {DIRECTORY}: {error}, so silent guests are found late after \
                 a restart; give this user that directory"
            );
        };
        let file = open_file(interface).inspect_err(tell).ok()?;
        Some(Self { file, namespace: network_namespace(), written: None })
    }

    pub fn read(&self) -> Option<Hints> {
        // A driver that was killed as it wrote leaves the end of a longer text behind its own.
        let text = BufReader::new((&self.file).take(LONGEST_FILE));
        let page: Page = serde_json::Deserializer::from_reader(text).into_iter().next()?.ok()?;
        (page.version == VERSION && page.namespace == self.namespace).then_some(page.hints)
    }

    fn write(&mut self, hints: Hints) -> io::Result<()> {
        if self.written.as_ref() != Some(&hints) {
            let page = Page { version: VERSION, namespace: self.namespace, hints };
            let text = serde_json::to_vec(&page)?;
            self.file.write_all_at(&text, 0)?;
            self.file.set_len(text.len() as u64)?;
            self.written = Some(page.hints);
        }
        Ok(())
    }
}

fn open_file(interface: &InterfaceName) -> io::Result<File> {
    DirBuilder::new().recursive(true).mode(0o700).create(DIRECTORY)?;
    let directory = fs::symlink_metadata(DIRECTORY)?;
    let is_ours = [0, geteuid().as_raw()].contains(&directory.uid());
    if !directory.is_dir() || !is_ours || directory.mode() & 0o022 != 0 {
        return Err(io::Error::other("another user could write there"));
    }
    let namespace = fs::metadata("/proc/self/ns/net")?.ino();
    let path = format!("{DIRECTORY}/{interface}-{namespace}.json");
    let mut options = File::options();
    options.read(true).write(true).create(true).mode(0o600);
    options.custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// The event loop's end of the thread that keeps the notebook. The thread ends when it is dropped.
pub struct Secretary {
    desk: Arc<Desk>,
    addresses_learned: u64,
}

struct Desk {
    /// `None` once the secretary is dismissed.
    notebook: Mutex<Option<Notebook>>,
    news: Doorbell,
}

impl Secretary {
    pub fn hire(notebook: Notebook, mailbox: &'static Mailbox) -> Option<Self> {
        let desk = Arc::new(Desk { notebook: Some(notebook).into(), news: Doorbell::new().ok()? });
        let theirs = desk.clone();
        spawn("hints", "silent guests are found late after a crash", move || theirs.work(mailbox));
        Some(Self { desk, addresses_learned: 0 })
    }

    #[inline]
    pub fn follow(&mut self, addresses_learned: u64) {
        if std::mem::replace(&mut self.addresses_learned, addresses_learned) != addresses_learned {
            self.desk.news.ring();
        }
    }

    /// Writes the last hints.
    pub fn dismiss(self, hints: Hints) {
        if let Some(mut notebook) = self.desk.with_notebook(Option::take) {
            notebook.write(hints).unwrap_or_else(warn);
        }
    }
}

impl Drop for Secretary {
    fn drop(&mut self) {
        self.desk.with_notebook(Option::take);
        self.desk.news.ring();
    }
}

impl Desk {
    fn work(&self, mailbox: &Mailbox) {
        let mut is_failing = false;
        while self.with_notebook(|notebook| notebook.is_some()) {
            self.news.silence();
            let start = Instant::now();
            let hints = mailbox.ask(EventLoop::hints).flatten();
            let result =
                self.with_notebook(|it| it.as_mut().zip(hints).map(|(it, new)| it.write(new)));
            let error = result.and_then(Result::err);
            if !std::mem::replace(&mut is_failing, error.is_some()) {
                error.into_iter().for_each(warn);
            }
            let longest = Duration::from_secs(INTERVAL.tv_sec as u64);
            thread::sleep((start.elapsed() * REST_FACTOR).clamp(SHORTEST_REST, longest));
            // A failure only shortens the wait.
            let _ = poll(&mut [PollFd::new(&self.news, PollFlags::IN)], Some(&INTERVAL));
        }
    }

    fn with_notebook<T>(&self, access: impl FnOnce(&mut Option<Notebook>) -> T) -> T {
        access(&mut self.notebook.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn warn(error: io::Error) {
    log::warn!(
        "cannot write the hints in {DIRECTORY}: {error}, so silent guests are found late after a \
         restart; make room there"
    );
}
