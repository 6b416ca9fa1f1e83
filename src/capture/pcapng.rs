//! The blocks of pcapng (draft-ietf-opsawg-pcapng).
//!
//! Each block's length is checked here before it is read, and `pcap-parser` then decodes packets
//! and options. Its times are not used: it refuses resolutions that are powers of two, and reads a
//! big-endian file's time offset as little-endian.

use std::time::Duration;

use pcap_parser::{
    EPB_MAGIC, IDB_MAGIC, OptionCode, PcapError, SHB_MAGIC, SPB_MAGIC,
    parse_enhancedpacketblock_be, parse_enhancedpacketblock_le, parse_option_be, parse_option_le,
    parse_simplepacketblock_be, parse_simplepacketblock_le,
};

use super::errors::{checked_len, cut_in_header, damaged};
use super::frame::sign_of_damage;
use super::input::Input;
use super::record::{LinkType, MAX_RECORD_LEN, Record};
use crate::Error;

/// The type of a section header, the same in both byte orders.
pub(super) const MAGIC: [u8; 4] = SHB_MAGIC.to_be_bytes();
/// The type of the obsolete packet block, which `pcap-parser` lacks.
const OBSOLETE_PACKET: u32 = 2;

/// The type, and the length before and after the body.
const FRAMING_LEN: usize = 12;
/// With the interface, time and two lengths that an enhanced packet block has besides.
const ENHANCED_FRAMING_LEN: usize = 32;
const CAPTURED_LEN_AT: usize = 20;
const ORIGINAL_LEN_AT: usize = 24;
/// Blocks of TLS secrets or host names can be larger than any packet.
const MAX_OTHER_BLOCK_LEN: usize = 16 << 20;
const MAX_INTERFACES: usize = 1 << 16;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

/// What an interface description block says about the packets that name it.
struct CaptureInterface {
    link_type: LinkType,
    snap_len: u32,
    ticks_per_second: u64,
    offset_seconds: i64,
}

impl CaptureInterface {
    /// Reads the available block of `len` bytes. Options are taken one by one, because a list of
    /// them could need eight times the block's memory.
    fn parse(input: &Input, len: usize) -> Option<Self> {
        let mut options = input.available().get(16..len - 4)?;
        let mut interface = Self {
            link_type: LinkType(input.peek_u16(8)),
            snap_len: input.peek_u32(12),
            ticks_per_second: 1_000_000,
            offset_seconds: 0,
        };
        let is_big_endian = input.is_big_endian;
        let parse = if is_big_endian { parse_option_be } else { parse_option_le::<PcapError<_>> };
        let integer = if is_big_endian { i64::from_be_bytes } else { i64::from_le_bytes };
        while !options.is_empty() {
            let (rest, option) = parse(options).ok()?;
            match (option.code, option.as_bytes().ok()?) {
                (OptionCode::EndOfOpt, _) => break,
                (OptionCode::IfTsresol, &[exponent]) => {
                    let base: u64 = if exponent & 0x80 == 0 { 10 } else { 2 };
                    interface.ticks_per_second = base.checked_pow((exponent & 0x7f).into())?;
                }
                (OptionCode::IfTsoffset, value) if value.len() == 8 => {
                    interface.offset_seconds = integer(*value.first_chunk()?);
                }
                _ => {}
            }
            options = rest;
        }
        Some(interface)
    }

    fn time(&self, ticks: u64) -> Duration {
        let seconds = (ticks / self.ticks_per_second).saturating_add_signed(self.offset_seconds);
        let fraction = u128::from(ticks % self.ticks_per_second);
        let nanos = fraction * NANOS_PER_SECOND / u128::from(self.ticks_per_second);
        Duration::new(seconds, nanos as u32)
    }
}

/// What is known of the section being read.
#[derive(Default)]
pub(super) struct Section {
    interfaces: Vec<CaptureInterface>,
    /// Given to simple packets, which have no time of their own.
    latest_time: Duration,
}

impl Section {
    /// Reads the first section header.
    pub fn open(input: &mut Input) -> Result<Self, Error> {
        let mut section = Self::default();
        let (_, len) = section.fill_block(input)?.ok_or_else(cut_in_header)?;
        input.take(len);
        Ok(section)
    }

