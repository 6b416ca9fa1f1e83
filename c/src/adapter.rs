//! The adapter's traits, on a C program's callbacks.

use alloc::format;
use core::ffi::c_int;
use core::ptr::NonNull;

use ipoib_netstack::adapter::{
    self, Adapter, AddressHandle, Cache, DeviceAddress, Event, LKey, MAD_LEN, Management,
    PortState, QueueConfig, ReceiveRequest, Received, Region, Regions, SendRequest, WorkError,
    WorkId,
};
use ipoib_netstack::{Error, ErrorKind, Gid, Lid, Mtu, PKey, Qpn, Rate};

use crate::calls::*;
use crate::error::*;

/// The callbacks see no keys, since there is one memory.
const LKEY: LKey = LKey::new(1);

pub(crate) struct Foreign {
    calls: AdapterCalls,
    memory: Memory,
    is_started: bool,
}

/// Calls a callback, and gives `None` if it is null.
macro_rules! call {
    ($adapter:ident.$name:ident($($argument:expr),*)) => {
        // SAFETY: the caller of `Foreign::new` vouches for the callbacks.
        $adapter.calls.$name.map(|call| unsafe { call($adapter.calls.context $(, $argument)*) })
    };
}

fn check(callback: &str, result: Option<c_int>) -> Result<(), Error> {
    let kind = match result.unwrap_or(IPOIB_OK) {
        IPOIB_OK.. => return Ok(()),
        IPOIB_EXHAUSTED => ErrorKind::Exhausted,
        IPOIB_GONE => ErrorKind::AdapterGone,
        IPOIB_DOWN => ErrorKind::NotReady,
        IPOIB_CANNOT_REGISTER => ErrorKind::Memory,
        _ => ErrorKind::Other,
    };
    let text = text_of(result.unwrap_or_default()).to_string_lossy();
    Err(Error::new(kind, format!("the adapter's {callback} says: {text}"), "see that callback"))
}

impl Foreign {
    /// # Safety
    ///
    /// The callbacks and the memory are as the header says, until this is dropped.
    pub unsafe fn new(calls: AdapterCalls, memory: Memory) -> Result<Self, Error> {
        macro_rules! has {
            ($($name:ident)*) => { $(calls.$name.is_some())&&* };
        }
        let is_complete = has!(start stop port pkey open_queue restart_queue close_queue create_address
            destroy_address attach detach post_send post_receive poll send_mad receive_mad);
        is_complete.then_some(Self { calls, memory, is_started: false }).ok_or_else(null_pointer)
    }

    fn region(&self, offset: usize, len: usize) -> Option<Region> {
        let start = NonNull::new(self.memory.start.cast::<u8>().wrapping_add(offset))?;
        let address = DeviceAddress::new(self.memory.device_address).offset(offset);
        let fits =
            offset.checked_add(len)? <= self.memory.size && start.addr().get().is_multiple_of(64);
        fits.then(|| Region::new(NonNull::slice_from_raw_parts(start, len), address, LKEY))
    }
}

impl Drop for Foreign {
    fn drop(&mut self) {
        if self.is_started {
            call!(self.stop());
        }
    }
}

// SAFETY: the regions are disjoint parts of the memory, which is zeroed here. The C program gives the
// other guarantees.
unsafe impl Adapter for Foreign {
    fn register(
        &mut self,
        send_bytes: usize,
        receive_bytes: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error> {
        let regions = self.region(0, send_bytes).zip(self.region(send_bytes, receive_bytes));
        let (send, receive) =
            regions.filter(|_| !self.memory.start.is_null()).ok_or_else(|| {
                let cause = format!(
                    "the pools need {} bytes that are aligned to 64",
                    send_bytes + receive_bytes
                );
                Error::new(ErrorKind::Memory, cause, "give more memory, or configure fewer slots")
            })?;
        // SAFETY: both regions lie in the memory, and the device has not started.
        unsafe { send.memory.cast::<u8>().write_bytes(0, send_bytes + receive_bytes) };
        check("start", call!(self.start(sends, receives)))?;
        self.is_started = true;
        Ok(Regions::new(send, receive))
    }

    fn cache(&mut self) -> Option<&mut dyn Cache> {
        let hooks = [self.calls.before_send, self.calls.before_receive, self.calls.after_receive];
        if hooks.iter().any(Option::is_some) { Some(self) } else { None }
    }

    fn port(&mut self) -> Result<adapter::PortInfo, Error> {
        let mut given = PortInfo::default();
        check("port", call!(self.port(&raw mut given)))?;
        let mut info = adapter::PortInfo::new(Gid::new(given.gid));
        info.state = match given.state {
            IPOIB_PORT_ACTIVE => PortState::Active,
            IPOIB_PORT_INITIALIZING => PortState::Initializing,
            _ => PortState::Down,
        };
        (info.lid, info.sm_lid) = (Lid::new(given.lid), Lid::new(given.sm_lid));
        (info.mtu, info.pkey_count) = (mtu_of(given.mtu)?, given.pkey_count);
        info.rate = Rate::from_megabits(given.megabits).unwrap_or_default();
        Ok(info)
    }

    fn pkey(&mut self, index: u16) -> Result<PKey, Error> {
        let mut pkey = 0;
        check("pkey", call!(self.pkey(index, &raw mut pkey))).map(|()| PKey::new(pkey))
    }

    fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error> {
        let (mut queue, &QueueConfig { pkey_index, qkey, send_depth, .. }) = (0, config);
        check(
            "open_queue",
            call!(self.open_queue(pkey_index, qkey.get(), send_depth, &raw mut queue)),
        )?;
        Ok(Qpn::new(queue))
    }

    fn stop_queue(&mut self, queue: Qpn) {
        call!(self.stop_queue(queue.get()));
    }

    fn restart_queue(&mut self, queue: Qpn) -> Result<(), Error> {
        check("restart_queue", call!(self.restart_queue(queue.get())))
    }

    fn close_queue(&mut self, queue: Qpn) {
        call!(self.close_queue(queue.get()));
    }

    fn create_address(&mut self, path: &adapter::Path) -> Result<AddressHandle, Error> {
        let (mut handle, route) = (0, path.route);
        let path = Path {
            gid: route.gid.octets(),
            flow_label: route.flow_label,
            lid: path.lid.get(),
            service_level: path.service_level,
            rate: path.rate.code(),
            traffic_class: route.traffic_class,
            hop_limit: route.hop_limit,
            is_global: path.is_global,
        };
        check("create_address", call!(self.create_address(&raw const path, &raw mut handle)))?;
        Ok(AddressHandle::new(handle))
    }

    fn destroy_address(&mut self, address: AddressHandle) {
        call!(self.destroy_address(address.get()));
    }

    fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error> {
        check("attach", call!(self.attach(queue.get(), group.octets().as_ptr(), lid.get())))
    }

    fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid) {
        call!(self.detach(queue.get(), group.octets().as_ptr(), lid.get()));
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        let is_taken = |request: &&SendRequest| {
            let work = Work {
                id: request.id.get(),
                // The conformance suite tries a wrong key, which is then a place that does not exist.
                address: if request.buffer.lkey == LKEY {
                    request.buffer.address.get()
                } else {
                    u64::MAX << 12
                },
                length: request.buffer.len,
                queue: request.queue.get(),
                address_handle: request.address.get(),
                remote_qpn: request.remote_qpn.get(),
                remote_qkey: request.remote_qkey.get(),
            };
            call!(self.post_send(&raw const work)) == Some(true)
        };
        requests.iter().take_while(is_taken).count()
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        let is_taken = |ReceiveRequest { id, buffer, .. }: &&ReceiveRequest| {
            let work = Work {
                id: id.get(),
                address: buffer.address.get(),
                length: buffer.len,
                ..Work::default()
            };
            call!(self.post_receive(&raw const work)) == Some(true)
        };
        requests.iter().take_while(is_taken).count()
    }

