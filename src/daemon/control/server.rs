//! Serves the status to clients that may be slow, silent or many, at a bounded cost.

use std::cmp::Reverse;
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{mem, thread};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{self, SocketFlags};

use super::client::{Client, Request};
use crate::daemon::process::threads::Doorbell;

/// Past either limit, whoever has most connections loses one.
const MOST_CLIENTS: usize = 32;
const MOST_BYTES: usize = 32 << 20;
/// How long a client may neither send nor read.
const IDLE_LIMIT: Duration = Duration::from_secs(10);
/// The pause after each round, which bounds what a flood of connections costs.
const ROUND_INTERVAL: Duration = Duration::from_millis(2);
/// The least time between two interruptions of the link's thread.
const STATUS_INTERVAL: Duration = Duration::from_millis(20);

/// `S` is the status as the link's thread gives it.
pub struct Protocol<S> {
    pub name: &'static str,
    /// It must refuse a request that grows too long.
    pub parse: fn(&[u8]) -> Request,
    pub encode: fn(S) -> Vec<u8>,
    /// The answer if the link's thread gives no status.
    pub apology: Vec<u8>,
}

struct Server<'a, S> {
    listener: &'a OwnedFd,
    /// From then on new clients are a successor's.
    is_retired: bool,
    protocol: &'a Protocol<S>,
    clients: Vec<Client>,
    /// Given up for a client when the process has no descriptor left, which is when it is needed.
    spare: Option<OwnedFd>,
    next_status: Instant,
    has_warned: bool,
}

/// Gives each connection one answer. Once `retirement` has rung it takes no more, and returns when
/// the last has gone. `listener` must not block.
pub fn serve<S>(
    listener: &OwnedFd,
    retirement: &Doorbell,
    protocol: &Protocol<S>,
    status: impl Fn() -> Option<S>,
) {
    let mut server = Server::new(listener, protocol);
    while !server.is_retired || !server.clients.is_empty() {
        server.wait(retirement);
        server.round(&status);
        thread::sleep(ROUND_INTERVAL);
    }
}

impl<'a, S> Server<'a, S> {
    fn new(listener: &'a OwnedFd, protocol: &'a Protocol<S>) -> Self {
        let (spare, next_status) = (listener.try_clone().ok(), Instant::now());
        let clients = Vec::new();
        Self {
            listener,
            is_retired: false,
            protocol,
            clients,
            spare,
            next_status,
            has_warned: false,
        }
    }

    fn wait(&mut self, retirement: &Doorbell) {
        let mut watched = Vec::new();
        if !self.is_retired {
            watched.push(PollFd::new(retirement, PollFlags::IN));
            watched.push(PollFd::new(self.listener, PollFlags::IN));
        }
        watched.extend(self.clients.iter().filter_map(Client::interest));
        let due = |it: &Client| match it.is_waiting() {
            true => self.next_status,
            false => it.moved_at() + IDLE_LIMIT,
        };
        let left = self.clients.iter().map(due).min().map(|due| due - Instant::now());
        // After an interruption or any other failure, the round just finds nothing to do.
        let _ = poll(&mut watched, left.and_then(|left| Timespec::try_from(left).ok()).as_ref());
        self.is_retired = self.is_retired || !watched[0].revents().is_empty();
    }

    fn round(&mut self, status: impl Fn() -> Option<S>) {
        if !self.is_retired {
            self.accept();
        }
        self.advance();
        let started = Instant::now();
        if started >= self.next_status && self.clients.iter().any(Client::is_waiting) {
            // All who wait share one status, which is younger than their requests.
            let encoded = status().map(self.protocol.encode);
            let answer = Rc::from(encoded.as_ref().unwrap_or(&self.protocol.apology).as_slice());
            self.clients.iter_mut().for_each(|client| client.offer(&answer));
            // A status that is dear to make is made less often, which leaves time to send it.
            self.next_status = Instant::now() + STATUS_INTERVAL.max(started.elapsed());
            self.advance();
        }
        while self.clients.len() > 1
            && self.clients.iter().map(Client::bytes_held).sum::<usize>() > MOST_BYTES
        {
            self.evict();
        }
        self.spare = self.spare.take().or_else(|| self.listener.try_clone().ok());
    }

