//! Cuts an oversized packet into TCP segments, UDP datagrams or IPv4 fragments.
//!
//! Any piece can be written at any time, so a sender that runs out of slots resumes where it stopped.

use super::checksum;
use crate::DropReason;
use crate::wire::ip::{
    self, Layout, MAX_LEN, UDP_CHECKSUM, UDP_HEADER_LEN, UDP_LEN, protocol, v4, v6,
};
pub use crate::wire::virtio::Offload;
use crate::wire::{put, put_u16, tcp, u16_at, u32_at};

/// The hop-by-hop header that BIG TCP adds to say a length that 16 bits cannot (RFC 2675).
const JUMBO_LEN: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Pieces {
    Segments,
    Datagrams,
    Fragments,
    /// UDP datagrams, each in fragments of this much of it, its UDP header included.
    FragmentedDatagrams(usize),
}

impl Pieces {
    /// The words of the transport header that differ from piece to piece.
    fn own_words(self) -> &'static [usize] {
        match self {
            Self::Segments => &[
                tcp::SEQUENCE,
                tcp::SEQUENCE + 2,
                tcp::FLAGS - 1,
                tcp::CHECKSUM,
                tcp::URGENT_POINTER,
            ],
            Self::Datagrams | Self::FragmentedDatagrams(_) => &[UDP_LEN, UDP_CHECKSUM],
            Self::Fragments => &[],
        }
    }
}

/// How one packet is to be cut. Offsets are into that packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Split {
    pieces: Pieces,
    is_ipv4: bool,
    /// How many bytes after the fixed IPv6 header the pieces leave out.
    jumbo: usize,
    transport: usize,
    /// Where the data starts. Each piece repeats what comes before.
    data: usize,
    len: usize,
    /// How much data a piece holds; never 0.
    step: usize,
    /// The sum of what all pieces share of the IPv4 header.
    network_sum: u16,
    /// The same for the transport header and its pseudo-header.
    transport_sum: u16,
}

impl Split {
    /// The pieces that the packet's sender has left to be made, if any.
    #[inline]
    pub fn offloaded(
        packet: &[u8],
        offload: &Offload,
        mtu: usize,
    ) -> Option<Result<Self, DropReason>> {
        let size = usize::from(offload.gso_size);
        Some(match offload.segmentation() {
            Offload::GSO_NONE => return None,
            Offload::GSO_TCPV4 | Offload::GSO_TCPV6 => Self::tcp(packet, Some(size), mtu),
            Offload::GSO_UDP_L4 => Self::udp(packet, size, mtu),
            _ => Err(DropReason::MalformedOffload),
        })
    }

    /// Segments of at most `mss` bytes of data that fit `mtu`. The packet's checksums are not read.
    pub fn tcp(packet: &[u8], mss: Option<usize>, mtu: usize) -> Result<Self, DropReason> {
        let layout = Layout::parse(packet)?;
        if layout.protocol != protocol::TCP || mss == Some(0) {
            return Err(DropReason::MalformedOffload);
        }
        let header_len = tcp::header_len(layout.payload(packet)).ok_or(DropReason::Truncated)?;
        let split = Self::new(Pieces::Segments, packet, &layout, header_len, mtu)?;
        Ok(Self { step: split.step.min(mss.unwrap_or(usize::MAX)), ..split })
    }

    /// Datagrams of `segment_size` bytes of data. The sender chose those boundaries, so if they do
    /// not fit `mtu` each is fragmented, as [`Self::fragments`] would.
    pub fn udp(packet: &[u8], segment_size: usize, mtu: usize) -> Result<Self, DropReason> {
        let layout = Layout::parse(packet)?;
        if layout.protocol != protocol::UDP || segment_size == 0 {
            return Err(DropReason::MalformedOffload);
        }
        let data_len = layout.payload(packet).len().checked_sub(UDP_HEADER_LEN);
        let step = segment_size.min(data_len.ok_or(DropReason::Truncated)?).max(1);
        let split = Self::new(Pieces::Datagrams, packet, &layout, UDP_HEADER_LEN, mtu)?;
        if step <= split.step {
            return Ok(Self { step, ..split });
        }
        let pieces = Pieces::FragmentedDatagrams(Self::fragments(packet, mtu)?.step);
        Ok(Self { pieces, step, ..split })
    }

