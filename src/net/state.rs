//! The interface, its sockets, and who waits for each.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::Waker;

use ipoib_netstack::{DropReason, Error};
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::{dhcpv4, tcp, udp};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{IpEndpoint, IpListenEndpoint};
use tokio::sync::Notify;

use super::backlog::Backlog;
use super::remains::Remains;
use crate::Interface;
use crate::interface::is_own;

/// smoltcp looks through all sockets for each packet.
const MOST_SOCKETS: usize = 4096;
/// RFC 6335 §6.
const EPHEMERAL: RangeInclusive<u16> = 49152..=65535;
/// smoltcp times out an idle connection too, so it is kept alive well within that.
pub(super) const TIMEOUT: Duration = Duration::from_secs(120);
const KEEP_ALIVE: Duration = Duration::from_secs(30);

/// What is kept beside a connection's socket.
pub(super) struct Stream {
    pub reader: Option<Waker>,
    /// Also the task that waits for the connection.
    pub writer: Option<Waker>,
    pub opened: Instant,
    /// What was unread when both ends had closed. smoltcp would discard it ten seconds later.
    pub remainder: Option<VecDeque<u8>>,
}

#[derive(Default)]
pub(super) struct Signals {
    pub readable: Notify,
    pub writable: Notify,
}

pub(super) struct State {
    pub interface: Interface,
    pub sockets: SocketSet<'static>,
    pub streams: BTreeMap<SocketHandle, Stream>,
    pub backlogs: BTreeMap<SocketAddr, Backlog>,
    pub datagrams: BTreeMap<SocketHandle, Arc<Signals>>,
    pub remains: Remains,
    pub drained: Arc<Notify>,
    pub dhcp: Option<SocketHandle>,
    pub buffer_size: usize,
    pub driver: Option<Waker>,
    pub has_users: bool,
    failure: Option<Error>,
    last_port: u16,
}

pub(super) fn new_tcp_socket(buffer_size: usize) -> tcp::Socket<'static> {
    let buffer = || tcp::SocketBuffer::new(vec![0; buffer_size]);
    let mut socket = tcp::Socket::new(buffer(), buffer());
    watch_peer(&mut socket, true);
    socket
}

pub(super) fn watch_peer(socket: &mut tcp::Socket<'_>, is_watched: bool) {
    socket.set_timeout(is_watched.then_some(TIMEOUT));
    socket.set_keep_alive(is_watched.then_some(KEEP_ALIVE));
}

/// Ends our direction. The socket may go once the peer's has ended, so the last ACK must not wait.
pub(super) fn shut_down(socket: &mut tcp::Socket<'_>) {
    socket.set_ack_delay(None);
    socket.close();
}

pub(super) fn first_of(addresses: impl ToSocketAddrs) -> io::Result<SocketAddr> {
    addresses.to_socket_addrs()?.next().ok_or(ErrorKind::InvalidInput.into())
}

pub(super) fn socket_address(IpEndpoint { addr, port }: IpEndpoint) -> SocketAddr {
    SocketAddr::new(addr.into(), port)
}

pub(super) fn listen_endpoint(address: SocketAddr) -> IpListenEndpoint {
    let addr = Some(address.ip()).filter(|ip| !ip.is_unspecified()).map(Into::into);
    IpListenEndpoint { addr, port: address.port() }
}

/// Whether its last packet has left.
pub(super) fn has_ended(socket: &tcp::Socket<'_>) -> bool {
    socket.remote_endpoint().is_none() || socket.state() == tcp::State::TimeWait
}

impl State {
    pub fn new(interface: Interface, seed: u64) -> Self {
        Self {
            interface,
            sockets: SocketSet::new(Vec::new()),
            streams: BTreeMap::new(),
            backlogs: BTreeMap::new(),
            datagrams: BTreeMap::new(),
            remains: Remains::default(),
            drained: Arc::default(),
            dhcp: None,
            buffer_size: 256 << 10,
            driver: None,
            has_users: true,
            failure: None,
            last_port: seed as u16 | EPHEMERAL.start(),
        }
    }

    pub fn working(&mut self) -> io::Result<&mut Self> {
        match &self.failure {
            Some(error) => Err(error.clone().into()),
            None => Ok(self),
        }
    }

    #[inline]
    pub fn wake_driver(&mut self) {
        self.driver.take().into_iter().for_each(Waker::wake);
    }

