//! `--capture`. Its writer thread may start only once root is dropped, which is after the first
//! join, so what comes before waits in the recorder's buffers.

use std::path::PathBuf;

use ipoib_netstack::internal::LinkExt;

use crate::capture::{Backlog, Recorded, Recorder, RecordingFile};
use crate::runtime::Runtime;

/// A capture whose file is locked. Dropping it leaves an earlier recording as it was.
pub struct PendingCapture {
    file: RecordingFile,
    /// Dropped before the recorder, which would otherwise wait for it to be written.
    backlog: Backlog,
    capture: Capture,
}

pub struct Capture {
    path: PathBuf,
    recorder: Recorder,
}

#[derive(serde::Serialize)]
pub struct CaptureStatus {
    file: String,
    written: u64,
    pub missed: u64,
}

impl PendingCapture {
    pub fn create(path: PathBuf, runtime: &mut Runtime) -> anyhow::Result<Self> {
        let file = RecordingFile::claim(&path)?;
        let (recorder, backlog) = Recorder::new();
        let capture = Capture { path, recorder };
        capture.watch(runtime);
        Ok(Self { file, backlog, capture })
    }

    /// Moves an earlier recording aside. It comes as late in the start as can be, but before root
    /// is dropped.
    pub fn make_room(&mut self) -> anyhow::Result<()> {
        self.file.make_room()
    }

    pub fn start(mut self) -> anyhow::Result<Capture> {
        self.make_room()?;
        if let Err(error) = self.backlog.write_to(self.file) {
            log::warn!(
                "cannot start the capture thread: {error}; the link carries on unrecorded, so raise \
                 the limit of processes (ulimit -u)"
            );
        }
        Ok(self.capture)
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
        let Recorded { written, missed } = self.recorder.recorded();
        CaptureStatus { file: self.path.display().to_string(), written, missed }
    }

    pub fn finish(self) {
        let Recorded { written, missed } = self.recorder.finish();
        log::info!("{}: {written} packets recorded, {missed} missed", self.path.display());
    }
}
