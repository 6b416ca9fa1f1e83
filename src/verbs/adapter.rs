//! The adapter's contract, on a verbs port.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::{mem, sync::Arc};

use ipoib_netstack::adapter::{
    Adapter, AddressHandle, Completion, Event, MAD_LEN, Management, Path, PortInfo, QueueConfig,
    ReceiveRequest, Regions, SendRequest,
};
use ipoib_netstack::{Gid, Guid, Lid, PKey, Qpn, Rate};
use rustix::event::{Timespec, epoll};

use super::device::{Device, PortAttributes};
use super::events::Events;
use super::queue_pair::Address;
use super::queues::Queues;
use super::shared::Shared;
use super::umad::{SaAddress, Umad};
use super::{discover, errors};
use crate::{Error, ErrorKind, PoolMemory};

/// Every subnet administrator answers to this GUID under its subnet's prefix.
const SA_GUID: u64 = 0x0200_0000_0000_0002;

/// No port of an mlx4 adapter is faster than this, in Mb/s.
const FDR: u32 = 56_000;
/// The last rate code that mlx4 adapters know.
const LAST_CLASSIC_RATE: u8 = 10;

const COMPLETIONS: u64 = 0;
const NOTICES: u64 = 1;
const ANSWERS: u64 = 2;
const CHORES: u64 = 3;

pub(crate) struct VerbsPort {
    /// Exists once the pools are registered.
    queues: Option<Queues>,
    events: Events,
    umad: Umad,
    device: Arc<Device>,
    name: String,
    number: u8,
    attributes: PortAttributes,
    /// The entries that were read since the port last changed. Each costs a firmware command.
    pkeys: BTreeMap<u16, PKey>,
    memory: PoolMemory,
    epoll: OwnedFd,
    awaits_interrupt: bool,
    has_just_attached: bool,
}

impl VerbsPort {
    pub(crate) fn first_active(memory: &PoolMemory) -> Result<Self, Error> {
        let (name, device, number) = discover::first_active()?;
        Self::new(name, device, number, memory)
    }

    /// The port need not be active.
    pub(crate) fn open(name: &str, port: Option<u8>, memory: &PoolMemory) -> Result<Self, Error> {
        let (device, number) = discover::named(name, port)?;
        Self::new(name.to_owned(), device, number, memory)
    }

    pub(super) fn new(
        name: String,
        device: Device,
        number: u8,
        memory: &PoolMemory,
    ) -> Result<Self, Error> {
        let device = Arc::new(device);
        let port = Self {
            queues: None,
            events: Events::new(Arc::clone(&device), number),
            umad: Umad::open(&name, number)?,
            attributes: discover::query(&device, number)?,
            device,
            name,
            number,
            pkeys: BTreeMap::new(),
            memory: memory.clone(),
            epoll: epoll::create(epoll::CreateFlags::CLOEXEC)
                .map_err(|error| errors::failure("create an epoll descriptor", &error.into()))?,
            awaits_interrupt: false,
            has_just_attached: false,
        };
        port.watch(port.device.notices(), NOTICES)?;
        port.watch(port.umad.as_fd(), ANSWERS)?;
        Ok(port)
    }

    /// The adapter's name and the port's number.
    pub(crate) fn location(&self) -> (&str, u8) {
        (&self.name, self.number)
    }

    #[cfg(feature = "cli")]
    pub(crate) fn memory(&self) -> Option<Arc<crate::memory::Mapping>> {
        Some(self.queues.as_ref()?.shared.mapping.clone())
    }

    fn watch(&self, fd: BorrowedFd<'_>, source: u64) -> Result<(), Error> {
        epoll::add(&self.epoll, fd, epoll::EventData::new_u64(source), epoll::EventFlags::IN)
            .map_err(|error| errors::failure("watch the adapter's descriptors", &error.into()))
    }

    fn sa_address(&mut self) -> SaAddress {
        let mut gid = self.attributes.info.gid.octets();
        gid[8..].copy_from_slice(&SA_GUID.to_be_bytes());
        SaAddress {
            service_level: self.attributes.sm_service_level,
            pkey_index: self.find_default_partition().unwrap_or(0),
            gid: self.attributes.needs_grh.then_some(Gid::new(gid)),
        }
    }

    /// The index of the default P_Key. Limited membership will do, as the administrator's is full.
    fn find_default_partition(&mut self) -> Option<u16> {
        (0..self.attributes.info.pkey_count)
            .find(|&index| self.pkey(index).is_ok_and(|key| key.same_partition(PKey::DEFAULT)))
    }
}

