//! A whole InfiniBand packet: LRH, GRH if any, BTH, DETH if a datagram, payload, padding, two CRCs.

use crc::{Algorithm, Crc, Table};
use ipoib_netstack::internal::wire::datagram::{Envelope, GRH_LEN, Grh};
use ipoib_netstack::{Lid, PKey, QKey, Qpn};

use super::record::{array_at, u16_at, u32_at};
use super::skip::Skip;

const LRH_LEN: usize = 8;
const BTH_LEN: usize = 12;
const DETH_LEN: usize = 8;
/// Immediate data, or a key to invalidate.
const EXTENSION_LEN: usize = 4;
const ICRC_LEN: usize = 4;
const VCRC_LEN: usize = 2;

const NEXT_IS_BTH: u8 = 2;
const NEXT_IS_GRH: u8 = 3;
const DATAGRAM_SEND: u8 = 0x64;
/// The BTH's MigReq bit, which is set wherever no path migration is under way.
const MIGRATED: u8 = 0x40;
pub(super) const PSN_MASK: u32 = 0xff_ffff;

static VCRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&Algorithm {
    width: 16,
    poly: 0x100b,
    init: 0xffff,
    refin: true,
    refout: true,
    xorout: 0xffff,
    check: 0x0a3d,
    residue: 0x556f,
});

/// Which part of a message a packet carries.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// All of an unreliable datagram.
    Datagram,
    /// All of a connected-mode message.
    Only,
    First,
    Middle,
    Last,
}

/// A packet of a send operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Packet<'a> {
    /// In connected mode the source QPN and the Q_Key are not on the wire, and are zero here.
    pub envelope: Envelope,
    pub part: Part,
    pub sequence: u32,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    /// Trusts the LRH for the length. The CRCs are not read: capture tools drop or zero them.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, Skip> {
        let [_, level_and_next] = array_at(bytes, 0)?;
        let (grh, bth) = match level_and_next & 3 {
            NEXT_IS_BTH => (None, LRH_LEN),
            NEXT_IS_GRH => (Some(Grh::parse(&array_at(bytes, LRH_LEN)?)), LRH_LEN + GRH_LEN),
            _ => return Err(Skip::NOT_IP),
        };
        let [opcode, flags] = array_at(bytes, bth)?;
        let (part, extension_len) = send_operation(opcode).ok_or(Skip::TransportOnly)?;
        let mut envelope = Envelope {
            service_level: level_and_next >> 4,
            destination_lid: Lid::new(u16_at(bytes, 2)?),
            source_lid: Lid::new(u16_at(bytes, 6)?),
            pkey: PKey::new(u16_at(bytes, bth + 2)?),
            destination_qpn: Qpn::new(u32_at(bytes, bth + 4)?),
            grh,
            ..Envelope::default()
        };
        let mut start = bth + BTH_LEN;
        if part == Part::Datagram {
            envelope.qkey = QKey::new(u32_at(bytes, start)?);
            envelope.source_qpn = Qpn::new(u32_at(bytes, start + 4)?);
            start += DETH_LEN;
        }
        start += extension_len;
        let words = usize::from(u16_at(bytes, 4)? & 0x7ff);
        let padding = usize::from(flags >> 4 & 3);
        let end = (words * 4).checked_sub(ICRC_LEN + padding).filter(|&end| end >= start);
        let end = end.ok_or(Skip::MalformedRecord)?;
        let cut = if is_management(&envelope) { Skip::Management } else { Skip::TRUNCATED };
        let payload = bytes.get(start..end).ok_or(cut)?;
        Ok(Self { envelope, part, sequence: u32_at(bytes, bth + 8)? & PSN_MASK, payload })
    }
}

/// Whether a packet is for queue pair 0 or 1.
pub fn is_management(envelope: &Envelope) -> bool {
    envelope.destination_qpn <= Qpn::MANAGEMENT
}

