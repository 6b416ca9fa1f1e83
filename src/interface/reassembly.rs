//! Joins the fragments of IPv4 and IPv6 packets (RFC 791 §3.2, RFC 8200 §4.5).

use std::collections::VecDeque;
use std::net::IpAddr;

use etherparse::defrag::IpDefragBuf;
use etherparse::{IpFragOffset, IpNumber, Ipv4HeaderSlice, Ipv6FragmentHeaderSlice};
use ipoib_netstack::DropReason;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::{Layout, MAX_LEN};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{IpRepr, Ipv4Packet};

/// Packets that are under way. A further one takes the place of the oldest.
const MOST_PACKETS: usize = 16;
const PATIENCE: Duration = Duration::from_secs(10);
/// Below 255, so that a fragmented ND message is refused (RFC 6980 §5).
const HOP_LIMIT: u8 = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
struct Key {
    source: IpAddr,
    destination: IpAddr,
    identification: u32,
    protocol: IpNumber,
}

struct Fragment<'a> {
    key: Key,
    offset: IpFragOffset,
    has_more: bool,
    data: &'a [u8],
}

struct Partial {
    key: Key,
    data: IpDefragBuf,
    deadline: Instant,
}

#[derive(Default)]
pub(super) struct Reassembly {
    /// Oldest first.
    partials: VecDeque<Partial>,
    whole: Vec<u8>,
}

impl Reassembly {
    #[inline]
    pub fn deadline(&self) -> Option<Instant> {
        self.partials.front().map(|partial| partial.deadline)
    }

    #[inline]
    pub fn expire(&mut self, now: Instant, drops: &mut Vec<DropReason>) {
        while self.deadline().is_some_and(|deadline| deadline <= now) {
            self.partials.pop_front();
            drops.push(DropReason::ReassemblyFailed);
        }
    }

    /// Takes a fragment, and returns the frame that it completes, or else an empty one.
    #[cold]
    pub fn pass(
        &mut self,
        frame: &[u8],
        layout: &Layout,
        now: Instant,
        drops: &mut Vec<DropReason>,
    ) -> &[u8] {
        let (ethernet, packet) = frame.split_at(EthernetHeader::LEN);
        self.whole.clear();
        let added =
            Fragment::parse(packet, layout).and_then(|it| self.add(ethernet, it, now, drops));
        drops.extend(added.is_none().then_some(DropReason::ReassemblyFailed));
        &self.whole
    }

    fn add(
        &mut self,
        ethernet: &[u8],
        Fragment { key, offset, has_more, data }: Fragment<'_>,
        now: Instant,
        drops: &mut Vec<DropReason>,
    ) -> Option<()> {
        let place = self.partials.iter().position(|it| it.key == key).unwrap_or_else(|| {
            if self.partials.len() == MOST_PACKETS {
                self.partials.pop_front();
                drops.push(DropReason::ReassemblyFailed);
            }
            let data = IpDefragBuf::new(key.protocol, vec![0; MAX_LEN], Vec::new());
            self.partials.push_back(Partial { key, data, deadline: now + PATIENCE });
            self.partials.len() - 1
        });
        let so_far = &mut self.partials[place].data;
        let is_added = !conflicts(so_far, offset, has_more, data)
            && so_far.add(offset, has_more, data).is_ok();
        if is_added && !so_far.is_complete() {
            return Some(());
        }
        let partial = self.partials.remove(place).filter(|_| is_added)?;
        let (data, from, to) = (partial.data.data(), key.source.into(), key.destination.into());
        let header = IpRepr::new(from, to, key.protocol.0.into(), data.len(), HOP_LIMIT);
        (header.buffer_len() <= MAX_LEN).then(|| {
            self.whole.extend_from_slice(ethernet);
            self.whole.resize(ethernet.len() + header.header_len(), 0);
            self.whole.extend_from_slice(data);
            header.emit(&mut self.whole[ethernet.len()..], &ChecksumCapabilities::default());
        })
    }
}

/// An overlap ends the packet, unless it repeats what is there (RFC 8200 §4.5). So does an end
/// that lies before what is there, which the buffer would cut off.
fn conflicts(so_far: &IpDefragBuf, offset: IpFragOffset, has_more: bool, data: &[u8]) -> bool {
    let start = usize::from(offset.byte_offset());
    let end = start + data.len();
    so_far.sections().iter().map(|it| (usize::from(it.start), usize::from(it.end))).any(
        |(from, to)| {
            let is_repeat =
                from <= start && end <= to && so_far.data().get(start..end) == Some(data);
            (start < to && from < end && !is_repeat) || (!has_more && end < to)
        },
    )
}

