//! The data path: posting, polling, and stopping a queue pair without losing a completion.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque, btree_map::Entry};
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Instant;

use ibverbs_sys as ffi;
use ipoib_netstack::adapter::{
    AddressHandle, Completion, QueueConfig, ReceiveRequest, Received, SendRequest, WorkError,
};
use ipoib_netstack::{Lid, Qpn};

use super::chain::{CHAIN_LEN, Chain, Refusal};
use super::errors;
use super::events::{DRAIN_LIMIT, Events};
use super::ledger::{Receives, Sends, Tag};
use super::queue_pair::{Address, Health, QueuePair};
use super::shared::Shared;
use super::workshop::Workshop;
use crate::{Error, ErrorKind};

struct Queue {
    pair: QueuePair,
    sends: Sends,
    /// Until a restart, new sends fail as flushed without being given to the adapter.
    is_stopped: bool,
}

/// How well calls are batched.
#[derive(Default)]
struct Batching {
    calls: u64,
    items: u64,
}

impl Batching {
    fn record(&mut self, items: usize) {
        self.calls += u64::from(items > 0);
        self.items += items as u64;
    }

    fn mean(&self) -> f64 {
        self.items as f64 / self.calls.max(1) as f64
    }
}

/// The first four fields are in the order in which they must be dropped.
pub(super) struct Queues {
    queues: BTreeMap<Qpn, Queue>,
    workshop: Workshop,
    addresses: Vec<Option<Address>>,
    pub(super) shared: Arc<Shared>,
    port: u8,
    free_addresses: Vec<u32>,
    receives: Receives,
    /// What the completion queue has room for, over all queue pairs.
    send_limit: usize,
    sends_outstanding: usize,
    /// Completions that the caller has yet to poll. Posting pauses while there are too many.
    ready: VecDeque<Completion>,
    /// Reported by the next poll.
    fault: Option<Error>,
    send_chain: Chain<ffi::ibv_send_wr>,
    receive_chain: Chain<ffi::ibv_recv_wr>,
    polled: Box<[ffi::ibv_wc; CHAIN_LEN]>,
    send_batching: Batching,
    receive_batching: Batching,
    poll_batching: Batching,
}

impl Queues {
    pub(super) fn new(shared: Shared, port: u8, sends: u32) -> Result<Self, Error> {
        let requests = sends as usize + shared.receive_depth as usize;
        let shared = Arc::new(shared);
        Ok(Self {
            queues: BTreeMap::new(),
            workshop: Workshop::new(Arc::clone(&shared), port)?,
            port,
            addresses: Vec::new(),
            free_addresses: Vec::new(),
            receives: Receives::new(shared.receive_depth),
            send_limit: sends as usize,
            sends_outstanding: 0,
            ready: VecDeque::with_capacity(2 * requests),
            fault: None,
            send_chain: Chain::new(),
            receive_chain: Chain::new(),
            polled: Box::new([ffi::ibv_wc::default(); CHAIN_LEN]),
            send_batching: Batching::default(),
            receive_batching: Batching::default(),
            poll_batching: Batching::default(),
            shared,
        })
    }

