//! An open adapter: its context, protection domain, port attributes and events.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::os::fd::BorrowedFd;
use std::{io, ptr::NonNull, slice, sync::Once};

use ibverbs_sys as ffi;
use ipoib_netstack::adapter::{PortInfo, PortState};
use ipoib_netstack::{Gid, Lid, Mtu, PKey, Qpn, Rate};
use rustix::fs::{OFlags, fcntl_getfl, fcntl_setfl};

/// `IBV_QPF_GRH_REQUIRED`, which the generated bindings lack.
const GRH_REQUIRED: u8 = 1;
/// The highest `active_speed`. The kernel reports faster lanes as this too.
const NDR: u8 = 128;

/// Owns one libibverbs object. Whoever holds it drops it before the objects that it was made from.
pub(super) struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: libibverbs objects may be used from any thread, and lock themselves.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// Takes the result of a call that returns a new object, or null with `errno` set.
    ///
    /// # Safety
    ///
    /// Nothing else owns `raw`, and `destroy` is what releases it.
    pub(super) unsafe fn new(
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        NonNull::new(raw).map(|raw| Self { raw, destroy }).ok_or_else(io::Error::last_os_error)
    }

    pub(super) fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A failure leaves the object to the kernel, which frees it with the context.
        // SAFETY: the object is live, and is not used again.
        unsafe { (self.destroy)(self.raw()) };
    }
}

/// Verbs report failure as an error number, or as -1 with `errno` set.
pub(super) fn check(result: c_int) -> io::Result<()> {
    match result {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        number => Err(io::Error::from_raw_os_error(number.saturating_abs())),
    }
}

pub(super) fn set_nonblocking(fd: BorrowedFd<'_>) -> io::Result<()> {
    Ok(fcntl_setfl(fd, fcntl_getfl(fd)? | OFlags::NONBLOCK)?)
}

/// The adapter's limits that matter here.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub(super) ports: u8,
    pub(super) queue_depth: u32,
    /// Zero if it has no shared receive queues.
    pub(super) shared_queue_depth: u32,
}

pub(super) struct PortAttributes {
    pub(super) info: PortInfo,
    pub(super) is_infiniband: bool,
    pub(super) sm_service_level: u8,
    /// Whether every packet needs a GRH, as on a virtual function, which shares its port's LID.
    pub(super) needs_grh: bool,
    /// Whether the port may be faster than `info` says.
    pub(super) is_rate_clamped: bool,
}

/// An asynchronous event, already acknowledged.
#[derive(Clone, Copy)]
pub(super) enum Notice {
    PortDown(u8),
    PortChanged(u8),
    Reregister(u8),
    QueueFailed(Qpn),
    /// The queue pair is in the error state, and takes no more from the shared receive queue.
    QueueDrained(Qpn),
    Fatal,
    Irrelevant,
}

pub(super) struct Device {
    domain: Owned<ffi::ibv_pd>,
    context: Owned<ffi::ibv_context>,
    pub(super) limits: Limits,
}

impl Device {
    /// Calls libibverbs directly: `ibverbs::Device::open` refuses an adapter whose port 1 is down.
    pub(super) fn open(name: &str) -> io::Result<Self> {
        protect_from_fork();
        let context = open_context(name)?;
        let mut attributes = ffi::ibv_device_attr::default();
        // SAFETY: the context is live.
        check(unsafe { ffi::ibv_query_device(context.raw(), &mut attributes) })?;
        let count = |value: c_int| u32::try_from(value).unwrap_or(0);
        let limits = Limits {
            ports: attributes.phys_port_cnt,
            queue_depth: count(attributes.max_qp_wr),
            shared_queue_depth: count(attributes.max_srq_wr) * u32::from(attributes.max_srq > 0),
        };
        // SAFETY: the context is live, and the new domain is dropped before it.
        let domain = unsafe { Owned::new(ffi::ibv_alloc_pd(context.raw()), ffi::ibv_dealloc_pd) }?;
        let device = Self { domain, context, limits };
        set_nonblocking(device.notices())?;
        Ok(device)
    }

