//! A listener's connections that have yet to be accepted.
//!
//! A smoltcp socket listens for one connection, so a new one takes its place after each SYN.

use std::collections::VecDeque;
use std::mem;
use std::sync::Arc;

use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::{AnySocket, tcp};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::IpListenEndpoint;
use tokio::sync::Notify;

use super::state::{has_ended, new_tcp_socket, watch_peer};

/// How long a half-open connection keeps its place.
const HANDSHAKE: Duration = Duration::from_secs(10);

pub(super) struct Backlog {
    endpoint: IpListenEndpoint,
    capacity: usize,
    listening: SocketHandle,
    /// Oldest first, each with the time of its SYN.
    waiting: VecDeque<(SocketHandle, Instant)>,
    pub signal: Arc<Notify>,
}

fn listen(
    sockets: &mut SocketSet<'static>,
    endpoint: IpListenEndpoint,
    buffer_size: usize,
) -> SocketHandle {
    let mut socket = new_tcp_socket(buffer_size);
    socket.listen(endpoint).expect("the socket is new, and the port is not 0");
    sockets.add(socket)
}

impl Backlog {
    pub fn new(
        sockets: &mut SocketSet<'static>,
        endpoint: IpListenEndpoint,
        capacity: usize,
        buffer_size: usize,
    ) -> Self {
        let listening = listen(sockets, endpoint, buffer_size);
        Self { endpoint, capacity, listening, waiting: VecDeque::new(), signal: Arc::default() }
    }

    /// For after each packet. Returns false if that was a SYN which found no room. It is then not
    /// answered, so the peer tries again.
    #[inline]
    pub fn admit(
        &mut self,
        sockets: &mut SocketSet<'static>,
        buffer_size: usize,
        now: Instant,
    ) -> bool {
        for &(handle, _) in &self.waiting {
            // A peer that has closed soon forgets the connection, and would reset it at a
            // keep-alive. The ACK of its FIN, which has yet to leave, disarms the timer.
            let socket = sockets.get_mut::<tcp::Socket>(handle);
            if socket.state() == tcp::State::CloseWait {
                watch_peer(socket, false);
            }
        }
        let socket = sockets.get::<tcp::Socket>(self.listening);
        if socket.is_listening() {
            return true;
        }
        let ends = |it: &tcp::Socket<'_>| (it.local_endpoint(), it.remote_endpoint());
        let is_repeated = sockets.iter().any(|(handle, other)| {
            let other = tcp::Socket::downcast(other).filter(|_| handle != self.listening);
            other.is_some_and(|other| ends(other) == ends(socket) && !has_ended(other))
        });
        if is_repeated || self.waiting.len() >= self.capacity {
            let socket = sockets.get_mut::<tcp::Socket>(self.listening);
            socket.abort();
            socket.listen(self.endpoint).expect("the socket is closed, and the port is not 0");
            return is_repeated;
        }
        let new = listen(sockets, self.endpoint, buffer_size);
        self.waiting.push_back((mem::replace(&mut self.listening, new), now));
        true
    }

    /// Forgets connections that were reset or never completed. Returns whether one can be accepted.
    pub fn tidy(&mut self, sockets: &mut SocketSet<'static>, now: Instant) -> bool {
        self.waiting.retain(|&(handle, since)| {
            let socket = sockets.get::<tcp::Socket>(handle);
            let is_alive = socket.may_send() || (socket.is_active() && now < since + HANDSHAKE);
            if !is_alive {
                sockets.remove(handle);
            }
            is_alive
        });
        self.first_ready(sockets).is_some()
    }

    fn first_ready(&self, sockets: &SocketSet<'static>) -> Option<usize> {
        self.waiting.iter().position(|&(handle, _)| sockets.get::<tcp::Socket>(handle).may_send())
    }

    pub fn take(&mut self, sockets: &SocketSet<'static>) -> Option<SocketHandle> {
        self.waiting.remove(self.first_ready(sockets)?).map(|(handle, _)| handle)
    }

    /// Every socket, for the end.
    pub fn into_handles(self) -> impl Iterator<Item = SocketHandle> {
        self.waiting.into_iter().map(|(handle, _)| handle).chain([self.listening])
    }
}
