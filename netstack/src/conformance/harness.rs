//! Drives a bare adapter, and checks each completion against what was posted.
#![allow(unsafe_code, missing_docs)]

use alloc::boxed::Box;
use alloc::collections::VecDeque;
use alloc::format;
use alloc::string::{String, ToString};
use alloc::vec::Vec;
use core::ptr::NonNull;

use crate::adapter::{
    Adapter, AddressHandle, Buffer, Completion, MAD_LEN, Management, Path, PortInfo, QueueConfig,
    ReceiveRequest, Received, Region, Regions, SendRequest, WorkError, WorkId,
};
use crate::dma::cache::{self, Hook};
use crate::dma::engine::{GRH, PAYLOAD};
use crate::wire::datagram::GRH_LEN;
use crate::wire::mad::{Mad, Method, Record, Status};
use crate::{Error, Gid, Lid, QKey, Qpn};

/// In each pool.
pub const SLOTS: usize = 32;
/// Registered for each slot.
pub const SLOT_LEN: usize = 4224;
/// What a slot keeps of that. The rest lies behind the last, and holds one management datagram.
const STRIDE: usize = SLOT_LEN - 64;
pub const SEND_DEPTH: u32 = 8;
pub const MAX_INLINE: u32 = 32;
pub const QKEY: QKey = QKey::new(0x0b1b);
/// Fills a receive slot before it is posted.
pub const POISON: u8 = 0xc3;

pub const PATIENCE: usize = 10_000;
/// Ids use the upper half too, which an adapter must not lose.
const SEND_ID: u64 = 0x8765_4321 << 32;
const RECEIVE_ID: u64 = 0x1234_5678 << 32;

/// Why a check did not reach its end.
#[derive(Debug)]
pub enum Stop {
    Skipped(&'static str),
    Failed(String),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error.to_string())
    }
}

/// From where to where a datagram goes.
#[derive(Clone, Copy, Debug)]
pub struct Endpoints {
    pub queue: Qpn,
    pub address: AddressHandle,
    pub remote_qpn: Qpn,
    pub remote_qkey: QKey,
}

/// A copy of what arrived.
#[derive(Clone, Debug)]
pub struct Datagram {
    pub received: Received,
    pub grh: [u8; GRH_LEN],
    pub payload: Vec<u8>,
}

pub struct Harness<'a, A> {
    pub(super) adapter: A,
    pub port: PortInfo,
    /// How many completions one poll asks for.
    pub poll_len: usize,
    /// How each send ended, oldest first, until it is taken.
    pub sent: VecDeque<Result<(), WorkError>>,
    /// The same for receives.
    pub arrived: VecDeque<Result<Datagram, WorkError>>,
    regions: Regions,
    wait: Box<dyn FnMut() + 'a>,
    /// Posted send slots, oldest first.
    sending: VecDeque<(usize, Qpn)>,
    /// The posted length of each receive slot.
    receiving: [Option<usize>; SLOTS],
    queues: Vec<Qpn>,
    addresses: Vec<AddressHandle>,
    attachments: Vec<(Qpn, Gid, Lid)>,
    transaction: u32,
}

/// From `offset` in the slot. A link's buffers are no better aligned than these.
fn buffer(region: &Region, slot: usize, offset: usize, len: usize) -> Buffer {
    Buffer::new(region.address.offset(slot * STRIDE + offset), len as u32, region.lkey)
}

fn lines_of(region: &Region, slot: usize) -> NonNull<[u8]> {
    cache::lines(region.memory, slot * STRIDE..(slot + 1) * STRIDE)
}

/// # Safety
///
/// The slot is below [`SLOTS`] and not posted, and the region is at least that many slots long.
unsafe fn slot_bytes(region: &mut Region, slot: usize) -> &mut [u8] {
    // SAFETY: the adapter vouches for the region, and the caller for the slot.
    unsafe {
        core::slice::from_raw_parts_mut(
            region.memory.cast::<u8>().add(slot * STRIDE).as_ptr(),
            STRIDE,
        )
    }
}

/// Where a region that is as long as was asked for has its management datagram.
fn mad_in(region: &Region) -> *mut [u8; MAD_LEN] {
    const { assert!(SLOTS * STRIDE + MAD_LEN <= SLOTS * SLOT_LEN) };
    region.memory.cast::<u8>().as_ptr().wrapping_add(SLOTS * STRIDE).cast()
}

