//! What dropped sockets have yet to send. A kernel would do this for them.

use std::mem;

use ipoib_netstack::{DropReason, LinkState};
use smoltcp::iface::{SocketHandle, SocketSet};
use smoltcp::socket::{tcp, udp};
use smoltcp::time::{Duration, Instant};

use super::state::{TIMEOUT, has_ended};
use crate::Interface;

/// For the peer of a dropped stream to close its own end, as on Linux.
const LINGER: Duration = Duration::from_secs(60);
/// A packet that nothing shows any longer has left by then, or has been dropped.
const PACKET_TIME: Duration = Duration::from_secs(5);

/// A connection whose stream was dropped.
struct Orphan {
    handle: SocketHandle,
    /// From when it has nothing left to send.
    deadline: Option<Instant>,
    /// The bytes that it has yet to deliver, and since when they have been so many.
    backlog: (usize, Instant),
}

#[derive(Default)]
pub(super) struct Remains {
    orphans: Vec<Orphan>,
    /// UDP sockets that have yet to send what they had queued. Each stays at least until its time.
    leavers: Vec<(SocketHandle, Instant)>,
    /// The link may still hold a socket's last packet: until it holds none, or else until this time.
    settles_by: Option<Instant>,
}

impl Remains {
    /// How many sockets.
    pub fn len(&self) -> usize {
        self.orphans.len() + self.leavers.len()
    }

    pub fn is_settling(&self) -> bool {
        self.settles_by.is_some()
    }

    pub fn is_drained(&self) -> bool {
        let has_delivered = |orphan: &Orphan| orphan.deadline.is_some();
        self.leavers.is_empty() && !self.is_settling() && self.orphans.iter().all(has_delivered)
    }

    #[inline]
    pub fn is_gone(&self) -> bool {
        self.len() == 0 && !self.is_settling()
    }

    pub fn add_stream(&mut self, handle: SocketHandle, queued: usize, now: Instant) {
        self.orphans.push(Orphan { handle, deadline: None, backlog: (queued, now) });
    }

    /// An empty datagram does not show in its socket's queue.
    pub fn add_udp(
        &mut self,
        sockets: &mut SocketSet<'_>,
        handle: SocketHandle,
        has_sent_empty: bool,
        now: Instant,
    ) {
        if has_sent_empty || sockets.get::<udp::Socket>(handle).send_queue() > 0 {
            self.leavers.push((handle, if has_sent_empty { now + PACKET_TIME } else { now }));
        } else {
            sockets.remove(handle);
            self.settles_by = Some(now + PACKET_TIME);
        }
    }

    /// Moves a new UDP socket before the dropped ones, which may have its port, since smoltcp gives
    /// a datagram to the first that matches. Returns its new handle.
    pub fn put_first(&mut self, sockets: &mut SocketSet<'_>, new: SocketHandle) -> SocketHandle {
        let earlier = self.leavers.iter_mut().map(|(handle, _)| handle).filter(|it| **it < new);
        let Some(first) = earlier.min() else { return new };
        let mut both = sockets.iter_mut().filter(|(handle, _)| [*first, new].contains(handle));
        if let (Some((_, one)), Some((_, other))) = (both.next(), both.next()) {
            mem::swap(one, other);
        }
        mem::replace(first, new)
    }

    /// For after each poll.
    pub fn tend(&mut self, interface: &mut Interface, sockets: &mut SocketSet<'_>, now: Instant) {
        let before = self.len();
        // While the link is down they would keep their ports for ever.
        let is_up = !matches!(interface.state(), LinkState::Down(why) if !why.is_transient());
        self.leavers.retain(|&(handle, earliest)| {
            let has_queued = sockets.get::<udp::Socket>(handle).send_queue() > 0;
            if is_up && (has_queued || now < earliest) {
                return true;
            } else if has_queued {
                interface.parts().0.count_drop(DropReason::LinkDown);
            }
            sockets.remove(handle);
            false
        });
        self.orphans.retain_mut(|orphan| orphan.tend(sockets, now));
        if self.len() < before {
            self.settles_by = Some(now + PACKET_TIME);
        }
        let pool = interface.link().filter(|_| is_up).map(|link| link.pools().send);
        let holds_packets = pool.is_some_and(|pool| pool.free < pool.slots);
        self.settles_by.take_if(|deadline| !holds_packets || *deadline <= now);
    }
}

impl Orphan {
    /// Returns whether its socket is still there.
    fn tend(&mut self, sockets: &mut SocketSet<'_>, now: Instant) -> bool {
        let socket = sockets.get_mut::<tcp::Socket>(self.handle);
        if has_ended(socket) || self.deadline.is_some_and(|deadline| deadline <= now) {
            sockets.remove(self.handle);
            return false;
        }
        if socket.send_queue() != self.backlog.0 {
            self.backlog = (socket.send_queue(), now);
        }
        // smoltcp's own timeout needs carrier, and a peer with a closed window keeps it off.
        if socket.can_recv() || now >= self.backlog.1 + TIMEOUT {
            socket.abort();
        }
        if matches!(socket.state(), tcp::State::FinWait2 | tcp::State::Closed) {
            self.deadline.get_or_insert(now + LINGER);
        }
        true
    }
}