    /// Readable when [`Self::do_chore`] has something to do.
    pub(super) fn chores(&self) -> BorrowedFd<'_> {
        self.workshop.as_fd()
    }

    /// Gives the adapter at most one command, to prepare a spare queue pair or to destroy a closed one.
    #[inline]
    pub(super) fn do_chore(&mut self, events: &mut Events) {
        if let Some(pair) = self.workshop.step(events) {
            self.destroy(pair, events);
        }
    }

    /// Destroying a pair purges its completions, so they are saved first. It has been drained.
    #[cold]
    fn destroy(&mut self, pair: QueuePair, events: &mut Events) {
        while self.collect(CHAIN_LEN, events) == CHAIN_LEN {}
        events.forget_queue(pair.number());
    }

    /// Frees at once what spare and closed queue pairs hold. Returns whether there were any.
    fn clear_workshop(&mut self, events: &mut Events) -> bool {
        let pairs = self.workshop.clear(events);
        let had_any = !pairs.is_empty();
        pairs.into_iter().for_each(|pair| self.destroy(pair, events));
        had_any
    }

    pub(super) fn pair(&mut self, number: Qpn) -> Result<&mut QueuePair, Error> {
        Ok(&mut self.queue(number)?.pair)
    }

    fn queue(&mut self, number: Qpn) -> Result<&mut Queue, Error> {
        self.queues.get_mut(&number).ok_or_else(|| {
            let cause = format!("queue pair {number} is not open");
            Error::new(ErrorKind::InvalidInput, cause, "open it first")
        })
    }

    pub(super) fn open(
        &mut self,
        mut config: QueueConfig,
        events: &mut Events,
    ) -> Result<Qpn, Error> {
        if self.shared.receive_queue().is_none() && !self.queues.is_empty() {
            return Err(Error::new(
                ErrorKind::Exhausted,
                "this adapter has no shared receive queue, so it serves one queue pair at a time",
                "run a driver for each partition, and route to guests instead of bridging them",
            ));
        }
        let limit = self.shared.device.limits.queue_depth.min(self.send_limit as u32);
        config.send_depth = config.send_depth.min(limit).max(1);
        // A second queue pair in a partition is a guest's, and more guests are likely.
        if self.queues.values().any(|queue| is_guest_beside(&config, queue.pair.config())) {
            self.workshop.stock(config);
        }
        let pair = match self.workshop.take(&config, events) {
            Some(spare) => spare,
            None => match self.make(config) {
                Err(_) if self.clear_workshop(events) => self.make(config)?,
                made => made?,
            },
        };
        let (number, sends) = (pair.number(), Sends::new(config.send_depth as usize));
        self.queues.insert(number, Queue { pair, sends, is_stopped: false });
        Ok(number)
    }

    fn make(&self, config: QueueConfig) -> Result<QueuePair, Error> {
        let mut pair = QueuePair::new(Arc::clone(&self.shared), self.port, config)
            .map_err(|error| errors::failure("create a queue pair", &error))?;
        pair.start().map_err(|error| errors::start(&config, &error))?;
        Ok(pair)
    }

    /// A reset ends even the sends that the adapter will not flush.
    pub(super) fn stop(&mut self, number: Qpn, events: &mut Events) -> Result<(), Error> {
        self.queue(number)?.is_stopped = true;
        self.reset(number, events)
    }

    pub(super) fn restart(&mut self, number: Qpn, events: &mut Events) -> Result<(), Error> {
        let pair = self.pair(number)?;
        let is_ready = match pair.health() {
            Ok(Health::Ready) => true,
            Ok(Health::SendStopped) => pair.resume().is_ok(),
            Ok(Health::Stopped) | Err(_) => false,
        };
        if !is_ready {
            self.reset(number, events)?;
            let pair = self.pair(number)?;
            pair.start().map_err(|error| errors::start(pair.config(), &error))?;
        }
        self.queue(number)?.is_stopped = false;
        events.forget_queue(number);
        Ok(())
    }

    pub(super) fn close(&mut self, number: Qpn, events: &mut Events) {
        // One with its own receive queue must hand back its buffers before the next can be opened.
        if self.shared.receive_queue().is_some()
            && self.workshop.has_room()
            && let Entry::Occupied(queue) = self.queues.entry(number)
            && queue.get().sends.len() == 0
        {
            return self.workshop.retire(queue.remove().pair);
        }
        if let Err(error) = self.reset(number, events) {
            log::debug!("closing queue pair {number}: {error}");
        }
        if let Some(queue) = self.queues.remove(&number) {
            self.sends_outstanding -= queue.sends.len();
        }
        events.forget_queue(number);
    }

    /// Resets a queue pair, and completes every request that it holds.
    ///
    /// A reset purges the pair's entries from the completion queue, and with them the buffers that
    /// it took from the shared receive queue. So it is stopped first, and the entries are saved.
    fn reset(&mut self, number: Qpn, events: &mut Events) -> Result<(), Error> {
        let is_sharing = self.shared.receive_queue().is_some();
        if self.pair(number)?.stop().is_ok() && is_sharing {
            events.await_drained(number, Instant::now() + DRAIN_LIMIT);
        }
        while self.collect(CHAIN_LEN, events) == CHAIN_LEN {}
        self.pair(number)?
            .reset()
            .map_err(|error| errors::failure("reset a queue pair", &error))?;
        // hfi1 and qib purge nothing, and a late flush would name a send that is forgotten below.
        while self.collect(CHAIN_LEN, events) == CHAIN_LEN {}

        if let Some(queue) = self.queues.get_mut(&number) {
            self.sends_outstanding -= queue.sends.len();
            queue.sends.flush(&mut self.ready);
        }
        if !is_sharing {
            self.receives.flush(&mut self.ready);
        }
        Ok(())
    }

    pub(super) fn add_address(&mut self, address: Address) -> AddressHandle {
        let index = self.free_addresses.pop().unwrap_or_else(|| {
            self.addresses.push(None);
            self.addresses.len() as u32 - 1
        });
        self.addresses[index as usize] = Some(address);
        AddressHandle::new(index)
    }

    pub(super) fn remove_address(&mut self, handle: AddressHandle) {
        if self.addresses.get_mut(handle.get() as usize).and_then(Option::take).is_some() {
            self.free_addresses.push(handle.get());
        }
    }

    fn is_backlogged(&self) -> bool {
        self.ready.len() >= self.send_limit + self.shared.receive_depth as usize
    }

    /// Takes the first requests that go to one queue, and returns how many.
    ///
    /// # Safety
    ///
    /// As for `Adapter::post_send`.
    pub(super) unsafe fn post_sends(
        &mut self,
        requests: &[SendRequest],
        inline: bool,
        events: &mut Events,
    ) -> usize {
        let Some(first) = requests.first().filter(|_| !self.is_backlogged()) else { return 0 };
        let Some(queue) = self.queues.get_mut(&first.queue) else {
            self.ready.push_back(Completion::Failed(first.id, WorkError::Operation));
            return 1;
        };
        let room = queue.sends.room().min(self.send_limit - self.sends_outstanding);
        if room == 0 {
            return 0;
        }
        if queue.is_stopped {
            return self.reject(first, WorkError::Flushed);
        }

        let mut sequence = queue.sends.next_sequence();
        for request in requests.iter().take(room.min(CHAIN_LEN)) {
            let address = self.addresses.get(request.address.get() as usize);
            let (Some(Some(address)), true) = (address, request.queue == first.queue) else {
                break;
            };
            let tag = Tag::Send { queue: first.queue, sequence };
            self.send_chain.push_send(tag.encode(), request, address, inline);
            sequence = sequence.wrapping_add(1);
        }
        let len = self.send_chain.len();
        if len == 0 {
            return self.reject(first, WorkError::Operation);
        }
        // SAFETY: the caller vouches for the buffers, and the addresses were just looked up.
        let refusal = unsafe { self.send_chain.post(&self.shared, &queue.pair) }.err();
        let accepted = refusal.as_ref().map_or(len, |refusal| refusal.accepted);
        queue.sends.post(requests[..accepted].iter().map(|request| request.id));
        self.sends_outstanding += accepted;
        self.send_batching.record(accepted);
        match refusal {
            Some(refusal) if !inline => {
                accepted + self.refused(&requests[accepted], refusal, events)
            }
            _ => accepted,
        }
    }

    /// Fails a send that the adapter refused. A full queue is never the cause: we count its room.
    fn refused(&mut self, request: &SendRequest, refusal: Refusal, events: &mut Events) -> usize {
        log::debug!("queue pair {} refused a send: {}", request.queue, refusal.error);
        if events.check_gone() {
            return self.reject(request, WorkError::Flushed);
        }
        // The chain was cut before the request that asks for a completion, so none would come.
        if refusal.accepted > 0 && self.reset(request.queue, events).is_ok() {
            events.queue_failed(request.queue);
        }
        self.reject(request, WorkError::Operation)
    }

    fn reject(&mut self, request: &SendRequest, error: WorkError) -> usize {
        let Some(queue) = self.queues.get_mut(&request.queue) else { return 0 };
        let before = queue.sends.len();
        queue.is_stopped = true;
        queue.sends.reject(request.id, error, &mut self.ready);
        self.sends_outstanding = self.sends_outstanding + queue.sends.len() - before;
        1
    }

    /// Takes the first requests, and returns how many.
    ///
    /// # Safety
    ///
    /// As for `Adapter::post_receive`.
    pub(super) unsafe fn post_receives(&mut self, requests: &[ReceiveRequest]) -> usize {
        if self.is_backlogged() {
            return 0;
        }
        let mut slots = [0; CHAIN_LEN];
        for (request, slot) in requests.iter().zip(&mut slots) {
            let Some(free) = self.receives.post(request.id) else { break };
            self.receive_chain.push_receive(Tag::Receive { slot: free }.encode(), request.buffer);
            *slot = free;
        }
        let len = self.receive_chain.len();
        let pair = self.queues.values().next().map(|queue| &queue.pair);
        // SAFETY: the caller vouches for the buffers.
        let refusal = unsafe { self.receive_chain.post(&self.shared, pair) }.err();
        let accepted = refusal.map_or(len, |refusal| refusal.accepted);
        for &slot in &slots[accepted..len] {
            self.receives.take(slot);
        }
        self.receive_batching.record(accepted);
        accepted
    }

    pub(super) fn poll(
        &mut self,
        out: &mut [Completion],
        events: &mut Events,
    ) -> Result<usize, Error> {
        while self.ready.len() < out.len() {
            let wanted = (out.len() - self.ready.len()).min(CHAIN_LEN);
            if self.collect(wanted, events) < wanted {
                break;
            }
        }
        if let Some(fault) = self.fault.take() {
            return Err(fault);
        }
        let count = self.ready.len().min(out.len());
        for (place, completion) in out.iter_mut().zip(self.ready.drain(..count)) {
            *place = completion;
        }
        Ok(count)
    }

    /// Moves up to `wanted` entries from the completion queue to `ready`, and returns how many.
    fn collect(&mut self, wanted: usize, events: &mut Events) -> usize {
        let count = match self.shared.poll(&mut self.polled[..wanted]) {
            Ok(count) => count.min(wanted),
            Err(result) => {
                if !events.check_gone() {
                    self.fault = Some(errors::incoherent(format_args!("the result {result}")));
                }
                return 0;
            }
        };
        self.poll_batching.record(count);
        for index in 0..count {
            let entry = self.polled[index];
            if self.account(&entry, events).is_none() {
                let id = entry.wr_id();
                self.fault = Some(errors::incoherent(format_args!(
                    "request {id:#x}, which was never posted"
                )));
                return 0;
            }
        }
        count
    }

    /// `None` if the entry matches no posted request.
    fn account(&mut self, entry: &ffi::ibv_wc, events: &mut Events) -> Option<()> {
        let error = entry.error().map(|(status, _)| work_error(status));
        match Tag::decode(entry.wr_id())? {
            Tag::Send { queue, sequence } => {
                let queue = self.queues.get_mut(&queue)?;
                let before = queue.sends.len();
                queue.sends.complete(sequence, error, &mut self.ready).then_some(())?;
                queue.is_stopped |= error.is_some();
                self.sends_outstanding -= before - queue.sends.len();
            }
            Tag::Receive { slot } => {
                let id = self.receives.take(slot)?;
                self.ready.push_back(match error {
                    None => Completion::Received(id, received(entry)),
                    Some(error) => Completion::Failed(id, error),
                });
                if error.is_some_and(|error| error != WorkError::Flushed) {
                    events.queue_failed(Qpn::new(entry.qp_num));
                }
            }
        }
        Some(())
    }
}