impl<'a, A: Adapter + Management> Harness<'a, A> {
    pub fn new(mut adapter: A, wait: impl FnMut() + 'a) -> Result<Self, Stop> {
        let len = SLOTS * SLOT_LEN;
        let regions = adapter.register(len, len, SLOTS as u32, SLOTS as u32)?;
        for region in [&regions.send, &regions.receive] {
            let (got, start) = (region.memory.len(), region.memory.addr().get());
            require!(got >= len, "a region has {got} bytes of the {len} asked for");
            require!(start.is_multiple_of(64), "a region is not aligned to 64 bytes");
        }
        let distance =
            regions.send.memory.addr().get().abs_diff(regions.receive.memory.addr().get());
        require!(distance >= len, "the two regions overlap");
        if let Some(cache) = adapter.cache() {
            // SAFETY: they are the regions, and nothing is posted yet.
            unsafe { cache::check_cleaning(cache, [regions.send.memory, regions.receive.memory]) }?;
        }
        Ok(Self {
            port: adapter.port()?,
            adapter,
            poll_len: SLOTS,
            sent: VecDeque::new(),
            arrived: VecDeque::new(),
            regions,
            wait: Box::new(wait),
            sending: VecDeque::new(),
            receiving: [None; SLOTS],
            queues: Vec::new(),
            addresses: Vec::new(),
            attachments: Vec::new(),
            transaction: 0,
        })
    }

    pub fn adapter(&self) -> &A {
        &self.adapter
    }

    /// # Safety
    ///
    /// The caller does not replace the adapter, whose memory the harness uses.
    pub unsafe fn adapter_mut(&mut self) -> &mut A {
        &mut self.adapter
    }

    pub fn regions(&self) -> &Regions {
        &self.regions
    }

    pub fn open_queue(&mut self, pkey_index: u16, max_inline: u32) -> Result<Qpn, Error> {
        let (qkey, send_depth, qpn_hint) = (QKEY, SEND_DEPTH, Qpn::default());
        let config = QueueConfig { pkey_index, qkey, send_depth, max_inline, qpn_hint };
        self.adapter.open_queue(&config).inspect(|&queue| self.queues.push(queue))
    }

    pub fn close_queue(&mut self, queue: Qpn) {
        self.queues.retain(|&other| other != queue);
        self.adapter.close_queue(queue);
    }

    pub fn route(&mut self, queue: Qpn, path: &Path, remote_qpn: Qpn) -> Result<Endpoints, Stop> {
        let address = self.adapter.create_address(path)?;
        self.addresses.push(address);
        Ok(Endpoints { queue, address, remote_qpn, remote_qkey: QKEY })
    }

    pub fn destroy_address(&mut self, address: AddressHandle) {
        self.addresses.retain(|&other| other != address);
        self.adapter.destroy_address(address);
    }

    /// The way to this port, without a GRH.
    pub fn own_path(&self) -> Path {
        let mut path = Path { lid: self.port.lid, ..Path::default() };
        path.route.gid = self.port.gid;
        path
    }

    /// Opens a queue, and a route from it to itself.
    pub fn loopback(&mut self) -> Result<Endpoints, Stop> {
        let queue = self.open_queue(0, 0)?;
        self.route(queue, &self.own_path(), queue)
    }

    pub fn attach(&mut self, queue: Qpn, group: &Path) -> Result<(), Stop> {
        self.adapter.attach(queue, group.route.gid, group.lid)?;
        self.attachments.push((queue, group.route.gid, group.lid));
        Ok(())
    }

    pub fn detach_all(&mut self) {
        for (queue, group, lid) in self.attachments.drain(..) {
            self.adapter.detach(queue, group, lid);
        }
    }

