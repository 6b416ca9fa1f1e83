//! The two traits, for a small adapter with one queue pair.
//!
//! `transmit` and `deliver` do what the silicon would. A real driver writes descriptors and rings
//! a doorbell in their place, and reads a completion ring in `poll`.
#![allow(unsafe_code)]

use alloc::collections::VecDeque;
use alloc::vec;
use alloc::vec::Vec;
use core::ptr::NonNull;

use ipoib_netstack::adapter::{
    Adapter, AddressHandle, Buffer, Completion, DeviceAddress, Event, LKey, MAD_LEN, Management,
    Path, PortInfo, QueueConfig, ReceiveRequest, Received, Region, Regions, SendRequest, WorkError,
};
use ipoib_netstack::{Error, ErrorKind, Gid, Lid, PKey, QKey, Qpn};

use super::memory::Window;
use super::subnet::{MTU, Packet, Subnet};

/// Where the adapter sees the window. The CPU's address means nothing to it.
const BUS_BASE: u64 = 0x8000_0000;
const LKEY: LKey = LKey::new(0x100);
const QPN: Qpn = Qpn::new(0x48);
const GRH_LEN: usize = 40;
const ANSWERS: usize = 16;

pub struct Nic<'a> {
    window: Window,
    subnet: &'a Subnet,
    port: usize,
    queue: Option<Queue>,
    addresses: Vec<Option<Path>>,
    groups: Vec<Option<Gid>>,
    receives: VecDeque<ReceiveRequest>,
    completions: VecDeque<Completion>,
    answers: VecDeque<[u8; MAD_LEN]>,
}

struct Queue {
    qkey: QKey,
    has_failed: bool,
}

impl<'a> Nic<'a> {
    pub fn new(window: Window, subnet: &'a Subnet, port: usize) -> Self {
        Self {
            window,
            subnet,
            port,
            queue: None,
            addresses: vec![None; 64],
            groups: vec![None; 32],
            receives: VecDeque::new(),
            completions: VecDeque::new(),
            answers: VecDeque::with_capacity(ANSWERS),
        }
    }

    fn region(&self, offset: usize, len: usize) -> Result<Region, Error> {
        let memory = self.window.part(offset, len).ok_or_else(|| {
            let cause = "the pools do not fit in the DMA memory";
            Error::new(ErrorKind::Memory, cause, "configure fewer slots")
        })?;
        Ok(Region::new(memory, DeviceAddress::new(BUS_BASE).offset(offset), LKEY))
    }

    /// The memory that the adapter reaches through a scatter entry.
    fn reach(&self, buffer: Buffer) -> Result<NonNull<[u8]>, WorkError> {
        let offset = buffer.address.get().checked_sub(BUS_BASE).filter(|_| buffer.lkey == LKEY);
        let offset = offset.and_then(|offset| usize::try_from(offset).ok());
        let memory = offset.and_then(|offset| self.window.part(offset, buffer.len as usize));
        memory.ok_or(WorkError::Protection)
    }

    /// # Safety
    ///
    /// The request is posted, so nothing writes its buffer.
    unsafe fn transmit(&self, request: &SendRequest) -> Result<(), WorkError> {
        self.queue.as_ref().filter(|queue| !queue.has_failed).ok_or(WorkError::Flushed)?;
        let path = self.addresses.get(request.address.get() as usize).copied().flatten();
        // SAFETY: it lies in the window, and the caller vouches for the rest.
        let bytes = unsafe { self.reach(request.buffer)?.as_ref() };
        if bytes.len() > MTU.bytes() {
            return Err(WorkError::Length);
        }
        let packet = Packet {
            source: Subnet::port_info(self.port),
            source_qpn: QPN,
            path: path.ok_or(WorkError::Operation)?,
            qpn: request.remote_qpn,
            qkey: request.remote_qkey,
            len: bytes.len(),
        };
        self.subnet.forward(packet, bytes);
        Ok(())
    }

    fn accepts(&self, packet: &Packet) -> bool {
        let is_addressed = match packet.qpn {
            Qpn::MULTICAST => self.groups.contains(&Some(packet.path.route.gid)),
            qpn => qpn == QPN,
        };
        let is_ready = |queue: &Queue| queue.qkey == packet.qkey && !queue.has_failed;
        is_addressed && self.queue.as_ref().is_some_and(is_ready)
    }

    /// # Safety
    ///
    /// The buffer is posted, so nothing else reads or writes it.
    unsafe fn deliver(
        &self,
        packet: &Packet,
        data: &[u8],
        buffer: Buffer,
    ) -> Result<Received, WorkError> {
        // SAFETY: it lies in the window, and the caller vouches for the rest.
        let bytes = unsafe { self.reach(buffer)?.as_mut() };
        let len = GRH_LEN + packet.len;
        let (grh, payload) = bytes.get_mut(..len).ok_or(WorkError::Length)?.split_at_mut(GRH_LEN);
        payload.copy_from_slice(data);
        let Packet { source, path, .. } = packet;
        if path.is_global {
            grh[..8].copy_from_slice(&[0x60, 0, 0, 0, 0, 0, 0x1b, path.route.hop_limit]);
            grh[8..24].copy_from_slice(&source.gid.octets());
            grh[24..].copy_from_slice(&path.route.gid.octets());
        }
        Ok(Received::new(QPN, len as u32, source.lid, packet.source_qpn, path.is_global))
    }

