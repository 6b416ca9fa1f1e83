//! The ICMP and ICMPv6 packets that the driver itself originates.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use super::checksum::{self, VALID};
use super::nd;
use crate::MacAddress;
use crate::wire::ip::{self, Layout, MAX_LEN, protocol, v4, v6};
use crate::wire::{emit_into, put, put_u16, u16_at};

pub const ALL_NODES: Ipv6Addr = Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 1);

/// Answers for a group, which cannot be a source. No host has this interface id (RFC 5453).
const GROUP_STAND_IN: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0x0200, 0x5eff, 0xfe00, 0);

const ICMP_HEADER_LEN: usize = 8;
const MAX_ICMP_ERROR: usize = 576;
const HOP_LIMIT: u8 = 64;

/// The group on which `address` is asked for (RFC 4291 §2.7.1).
pub const fn solicited_node(address: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(nd::SOLICITED_NODES | address.to_bits() & 0xff_ffff)
}

/// In Ethernet form. From the unspecified address it names no `mac`, as RFC 4861 §4.3 requires.
pub fn neighbor_solicitation(
    buf: &mut [u8],
    source: Ipv6Addr,
    destination: Ipv6Addr,
    target: Ipv6Addr,
    mac: MacAddress,
) -> usize {
    let option = (!source.is_unspecified()).then_some((nd::SOURCE_ADDRESS, mac));
    neighbor_message(buf, (source, destination), (nd::NEIGHBOR_SOLICITATION, 0), target, option)
}

/// In Ethernet form: tells all nodes to replace whatever address they hold for `target`.
pub fn unsolicited_advertisement(
    buf: &mut [u8],
    target: Ipv6Addr,
    mac: MacAddress,
    is_router: bool,
) -> usize {
    let flags = nd::OVERRIDE_FLAG | if is_router { nd::ROUTER_FLAG } else { 0 };
    let option = Some((nd::TARGET_ADDRESS, mac));
    neighbor_message(buf, (target, ALL_NODES), (nd::NEIGHBOR_ADVERTISEMENT, flags), target, option)
}

/// In Ethernet form: the answer of `target`'s owner to a solicitation from `asker`.
pub fn solicited_advertisement(
    buf: &mut [u8],
    target: Ipv6Addr,
    asker: Ipv6Addr,
    mac: MacAddress,
) -> usize {
    let kind = (nd::NEIGHBOR_ADVERTISEMENT, nd::SOLICITED_FLAG | nd::OVERRIDE_FLAG);
    neighbor_message(buf, (target, asker), kind, target, Some((nd::TARGET_ADDRESS, mac)))
}

fn neighbor_message(
    buf: &mut [u8],
    ends: (Ipv6Addr, Ipv6Addr),
    (kind, flags): (u8, u8),
    target: Ipv6Addr,
    option: Option<(u8, MacAddress)>,
) -> usize {
    let mut packet = [0; v6::HEADER_LEN + 32];
    let packet = &mut packet[..v6::HEADER_LEN + if option.is_some() { 32 } else { 24 }];
    ip::emit_v6(packet, ends, protocol::ICMPV6, 255);
    let body = &mut packet[v6::HEADER_LEN..];
    put(body, 0, &[kind, 0, 0, 0, flags]);
    put(body, 8, &target.octets());
    if let Some((option, mac)) = option {
        put(body, 24, &[option, 1]);
        put(body, 26, &mac.octets());
    }
    finish_icmpv6(body, ends);
    emit_into(buf, packet)
}

pub(super) fn finish_icmpv6(body: &mut [u8], (source, destination): (Ipv6Addr, Ipv6Addr)) {
    let pseudo_header =
        checksum::pseudo_header(source.into(), destination.into(), protocol::ICMPV6, body.len());
    checksum::set(body, 2, pseudo_header, VALID);
}

/// Writes "fragmentation needed" or "packet too big" about `offender`, as if from its destination.
/// None where RFC 1122 §3.2.2 or RFC 4443 §2.4 forbids an error, or `buf` cannot hold a useful one.
pub fn too_big(buf: &mut [u8], offender: &[u8], mtu: usize) -> Option<usize> {
    let layout = Layout::parse(offender).ok()?;
    let offender = &offender[..layout.len];
    match (layout.destination, layout.source) {
        (IpAddr::V4(from), IpAddr::V4(to)) if may_answer_v4(offender, &layout, [from, to]) => {
            let packet = quote(buf, offender, &layout, v4::HEADER_LEN, MAX_ICMP_ERROR)?;
            ip::emit_v4(packet, (from, to), protocol::ICMP, HOP_LIMIT, 0);
            let (header, body) = packet.split_at_mut(v4::HEADER_LEN);
            checksum::set_ipv4(header);
            put(body, 0, &[3, 4, 0, 0, 0, 0]);
            put_u16(body, 6, mtu.min(MAX_LEN) as u16);
            checksum::set(body, 2, 0, VALID);
            Some(packet.len())
        }
        (IpAddr::V6(from), IpAddr::V6(to)) if may_answer_v6(offender, &layout, to) => {
            let is_host = !from.is_multicast() && !from.is_unspecified();
            let ends = (if is_host { from } else { GROUP_STAND_IN }, to);
            let packet = quote(buf, offender, &layout, v6::HEADER_LEN, v6::MIN_MTU)?;
            ip::emit_v6(packet, ends, protocol::ICMPV6, HOP_LIMIT);
            let body = &mut packet[v6::HEADER_LEN..];
            put(body, 0, &[2, 0]);
            put(body, 4, &u32::try_from(mtu).unwrap_or(u32::MAX).to_be_bytes());
            finish_icmpv6(body, ends);
            Some(packet.len())
        }
        _ => None,
    }
}

/// Copies the start of `offender` to where an error quotes it, and returns the error's extent.
fn quote<'a>(
    buf: &'a mut [u8],
    offender: &[u8],
    layout: &Layout,
    header_len: usize,
    limit: usize,
) -> Option<&'a mut [u8]> {
    let start = header_len + ICMP_HEADER_LEN;
    let wanted = offender.len().min(limit - start);
    let quoted = wanted.min(buf.len().checked_sub(start)?);
    // The sender finds its socket by the headers and the next eight bytes.
    if quoted < wanted.min(layout.transport + 8) {
        return None;
    }
    put(buf, start, &offender[..quoted]);
    Some(&mut buf[..start + quoted])
}

fn may_answer_v4(offender: &[u8], layout: &Layout, ends: [Ipv4Addr; 2]) -> bool {
    let is_host = |address: Ipv4Addr| matches!(address.octets()[0], 1..=126 | 128..=223);
    // From the header, since the layout hides a first fragment's protocol.
    let is_error = offender[9] == protocol::ICMP
        && matches!(layout.payload(offender).first(), None | Some(3..=5 | 11 | 12));
    let is_later_fragment = u16_at(offender, v4::FRAGMENT) & v4::FRAGMENT_OFFSET != 0;
    ends.into_iter().all(is_host) && !is_error && !is_later_fragment
}

fn may_answer_v6(offender: &[u8], layout: &Layout, source: Ipv6Addr) -> bool {
    let icmp_type = match (layout.protocol, layout.payload(offender)) {
        (protocol::ICMPV6, &[kind, ..]) => Some(kind),
        (protocol::FRAGMENT, &[protocol::ICMPV6, _, 0, 0..8, _, _, _, _, kind, ..]) => Some(kind),
        _ => None,
    };
    let is_error = matches!(icmp_type, Some(0..128 | nd::REDIRECT));
    !source.is_unspecified() && !source.is_multicast() && !is_error
}