    /// Posts up to `count` free receive slots, each with room for `len` bytes.
    pub fn post_receives(&mut self, count: usize, len: usize) -> Result<(), Stop> {
        let len = len.min(STRIDE - GRH);
        let mut requests = Vec::new();
        for slot in (0..SLOTS).filter(|&slot| self.receiving[slot].is_none()).take(count) {
            // SAFETY: the slot is not posted, and `new` checked the region's length.
            unsafe { slot_bytes(&mut self.regions.receive, slot) }.fill(POISON);
            if let Some(cache) = self.adapter.cache() {
                // SAFETY: as above.
                unsafe { cache.before_receive(lines_of(&self.regions.receive, slot)) };
            }
            let buffer = buffer(&self.regions.receive, slot, GRH, len);
            requests.push(ReceiveRequest { id: WorkId::new(RECEIVE_ID | slot as u64), buffer });
        }
        // SAFETY: the slots are in the receive region, and are left alone while marked as posted.
        let taken = unsafe { self.adapter.post_receive(&requests) };
        for request in requests.iter().take(taken) {
            self.receiving[request.id.get() as u32 as usize] = Some(len);
        }
        require!(taken == requests.len(), "it took {taken} of {} receives", requests.len());
        Ok(())
    }

    pub fn fill_receives(&mut self) -> Result<(), Stop> {
        self.post_receives(SLOTS, SLOT_LEN)
    }

    /// Posts one batch, and returns how many sends were taken.
    pub fn post(
        &mut self,
        route: &Endpoints,
        payloads: &[impl AsRef<[u8]>],
    ) -> Result<usize, Stop> {
        // SAFETY: the requests are in the send region, and are posted as they are.
        self.post_with(route, payloads, |adapter, requests| unsafe { adapter.post_send(requests) })
    }

    /// Posts one send, which must be taken.
    pub fn send(&mut self, route: &Endpoints, payload: &[u8]) -> Result<(), Stop> {
        require!(self.post(route, &[payload])? == 1, "a queue with room did not take a send");
        Ok(())
    }

    /// Posts one send after `alter` has changed its scatter entry.
    ///
    /// # Safety
    ///
    /// The adapter refuses the altered entry, or may read what it names.
    pub unsafe fn send_altered(
        &mut self,
        route: &Endpoints,
        payload: &[u8],
        alter: impl FnOnce(&mut Buffer),
    ) -> Result<(), Stop> {
        let taken = self.post_with(route, &[payload], |adapter, requests| {
            if let Some(request) = requests.first_mut() {
                alter(&mut request.buffer);
            }
            // SAFETY: the caller's promise.
            unsafe { adapter.post_send(requests) }
        })?;
        require!(taken == 1, "a send that cannot succeed was not taken");
        Ok(())
    }

    /// Returns whether it was taken.
    pub fn send_inline(&mut self, route: &Endpoints, payload: &[u8]) -> Result<bool, Stop> {
        let taken = self.post_with(route, &[payload], |adapter, requests| {
            // SAFETY: as in `post`.
            requests.iter().filter(|request| unsafe { adapter.post_send_inline(request) }).count()
        })?;
        Ok(taken == 1)
    }

    fn post_with(
        &mut self,
        route: &Endpoints,
        payloads: &[impl AsRef<[u8]>],
        post: impl FnOnce(&mut A, &mut [SendRequest]) -> usize,
    ) -> Result<usize, Stop> {
        let &Endpoints { queue, address, remote_qpn, remote_qkey } = route;
        let free = (0..SLOTS).filter(|&slot| self.sending.iter().all(|&(busy, _)| busy != slot));
        let mut requests = Vec::new();
        for (slot, payload) in free.zip(payloads.iter().map(AsRef::as_ref)) {
            // SAFETY: the slot is not posted, and `new` checked the region's length.
            let bytes = unsafe { slot_bytes(&mut self.regions.send, slot) };
            bytes[PAYLOAD..][..payload.len()].copy_from_slice(payload);
            if let Some(cache) = self.adapter.cache() {
                // SAFETY: as above.
                unsafe { cache.before_send(lines_of(&self.regions.send, slot)) };
            }
            let id = WorkId::new(SEND_ID | slot as u64);
            let buffer = buffer(&self.regions.send, slot, PAYLOAD, payload.len());
            requests.push(SendRequest { id, buffer, queue, address, remote_qpn, remote_qkey });
        }
        let taken = post(&mut self.adapter, &mut requests);
        let slots = requests.iter().take(taken).map(|request| request.id.get() as u32 as usize);
        self.sending.extend(slots.map(|slot| (slot, queue)));
        require!(taken <= requests.len(), "it took {taken} of {} sends", requests.len());
        Ok(taken)
    }