/// Asks for pacing only on a path that is slower than the port. mlx4's provider and older ones of
/// mlx5 give the code to the adapter unchecked, and mlx5 has only four bits for it.
fn static_rate(path: Rate, port: Rate) -> Rate {
    match (path.megabits(), port.megabits()) {
        // A code that we do not know is newer, and so faster, than all that we do.
        (None, _) => Rate::default(),
        (Some(path), Some(port)) if path >= port => Rate::default(),
        (Some(path), Some(..=FDR)) => (0..=LAST_CLASSIC_RATE)
            .map(Rate::from_code)
            .filter(|rate| rate.megabits() <= Some(path))
            .max_by_key(|rate| rate.megabits())
            .unwrap_or_default(),
        _ => path,
    }
}

fn registered(queues: &mut Option<Queues>) -> Result<&mut Queues, Error> {
    queues.as_mut().ok_or(Error::new(
        ErrorKind::InvalidInput,
        "the pools are not registered",
        "call `register` first",
    ))
}

/// Calls `post` on what is left until it takes nothing, and returns how many it took in all.
fn post_all<Request>(requests: &[Request], mut post: impl FnMut(&[Request]) -> usize) -> usize {
    let mut taken = 0;
    while taken < requests.len() {
        match post(&requests[taken..]) {
            0 => break,
            more => taken += more,
        }
    }
    taken
}

// SAFETY: the regions are the two halves of a mapping that `Shared` owns, which is registered once
// and which every queue pair keeps alive, for ever if it cannot be destroyed. The ledger completes
// a request only after the adapter has reported it or a later send, or after a reset. libibverbs
// supplies the barriers in its posts and polls, and assumes coherent DMA, which the DMA probe tests.
unsafe impl Adapter for VerbsPort {
    fn register(
        &mut self,
        send_bytes: usize,
        receive_bytes: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error> {
        if self.queues.is_some() {
            let cause = "the pools are already registered";
            let remedy = "open the port again for a second link";
            return Err(Error::new(ErrorKind::InvalidInput, cause, remedy));
        }
        let device = Arc::clone(&self.device);
        let (shared, regions) =
            Shared::new(device, &self.memory, [send_bytes, receive_bytes], [sends, receives])?;
        self.watch(shared.interrupts(), COMPLETIONS)?;
        let queues = Queues::new(shared, self.number, sends)?;
        self.watch(queues.chores(), CHORES)?;
        self.queues = Some(queues);
        Ok(regions)
    }

    fn port(&mut self) -> Result<PortInfo, Error> {
        self.attributes = discover::query(&self.device, self.number)?;
        let mut info = self.attributes.info;
        if info.gid.guid() == Guid::default() {
            return Err(errors::no_guid(&self.name, self.number));
        }
        if self.attributes.is_rate_clamped {
            info.rate = discover::exact_rate(&self.name, self.number).unwrap_or(info.rate);
            self.attributes.info = info;
        }
        Ok(info)
    }

    fn pkey(&mut self, index: u16) -> Result<PKey, Error> {
        if let Some(&pkey) = self.pkeys.get(&index) {
            return Ok(pkey);
        }
        let pkey = self.device.pkey(self.number, index).map_err(|error| {
            match self.events.check_gone() {
                true => errors::failure("read the P_Key table", &rustix::io::Errno::NODEV.into()),
                false => errors::failure(&format!("read entry {index} of the P_Key table"), &error),
            }
        })?;
        self.pkeys.insert(index, pkey);
        Ok(pkey)
    }

    fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error> {
        registered(&mut self.queues)?.open(*config, &mut self.events)
    }

    fn stop_queue(&mut self, queue: Qpn) {
        if let Some(Err(error)) = self.queues.as_mut().map(|it| it.stop(queue, &mut self.events)) {
            log::debug!("stopping queue pair {queue}: {error}");
        }
    }

    fn restart_queue(&mut self, queue: Qpn) -> Result<(), Error> {
        registered(&mut self.queues)?.restart(queue, &mut self.events)
    }

    fn close_queue(&mut self, queue: Qpn) {
        if let Some(queues) = &mut self.queues {
            queues.close(queue, &mut self.events);
        }
    }

    fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error> {
        let mut path = *path;
        path.is_global |= self.attributes.needs_grh;
        path.rate = static_rate(path.rate, self.attributes.info.rate);
        let address = Address::new(Arc::clone(&self.device), self.number, &path)
            .map_err(|error| errors::failure("create an address handle", &error))?;
        Ok(registered(&mut self.queues)?.add_address(address))
    }

    fn destroy_address(&mut self, address: AddressHandle) {
        if let Some(queues) = &mut self.queues {
            queues.remove_address(address);
        }
    }

    fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error> {
        let attached = registered(&mut self.queues)?.pair(queue)?.attach(group, lid);
        self.has_just_attached = true;
        attached.map_err(|error| errors::failure(&format!("attach to group {group}"), &error))
    }

    fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid) {
        if let Ok(pair) = registered(&mut self.queues).and_then(|queues| queues.pair(queue)) {
            pair.detach(group, lid);
        }
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        let Some(queues) = &mut self.queues else { return 0 };
        // SAFETY: the caller's promise is passed on.
        post_all(requests, |rest| unsafe { queues.post_sends(rest, false, &mut self.events) })
    }