    pub(super) fn context(&self) -> *mut ffi::ibv_context {
        self.context.raw()
    }

    pub(super) fn domain(&self) -> *mut ffi::ibv_pd {
        self.domain.raw()
    }

    /// The data-path verbs, which the C header calls through this table.
    pub(super) fn operations(&self) -> &ffi::ibv_context_ops {
        // SAFETY: the context is live, and its table does not change once it is open.
        unsafe { &(*self.context()).ops }
    }

    /// Readable when [`Device::next_notice`] has something.
    pub(super) fn notices(&self) -> BorrowedFd<'_> {
        // SAFETY: the context keeps this descriptor open for as long as it lives.
        unsafe { BorrowedFd::borrow_raw((*self.context()).async_fd) }
    }

    pub(super) fn port(&self, number: u8) -> io::Result<PortAttributes> {
        let mut port = ffi::ibv_port_attr::default();
        // SAFETY: the context is live, and the old structure is a prefix of the present one.
        check(unsafe { ffi::ibv_query_port(self.context(), number, (&raw mut port).cast()) })?;
        let is_infiniband = u32::from(port.link_layer) != ffi::IBV_LINK_LAYER_ETHERNET;
        // An Ethernet port may have no GID, and must still be known for what it is.
        let gid =
            if is_infiniband { self.gid(number)? } else { self.gid(number).unwrap_or_default() };
        let mut info = PortInfo::new(gid);
        info.state = match port.state {
            ffi::ibv_port_state::IBV_PORT_ACTIVE | ffi::ibv_port_state::IBV_PORT_ACTIVE_DEFER => {
                PortState::Active
            }
            ffi::ibv_port_state::IBV_PORT_INIT | ffi::ibv_port_state::IBV_PORT_ARMED => {
                PortState::Initializing
            }
            _ => PortState::Down,
        };
        info.lid = Lid::new(port.lid);
        info.sm_lid = Lid::new(port.sm_lid);
        info.mtu = u8::try_from(port.active_mtu).ok().and_then(Mtu::from_code).unwrap_or(info.mtu);
        info.rate = rate(port.active_width, port.active_speed);
        info.pkey_count = port.pkey_tbl_len;
        Ok(PortAttributes {
            info,
            is_infiniband,
            sm_service_level: port.sm_sl,
            needs_grh: port.flags & GRH_REQUIRED != 0,
            is_rate_clamped: port.active_speed == NDR,
        })
    }

    fn gid(&self, port: u8) -> io::Result<Gid> {
        let mut gid = ffi::ibv_gid::default();
        // SAFETY: the context is live.
        check(unsafe { ffi::ibv_query_gid(self.context(), port, 0, &mut gid) })?;
        // SAFETY: every view of the union is plain bytes.
        Ok(Gid::new(unsafe { gid.raw }))
    }

    pub(super) fn pkey(&self, port: u8, index: u16) -> io::Result<PKey> {
        let mut pkey = 0;
        // SAFETY: the context is live.
        check(unsafe { ffi::ibv_query_pkey(self.context(), port, index.into(), &mut pkey) })?;
        Ok(PKey::new(u16::from_be(pkey)))
    }

    pub(super) fn next_notice(&self) -> Option<Notice> {
        let mut event = ffi::ibv_async_event::default();
        // SAFETY: the context is live.
        if let Err(error) = check(unsafe { ffi::ibv_get_async_event(self.context(), &mut event) }) {
            return super::errors::means_gone(&error).then_some(Notice::Fatal);
        }
        // SAFETY: called only for the events that name a port.
        let port = || unsafe { event.element.port_num } as u8;
        // SAFETY: called only for the events that name a queue pair, which cannot be destroyed
        // before the event is acknowledged.
        let queue = || Qpn::new(unsafe { (*event.element.qp).qp_num });
        let notice = match event.event_type {
            ffi::IBV_EVENT_PORT_ERR => Notice::PortDown(port()),
            ffi::IBV_EVENT_PORT_ACTIVE
            | ffi::IBV_EVENT_LID_CHANGE
            | ffi::IBV_EVENT_GID_CHANGE
            | ffi::IBV_EVENT_PKEY_CHANGE
            | ffi::IBV_EVENT_SM_CHANGE => Notice::PortChanged(port()),
            ffi::IBV_EVENT_CLIENT_REREGISTER => Notice::Reregister(port()),
            ffi::IBV_EVENT_QP_FATAL | ffi::IBV_EVENT_QP_REQ_ERR | ffi::IBV_EVENT_QP_ACCESS_ERR => {
                Notice::QueueFailed(queue())
            }
            ffi::IBV_EVENT_QP_LAST_WQE_REACHED => Notice::QueueDrained(queue()),
            ffi::IBV_EVENT_DEVICE_FATAL | ffi::IBV_EVENT_CQ_ERR | ffi::IBV_EVENT_SRQ_ERR => {
                Notice::Fatal
            }
            _ => Notice::Irrelevant,
        };
        // SAFETY: the event came from this context, and is acknowledged once.
        unsafe { ffi::ibv_ack_async_event(&mut event) };
        Some(notice)
    }
}