    /// Polls once, and returns how many completions there were.
    pub fn poll(&mut self) -> Result<usize, Stop> {
        let mut completions = [Completion::default(); SLOTS];
        let asked = self.poll_len.min(SLOTS);
        let count = self.adapter.poll(&mut completions[..asked])?;
        require!(count <= asked, "a poll for {asked} completions returned {count}");
        for &completion in &completions[..count] {
            match completion {
                Completion::Sent(id) => self.end_send(id, Ok(()))?,
                Completion::Received(id, received) => self.end_receive(id, Ok(received))?,
                Completion::Failed(id, error) if id.get() >> 32 == SEND_ID >> 32 => {
                    self.end_send(id, Err(error))?;
                }
                Completion::Failed(id, error) => self.end_receive(id, Err(error))?,
            }
        }
        Ok(count)
    }

    fn end_send(&mut self, id: WorkId, result: Result<(), WorkError>) -> Result<(), Stop> {
        let found = self.sending.iter().position(|&(slot, _)| id.get() == SEND_ID | slot as u64);
        let position = found.ok_or_else(|| not_posted("send", id))?;
        let (_, queue) = self.sending[position];
        let is_oldest = self.sending.range(..position).all(|&(_, other)| other != queue);
        require!(is_oldest, "sends of one queue completed out of order");
        self.sending.remove(position);
        self.sent.push_back(result);
        Ok(())
    }

    fn end_receive(&mut self, id: WorkId, result: Result<Received, WorkError>) -> Result<(), Stop> {
        let slot = usize::try_from(id.get() ^ RECEIVE_ID).unwrap_or(SLOTS);
        let room = self.receiving.get_mut(slot).and_then(Option::take);
        let room = room.ok_or_else(|| not_posted("receive", id))?;
        if let Some(cache) = self.adapter.cache() {
            // SAFETY: the slot is in range, and its completion has been polled.
            unsafe { cache.after_receive(lines_of(&self.regions.receive, slot)) };
        }
        // SAFETY: as above.
        let (before, bytes) = unsafe { slot_bytes(&mut self.regions.receive, slot) }.split_at(GRH);
        let is_in_place = before.iter().all(|&byte| byte == POISON);
        require!(
            is_in_place,
            "the device wrote before a receive buffer, which is aligned to only 4 bytes"
        );
        let is_contained = bytes[room..].iter().all(|&byte| byte == POISON);
        require!(is_contained, "the device wrote past the end of a receive buffer");
        if let Ok(Received { len, .. }) = result {
            let is_possible = (GRH_LEN..=room).contains(&(len as usize));
            require!(is_possible, "a receive of {len} bytes completed in a buffer of {room}");
        }
        self.arrived.push_back(result.map(|received| Datagram {
            received,
            grh: crate::wire::array_at(bytes, 0),
            payload: bytes[GRH_LEN..received.len as usize].to_vec(),
        }));
        Ok(())
    }

    /// Polls until `is_done`, and returns false if patience runs out first.
    pub fn poll_until(&mut self, is_done: impl Fn(&Self) -> bool) -> Result<bool, Stop> {
        for _ in 0..PATIENCE {
            if is_done(self) {
                return Ok(true);
            }
            if self.poll()? == 0 {
                (self.wait)();
            }
        }
        Ok(is_done(self))
    }

    pub fn next_sent(&mut self) -> Result<Result<(), WorkError>, Stop> {
        self.poll_until(|harness| !harness.sent.is_empty())?;
        self.sent.pop_front().ok_or_else(|| never_came("a send's completion"))
    }

    pub fn next_arrived(&mut self) -> Result<Result<Datagram, WorkError>, Stop> {
        self.poll_until(|harness| !harness.arrived.is_empty())?;
        self.arrived.pop_front().ok_or_else(|| never_came("a datagram"))
    }

    /// Sends a datagram, and waits until it has left.
    pub fn send_and_wait(&mut self, route: &Endpoints, payload: &[u8]) -> Result<(), Stop> {
        self.send(route, payload)?;
        self.next_sent()?.map_err(|error| Stop::Failed(format!("a good send failed: {error}")))
    }

