//! Reads the records of a pcap or pcapng stream, one at a time.

use std::io::Read;
use std::time::Duration;

use pcap_parser::{PcapHeader, parse_pcap_frame, parse_pcap_frame_be, parse_pcap_header};

use super::errors::{checked_len, damaged, not_a_capture};
use super::input::Input;
use super::pcapng::{self, Section};
use super::record::{LinkType, MAX_RECORD_LEN, Record};
use super::writer::Precision;
use crate::Error;

const FILE_HEADER_LEN: usize = 24;
const RECORD_HEADER_LEN: usize = 16;
/// Where a pcap record's header says how many bytes were captured.
const CAPTURED_LEN_AT: usize = 8;

enum Container {
    Pcap(PcapHeader, LinkType),
    Pcapng(Section),
}

pub struct Reader<'s> {
    input: Input<'s>,
    container: Container,
}

impl<'s> Reader<'s> {
    /// Reads the file's header.
    pub fn new(stream: impl Read + 's) -> Result<Self, Error> {
        let mut input = Input::new(stream)?;
        let is_whole = input.fill(FILE_HEADER_LEN)?;
        let start = input.available();
        let container = match parse_pcap_header(start) {
            Ok((_, header)) if !header.is_modified_format() => {
                input.take(FILE_HEADER_LEN);
                // The field's upper half only says whether frames keep their check sequence.
                let link_type = LinkType(header.network.0 as u16);
                Container::Pcap(header, link_type)
            }
            _ if is_whole && start.starts_with(&pcapng::MAGIC) => {
                Container::Pcapng(Section::open(&mut input)?)
            }
            _ => return Err(not_a_capture(start)),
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
        let (offset, is_big_endian) = (input.offset(), header.is_bigendian());
        let claimed = input.peek_u32(CAPTURED_LEN_AT, is_big_endian);
        let len = RECORD_HEADER_LEN + checked_len(claimed, MAX_RECORD_LEN, offset)?;
        if !input.fill(len)? {
            return Ok(None);
        }
        let parse = if is_big_endian { parse_pcap_frame_be } else { parse_pcap_frame };
        let (_, frame) = parse(input.take(len)).map_err(|_| damaged(offset, "is not valid"))?;
        let nanos_per_tick = if header.is_nanosecond_precision() { 1 } else { 1000 };
        let fraction = Duration::from_nanos(u64::from(frame.ts_usec) * nanos_per_tick);
        let time = Duration::from_secs(frame.ts_sec.into()) + fraction;
        Ok(Some(Record {
            time,
            link_type,
            bytes: frame.data,
            is_cut: frame.caplen < frame.origlen,
        }))
    }

    /// The link type of every record, which only a pcap file has.
    pub fn only_link_type(&self) -> Option<LinkType> {
        match self.container {
            Container::Pcap(_, link_type) => Some(link_type),
            Container::Pcapng(_) => None,
        }
    }

    /// The precision that loses nothing of any record's time.
    pub fn precision(&self) -> Precision {
        match &self.container {
            // An ERF record carries a finer time of its own.
            Container::Pcap(_, LinkType::ERF) | Container::Pcapng(_) => Precision::Nanoseconds,
            Container::Pcap(header, _) if header.is_nanosecond_precision() => {
                Precision::Nanoseconds
            }
            Container::Pcap(..) => Precision::Microseconds,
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
