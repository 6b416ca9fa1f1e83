//! Records a running link's datagrams without ever making it wait.
//!
//! A fixed set of buffers circles between the link's thread, which fills them, and a writer thread.
//! A packet that finds none free is counted as missed.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, Sender, bounded};
use ipoib_netstack::Mtu;
use ipoib_netstack::internal::wire::datagram::Envelope;

use super::recording::RecordingFile;
use super::writer::Writer;

const BUFFERS: usize = 2048;
const BUFFER_LEN: usize = Mtu::BYTES_4096.bytes();
/// How long a stuck file may hold up the exit.
const CLOSING_TIME: Duration = Duration::from_millis(750);

/// How a recording has gone so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recorded {
    /// Packets that are in the file.
    pub written: u64,
    /// Packets that were lost because no buffer was free or a write failed.
    pub missed: u64,
}

#[derive(Default)]
struct Counts {
    seen: AtomicU64,
    written: AtomicU64,
    missed: AtomicU64,
    /// Set when the writer thread has ended with every write complete.
    is_whole: AtomicBool,
}

enum Job {
    Write { time: Duration, envelope: Envelope, payload: Vec<u8>, missed_before: u16 },
    Close,
}

/// A capture file being written, as ERF type 21.
pub struct Recorder {
    jobs: Sender<Job>,
    free: Receiver<Vec<u8>>,
    counts: Arc<Counts>,
}

/// The packets of a recorder that has no file yet. They wait in its buffers.
pub struct Backlog {
    jobs: Receiver<Job>,
    recycle: Sender<Vec<u8>>,
    counts: Arc<Counts>,
}

impl Backlog {
    /// Starts the writer thread, which inherits the caller's signal mask and credentials.
    pub fn write_to(self, file: RecordingFile) -> io::Result<()> {
        let Self { jobs, recycle, counts } = self;
        let state =
            WriterThread { writer: file.into_writer(), unflushed: 0, has_failed: false, counts };
        let thread = thread::Builder::new().name("capture".into());
        thread.spawn(move || state.run(&jobs, &recycle)).map(drop)
    }
}

impl Recorder {
    pub fn new() -> (Self, Backlog) {
        // One place more than there are buffers, so that no send ever finds a channel full.
        let (jobs, queued) = bounded(BUFFERS + 1);
        let (recycle, free) = bounded(BUFFERS);
        for _ in 0..BUFFERS {
            let _ = recycle.try_send(Vec::with_capacity(BUFFER_LEN));
        }
        let counts = Arc::new(Counts::default());
        (Self { jobs, free, counts: counts.clone() }, Backlog { jobs: queued, recycle, counts })
    }

    /// What to give `Link::observe`. It never waits and never allocates.
    pub fn observer(&self) -> impl FnMut(&Envelope, &[u8]) + Send + 'static {
        let (jobs, free, counts) = (self.jobs.clone(), self.free.clone(), self.counts.clone());
        let mut missed_before = 0_u16;
        move |&envelope, bytes| {
            counts.seen.fetch_add(1, Relaxed);
            let buffer = if bytes.len() <= BUFFER_LEN { free.try_recv().ok() } else { None };
            let is_queued = buffer.is_some_and(|mut payload| {
                payload.clear();
                payload.extend_from_slice(bytes);
                let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
                jobs.try_send(Job::Write { time, envelope, payload, missed_before }).is_ok()
            });
            if is_queued {
                missed_before = 0;
            } else {
                missed_before = missed_before.saturating_add(1);
                counts.missed.fetch_add(1, Relaxed);
            }
        }
    }

    /// Packets that still wait for the file are in neither count.
    pub fn recorded(&self) -> Recorded {
        let Counts { written, missed, .. } = &*self.counts;
        Recorded { written: written.load(Relaxed), missed: missed.load(Relaxed) }
    }

    /// Writes what is waiting. If the file is stuck, gives up within a second and counts it missed.
    /// Also returns whether the file ends with a whole record.
    pub fn finish(self) -> (Recorded, bool) {
        let counts = self.counts.clone();
        drop(self);
        let written = counts.written.load(Relaxed);
        let missed = counts.seen.load(Relaxed).saturating_sub(written);
        (Recorded { written, missed }, counts.is_whole.load(Relaxed))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        let _ = self.jobs.try_send(Job::Close);
        // The free buffers' channel disconnects when the writer thread has ended.
        let deadline = Instant::now() + CLOSING_TIME;
        while self.free.recv_deadline(deadline).is_ok() {}
    }
}

struct WriterThread {
    writer: Writer<File>,
    unflushed: u64,
    has_failed: bool,
    counts: Arc<Counts>,
}

