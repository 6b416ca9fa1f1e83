//! The transport alone, on an adapter small enough to read, which the other parts' tests share.
#![allow(unsafe_code)]

use core::ptr::NonNull;
use std::collections::VecDeque;

use smoltcp::time::Instant;

use super::{Context, Finished, HandleId, QueueId, Restart, Transport};
use crate::adapter::*;
use crate::link::ids::{StationId, StationTag};
use crate::link::table::Slab;
use crate::{Config, Counters, DropReason, Error, ErrorKind, Gid, Guid, Lid, PKey, Qpn};

pub const OWN_LID: Lid = Lid::new(7);

/// A port that hears what it sends to itself. Its device addresses are offsets into `memory`.
#[derive(Default)]
pub struct Loopback {
    memory: Option<NonNull<[u8]>>,
    receives: VecDeque<ReceiveRequest>,
    completions: VecDeque<Completion>,
    opened: u32,
    pub queues: Vec<Qpn>,
    pub handles: Vec<Option<Path>>,
    pub attached: Vec<Gid>,
    /// The LID and the queue pair of each send.
    pub sent: Vec<(Lid, Qpn)>,
    pub mads: VecDeque<[u8; MAD_LEN]>,
    pub send_error: Option<WorkError>,
    pub loses_datagrams: bool,
    pub skips_writes: bool,
    pub refuses_restarts: bool,
}

impl Drop for Loopback {
    fn drop(&mut self) {
        if let Some(memory) = self.memory {
            // SAFETY: `register` leaked this box, and the pools go with the adapter.
            drop(unsafe { Box::from_raw(memory.as_ptr()) });
        }
    }
}

// SAFETY: the regions are the two halves of one zeroed allocation that lives as long as the adapter,
// and it touches them only inside `post_send`, within the buffers of posted requests.
unsafe impl Adapter for Loopback {
    fn register(&mut self, send: usize, receive: usize, _: u32, _: u32) -> Result<Regions, Error> {
        let memory = NonNull::from(Box::leak(vec![0_u8; send + receive + 64].into_boxed_slice()));
        self.memory = Some(memory);
        let padding = memory.cast::<u8>().align_offset(64);
        let region = |start, len| {
            // SAFETY: `start` is within the allocation.
            let first = unsafe { memory.cast::<u8>().add(start) };
            let address = DeviceAddress::new(start as u64);
            Region::new(NonNull::slice_from_raw_parts(first, len), address, LKey::new(1))
        };
        Ok(Regions::new(region(padding, send), region(padding + send, receive)))
    }

    fn port(&mut self) -> Result<PortInfo, Error> {
        let port = PortInfo::new(Gid::link_local(Guid::new(0x11)));
        Ok(PortInfo { state: PortState::Active, lid: OWN_LID, sm_lid: Lid::new(1), ..port })
    }

    fn pkey(&mut self, _: u16) -> Result<PKey, Error> {
        Ok(PKey::DEFAULT)
    }

    fn open_queue(&mut self, _: &QueueConfig) -> Result<Qpn, Error> {
        self.opened += 1;
        self.queues.push(Qpn::new(0x100 + self.opened));
        Ok(Qpn::new(0x100 + self.opened))
    }

    fn restart_queue(&mut self, _: Qpn) -> Result<(), Error> {
        if self.refuses_restarts { Err(Error::new(ErrorKind::Other, "no", "none")) } else { Ok(()) }
    }

    fn close_queue(&mut self, queue: Qpn) {
        self.queues.remove(self.queues.iter().position(|&open| open == queue).unwrap());
    }

    fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error> {
        self.handles.push(Some(*path));
        Ok(AddressHandle::new(self.handles.len() as u32 - 1))
    }

    fn destroy_address(&mut self, address: AddressHandle) {
        self.handles[address.get() as usize].take().unwrap();
    }

    fn attach(&mut self, _: Qpn, group: Gid, _: Lid) -> Result<(), Error> {
        self.attached.push(group);
        Ok(())
    }

    fn detach(&mut self, _: Qpn, group: Gid, _: Lid) {
        self.attached.remove(self.attached.iter().position(|&other| other == group).unwrap());
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        for send in requests {
            if let Some(error) = self.send_error {
                self.completions.push_back(Completion::Failed(send.id, error));
                continue;
            }
            let lid = self.handles[send.address.get() as usize].unwrap().lid;
            self.sent.push((lid, send.remote_qpn));
            self.completions.push_back(Completion::Sent(send.id));
            let loops = (lid, send.remote_qpn) == (OWN_LID, send.queue) && !self.loses_datagrams;
            let Some(receive) = loops.then(|| self.receives.pop_front()).flatten() else {
                continue;
            };
            let len = send.buffer.len + 40;
            assert!(len <= receive.buffer.len);
            if !self.skips_writes {
                let memory = self.memory.unwrap().cast::<u8>();
                let [from, to] = [send.buffer, receive.buffer].map(|it| it.address.get() as usize);
                // SAFETY: both buffers are posted, lie in different regions and are long enough.
                unsafe { memory.add(from).copy_to(memory.add(to + 40), send.buffer.len as usize) };
            }
            let received = Received::new(send.queue, len, OWN_LID, send.queue, false);
            self.completions.push_back(Completion::Received(receive.id, received));
        }
        requests.len()
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        self.receives.extend(requests);
        requests.len()
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        let count = completions.len().min(self.completions.len());
        completions[..count].fill_with(|| self.completions.pop_front().unwrap());
        Ok(count)
    }

