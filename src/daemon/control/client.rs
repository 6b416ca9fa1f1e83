//! One connection to the server: its request, its wait, its answer and its end.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::Instant;

use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, Shutdown};
use rustix::process::Uid;

use crate::credentials::peer_user;

/// The most that is read from a client in one round.
const CHUNK_LEN: usize = 16 * 1024;

/// What a protocol makes of the bytes that a client has sent so far.
pub enum Request {
    Incomplete,
    /// The function says how much of the encoded status the client gets.
    ForStatus(fn(&[u8]) -> usize),
    /// The client gets these bytes instead of the status.
    Refused(Vec<u8>),
}

/// Whose share of the server a connection counts against.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Host(IpAddr),
    User(Option<Uid>),
}

pub struct Client {
    socket: OwnedFd,
    owner: Owner,
    phase: Phase,
    /// When it last sent a part of its request, or was sent a part of its answer.
    moved_at: Instant,
}

enum Phase {
    Asking(Vec<u8>),
    /// For the next status, of which the function says how much it gets.
    Waiting(fn(&[u8]) -> usize),
    Hearing {
        answer: Rc<[u8]>,
        sent: usize,
        len: usize,
    },
    /// Closing with input unread would reset the connection, and the answer with it (RFC 9112 §9.6).
    Leaving,
}

impl Client {
    pub fn new(socket: OwnedFd) -> Self {
        let peer = net::getpeername(&socket).ok().flatten().map(SocketAddr::try_from);
        let owner = match peer {
            Some(Ok(address)) => Owner::Host(address.ip()),
            _ => Owner::User(peer_user(&socket).ok()),
        };
        Self { socket, owner, phase: Phase::Asking(Vec::new()), moved_at: Instant::now() }
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    pub fn moved_at(&self) -> Instant {
        self.moved_at
    }

    pub fn is_waiting(&self) -> bool {
        matches!(self.phase, Phase::Waiting(_))
    }

    /// Whether it has asked, and not yet had all of its answer.
    pub fn is_owed(&self) -> bool {
        matches!(self.phase, Phase::Waiting(_) | Phase::Hearing { .. })
    }

    /// Its share of the memory that answers take.
    pub fn bytes_held(&self) -> usize {
        match &self.phase {
            Phase::Hearing { answer, .. } => answer.len() / Rc::strong_count(answer),
            _ => 0,
        }
    }

    /// What it can go on after. `None` if that is not its socket.
    pub fn interest(&self) -> Option<PollFd<'_>> {
        match self.phase {
            Phase::Asking(_) | Phase::Leaving => Some(PollFd::new(&self.socket, PollFlags::IN)),
            Phase::Hearing { .. } => Some(PollFd::new(&self.socket, PollFlags::OUT)),
            Phase::Waiting(_) => None,
        }
    }

    /// Gives it the status, if it is waiting for that.
    pub fn offer(&mut self, status: &Rc<[u8]>) {
        if let Phase::Waiting(len) = self.phase {
            self.phase = Phase::Hearing { answer: status.clone(), sent: 0, len: len(status) };
        }
    }

    /// Reads and writes what it can. Returns whether the connection is to be kept.
    pub fn advance(&mut self, parse: fn(&[u8]) -> Request) -> bool {
        matches!(self.try_advance(parse), Ok(()) | Err(Errno::AGAIN | Errno::INTR))
    }

    fn try_advance(&mut self, parse: fn(&[u8]) -> Request) -> Result<(), Errno> {
        let mut chunk = [0; CHUNK_LEN];
        let mut read = |into: &mut Vec<u8>| {
            let (len, _) = net::recv(&self.socket, &mut chunk, RecvFlags::empty())?;
            into.extend_from_slice(&chunk[..len]);
            if len == 0 { Err(Errno::NOTCONN) } else { Ok(()) }
        };
        if let Phase::Asking(request) = &mut self.phase {
            // A protocol may need no request at all.
            if matches!(parse(&[]), Request::Incomplete) {
                read(request)?;
                self.moved_at = Instant::now();
            }
            self.phase = match parse(request) {
                Request::Incomplete => return Ok(()),
                Request::ForStatus(len) => Phase::Waiting(len),
                Request::Refused(answer) => {
                    Phase::Hearing { len: answer.len(), answer: answer.into(), sent: 0 }
                }
            };
        }
        if let Phase::Hearing { answer, sent, len } = &mut self.phase {
            while sent < len {
                *sent += net::send(&self.socket, &answer[*sent..*len], SendFlags::NOSIGNAL)?;
                self.moved_at = Instant::now();
            }
            net::shutdown(&self.socket, Shutdown::Write)?;
            self.phase = Phase::Leaving;
        }
        if matches!(self.phase, Phase::Leaving) { read(&mut Vec::new()) } else { Ok(()) }
    }
}
