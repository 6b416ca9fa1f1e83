//! Requests to the kernel over rtnetlink (netlink(7), rtnetlink(7)), and their answers.
//!
//! `netlink-packet-route` refuses a whole message over one attribute that it cannot parse, which a
//! newer kernel may send. So answers are searched with [`find`], for just the attributes we need.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{io, iter};

use netlink_packet_core::{
    Emitable, NLA_HEADER_SIZE, NLM_F_ACK, NLM_F_DUMP_INTR, NLM_F_REQUEST, NLMSG_DONE, NLMSG_ERROR,
    NetlinkBuffer, NetlinkHeader, NlasIterator, parse_i32,
};
use netlink_packet_route::RouteNetlinkMessage;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM_LEN: usize = 32 * 1024;
/// How often a dump is tried while the kernel says that the list changed during it.
const MAX_DUMP_ATTEMPTS: usize = 5;
/// The most that are read at once, which is more than a socket's buffer holds.
const MAX_NOTIFICATIONS: usize = 4096;
const NLMSG_HEADER_LEN: usize = size_of::<libc::nlmsghdr>();

/// A message to the kernel of the calling thread's network namespace.
pub struct Request(Vec<u8>);

impl Request {
    pub fn new(message: RouteNetlinkMessage, flags: u16) -> Self {
        Self::raw(message.message_type(), flags, &to_bytes(&message))
    }

    /// For a type of message that `netlink-packet-route` lacks.
    pub fn raw(message_type: u16, flags: u16, body: &[u8]) -> Self {
        let mut header = NetlinkHeader::default();
        header.length = (header.buffer_len() + body.len()) as u32;
        (header.message_type, header.flags) = (message_type, flags | NLM_F_REQUEST | NLM_F_ACK);
        Self([&to_bytes(&header), body].concat())
    }

    /// Sends it, and waits for the acknowledgement.
    pub fn send(self) -> io::Result<()> {
        self.ask(0, |_| None::<()>).map(drop)
    }

    /// Sends it, and returns the first `limit` values that `parse` finds in the answers' bodies.
    pub fn ask<T>(self, limit: usize, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        self.ask_on(&open(0)?, limit, parse)
    }

    /// As [`Request::ask`], but breaks off at the limit, for a list that others can make endless.
    pub fn sample<T>(self, limit: usize, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
        let (socket, mut values) = (open(0)?, Vec::new());
        retry_on_intr(|| net::send(&socket, &self.0, SendFlags::empty()))?;
        read_answers(&socket, |body| {
            values.extend(parse(body));
            values.len() < limit
        })?;
        Ok(values)
    }

    /// An interrupted dump may lack entries, so it is repeated. If the list never holds still, the
    /// last attempt is used: on a busy host that is better than no answer.
    pub fn ask_on<T>(
        &self,
        socket: &OwnedFd,
        limit: usize,
        parse: impl Fn(&[u8]) -> Option<T>,
    ) -> io::Result<Vec<T>> {
        let mut values = Vec::new();
        for _ in 0..MAX_DUMP_ATTEMPTS {
            values.clear();
            retry_on_intr(|| net::send(socket, &self.0, SendFlags::empty()))?;
            let is_consistent = read_answers(socket, |body| {
                values.extend(parse(body));
                values.truncate(limit);
                true
            })?;
            if is_consistent {
                break;
            }
        }
        Ok(values)
    }
}

/// Shows `each` the body of every answer, while it returns true. Returns false if the kernel marked
/// any as interrupted.
fn read_answers(socket: &OwnedFd, mut each: impl FnMut(&[u8]) -> bool) -> io::Result<bool> {
    let (mut buffer, mut is_consistent) = (vec![0; DATAGRAM_LEN], true);
    loop {
        let (len, _) = retry_on_intr(|| net::recv(socket, &mut buffer[..], RecvFlags::empty()))?;
        for message in messages(&buffer[..len]) {
            is_consistent &= message.flags() & NLM_F_DUMP_INTR == 0;
            if matches!(message.message_type(), NLMSG_ERROR | NLMSG_DONE) {
                // Both start with zero or a negated error number.
                return match message.payload().get(..4).and_then(|code| parse_i32(code).ok()) {
                    None | Some(0) => Ok(is_consistent),
                    Some(code) => Err(io::Error::from_raw_os_error(code.saturating_neg())),
                };
            }
            if !each(message.payload()) {
                return Ok(is_consistent);
            }
        }
    }
}

/// A socket that also hears the notifications in the mask `groups`.
pub fn open(groups: u32) -> io::Result<OwnedFd> {
    let socket =
        net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    net::bind(&socket, &SocketAddrNetlink::new(0, groups))?;
    Ok(socket)
}

/// Hears that something has changed. What it was is asked afresh, so a lost notification does no harm.
pub struct Notifications(OwnedFd);