    fn advance(&mut self) {
        let parse = self.protocol.parse;
        self.clients.retain_mut(|it| it.advance(parse) && it.moved_at().elapsed() < IDLE_LIMIT);
    }

    /// Takes so few that each gets a turn before later ones can push it out.
    fn accept(&mut self) {
        for _ in 0..MOST_CLIENTS / 2 {
            match net::accept_with(self.listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK) {
                Ok(socket) => self.clients.push(Client::new(socket)),
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM)) => {
                    if !mem::replace(&mut self.has_warned, true) {
                        log::warn!(
                            "clients of {} have to wait: {error}; raise the limit of open files \
                             (ulimit -n), or free some memory",
                            self.protocol.name
                        );
                    }
                    if self.spare.take().is_none() {
                        return;
                    }
                }
                Err(_) => return,
            }
            if self.clients.len() > MOST_CLIENTS {
                self.evict();
            }
        }
    }

    /// Of the owner with most connections, closes one that is owed nothing, or else the stillest.
    fn evict(&mut self) {
        let held = |it: &Client| self.clients.iter().filter(|by| by.owner() == it.owner()).count();
        let rank = |(_, it): &(_, &Client)| (Reverse(held(it)), it.is_owed(), it.moved_at());
        if let Some((victim, _)) = self.clients.iter().enumerate().min_by_key(rank) {
            self.clients.remove(victim);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};

    use rustix::net::{AddressFamily, SocketType};

    use super::*;

    /// Answers any byte with as many zeros as the status says.
    fn zeros() -> Protocol<usize> {
        let parse = |bytes: &[u8]| match bytes {
            [] => Request::Incomplete,
            _ => Request::ForStatus(<[u8]>::len),
        };
        Protocol { name: "a test", parse, encode: |len| vec![0; len], apology: b"sorry".into() }
    }

    fn start(protocol: &Protocol<usize>) -> (Server<'_, usize>, SocketAddr) {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
        listener.set_nonblocking(true).unwrap();
        let address = listener.local_addr().unwrap();
        (Server::new(Box::leak(Box::new(listener.into())), protocol), address)
    }

    fn connect(from_host: u8, server: SocketAddr, request: &[u8]) -> TcpStream {
        let socket = net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        net::bind(&socket, &SocketAddr::from(([127, 0, 0, from_host], 0))).unwrap();
        net::connect(&socket, &server).unwrap();
        let mut stream = TcpStream::from(socket);
        stream.write_all(request).unwrap();
        stream.set_nonblocking(true).unwrap();
        stream
    }

    /// Reads to the end, with a round of the server whenever there is nothing to read.
    fn hear(mut stream: TcpStream, mut round: impl FnMut()) -> Vec<u8> {
        let mut answer = Vec::new();
        while let Err(error) = stream.read_to_end(&mut answer) {
            assert_eq!(error.kind(), std::io::ErrorKind::WouldBlock);
            round();
        }
        answer
    }

    #[test]
    fn a_slow_reader_outlasts_anothers_flood_and_anyones_silent_connections() {
        const LEN: usize = 12 << 20;
        for (flooder, request) in [(2, &b"?"[..]), (1, b"")] {
            let protocol = zeros();
            let (mut server, address) = start(&protocol);
            let reader = connect(1, address, b"?");
            let mut flood = Vec::new();
            for _ in 0..4 * MOST_CLIENTS {
                server.round(|| Some(LEN));
                flood.push(connect(flooder, address, request));
                let held: usize = server.clients.iter().map(Client::bytes_held).sum();
                assert!(server.clients.len() <= MOST_CLIENTS && held <= MOST_BYTES);
            }
            assert_eq!(hear(reader, || server.round(|| Some(0))).len(), LEN);
        }
    }

    #[test]
    fn input_that_is_never_needed_does_not_reset_the_answer() {
        let protocol = zeros();
        let (mut server, address) = start(&protocol);
        let client = connect(1, address, &[b'?'; 40_000]);
        assert_eq!(hear(client, || server.round(|| None)), b"sorry");
    }
}