/// The part that an opcode sends, and the length of the extra header that it brings.
fn send_operation(opcode: u8) -> Option<(Part, usize)> {
    // 0x00 and up are reliable connections, 0x20 and up unreliable ones.
    Some(match opcode {
        0x00 | 0x20 => (Part::First, 0),
        0x01 | 0x21 => (Part::Middle, 0),
        0x02 | 0x22 => (Part::Last, 0),
        0x03 | 0x23 | 0x16 => (Part::Last, EXTENSION_LEN),
        0x04 | 0x24 => (Part::Only, 0),
        0x05 | 0x25 | 0x17 => (Part::Only, EXTENSION_LEN),
        DATAGRAM_SEND => (Part::Datagram, 0),
        0x65 => (Part::Datagram, EXTENSION_LEN),
        _ => return None,
    })
}

/// The length of a datagram on the wire, from the LRH to the VCRC.
pub fn datagram_len(envelope: &Envelope, payload_len: usize) -> usize {
    let headers = LRH_LEN + envelope.grh.map_or(0, |_| GRH_LEN) + BTH_LEN + DETH_LEN;
    headers + payload_len.next_multiple_of(4) + ICRC_LEN + VCRC_LEN
}

/// Appends a datagram of at most 4096 bytes as it is on the wire.
pub fn emit_datagram(out: &mut Vec<u8>, envelope: &Envelope, sequence: u32, payload: &[u8]) {
    let start = out.len();
    let words = (datagram_len(envelope, payload.len()) / 4) as u16;
    let padding = payload.len().next_multiple_of(4) - payload.len();
    let next = if envelope.grh.is_some() { NEXT_IS_GRH } else { NEXT_IS_BTH };
    out.extend_from_slice(&[0, envelope.service_level << 4 | next]);
    for field in [envelope.destination_lid.get(), words, envelope.source_lid.get()] {
        out.extend_from_slice(&field.to_be_bytes());
    }
    if let Some(grh) = envelope.grh {
        out.extend_from_slice(&grh.emit(payload.len()));
    }
    out.extend_from_slice(&[DATAGRAM_SEND, MIGRATED | (padding as u8) << 4]);
    out.extend_from_slice(&envelope.pkey.get().to_be_bytes());
    let (to, from) = (envelope.destination_qpn.get(), envelope.source_qpn.get());
    for field in [to, sequence & PSN_MASK, envelope.qkey.get(), from] {
        out.extend_from_slice(&field.to_be_bytes());
    }
    out.extend_from_slice(payload);
    out.resize(out.len() + padding, 0);
    let icrc = invariant_crc(&mut out[start..], envelope.grh.is_some());
    out.extend_from_slice(&icrc.to_le_bytes());
    let vcrc = VCRC.checksum(&out[start..]);
    out.extend_from_slice(&vcrc.to_le_bytes());
}

/// Ethernet's CRC-32, with ones in place of each field that a switch or router may change.
///
/// The packet is masked in place and then restored, since one pass is faster than two short ones.
fn invariant_crc(packet: &mut [u8], has_grh: bool) -> u32 {
    const MASKED_LEN: usize = LRH_LEN + GRH_LEN + BTH_LEN;
    let mut original = [0; MASKED_LEN];
    let len = if has_grh { MASKED_LEN } else { LRH_LEN + BTH_LEN };
    original[..len].copy_from_slice(&packet[..len]);
    if has_grh {
        // The whole LRH, then the GRH's traffic class, flow label and hop limit.
        packet[..LRH_LEN].fill(0xff);
        packet[LRH_LEN] |= 0x0f;
        packet[LRH_LEN + 1..LRH_LEN + 4].fill(0xff);
        packet[LRH_LEN + 7] = 0xff;
    } else {
        // The virtual lane.
        packet[0] |= 0xf0;
    }
    // The BTH's congestion bits.
    packet[len - BTH_LEN + 4] = 0xff;
    let crc = crc32fast::hash(packet);
    packet[..len].copy_from_slice(&original[..len]);
    crc
}
