//! Merges consecutive TCP segments into one large frame, so that the host takes them in one write.
//!
//! The host trusts a merged frame's data, so every segment's checksums are verified here. The rules
//! are those of Linux's GRO: cutting the frame up again, as a router would, gives the same segments.

use core::net::IpAddr;
use core::ops::Range;

use super::checksum::{self, VALID};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::ip::{Layout, MAX_LEN, protocol, v4, v6};
use crate::wire::virtio::Offload;
use crate::wire::{put_u16, tcp, u16_at, u32_at};

/// The longest merged header: tagged Ethernet, IPv6, and TCP with 40 bytes of options.
pub const MAX_HEADER: usize = EthernetHeader::TAGGED_LEN + v6::HEADER_LEN + 60;
pub const MAX_SEGMENTS: usize = 64;

/// The flags that only the last segment may have.
const ENDING: u8 = tcp::PSH | tcp::FIN;

/// Segments that follow each other. Offsets are into each of their frames.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    source: IpAddr,
    destination: IpAddr,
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
}

impl Run {
    /// None unless `frame` is an unpadded TCP data segment that another could follow, with no IP
    /// options or extension headers.
    #[inline]
    pub fn start(frame: &[u8]) -> Option<Self> {
        let (ethernet, network) = EthernetHeader::parse(frame).ok()?;
        let packet = &frame[network..];
        let (layout, ip_header_len) = match ethernet.ether_type {
            ether_type::IPV4 => (Layout::parse_v4(packet).ok()?, v4::HEADER_LEN),
            ether_type::IPV6 => (Layout::parse_v6(packet).ok()?, v6::HEADER_LEN),
            _ => return None,
        };
        if layout.protocol != protocol::TCP
            || layout.transport != ip_header_len
            || layout.len != packet.len()
        {
            return None;
        }
        let transport = network + ip_header_len;
        let data = transport + tcp::header_len(&frame[transport..])?;
        let segment_size = frame.len() - data;
        let is_plain = frame[transport + tcp::FLAGS] & !tcp::ECE == tcp::ACK;
        (is_plain && segment_size != 0).then_some(Self {
            source: layout.source,
            destination: layout.destination,
            network,
            transport,
            data,
            segment_size,
            segments: 1,
            total: segment_size,
            ending: 0,
            is_closed: false,
        })
    }

    /// Adds `next` if it continues the run that `first` started, and returns where its data starts.
    #[inline]
    pub fn append(&mut self, first: &[u8], next: &[u8]) -> Option<usize> {
        let size = next.len().checked_sub(self.data)?;
        if self.is_closed
            || first.len() != self.data + self.segment_size
            || !(1..=self.segment_size).contains(&size)
            || self.data + self.total + size > MAX_LEN
            || !self.is_continued_by(first, next)
        {
            return None;
        }
        if (self.segments == 1 && !self.is_intact(first)) || !self.is_intact(next) {
            self.is_closed = true;
            return None;
        }
        self.segments += 1;
        self.total += size;
        self.ending = next[self.transport + tcp::FLAGS] & ENDING;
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
        let gso_type = if self.source.is_ipv4() {
            put_u16(network, v4::TOTAL_LEN, (v4::HEADER_LEN + transport_len) as u16);
            checksum::set_ipv4(network);
            Offload::GSO_TCPV4
        } else {
            put_u16(network, v6::PAYLOAD_LEN, transport_len as u16);
            Offload::GSO_TCPV6
        };
        transport[tcp::FLAGS] |= self.ending;
        put_u16(transport, tcp::CHECKSUM, self.pseudo_header(transport_len));
        let offload = Offload {
            flags: Offload::NEEDS_CSUM,
            gso_type,
            hdr_len: self.data as u16,
            gso_size: self.segment_size as u16,
            csum_start: self.transport as u16,
            csum_offset: tcp::CHECKSUM as u16,
        };
        (offload, self.data)
    }

    fn ip_header_len(&self) -> usize {
        self.transport - self.network
    }

    fn pseudo_header(&self, len: usize) -> u16 {
        checksum::pseudo_header(self.source, self.destination, protocol::TCP, len)
    }

    #[inline]
    fn is_continued_by(&self, first: &[u8], next: &[u8]) -> bool {
        let same = |range: Range<usize>| first[range.clone()] == next[range];
        let (ip, segment) = (self.network, self.transport);
        let same_network = if self.source.is_ipv4() {
            let step = u16_at(next, ip + v4::ID).wrapping_sub(u16_at(first, ip + v4::ID));
            // The id of a packet that cannot be fragmented need not move (RFC 6864).
            let is_atomic = u16_at(first, ip + v4::FRAGMENT) & v4::DONT_FRAGMENT != 0;
            (usize::from(step) == self.segments || (is_atomic && step == 0))
                && usize::from(u16_at(next, ip + v4::TOTAL_LEN)) == next.len() - ip
                && same(0..ip + v4::TOTAL_LEN)
                && same(ip + v4::FRAGMENT..ip + v4::CHECKSUM)
                && same(ip + v4::CHECKSUM + 2..segment + tcp::SEQUENCE)
        } else {
            usize::from(u16_at(next, ip + v6::PAYLOAD_LEN)) == next.len() - segment
                && same(0..ip + v6::PAYLOAD_LEN)
                && same(ip + v6::NEXT_HEADER..segment + tcp::SEQUENCE)
        };
        let (sequence, flags) = (segment + tcp::SEQUENCE, segment + tcp::FLAGS);
        same_network
            && u32_at(next, sequence) == u32_at(first, sequence).wrapping_add(self.total as u32)
            && same(sequence + 4..flags)
            && next[flags] & !ENDING == first[flags]
            && same(flags + 1..segment + tcp::CHECKSUM)
            && same(segment + tcp::URGENT_POINTER..self.data)
    }

    #[inline]
    fn is_intact(&self, frame: &[u8]) -> bool {
        let (network, segment) = frame[self.network..].split_at(self.ip_header_len());
        (self.source.is_ipv6() || checksum::sum(network) == VALID)
            && checksum::add(self.pseudo_header(segment.len()), checksum::sum(segment)) == VALID
    }
}