    /// Fragments of an IPv4 packet, or of a fragment. With DF, and in IPv6, only the sender may
    /// make them, so the packet is [`DropReason::TooBig`].
    pub fn fragments(packet: &[u8], mtu: usize) -> Result<Self, DropReason> {
        let layout = Layout::parse(packet)?;
        if layout.source.is_ipv6() || u16_at(packet, v4::FRAGMENT) & v4::DONT_FRAGMENT != 0 {
            return Err(DropReason::TooBig);
        }
        let offset = usize::from(u16_at(packet, v4::FRAGMENT) & v4::FRAGMENT_OFFSET) * 8;
        if offset + layout.len > MAX_LEN {
            return Err(DropReason::MalformedIp);
        }
        let split = Self::new(Pieces::Fragments, packet, &layout, 0, mtu)?;
        match split.step {
            _ if layout.len <= mtu => Ok(split),
            0..8 => Err(DropReason::TooBig),
            step => Ok(Self { step: step & !7, ..split }),
        }
    }

    /// With pieces as large as `mtu` allows.
    fn new(
        pieces: Pieces,
        packet: &[u8],
        layout: &Layout,
        transport_header_len: usize,
        mtu: usize,
    ) -> Result<Self, DropReason> {
        let is_ipv4 = layout.source.is_ipv4();
        let is_jumbo = !is_ipv4
            && packet[v6::NEXT_HEADER] == protocol::HOP_BY_HOP
            && matches!(packet[v6::HEADER_LEN..], [_, 0, 0xc2, 4, ..]);
        let jumbo = if is_jumbo { JUMBO_LEN } else { 0 };
        let data = layout.transport + transport_header_len;
        let step = mtu.min(MAX_LEN).saturating_sub(data - jumbo);
        if step == 0 {
            return Err(DropReason::TooBig);
        }
        let destination = layout.final_destination(packet);
        let pseudo_header = checksum::pseudo_header(layout.source, destination, layout.protocol, 0);
        let (network, transport) = packet[..data].split_at(layout.transport);
        Ok(Self {
            pieces,
            is_ipv4,
            jumbo,
            transport: layout.transport,
            data,
            len: layout.len,
            step,
            network_sum: sum_without(network, &[v4::TOTAL_LEN, v4::ID, v4::CHECKSUM]),
            transport_sum: checksum::add(pseudo_header, sum_without(transport, pieces.own_words())),
        })
    }

    /// How many pieces there are: at least one.
    #[inline]
    pub fn count(&self) -> usize {
        let data = self.len - self.data;
        let Pieces::FragmentedDatagrams(part) = self.pieces else {
            return data.div_ceil(self.step).max(1);
        };
        let fragments =
            |len: usize| if len > 0 { (UDP_HEADER_LEN + len).div_ceil(part) } else { 0 };
        data / self.step * fragments(self.step) + fragments(data % self.step)
    }

    pub fn makes_fragments(&self) -> bool {
        !matches!(self.pieces, Pieces::Segments | Pieces::Datagrams)
    }

    /// The length of the longest piece, which is the first.
    #[inline]
    pub fn max_len(&self) -> usize {
        if let Pieces::FragmentedDatagrams(part) = self.pieces {
            return self.transport + part;
        }
        self.data - self.jumbo + self.step.min(self.len - self.data)
    }

    /// Writes piece `index` of the packet that this was made from, and returns its length: 0 if
    /// there is no such piece or it does not fit `out`.
    #[inline(always)]
    pub fn write(&self, packet: &[u8], index: usize, out: &mut [u8]) -> usize {
        self.write_with(
            packet,
            index,
            out,
            #[inline(always)]
            |out, data, _| checksum::copy_and_sum(out, data),
        )
    }

    /// Where the data starts, if the pieces are TCP segments.
    pub fn tcp_data(&self) -> Option<usize> {
        (self.pieces == Pieces::Segments).then_some(self.data)
    }

