//! `--capture`. Its writer thread may start only once root is dropped, and a predecessor has written
//! its last record, so what comes before waits in the recorder's buffers.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use ipoib_netstack::internal::LinkExt;

use crate::capture::{Backlog, Recorded, Recorder, RecordingFile};
use crate::runtime::Runtime;

/// A capture whose file is locked. Dropping it leaves an earlier recording as it was.
pub struct PendingCapture {
    /// Dropped before the recorder, which would otherwise wait for it to be written.
    scribe: Scribe,
    path: PathBuf,
    recorder: Recorder,
}

/// The writing end of a capture, before its thread has started.
pub struct Scribe {
    file: RecordingFile,
    backlog: Backlog,
    is_inherited: bool,
}

pub struct Capture {
    path: PathBuf,
    recorder: Recorder,
    /// For a successor.
    file: File,
}

#[derive(serde::Serialize)]
pub struct CaptureStatus {
    file: String,
    written: u64,
    pub missed: u64,
}

impl PendingCapture {
    /// It goes on with a predecessor's file, if that is the one at `path`.
    pub fn create(
        path: PathBuf,
        theirs: Option<OwnedFd>,
        runtime: &mut Runtime,
    ) -> anyhow::Result<Self> {
        let inherited = theirs.and_then(|file| RecordingFile::inherit(file.into(), &path));
        let is_inherited = inherited.is_some();
        let file = inherited.map_or_else(|| RecordingFile::claim(&path), Ok)?;
        let (recorder, backlog) = Recorder::new();
        // Until the handover, the predecessor records the same multicast.
        if !is_inherited {
            observe(&recorder, runtime);
        }
        Ok(Self { scribe: Scribe { file, backlog, is_inherited }, path, recorder })
    }

    /// Moves an earlier recording aside. It comes as late in the start as can be, but before root
    /// is dropped.
    pub fn make_room(mut self) -> anyhow::Result<(Capture, Scribe)> {
        self.scribe.file.make_room()?;
        let file = self.scribe.file.share()?;
        Ok((Capture { path: self.path, recorder: self.recorder, file }, self.scribe))
    }
}

impl Scribe {
    /// `is_whole` says whether a predecessor has ended its file with a whole record.
    pub fn start(mut self, is_whole: bool) {
        if self.is_inherited
            && !is_whole
            && let Err(error) = self.file.continue_recording()
        {
            return log::warn!(
                "the last driver left the capture in mid-record: {error}; the link carries on \
                 unrecorded, so give --capture another file"
            );
        }
        if let Err(error) = self.backlog.write_to(self.file) {
            log::warn!(
                "cannot start the capture thread: {error}; the link carries on unrecorded, so raise \
                 the limit of processes (ulimit -u)"
            );
        }
    }
}

impl Capture {
    /// Must be called again whenever the link has changed its port.
    pub fn watch(&self, runtime: &mut Runtime) {
        observe(&self.recorder, runtime);
    }

    pub fn status(&self) -> CaptureStatus {
        let Recorded { written, missed } = self.recorder.recorded();
        CaptureStatus { file: self.path.display().to_string(), written, missed }
    }

    /// Returns whether the file ends with a whole record.
    pub fn finish(self) -> bool {
        let (Recorded { written, missed }, is_whole) = self.recorder.finish();
        log::info!("{}: {written} packets recorded, {missed} missed", self.path.display());
        is_whole
    }
}

impl AsFd for Capture {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

fn observe(recorder: &Recorder, runtime: &mut Runtime) {
    if let Some(link) = runtime.link_mut() {
        link.observe(Box::new(recorder.observer()));
    }
}
