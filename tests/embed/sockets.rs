//! Sockets, and traffic through them.

use std::net::IpAddr;

use ipoib::Link;
use ipoib::netstack::adapter::{Adapter, Management};
use ipoib::smoltcp::iface::{self, Context, SocketHandle, SocketSet};
use ipoib::smoltcp::socket::{tcp, udp};
use ipoib::smoltcp::time::Instant;
use ipoib::smoltcp::wire::IpCidr;

const PORT: u16 = 7;

pub fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

/// The addresses of the host with this number, each with its prefix length.
pub fn addresses_of(host: u8) -> [(IpAddr, u8); 2] {
    [(ip(&format!("192.0.2.{host}")), 24), (ip(&format!("2001:db8::{host}")), 64)]
}

/// smoltcp on a bare link, which is told the addresses too.
pub fn stack_on<A: Adapter + Management>(
    link: &mut Link<A>,
    addresses: &[(IpAddr, u8)],
    now: Instant,
) -> iface::Interface {
    let mut stack = iface::Interface::new(iface::Config::new(link.mac().into()), link, now);
    for &(address, prefix_len) in addresses {
        stack.update_ip_addrs(|all| all.push(IpCidr::new(address.into(), prefix_len)).unwrap());
        link.add_address(address);
    }
    stack
}

/// One socket of each kind. The UDP one is bound, and the TCP one closed.
pub struct Sockets {
    pub set: SocketSet<'static>,
    udp: SocketHandle,
    tcp: SocketHandle,
}

impl Sockets {
    pub fn new() -> Self {
        let packets =
            || udp::PacketBuffer::new(vec![udp::PacketMetadata::EMPTY; 1024], vec![0; 1 << 16]);
        let bytes = || tcp::SocketBuffer::new(vec![0; 1 << 15]);
        let (mut set, mut udp) =
            (SocketSet::new(Vec::new()), udp::Socket::new(packets(), packets()));
        udp.bind(PORT).unwrap();
        Self { udp: set.add(udp), tcp: set.add(tcp::Socket::new(bytes(), bytes())), set }
    }

    pub fn send(&mut self, payload: &[u8], to: IpAddr) {
        self.set.get_mut::<udp::Socket>(self.udp).send_slice(payload, (to, PORT)).unwrap();
    }

    pub fn receive(&mut self) -> Option<&[u8]> {
        self.set.get_mut::<udp::Socket>(self.udp).recv().ok().map(|(payload, _)| payload)
    }

    pub fn tcp(&mut self) -> &mut tcp::Socket<'static> {
        self.set.get_mut(self.tcp)
    }
}

/// An endless TCP stream, each byte of which is checked on arrival.
#[derive(Default)]
pub struct Stream {
    sent: usize,
    pub arrived: usize,
}

impl Stream {
    pub fn open(from: &mut Sockets, context: &mut Context, to: &mut Sockets, ip: IpAddr) -> Self {
        to.tcp().listen(PORT).unwrap();
        from.tcp().connect(context, (ip, PORT), PORT).unwrap();
        Self::default()
    }

    pub fn pump(&mut self, from: &mut Sockets, to: &mut Sockets) {
        let byte_at = |position: usize| (position % 251) as u8;
        let fill = |room: &mut [u8]| {
            room.iter_mut().zip(self.sent..).for_each(|(byte, at)| *byte = byte_at(at));
            (room.len(), room.len())
        };
        self.sent += from.tcp().send(fill).unwrap_or(0);
        let check = |bytes: &mut [u8]| {
            assert!(bytes.iter().zip(self.arrived..).all(|(&byte, at)| byte == byte_at(at)));
            (bytes.len(), bytes.len())
        };
        self.arrived += to.tcp().recv(check).unwrap_or(0);
    }
}