impl Drop for Queues {
    fn drop(&mut self) {
        log::debug!(
            "batching: {:.1} sends a post, {:.1} receives a post, {:.1} entries a poll that found any",
            self.send_batching.mean(),
            self.receive_batching.mean(),
            self.poll_batching.mean(),
        );
    }
}

/// A link gives a hint only for a station, so its DMA probe does not count.
fn is_guest_beside(new: &QueueConfig, open: &QueueConfig) -> bool {
    new.qpn_hint != Qpn::default() && (new.pkey_index, new.qkey) == (open.pkey_index, open.qkey)
}

fn received(entry: &ffi::ibv_wc) -> Received {
    Received::new(
        Qpn::new(entry.qp_num),
        entry.len() as u32,
        Lid::new(entry.slid),
        Qpn::new(entry.src_qp),
        (entry.wc_flags & ffi::ibv_wc_flags::IBV_WC_GRH).0 != 0,
    )
}

fn work_error(status: ffi::ibv_wc_status::Type) -> WorkError {
    match status {
        ffi::ibv_wc_status::IBV_WC_LOC_PROT_ERR => WorkError::Protection,
        ffi::ibv_wc_status::IBV_WC_LOC_LEN_ERR => WorkError::Length,
        ffi::ibv_wc_status::IBV_WC_LOC_QP_OP_ERR => WorkError::Operation,
        ffi::ibv_wc_status::IBV_WC_WR_FLUSH_ERR => WorkError::Flushed,
        other => WorkError::Other(other),
    }
}
