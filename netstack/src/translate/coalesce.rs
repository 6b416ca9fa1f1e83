//! Merges consecutive TCP segments or UDP datagrams into one large frame, so that the host takes
//! them in one write.
//!
//! The host trusts a merged frame's data, so every segment's checksums are verified here. The rules
//! are those of Linux's GRO: cutting the frame up again, as a router would, gives the same segments.

use super::checksum::{self, VALID};
use crate::wire::dhcp::{CLIENT_PORT, SERVER_PORT};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::ip::{Layout, MAX_LEN, UDP_CHECKSUM, UDP_HEADER_LEN, UDP_LEN, protocol, v4, v6};
use crate::wire::virtio::Offload;
use crate::wire::{put_u16, tcp, u16_at, u32_at};

/// The longest merged header: tagged Ethernet, IPv6, and TCP with 40 bytes of options.
pub const MAX_HEADER: usize = EthernetHeader::TAGGED_LEN + v6::HEADER_LEN + 60;
pub const MAX_SEGMENTS: usize = 64;

/// The flags that only the last segment may have.
const ENDING: u8 = tcp::PSH | tcp::FIN;

/// The fields in which segments differ, each with its length.
const OWN_IPV4: &[(usize, usize)] = &[(v4::TOTAL_LEN, 2), (v4::ID, 2), (v4::CHECKSUM, 2)];
const OWN_IPV6: &[(usize, usize)] = &[(v6::PAYLOAD_LEN, 2)];
const OWN_TCP: &[(usize, usize)] = &[(tcp::SEQUENCE, 4), (tcp::FLAGS, 1), (tcp::CHECKSUM, 2)];
const OWN_UDP: &[(usize, usize)] = &[(UDP_LEN, 2), (UDP_CHECKSUM, 2)];

/// The bytes of the headers that all segments share, as a mask.
#[derive(Clone, Copy, Debug)]
struct Shared([u8; MAX_HEADER]);

impl Shared {
    #[inline(always)]
    fn leave_out(&mut self, header: usize, fields: &[(usize, usize)]) {
        fields.iter().for_each(|&(field, len)| self.0[header + field..][..len].fill(0));
    }

    /// Compares as many bytes as `first` has, with no early exit.
    #[inline(always)]
    fn agrees(&self, first: &[u8], next: &[u8]) -> bool {
        let (mask, next) = (&self.0[..first.len()], &next[..first.len()]);
        let differ = |first: &[u8; 16], next: &[u8; 16], mask: &[u8; 16]| {
            (u128::from_ne_bytes(*first) ^ u128::from_ne_bytes(*next)) & u128::from_ne_bytes(*mask)
        };
        let (Some(a), Some(b), Some(c)) =
            (first.last_chunk(), next.last_chunk(), mask.last_chunk())
        else {
            return false;
        };
        let parts = first.as_chunks().0.iter().zip(next.as_chunks().0).zip(mask.as_chunks().0);
        parts.fold(differ(a, b, c), |all, ((a, b), c)| all | differ(a, b, c)) == 0
    }
}

/// What may be merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merging {
    Nothing,
    Tcp,
    /// For a host that can cut datagrams apart again.
    TcpAndUdp,
}

/// Segments that follow each other. Offsets are into each of their frames.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    is_ipv4: bool,
    protocol: u8,
    /// The sum of the pseudo-header, but for its length.
    pseudo_header: u16,
    network: usize,
    transport: usize,
    data: usize,
    /// The first segment's data, which no other's may exceed.
    segment_size: usize,
    segments: usize,
    /// The data of all segments.
    total: usize,
    /// Which of [`ENDING`] the last segment had.
    ending: u8,
    is_closed: bool,
    shared: Shared,
    /// These are the first segment's.
    id: u16,
    may_repeat_id: bool,
    /// The sum of its IPv4 length, id and checksum.
    own_sum: u16,
    sequence: u32,
    flags: u8,
}

