//! Opening and closing a link.

use alloc::boxed::Box;
use alloc::string::ToString;
use core::ffi::{c_char, c_int, c_void};
use core::ptr;

use ipoib_netstack::smoltcp::time::Instant;
use ipoib_netstack::{Error, Link, MacAddress, PKey, conformance};

use crate::adapter::{Foreign, mtu_of};
use crate::calls::{AdapterCalls, Memory};
use crate::error::*;
use crate::link::{AnyLink, Handle};

/// The memory that `ipoib_check_adapter` needs.
pub const IPOIB_CHECK_MEMORY: usize = 270_336;
/// A port's two pools each start on a page. No system has longer ones than this.
const LONGEST_PAGE: usize = 64 << 10;

/// A link's settings. Start from `ipoib_default_config`, since later versions may add fields.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Config {
    /// 0 for the first in the port's table.
    pub pkey: u16,
    /// All zeros for one that derives from the port.
    pub mac: [u8; 6],
    /// The largest broadcast group that can be joined: 2048 or 4096.
    pub max_mtu: u16,
    pub send_slots: u32,
    pub receive_slots: u32,
    pub max_peers: u32,
    pub max_groups: u32,
    /// Varies retry delays and hash tables. Give a random value where one is to be had.
    pub seed: u64,
}

impl Config {
    fn for_link(&self) -> Result<ipoib_netstack::Config, Error> {
        let mut config = ipoib_netstack::Config::smallest();
        config.pkey = (self.pkey != 0).then_some(PKey::new(self.pkey));
        config.mac = (self.mac != [0; 6]).then_some(MacAddress::new(self.mac));
        (config.max_mtu, config.seed) = (mtu_of(self.max_mtu)?, self.seed);
        (config.send_slots, config.receive_slots) =
            (self.send_slots as usize, self.receive_slots as usize);
        (config.max_peers, config.max_groups) = (self.max_peers as usize, self.max_groups as usize);
        Ok(config)
    }
}

/// The smallest useful link: 85 KiB of pools, 32 peers and 16 groups, at an MTU of 2048.
#[unsafe(no_mangle)]
pub extern "C" fn ipoib_default_config() -> Config {
    let smallest = ipoib_netstack::Config::smallest();
    Config {
        pkey: 0,
        mac: [0; 6],
        max_mtu: smallest.max_mtu.bytes() as u16,
        send_slots: smallest.send_slots as u32,
        receive_slots: smallest.receive_slots as u32,
        max_peers: smallest.max_peers as u32,
        max_groups: smallest.max_groups as u32,
        seed: 0,
    }
}

/// How many bytes of `ipoib_memory` a link with these settings needs, for a port or for an adapter
/// of your own.
#[unsafe(no_mangle)]
pub extern "C" fn ipoib_memory_needed(config: Config, is_port: bool) -> usize {
    let bytes = [config.send_slots, config.receive_slots].map(|slots| {
        let bytes = (slots as usize).saturating_mul(usize::from(config.max_mtu) + 128);
        bytes.checked_next_multiple_of(if is_port { LONGEST_PAGE } else { 1 }).unwrap_or(usize::MAX)
    });
    bytes[0].saturating_add(bytes[1])
}

/// # Safety
///
/// Each pointer is null, or valid for writes.
unsafe fn open(
    link: *mut *mut Handle,
    why: *mut Message,
    make: impl FnOnce() -> Result<AnyLink, Error>,
) -> c_int {
    guard(|| {
        // SAFETY: the caller's promise.
        unsafe {
            Message::put(why, "");
            let place = ptr::NonNull::new(link).inspect(|place| place.write(ptr::null_mut()));
            match place.ok_or_else(null_pointer).and_then(|_| make()) {
                Ok(made) => {
                    link.write(Box::into_raw(Box::new(Handle::new(made))));
                    IPOIB_OK
                }
                Err(error) => {
                    Message::put(why, &error);
                    number_of(&error)
                }
            }
        }
    })
}

