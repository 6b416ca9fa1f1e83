//! What a C program does with an open link.

use alloc::boxed::Box;
use core::ffi::{CStr, c_char, c_int, c_void};
use core::net::IpAddr;
use core::{ptr, slice};

use ipoib_netstack::smoltcp::time::Instant;
use ipoib_netstack::{DropReason, Error, ErrorKind, Link, LinkState, SendError};

use crate::adapter::Foreign;
use crate::error::*;

/// The deadline of a link that waits only for its adapter.
pub const IPOIB_NEVER: i64 = 9_223_372_036_854_775_807;

pub(crate) enum AnyLink {
    Own(Box<Link<Foreign>>),
    #[cfg(feature = "hosted")]
    Port(Box<Link<ipoib::Port>>),
}

/// An IPoIB interface that carries Ethernet frames.
pub struct Handle {
    link: AnyLink,
    /// Of the last call that failed. A frame that is not there, or has no room, is no failure.
    last: Message,
    has_panicked: bool,
}

impl Handle {
    pub(crate) fn new(link: AnyLink) -> Self {
        Self { link, last: Message::EMPTY, has_panicked: false }
    }
}

/// Evaluates an expression on whichever link there is, and keeps a panic from reaching the caller.
/// The header's promises make the pointers in it valid.
macro_rules! with_link {
    ($handle:expr, |$link:ident, $last:pat_param| $body:expr) => {{
        // SAFETY: it is null, or an open link that only this call uses.
        let Some(Handle { link, last, has_panicked }) = (unsafe { $handle.as_mut() }) else {
            return IPOIB_INVALID;
        };
        if core::mem::replace(has_panicked, true) {
            return IPOIB_PANICKED;
        }
        guard(|| {
            let $last = last;
            let result = match link {
                AnyLink::Own($link) => $body,
                #[cfg(feature = "hosted")]
                AnyLink::Port($link) => $body,
            };
            *has_panicked = false;
            result
        })
    }};
}

fn number_or_zero(result: Result<(), Error>, last: &mut Message) -> c_int {
    result
        .inspect_err(|error| last.set(error))
        .map_or_else(|error| number_of(&error), |()| IPOIB_OK)
}

fn number_of_state(state: &LinkState) -> c_int {
    match state {
        LinkState::Up => IPOIB_OK,
        LinkState::Failed(error) if number_of(error) == IPOIB_DOWN => IPOIB_FAILED,
        LinkState::Failed(error) => number_of(error),
        _ => IPOIB_DOWN,
    }
}

/// Does all that is due. The result is `IPOIB_OK` with carrier, and `IPOIB_DOWN` while the link
/// waits for it. Any other is final: close the link.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_poll(link: *mut Handle, now: i64) -> c_int {
    with_link!(link, |link, _| {
        link.poll(Instant::from_micros(now));
        number_of_state(link.state())
    })
}

/// Call it last before each sleep. It posts what was sent, and asks the adapter for a wake-up. Sleep
/// until that or `deadline`, which is `now` if there is work already, and may be `IPOIB_NEVER`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_deadline(link: *mut Handle, now: i64, deadline: *mut i64) -> c_int {
    if deadline.is_null() {
        return IPOIB_INVALID;
    }
    with_link!(link, |link, _| {
        let may_sleep = link.arm(Instant::from_micros(now));
        let due = link.deadline().map_or(IPOIB_NEVER, |due| due.total_micros().max(now));
        // SAFETY: the header's promise.
        unsafe { deadline.write(if may_sleep { due } else { now }) };
        IPOIB_OK
    })
}

/// A port's descriptor, which is readable at a wake-up. An adapter of your own has none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_descriptor(link: *const Handle) -> c_int {
    // SAFETY: it is null, or an open link.
    match unsafe { link.as_ref() }.map(|handle| &handle.link) {
        #[cfg(feature = "hosted")]
        Some(AnyLink::Port(link)) => {
            std::os::fd::AsRawFd::as_raw_fd(&std::os::fd::AsFd::as_fd(link.adapter()))
        }
        Some(AnyLink::Own(_)) => IPOIB_UNSUPPORTED,
        None => IPOIB_INVALID,
    }
}

/// Copies an Ethernet frame, without its checksum, into the send pool. It leaves with the next
/// `ipoib_poll` or `ipoib_deadline`. The result may be `IPOIB_AGAIN` or `IPOIB_DROPPED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_send(
    link: *mut Handle,
    frame: *const c_void,
    length: usize,
) -> c_int {
    if frame.is_null() {
        return IPOIB_INVALID;
    }
    // SAFETY: the header's promise.
    let frame = unsafe { slice::from_raw_parts(frame.cast(), length) };
    with_link!(link, |link, last| match link.send(frame) {
        Ok(()) => IPOIB_OK,
        Err(SendError::Dropped(reason)) => {
            last.set(format_args!("{reason}: {}", reason.meaning()));
            IPOIB_DROPPED
        }
        Err(_) => IPOIB_AGAIN,
    })
}