impl Run {
    /// None unless `frame` is unpadded data that more could follow, with no IP options or
    /// extension headers.
    #[inline]
    pub fn start(frame: &[u8], merging: Merging) -> Option<Self> {
        let (ethernet, network) = EthernetHeader::parse(frame).ok()?;
        let packet = &frame[network..];
        let (layout, ip_header_len) = match ethernet.ether_type {
            ether_type::IPV4 => (Layout::parse_v4(packet).ok()?, v4::HEADER_LEN),
            ether_type::IPV6 => (Layout::parse_v6(packet).ok()?, v6::HEADER_LEN),
            _ => return None,
        };
        if layout.transport != ip_header_len || layout.len != packet.len() {
            return None;
        }
        let transport = network + ip_header_len;
        let message = &frame[transport..];
        let header_len = match layout.protocol {
            protocol::TCP => {
                tcp::header_len(message).filter(|_| message[tcp::FLAGS] & !tcp::ECE == tcp::ACK)
            }
            // Discovery and DHCP are often read from packet sockets, which would see the merged frame.
            protocol::UDP if merging == Merging::TcpAndUdp && ethernet.destination.is_unicast() => {
                let is_dhcp = || matches!(u16_at(message, 2), SERVER_PORT | CLIENT_PORT);
                (is_whole_datagram(message) && !is_dhcp()).then_some(UDP_HEADER_LEN)
            }
            _ => None,
        };
        let data = transport + header_len?;
        let segment_size = frame.len() - data;
        if segment_size == 0 {
            return None;
        }
        let (is_ipv4, is_tcp) = (layout.source.is_ipv4(), layout.protocol == protocol::TCP);
        let mut shared = Shared([0xff; _]);
        if is_ipv4 {
            shared.leave_out(network, OWN_IPV4)
        } else {
            shared.leave_out(network, OWN_IPV6)
        }
        if is_tcp {
            shared.leave_out(transport, OWN_TCP)
        } else {
            shared.leave_out(transport, OWN_UDP)
        }
        Some(Self {
            is_ipv4,
            protocol: layout.protocol,
            pseudo_header: checksum::pseudo_header(
                layout.source,
                layout.destination,
                layout.protocol,
                0,
            ),
            network,
            transport,
            data,
            segment_size,
            segments: 1,
            total: segment_size,
            ending: 0,
            is_closed: false,
            shared,
            id: u16_at(packet, v4::ID),
            // The id of a packet that cannot be fragmented need not move (RFC 6864).
            may_repeat_id: u16_at(packet, v4::FRAGMENT) & v4::DONT_FRAGMENT != 0,
            own_sum: own_sum(packet),
            sequence: u32_at(message, tcp::SEQUENCE),
            flags: if is_tcp { message[tcp::FLAGS] } else { 0 },
        })
    }

    /// Adds `next` if it continues the run that `first` started, and returns where its data starts.
    #[inline(always)]
    pub fn append(&mut self, first: &[u8], next: &[u8]) -> Option<usize> {
        let size = next.len().checked_sub(self.data)?;
        if self.is_closed
            || first.len() != self.data + self.segment_size
            || !(1..=self.segment_size).contains(&size)
            || self.data + self.total + size > MAX_LEN
        {
            return None;
        }
        let ending = self.is_continued_by(&first[..self.data], next)?;
        if (self.segments == 1 && !self.is_first_intact(first)) || !self.is_intact(next) {
            self.is_closed = true;
            return None;
        }
        self.segments += 1;
        self.total += size;
        self.ending = ending;
        self.is_closed =
            self.ending != 0 || size < self.segment_size || self.segments == MAX_SEGMENTS;
        Some(self.data)
    }

    #[inline]
    pub fn segments(&self) -> usize {
        self.segments
    }

