//! Notices the datagrams that find their socket full, which smoltcp drops without a word.

use std::net::IpAddr;

use ipoib_netstack::internal::translate::checksum::{self, VALID};
use ipoib_netstack::internal::translate::ip::has_sound_header;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::{Layout, protocol};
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
        let is_valid =
            has_sound_header(packet) && is_intact(&datagram, layout.source, layout.destination);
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

/// smoltcp drops a damaged datagram too, which must not pass for an overflow.
fn is_intact(datagram: &UdpPacket<&[u8]>, source: IpAddr, destination: IpAddr) -> bool {
    let bytes = &datagram.as_ref()[..usize::from(datagram.len())];
    let pseudo_header = checksum::pseudo_header(source, destination, protocol::UDP, bytes.len());
    datagram.checksum() == 0 || checksum::add(pseudo_header, checksum::sum(bytes)) == VALID
}