impl WriterThread {
    fn run(mut self, jobs: &Receiver<Job>, recycle: &Sender<Vec<u8>>) {
        self.flush();
        while let Ok(Job::Write { time, envelope, payload, missed_before }) = jobs.recv() {
            if self.has_failed {
                self.counts.missed.fetch_add(1, Relaxed);
            } else {
                self.writer.add_erf(time, &envelope, &payload, missed_before);
                self.unflushed += 1;
            }
            let _ = recycle.try_send(payload);
            if jobs.is_empty() || self.writer.is_full() {
                self.flush();
            }
        }
        self.flush();
        self.counts.is_whole.store(!self.has_failed, Relaxed);
    }

    fn flush(&mut self) {
        if let Err(error) = self.writer.flush() {
            log::warn!(
                "the capture has stopped, and the link carries on: {error}; make room for it, and restart the driver"
            );
            self.has_failed = true;
        }
        let count = if self.has_failed { &self.counts.missed } else { &self.counts.written };
        count.fetch_add(std::mem::take(&mut self.unflushed), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use ipoib_netstack::Qpn;
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    use super::*;
    use crate::capture::Reader;
    use crate::capture::frame::Frame;
    use crate::capture::infiniband::Packet;

    fn envelope() -> Envelope {
        Envelope { destination_qpn: Qpn::new(0x48), ..Envelope::default() }
    }

    fn record_to(path: &Path) -> Recorder {
        let (recorder, backlog) = Recorder::new();
        backlog.write_to(RecordingFile::claim(path).unwrap()).unwrap();
        recorder
    }

    fn wait_for(recorder: &Recorder, condition: impl Fn(Recorded) -> bool) {
        let start = Instant::now();
        while !condition(recorder.recorded()) {
            assert!(start.elapsed() < Duration::from_secs(30), "{:?}", recorder.recorded());
            thread::sleep(Duration::from_millis(1));
        }
    }

    #[test]
    fn a_packet_is_in_the_file_while_the_recording_goes_on() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let recorder = record_to(file.path());
        recorder.observer()(&envelope(), b"hello");
        wait_for(&recorder, |recorded| recorded.written == 1);

        let mut reader = Reader::new(file).unwrap();
        let frame = Frame::decode(&mut reader.next_record().unwrap().unwrap());
        let Ok(Frame::Infiniband(bytes)) = frame else { panic!("{frame:?}") };
        let packet = Packet::parse(bytes).unwrap();
        assert_eq!((packet.envelope, packet.payload), (envelope(), &b"hello"[..]));
        assert_eq!(recorder.finish(), (Recorded { written: 1, missed: 0 }, true));
    }

    #[test]
    fn a_packet_from_before_the_file_is_ready_keeps_its_time() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (recorder, backlog) = Recorder::new();
        recorder.observer()(&envelope(), b"early");
        let later = SystemTime::UNIX_EPOCH.elapsed().unwrap();
        backlog.write_to(RecordingFile::claim(file.path()).unwrap()).unwrap();
        wait_for(&recorder, |recorded| recorded.written == 1);
        assert!(Reader::new(file).unwrap().next_record().unwrap().unwrap().time <= later);
    }

    #[test]
    fn a_pipe_that_nobody_reads_holds_up_neither_the_link_nor_the_exit() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("pipe");
        mknodat(CWD, &path, FileType::Fifo, Mode::RWXU, 0).unwrap();
        let recorder = record_to(&path);
        let mut observe = recorder.observer();
        for _ in 0..10_000 {
            observe(&envelope(), &[0; 2048]);
        }
        assert!(recorder.recorded().missed > 7_000);
        let (recorded, is_whole) = recorder.finish();
        assert_eq!((recorded.written + recorded.missed, is_whole), (10_000, false));
    }

    #[test]
    fn a_full_disk_turns_packets_into_missed_ones() {
        let recorder = record_to(Path::new("/dev/full"));
        recorder.observer()(&envelope(), b"hello");
        wait_for(&recorder, |recorded| recorded.missed == 1);
        assert_eq!(recorder.finish(), (Recorded { written: 0, missed: 1 }, false));
    }

    #[test]
    fn the_first_record_after_a_gap_says_how_many_were_missed() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let recorder = record_to(file.path());
        let mut observe = recorder.observer();
        for len in [BUFFER_LEN + 1, BUFFER_LEN + 1, 8, 8] {
            observe(&envelope(), &vec![0; len]);
        }
        wait_for(&recorder, |recorded| recorded == Recorded { written: 2, missed: 2 });
        let mut reader = Reader::new(file).unwrap();
        for loss_counter in [[0, 2], [0, 0]] {
            assert_eq!(reader.next_record().unwrap().unwrap().bytes[12..14], loss_counter);
        }
    }
}