/// Copies the next Ethernet frame and returns its length, or else `IPOIB_AGAIN`. A frame has up to 14
/// bytes more than the MTU. If that exceeds `size`, the frame is cut short but its length is not.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_receive(
    link: *mut Handle,
    buffer: *mut c_void,
    size: usize,
) -> c_int {
    if buffer.is_null() {
        return IPOIB_INVALID;
    }
    let copy = |frame: &[u8]| {
        // SAFETY: the header's promise. The caller's buffer is not part of the pools.
        unsafe { ptr::copy_nonoverlapping(frame.as_ptr(), buffer.cast(), frame.len().min(size)) };
        frame.len() as c_int
    };
    with_link!(link, |link, _| link.receive(copy).unwrap_or(IPOIB_AGAIN))
}

/// # Safety
///
/// It is null, or has `length` bytes.
unsafe fn ip_at(address: *const c_void, length: usize) -> Result<IpAddr, Error> {
    // SAFETY: the caller's promise.
    unsafe {
        match length {
            _ if address.is_null() => Err(null_pointer()),
            4 => Ok(address.cast::<[u8; 4]>().read().into()),
            16 => Ok(address.cast::<[u8; 16]>().read().into()),
            _ => Err(Error::new(
                ErrorKind::InvalidInput,
                "an IP address has 4 or 16 bytes",
                "give its length",
            )),
        }
    }
}

/// Receives a multicast group, of 4 or 16 bytes in network order. A stack that sends IGMP or MLD
/// reports need not call this.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_join(
    link: *mut Handle,
    group: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the header's promise.
    let group = unsafe { ip_at(group, length) };
    with_link!(link, |link, last| number_or_zero(group.and_then(|it| link.join_group(it)), last))
}

/// Undoes `ipoib_join`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_leave(
    link: *mut Handle,
    group: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the header's promise.
    let group = unsafe { ip_at(group, length) };
    with_link!(link, |link, last| number_or_zero(group.map(|it| link.leave_group(it)), last))
}

/// Tells the link one of the stack's IP addresses, to be announced whenever the link comes up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_add_address(
    link: *mut Handle,
    address: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the header's promise.
    let address = unsafe { ip_at(address, length) };
    with_link!(link, |link, last| number_or_zero(address.map(|it| link.add_address(it)), last))
}

/// Undoes `ipoib_add_address`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_remove_address(
    link: *mut Handle,
    address: *const c_void,
    length: usize,
) -> c_int {
    // SAFETY: the header's promise.
    let address = unsafe { ip_at(address, length) };
    with_link!(link, |link, last| number_or_zero(address.map(|it| link.remove_address(it)), last))
}

/// Writes the six bytes of the link's Ethernet address, which the stack must use as its own.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_mac(link: *mut Handle, mac: *mut u8) -> c_int {
    if mac.is_null() {
        return IPOIB_INVALID;
    }
    with_link!(link, |link, _| {
        // SAFETY: the header's promise.
        unsafe { mac.cast::<[u8; 6]>().write(link.mac().octets()) };
        IPOIB_OK
    })
}

/// The IP MTU. It can change whenever the link comes up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_mtu(link: *mut Handle) -> c_int {
    with_link!(link, |link, _| link.mtu() as c_int)
}

/// Writes "up", or why the link is not, with the remedy. The result is that of `ipoib_poll`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_state(link: *mut Handle, state: *mut Message) -> c_int {
    with_link!(link, |link, _| {
        // SAFETY: the header's promise.
        unsafe { Message::put(state, link.state()) };
        number_of_state(link.state())
    })
}

/// Why the last frame was dropped, or the last group or address refused. The string lasts as long as
/// the link, and changes with the next such call.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_last_error(link: *const Handle) -> *const c_char {
    // SAFETY: it is null, or an open link.
    unsafe { link.as_ref() }.map_or(ipoib_error_text(IPOIB_INVALID), |it| it.last.text.as_ptr())
}

/// Writes how many packets were dropped for a reason of docs/troubleshooting.md, such as "no_path",
/// or with a null `reason` for any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_dropped(
    link: *mut Handle,
    reason: *const c_char,
    count: *mut u64,
) -> c_int {
    // SAFETY: the header's promise.
    let name = (!reason.is_null()).then(|| unsafe { CStr::from_ptr(reason) }.to_bytes());
    let is_meant = |reason: &DropReason| name.is_none_or(|name| name == reason.name().as_bytes());
    if count.is_null() || !DropReason::ALL.iter().any(is_meant) {
        return IPOIB_INVALID;
    }
    with_link!(link, |link, _| {
        let drops = link.counters().drops().filter(|(reason, _)| is_meant(reason));
        // SAFETY: the header's promise.
        unsafe { count.write(drops.map(|(_, count)| count).sum()) };
        IPOIB_OK
    })
}
