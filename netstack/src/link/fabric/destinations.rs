//! Destinations: the path to each GID, a peer's or a group's, and the packets parked until the
//! subnet administrator has given it.

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use core::ops::Index;

use smoltcp::time::{Duration, Instant};

use super::parking::{Datagram, Loss, Parked, Parking};
use super::resolution::PathState;
use super::sa::{self, Priority, Question, REFUSALS_TOLERATED, Request};
use crate::adapter::{Adapter, Path};
use crate::dma::pool::{Sending, Slot};
use crate::link::ids::{DestinationId, DestinationTag, PartitionId};
use crate::link::once::Once;
use crate::link::table::{Cursor, Keyed, Table};
use crate::link::time::{Jitter, earliest};
use crate::link::transport::{Context, HandleId};
use crate::report::Resolution;
use crate::wire::datagram::Envelope;
use crate::wire::mad::Status;
use crate::{Config, DropReason, Gid, Lid, LinkAddress, PKey};

/// Long enough for two lost requests.
const PARKING_TIME: Duration = Duration::from_secs(4);
/// Enough for the fragments of the largest IP packet.
const PARKED_A_DESTINATION: usize = 64;
const LONGEST_PATH_RETRY: Duration = Duration::from_secs(4);
const LONGEST_WAIT: Duration = Duration::from_secs(4);

pub struct Destination {
    pub partition: PartitionId,
    pub gid: Gid,
    pub state: PathState,
    /// Made for the first send along the present path.
    pub handle: Option<HandleId>,
    /// The peers at this GID, or its group. The destination goes with the last.
    users: u32,
    pub parked: u16,
    /// Whether the client has a request for it, queued or sent.
    pub is_asking: bool,
    /// How many requests in a row have timed out, and how many were refused.
    pub timeouts: u8,
    pub refusals: u8,
    /// No packet starts a request before this.
    quiet_until: Instant,
}

impl Destination {
    fn new(partition: PartitionId, gid: Gid, users: u32, now: Instant) -> Self {
        Self {
            partition,
            gid,
            state: PathState::Unknown,
            handle: None,
            users,
            parked: 0,
            is_asking: false,
            timeouts: 0,
            refusals: 0,
            quiet_until: now,
        }
    }

    pub fn resolution(&self) -> Resolution {
        self.state.report(self.is_asking)
    }

    /// Whether it is a group that is not known to exist.
    pub fn is_guess(&self) -> bool {
        self.gid.is_multicast() && self.state.path().is_none()
    }

    /// Why packets are dropped, if the subnet administrator has refused.
    pub fn drop_reason(&self) -> Option<DropReason> {
        match self.state {
            PathState::Refused(_) if !self.gid.is_multicast() => Some(DropReason::NoPath),
            PathState::Refused(Resolution::NoListener) => Some(DropReason::NoListener),
            PathState::Refused(_) => Some(DropReason::JoinFailed),
            _ => None,
        }
    }
}

impl Keyed for Destination {
    type Key = (PartitionId, Gid);

    fn key(&self) -> Self::Key {
        (self.partition, self.gid)
    }
}

pub struct Destinations {
    table: Table<Destination, DestinationTag>,
    /// Each parked packet holds its queue pair open.
    parking: Parking,
    /// Those since the last poll, for the stations' and the peers' own counts.
    losses: VecDeque<Loss>,
    is_parking_full: Once,
    /// By partition, for the observer.
    pkeys: Box<[PKey]>,
    sa: sa::Client,
    jitter: Jitter,
}

impl Index<DestinationId> for Destinations {
    type Output = Destination;

    fn index(&self, id: DestinationId) -> &Destination {
        &self.table[id]
    }
}

impl Destinations {
    pub fn new(capacity: usize, config: &Config, seed: u64, now: Instant) -> Self {
        Self {
            table: Table::new(capacity, seed),
            parking: Parking::new(config),
            losses: VecDeque::with_capacity(config.send_slots),
            is_parking_full: Once::default(),
            pkeys: alloc::vec![PKey::DEFAULT; config.partitions()].into(),
            sa: sa::Client::new(capacity, capacity - config.max_peers, seed, now),
            jitter: Jitter::new(seed),
        }
    }

    pub fn find(&self, partition: PartitionId, gid: Gid) -> Option<DestinationId> {
        self.table.find((partition, gid))
    }