    /// As [`Self::write`] for TCP, where only the headers of `packet` are real. `fetch` copies the
    /// data that is at an offset.
    #[inline(always)]
    pub fn write_fetched(
        &self,
        packet: &[u8],
        index: usize,
        out: &mut [u8],
        fetch: impl FnOnce(usize, &mut [u8]),
    ) -> usize {
        self.write_with(packet, index, out, |out, _, at| {
            fetch(at, out);
            checksum::sum(out)
        })
    }

    /// `copy_and_sum` is given the place for a piece's data, that data, and its offset.
    #[inline(always)]
    fn write_with(
        &self,
        packet: &[u8],
        index: usize,
        out: &mut [u8],
        copy_and_sum: impl FnOnce(&mut [u8], &[u8], usize) -> u16,
    ) -> usize {
        if packet.len() < self.len {
            return 0;
        }
        if let Pieces::FragmentedDatagrams(part) = self.pieces {
            return self.write_datagram_fragment(packet, index, part, out).unwrap_or(0);
        }
        let offset = index.saturating_mul(self.step);
        if index > 0 && offset >= self.len - self.data {
            return 0;
        }
        let rest = &packet[self.data + offset..self.len];
        let data = &rest[..rest.len().min(self.step)];
        let (header_len, is_last) = (self.data - self.jumbo, data.len() == rest.len());
        let len = header_len + data.len();
        let Some(out) = out.get_mut(..len) else { return 0 };
        let (headers, out_data) = out.split_at_mut(header_len);
        self.copy_headers(packet, headers, len);
        let (network, transport) = headers.split_at_mut(self.transport - self.jumbo);

        if self.pieces == Pieces::Fragments {
            out_data.copy_from_slice(data);
            finish_fragment(network, &packet[..self.data], offset, is_last);
            return len;
        }
        if let Some(header) =
            network.first_chunk_mut::<{ v4::HEADER_LEN }>().filter(|_| self.is_ipv4)
        {
            let id = u16_at(packet, v4::ID).wrapping_add(index as u16);
            put_u16(header, v4::ID, id);
            put_u16(header, v4::CHECKSUM, !checksum::of_words([self.network_sum, len as u16, id]));
        }
        let transport_len = (transport.len() + data.len()) as u16;
        let data_sum = copy_and_sum(out_data, data, self.data + offset);
        let shared = checksum::of_words([self.transport_sum, transport_len, data_sum]);
        if self.pieces == Pieces::Segments {
            let own = advance_tcp(transport, &packet[self.transport..], offset, is_last);
            put_u16(transport, tcp::CHECKSUM, !checksum::add(shared, own));
        } else {
            put_u16(transport, UDP_LEN, transport_len);
            let value = !checksum::add(shared, transport_len);
            put_u16(transport, UDP_CHECKSUM, checksum::for_udp(value));
        }
        len
    }

    #[cold]
    fn write_datagram_fragment(
        &self,
        packet: &[u8],
        index: usize,
        part: usize,
        out: &mut [u8],
    ) -> Option<usize> {
        let fragments = (UDP_HEADER_LEN + self.step).div_ceil(part);
        let (number, offset) = (index / fragments, index % fragments * part);
        let data = packet[self.data..self.len].chunks(self.step).nth(number)?;
        let datagram_len = UDP_HEADER_LEN + data.len();
        let end = (offset < datagram_len).then_some(datagram_len.min(offset + part))?;
        let len = self.transport + end - offset;
        let (header, body) = out.get_mut(..len)?.split_at_mut(self.transport);
        header.copy_from_slice(&packet[..self.transport]);
        put_u16(header, v4::TOTAL_LEN, len as u16);
        put_u16(header, v4::ID, u16_at(packet, v4::ID).wrapping_add(number as u16));
        finish_fragment(header, &packet[..self.transport], offset, end == datagram_len);
        checksum::set_ipv4(header);
        if offset > 0 {
            body.copy_from_slice(&data[offset - UDP_HEADER_LEN..end - UDP_HEADER_LEN]);
            return Some(len);
        }
        let (udp, first) = body.split_at_mut(UDP_HEADER_LEN);
        udp.copy_from_slice(&packet[self.transport..self.data]);
        put_u16(udp, UDP_LEN, datagram_len as u16);
        let len_word = datagram_len as u16;
        let sum = checksum::of_words([self.transport_sum, len_word, len_word, checksum::sum(data)]);
        put_u16(udp, UDP_CHECKSUM, checksum::for_udp(!sum));
        first.copy_from_slice(&data[..first.len()]);
        Some(len)
    }

