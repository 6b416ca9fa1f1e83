//! The framing of rtnetlink (netlink(7), rtnetlink(7)). Integers are in host order.
//!
//! Only the attributes that we ask for are looked at, so a newer kernel's additions do no harm.

use std::io;
use std::iter;
use std::os::fd::OwnedFd;

use rustix::io::retry_on_intr;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_LEN: usize = 16;
const ATTRIBUTE_HEADER_LEN: usize = 4;
const ALIGNMENT: usize = 4;
const NESTED: u16 = libc::NLA_F_NESTED as u16;
/// The most that the kernel puts in one datagram of a dump.
pub const DATAGRAM_LEN: usize = 32 * 1024;

/// A message to the kernel: a fixed part, then attributes.
pub struct Request(Vec<u8>);

impl Request {
    pub fn new(kind: u16, flags: libc::c_int, fixed: &[u8]) -> Self {
        let flags = (flags | libc::NLM_F_REQUEST | libc::NLM_F_ACK) as u16;
        let mut bytes = vec![0; HEADER_LEN];
        bytes[4..6].copy_from_slice(&kind.to_ne_bytes());
        bytes[6..8].copy_from_slice(&flags.to_ne_bytes());
        Self(bytes).padded(fixed)
    }

    pub fn with(self, kind: u16, value: &[u8]) -> Self {
        self.padded(&attribute(kind, value))
    }

    pub fn with_nested(self, outer: u16, inner: u16, value: &[u8]) -> Self {
        self.with(outer | NESTED, &Self(Vec::new()).with(inner, value).0)
    }

    fn padded(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    /// Sends the request in the calling thread's network namespace, and passes on the body of each
    /// answer.
    pub fn ask(mut self, mut answer: impl FnMut(&[u8])) -> io::Result<()> {
        let len = self.0.len() as u32;
        self.0[..4].copy_from_slice(&len.to_ne_bytes());
        let socket = open(0)?;
        retry_on_intr(|| net::send(&socket, &self.0, SendFlags::empty()))?;
        let mut buffer = vec![0; DATAGRAM_LEN];
        loop {
            let (len, _) =
                retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::empty()))?;
            for (kind, body) in messages(&buffer[..len]) {
                if !matches!(kind.into(), libc::NLMSG_ERROR | libc::NLMSG_DONE) {
                    answer(body);
                    continue;
                }
                return match u32_at(body, 0).unwrap_or(0).cast_signed() {
                    0 => Ok(()),
                    code => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                };
            }
        }
    }

    pub fn send(self) -> io::Result<()> {
        self.ask(|_| ())
    }
}

/// A socket that also hears the notifications in the mask `groups`.
pub fn open(groups: u32) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
    Ok(socket)
}

fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = (ATTRIBUTE_HEADER_LEN + value.len()) as u16;
    [&len.to_ne_bytes(), &kind.to_ne_bytes(), value].concat()
}

/// The type and body of each message in a datagram.
pub fn messages(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, HEADER_LEN, |header| Some((u32_at(header, 0)? as usize, u16_at(header, 4)?)))
}

/// The type and value of each attribute.
pub fn attributes(bytes: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    records(bytes, ATTRIBUTE_HEADER_LEN, |header| {
        Some((u16_at(header, 0)?.into(), u16_at(header, 2)? & !NESTED))
    })
}

/// The value of the first attribute of this type.
pub fn find(bytes: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(bytes).find(|&(kind, _)| kind == wanted).map(|(_, value)| value)
}

fn records(
    mut bytes: &[u8],
    header_len: usize,
    len_and_kind: fn(&[u8]) -> Option<(usize, u16)>,
) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let (len, kind) = len_and_kind(bytes)?;
        let body = bytes.get(header_len..len)?;
        bytes = bytes.get(len.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((kind, body))
    })
}

pub fn u32_at(bytes: &[u8], offset: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

fn u16_at(bytes: &[u8], offset: usize) -> Option<u16> {
    Some(u16::from_ne_bytes(*bytes.get(offset..)?.first_chunk()?))
}

/// A string attribute, without its terminator.
pub fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value).trim_end_matches('\0').into()
}

pub fn terminated(text: &str) -> Vec<u8> {
    [text.as_bytes(), &[0]].concat()
}
