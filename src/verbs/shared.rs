//! What all queue pairs of a port share: the pools, the completion queue and the receive queue.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::{io, ptr, ptr::NonNull, sync::Arc};

use ibverbs_sys as ffi;
use ipoib_netstack::adapter::{DeviceAddress, LKey, Region, Regions};

use super::device::{Device, Owned, check, set_nonblocking};
use super::errors;
use crate::memory::Mapping;
use crate::{Error, PoolMemory};

/// Where the adapter finds a dma-buf's first byte. It is ours to choose, and no CPU has it.
const DMABUF_ADDRESS: u64 = 1 << 60;

/// The fields are in the order in which they must be dropped.
pub(super) struct Shared {
    receive_queue: Option<Owned<ffi::ibv_srq>>,
    completion_queue: Owned<ffi::ibv_cq>,
    channel: Owned<ffi::ibv_comp_channel>,
    _registrations: [Owned<ffi::ibv_mr>; 2],
    #[cfg_attr(not(feature = "cli"), expect(dead_code, reason = "it keeps the regions valid"))]
    pub(super) mapping: Arc<Mapping>,
    pub(super) device: Arc<Device>,
    /// How many receives may be posted at once.
    pub(super) receive_depth: u32,
    /// The send pool's address for the CPU, less its address for the adapter.
    send_bias: u64,
}

impl Shared {
    /// Takes each pool's bytes and most outstanding requests, for sends and then for receives.
    pub(super) fn new(
        device: Arc<Device>,
        memory: &PoolMemory,
        [send_bytes, receive_bytes]: [usize; 2],
        [sends, receives]: [u32; 2],
    ) -> Result<(Self, Regions), Error> {
        let len = Mapping::len_for(send_bytes, receive_bytes);
        let mapping = Mapping::new(memory, len)?;
        let [send_pool, receive_pool] = mapping.split(send_bytes, receive_bytes);
        let unregistered = |error| match mapping.dmabuf(send_pool) {
            Some(_) => errors::dmabuf_registration(&error),
            None => errors::registration(memory, len, &error),
        };
        let read_only = ffi::ibv_access_flags(0);
        let writable = ffi::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE;
        let (send_registration, send) =
            register(&device, &mapping, send_pool, read_only).map_err(unregistered)?;
        let (receive_registration, receive) =
            register(&device, &mapping, receive_pool, writable).map_err(unregistered)?;

        let channel = create_channel(&device)
            .map_err(|error| errors::failure("create a completion channel", &error))?;
        let completion_queue =
            create_completion_queue(&device, &channel, sends.saturating_add(receives))
                .map_err(|error| errors::failure("create the completion queue", &error))?;
        let shared_depth = receives.max(1).min(device.limits.shared_queue_depth);
        let receive_queue = create_receive_queue(&device, shared_depth)
            .map_err(|error| errors::failure("create the shared receive queue", &error))?;
        let receive_depth = match receive_queue {
            Some(_) => shared_depth,
            None => receives.min(device.limits.queue_depth),
        };
        let shared = Self {
            receive_queue,
            completion_queue,
            channel,
            _registrations: [send_registration, receive_registration],
            mapping: mapping.into(),
            device,
            receive_depth,
            send_bias: (send_pool.addr().get() as u64).wrapping_sub(send.address.get()),
        };
        Ok((shared, Regions::new(send, receive)))
    }

    /// What an inline send names in place of a device address, since the CPU makes that copy.
    pub(super) fn for_the_cpu(&self, address: DeviceAddress) -> DeviceAddress {
        DeviceAddress::new(address.get().wrapping_add(self.send_bias))
    }

    pub(super) fn completion_queue(&self) -> *mut ffi::ibv_cq {
        self.completion_queue.raw()
    }

    /// `None` on an adapter that has no shared receive queues.
    pub(super) fn receive_queue(&self) -> Option<*mut ffi::ibv_srq> {
        self.receive_queue.as_ref().map(Owned::raw)
    }

