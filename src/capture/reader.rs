//! Reads the records of a pcap or pcapng stream, one at a time.

use std::io::Read;
use std::time::Duration;

use pcap_file::pcap::{PcapHeader, PcapTsResolution};

use super::input::{Fields, Input};
use super::pcapng::{self, Section};
use super::{LinkType, Precision};
use crate::{Error, ErrorKind};

/// The longest record accepted: twice the largest frame of BIG TCP.
pub const MAX_RECORD_LEN: usize = 1 << 20;

const FILE_HEADER_LEN: usize = 24;
const RECORD_HEADER_LEN: usize = 16;
const PCAP_MAGICS: [u32; 2] = [0xa1b2_c3d4, 0xa1b2_3c4d];

/// One captured packet.
#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    /// Since the Unix epoch.
    pub time: Duration,
    pub link_type: LinkType,
    pub bytes: &'a [u8],
    /// Whether the snap length cut the packet short.
    pub is_cut: bool,
}

enum Container {
    Pcap(PcapHeader, LinkType),
    Pcapng(Section),
}

pub struct Reader<R> {
    input: Input<R>,
    container: Container,
}

impl<R: Read> Reader<R> {
    /// Reads the file's header.
    pub fn new(stream: R) -> Result<Self, Error> {
        let mut input = Input::new(stream)?;
        let is_whole = input.fill(FILE_HEADER_LEN)?;
        let start = input.available();
        let container = if is_whole && start.starts_with(&pcapng::MAGIC) {
            Container::Pcapng(Section::open(&mut input)?)
        } else {
            let (_, header) = PcapHeader::from_slice(start).map_err(|_| not_a_capture(start))?;
            input.take(FILE_HEADER_LEN);
            // The upper half says whether frames keep their check sequence.
            Container::Pcap(header, LinkType(u32::from(header.datalink) as u16))
        };
        Ok(Self { input, container })
    }

    /// The next whole record.
    #[inline]
    pub fn next_record(&mut self) -> Result<Option<Record<'_>>, Error> {
        let input = &mut self.input;
        let (header, link_type) = match &mut self.container {
            Container::Pcap(header, link_type) => (header, *link_type),
            Container::Pcapng(section) => return section.next_record(input),
        };
        if !input.fill(RECORD_HEADER_LEN)? {
            return Ok(None);
        }
        let fields = Fields(input.available(), header.endianness);
        let [seconds, fraction, len, original_len] = [0, 4, 8, 12].map(|at| fields.u32(at));
        let record_len = RECORD_HEADER_LEN + checked_len(len, MAX_RECORD_LEN, input.offset())?;
        if !input.fill(record_len)? {
            return Ok(None);
        }
        let fraction = match header.ts_resolution {
            PcapTsResolution::MicroSecond => Duration::from_micros(fraction.into()),
            PcapTsResolution::NanoSecond => Duration::from_nanos(fraction.into()),
        };
        Ok(Some(Record {
            time: Duration::from_secs(seconds.into()) + fraction,
            link_type,
            bytes: &input.take(record_len)[RECORD_HEADER_LEN..],
            is_cut: len < original_len,
        }))
    }
}

impl<R> Reader<R> {
    /// The link type of every record, which only a pcap file has.
    pub fn only_link_type(&self) -> Option<LinkType> {
        match self.container {
            Container::Pcap(_, link_type) => Some(link_type),
            Container::Pcapng(_) => None,
        }
    }

    /// The precision that loses nothing of any record's time.
    pub fn precision(&self) -> Precision {
        match self.container {
            Container::Pcap(header, link_type)
                if header.ts_resolution == PcapTsResolution::MicroSecond
                    && link_type != LinkType::ERF =>
            {
                Precision::Microseconds
            }
            _ => Precision::Nanoseconds,
        }
    }

    /// Whether the next record has yet to be read from the stream, which on a pipe may take long.
    pub fn may_wait(&self) -> bool {
        self.input.available().is_empty()
    }

    /// After the last record: whether the stream ended in the middle of another.
    pub fn was_cut_off(&self) -> bool {
        self.input.ended_early()
    }
}

/// Refuses a length before anything is read or allocated for it.
pub(super) fn checked_len(claimed: u32, limit: usize, offset: u64) -> Result<usize, Error> {
    if claimed as usize <= limit {
        return Ok(claimed as usize);
    }
    Err(damaged(offset, &format!("claims {claimed} bytes, and the limit is {limit}")))
}

pub(super) fn damaged(offset: u64, fault: &str) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("the record at byte {offset} {fault}"),
        "the capture is damaged there: copy it again, or repair it with pcapfix",
    )
}

fn not_a_capture(start: &[u8]) -> Error {
    const COMPRESSORS: [(&[u8], &str, &str); 5] = [
        (b"\x28\xb5\x2f\xfd", "zstd", "zstd -dc"),
        (b"\xfd7zXZ", "xz", "xz -dc"),
        (b"BZh", "bzip2", "bzip2 -dc"),
        (b"\x04\x22\x4d\x18", "lz4", "lz4 -dc"),
        (b"PK\x03\x04", "zip", "unzip -p"),
    ];
    let refuse = |cause: String, remedy: String| Error::new(ErrorKind::InvalidInput, cause, remedy);
    let is_magic = |magic: &[u8; 4]| {
        let magics = [u32::from_be_bytes(*magic), u32::from_le_bytes(*magic)];
        *magic == pcapng::MAGIC || magics.iter().any(|magic| PCAP_MAGICS.contains(magic))
    };
    if start.is_empty() {
        return refuse("the capture is empty".into(), "expected a pcap or pcapng file".into());
    }
    if start.first_chunk().is_some_and(is_magic) {
        return cut_in_header();
    }
    match COMPRESSORS.iter().find(|(magic, ..)| start.starts_with(magic)) {
        Some((_, name, command)) => refuse(
            format!("the file is compressed with {name}, and only gzip is read directly"),
            format!("pipe it in through `{command}`"),
        ),
        None => refuse(
            format!(
                "this is not a pcap or pcapng file (it starts with \"{}\")",
                start[..start.len().min(8)].escape_ascii()
            ),
            "if Wireshark can open it, convert it with `editcap -F pcapng`".into(),
        ),
    }
}

pub(super) fn cut_in_header() -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        "the capture is cut off inside its file header",
        "copy or record it again",
    )
}