    /// The next datagram, which must hold `payload`.
    pub fn expect(&mut self, payload: &[u8]) -> Result<Datagram, Stop> {
        let failed = |error| Stop::Failed(format!("a receive failed: {error}"));
        let datagram = self.next_arrived()?.map_err(failed)?;
        let wrong = datagram.payload.iter().zip(payload).position(|(got, due)| got != due);
        if let Some(position) = wrong.filter(|_| self.adapter.cache().is_some()) {
            return Err(Hook::behind(&datagram.payload[position..], POISON).blame().into());
        }
        let (got, due) = (datagram.payload.len(), payload.len());
        require!(datagram.payload == payload, "{due} bytes were due, and {got} other ones arrived");
        Ok(datagram)
    }

    pub fn round_trip(&mut self, route: &Endpoints, payload: &[u8]) -> Result<Datagram, Stop> {
        self.send_and_wait(route, payload)?;
        self.expect(payload)
    }

    /// Asks the subnet administrator, again if need be, until it answers.
    pub fn ask(&mut self, method: Method, mask: u64, record: Record) -> Result<Mad, Stop> {
        require!(self.port.sm_lid.is_unicast(), "the port has no subnet manager");
        require!(self.adapter.pending_mads() == 0, "a request is still pending");
        for pause in 0..PATIENCE {
            if pause % (PATIENCE / 4) == 0 {
                self.transaction += 1;
                let transaction = self.transaction.into();
                self.post_mad(&Mad { method, status: Status::OK, transaction, mask, record })?;
            }
            // SAFETY: `new` checked the region's length, and the adapter writes this part of it
            // only during `receive_mad`.
            let bytes = unsafe { &mut *mad_in(&self.regions.receive) };
            while self.adapter.receive_mad(bytes) {
                let mad = Mad::parse(bytes).filter(|mad| mad.method.is_response());
                let mad = mad.ok_or(Stop::Failed("receive_mad gave no SA answer".into()))?;
                if mad.transaction as u32 == self.transaction {
                    return Ok(mad);
                }
            }
            (self.wait)();
        }
        Err(never_came("the subnet administrator's answer"))
    }

    /// Sends a request, and spoils it as soon as the adapter says that it has been
    /// read. A device that reads it later gets no answer.
    fn post_mad(&mut self, request: &Mad) -> Result<(), Stop> {
        let (mad, buffer) =
            (mad_in(&self.regions.send), buffer(&self.regions.send, SLOTS, 0, MAD_LEN));
        // SAFETY: `new` checked the region's length, and `buffer` names `mad`. That is written only
        // when nothing is pending, as `ask` and the loop below check.
        unsafe {
            mad.write(request.emit());
            if let Some(cache) = self.adapter.cache() {
                cache.before_send(cache::lines(
                    self.regions.send.memory,
                    SLOTS * STRIDE..SLOTS * STRIDE + MAD_LEN,
                ));
            }
            self.adapter.post_mad(self.port.sm_lid, &*mad, buffer);
        }
        for _ in 0..PATIENCE {
            if self.adapter.pending_mads() == 0 {
                // SAFETY: as above.
                unsafe { mad.write([POISON; MAD_LEN]) };
                return Ok(());
            }
            self.poll()?;
            (self.wait)();
        }
        Err(never_came("the end of a pending request"))
    }

    /// Takes everything down in the order that the contract asks for.
    pub fn finish(mut self) -> Result<(), Stop> {
        if !self.poll_until(|harness| harness.sending.is_empty())? {
            return Err(never_came("a send's completion"));
        }
        self.poll()?;
        require!(self.arrived.is_empty(), "a receive completed that nothing was sent for");
        self.detach_all();
        self.queues.iter().for_each(|&queue| self.adapter.close_queue(queue));
        self.addresses.iter().for_each(|&address| self.adapter.destroy_address(address));
        Ok(())
    }
}

fn never_came(what: &str) -> Stop {
    Stop::Failed(format!("{what} never came"))
}

fn not_posted(kind: &str, id: WorkId) -> Stop {
    Stop::Failed(format!("{kind} {:#x} completed, but was not outstanding", id.get()))
}
