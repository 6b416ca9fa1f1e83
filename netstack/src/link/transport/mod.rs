//! The transport: the adapter with its pools, queue pairs and address handles, and the sends in
//! flight. It knows nothing of IP or of the subnet administrator.

mod completions;
mod queues;
mod watchdog;

use alloc::boxed::Box;
use core::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::ids::StationId;
use super::table::{Id, Keyed, Slab, Table};
use super::time::{Timer, earliest};
use crate::adapter::{Adapter, AddressHandle, Event, MAD_LEN, Management, Path, PortInfo};
use crate::adapter::{Received, WorkError};
use crate::dma::engine::{Addressing, BATCH, Dma};
use crate::dma::loan::{Pledge, PoolsId};
use crate::dma::pool::{Pool, Receiving, Sending, Slot};
use crate::report::WorkFailure;
use crate::wire::datagram::{Envelope, Grh};
use crate::{Config, Counters, Error, Gid, Lid, PKey, QKey, Qpn};

/// How many seconds a send may stay with the adapter. Linux's driver waits as long.
pub const SEND_PATIENCE: u8 = 10;
/// The most receive slots kept back for frames that the link writes itself.
const RESERVE: usize = 8;
/// No wake-up says that the adapter has read a request, so one that waits is tried this often.
const MAD_RETRY: Duration = Duration::from_millis(1);

/// Sees every datagram and MAD, in both directions.
pub type Observer = Box<dyn FnMut(&Envelope, &[u8]) + Send>;
pub type QueueId = Id<Queue>;
pub type HandleId = Id<Handle>;

/// What the parts above the transport are lent with each call.
pub struct Context<A> {
    pub transport: Transport<A>,
    pub counters: Counters,
    pub now: Instant,
}

/// A queue pair.
pub struct Queue {
    qpn: Qpn,
    qkey: QKey,
    /// `None` for the probe's, and for one that is waiting to be closed.
    station: Option<StationId>,
    /// Its owner, and each packet that is parked or in flight. It closes with the last.
    users: u32,
    is_stopped: bool,
}

impl Keyed for Queue {
    type Key = Qpn;

    fn key(&self) -> Qpn {
        self.qpn
    }
}

/// An address handle.
pub struct Handle {
    address: AddressHandle,
    /// Its owner, and each send in flight. It is destroyed with the last.
    users: u32,
    /// Whether its path is still confirmed. Peers cache the handle's id, and check only this.
    is_current: bool,
}

/// What a send keeps alive until it completes.
#[derive(Clone, Copy)]
struct InFlight {
    queue: QueueId,
    handle: HandleId,
    len: u32,
    /// How many of the watchdog's ticks have found it with the adapter.
    age: u8,
}

/// A completed work request. Only a received datagram's slot is not yet back in its pool.
pub enum Finished {
    Sent { handle: HandleId, len: u32 },
    Received(Slot<Receiving>, Received),
    SendFailed { handle: HandleId, slot: usize, error: WorkError },
    ReceiveFailed { slot: usize, error: WorkError },
}

/// How far an attempt to restart the stopped queue pairs came.
pub enum Restart {
    /// Some sends have yet to complete.
    Waiting,
    Done,
    /// This station's queue pair does not restart. The caller replaces it and tries again.
    Broken(StationId),
}

pub struct Transport<A> {
    dma: Dma<A>,
    port: PortInfo,
    queues: Table<Queue>,
    handles: Slab<Handle>,
    /// By send slot.
    in_flight: Box<[Option<InFlight>]>,
    /// Whether some queue pair awaits a restart. Nothing is posted meanwhile.
    is_stalled: bool,
    watchdog: Timer,
    first_failure: Option<WorkFailure>,
    observer: Option<Observer>,
}

impl<A: Adapter> Transport<A> {
    /// Reads the port and registers the pools. Others will own up to `handles` address handles.
    pub fn new(mut adapter: A, config: &Config, handles: usize) -> Result<Self, Error> {
        let (port, sends) = (adapter.port()?, config.send_slots);
        // A queue or handle that has lost its owner lives on for the sends that name it, and the
        // probe has one of each.
        let spare = sends + 1;
        Ok(Self {
            dma: Dma::new(adapter, sends as u16, config.receive_slots as u16, config.max_mtu)?,
            port,
            queues: Table::new(config.station_capacity() + spare, config.seed_for(&port)),
            handles: Slab::new(handles + spare),
            in_flight: alloc::vec![None; sends].into(),
            is_stalled: false,
            watchdog: Timer::default(),
            first_failure: None,
            observer: None,
        })
    }