/// On an old kernel, a write after `fork` moves our page of a provider's ring away from the adapter.
/// This makes the providers keep their rings from the child. On a newer kernel it does nothing.
fn protect_from_fork() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        // SAFETY: it takes no argument, and comes before every registration of ours.
        if let Err(error) = check(unsafe { ffi::ibv_fork_init() }) {
            log::debug!("the adapter's queues may not survive a fork: {error}");
        }
    });
}

fn open_context(name: &str) -> io::Result<Owned<ffi::ibv_context>> {
    let mut count = 0;
    // SAFETY: the call only writes the count.
    let list = unsafe { ffi::ibv_get_device_list(&mut count) };
    if list.is_null() {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the list holds `count` devices, each with a name, until it is freed. A context
    // outlives the list that its device came from.
    unsafe {
        let context = slice::from_raw_parts(list, count as usize)
            .iter()
            .find(|&&device| {
                CStr::from_ptr(ffi::ibv_get_device_name(device)).to_bytes() == name.as_bytes()
            })
            .ok_or_else(|| io::ErrorKind::NotFound.into())
            .and_then(|&device| Owned::new(ffi::ibv_open_device(device), ffi::ibv_close_device));
        ffi::ibv_free_device_list(list);
        context
    }
}

/// From the codes that `ibv_devinfo` prints as `active_width` and `active_speed`.
fn rate(width: u8, speed: u8) -> Rate {
    let lanes = match width {
        1 => 1,
        2 => 4,
        4 => 8,
        8 => 12,
        16 => 2,
        _ => 0,
    };
    let lane_megabits = match speed {
        1 => 2_500,
        2 => 5_000,
        4 | 8 => 10_000,
        16 => 14_000,
        32 => 25_000,
        64 => 50_000,
        NDR => 100_000,
        _ => 0,
    };
    Rate::from_megabits(lanes * lane_megabits).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fork_is_made_safe_before_any_adapter_is_opened() {
        assert!(Device::open("no_such_hca").is_err());
        // SAFETY: it takes no argument.
        assert_ne!(unsafe { ffi::ibv_is_fork_initialized() }, ffi::IBV_FORK_DISABLED);
    }

    #[test]
    fn widths_and_speeds_give_the_rates_that_ibstat_prints() {
        let (sdr_1x, qdr_4x, fdr_4x, hdr_2x, ndr_4x) =
            ((1, 1), (2, 4), (2, 16), (16, 64), (2, 128));
        let rates = [sdr_1x, qdr_4x, fdr_4x, hdr_2x, ndr_4x, (0, 0)]
            .map(|(width, speed)| rate(width, speed).megabits().unwrap_or(0));
        assert_eq!(rates, [2_500, 40_000, 56_000, 100_000, 400_000, 0]);
    }
}