    fn complete(&mut self, completion: Completion) {
        if let (Completion::Failed(..), Some(queue)) = (completion, &mut self.queue) {
            queue.has_failed = true;
        }
        self.completions.push_back(completion);
    }
}

/// Puts `value` in the first free entry of `table`, and returns where.
fn insert<T>(table: &mut [Option<T>], value: T, cause: &'static str) -> Result<usize, Error> {
    let index = table.iter().position(Option::is_none).ok_or_else(|| exhausted(cause))?;
    table[index] = Some(value);
    Ok(index)
}

fn exhausted(cause: &'static str) -> Error {
    Error::new(ErrorKind::Exhausted, cause, "lower the link's capacities")
}

// SAFETY: the regions are disjoint parts of static memory that only this adapter's `Window` leads
// to. The device is this thread, inside a post or a poll, where it touches only posted
// buffers; so it needs no barrier, and has stopped by the time of a drop.
unsafe impl Adapter for Nic<'_> {
    fn register(
        &mut self,
        send_bytes: usize,
        receive_bytes: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error> {
        let send = self.region(0, send_bytes)?;
        let receive = self.region(send_bytes.next_multiple_of(64), receive_bytes)?;
        self.receives.reserve(receives as usize);
        self.completions.reserve(sends as usize + receives as usize);
        Ok(Regions::new(send, receive))
    }

    fn port(&mut self) -> Result<PortInfo, Error> {
        Ok(Subnet::port_info(self.port))
    }

    fn pkey(&mut self, _index: u16) -> Result<PKey, Error> {
        Ok(PKey::DEFAULT)
    }

    fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error> {
        if self.queue.is_some() {
            return Err(exhausted("the adapter's only queue pair is in use"));
        }
        self.queue = Some(Queue { qkey: config.qkey, has_failed: false });
        Ok(QPN)
    }

    fn restart_queue(&mut self, _queue: Qpn) -> Result<(), Error> {
        if let Some(queue) = &mut self.queue {
            queue.has_failed = false;
        }
        Ok(())
    }

    fn close_queue(&mut self, _queue: Qpn) {
        self.queue = None;
        while let Some(request) = self.receives.pop_front() {
            self.complete(Completion::Failed(request.id, WorkError::Flushed));
        }
    }

    fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error> {
        let index = insert(&mut self.addresses, *path, "the adapter's address table is full")?;
        Ok(AddressHandle::new(index as u32))
    }

    fn destroy_address(&mut self, address: AddressHandle) {
        self.addresses[address.get() as usize] = None;
    }

    fn attach(&mut self, _queue: Qpn, group: Gid, _lid: Lid) -> Result<(), Error> {
        insert(&mut self.groups, group, "the adapter's multicast filter is full").map(drop)
    }

    fn detach(&mut self, _queue: Qpn, group: Gid, _lid: Lid) {
        if let Some(entry) = self.groups.iter_mut().find(|entry| **entry == Some(group)) {
            *entry = None;
        }
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        for request in requests {
            // SAFETY: the caller has just posted it.
            self.complete(match unsafe { self.transmit(request) } {
                Ok(()) => Completion::Sent(request.id),
                Err(error) => Completion::Failed(request.id, error),
            });
        }
        requests.len()
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        self.receives.extend(requests);
        requests.len()
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        self.subnet.take(self.port, |packet, data| {
            if self.accepts(packet)
                && let Some(request) = self.receives.pop_front()
            {
                // SAFETY: it was posted, and has not completed.
                self.complete(match unsafe { self.deliver(packet, data, request.buffer) } {
                    Ok(received) => Completion::Received(request.id, received),
                    Err(error) => Completion::Failed(request.id, error),
                });
            }
        });
        let count = completions.len().min(self.completions.len());
        for (place, completion) in completions.iter_mut().zip(self.completions.drain(..count)) {
            *place = completion;
        }
        Ok(count)
    }

    fn poll_event(&mut self) -> Option<Event> {
        None
    }
}

/// On hardware these pass the bytes, unread, to and from queue pair 1.
impl Management for Nic<'_> {
    fn send_mad(&mut self, _to: Lid, mad: &[u8; MAD_LEN]) {
        if self.answers.len() < ANSWERS {
            self.answers.push_back(Subnet::answer(mad));
        }
    }

    /// A device that reads the request later also needs `pending_mads`.
    unsafe fn post_mad(&mut self, to: Lid, _mad: &[u8; MAD_LEN], buffer: Buffer) {
        // SAFETY: it lies in the window, and nothing writes a pending request.
        let request = self.reach(buffer).map(|memory| unsafe { memory.as_ref() });
        if let Ok(Ok(request)) = request.map(TryFrom::try_from) {
            self.send_mad(to, request);
        }
    }

    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        self.answers.pop_front().map(|answer| *mad = answer).is_some()
    }
}
