//! Echo requests, and how to send one through the kernel's own stack.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::bail;
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};
use smoltcp::wire::Icmpv4Packet;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// An ICMP or ICMPv6 echo request.
pub struct Echo {
    pub request: Vec<u8>,
    reply_type: u8,
}

impl Echo {
    pub const ID: u16 = 1;

    pub fn new(to: IpAddr, payload_len: usize) -> Self {
        // Type, code, checksum, identifier and sequence number (RFC 792, RFC 4443 section 4.1).
        let (request_type, reply_type) = if to.is_ipv4() { (8, 0) } else { (128, 129) };
        let (id, sequence) = (Self::ID.to_be_bytes(), (payload_len as u16).to_be_bytes());
        let mut request = [[request_type, 0], [0, 0], id, sequence].concat();
        request.extend((0..=u8::MAX).cycle().take(payload_len));
        // The sending stack fills in ICMPv6's checksum, but not ICMP's.
        if to.is_ipv4() {
            Icmpv4Packet::new_unchecked(&mut request).fill_checksum();
        }
        Self { request, reply_type }
    }

    /// `packet` may start with an IP header. A reply repeats all but the first four bytes (RFC 792).
    pub fn is_answered_by(&self, packet: &[u8]) -> bool {
        let reply = &packet[packet.len().saturating_sub(self.request.len())..];
        reply.first() == Some(&self.reply_type) && reply.get(4..) == self.request.get(4..)
    }
}

/// Uses a raw socket, which the owner of a network namespace may open.
pub fn ping(to: IpAddr, payload_len: usize, patience: Duration) -> anyhow::Result<Duration> {
    let (family, protocol) = match to {
        IpAddr::V4(_) => (AddressFamily::INET, ipproto::ICMP),
        IpAddr::V6(_) => (AddressFamily::INET6, ipproto::ICMPV6),
    };
    let socket = net::socket_with(family, SocketType::RAW, SocketFlags::CLOEXEC, Some(protocol))?;
    net::connect(&socket, &SocketAddr::new(to, 0))?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(RETRY_INTERVAL))?;

    let echo = Echo::new(to, payload_len);
    let request = &echo.request;
    let mut buffer = vec![0; request.len() + 60];
    let start = Instant::now();
    net::send(&socket, request, SendFlags::empty())?;
    while start.elapsed() < patience {
        match net::recv(&socket, &mut buffer[..], RecvFlags::empty()) {
            Ok((len, _)) => {
                if echo.is_answered_by(&buffer[..len]) {
                    return Ok(start.elapsed());
                }
            }
            Err(Errno::AGAIN) => drop(net::send(&socket, request, SendFlags::empty())?),
            Err(Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
    bail!("no reply came within {} s", patience.as_secs())
}
