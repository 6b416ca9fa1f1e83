//! Corrects what smoltcp writes and reads: limits that it does not know, and sources that cannot be.

use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::{Layout, protocol};
use smoltcp::wire::{IpAddress, IpCidr, Ipv4Packet, Ipv6Packet, TcpOption, TcpPacket, UdpPacket};

use super::is_own;

const TCP_HEADER_LEN: usize = 20;

#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub mtu: usize,
    /// An adapter drops what finds no posted receive, so TCP offers no larger window.
    pub receives: usize,
}

#[inline]
pub(super) fn touch_up(packet: &mut [u8], addresses: &[IpCidr], limits: Limits) {
    // ARP begins with a zero, which is no version of IP.
    let Ok(layout) = Layout::parse(packet) else { return };
    match layout.protocol {
        protocol::TCP => limit_tcp(&mut packet[layout.transport..], &layout, limits),
        protocol::UDP if is_shared(layout.source.into(), addresses) => {
            replace_source(packet, &layout, addresses);
        }
        _ => {}
    }
}

#[inline]
fn limit_tcp(segment: &mut [u8], layout: &Layout, Limits { mtu, receives }: Limits) {
    let size = mtu.saturating_sub(layout.transport + TCP_HEADER_LEN);
    let window = u16::try_from(receives.saturating_mul(size)).unwrap_or(u16::MAX);
    let mut segment = TcpPacket::new_unchecked(segment);
    if !segment.syn() && segment.window_len() <= window {
        return;
    }
    segment.set_window_len(segment.window_len().min(window));
    // smoltcp puts the maximum segment size (RFC 9293 §3.2) first.
    if let [2, 4, high, low, ..] = segment.options_mut() {
        [*high, *low] = (size as u16).to_be_bytes();
    }
    segment.fill_checksum(&layout.source.into(), &layout.destination.into());
}

/// A copy of a SYN that offers segments too large for the link, with the link's size in its place.
#[inline]
pub(super) fn limit_peers_segments<'a>(
    frame: &[u8],
    layout: &Layout,
    mtu: usize,
    copy: &'a mut Vec<u8>,
) -> Option<&'a [u8]> {
    let segment = layout.payload(&frame[EthernetHeader::LEN..]);
    let syn = TcpPacket::new_checked(segment).ok().filter(TcpPacket::syn)?;
    let size = mtu.saturating_sub(layout.transport + TCP_HEADER_LEN) as u16;
    let (mut rest, mut option) = TcpOption::parse(syn.options()).ok()?;
    while !matches!(option, TcpOption::MaxSegmentSize(offer) if offer > size) {
        (rest, option) = TcpOption::parse(rest).ok()?;
    }
    let (from, to) = (layout.source.into(), layout.destination.into());
    syn.verify_checksum(&from, &to).then(|| {
        frame.clone_into(copy);
        let ours = &mut copy[EthernetHeader::LEN + layout.transport..][..segment.len()];
        let end = usize::from(syn.header_len()) - rest.len();
        ours[end - 2..end].copy_from_slice(&size.to_be_bytes());
        TcpPacket::new_unchecked(ours).fill_checksum(&from, &to);
        &copy[..]
    })
}

pub(super) fn is_for_us(destination: IpAddress, addresses: &[IpCidr]) -> bool {
    is_shared(destination, addresses) || is_own(destination, addresses)
}

/// smoltcp answers a datagram from the address that it was sent to, even if that was everyone's.
#[inline]
pub(super) fn is_shared(source: IpAddress, addresses: &[IpCidr]) -> bool {
    let is_its_broadcast = |own: &IpCidr| match own {
        IpCidr::Ipv4(own) => own.broadcast().is_some_and(|it| source == it.into()),
        IpCidr::Ipv6(_) => false,
    };
    source.is_multicast() || source.is_broadcast() || addresses.iter().any(is_its_broadcast)
}

#[cold]
fn replace_source(packet: &mut [u8], layout: &Layout, addresses: &[IpCidr]) {
    let to = IpAddress::from(layout.destination);
    let candidates = addresses.iter().filter(|own| own.address().version() == to.version());
    // The first IPv6 address is link-local, so among equals the last is taken.
    let Some(own) = candidates.max_by_key(|own| own.contains_addr(&to)).map(IpCidr::address) else {
        return;
    };
    match own {
        IpAddress::Ipv4(own) => {
            let mut header = Ipv4Packet::new_unchecked(&mut *packet);
            header.set_src_addr(own);
            header.fill_checksum();
        }
        IpAddress::Ipv6(own) => Ipv6Packet::new_unchecked(&mut *packet).set_src_addr(own),
    }
    UdpPacket::new_unchecked(&mut packet[layout.transport..]).fill_checksum(&own, &to);
}

#[cfg(test)]
mod tests {
    use etherparse::{PacketBuilder, TcpOptionElement};

    use super::*;

    #[test]
    fn a_connected_mode_peers_segment_size_is_cut_to_the_links() {
        let syn = |size| {
            let options =
                [TcpOptionElement::WindowScale(7), TcpOptionElement::MaximumSegmentSize(size)];
            let ip =
                PacketBuilder::ethernet2([2; 6], [4; 6]).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64);
            let mut frame = Vec::new();
            ip.tcp(1, 2, 3, 4).syn().options(&options).unwrap().write(&mut frame, &[]).unwrap();
            frame
        };
        let limit = |frame: Vec<u8>| {
            let layout = Layout::parse(&frame[EthernetHeader::LEN..]).unwrap();
            limit_peers_segments(&frame, &layout, 2044, &mut Vec::new()).map(<[u8]>::to_vec)
        };
        assert_eq!(limit(syn(65_480)), Some(syn(2004)));
        assert_eq!(limit(syn(1460)), None);
    }
}
