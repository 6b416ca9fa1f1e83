//! What must hold for any bytes at all. The property tests and the fuzz targets both run these.

use std::net::IpAddr;

use ipoib_netstack::adapter::MAD_LEN;
use ipoib_netstack::internal::translate::coalesce::{MAX_HEADER, Merging, Run};
use ipoib_netstack::internal::translate::dhcp::{Arrival, Crossing, Dhcp, Sender};
use ipoib_netstack::internal::translate::split::{self, Offload, Split};
use ipoib_netstack::internal::translate::{icmp, ip, membership, nd};
use ipoib_netstack::internal::wire::arp::{Arp, Hardware};
use ipoib_netstack::internal::wire::datagram::Grh;
use ipoib_netstack::internal::wire::dhcp::{Header, Options};
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::ip::Layout;
use ipoib_netstack::internal::wire::mad::Mad;
use ipoib_netstack::smoltcp::time::Instant;
use ipoib_netstack::{ClientId, Counters, DropReason, Guid, LinkAddress, MacAddress};

pub const POISON: u8 = 0xa5;

/// RFC 1071, a word at a time.
pub fn plain_sum(bytes: &[u8]) -> u16 {
    let word = |pair: &[u8]| u64::from(pair[0]) << 8 | u64::from(*pair.get(1).unwrap_or(&0));
    let mut sum: u64 = bytes.chunks(2).map(word).sum();
    while sum > 0xffff {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// Where a sound packet's transport header starts, and its protocol.
pub fn transport(packet: &[u8]) -> (usize, u8) {
    if packet[0] >> 4 == 4 {
        return (usize::from(packet[0] & 0xf) * 4, packet[9]);
    }
    let (mut offset, mut protocol) = (40, packet[6]);
    while matches!(protocol, 0 | 43 | 60) {
        protocol = packet[offset];
        offset += (usize::from(packet[offset + 1]) + 1) * 8;
    }
    (offset, protocol)
}

/// What the IPv4 header and the transport message sum to: ffff each, if their checksums are right.
pub fn sums(packet: &[u8]) -> [u16; 2] {
    let (start, protocol) = transport(packet);
    let (header, addresses) = match packet[0] >> 4 {
        4 => (plain_sum(&packet[..start]), &packet[12..20]),
        _ => (0xffff, &packet[8..40]),
    };
    let message = &packet[start..];
    let len = (message.len() as u32).to_be_bytes();
    let pseudo_header = match protocol {
        1 | 2 => Vec::new(),
        _ => [addresses, &len, &[0, protocol]].concat(),
    };
    [header, plain_sum(&[&pseudo_header, message].concat())]
}

/// Translates in slots with `room` to spare and with different stale bytes, which must not show.
fn translated(
    packet: &[u8],
    room: usize,
    mut translate: impl FnMut(&mut [u8]) -> Result<usize, DropReason>,
) -> Option<Vec<u8>> {
    let [first, second] = [POISON, !POISON].map(|poison| {
        let mut slot = packet.to_vec();
        slot.resize(packet.len() + room, poison);
        translate(&mut slot).map(|len| slot[..len].to_vec())
    });
    assert_eq!(first, second);
    let out = first.ok()?;
    assert_eq!(Layout::parse(&out).map(|layout| layout.len), Ok(out.len()));
    Some(out)
}

pub fn arp(bytes: &[u8]) {
    fn survives<H: Hardware + PartialEq + std::fmt::Debug>(bytes: &[u8]) {
        if let Ok(arp) = Arp::<H>::parse(bytes) {
            let mut out = [POISON; 64];
            let len = arp.emit(&mut out);
            assert_eq!(out[2..len], bytes[2..len]);
            assert_eq!(Arp::parse(&out), Ok(arp));
        }
    }
    let header_len = EthernetHeader::parse(bytes).map_or(0, |(_, len)| len);
    for bytes in [bytes, &bytes[header_len..]] {
        survives::<MacAddress>(bytes);
        survives::<LinkAddress>(bytes);
    }
}

pub fn nd(packet: &[u8]) {
    let widen = |_, mac: MacAddress| {
        let mut octets = [0; LinkAddress::LEN];
        octets[..6].copy_from_slice(&mac.octets());
        Some(LinkAddress::from_octets(octets))
    };
    let narrow =
        |_, address: LinkAddress| address.octets().first_chunk().copied().map(MacAddress::new);
    let len = packet.len();
    let results = [
        translated(packet, 128, |slot| nd::to_infiniband(slot, len, widen)),
        translated(packet, 16, |slot| nd::to_infiniband(slot, len, |_, _| None)),
        translated(packet, 0, |slot| nd::to_ethernet(slot, len, narrow)),
    ];
    assert_eq!(results[2].is_some(), nd::infiniband_addresses(packet).is_ok());
    for out in results.iter().flatten() {
        let packet = &packet[..Layout::parse(packet).unwrap().len];
        assert_eq!(sums(out), sums(packet));
        assert_eq!(nd::summary(out), nd::summary(packet));
    }
    if let Some(wide) = &results[0] {
        let back = translated(wide, 0, |slot| nd::to_ethernet(slot, wide.len(), narrow)).unwrap();
        assert_eq!(nd::ethernet_addresses(&back), nd::ethernet_addresses(packet));
    }
}

/// Sends the packet each way through a small table, as a request and as the reply to it.
pub fn dhcp(packet: &[u8]) {
    let Ok(layout) = Layout::parse_v4(packet) else { return };
    let message = layout.transport + 8;
    let choice = usize::from(packet[5]);
    let style = [ClientId::Rfc4361, ClientId::Guid, ClientId::Mellanox, ClientId::Keep][choice % 4];
    let room = [64, 3][choice / 4 % 2];
    let mut dhcp = Dhcp::new(2, style);
    let mac = MacAddress::new([2, 0, 0x5e, 0x10, 0, 1]);
    let is_replay = choice / 8 % 2 == 1;
    let link = Crossing { partition: 0, guid: Guid::new(7), now: Instant::ZERO, is_replay };
    let sender = Sender { mac, is_first_station: true };
    let arrival = Arrival { source: mac, station: None };

    let mut packet = packet.to_vec();
    for (outward, operation) in [(true, 1), (false, 2), (true, 2), (false, 1), (true, 2), (true, 1)]
    {
        if let Some(field @ (1 | 2)) = packet.get_mut(message) {
            *field = operation;
        }
        let len = packet.len();
        let counters = &mut Counters::default();
        let Some(out) = translated(&packet, room, |slot| match outward {
            true => dhcp.to_infiniband(slot, len, (&link, &sender), counters).map(|out| out.len),
            false => dhcp.to_ethernet(slot, len, (&link, &arrival), counters),
        }) else {
            continue;
        };
        let udp_len = usize::from(u16::from_be_bytes([packet[message - 4], packet[message - 3]]));
        let before = &packet[..layout.transport + udp_len];
        if !packet.starts_with(&out) {
            let has_checksum = before[message - 2..message] != [0, 0];
            assert_eq!(sums(&out)[0], sums(before)[0]);
            assert!(!has_checksum || sums(&out)[1] == sums(before)[1]);
            let [old, new] = [before, &out].map(|ip| Options::parse(&ip[message..]).unwrap());
            assert_eq!(new.message_type, old.message_type);
            let header = Header::parse(&out[message..]).unwrap();
            let needs_id = outward && header.is_request && new.message_type.is_some();
            assert!(!needs_id || new.client_id().is_some());
            assert!(header.is_request || out.len() <= before.len().max(576));
        }
        packet = out;
    }
}

pub fn membership(packet: &[u8]) {
    let Ok(layout) = Layout::parse(packet) else { return };
    // A fuzzer does not guess checksums, so make this one right.
    let mut packet = packet[..layout.len].to_vec();
    if layout.payload(&packet).len() >= 4 {
        let field = layout.transport + 2..layout.transport + 4;
        packet[field.clone()].fill(0);
        let checksum = !sums(&packet)[1];
        packet[field].copy_from_slice(&checksum.to_be_bytes());
    }
    let mut groups = Vec::<IpAddr>::new();
    membership::reports(&packet, |group, _| groups.push(group));
    assert!(groups.len() <= packet.len() / 8);
    assert!(groups.len() <= 1 || !membership::is_suppressing_report(&packet));
    for group in groups {
        assert!(group.is_multicast() && group.is_ipv4() == layout.source.is_ipv4());
        let ether_type = if group.is_ipv4() { ether_type::IPV4 } else { ether_type::IPV6 };
        assert_eq!(ip::inspect(ether_type, &packet).unwrap().kind, ip::Kind::Membership);
    }
}

pub fn mad(bytes: &[u8]) {
    let mut padded = bytes.to_vec();
    padded.resize(MAD_LEN, 0);
    if let Some(mad) = Mad::parse(padded.first_chunk().unwrap()) {
        assert_eq!(Mad::parse(&mad.emit()), Some(mad));
        assert!(!mad.status.to_string().is_empty());
    }
    let grh = Grh::parse(padded.first_chunk().unwrap());
    assert_eq!(Grh::parse(&grh.emit(bytes.len())), grh);
}

/// An offload header, whose `hdr_len` serves as the MTU, and then an IP packet.
pub fn offload(bytes: &[u8]) {
    let Ok(offload) = Offload::parse(bytes) else { return };
    assert_eq!(offload.octets(), bytes[..Offload::LEN]);
    let packet = &bytes[Offload::LEN..];
    let (size, mtu) = (usize::from(offload.gso_size), usize::from(offload.hdr_len));

    let mut finished = packet.to_vec();
    let (start, offset) = (offload.csum_start.into(), offload.csum_offset.into());
    let fits = start + offset + 2 <= packet.len();
    assert_eq!(split::finish_checksum(&mut finished, start, offset).is_ok(), fits);

    let mut notice = [POISON; 1500];
    if let Some(len) = icmp::too_big(&mut notice, packet, mtu) {
        assert!(len <= 1280 && sums(&notice[..len]) == [0xffff; 2]);
    }
    if let Ok(split) = Split::tcp(packet, Some(size), mtu) {
        coalesce(&checked_pieces(split, packet, mtu));
    }
    if let Ok(split) = Split::udp(packet, size, mtu) {
        coalesce(&checked_pieces(split, packet, mtu));
    }
    if let Ok(split) = Split::fragments(packet, mtu) {
        checked_pieces(split, packet, mtu);
    }
}

pub fn pieces(split: Split, packet: &[u8]) -> Vec<Vec<u8>> {
    let write = |index| {
        let mut out = vec![POISON; split.max_len()];
        let len = split.write(packet, index, &mut out);
        out.truncate(len);
        out
    };
    (0..split.count()).map(write).collect()
}

fn checked_pieces(split: Split, packet: &[u8], mtu: usize) -> Vec<Vec<u8>> {
    let pieces = pieces(split, packet);
    for piece in &pieces {
        assert!(piece.len() <= mtu);
        assert_eq!(Layout::parse(piece).unwrap().len, piece.len());
    }
    pieces
}

pub fn framed(packet: &[u8]) -> Vec<u8> {
    let ether_type = if packet[0] >> 4 == 4 { ether_type::IPV4 } else { ether_type::IPV6 };
    [&[2, 0, 0, 0, 0, 2, 2, 0, 0, 0, 0, 1], &ether_type.to_be_bytes()[..], packet].concat()
}

/// Merges as many of `frames` as will go, into an offload header and a frame. Also gives how many.
pub fn merged(frames: &[Vec<u8>]) -> Option<(Offload, Vec<u8>, usize)> {
    let (first, rest) = frames.split_first()?;
    let mut run = Run::start(first, Merging::TcpAndUdp)?;
    let data: Vec<_> =
        rest.iter().map_while(|next| run.append(first, next).map(|at| &next[at..])).collect();
    let mut header = [POISON; MAX_HEADER];
    let (offload, len) = run.finish(first, &mut header);
    Some((offload, [&header[..len], &first[len..], &data.concat()].concat(), run.segments()))
}

/// Whatever merges must split into the same segments again.
fn coalesce(segments: &[Vec<u8>]) {
    let frames: Vec<_> = segments.iter().map(|segment| framed(segment)).collect();
    if let Some((offload, frame, count @ 2..)) = merged(&frames) {
        let (packet, size) = (&frame[14..], offload.gso_size.into());
        let split = match offload.gso_type {
            Offload::GSO_UDP_L4 => Split::udp(packet, size, usize::MAX),
            _ => Split::tcp(packet, Some(size), usize::MAX),
        };
        assert_eq!(pieces(split.unwrap(), packet), segments[..count]);
    }
}