impl Notifications {
    pub fn open(groups: &[u32]) -> io::Result<Self> {
        open(groups.iter().map(|group| 1 << (group - 1)).sum()).map(Self)
    }

    /// Whether any has come since the last call whose first byte, its address family, `matters`.
    pub fn take(&self, mut matters: impl FnMut(u8) -> bool) -> bool {
        let (mut start, mut has_changed) = ([0; NLMSG_HEADER_LEN + 1], false);
        for _ in 0..MAX_NOTIFICATIONS {
            match net::recv(&self.0, &mut start, RecvFlags::DONTWAIT) {
                Ok(_) => has_changed |= matters(start[NLMSG_HEADER_LEN]),
                Err(Errno::AGAIN) => return has_changed,
                // The socket has overflowed.
                Err(_) => has_changed = true,
            }
        }
        true
    }
}

impl AsFd for Notifications {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub fn to_bytes(value: &impl Emitable) -> Vec<u8> {
    let mut bytes = vec![0; value.buffer_len()];
    value.emit(&mut bytes);
    bytes
}

/// The messages in a datagram.
fn messages(mut bytes: &[u8]) -> impl Iterator<Item = NetlinkBuffer<&[u8]>> {
    iter::from_fn(move || {
        let message = NetlinkBuffer::new_checked(bytes).ok()?;
        bytes = bytes.get((message.length() as usize).next_multiple_of(4)..).unwrap_or_default();
        Some(message)
    })
}

/// The value of the first attribute of this type in a list of attributes.
pub fn find(list: &[u8], kind: u16) -> Option<&[u8]> {
    let attribute = NlasIterator::new(list).flatten().find(|attribute| attribute.kind() == kind)?;
    attribute.into_inner().get(NLA_HEADER_SIZE..attribute.length().into())
}

#[cfg(test)]
mod tests {
    use std::os::unix::net::UnixDatagram;

    use super::*;

    // From linux/netlink.h and linux/rtnetlink.h.
    const DONE: u16 = 3;
    const NEW_ADDRESS: u16 = 20;
    const MULTI: u16 = 0x02;
    const INTERRUPTED: u16 = MULTI | 0x10;

    /// A `struct nlmsghdr`, then one integer.
    fn message(kind: u16, flags: u16, body: i32) -> Vec<u8> {
        let (len, body) = (20_u32.to_ne_bytes(), body.to_ne_bytes());
        [&len[..], &kind.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8], &body].concat()
    }

    /// A dump of one entry, with the flags of that entry and of the closing message.
    fn dump(entry: i32, flags: [u16; 2]) -> Vec<u8> {
        [message(NEW_ADDRESS, flags[0], entry), message(DONE, flags[1], 0)].concat()
    }

    /// Plays the kernel. Returns the first two entries, and how many requests were sent.
    fn ask(datagrams: &[Vec<u8>]) -> (io::Result<Vec<i32>>, usize) {
        let (ours, kernel) = UnixDatagram::pair().unwrap();
        for socket in [&ours, &kernel] {
            socket.set_nonblocking(true).unwrap();
        }
        for datagram in datagrams {
            kernel.send(datagram).unwrap();
        }
        let request = Request::raw(libc::RTM_GETADDR, libc::NLM_F_DUMP as u16, &[0; 8]);
        let entries = request.ask_on(&ours.into(), 2, |body| parse_i32(body).ok());
        (entries, iter::from_fn(|| kernel.recv(&mut [0; 64]).ok()).count())
    }

    #[test]
    fn an_interrupted_dump_is_repeated_and_its_entries_are_forgotten() {
        let (entries, requests) = ask(&[
            dump(1, [INTERRUPTED, MULTI]),
            dump(2, [MULTI, INTERRUPTED]),
            dump(3, [MULTI; 2]),
        ]);
        assert_eq!((entries.unwrap(), requests), (vec![3], 3));
    }

    #[test]
    fn a_list_that_never_holds_still_gives_its_fifth_dump() {
        let (entries, requests) = ask(&[1, 2, 3, 4, 5, 6].map(|n| dump(n, [INTERRUPTED; 2])));
        assert_eq!((entries.unwrap(), requests), (vec![5], 5));
    }

    #[test]
    fn a_dump_spans_datagrams_and_keeps_to_its_limit() {
        let entry = |number| message(NEW_ADDRESS, MULTI, number);
        let (entries, requests) = ask(&[entry(1), entry(2), dump(3, [MULTI; 2])]);
        assert_eq!((entries.unwrap(), requests), (vec![1, 2], 1));
    }

    #[test]
    fn a_dump_that_ends_in_an_error_gives_its_number() {
        let (entries, _) = ask(&[message(DONE, MULTI, -libc::EPERM)]);
        assert_eq!(entries.unwrap_err().raw_os_error(), Some(libc::EPERM));
    }
}
