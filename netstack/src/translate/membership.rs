//! IGMP (RFC 2236, RFC 3376) and MLD (RFC 2710, RFC 3810), which tell us what groups to join.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use smoltcp::wire::{Icmpv6Message, Icmpv6Packet};

use super::checksum::{self, VALID};
use super::icmp::{ALL_NODES, finish_icmpv6};
use super::ip::has_sound_header;
use crate::wire::ip::{self, Layout, protocol, v4, v6};
use crate::wire::{array_at, emit_into, put, u16_at};

const IGMP_QUERY: u8 = 0x11;
const ALL_SYSTEMS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);
const ROBUSTNESS: u8 = 2;
const QUERY_INTERVAL_SECONDS: u8 = 125;
/// That of an MLDv2 query.
const LONGEST_BODY: usize = 28;

pub const ALL_SNOOPERS_V4: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 106);
pub const ALL_SNOOPERS_V6: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x6a);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Listen,
    /// The sender listens, and says so only because it was asked (RFC 3376 §4.2.12).
    Answer,
    Leave,
    /// The sender wants fewer sources, and perhaps none any more; a query will tell.
    Block,
}

enum Groups<'a> {
    Query(IpAddr),
    /// The older versions name one group.
    Single(IpAddr, Change),
    Records {
        count: u16,
        bytes: &'a [u8],
        address_len: usize,
    },
}

/// Calls `each` for every group that a report or leave names. Anything else yields nothing, and so
/// does a message with a bad checksum or a record cut short.
pub fn reports(packet: &[u8], mut each: impl FnMut(IpAddr, Change)) {
    let mut each_group = |group: IpAddr, change| {
        if group.is_multicast() {
            each(group, change);
        }
    };
    match parse(packet) {
        Some(Groups::Single(group, change)) => each_group(group, change),
        Some(Groups::Records { count, bytes, address_len })
            if records(count, bytes, address_len, |_, _| {}).is_some() =>
        {
            records(count, bytes, address_len, each_group);
        }
        _ => {}
    }
}

/// Whether other members that hear this report will keep their own to themselves.
pub fn is_suppressing_report(packet: &[u8]) -> bool {
    matches!(parse(packet), Some(Groups::Single(_, Change::Listen)))
}

pub fn is_general_query(packet: &[u8]) -> bool {
    matches!(parse(packet), Some(Groups::Query(group)) if group.is_unspecified())
}

/// Whether this is the group of a multicast router advertisement.
pub fn is_for_snoopers(group: IpAddr) -> bool {
    group == ALL_SNOOPERS_V4 || group == ALL_SNOOPERS_V6
}

fn address(bytes: &[u8], offset: usize, len: usize) -> IpAddr {
    if len == 4 {
        array_at::<4>(bytes, offset).into()
    } else {
        array_at::<16>(bytes, offset).into()
    }
}

fn parse(packet: &[u8]) -> Option<Groups<'_>> {
    let layout @ Layout { source, destination, protocol, .. } = Layout::parse(packet).ok()?;
    let body = layout.payload(packet);
    let (address_len, group_at, pseudo_header) = match (source, protocol) {
        (IpAddr::V4(_), protocol::IGMP) if has_sound_header(packet) => (4, 4, 0),
        // From any other source it may have been routed (RFC 3810 §5.1.14 and §5.2.13).
        (IpAddr::V6(from), protocol::ICMPV6)
            if from.is_unicast_link_local() || from.is_unspecified() =>
        {
            (16, 8, checksum::pseudo_header(source, destination, protocol, body.len()))
        }
        _ => return None,
    };
    if body.len() < 8 || checksum::add(pseudo_header, checksum::sum(body)) != VALID {
        return None;
    }
    let group =
        (body.len() >= group_at + address_len).then(|| address(body, group_at, address_len));
    let change = match (protocol, body[0]) {
        (protocol::IGMP, IGMP_QUERY) | (protocol::ICMPV6, 130) => return group.map(Groups::Query),
        (protocol::IGMP, 0x12 | 0x16) | (protocol::ICMPV6, 131) => Change::Listen,
        (protocol::IGMP, 0x17) | (protocol::ICMPV6, 132) => Change::Leave,
        (protocol::IGMP, 0x22) | (protocol::ICMPV6, 143) => {
            return Some(Groups::Records {
                count: u16_at(body, 6),
                bytes: &body[8..],
                address_len,
            });
        }
        _ => return None,
    };
    Some(Groups::Single(group?, change))
}

/// IGMPv3 and MLDv2 records differ only in the length of an address.
fn records(
    count: u16,
    mut bytes: &[u8],
    address_len: usize,
    mut each: impl FnMut(IpAddr, Change),
) -> Option<()> {
    const IS_INCLUDE: u8 = 1;
    const IS_EXCLUDE: u8 = 2;
    const TO_INCLUDE: u8 = 3;
    const TO_EXCLUDE: u8 = 4;
    const ALLOW: u8 = 5;
    const BLOCK: u8 = 6;

    for _ in 0..count {
        let &[kind, auxiliary_words, high, low] = bytes.first_chunk()?;
        let sources = usize::from(u16::from_be_bytes([high, low]));
        let len = 4 + (1 + sources) * address_len + 4 * usize::from(auxiliary_words);
        let (record, rest) = bytes.split_at_checked(len)?;
        let group = address(record, 4, address_len);
        match (kind, sources) {
            (IS_INCLUDE | TO_INCLUDE, 0) => each(group, Change::Leave),
            (BLOCK, _) => each(group, Change::Block),
            (IS_EXCLUDE, _) | (IS_INCLUDE, 1..) => each(group, Change::Answer),
            (TO_EXCLUDE, _) | (TO_INCLUDE | ALLOW, 1..) => each(group, Change::Listen),
            _ => {}
        }
        bytes = rest;
    }
    Some(())
}