    /// Finds a destination or adds it. It stays until [`Self::release`].
    pub fn acquire(
        &mut self,
        partition: PartitionId,
        gid: Gid,
        now: Instant,
    ) -> Option<DestinationId> {
        let known = self.find(partition, gid);
        let id = known.or_else(|| self.table.insert(Destination::new(partition, gid, 0, now)))?;
        self.table[id].users += 1;
        Some(id)
    }

    pub fn release(&mut self, cx: &mut Context<impl Adapter>, id: DestinationId) {
        self.table[id].users -= 1;
        if self.table[id].users == 0 {
            self.sa.forget(id, self.table[id].is_asking);
            self.end_parking(cx, id, Some(DropReason::ParkingFull));
            self.set_state(cx, id, PathState::Unknown);
            self.table.remove(id);
        }
    }

    pub fn set_refusals(&mut self, id: DestinationId, refusals: u8) {
        self.table[id].refusals = refusals;
    }

    pub fn set_pkey(&mut self, partition: PartitionId, pkey: PKey) {
        self.pkeys[partition.index()] = pkey;
    }

    pub fn sa(&self) -> &sa::Client {
        &self.sa
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        earliest([self.sa.deadline(now), self.parking.deadline()])
    }

    /// Every transition passes through here, which keeps the address handle in step with the path.
    pub fn set_state(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: DestinationId,
        state: PathState,
    ) {
        let destination = &mut self.table[id];
        let has_moved = core::mem::replace(&mut destination.state, state).path() != state.path();
        match destination.handle {
            Some(handle) if has_moved => {
                destination.handle = None;
                cx.transport.disown_handle(handle);
            }
            Some(handle) => cx.transport.set_current(handle, state.is_confirmed()),
            None => {}
        }
    }

    #[inline(never)]
    pub fn send_or_park(
        &mut self,
        cx: &mut Context<impl Adapter>,
        datagram: Datagram,
    ) -> Result<(), DropReason> {
        let id = datagram.to.destination;
        let destination @ Destination { state, quiet_until, .. } = &self.table[id];
        let may_ask = !state.is_confirmed() && cx.now >= *quiet_until;
        if state.is_usable() {
            if may_ask {
                self.ask(id, Priority::Paced);
            }
            return self.send_now(cx, datagram);
        }
        let share = PARKED_A_DESTINATION.min(self.parking.space().div_ceil(2));
        let (refusal, is_guess) = (destination.drop_reason(), destination.is_guess());
        // A packet that cannot wait starts no request, so a flood queues no more than it can park.
        if (refusal.is_some() && !destination.is_asking && !may_ask)
            || usize::from(destination.parked) >= share
            || !(self.parking.has_room(is_guess) || self.make_room(cx, &datagram, is_guess))
        {
            cx.transport.send_pool_mut().release(datagram.slot);
            return Err(refusal.unwrap_or(DropReason::ParkingFull));
        }
        self.table[id].parked += 1;
        cx.transport.hold_queue(datagram.queue);
        self.parking.push(Parked { datagram, deadline: cx.now + PARKING_TIME, is_guess });
        if may_ask {
            self.ask_for_parked(id);
        }
        Ok(())
    }

    fn make_room(
        &mut self,
        cx: &mut Context<impl Adapter>,
        new: &Datagram,
        is_guess: bool,
    ) -> bool {
        if self.is_parking_full.is_first() {
            log::warn!(
                "too many packets wait for the subnet administrator, so the station with most loses some; \
                 look for one that sweeps addresses or groups"
            );
        }
        let Some(victim) = self.parking.evict_for(new.queue, is_guess) else { return false };
        self.unpark(cx, victim, Some(DropReason::ParkingFull));
        true
    }

    pub fn ask_for_parked(&mut self, id: DestinationId) {
        self.ask(id, if self.table[id].is_guess() { Priority::Guess } else { Priority::Urgent });
    }

    /// Whether a packet for a group that is not known to exist would wait long, or find no room.
    pub fn is_swept(&self) -> bool {
        !self.parking.has_room(true) || self.sa.has_backlog()
    }

    fn send_now(
        &mut self,
        cx: &mut Context<impl Adapter>,
        datagram: Datagram,
    ) -> Result<(), DropReason> {
        let id = datagram.to.destination;
        let Some(handle) = self.table[id].handle.or_else(|| self.create_handle(cx, id)) else {
            cx.transport.send_pool_mut().release(datagram.slot);
            return Err(DropReason::NoAddressHandle);
        };
        self.stage(cx, datagram, handle);
        Ok(())
    }

