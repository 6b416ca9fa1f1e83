//! The file that a link is recorded to, and the earlier recordings that are kept beside it.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use pcap_file::pcap::PcapTsResolution;

use super::claim::{Claim, is_same_file, lock};
use super::reader::{FILE_HEADER_LEN, Reader};
use super::record::LinkType;
use super::writer::Writer;

/// The earlier recordings of `NAME` are `NAME.1`, the latest, to `NAME.5`.
const KEPT: usize = 5;
const PRECISION: PcapTsResolution = PcapTsResolution::MicroSecond;

pub struct RecordingFile {
    claim: Claim,
    content: Content,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Content {
    /// Or it is a pipe or a device.
    Nothing,
    /// A capture, which must be moved before anything is written.
    Earlier,
    /// A recording that this run adds to: a predecessor's, or one that could not be moved.
    Continued,
}

impl RecordingFile {
    /// Locks the file, and changes nothing in it. `-` is standard output. A named pipe need not
    /// have a reader yet.
    pub fn claim(path: &Path) -> anyhow::Result<Self> {
        Self::open(path).map_err(|error| cannot_record(path, error))
    }

    /// The file that another process is recording to, with its lock, if `path` still leads to it.
    pub fn inherit(file: File, path: &Path) -> Option<Self> {
        let named =
            if path == Path::new("-") { stdout().ok()?.metadata() } else { path.metadata() };
        let metadata = file.metadata().ok()?;
        is_same_file(&metadata, &named.ok()?).then(|| Self {
            claim: Claim { file, metadata, path: path.into() },
            content: Content::Continued,
        })
    }

    /// Another handle on the file, which shares its position and its lock.
    pub fn share(&self) -> anyhow::Result<File> {
        self.claim.file.try_clone().map_err(|error| cannot_record(&self.claim.path, error))
    }

    fn open(path: &Path) -> io::Result<Self> {
        if path == Path::new("-") {
            let file = stdout()?;
            lock(&file)?;
            let claim = Claim { metadata: file.metadata()?, file, path: path.into() };
            return Ok(Self { claim, content: Content::Nothing });
        }
        // Opened for reading too, a named pipe does not wait for its other end.
        let is_pipe = path.metadata().is_ok_and(|metadata| metadata.file_type().is_fifo());
        let claim = Claim::new(path, File::options().read(is_pipe).create(true))?;
        let has_content = claim.metadata.is_file() && claim.metadata.len() > 0;
        Ok(Self { claim, content: if has_content { Content::Earlier } else { Content::Nothing } })
    }

    /// Gets an earlier capture out of the way. A second call does nothing.
    pub fn make_room(&mut self) -> anyhow::Result<()> {
        if self.content != Content::Earlier {
            return Ok(());
        }
        self.move_or_continue().map_err(|error| cannot_record(&self.claim.path, error))
    }

    /// For after [`Self::make_room`].
    pub(super) fn into_writer(self) -> Writer<File> {
        let mut writer = Writer::new(self.claim.file, PRECISION);
        if self.content != Content::Continued {
            writer.add_file_header(LinkType::ERF);
        }
        writer
    }

    fn move_or_continue(&mut self) -> io::Result<()> {
        let Claim { file, metadata, path } = &self.claim;
        let is_ours = is_recording(file);
        // A run that recorded nothing must not push out one that did.
        if is_ours && metadata.len() == FILE_HEADER_LEN as u64 {
            return self.continue_recording();
        }
        match move_aside(path) {
            Ok(kept) => log::info!("the earlier {} is now {}", path.display(), kept.display()),
            Err(error) if is_ours => {
                log::warn!(
                    "cannot move the earlier {} aside: {error}; recording goes on at its end, so \
                     empty it when you no longer need it",
                    path.display()
                );
                return self.continue_recording();
            }
            Err(error) => {
                return Err(io::Error::other(format!(
                    "the capture in it cannot be moved aside: {error}; move or empty it yourself"
                )));
            }
        }
        // Closed to others until it has the mode of the earlier one.
        let new = Claim::new(path, File::options().create_new(true).mode(0o600))?;
        self.claim.bequeath(&new.file)?;
        *self = Self { claim: new, content: Content::Nothing };
        Ok(())
    }

    /// Goes to the end of the last whole record, since a crash may have left half of another.
    pub fn continue_recording(&mut self) -> io::Result<()> {
        let mut file = &self.claim.file;
        file.rewind()?;
        let mut reader = Reader::new(file).map_err(io::Error::other)?;
        while reader.next_record().map_err(io::Error::other)?.is_some() {}
        file.set_len(reader.offset())?;
        file.seek(SeekFrom::Start(reader.offset()))?;
        self.content = Content::Continued;
        Ok(())
    }
}

/// Not `Stdout` itself, whose lock a stuck write would hold.
fn stdout() -> io::Result<File> {
    io::stdout().as_fd().try_clone_to_owned().map(File::from)
}

/// Renames `path` to the first numbered name, and each recording there to the next, up to the first
/// name that is free or else over the oldest. A name that holds anything else is passed over.
fn move_aside(path: &Path) -> io::Result<PathBuf> {
    let (mut names, mut locks) = (vec![path.to_owned()], Vec::new());
    for number in 1..=KEPT {
        let name = path.with_added_extension(number.to_string());
        let Ok(metadata) = name.symlink_metadata() else {
            names.push(name);
            break;
        };
        if metadata.is_file()
            && let Ok(claim) = Claim::new(&name, &mut File::options())
            && is_recording(&claim.file)
        {
            names.push(name);
            locks.push(claim);
        }
    }
    names.windows(2).rev().try_for_each(|pair| fs::rename(&pair[0], &pair[1]))?;
    names
        .into_iter()
        .nth(1)
        .ok_or_else(|| io::Error::other("other files have all its numbered names"))
}

/// Whether the file has the very header that a recording is given.
fn is_recording(file: &File) -> bool {
    let (mut ours, mut found) = (Vec::new(), [0; FILE_HEADER_LEN]);
    let mut writer = Writer::new(&mut ours, PRECISION);
    writer.add_file_header(LinkType::ERF);
    writer.flush().is_ok() && file.read_exact_at(&mut found, 0).is_ok() && ours == found
}

fn cannot_record(path: &Path, error: io::Error) -> anyhow::Error {
    // A refusal of ours has its remedy already.
    let remedy = match error.raw_os_error() {
        Some(_) => "; choose a capture file in a directory that you can write to",
        None => "",
    };
    anyhow::anyhow!("cannot record to {}: {error}{remedy}", path.display())
}
