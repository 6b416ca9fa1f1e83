//! `--capture`. Its writer thread may start only once root is dropped, which is after the first
//! join, so what comes before is held in memory.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_channel::Receiver;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::Envelope;

use crate::capture::Recorder;
use crate::runtime::Runtime;

const EARLY_PACKETS: usize = 1024;

/// A capture whose file is open.
pub struct PendingCapture {
    path: PathBuf,
    file: File,
    early: Receiver<(Envelope, Vec<u8>)>,
    overflow: Arc<AtomicU64>,
}

pub struct Capture {
    path: PathBuf,
    recorder: Recorder,
    missed_early: u64,
}

#[derive(serde::Serialize)]
pub struct CaptureStatus {
    file: String,
    written: u64,
    pub missed: u64,
}

impl PendingCapture {
    pub fn create(path: PathBuf, runtime: &mut Runtime) -> anyhow::Result<Self> {
        let file = Recorder::create_file(&path)?;
        let (hold, early) = crossbeam_channel::bounded(EARLY_PACKETS);
        let overflow = Arc::new(AtomicU64::new(0));
        if let Some(link) = runtime.link_mut() {
            let overflow = overflow.clone();
            link.observe(Box::new(move |&envelope, bytes| {
                if hold.try_send((envelope, bytes.to_vec())).is_err() {
                    overflow.fetch_add(1, Ordering::Relaxed);
                }
            }));
        }
        Ok(Self { path, file, early, overflow })
    }

    pub fn start(self) -> anyhow::Result<Capture> {
        let recorder = Recorder::start(self.file)?;
        let mut record = recorder.observer();
        self.early.try_iter().for_each(|(envelope, bytes)| record(&envelope, &bytes));
        let missed_early = self.overflow.load(Ordering::Relaxed);
        Ok(Capture { path: self.path, recorder, missed_early })
    }
}

impl Capture {
    /// Must be called again whenever the adapter has come back.
    pub fn watch(&self, runtime: &mut Runtime) {
        if let Some(link) = runtime.link_mut() {
            link.observe(Box::new(self.recorder.observer()));
        }
    }

    pub fn status(&self) -> CaptureStatus {
        let recorded = self.recorder.recorded();
        let (written, missed) = (recorded.written, recorded.missed + self.missed_early);
        CaptureStatus { file: self.path.display().to_string(), written, missed }
    }

    pub fn finish(self) {
        let recorded = self.recorder.finish();
        let (written, missed) = (recorded.written, recorded.missed + self.missed_early);
        log::info!("{}: {written} packets recorded, {missed} missed", self.path.display());
    }
}