    /// Writes the merged frame's headers and returns their length, which is also where the data of
    /// `first` starts. A lone segment is left as it came, for the host to verify.
    pub fn finish(&self, first: &[u8], header: &mut [u8; MAX_HEADER]) -> (Offload, usize) {
        let Some(original) = first.get(..self.data) else { return (Offload::default(), 0) };
        let header = &mut header[..self.data];
        header.copy_from_slice(original);
        if self.segments == 1 {
            return (Offload::default(), self.data);
        }
        let (network, transport) = header[self.network..].split_at_mut(self.ip_header_len());
        let transport_len = transport.len() + self.total;
        let tcp_type = if self.is_ipv4 {
            put_u16(network, v4::TOTAL_LEN, (v4::HEADER_LEN + transport_len) as u16);
            checksum::set_ipv4(network);
            Offload::GSO_TCPV4
        } else {
            put_u16(network, v6::PAYLOAD_LEN, transport_len as u16);
            Offload::GSO_TCPV6
        };
        let (gso_type, checksum_field) = if self.protocol == protocol::TCP {
            transport[tcp::FLAGS] |= self.ending;
            (tcp_type, tcp::CHECKSUM)
        } else {
            put_u16(transport, UDP_LEN, transport_len as u16);
            (Offload::GSO_UDP_L4, UDP_CHECKSUM)
        };
        put_u16(transport, checksum_field, self.pseudo_header(transport_len));
        let offload = Offload {
            flags: Offload::NEEDS_CSUM,
            gso_type,
            hdr_len: self.data as u16,
            gso_size: self.segment_size as u16,
            csum_start: self.transport as u16,
            csum_offset: checksum_field as u16,
        };
        (offload, self.data)
    }

    fn ip_header_len(&self) -> usize {
        self.transport - self.network
    }

    #[inline]
    fn pseudo_header(&self, len: usize) -> u16 {
        checksum::add(self.pseudo_header, len as u16)
    }

    /// Returns which of [`ENDING`] it has.
    #[inline(always)]
    fn is_continued_by(&self, headers: &[u8], next: &[u8]) -> Option<u8> {
        let (packet, message) = (&next[self.network..], &next[self.transport..]);
        let ip = &packet[..v4::HEADER_LEN];
        let is_next_packet = if self.is_ipv4 {
            let step = u16_at(ip, v4::ID).wrapping_sub(self.id);
            (usize::from(step) == self.segments || (self.may_repeat_id && step == 0))
                && usize::from(u16_at(ip, v4::TOTAL_LEN)) == packet.len()
        } else {
            usize::from(u16_at(ip, v6::PAYLOAD_LEN)) == message.len()
        };
        if !is_next_packet || !self.shared.agrees(headers, next) {
            return None;
        }
        if self.protocol == protocol::UDP {
            return is_whole_datagram(message).then_some(0);
        }
        let header = &message[..tcp::HEADER_LEN];
        let follows =
            u32_at(header, tcp::SEQUENCE) == self.sequence.wrapping_add(self.total as u32);
        (follows && header[tcp::FLAGS] & !ENDING == self.flags)
            .then_some(header[tcp::FLAGS] & ENDING)
    }

    #[inline(never)]
    fn is_first_intact(&self, first: &[u8]) -> bool {
        let network = &first[self.network..self.transport];
        (!self.is_ipv4 || checksum::sum(network) == VALID) && self.is_intact(first)
    }

    /// For a frame that shares the rest of an intact first one's IPv4 header.
    #[inline(always)]
    fn is_intact(&self, frame: &[u8]) -> bool {
        let message = &frame[self.transport..];
        (!self.is_ipv4 || own_sum(&frame[self.network..]) == self.own_sum)
            && checksum::add(self.pseudo_header(message.len()), checksum::sum(message)) == VALID
    }
}

/// Of the words of an IPv4 header in which segments differ.
#[inline(always)]
fn own_sum(packet: &[u8]) -> u16 {
    let header = &packet[..v4::HEADER_LEN];
    let word = |field| u16_at(header, field);
    checksum::of_words([word(v4::TOTAL_LEN), word(v4::ID), word(v4::CHECKSUM)])
}

/// Whether a UDP datagram fills its packet, and has a checksum that can be verified.
#[inline]
fn is_whole_datagram(datagram: &[u8]) -> bool {
    datagram.len() >= UDP_HEADER_LEN
        && usize::from(u16_at(datagram, UDP_LEN)) == datagram.len()
        && u16_at(datagram, UDP_CHECKSUM) != 0
}