    #[inline(always)]
    fn copy_headers(&self, packet: &[u8], headers: &mut [u8], len: usize) {
        if self.jumbo == 0 {
            headers.copy_from_slice(&packet[..self.data]);
        } else {
            put(headers, 0, &packet[..v6::HEADER_LEN]);
            put(headers, v6::HEADER_LEN, &packet[v6::HEADER_LEN + JUMBO_LEN..self.data]);
            headers[v6::NEXT_HEADER] = packet[v6::HEADER_LEN];
        }
        if self.is_ipv4 {
            put_u16(headers, v4::TOTAL_LEN, len as u16);
        } else {
            put_u16(headers, v6::PAYLOAD_LEN, (len - v6::HEADER_LEN) as u16);
        }
    }
}

fn sum_without(header: &[u8], words: &[usize]) -> u16 {
    words.iter().fold(checksum::sum(header), |sum, &at| checksum::add(sum, !u16_at(header, at)))
}

/// Makes a copy of the `original` TCP header that of the segment whose data starts at `offset`.
/// Returns the sum of the words that this can change.
#[inline(always)]
fn advance_tcp(header: &mut [u8], original: &[u8], offset: usize, is_last: bool) -> u16 {
    let (header, original) = (&mut header[..tcp::HEADER_LEN], &original[..tcp::HEADER_LEN]);
    let (mut flags, mut sequence) = (original[tcp::FLAGS], u32_at(original, tcp::SEQUENCE));
    let mut urgent = u16_at(original, tcp::URGENT_POINTER);
    if offset != 0 {
        // A SYN takes a sequence number of its own.
        let advance = offset + usize::from(flags & tcp::SYN != 0);
        sequence = sequence.wrapping_add(advance as u32);
        put(header, tcp::SEQUENCE, &sequence.to_be_bytes());
        flags &= !(tcp::SYN | tcp::CWR);
        if flags & tcp::URG != 0 {
            urgent = usize::from(urgent).saturating_sub(advance) as u16;
            put_u16(header, tcp::URGENT_POINTER, urgent);
            if urgent == 0 {
                flags &= !tcp::URG;
            }
        }
    }
    if !is_last {
        flags &= !(tcp::FIN | tcp::PSH);
    }
    header[tcp::FLAGS] = flags;
    let flags = u16::from_be_bytes([original[tcp::FLAGS - 1], flags]);
    checksum::of_words([(sequence >> 16) as u16, sequence as u16, flags, urgent])
}

/// Makes a copy of the `original` header that of the fragment whose data starts at `offset`.
fn finish_fragment(header: &mut [u8], original: &[u8], offset: usize, is_last: bool) {
    let more = if is_last { 0 } else { v4::MORE_FRAGMENTS };
    let field = u16_at(original, v4::FRAGMENT).wrapping_add((offset / 8) as u16) | more;
    put_u16(header, v4::FRAGMENT, field);
    if offset != 0 {
        // Blanked rather than removed, so that every fragment's header has one length.
        for (start, option) in ip::options_v4(original) {
            if option[0] & v4::OPTION_COPIED == 0 {
                header[start..start + option.len()].fill(v4::OPTION_NOP);
            }
        }
    }
    checksum::set(header, v4::CHECKSUM, 0, checksum::sum(original));
}

/// Does what [`Offload::NEEDS_CSUM`] asks: sums `packet` from `start` on, and stores the checksum
/// `offset` bytes further, where the pseudo-header's sum was.
#[inline]
pub fn finish_checksum(packet: &mut [u8], start: usize, offset: usize) -> Result<(), DropReason> {
    let message = packet
        .get_mut(start..)
        .filter(|message| message.len().checked_sub(offset).is_some_and(|room| room >= 2))
        .ok_or(DropReason::MalformedOffload)?;
    let value = !checksum::sum(message);
    put_u16(message, offset, if offset == UDP_CHECKSUM { checksum::for_udp(value) } else { value });
    Ok(())
}