impl<'a> Fragment<'a> {
    fn parse(packet: &'a [u8], layout: &Layout) -> Option<Self> {
        let (&Layout { source, destination, .. }, data) = (layout, layout.payload(packet));
        let (identification, protocol, offset, has_more, data) = if source.is_ipv4() {
            Ipv4Packet::new_checked(packet).ok().filter(Ipv4Packet::verify_checksum)?;
            let it = Ipv4HeaderSlice::from_slice(packet).ok()?;
            (
                it.identification().into(),
                it.protocol(),
                it.fragments_offset(),
                it.more_fragments(),
                data,
            )
        } else {
            let it = Ipv6FragmentHeaderSlice::from_slice(data).ok()?;
            let data = &data[it.slice().len()..];
            (it.identification(), it.next_header(), it.fragment_offset(), it.more_fragments(), data)
        };
        Some(Self {
            key: Key { source, destination, identification, protocol },
            offset,
            has_more,
            data,
        })
    }
}

#[cfg(test)]
mod tests {
    use etherparse::Ipv4Header;

    use super::*;

    fn fragment(offset: u16, has_more: bool, data: &[u8]) -> Vec<u8> {
        let mut header =
            Ipv4Header::new(data.len() as u16, 64, IpNumber::UDP, [10, 0, 0, 1], [10, 0, 0, 2])
                .unwrap();
        header.fragment_offset = IpFragOffset::try_new(offset / 8).unwrap();
        (header.dont_fragment, header.more_fragments) = (false, has_more);
        header.header_checksum = header.calc_header_checksum();
        [&[0; EthernetHeader::LEN][..], &header.to_bytes(), data].concat()
    }

    /// The payload that the last one completes, and the number of drops.
    fn join(frames: &[&[u8]]) -> (Vec<u8>, usize) {
        let (mut reassembly, mut drops, mut last) = (Reassembly::default(), Vec::new(), Vec::new());
        for frame in frames {
            let layout = Layout::parse(&frame[EthernetHeader::LEN..]).unwrap();
            last = reassembly.pass(frame, &layout, Instant::ZERO, &mut drops).to_vec();
        }
        (last.into_iter().skip(EthernetHeader::LEN + 20).collect(), drops.len())
    }

    #[test]
    fn a_repeat_is_harmless_but_an_overlap_or_a_damaged_header_is_not() {
        let (first, last) = (fragment(0, true, &[1; 16]), fragment(16, false, &[1; 8]));
        assert_eq!(join(&[&first, &first, &last]), (vec![1; 24], 0));
        assert_eq!(join(&[&first, &fragment(8, true, &[2; 8]), &last]), (vec![], 1));
        assert_eq!(join(&[&first, &fragment(8, false, &[1; 16])]), (vec![], 1));
        let mut damaged = last.clone();
        damaged[EthernetHeader::LEN + 8] ^= 1;
        assert_eq!(join(&[&first, &damaged]), (vec![], 1));
    }

    #[test]
    fn an_end_before_what_has_come_ends_the_packet() {
        let (later, end) = (fragment(16, true, &[1; 16]), fragment(8, false, &[1; 4]));
        assert_eq!(join(&[&later, &end, &later]), (vec![], 1));
    }

    #[test]
    fn no_four_small_fragments_give_a_byte_that_none_had() {
        let mut kinds = Vec::new();
        for (offset, len) in
            [0, 8, 16].into_iter().flat_map(|at| [0, 4, 8, 16].map(|len| (at, len)))
        {
            let data = Vec::from_iter((offset + 1..).take(len));
            let flags = [true, false].into_iter().filter(|&has_more| has_more || offset > 0);
            kinds.extend(flags.map(|has_more| fragment(offset.into(), has_more, &data)));
        }
        let (count, mut joined) = (kinds.len(), 0);
        for number in 0..count.pow(4) {
            let frames = [0, 1, 2, 3].map(|place| &kinds[number / count.pow(place) % count][..]);
            let (payload, _) = join(&frames);
            assert!(payload.iter().zip(1..).all(|(&byte, place)| byte == place), "{frames:?}");
            joined += usize::from(!payload.is_empty());
        }
        assert!(joined > 0);
    }
}
