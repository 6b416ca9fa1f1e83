//! Pings of a chosen size. A peer whose MTU is smaller answers in fragments, which show it.

use std::io::{self, IoSliceMut};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Type, PacketBuilder};
use ipoib_netstack::Error;
use ipoib_netstack::internal::translate::icmp::ALL_NODES;
use ipoib_netstack::internal::wire::ethernet::ether_type;
use ipoib_netstack::internal::wire::ip::{Layout, protocol, v4, v6};
use nix::sys::socket::{self, ControlMessageOwned, MsgFlags};
use nix::{setsockopt_impl, sockopt_impl};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, SendFlags, SocketFlags, SocketType, ipproto};

use super::visitor::{Holder, Visitor};
use crate::interface::link_local;

const ICMP_HEADER_LEN: usize = 8;
const ATTEMPTS: usize = 4;
const INTERVAL: Duration = Duration::from_millis(400);

sockopt_impl!(FragmentSize, SetOnly, libc::IPPROTO_IP, libc::IP_RECVFRAGSIZE, bool);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Echo {
    Whole,
    /// It was refused, or came back in pieces, for an MTU of about this much.
    Limited(usize),
    Lost,
}

/// Who sends the pings. An IPv4 answer needs an address of the host's to go to, and so its driver.
pub enum Pinger<'a> {
    Kernel(OwnedFd),
    Link(&'a mut Visitor, Holder),
}

impl Pinger<'_> {
    /// It needs CAP_NET_RAW, and a route.
    pub fn of_kernel(peer: Ipv4Addr) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::INET, SocketType::RAW);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(ipproto::ICMP))?;
        net::connect(&socket, &SocketAddrV4::new(peer, 0))?;
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(INTERVAL))?;
        socket::setsockopt(&socket, FragmentSize, &true)?;
        Ok(Self::Kernel(socket))
    }

    /// `len` is that of the IP packet.
    pub fn ping(&mut self, len: usize) -> Result<Echo, Error> {
        // The size tells one ping's answers from another's.
        let echo = IcmpEchoHeader { id: std::process::id() as u16, seq: len as u16 };
        match self {
            Self::Kernel(socket) => {
                let answer = (0..ATTEMPTS).find_map(|_| through_kernel(socket, echo, len));
                Ok(answer.unwrap_or(Echo::Lost))
            }
            Self::Link(visitor, holder) => through_link(visitor, holder, echo, len),
        }
    }
}

fn through_kernel(socket: &OwnedFd, echo: IcmpEchoHeader, len: usize) -> Option<Echo> {
    let data = vec![0; len.saturating_sub(v4::HEADER_LEN + ICMP_HEADER_LEN)];
    let header = Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &data);
    net::send(socket, &[&header.to_bytes()[..], &data].concat(), SendFlags::empty()).ok()?;
    let (end, mut packet) = (Instant::now() + INTERVAL, [0; 128]);
    let mut control = nix::cmsg_space!(i32);
    while Instant::now() < end {
        let buffers = &mut [IoSliceMut::new(&mut packet)];
        let received = socket::recvmsg::<()>(
            socket.as_raw_fd(),
            buffers,
            Some(&mut control),
            MsgFlags::empty(),
        );
        let largest = match received {
            Ok(message) => message.cmsgs().ok()?.find_map(fragment_size),
            // A router or a driver has answered "fragmentation needed".
            Err(errno) if errno as i32 == Errno::MSGSIZE.raw_os_error() => {
                return Some(Echo::Limited(sockopt::ip_mtu(socket).ok()? as usize));
            }
            Err(_) => return None,
        };
        let answer = Icmpv4Header::from_slice(&packet[usize::from(packet[0] & 0xf) * 4..]);
        if answer.is_ok_and(|(header, _)| header.icmp_type == Icmpv4Type::EchoReply(echo)) {
            return Some(largest.map_or(Echo::Whole, Echo::Limited));
        }
    }
    None
}

fn fragment_size(message: ControlMessageOwned) -> Option<usize> {
    let ControlMessageOwned::Unknown(size) = message else { return None };
    Some(u32::from_ne_bytes(*size.data_bytes.first_chunk()?) as usize)
}

/// From the visitor's link-local address. A peer that is known only by IPv4 is reached at its own
/// link address under the group of all nodes, and answers if it has IPv6.
fn through_link(
    visitor: &mut Visitor,
    &Holder { ip, peer, .. }: &Holder,
    echo: IcmpEchoHeader,
    len: usize,
) -> Result<Echo, Error> {
    let (speaker, to) =
        (visitor.speaker(peer.vlan), if let IpAddr::V6(ip) = ip { ip } else { ALL_NODES });
    let data = vec![0; len.saturating_sub(v6::HEADER_LEN + ICMP_HEADER_LEN)];
    let builder = PacketBuilder::ipv6(link_local(speaker.mac).octets(), to.octets(), 64);
    let builder = builder.icmpv6_echo_request(echo.id, echo.seq);
    let mut packet = vec![0; builder.size(data.len())];
    builder.write_to_slice(&mut packet, &data).expect("the packet has the builder's size");

    let mut answer = None;
    visitor.exchange(&[speaker.frame(peer.mac, ether_type::IPV6, &packet)], |header, packet| {
        let is_for_us = (header.source, header.destination) == (peer.mac, speaker.mac);
        answer = is_for_us.then(|| read_answer(packet, echo)).flatten();
        answer.is_some()
    })?;
    Ok(answer.unwrap_or(Echo::Lost))
}

fn read_answer(packet: &[u8], echo: IcmpEchoHeader) -> Option<Echo> {
    let layout = Layout::parse_v6(packet).ok()?;
    match (layout.protocol, layout.payload(packet)) {
        // The first fragment, which has an offset of 0, is as large as any.
        (protocol::FRAGMENT, [protocol::ICMPV6, _, 0, 0..8, ..]) => Some(Echo::Limited(layout.len)),
        (protocol::ICMPV6, body) => {
            match etherparse::Icmpv6Slice::from_slice(body).ok()?.icmp_type() {
                Icmpv6Type::EchoReply(answered) if answered == echo => Some(Echo::Whole),
                Icmpv6Type::PacketTooBig { mtu } => Some(Echo::Limited(mtu as usize)),
                _ => None,
            }
        }
        _ => None,
    }
}
