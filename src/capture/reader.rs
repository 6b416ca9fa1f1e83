//! Reads the records of a pcap or pcapng stream, one at a time.

use std::io::Read;
use std::time::Duration;

use pcap_file::pcap::PcapTsResolution::{self, MicroSecond, NanoSecond};
use pcap_parser::{parse_pcap_frame, parse_pcap_frame_be, parse_pcap_header};

use super::errors::{checked_len, damaged, not_a_capture};
use super::input::Input;
use super::pcapng::{self, Section};
use super::record::{LinkType, MAX_RECORD_LEN, Record};
use crate::Error;

const FILE_HEADER_LEN: usize = 24;
const RECORD_HEADER_LEN: usize = 16;
/// Where a pcap record's header says how many bytes were captured.
const CAPTURED_LEN_AT: usize = 8;

enum Container {
    Pcap(LinkType, PcapTsResolution),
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
                input.is_big_endian = header.is_bigendian();
                let unit = if header.is_nanosecond_precision() { NanoSecond } else { MicroSecond };
                // The field's upper half only says whether frames keep their check sequence.
                Container::Pcap(LinkType(header.network.0 as u16), unit)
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
        let (link_type, unit) = match &mut self.container {
            Container::Pcap(link_type, unit) => (*link_type, *unit),
            Container::Pcapng(section) => return section.next_record(input),
        };
        if !input.fill(RECORD_HEADER_LEN)? {
            return Ok(None);
        }
        let (offset, claimed) = (input.offset(), input.peek_u32(CAPTURED_LEN_AT));
        let len = RECORD_HEADER_LEN + checked_len(claimed, MAX_RECORD_LEN, offset)?;
        if !input.fill(len)? {
            return Ok(None);
        }
        let parse = if input.is_big_endian { parse_pcap_frame_be } else { parse_pcap_frame };
        let (_, frame) = parse(input.take(len)).map_err(|_| damaged(offset, "is not valid"))?;
        let nanos_per_tick = if unit == NanoSecond { 1 } else { 1000 };
        let fraction = Duration::from_nanos(u64::from(frame.ts_usec) * nanos_per_tick);
        let time = Duration::from_secs(frame.ts_sec.into()) + fraction;
        let is_cut = frame.caplen < frame.origlen;
        Ok(Some(Record { time, link_type, bytes: frame.data, is_cut }))
    }

    /// The link type of every record, which only a pcap file has.
    pub fn only_link_type(&self) -> Option<LinkType> {
        match self.container {
            Container::Pcap(link_type, _) => Some(link_type),
            Container::Pcapng(_) => None,
        }
    }

    /// The precision that loses nothing of any record's time.
    pub fn precision(&self) -> PcapTsResolution {
        match self.container {
            // An ERF record carries a finer time of its own.
            Container::Pcap(LinkType::ERF, _) | Container::Pcapng(_) => NanoSecond,
            Container::Pcap(_, unit) => unit,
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
