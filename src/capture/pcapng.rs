//! The blocks of pcapng (draft-ietf-opsawg-pcapng).
//!
//! `pcap-file` gives up on a file over an option that replay has no use for, such as an interface
//! name that is not UTF-8. Only the options that affect times are looked at here.

use std::io::Read;
use std::time::Duration;

use pcap_file::Endianness;

use super::input::{Fields, Input};
use super::reader::{checked_len, cut_in_header, damaged};
use super::{LinkType, MAX_RECORD_LEN, Record};
use crate::Error;

/// The type of a section header, the same in both byte orders.
pub(super) const MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];

const INTERFACE: u32 = 1;
const OBSOLETE_PACKET: u32 = 2;
const SIMPLE_PACKET: u32 = 3;
const ENHANCED_PACKET: u32 = 6;

const OPTION_END: u16 = 0;
const OPTION_RESOLUTION: u16 = 9;
const OPTION_OFFSET: u16 = 14;

/// The type, and the length before and after the body.
const FRAMING_LEN: usize = 12;
/// Blocks of TLS secrets or host names can be larger than any packet.
const MAX_OTHER_BLOCK_LEN: usize = 16 << 20;
const MAX_INTERFACES: usize = 1 << 16;
const NANOS_PER_SECOND: u128 = 1_000_000_000;

struct CaptureInterface {
    link_type: LinkType,
    snap_len: u32,
    ticks_per_second: u64,
    offset_seconds: i64,
}

impl CaptureInterface {
    fn parse(body: Fields<'_>) -> Option<Self> {
        let mut options = body.0.get(8..)?;
        let mut interface = Self {
            link_type: LinkType(body.u16(0)),
            snap_len: body.u32(4),
            ticks_per_second: 1_000_000,
            offset_seconds: 0,
        };
        while let Some((header, rest)) = options.split_at_checked(4) {
            let header = Fields(header, body.1);
            let len = usize::from(header.u16(2));
            match (header.u16(0), rest.get(..len)?) {
                (OPTION_END, _) => break,
                (OPTION_RESOLUTION, &[exponent]) => {
                    let base: u64 = if exponent & 0x80 == 0 { 10 } else { 2 };
                    interface.ticks_per_second = base.checked_pow((exponent & 0x7f).into())?;
                }
                (OPTION_OFFSET, value) if len == 8 => {
                    interface.offset_seconds = Fields(value, body.1).i64(0);
                }
                _ => {}
            }
            options = rest.get(len.next_multiple_of(4)..)?;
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
pub(super) struct Section {
    order: Endianness,
    interfaces: Vec<CaptureInterface>,
    /// Given to simple packets, which have no time of their own.
    latest_time: Duration,
}

impl Section {
    /// Reads the first section header.
    pub fn open(input: &mut Input<impl Read>) -> Result<Self, Error> {
        let mut section =
            Self { order: Endianness::Little, interfaces: Vec::new(), latest_time: Duration::ZERO };
        let (_, len) = section.fill_block(input)?.ok_or_else(cut_in_header)?;
        input.take(len);
        Ok(section)
    }

    pub fn next_record<'a>(
        &mut self,
        input: &'a mut Input<impl Read>,
    ) -> Result<Option<Record<'a>>, Error> {
        while let Some((kind, len)) = self.fill_block(input)? {
            let offset = input.offset();
            if is_packet(kind) {
                let body = Fields(&input.take(len)[8..len - 4], self.order);
                return self.packet(kind, body).map(Some).map_err(|fault| damaged(offset, fault));
            }
            let body = Fields(&input.take(len)[8..len - 4], self.order);
            if kind == INTERFACE {
                if self.interfaces.len() == MAX_INTERFACES {
                    let fault = format!("describes one interface more than {MAX_INTERFACES}");
                    return Err(damaged(offset, &fault));
                }
                let invalid = || damaged(offset, "is not a valid interface description");
                self.interfaces.push(CaptureInterface::parse(body).ok_or_else(invalid)?);
            }
        }
        Ok(None)
    }

    /// Makes the next block available, and returns its type and length.
    fn fill_block(&mut self, input: &mut Input<impl Read>) -> Result<Option<(u32, usize)>, Error> {
        if !input.fill(FRAMING_LEN)? {
            return Ok(None);
        }
        let (start, offset) = (input.available(), input.offset());
        if start.starts_with(&MAGIC) {
            self.interfaces.clear();
            self.order = match start[8..12] {
                [0x1a, 0x2b, 0x3c, 0x4d] => Endianness::Big,
                [0x4d, 0x3c, 0x2b, 0x1a] => Endianness::Little,
                _ => return Err(damaged(offset, "is not a valid pcapng section header")),
            };
        }
        let [kind, claimed] = [0, 4].map(|at| Fields(start, self.order).u32(at));
        let limit = if is_packet(kind) { MAX_RECORD_LEN } else { MAX_OTHER_BLOCK_LEN };
        let len = checked_len(claimed, limit, offset)?;
        if len < FRAMING_LEN || !len.is_multiple_of(4) {
            return Err(damaged(offset, &format!("claims {len} bytes, which no block can have")));
        }
        if !input.fill(len)? {
            return Ok(None);
        }
        if Fields(input.available(), self.order).u32(len - 4) != claimed {
            return Err(damaged(offset, "ends with another length than it starts with"));
        }
        Ok(Some((kind, len)))
    }

    fn packet<'a>(&mut self, kind: u32, body: Fields<'a>) -> Result<Record<'a>, &'static str> {
        let header_len = if kind == SIMPLE_PACKET { 4 } else { 20 };
        let data = body.0.get(header_len..).ok_or("is too short for a packet block")?;
        let index = match kind {
            SIMPLE_PACKET => 0,
            OBSOLETE_PACKET => body.u16(0).into(),
            _ => body.u32(0) as usize,
        };
        let interface = self.interfaces.get(index).ok_or("names an undescribed interface")?;
        let original_len = body.u32(header_len - 4);
        let len = match (kind, interface.snap_len) {
            (SIMPLE_PACKET, 0) => original_len,
            (SIMPLE_PACKET, snap_len) => original_len.min(snap_len),
            _ => {
                let ticks = u64::from(body.u32(4)) << 32 | u64::from(body.u32(8));
                self.latest_time = interface.time(ticks);
                body.u32(12)
            }
        };
        Ok(Record {
            time: self.latest_time,
            link_type: interface.link_type,
            bytes: data.get(..len as usize).ok_or("claims a packet longer than its block")?,
            is_cut: len < original_len,
        })
    }
}

fn is_packet(kind: u32) -> bool {
    matches!(kind, OBSOLETE_PACKET | SIMPLE_PACKET | ENHANCED_PACKET)
}