    pub fn next_record<'a>(&mut self, input: &'a mut Input) -> Result<Option<Record<'a>>, Error> {
        while let Some((kind, len)) = self.fill_block(input)? {
            let offset = input.offset();
            if is_packet(kind) {
                return self.packet(kind, input, len).map(Some).map_err(|why| damaged(offset, why));
            }
            if kind == IDB_MAGIC {
                if self.interfaces.len() == MAX_INTERFACES {
                    let fault = format!("describes one interface more than {MAX_INTERFACES}");
                    return Err(damaged(offset, &fault));
                }
                let invalid = || damaged(offset, "is not a valid interface description");
                self.interfaces.push(CaptureInterface::parse(input, len).ok_or_else(invalid)?);
            } else if self.has_shape_of_packet(input, len) {
                input.suspect("looks like a packet, but has another block type");
            }
            input.take(len);
        }
        Ok(None)
    }

    /// Makes the next block available, and returns its type and length.
    fn fill_block(&mut self, input: &mut Input) -> Result<Option<(u32, usize)>, Error> {
        if !input.fill(FRAMING_LEN)? {
            return Ok(None);
        }
        let (start, offset) = (input.available(), input.offset());
        if start.starts_with(&MAGIC) {
            self.interfaces.clear();
            input.is_big_endian = match start[8..12] {
                [0x1a, 0x2b, 0x3c, 0x4d] => true,
                [0x4d, 0x3c, 0x2b, 0x1a] => false,
                _ => return Err(damaged(offset, "is not a valid pcapng section header")),
            };
        }
        let [kind, claimed] = [0, 4].map(|at| input.peek_u32(at));
        let limit = if is_packet(kind) { MAX_RECORD_LEN } else { MAX_OTHER_BLOCK_LEN };
        let len = checked_len(claimed, limit, offset)?;
        if len < FRAMING_LEN || !len.is_multiple_of(4) {
            return Err(damaged(offset, &format!("claims {len} bytes, which no block can have")));
        }
        if !input.fill(len)? {
            // A block that is merely cut off does not hold the length that would end a shorter one.
            let shortest = if kind == EPB_MAGIC { ENHANCED_FRAMING_LEN } else { FRAMING_LEN };
            let mut ends = (shortest..=input.available().len()).step_by(4);
            if ends.any(|end| input.peek_u32(end - 4) as usize == end) {
                input.suspect("seems to end sooner than it claims");
            }
            return Ok(None);
        }
        if input.peek_u32(len - 4) != claimed {
            return Err(damaged(offset, "ends with another length than it starts with"));
        }
        Ok(Some((kind, len)))
    }

    /// Whether the available block, of a type that is passed over, would be a valid enhanced packet.
    fn has_shape_of_packet(&self, input: &Input, len: usize) -> bool {
        len > ENHANCED_FRAMING_LEN && {
            let [index, captured, original] =
                [8, CAPTURED_LEN_AT, ORIGINAL_LEN_AT].map(|at| input.peek_u32(at) as usize);
            let most = original.min(len - ENHANCED_FRAMING_LEN);
            index < self.interfaces.len() && (1..=most).contains(&captured)
        }
    }

    /// Consumes the available packet block of `len` bytes. The error says what is wrong with it.
    fn packet<'a>(
        &mut self,
        kind: u32,
        input: &'a mut Input,
        len: usize,
    ) -> Result<Record<'a>, &'static str> {
        const TOO_LONG: &str = "claims a packet longer than its block";
        let index = match kind {
            SPB_MAGIC if len >= 16 => 0,
            EPB_MAGIC if len >= ENHANCED_FRAMING_LEN => input.peek_u32(8) as usize,
            OBSOLETE_PACKET if len >= ENHANCED_FRAMING_LEN => input.peek_u16(8).into(),
            _ => return Err("is too short for a packet block"),
        };
        let interface = self.interfaces.get(index).ok_or("names an undescribed interface")?;
        if kind != SPB_MAGIC {
            let [captured, original] =
                [CAPTURED_LEN_AT, ORIGINAL_LEN_AT].map(|at| input.peek_u32(at));
            let bytes = &input.available()[ORIGINAL_LEN_AT + 4..];
            if let Some(sign) = sign_of_damage(interface.link_type, bytes, captured, original) {
                input.suspect(sign);
            }
        }
        let (order, block) = (usize::from(input.is_big_endian), input.take(len));
        if kind == OBSOLETE_PACKET {
            // Past the interface's number it is laid out as an enhanced one, so it is read as such.
            block[[0, 3][order]] = EPB_MAGIC as u8;
        }
        let (data, len, original_len) = if kind == SPB_MAGIC {
            let parse = [parse_simplepacketblock_le, parse_simplepacketblock_be][order];
            let (_, packet) = parse(block).or(Err(TOO_LONG))?;
            let snap_len = if interface.snap_len == 0 { u32::MAX } else { interface.snap_len };
            (packet.data, packet.origlen.min(snap_len), packet.origlen)
        } else {
            let parse = [parse_enhancedpacketblock_le, parse_enhancedpacketblock_be][order];
            let (_, packet) = parse(block).or(Err(TOO_LONG))?;
            let ticks = u64::from(packet.ts_high) << 32 | u64::from(packet.ts_low);
            self.latest_time = interface.time(ticks);
            (packet.data, packet.caplen, packet.origlen)
        };
        let (time, link_type) = (self.latest_time, interface.link_type);
        let bytes = data.get(..len as usize).ok_or(TOO_LONG)?;
        Ok(Record { time, link_type, bytes, is_cut: len < original_len })
    }
}

fn is_packet(kind: u32) -> bool {
    matches!(kind, OBSOLETE_PACKET | SPB_MAGIC | EPB_MAGIC)
}