/// Writes an IGMPv3 or MLDv2 query for `group`, or for all groups. Writes nothing if `group` is not
/// of `source`'s family.
pub fn emit_query(
    buf: &mut [u8],
    source: IpAddr,
    group: Option<IpAddr>,
    max_response_ms: u32,
) -> usize {
    match (source, group) {
        (IpAddr::V4(source), None) => igmp_query(buf, source, None, max_response_ms),
        (IpAddr::V4(source), Some(IpAddr::V4(group))) => {
            igmp_query(buf, source, Some(group), max_response_ms)
        }
        (IpAddr::V6(source), None) => mld_query(buf, source, None, max_response_ms),
        (IpAddr::V6(source), Some(IpAddr::V6(group))) => {
            mld_query(buf, source, Some(group), max_response_ms)
        }
        _ => 0,
    }
}

/// Small values stand as they are, and the rest in floating point, rounded down (RFC 3376 §4.1.1).
fn response_code(value: u32, mantissa_bits: u32) -> u16 {
    let flag = 1 << (mantissa_bits + 3);
    if value < flag {
        return value as u16;
    }
    let value = value.min((flag << 8) - 1);
    let exponent = value.ilog2() - mantissa_bits - 3;
    let mantissa = (value >> (exponent + 3)) & ((1 << mantissa_bits) - 1);
    (flag | exponent << mantissa_bits | mantissa) as u16
}

fn igmp_query(buf: &mut [u8], source: Ipv4Addr, group: Option<Ipv4Addr>, ms: u32) -> usize {
    let mut body = [0; 12];
    put(&mut body, 0, &[IGMP_QUERY, response_code((ms / 100).max(1), 4) as u8]);
    put(&mut body, 4, &group.unwrap_or(Ipv4Addr::UNSPECIFIED).octets());
    put(&mut body, 8, &[ROBUSTNESS, QUERY_INTERVAL_SECONDS]);
    emit_igmp(buf, (source, group.unwrap_or(ALL_SYSTEMS)), &body)
}

fn mld_query(buf: &mut [u8], source: Ipv6Addr, group: Option<Ipv6Addr>, ms: u32) -> usize {
    let mut body = [0; LONGEST_BODY];
    let mut query = Icmpv6Packet::new_unchecked(&mut body[..]);
    query.set_msg_type(Icmpv6Message::MldQuery);
    query.set_max_resp_code(response_code(ms, 12));
    query.set_mcast_addr(group.unwrap_or(Ipv6Addr::UNSPECIFIED));
    query.set_qrv(ROBUSTNESS);
    query.set_qqic(QUERY_INTERVAL_SECONDS);
    emit_mld(buf, (source, group.unwrap_or(ALL_NODES)), &body)
}

/// Writes a multicast router advertisement (RFC 4286 §3.2), which asks bridges for every group.
pub fn emit_router_advertisement(buf: &mut [u8], source: IpAddr) -> usize {
    const IGMP_TYPE: u8 = 0x30;
    const ICMPV6_TYPE: u8 = 151;

    let body =
        |kind| [kind, QUERY_INTERVAL_SECONDS, 0, 0, 0, QUERY_INTERVAL_SECONDS, 0, ROBUSTNESS];
    match source {
        IpAddr::V4(source) => emit_igmp(buf, (source, ALL_SNOOPERS_V4), &body(IGMP_TYPE)),
        IpAddr::V6(source) => emit_mld(buf, (source, ALL_SNOOPERS_V6), &body(ICMPV6_TYPE)),
    }
}

fn emit_igmp(buf: &mut [u8], ends: (Ipv4Addr, Ipv4Addr), body: &[u8]) -> usize {
    const ROUTER_ALERT: [u8; 4] = [0x94, 4, 0, 0];
    const BODY: usize = v4::HEADER_LEN + ROUTER_ALERT.len();

    let packet = &mut [0; BODY + LONGEST_BODY][..BODY + body.len()];
    ip::emit_v4(packet, ends, protocol::IGMP, 1, ROUTER_ALERT.len());
    put(packet, v4::HEADER_LEN, &ROUTER_ALERT);
    put(packet, BODY, body);
    checksum::set_ipv4(&mut packet[..BODY]);
    checksum::set(&mut packet[BODY..], 2, 0, VALID);
    emit_into(buf, packet)
}

fn emit_mld(buf: &mut [u8], ends: (Ipv6Addr, Ipv6Addr), body: &[u8]) -> usize {
    const ROUTER_ALERT: [u8; 8] = [protocol::ICMPV6, 0, 5, 2, 0, 0, 1, 0];
    const BODY: usize = v6::HEADER_LEN + ROUTER_ALERT.len();

    let packet = &mut [0; BODY + LONGEST_BODY][..BODY + body.len()];
    ip::emit_v6(packet, ends, protocol::HOP_BY_HOP, 1);
    put(packet, v6::HEADER_LEN, &ROUTER_ALERT);
    put(packet, BODY, body);
    finish_icmpv6(&mut packet[BODY..], ends);
    emit_into(buf, packet)
}
