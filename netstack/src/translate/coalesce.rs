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
use crate::wire::{array_at, put_u16, tcp, u16_at, u32_at};

/// The longest merged header: tagged Ethernet, IPv6, and TCP with 40 bytes of options.
pub const MAX_HEADER: usize = EthernetHeader::TAGGED_LEN + v6::HEADER_LEN + 60;
pub const MAX_SEGMENTS: usize = 64;

/// The flags that only the last segment may have.
const ENDING: u8 = tcp::PSH | tcp::FIN;

const ETHERNET: Fixed<{ EthernetHeader::LEN }> = Fixed::ALL;
const IPV4: Fixed<{ v4::HEADER_LEN }> =
    Fixed::ALL.except(v4::TOTAL_LEN, 2).except(v4::ID, 2).except(v4::CHECKSUM, 2);
const IPV6: Fixed<{ v6::HEADER_LEN }> = Fixed::ALL.except(v6::PAYLOAD_LEN, 2);
const TCP: Fixed<{ tcp::HEADER_LEN }> =
    Fixed::ALL.except(tcp::SEQUENCE, 4).except(tcp::FLAGS, 1).except(tcp::CHECKSUM, 2);

/// A mask of the bytes of a header that all segments share.
struct Fixed<const N: usize>([u8; N]);

impl<const N: usize> Fixed<N> {
    const ALL: Self = Self([0xff; N]);

    const fn except(mut self, field: usize, mut len: usize) -> Self {
        while len > 0 {
            len -= 1;
            self.0[field + len] = 0;
        }
        self
    }

    /// With no early exit, so that it compiles to a few vector operations.
    #[inline(always)]
    fn agrees(&self, first: &[u8], next: &[u8], offset: usize) -> bool {
        let [first, next] = [first, next].map(|frame| array_at::<N>(frame, offset));
        (0..N).fold(0, |differences, at| differences | (first[at] ^ next[at]) & self.0[at]) == 0
    }
}

/// What may be merged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merging {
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
        (segment_size != 0).then(|| Self {
            is_ipv4: layout.source.is_ipv4(),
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
        if self.protocol == protocol::TCP {
            self.ending = next[self.transport + tcp::FLAGS] & ENDING;
        }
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

    #[inline]
    fn is_continued_by(&self, first: &[u8], next: &[u8]) -> bool {
        let (ip, segment) = (self.network, self.transport);
        let same_network = if self.is_ipv4 {
            let step = u16_at(next, ip + v4::ID).wrapping_sub(u16_at(first, ip + v4::ID));
            // The id of a packet that cannot be fragmented need not move (RFC 6864).
            let is_atomic = u16_at(first, ip + v4::FRAGMENT) & v4::DONT_FRAGMENT != 0;
            (usize::from(step) == self.segments || (is_atomic && step == 0))
                && usize::from(u16_at(next, ip + v4::TOTAL_LEN)) == next.len() - ip
                && IPV4.agrees(first, next, ip)
        } else {
            usize::from(u16_at(next, ip + v6::PAYLOAD_LEN)) == next.len() - segment
                && IPV6.agrees(first, next, ip)
        };
        // The word before the IP header is the rest of a tag, if there is one.
        let same_link =
            ETHERNET.agrees(first, next, 0) && u32_at(first, ip - 4) == u32_at(next, ip - 4);
        if !same_network || !same_link {
            return false;
        }
        if self.protocol == protocol::UDP {
            return u32_at(first, segment) == u32_at(next, segment)
                && is_whole_datagram(&next[segment..]);
        }
        let (sequence, flags) = (segment + tcp::SEQUENCE, segment + tcp::FLAGS);
        let [options, next_options] = [first, next]
            .map(|frame| frame[segment + tcp::HEADER_LEN..self.data].as_chunks::<4>().0);
        u32_at(next, sequence) == u32_at(first, sequence).wrapping_add(self.total as u32)
            && next[flags] & !ENDING == first[flags]
            && TCP.agrees(first, next, segment)
            && options.iter().zip(next_options).all(|(word, next_word)| word == next_word)
    }

    #[inline]
    fn is_intact(&self, frame: &[u8]) -> bool {
        let (network, segment) = frame[self.network..].split_at(self.ip_header_len());
        (!self.is_ipv4 || checksum::sum(network) == VALID)
            && checksum::add(self.pseudo_header(segment.len()), checksum::sum(segment)) == VALID
    }
}

/// Whether a UDP datagram fills its packet, and has a checksum that can be verified.
#[inline]
fn is_whole_datagram(datagram: &[u8]) -> bool {
    datagram.len() >= UDP_HEADER_LEN
        && usize::from(u16_at(datagram, UDP_LEN)) == datagram.len()
        && u16_at(datagram, UDP_CHECKSUM) != 0
}