    fn create_handle(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: DestinationId,
    ) -> Option<HandleId> {
        let (path, transport) = (self[id].state.path()?, &mut cx.transport);
        let handle = transport.create_handle(&path).ok().or_else(|| {
            // The adapter has run out, so a destination with nothing in flight gives up its own.
            let victim =
                self.table.victim(|it| it.handle.is_some_and(|id| transport.is_idle(id)))?;
            transport.disown_handle(self.table[victim].handle.take()?);
            transport.create_handle(&path).ok()
        })?;
        transport.set_current(handle, self.table[id].state.is_confirmed());
        self.table[id].handle = Some(handle);
        Some(handle)
    }

    #[inline(always)]
    pub fn stage(&self, cx: &mut Context<impl Adapter>, datagram: Datagram, handle: HandleId) {
        let Datagram { slot, bytes, queue, to } = datagram;
        if cx.transport.is_observed() {
            let Destination { partition, state, .. } = self[to.destination];
            let envelope = cx.transport.envelope(queue, state.path().unwrap_or_default(), to.qpn);
            let envelope = Envelope { pkey: self.pkeys[partition.index()], ..envelope };
            cx.transport.observe(&envelope, |pool, _| &pool.bytes(&slot)[bytes.clone()]);
        }
        cx.transport.stage(slot, bytes, (queue, handle, to.qpn));
    }

    /// Takes a destination's packets out of parking, in order: to drop them for a reason, or else
    /// to send them.
    fn end_parking(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: DestinationId,
        drop: Option<DropReason>,
    ) {
        let mut position = 0;
        while self.table[id].parked > 0 {
            let is_meant = |parked: &Parked| parked.datagram.to.destination == id;
            let Some(offset) = self.parking.iter().skip(position).position(is_meant) else { break };
            position += offset;
            let Some(Parked { datagram, .. }) = self.parking.take(position) else { break };
            self.unpark(cx, datagram, drop);
        }
    }

    fn unpark(
        &mut self,
        cx: &mut Context<impl Adapter>,
        datagram: Datagram,
        drop: Option<DropReason>,
    ) {
        let Datagram { queue, to, .. } = datagram;
        self.table[to.destination].parked -= 1;
        let outcome = match drop {
            Some(reason) => {
                cx.transport.send_pool_mut().release(datagram.slot);
                Err(reason)
            }
            None => self.send_now(cx, datagram),
        };
        if let Err(reason) = outcome {
            cx.counters.count_drop(reason);
            let Destination { partition, gid, .. } = self.table[to.destination];
            let (from, to) = (cx.transport.qpn(queue), LinkAddress::new(to.qpn, gid));
            if self.losses.len() < self.losses.capacity() {
                self.losses.push_back(Loss { from, partition, to, reason });
            }
        }
        cx.transport.release_queue(queue);
    }

    #[inline]
    pub fn take_loss(&mut self) -> Option<Loss> {
        self.losses.pop_front()
    }

    #[inline]
    pub fn expire_parked(&mut self, cx: &mut Context<impl Adapter>) {
        while self.parking.deadline().is_some_and(|deadline| deadline <= cx.now) {
            let Some(Parked { datagram, .. }) = self.parking.take(0) else { break };
            self.unpark(cx, datagram, Some(DropReason::SaTimeout));
        }
    }

    pub fn parked_slots(&self) -> impl ExactSizeIterator<Item = &Slot<Sending>> {
        self.parking.iter().map(|parked| &parked.datagram.slot)
    }

    /// Queues a request for a destination, unless it has one.
    pub fn ask(&mut self, id: DestinationId, priority: Priority) {
        if !core::mem::replace(&mut self.table[id].is_asking, true) {
            self.sa.enqueue(id, priority);
        }
    }

    #[inline]
    pub fn next_to_ask(&mut self, now: Instant) -> Option<DestinationId> {
        self.sa.next(now)
    }

    /// The request whose turn has come is no longer wanted.
    pub fn skip_request(&mut self, id: DestinationId) {
        self.table[id].is_asking = false;
    }

    /// Returns the transaction id to send.
    pub fn begin_request(&mut self, id: DestinationId, question: Question, now: Instant) -> u32 {
        // The wait doubles as the backoff, so a slow administrator gets more time too.
        let wait = self.jitter.backoff(self.table[id].timeouts, LONGEST_WAIT);
        self.sa.begin(id, question, now + wait)
    }

    pub fn answered(&mut self, cx: &mut Context<impl Adapter>, request: &Request) {
        self.sa.answered(request, self.table[request.destination].is_asking);
        self.end_request(cx, request.destination, 0);
    }

