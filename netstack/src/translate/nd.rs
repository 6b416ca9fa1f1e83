//! Neighbour discovery (RFC 4861), whose link-layer address options take 8 bytes on Ethernet and
//! 24 on InfiniBand (RFC 4391 §9.3).

use core::net::{IpAddr, Ipv6Addr};
use core::ops::Range;

use super::checksum;
use crate::wire::arp::Hardware;
use crate::wire::ip::{Layout, MAX_LEN, protocol, v6};
use crate::wire::{array_at, put, put_u16};
use crate::{DropReason, LinkAddress, MacAddress};

pub(super) const NEIGHBOR_SOLICITATION: u8 = 135;
pub(super) const NEIGHBOR_ADVERTISEMENT: u8 = 136;
pub(super) const REDIRECT: u8 = 137;
pub(super) const ROUTER_FLAG: u8 = 0x80;
pub(super) const SOLICITED_FLAG: u8 = 0x40;
pub(super) const OVERRIDE_FLAG: u8 = 0x20;
/// ff02::1:ff00:0/104.
pub(super) const SOLICITED_NODES: u128 = 0xff02 << 112 | 0x1_ff00_0000;
pub(super) const SOURCE_ADDRESS: u8 = 1;
pub(super) const TARGET_ADDRESS: u8 = 2;
const REDIRECTED_HEADER: u8 = 4;

/// Options are measured in these.
const UNIT: usize = 8;

/// No message needs more than two. Each one moves the rest of the packet, so this bounds the work.
const MAX_ADDRESS_OPTIONS: usize = 8;