    fn poll(&mut self, completions: &mut [adapter::Completion]) -> Result<usize, Error> {
        for (count, place) in completions.iter_mut().enumerate() {
            let mut done = Completion::default();
            let found = call!(self.poll(&raw mut done));
            check("poll", found)?;
            if found == Some(0) {
                return Ok(count);
            }
            *place = completion_of(&done);
        }
        Ok(completions.len())
    }

    fn poll_event(&mut self) -> Option<Event> {
        let mut queue = 0;
        Some(match call!(self.poll_event(&raw mut queue))? {
            IPOIB_EVENT_NONE => return None,
            IPOIB_EVENT_PORT_DOWN => Event::PortDown,
            IPOIB_EVENT_REREGISTER => Event::Reregister,
            IPOIB_EVENT_QUEUE_FAILED => Event::QueueFailed(Qpn::new(queue)),
            IPOIB_EVENT_GONE => Event::Gone,
            _ => Event::PortChanged,
        })
    }

    fn arm(&mut self) {
        call!(self.arm());
    }
}

pub(crate) fn mtu_of(bytes: u16) -> Result<Mtu, Error> {
    (1..=5).filter_map(Mtu::from_code).find(|mtu| mtu.bytes() == usize::from(bytes)).ok_or_else(
        || {
            let cause = format!("{bytes} is not an InfiniBand MTU");
            Error::new(ErrorKind::InvalidInput, cause, "expected 256, 512, 1024, 2048 or 4096")
        },
    )
}

fn completion_of(done: &Completion) -> adapter::Completion {
    let id = WorkId::new(done.id);
    let error = match done.status {
        IPOIB_WORK_SENT => return adapter::Completion::Sent(id),
        IPOIB_WORK_RECEIVED => {
            let [queue, source] = [done.queue, done.source_qpn].map(Qpn::new);
            let received =
                Received::new(queue, done.length, Lid::new(done.source_lid), source, done.has_grh);
            return adapter::Completion::Received(id, received);
        }
        IPOIB_WORK_PROTECTION_ERROR => WorkError::Protection,
        IPOIB_WORK_LENGTH_ERROR => WorkError::Length,
        IPOIB_WORK_OPERATION_ERROR => WorkError::Operation,
        IPOIB_WORK_FLUSHED => WorkError::Flushed,
        status => WorkError::Other(status as u32),
    };
    adapter::Completion::Failed(id, error)
}

impl Cache for Foreign {
    unsafe fn before_send(&mut self, lines: NonNull<[u8]>) {
        call!(self.before_send(lines.as_ptr().cast(), lines.len()));
    }

    unsafe fn before_receive(&mut self, lines: NonNull<[u8]>) {
        call!(self.before_receive(lines.as_ptr().cast(), lines.len()));
    }

    unsafe fn after_receive(&mut self, lines: NonNull<[u8]>) {
        call!(self.after_receive(lines.as_ptr().cast(), lines.len()));
    }
}

impl Management for Foreign {
    fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]) {
        call!(self.send_mad(to.get(), mad.as_ptr()));
    }

    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        call!(self.receive_mad(mad.as_mut_ptr())) == Some(true)
    }
}