    /// Ends one request that is overdue. What waited for it leaves along the old path, if any.
    #[inline]
    pub fn take_expired(&mut self, cx: &mut Context<impl Adapter>) -> Option<Request> {
        let request = self.sa.take_expired(cx.now)?;
        let id = request.destination;
        self.end_request(cx, id, self.table[id].timeouts.saturating_add(1));
        if self.table[id].state.is_usable() {
            self.end_parking(cx, id, None);
        }
        Some(request)
    }

    fn end_request(&mut self, cx: &mut Context<impl Adapter>, id: DestinationId, timeouts: u8) {
        (self.table[id].is_asking, self.table[id].timeouts) = (false, timeouts);
        self.set_state(cx, id, self.table[id].state.request_ended());
    }

    pub fn confirm(&mut self, cx: &mut Context<impl Adapter>, id: DestinationId, path: Path) {
        self.set_state(cx, id, PathState::Confirmed(path));
        (self.table[id].refusals, self.table[id].quiet_until) = (0, cx.now);
        self.end_parking(cx, id, None);
    }

    /// A path that works is given up only after several refusals.
    pub fn path_refused(
        &mut self,
        cx: &mut Context<impl Adapter>,
        id: DestinationId,
        status: Status,
    ) {
        self.back_off(id, LONGEST_PATH_RETRY, cx.now);
        if self[id].state.path().is_none() || self[id].refusals > REFUSALS_TOLERATED {
            let is_missing = status == Status::NO_RECORDS;
            let why = if is_missing { Resolution::NoPath } else { Resolution::Refused(status.0) };
            self.refuse(cx, id, why);
        }
    }

    /// Takes a destination's path away, and drops what was waiting for it.
    pub fn refuse(&mut self, cx: &mut Context<impl Adapter>, id: DestinationId, why: Resolution) {
        self.set_state(cx, id, PathState::Refused(why));
        self.end_parking(cx, id, self.table[id].drop_reason());
    }

    /// Counts a refusal, and returns when to ask again.
    pub fn back_off(&mut self, id: DestinationId, longest: Duration, now: Instant) -> Instant {
        let destination = &mut self.table[id];
        destination.quiet_until = now + self.jitter.backoff(destination.refusals, longest);
        destination.refusals = destination.refusals.saturating_add(1);
        destination.quiet_until
    }

    /// Makes the next packet ask again. With `hold` it also waits, if an answer is likely to come.
    pub fn doubt(&mut self, cx: &mut Context<impl Adapter>, id: DestinationId, hold: bool) {
        let Destination { state, is_asking, .. } = self.table[id];
        let hold = hold && !is_asking && !self.sa.is_silent();
        self.set_state(cx, id, if hold { state.held() } else { state.doubted() });
    }

    /// The subnet manager may have moved any path, and has forgotten what it was asked.
    pub fn doubt_all(&mut self, cx: &mut Context<impl Adapter>) {
        self.sa.repeat();
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.table, |_| true) {
            self.doubt(cx, id, false);
            self.table[id].quiet_until = cx.now;
        }
    }

    /// A peer's own ARP or ND packet shows where it is now, sooner than the administrator could.
    pub fn heard_from(&mut self, cx: &mut Context<impl Adapter>, id: DestinationId, lid: Lid) {
        if let Some(moved) = self.table[id].state.heard_from(lid) {
            self.set_state(cx, id, moved);
            self.table[id].quiet_until = cx.now;
        }
    }

    /// Makes a partition's destinations as they were before the first request.
    pub fn reset(&mut self, cx: &mut Context<impl Adapter>, partition: PartitionId) {
        self.sa.cancel(|id| self.table[id].partition == partition);
        let mut all = Cursor::default();
        while let Some(id) = all.next(&self.table, |other| other.partition == partition) {
            self.end_parking(cx, id, Some(DropReason::LinkDown));
            self.set_state(cx, id, PathState::Unknown);
            let Destination { gid, users, .. } = self.table[id];
            self.table[id] = Destination::new(partition, gid, users, cx.now);
        }
    }

    /// Checks the count of parked packets, and returns how many address handles are owned here.
    pub fn audit(&self) -> Result<usize, &'static str> {
        let parked: usize = self.table.values().map(|each| usize::from(each.parked)).sum();
        let handles = self.table.values().filter(|each| each.handle.is_some()).count();
        (parked == self.parking.iter().len())
            .then_some(handles)
            .ok_or("parked packets are miscounted")
    }
}