    pub fn adapter(&self) -> &A {
        self.dma.adapter()
    }

    /// The port as it was last read.
    pub fn port(&self) -> &PortInfo {
        &self.port
    }

    pub fn read_port(&mut self) -> Result<PortInfo, Error> {
        self.port = self.dma.control().port()?;
        Ok(self.port)
    }

    pub fn read_pkey(&mut self, index: u16) -> Result<PKey, Error> {
        self.dma.control().pkey(index)
    }

    pub fn poll_event(&mut self) -> Option<Event> {
        self.dma.control().poll_event()
    }

    pub fn arm(&mut self) {
        self.dma.control().arm();
    }

    pub fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error> {
        self.dma.control().attach(queue, group, lid)
    }

    pub fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid) {
        self.dma.control().detach(queue, group, lid);
    }

    pub fn has_cache(&mut self) -> bool {
        self.dma.has_cache()
    }

    pub fn pools_id(&self) -> PoolsId {
        self.dma.pools_id()
    }

    /// Whether `pledge` is for these pools.
    pub fn is_pledged(&self, pledge: &Pledge) -> bool {
        self.dma.is_pledged(pledge)
    }

    pub fn send_pool(&self) -> &Pool<Sending> {
        &self.dma.send
    }

    pub fn receive_pool(&self) -> &Pool<Receiving> {
        &self.dma.receive
    }

    /// The send pool and the receive pool.
    pub fn pools_mut(&mut self) -> (&mut Pool<Sending>, &mut Pool<Receiving>) {
        (&mut self.dma.send, &mut self.dma.receive)
    }

    pub fn send_pool_mut(&mut self) -> &mut Pool<Sending> {
        &mut self.dma.send
    }

    pub fn receive_pool_mut(&mut self) -> &mut Pool<Receiving> {
        &mut self.dma.receive
    }

    /// Staged or posted.
    pub fn unfinished_sends(&self) -> usize {
        self.dma.staged_sends() + self.dma.posted_sends()
    }

    pub fn posted_sends(&self) -> usize {
        self.dma.posted_sends()
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        // Staged sends behind posted ones wait for a completion, not for the clock.
        let sends = match (self.dma.staged_sends(), self.dma.posted_sends()) {
            (0, 0) => None,
            (_, 0) => Some(now),
            _ => self.watchdog.due(),
        };
        earliest([sends, self.dma.mads.has_waiting().then(|| now + MAD_RETRY)])
    }

    /// Makes a work request of a slot's `bytes`, for the next post.
    #[inline(always)]
    pub fn stage(
        &mut self,
        slot: Slot<Sending>,
        bytes: Range<usize>,
        (queue, handle, remote_qpn): (QueueId, HandleId, Qpn),
    ) {
        let to =
            self.keep_alive(&slot, InFlight { queue, handle, len: bytes.len() as u32, age: 0 });
        self.dma.stage_send(slot, bytes, Addressing { remote_qpn, ..to });
    }

    /// Keeps a send's queue pair and handle alive until it completes. Returns addressing in which
    /// the remote queue pair is the sending one; for any other, the caller replaces that.
    #[inline(always)]
    fn keep_alive(&mut self, slot: &Slot<Sending>, send: InFlight) -> Addressing {
        self.in_flight[slot.index()] = Some(send);
        let (queue, handle) = (&mut self.queues[send.queue], &mut self.handles[send.handle]);
        queue.users += 1;
        handle.users += 1;
        let (qpn, remote_qkey) = (queue.qpn, queue.qkey);
        Addressing { queue: qpn, address: handle.address, remote_qpn: qpn, remote_qkey }
    }

    pub fn post_sends(&mut self) {
        self.dma.post_sends();
    }

    /// Whether a whole batch of sends is staged, and can be posted.
    #[inline(always)]
    pub fn has_full_batch(&self) -> bool {
        self.dma.staged_sends() >= BATCH && !self.is_stalled
    }

    /// Posts the free receive slots but a few, if a queue pair is open.
    #[inline]
    pub fn post_receives(&mut self) {
        if self.queues.len() > 0 {
            self.dma.replenish(self.receive_reserve());
        }
    }

    #[inline]
    fn receive_reserve(&self) -> usize {
        RESERVE.min(self.dma.receive.slots().div_ceil(8))
    }

    /// How many receives are posted while no frame waits.
    pub fn receive_depth(&self) -> usize {
        self.dma.receive.slots() - self.receive_reserve()
    }

    /// Fills the free ones of at most [`BATCH`] receive slots with `byte`, and posts them.
    pub fn post_filled_receives(&mut self, slots: impl Iterator<Item = usize>, byte: u8) {
        for index in slots {
            if let Some(slot) = self.dma.receive.take_at(index) {
                self.dma.receive.bytes_mut(&slot).fill(byte);
                self.dma.stage_receive(slot);
            }
        }
        self.dma.post_receives();
    }

    pub fn set_observer(&mut self, observer: Option<Observer>) {
        self.observer = observer;
    }

    pub fn is_observed(&self) -> bool {
        self.observer.is_some()
    }

    /// The headers of a datagram from `queue`, but for the P_Key.
    #[cold]
    pub fn envelope(&self, queue: QueueId, path: Path, destination_qpn: Qpn) -> Envelope {
        Envelope {
            source_lid: self.port.lid,
            source_qpn: self.queues[queue].qpn,
            destination_lid: path.lid,
            destination_qpn,
            service_level: path.service_level,
            pkey: PKey::DEFAULT,
            qkey: self.queues[queue].qkey,
            grh: path.is_global.then_some(Grh { source: self.port.gid, route: path.route }),
        }
    }

    /// Shows the observer the payload that `select` picks from the pools.
    pub fn observe(
        &mut self,
        envelope: &Envelope,
        select: impl for<'a> FnOnce(&'a Pool<Sending>, &'a Pool<Receiving>) -> &'a [u8],
    ) {
        if let Some(observer) = &mut self.observer {
            observer(envelope, select(&self.dma.send, &self.dma.receive));
        }
    }

    fn observe_mad(&mut self, source_lid: Lid, destination_lid: Lid, mad: &[u8; MAD_LEN]) {
        let Some(observer) = &mut self.observer else { return };
        let envelope = Envelope {
            source_lid,
            source_qpn: Qpn::MANAGEMENT,
            destination_lid,
            destination_qpn: Qpn::MANAGEMENT,
            pkey: PKey::DEFAULT,
            qkey: QKey::MANAGEMENT,
            ..Envelope::default()
        };
        observer(&envelope, mad);
    }

    /// Checks that the counts kept here agree with what the parts above say that they hold.
    pub fn audit(&self, queue_holders: usize, handle_holders: usize) -> Result<(), &'static str> {
        let in_flight = self.in_flight.iter().flatten().count();
        let queue_users: usize = self.queues.values().map(|queue| queue.users as usize).sum();
        let handle_users: usize = self.handles.values().map(|handle| handle.users as usize).sum();
        let checks = [
            (self.dma.is_consistent(), "staged or posted slots are miscounted"),
            (in_flight == self.unfinished_sends(), "a send has no record"),
            (queue_users == queue_holders + in_flight, "a queue pair's users are miscounted"),
            (handle_users == handle_holders + in_flight, "a handle's users are miscounted"),
        ];
        checks.into_iter().try_for_each(|(holds, fault)| holds.then_some(()).ok_or(fault))
    }
}

impl<A: Adapter + Management> Transport<A> {
    pub fn send_mad(&mut self, mad: &[u8; MAD_LEN]) {
        self.observe_mad(self.port.lid, self.port.sm_lid, mad);
        self.dma.send_mad(self.port.sm_lid, mad);
    }

    #[inline]
    pub fn post_waiting_mads(&mut self) {
        self.dma.post_waiting_mads();
    }

    pub fn receive_mad(&mut self) -> Option<[u8; MAD_LEN]> {
        self.dma.receive_mad().inspect(|mad| self.observe_mad(self.port.sm_lid, self.port.lid, mad))
    }
}

#[cfg(test)]
pub mod tests;