    unsafe fn post_send_inline(&mut self, request: &SendRequest) -> bool {
        let Some(queues) = &mut self.queues else { return false };
        let max_inline = queues.pair(request.queue).map_or(0, |pair| pair.config().max_inline);
        let mut request = *request;
        request.buffer.address = queues.shared.for_the_cpu(request.buffer.address);
        // SAFETY: the caller's promise is passed on. It also makes the buffer readable by the CPU.
        (1..=max_inline).contains(&request.buffer.len)
            && unsafe { queues.post_sends(&[request], true, &mut self.events) } == 1
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        let Some(queues) = &mut self.queues else { return 0 };
        // SAFETY: the caller's promise is passed on.
        post_all(requests, |rest| unsafe { queues.post_receives(rest) })
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        self.queues.as_mut().map_or(Ok(0), |queues| queues.poll(completions, &mut self.events))
    }

    fn poll_event(&mut self) -> Option<Event> {
        if let Some(queues) = &mut self.queues {
            queues.do_chore(&mut self.events);
        }
        let event = self.events.next()?;
        if matches!(event, Event::PortDown | Event::PortChanged | Event::Reregister) {
            self.pkeys.clear();
            // The caller meets any failure when it reads the port itself.
            let _ = self.port();
        }
        Some(event)
    }

    fn arm(&mut self) {
        let mut buffer = [MaybeUninit::uninit(); 4];
        let ready = epoll::wait(&self.epoll, &mut buffer, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            match ({ event.data }.u64(), &self.queues) {
                (COMPLETIONS, Some(queues)) => {
                    queues.shared.acknowledge_interrupt();
                    self.awaits_interrupt = false;
                }
                (NOTICES, _) => self.events.read(),
                (ANSWERS, _) => self.umad.expect_packet(),
                // The next `poll_event` does the chore.
                _ => {}
            }
        }
        if let Some(queues) = self.queues.as_ref().filter(|_| !self.awaits_interrupt) {
            self.awaits_interrupt = queues.shared.request_interrupt().is_ok();
        }
    }
}

impl Management for VerbsPort {
    fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]) {
        let address = self.sa_address();
        if let Err(error) = self.umad.send(to, address, mad) {
            log::debug!("a request to the subnet administrator at LID {to} was not sent: {error}");
        }
    }

    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        // A granted join leads to an attach, which is a firmware command. So the next answer waits
        // a turn, in which receives are served. The descriptor stays readable meanwhile.
        !mem::take(&mut self.has_just_attached) && self.umad.receive(mad)
    }
}

impl AsFd for VerbsPort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_path_slower_than_the_port_is_paced() {
        // From `enum ibv_rate`.
        let [unpaced, gbps_10, gbps_56, gbps_200] = [0, 3, 12, 17].map(Rate::from_code);
        assert_eq!(static_rate(gbps_56, gbps_56), unpaced);
        assert_eq!(static_rate(gbps_200, gbps_56), unpaced);
        assert_eq!(static_rate(gbps_10, gbps_56), gbps_10);
        assert_eq!(static_rate(gbps_56, Rate::default()), gbps_56);
        assert_eq!(static_rate(Rate::from_code(63), gbps_56), unpaced);
    }

    #[test]
    fn a_port_that_may_be_an_mlx4s_is_paced_at_the_next_rate_that_those_know() {
        let rate = |gigabits: u32| Rate::from_megabits(gigabits * 1000).unwrap();
        for (path, paced) in [(14, 10), (25, 20), (28, 20), (50, 40), (30, 30), (5, 5)] {
            assert_eq!(static_rate(rate(path), rate(56)), rate(paced));
            assert_eq!(static_rate(rate(path), rate(100)), rate(path));
        }
    }
}