    /// Readable once the completion queue has raised the interrupt that was asked for.
    pub(super) fn interrupts(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps this descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.channel.raw()).fd) }
    }

    pub(super) fn request_interrupt(&self) -> io::Result<()> {
        let request = self.device.operations().req_notify_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the queue is live, and belongs to this context.
        check(unsafe { request(self.completion_queue(), 0) })
    }

    pub(super) fn acknowledge_interrupt(&self) {
        let (mut queue, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live, and so is its only queue.
        unsafe {
            if ffi::ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0 {
                ffi::ibv_ack_cq_events(queue, 1);
            }
        }
    }

    /// The error is the provider's negative result.
    pub(super) fn poll(&self, batch: &mut [ffi::ibv_wc]) -> Result<usize, c_int> {
        let poll = self.device.operations().poll_cq.ok_or(-libc::EOPNOTSUPP)?;
        let room = c_int::try_from(batch.len()).unwrap_or(c_int::MAX);
        // SAFETY: the queue is live, and the batch has room for that many.
        let result = unsafe { poll(self.completion_queue(), room, batch.as_mut_ptr()) };
        usize::try_from(result).map_err(|_| result)
    }
}

fn register(
    device: &Device,
    mapping: &Mapping,
    pool: NonNull<[u8]>,
    access: ffi::ibv_access_flags,
) -> io::Result<(Owned<ffi::ibv_mr>, Region)> {
    let (domain, access, dmabuf) = (device.domain(), access.0 as c_int, mapping.dmabuf(pool));
    // `ibv_reg_mr` makes the adapter's address for the region equal to the CPU's.
    let address = dmabuf.map_or(pool.addr().get() as u64, |(_, offset)| DMABUF_ADDRESS + offset);
    // SAFETY: the domain is live, and the caller drops the registration before the pool's mapping.
    let (registration, lkey) = unsafe {
        let raw = match dmabuf {
            Some((buffer, offset)) => ffi::ibv_reg_dmabuf_mr(
                domain,
                offset,
                pool.len(),
                address,
                buffer.as_raw_fd(),
                access,
            ),
            None => ffi::ibv_reg_mr(domain, pool.as_ptr().cast(), pool.len(), access),
        };
        (Owned::new(raw, ffi::ibv_dereg_mr)?, (*raw).lkey)
    };
    Ok((registration, Region::new(pool, DeviceAddress::new(address), LKey::new(lkey))))
}

fn create_channel(device: &Device) -> io::Result<Owned<ffi::ibv_comp_channel>> {
    /// On a removed adapter the queue cannot be destroyed, and libibverbs would keep the descriptor.
    unsafe extern "C" fn destroy(channel: *mut ffi::ibv_comp_channel) -> c_int {
        // SAFETY: the channel is live unless it was destroyed, and nothing reads it any more.
        unsafe {
            match ffi::ibv_destroy_comp_channel(channel) {
                0 => 0,
                _ => libc::close((*channel).fd),
            }
        }
    }
    // SAFETY: the context is live, and the new channel holds an open descriptor.
    unsafe {
        let channel = Owned::new(ffi::ibv_create_comp_channel(device.context()), destroy)?;
        set_nonblocking(BorrowedFd::borrow_raw((*channel.raw()).fd))?;
        Ok(channel)
    }
}

fn create_completion_queue(
    device: &Device,
    channel: &Owned<ffi::ibv_comp_channel>,
    depth: u32,
) -> io::Result<Owned<ffi::ibv_cq>> {
    let depth = c_int::try_from(depth.max(1)).unwrap_or(c_int::MAX);
    // SAFETY: the context and the channel are live, and the caller drops the queue before them.
    unsafe {
        let raw = ffi::ibv_create_cq(device.context(), depth, ptr::null_mut(), channel.raw(), 0);
        Owned::new(raw, ffi::ibv_destroy_cq)
    }
}

fn create_receive_queue(device: &Device, depth: u32) -> io::Result<Option<Owned<ffi::ibv_srq>>> {
    if depth == 0 {
        return Ok(None);
    }
    let attr = ffi::ibv_srq_attr { max_wr: depth, max_sge: 1, srq_limit: 0 };
    let mut init = ffi::ibv_srq_init_attr { attr, ..Default::default() };
    // SAFETY: the domain is live, and the caller drops the queue before it.
    match unsafe {
        Owned::new(ffi::ibv_create_srq(device.domain(), &mut init), ffi::ibv_destroy_srq)
    } {
        Err(error) if error.kind() == io::ErrorKind::Unsupported => Ok(None),
        result => result.map(Some),
    }
}
