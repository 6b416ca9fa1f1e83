//! Notices the datagrams that find their socket full, which smoltcp drops without a word.

use std::net::IpAddr;

use ipoib_netstack::internal::translate::checksum::{self, VALID};
use ipoib_netstack::internal::translate::ip::has_sound_header;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::{Layout, protocol, v6};
use smoltcp::iface::{Interface, SocketSet};
use smoltcp::socket::{AnySocket, udp};
use smoltcp::wire::{IpAddress, UdpPacket};

use super::is_own;
use super::touch_up::is_shared;

/// An intact datagram that smoltcp is about to see.
pub(super) struct Arrival {
    source: IpAddress,
    destination: IpAddress,
    port: u16,
    len: usize,
}

impl Arrival {
    #[inline]
    pub fn of(frame: &[u8]) -> Option<Self> {
        let packet = frame.get(EthernetHeader::LEN..)?;
        let layout = Layout::parse(packet).ok().filter(|it| it.protocol == protocol::UDP)?;
        let datagram = UdpPacket::new_checked(layout.payload(packet)).ok()?;
        let is_valid = has_sound_header(packet)
            && reaches_sockets(&layout, &datagram)
            && is_intact(&datagram, layout.source, layout.destination);
        is_valid.then(|| Self {
            source: layout.source.into(),
            destination: layout.destination.into(),
            port: datagram.dst_port(),
            len: datagram.payload().len(),
        })
    }

    /// Whether a socket should have taken it, and the sockets have grown by less than its length.
    pub fn has_overflowed(&self, growth: usize, stack: &Interface, sockets: &SocketSet) -> bool {
        let (to, addresses) = (self.destination, stack.ip_addrs());
        let is_for_all =
            || is_shared(to, addresses) && (!to.is_multicast() || stack.has_multicast_group(to));
        let wants_it = |socket: &udp::Socket| {
            let bound = socket.endpoint();
            bound.port == self.port
                && (is_for_all() || is_own(to, addresses) && bound.addr.is_none_or(|it| it == to))
        };
        growth < self.len
            && !is_shared(self.source, addresses)
            && udp_sockets(sockets).any(wants_it)
    }
}

/// The bytes that wait to be read from all UDP sockets.
pub(super) fn queued(sockets: &SocketSet) -> usize {
    udp_sockets(sockets).map(udp::Socket::recv_queue).sum()
}

fn udp_sockets<'a, 's>(sockets: &'a SocketSet<'s>) -> impl Iterator<Item = &'a udp::Socket<'s>> {
    sockets.iter().filter_map(|(_, socket)| udp::Socket::downcast(socket))
}

/// smoltcp refuses port 0, IPv6 without a source, and most of IPv6's extension headers.
fn reaches_sockets(layout: &Layout, datagram: &UdpPacket<&[u8]>) -> bool {
    let is_plain = || layout.transport == v6::HEADER_LEN && !layout.source.is_unspecified();
    datagram.dst_port() != 0 && (layout.source.is_ipv4() || is_plain())
}

/// smoltcp drops a damaged datagram too, which must not pass for an overflow.
fn is_intact(datagram: &UdpPacket<&[u8]>, source: IpAddr, destination: IpAddr) -> bool {
    let bytes = &datagram.as_ref()[..usize::from(datagram.len())];
    let pseudo_header = checksum::pseudo_header(source, destination, protocol::UDP, bytes.len());
    datagram.checksum() == 0 || checksum::add(pseudo_header, checksum::sum(bytes)) == VALID
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With no checksum, which smoltcp lets pass.
    fn frame(source: [u8; 16], options: &[u8], port: u8) -> Vec<u8> {
        let next = if options.is_empty() { protocol::UDP } else { protocol::DESTINATION_OPTIONS };
        let start = [0x86, 0xdd, 0x60, 0, 0, 0, 0, 9 + options.len() as u8, next, 64];
        let datagram = [0, 9, 0, port, 0, 9, 0, 0, b'x'];
        [&[2; 12][..], &start, &source, &[0xfd; 16], options, &datagram].concat()
    }

    #[test]
    fn what_smoltcp_refuses_for_another_reason_is_no_arrival() {
        let padding = [protocol::UDP, 0, 1, 4, 0, 0, 0, 0];
        assert!(Arrival::of(&frame([0xfc; 16], &[], 9)).is_some());
        assert!(Arrival::of(&frame([0xfc; 16], &padding, 9)).is_none());
        assert!(Arrival::of(&frame([0xfc; 16], &[], 0)).is_none());
        assert!(Arrival::of(&frame([0; 16], &[], 9)).is_none());
    }
}