/// Whose address an option holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Source,
    Target,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Message {
    RouterSolicitation,
    RouterAdvertisement,
    NeighborSolicitation,
    NeighborAdvertisement,
    Redirect,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Discovery {
    pub message: Message,
    pub target: Option<Ipv6Addr>,
    /// Whether the sender is a router, where the message tells.
    pub is_router: Option<bool>,
}

/// Reads a message of either form, without looking at its options.
pub fn summary(packet: &[u8]) -> Result<Discovery, DropReason> {
    parse(packet).map(|(_, discovery, _)| discovery)
}

/// The checks that a node makes before it believes a message (RFC 4861 §6.1, §7.1 and §8.1).
pub fn validate<H: Hardware>(packet: &[u8]) -> Result<(), DropReason> {
    const HOP_LIMIT: usize = 7;
    let (layout, Discovery { message, target, .. }, options) = parse(packet)?;
    let [source_address, _] = survey::<H>(&packet[..layout.len], options)?.addresses;
    let (Layout { source, destination, .. }, body) = (layout, layout.payload(packet));
    let pseudo_header = checksum::pseudo_header(source, destination, protocol::ICMPV6, body.len());
    let is_link_local = matches!(source, IpAddr::V6(source) if source.is_unicast_link_local());
    let is_to_solicited_node =
        matches!(destination, IpAddr::V6(to) if to.to_bits() >> 24 == SOLICITED_NODES >> 24);
    let is_nameless = source.is_unspecified();
    let suits_its_kind = match message {
        Message::RouterSolicitation => !is_nameless || source_address.is_none(),
        Message::RouterAdvertisement | Message::Redirect => is_link_local,
        Message::NeighborSolicitation => {
            !is_nameless || (source_address.is_none() && is_to_solicited_node)
        }
        Message::NeighborAdvertisement => {
            !destination.is_multicast() || body[4] & SOLICITED_FLAG == 0
        }
    };
    let is_valid = suits_its_kind
        && (packet[HOP_LIMIT], body[1]) == (255, 0)
        && !source.is_multicast()
        && !target.is_some_and(|target| target.is_multicast() && message != Message::Redirect)
        && checksum::add(pseudo_header, checksum::sum(body)) == checksum::VALID;
    is_valid.then_some(()).ok_or(DropReason::MalformedNd)
}

/// Whether an advertisement replaces the address that its receivers hold.
pub fn overrides(packet: &[u8]) -> bool {
    parse(packet).is_ok_and(|(layout, ..)| layout.payload(packet)[4] & OVERRIDE_FLAG != 0)
}

/// The source and target addresses of a sound message in Ethernet form. The first of each counts.
pub fn ethernet_addresses(packet: &[u8]) -> Result<[Option<MacAddress>; 2], DropReason> {
    addresses(packet)
}

/// Likewise in InfiniBand form.
pub fn infiniband_addresses(packet: &[u8]) -> Result<[Option<LinkAddress>; 2], DropReason> {
    addresses(packet)
}

/// Replaces each Ethernet address by what `map` gives for it, or removes the option on `None`.
/// `map` is called only once the whole message is known to be sound and to have room.
pub fn to_infiniband(
    buf: &mut [u8],
    len: usize,
    map: impl FnMut(Role, MacAddress) -> Option<LinkAddress>,
) -> Result<usize, DropReason> {
    rewrite(buf, len, map)
}

/// The mirror of [`to_infiniband`].
pub fn to_ethernet(
    buf: &mut [u8],
    len: usize,
    map: impl FnMut(Role, LinkAddress) -> Option<MacAddress>,
) -> Result<usize, DropReason> {
    rewrite(buf, len, map)
}

/// Replaces addresses by others of the same kind, or with `None` leaves their options out.
pub fn readdress<H: Hardware>(
    packet: &mut [u8],
    map: impl FnMut(Role, H) -> Option<H>,
) -> Result<usize, DropReason> {
    rewrite(packet, packet.len(), map)
}

/// Also gives the offset of the first option.
fn parse(packet: &[u8]) -> Result<(Layout, Discovery, usize), DropReason> {
    let layout = Layout::parse_v6(packet)?;
    let body = layout.payload(packet);
    let (message, fixed_len) = match (layout.protocol, body.first()) {
        (protocol::ICMPV6, Some(133)) => (Message::RouterSolicitation, 8),
        (protocol::ICMPV6, Some(134)) => (Message::RouterAdvertisement, 16),
        (protocol::ICMPV6, Some(&NEIGHBOR_SOLICITATION)) => (Message::NeighborSolicitation, 24),
        (protocol::ICMPV6, Some(&NEIGHBOR_ADVERTISEMENT)) => (Message::NeighborAdvertisement, 24),
        (protocol::ICMPV6, Some(&REDIRECT)) => (Message::Redirect, 40),
        _ => return Err(DropReason::MalformedNd),
    };
    if body.len() < fixed_len {
        return Err(DropReason::MalformedNd);
    }
    let is_router = match message {
        Message::RouterAdvertisement | Message::Redirect => Some(true),
        Message::NeighborAdvertisement => Some(body[4] & ROUTER_FLAG != 0),
        Message::RouterSolicitation | Message::NeighborSolicitation => None,
    };
    let target = (fixed_len >= 24).then(|| array_at::<16>(body, 8).into());
    Ok((layout, Discovery { message, target, is_router }, layout.transport + fixed_len))
}

/// An address option's length. The address comes last, after any padding.
const fn option_len<H: Hardware>() -> usize {
    (2 + H::LEN).next_multiple_of(UNIT)
}

/// What a first pass over the options found.
struct Survey<H> {
    address_options: usize,
    /// The first source address and the first target address.
    addresses: [Option<H>; 2],
    redirected_header: Option<Range<usize>>,
}

fn survey<H: Hardware>(packet: &[u8], mut start: usize) -> Result<Survey<H>, DropReason> {
    let mut survey = Survey { address_options: 0, addresses: [None; 2], redirected_header: None };
    while start < packet.len() {
        let len = packet.get(start + 1).map_or(0, |&units| usize::from(units) * UNIT);
        if len == 0 || start + len > packet.len() {
            return Err(DropReason::MalformedNd);
        }
        match packet[start] {
            kind @ (SOURCE_ADDRESS | TARGET_ADDRESS) => {
                survey.address_options += 1;
                if len != option_len::<H>() || survey.address_options > MAX_ADDRESS_OPTIONS {
                    return Err(DropReason::MalformedNd);
                }
                survey.addresses[usize::from(kind == TARGET_ADDRESS)]
                    .get_or_insert(H::read(&packet[start + len - H::LEN..]));
            }
            REDIRECTED_HEADER => survey.redirected_header = Some(start..start + len),
            _ => {}
        }
        start += len;
    }
    Ok(survey)
}

fn addresses<H: Hardware>(packet: &[u8]) -> Result<[Option<H>; 2], DropReason> {
    let (layout, _, options) = parse(packet)?;
    Ok(survey(&packet[..layout.len], options)?.addresses)
}

fn rewrite<Old: Hardware, New: Hardware>(
    buf: &mut [u8],
    len: usize,
    mut map: impl FnMut(Role, Old) -> Option<New>,
) -> Result<usize, DropReason> {
    let (layout, discovery, options) = parse(buf.get(..len).ok_or(DropReason::Truncated)?)?;
    let (old_len, new_len) = (option_len::<Old>(), option_len::<New>());
    let mut len = layout.len;
    let survey = survey::<Old>(&buf[..len], options)?;

    // A Redirect quotes as much as fits 1280 bytes (RFC 4861 §4.6.3), so the quote has to give way.
    let grown = len + survey.address_options * new_len.saturating_sub(old_len);
    let quote = survey
        .redirected_header
        .filter(|_| discovery.message == Message::Redirect && len <= v6::MIN_MTU);
    let cut =
        quote.as_ref().map_or(0, |quote| grown.saturating_sub(v6::MIN_MTU).min(quote.len() - UNIT));
    if grown - cut > buf.len().min(v6::HEADER_LEN + MAX_LEN) {
        return Err(DropReason::TooBig);
    }

    let pseudo_header = |len: usize| {
        let len = len - layout.transport;
        checksum::pseudo_header(layout.source, layout.destination, protocol::ICMPV6, len)
    };
    let total = checksum::add(pseudo_header(len), checksum::sum(layout.payload(buf)));

    if let Some(quote) = quote {
        buf.copy_within(quote.end..len, quote.end - cut);
        buf[quote.start + 1] -= (cut / UNIT) as u8;
        len -= cut;
    }
    let mut start = options;
    while start < len {
        let (kind, end) = (buf[start], start + usize::from(buf[start + 1]) * UNIT);
        let role = match kind {
            SOURCE_ADDRESS => Role::Source,
            TARGET_ADDRESS => Role::Target,
            _ => {
                start = end;
                continue;
            }
        };
        let address = map(role, Old::read(&buf[end - Old::LEN..]));
        let new_end = start + address.map_or(0, |_| new_len);
        buf.copy_within(end..len, new_end);
        len = new_end + (len - end);
        if let Some(address) = address {
            put(buf, start, &[kind, (new_len / UNIT) as u8, 0, 0]);
            address.write(&mut buf[new_end - New::LEN..]);
        }
        start = new_end;
    }

    put_u16(buf, v6::PAYLOAD_LEN, (len - v6::HEADER_LEN) as u16);
    checksum::set(&mut buf[layout.transport..len], 2, pseudo_header(len), total);
    Ok(len)
}
