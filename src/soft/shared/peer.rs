//! One connection to another port, and the sending of packets on it.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use ipoib_netstack::internal::wire::datagram::Envelope;

use super::connection;
use super::directory::Identity;
use super::patience::Patience;
use super::ring::Rings;
use crate::soft::counters::Counters;

/// After this long without a write, a ring restarts at its beginning, to keep few pages resident.
const QUIET: Duration = Duration::from_millis(5);

/// One go through the posted sends.
pub(super) struct Pass {
    pub(super) number: u64,
    pub(super) now: Instant,
    pub(super) has_several_peers: bool,
}

pub(super) struct Peer {
    pub(super) identity: Identity,
    pub(super) rings: Rings,
    /// `None` once the other end has gone.
    pub(super) socket: Option<OwnedFd>,
    /// Whether packets for its LID use this connection, and not another to the same user.
    pub(super) is_current: bool,
    patience: Patience,
    /// The last pass in which a send had to wait for its ring.
    blocked_pass: u64,
    last_written: Instant,
}

impl Peer {
    pub(super) fn new(identity: Identity, rings: Rings, socket: OwnedFd, now: Instant) -> Self {
        Self {
            identity,
            rings,
            socket: Some(socket),
            is_current: false,
            patience: Patience::new(),
            blocked_pass: 0,
            last_written: now,
        }
    }

    #[inline(always)]
    pub(super) fn must_wait(&mut self, pass: &Pass) -> bool {
        (self.patience.is_ring_full() || !self.rings.has_room()) && self.waits_for_room(pass)
    }

    #[cold]
    fn waits_for_room(&mut self, pass: &Pass) -> bool {
        if self.blocked_pass == pass.number {
            return true;
        }
        if self.rings.has_room() {
            self.patience.found_room(pass.now);
        } else if self.patience.found_full(pass.now, self.rings.position(), pass.has_several_peers)
        {
            self.blocked_pass = pass.number;
        }
        self.blocked_pass == pass.number
    }

    /// When the sends that had to wait in this pass will be dropped, if there were any.
    pub(super) fn deadline(&self, pass: &Pass) -> Option<Instant> {
        self.patience.deadline().filter(|_| self.blocked_pass == pass.number)
    }

    #[inline(always)]
    pub(super) fn carry(
        &mut self,
        envelope: &Envelope,
        payload: &[u8],
        pass: &Pass,
        counters: &mut Counters,
    ) {
        if self.patience.is_ring_full() {
            return self.count_drop(counters);
        }
        if !self.rings.has_unpublished()
            && pass.now - std::mem::replace(&mut self.last_written, pass.now) > QUIET
        {
            self.rings.rewind();
        }
        self.rings.write(envelope, payload);
    }

    /// Writes as many as fit with no wait, behind one that was just carried.
    #[inline(always)]
    pub(super) fn carry_more<'a>(
        &mut self,
        envelope: &Envelope,
        mut next: impl FnMut() -> Option<&'a [u8]>,
    ) -> usize {
        let (envelope, mut count) = (Envelope { grh: None, ..*envelope }, 0);
        while !self.patience.is_ring_full()
            && let Some(payload) = next()
            && self.rings.has_room()
        {
            self.rings.write(&envelope, payload);
            count += 1;
        }
        count
    }

    #[cold]
    fn count_drop(&self, counters: &mut Counters) {
        if counters.drop_peer_stalled == 0 {
            let guid = self.identity.guid;
            log::warn!(
                "the software port {guid} reads too slowly, so packets for it are dropped; see whether its process is stopped or short of processor time"
            );
        }
        counters.drop_peer_stalled += 1;
    }

    pub(super) fn wake(&self, counters: &mut Counters) {
        counters.doorbells += 1;
        self.socket.iter().for_each(connection::ring_doorbell);
    }
}