/// Opens a link on an adapter of your own, whose callbacks are copied. `why` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_open_adapter(
    adapter: *const AdapterCalls,
    memory: *const Memory,
    config: Config,
    now: i64,
    link: *mut *mut Handle,
    why: *mut Message,
) -> c_int {
    // SAFETY: the header's promises.
    unsafe {
        open(link, why, || {
            let (&calls, &memory) =
                adapter.as_ref().zip(memory.as_ref()).ok_or_else(null_pointer)?;
            let link = Link::new(
                Foreign::new(calls, memory)?,
                config.for_link()?,
                Instant::from_micros(now),
            );
            Ok(AnyLink::Own(Box::new(link?)))
        })
    }
}

/// Opens a link on a port of Linux's, such as "mlx5_0:1" or "soft". With a null `memory` the library
/// maps its own. `why` may be null. Without an operating system this is `IPOIB_UNSUPPORTED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_open_port(
    device: *const c_char,
    memory: *const Memory,
    config: Config,
    now: i64,
    link: *mut *mut Handle,
    why: *mut Message,
) -> c_int {
    // SAFETY: the header's promises.
    unsafe {
        open(link, why, || {
            let device = device
                .as_ref()
                .map(|_| core::ffi::CStr::from_ptr(device))
                .ok_or_else(null_pointer)?;
            on_port(
                &device.to_string_lossy(),
                memory.as_ref(),
                config.for_link()?,
                Instant::from_micros(now),
            )
        })
    }
}

/// # Safety
///
/// The memory is as the header says.
#[cfg(feature = "hosted")]
unsafe fn on_port(
    device: &str,
    memory: Option<&Memory>,
    config: ipoib_netstack::Config,
    now: Instant,
) -> Result<AnyLink, Error> {
    let mut options = ipoib::PortOptions::default();
    if let Some(memory) = memory {
        let start = ptr::NonNull::new(memory.start.cast::<u8>()).ok_or_else(null_pointer)?;
        // SAFETY: the caller's promise. C's fresh memory is not initialised, so that comes first.
        options.pool_memory = unsafe {
            start.write_bytes(0, memory.size);
            ipoib::PoolMemory::mapped(ptr::NonNull::slice_from_raw_parts(start, memory.size), ())
        };
    }
    let port = ipoib::Port::open(&device.parse()?, &options)?;
    Ok(AnyLink::Port(Box::new(Link::new(port, config, now)?)))
}

#[cfg(not(feature = "hosted"))]
unsafe fn on_port(
    _: &str,
    _: Option<&Memory>,
    _: ipoib_netstack::Config,
    _: Instant,
) -> Result<AnyLink, Error> {
    let (cause, remedy) = ("this build has no operating system", "use ipoib_open_adapter");
    let error = Error::new(ipoib_netstack::ErrorKind::NotFound, cause, remedy);
    Err(error.with_fault(ipoib_netstack::Fault::BuiltWithoutVerbs))
}

/// Stops the adapter and frees the link, which may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_close(link: *mut Handle) {
    guard(|| {
        // SAFETY: it came from a box, and the caller does not use it again.
        drop((!link.is_null()).then(|| unsafe { Box::from_raw(link) }));
        IPOIB_OK
    });
}

/// Runs the conformance suite on an adapter of your own, which it starts and stops for each check.
/// `pause` waits about a millisecond, and `print` gets a line for each check. Both get the adapter's
/// context, and may be null. The result is `IPOIB_FAILED` if a check failed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ipoib_check_adapter(
    adapter: *const AdapterCalls,
    memory: *const Memory,
    pause: Option<unsafe extern "C" fn(context: *mut c_void)>,
    print: Option<unsafe extern "C" fn(context: *mut c_void, line: *const c_char)>,
) -> c_int {
    // SAFETY: the header's promises.
    guard(|| unsafe {
        let Some((&calls, &memory)) = adapter.as_ref().zip(memory.as_ref()) else {
            return IPOIB_INVALID;
        };
        let report = conformance::run(
            || Foreign::new(calls, memory),
            || _ = pause.map(|pause| pause(calls.context)),
        );
        let mut message = Message::EMPTY;
        for line in report.to_string().lines() {
            message.set(line);
            print.inspect(|print| print(calls.context, message.text.as_ptr()));
        }
        if report.passed() { IPOIB_OK } else { IPOIB_FAILED }
    })
}