    pub fn tcp(&mut self, handle: SocketHandle) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(handle)
    }

    pub fn udp(&mut self, handle: SocketHandle) -> &mut udp::Socket<'static> {
        self.sockets.get_mut(handle)
    }

    pub fn require_room(&self) -> io::Result<()> {
        let count =
            self.streams.len() + self.remains.len() + self.datagrams.len() + self.backlogs.len();
        if count < MOST_SOCKETS {
            return Ok(());
        }
        let cause = format!("there is no room for a socket beside {MOST_SOCKETS}");
        Err(Error::new(crate::ErrorKind::Exhausted, cause, "drop some, or open a second interface")
            .into())
    }

    /// Checks a local address against those that are `taken`, and gives it a port if it has none.
    pub fn claim(
        &mut self,
        wanted: SocketAddr,
        taken: &[IpListenEndpoint],
    ) -> io::Result<SocketAddr> {
        self.require_room()?;
        let addr = listen_endpoint(wanted).addr;
        if addr.is_some_and(|ip| !is_own(ip, self.interface.addresses())) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let overlaps = |other: &&IpListenEndpoint| {
            addr.zip(other.addr).is_none_or(|(one, other)| one == other)
        };
        let is_free = |port| taken.iter().filter(overlaps).all(|other| other.port != port);
        let mut ports = (self.last_port..*EPHEMERAL.end()).map(|port| port + 1).chain(EPHEMERAL);
        let port = match wanted.port() {
            0 => ports.find(|&port| is_free(port)).inspect(|&port| self.last_port = port),
            port => Some(port).filter(|&port| is_free(port)),
        };
        Ok(SocketAddr::new(wanted.ip(), port.ok_or(ErrorKind::AddrInUse)?))
    }

    /// Closes a connection as a kernel would: with a reset if data is left unread.
    pub fn abandon(&mut self, handle: SocketHandle) {
        self.streams.remove(&handle);
        let socket = self.tcp(handle);
        if socket.can_recv() {
            socket.abort()
        } else {
            shut_down(socket)
        }
        let queued = socket.send_queue();
        self.remains.add_stream(handle, queued, self.interface.now());
        self.wake_driver();
    }

    pub fn abandon_udp(&mut self, handle: SocketHandle, has_sent_empty: bool) {
        self.datagrams.remove(&handle);
        self.remains.add_udp(&mut self.sockets, handle, has_sent_empty, self.interface.now());
        self.wake_driver();
    }

    pub fn is_finished(&self) -> bool {
        self.failure.is_some() || (!self.has_users && self.remains.is_gone())
    }

    /// Moves packets, and wakes the tasks that can go on. Returns whether there were any.
    pub fn turn(&mut self) -> bool {
        let Self { interface, sockets, backlogs, buffer_size, .. } = self;
        let (now, mut refused) = (interface.now(), 0);
        let polled = interface.poll_each(sockets, |sockets| {
            for backlog in backlogs.values_mut() {
                refused += usize::from(!backlog.admit(sockets, *buffer_size, now));
            }
        });
        (0..refused).for_each(|_| interface.parts().0.count_drop(DropReason::BacklogFull));
        if let Some(event) = self.dhcp.and_then(|it| sockets.get_mut::<dhcpv4::Socket>(it).poll())
            && let Err(error) = interface.apply_dhcp(&event)
        {
            log::warn!("{error}");
        }
        if let Err(error) = polled {
            self.fail(error);
        }
        if !self.remains.is_gone() {
            self.remains.tend(&mut self.interface, &mut self.sockets, now);
            self.drained.notify_waiters();
        }
        self.wake_tasks(now)
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.wake_tasks(self.interface.now());
        self.drained.notify_waiters();
    }

    fn wake_tasks(&mut self, now: Instant) -> bool {
        let (has_failed, mut has_woken) = (self.failure.is_some(), false);
        for (&handle, Stream { reader, writer, opened, remainder }) in &mut self.streams {
            let socket = self.sockets.get_mut::<tcp::Socket>(handle);
            let is_opening =
                matches!(socket.state(), tcp::State::SynSent | tcp::State::SynReceived);
            // smoltcp's own timeout needs carrier.
            let is_overdue = is_opening && now >= *opened + TIMEOUT;
            if is_overdue {
                socket.abort();
            } else if socket.state() == tcp::State::TimeWait && remainder.is_none() {
                let mut unread = vec![0; socket.recv_queue()];
                // It fails if there is nothing to read.
                let _ = socket.recv_slice(&mut unread);
                *remainder = Some(unread.into());
            }
            let is_opening = is_opening && !is_overdue;
            let can_read = socket.can_recv() || !socket.may_recv();
            let can_write = socket.can_send() || !socket.may_send();
            for (waker, is_ready) in [(reader, can_read), (writer, can_write)] {
                if let Some(waker) = waker.take_if(|_| has_failed || (is_ready && !is_opening)) {
                    waker.wake();
                    has_woken = true;
                }
            }
        }
        for backlog in self.backlogs.values_mut() {
            if backlog.tidy(&mut self.sockets, now) || has_failed {
                backlog.signal.notify_waiters();
            }
        }
        for (&handle, signals) in &self.datagrams {
            let socket = self.sockets.get::<udp::Socket>(handle);
            if socket.can_recv() || has_failed {
                signals.readable.notify_waiters();
            }
            // An empty buffer has room for any datagram.
            if (socket.send_queue() == 0 && socket.can_send()) || has_failed {
                signals.writable.notify_waiters();
            }
        }
        has_woken
    }
}
