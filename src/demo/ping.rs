//! Echo requests, and how to send one through the kernel's own stack.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use anyhow::bail;
use etherparse::{IcmpEchoHeader, Icmpv4Header, Icmpv4Type, Icmpv6Header, Icmpv6Type};
use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, ipproto};

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// An ICMP or ICMPv6 echo request.
pub struct Echo {
    pub request: Vec<u8>,
    reply_type: u8,
}

impl Echo {
    pub const ID: u16 = 1;

    pub fn new(to: IpAddr, payload_len: usize) -> Self {
        let payload: Vec<u8> = (0..=u8::MAX).cycle().take(payload_len).collect();
        let echo = IcmpEchoHeader { id: Self::ID, seq: payload_len as u16 };
        // The kernel fills in ICMPv6's checksum, but not ICMP's.
        let (header, reply_type) = match to {
            IpAddr::V4(_) => (
                Icmpv4Header::with_checksum(Icmpv4Type::EchoRequest(echo), &payload)
                    .to_bytes()
                    .to_vec(),
                etherparse::icmpv4::TYPE_ECHO_REPLY,
            ),
            IpAddr::V6(_) => (
                Icmpv6Header::new(Icmpv6Type::EchoRequest(echo)).to_bytes().to_vec(),
                etherparse::icmpv6::TYPE_ECHO_REPLY,
            ),
        };
        Self { request: [header, payload].concat(), reply_type }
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
