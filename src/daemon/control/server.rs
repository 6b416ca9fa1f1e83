//! Serves the status to clients that may be slow, silent or many, at a bounded cost.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, SendFlags, SocketFlags};

use super::mailbox::Mailbox;
use super::snapshot::Snapshot;

/// A further client takes the place of the oldest.
const MOST_CLIENTS: usize = 16;
const LONGEST_REQUEST: usize = 8192;
const CLIENT_LIMIT: Duration = Duration::from_secs(5);
/// The least time between two rounds, and so between two interruptions of the link's thread.
const ROUND_INTERVAL: Duration = Duration::from_millis(20);

/// What a protocol makes of the bytes that a client has sent so far.
pub enum Request {
    Incomplete,
    ForStatus,
    /// The client gets these bytes instead of the status.
    Refused(Vec<u8>),
}

struct Client {
    socket: OwnedFd,
    deadline: Instant,
    request: Vec<u8>,
    answer: Option<Rc<[u8]>>,
    sent: usize,
}

/// Gives each connection one answer, and never returns. `listener` must not block.
pub fn serve(
    listener: OwnedFd,
    mailbox: &Mailbox,
    parse: fn(&[u8]) -> Request,
    encode: fn(Snapshot) -> Vec<u8>,
) {
    let mut clients = VecDeque::new();
    loop {
        wait(&listener, &clients);
        let started = Instant::now();
        accept(&listener, &mut clients);

        // All who ask in one round share one status.
        let mut shared = None;
        let mut answer = || {
            let fresh = || Some(Rc::from(encode(mailbox.ask_for_snapshot()?)));
            shared.get_or_insert_with(fresh).clone()
        };
        clients.retain_mut(|client| {
            client.deadline > started && client.advance(parse, &mut answer) == Err(Errno::AGAIN)
        });
        thread::sleep(ROUND_INTERVAL.saturating_sub(started.elapsed()));
    }
}

fn wait(listener: &OwnedFd, clients: &VecDeque<Client>) {
    let mut watched = vec![PollFd::new(listener, PollFlags::IN)];
    watched.extend(clients.iter().map(|client| {
        let flags = if client.answer.is_some() { PollFlags::OUT } else { PollFlags::IN };
        PollFd::new(&client.socket, flags)
    }));
    let left =
        clients.front().map(|first| first.deadline.saturating_duration_since(Instant::now()));
    // After an interruption or any other failure, the round just finds nothing to do.
    let _ = poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
}

fn accept(listener: &OwnedFd, clients: &mut VecDeque<Client>) {
    for _ in 0..MOST_CLIENTS / 2 {
        let Ok(socket) = net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)
        else {
            return;
        };
        if clients.len() == MOST_CLIENTS {
            clients.pop_front();
        }
        let deadline = Instant::now() + CLIENT_LIMIT;
        clients.push_back(Client { socket, deadline, request: Vec::new(), answer: None, sent: 0 });
    }
}

impl Client {
    /// Reads and writes what it can. `AGAIN` means unfinished, and all else ends the connection.
    fn advance(
        &mut self,
        parse: fn(&[u8]) -> Request,
        status: &mut impl FnMut() -> Option<Rc<[u8]>>,
    ) -> Result<(), Errno> {
        while self.answer.is_none() {
            match parse(&self.request) {
                Request::ForStatus => self.answer = Some(status().ok_or(Errno::TIMEDOUT)?),
                Request::Refused(answer) => self.answer = Some(answer.into()),
                Request::Incomplete => {
                    let mut chunk = [0; 1024];
                    let (len, _) = net::recv(&self.socket, &mut chunk, RecvFlags::empty())?;
                    self.request.extend_from_slice(&chunk[..len]);
                    if len == 0 || self.request.len() > LONGEST_REQUEST {
                        return Ok(());
                    }
                }
            }
        }
        let answer = self.answer.as_deref().unwrap_or_default();
        while self.sent < answer.len() {
            self.sent += net::send(&self.socket, &answer[self.sent..], SendFlags::NOSIGNAL)?;
        }
        Ok(())
    }
}
