//! Reads the records of a pcap or pcapng stream, one at a time.

use std::io::Read;
use std::time::Duration;

use pcap_file::pcap::PcapTsResolution::{self, MicroSecond, NanoSecond};
use pcap_parser::{parse_pcap_frame, parse_pcap_frame_be, parse_pcap_header};

use super::errors::{checked_len, damaged, not_a_capture};
use super::frame::sign_of_damage;
use super::input::Input;
use super::pcapng::{self, Section};
use super::record::{LinkType, MAX_RECORD_LEN, Record};
use crate::Error;

pub(super) const FILE_HEADER_LEN: usize = 24;
const RECORD_HEADER_LEN: usize = 16;
/// Where a pcap record's header says how many bytes were captured.
const CAPTURED_LEN_AT: usize = 8;
const FRACTION_AT: usize = 4;
const ORIGINAL_LEN_AT: usize = 12;

enum Container {
    Pcap { link_type: LinkType, unit: PcapTsResolution, snap_len: u32 },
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
                let link_type = LinkType(header.network.0 as u16);
                let snap_len = if header.snaplen == 0 { u32::MAX } else { header.snaplen };
                Container::Pcap { link_type, unit, snap_len }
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
        let (link_type, unit, snap_len) = match &mut self.container {
            Container::Pcap { link_type, unit, snap_len } => (*link_type, *unit, *snap_len),
            Container::Pcapng(section) => return section.next_record(input),
        };
        if !input.fill(RECORD_HEADER_LEN)? {
            return Ok(None);
        }
        let (offset, claimed) = (input.offset(), input.peek_u32(CAPTURED_LEN_AT));
        let len = RECORD_HEADER_LEN + checked_len(claimed, MAX_RECORD_LEN, offset)?;
        let original = input.peek_u32(ORIGINAL_LEN_AT);
        // Only its length says where a record ends, so a wrong one would swallow those behind it.
        if claimed > original.max(snap_len) {
            let fault = format!(
                "claims {claimed} bytes of a packet of {original}, at a snap length of {snap_len}"
            );
            return Err(damaged(offset, &fault));
        }
        let nanos_per_tick = if unit == NanoSecond { 1 } else { 1000 };
        if u64::from(input.peek_u32(FRACTION_AT)) * nanos_per_tick > 1_000_000_000 {
            input.suspect("has an impossible time");
        }
        let is_whole = input.fill(len)?;
        let bytes = &input.available()[RECORD_HEADER_LEN..];
        if let Some(sign) = sign_of_damage(link_type, bytes, claimed, original) {
            input.suspect(sign);
        }
        if !is_whole {
            return Ok(None);
        }
        let parse = if input.is_big_endian { parse_pcap_frame_be } else { parse_pcap_frame };
        let (_, frame) = parse(input.take(len)).map_err(|_| damaged(offset, "is not valid"))?;
        let fraction = Duration::from_nanos(u64::from(frame.ts_usec) * nanos_per_tick);
        let time = Duration::from_secs(frame.ts_sec.into()) + fraction;
        let is_cut = frame.caplen < frame.origlen;
        Ok(Some(Record { time, link_type, bytes: frame.data, is_cut }))
    }

    /// The link type of every record, which only a pcap file has.
    pub fn only_link_type(&self) -> Option<LinkType> {
        match self.container {
            Container::Pcap { link_type, .. } => Some(link_type),
            Container::Pcapng(_) => None,
        }
    }

    /// The precision that loses nothing of any record's time.
    pub fn precision(&self) -> PcapTsResolution {
        match self.container {
            // An ERF record carries a finer time of its own.
            Container::Pcap { link_type: LinkType::ERF, .. } | Container::Pcapng(_) => NanoSecond,
            Container::Pcap { unit, .. } => unit,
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

    /// The first record so far that looked damaged, and why.
    pub fn damage(&self) -> Option<&str> {
        self.input.damage()
    }

    /// Where the last whole record ends in the decompressed stream.
    pub fn offset(&self) -> u64 {
        self.input.offset()
    }
}

/// Whether a stream starts as a capture does, gzipped or not.
#[cfg(feature = "cli")]
pub(super) fn is_capture(stream: impl Read) -> bool {
    Input::new(stream)
        .is_ok_and(|mut input| input.fill(4).is_ok() && super::errors::has_magic(input.available()))
}