    fn poll_event(&mut self) -> Option<Event> {
        None
    }
}

impl Management for Loopback {
    fn send_mad(&mut self, _: Lid, mad: &[u8; MAD_LEN]) {
        self.mads.push_back(*mad);
    }

    fn receive_mad(&mut self, _: &mut [u8; MAD_LEN]) -> bool {
        false
    }
}

impl Context<Loopback> {
    pub fn for_test() -> Self {
        let transport = Transport::new(Loopback::default(), &Config::smallest(), 64).unwrap();
        Self { transport, counters: Counters::default(), now: Instant::ZERO }
    }

    /// For its public fields. Replacing the adapter would free the pools under the transport.
    pub fn adapter(&mut self) -> &mut Loopback {
        self.transport.dma.control()
    }

    /// Posts what is staged, and takes all completions.
    pub fn exchange(&mut self) -> Vec<Finished> {
        self.transport.post_sends();
        let count = self.transport.fetch().unwrap();
        (0..count).map(|_| self.transport.finish().unwrap()).collect()
    }
}

pub fn first_station() -> StationId {
    Slab::<(), StationTag>::new(1).insert(()).unwrap()
}

fn stage_one(cx: &mut Context<Loopback>) -> (QueueId, HandleId) {
    let queue = cx.transport.open_queue(&QueueConfig::default(), Some(first_station())).unwrap();
    let handle = cx.transport.create_handle(&Path::default()).unwrap();
    let slot = cx.transport.send_pool_mut().take().unwrap();
    cx.transport.stage(slot, 0..60, (queue, handle, Qpn::new(9)));
    (queue, handle)
}

#[test]
fn a_queue_pair_and_a_handle_outlive_their_owner_until_the_last_send_completes() {
    let mut cx = Context::for_test();
    let (queue, handle) = stage_one(&mut cx);
    let qpn = cx.transport.qpn(queue);
    cx.transport.disown_queue(queue);
    cx.transport.disown_handle(handle);
    assert_eq!((cx.adapter().queues.len(), cx.adapter().handles[0].is_some()), (1, true));
    assert_eq!((cx.transport.station_of(qpn), cx.transport.audit(0, 0)), (None, Ok(())));

    assert!(matches!(cx.exchange()[..], [Finished::Sent { len: 60, .. }]));
    assert_eq!((cx.adapter().queues.len(), cx.adapter().handles[0]), (0, None));
    assert_eq!(cx.transport.send_pool().free_slots(), Config::smallest().send_slots);
}

#[test]
fn a_cached_handle_id_is_not_revived_by_the_next_handle_in_its_place() {
    let mut cx = Context::for_test();
    let old = cx.transport.create_handle(&Path::default()).unwrap();
    cx.transport.set_current(old, true);
    cx.transport.disown_handle(old);
    let new = cx.transport.create_handle(&Path::default()).unwrap();
    cx.transport.set_current(new, true);
    assert_eq!(old.index(), new.index());
    assert_eq!((cx.transport.is_current(old), cx.transport.is_current(new)), (false, true));
}

#[test]
fn a_failed_send_stalls_posting_until_its_queue_pair_has_restarted() {
    let mut cx = Context::for_test();
    cx.adapter().send_error = Some(WorkError::Length);
    stage_one(&mut cx);
    let failure = cx.exchange().remove(0);
    cx.transport.count_failure(&mut cx.counters, &failure);
    assert!(cx.transport.is_stalled());
    assert_eq!(cx.counters.dropped(DropReason::SendError), 1);
    assert_eq!(cx.transport.first_failure().unwrap().error, WorkError::Length);

    assert!(matches!(cx.transport.restart_queues(&mut cx.counters), Ok(Restart::Done)));
    assert_eq!((cx.transport.is_stalled(), cx.counters.queue_restarts), (false, 1));
}

#[test]
fn a_restart_waits_for_posted_sends_and_names_the_station_whose_queue_pair_is_broken() {
    let mut cx = Context::for_test();
    cx.adapter().refuses_restarts = true;
    stage_one(&mut cx);
    cx.transport.post_sends();
    cx.transport.stall(None);
    assert!(matches!(cx.transport.restart_queues(&mut cx.counters), Ok(Restart::Waiting)));
    cx.exchange();
    let restart = cx.transport.restart_queues(&mut cx.counters);
    assert!(matches!(restart, Ok(Restart::Broken(station)) if station == first_station()));
}
