//! What a C program gives for an adapter of its own.

use core::ffi::{c_int, c_void};

/// The port's states.
pub const IPOIB_PORT_DOWN: u8 = 0;
pub const IPOIB_PORT_INITIALIZING: u8 = 1;
pub const IPOIB_PORT_ACTIVE: u8 = 2;

/// How a work request has ended. A positive value is any other `ibv_wc_status`.
pub const IPOIB_WORK_SENT: i32 = 0;
pub const IPOIB_WORK_RECEIVED: i32 = -1;
pub const IPOIB_WORK_PROTECTION_ERROR: i32 = -2;
pub const IPOIB_WORK_LENGTH_ERROR: i32 = -3;
pub const IPOIB_WORK_OPERATION_ERROR: i32 = -4;
pub const IPOIB_WORK_FLUSHED: i32 = -5;

/// What `poll_event` returns.
pub const IPOIB_EVENT_NONE: c_int = 0;
pub const IPOIB_EVENT_PORT_DOWN: c_int = 1;
/// Its state, LID, GID, P_Key table or subnet manager.
pub const IPOIB_EVENT_PORT_CHANGED: c_int = 2;
pub const IPOIB_EVENT_REREGISTER: c_int = 3;
pub const IPOIB_EVENT_QUEUE_FAILED: c_int = 4;
pub const IPOIB_EVENT_GONE: c_int = 5;

/// Memory for the pools. It stays valid, and nothing else uses it, until the link is closed.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Memory {
    /// Aligned to 64 bytes for an adapter of your own, and to a page for a port.
    pub start: *mut c_void,
    /// At least `ipoib_memory_needed`.
    pub size: usize,
    /// Where an adapter of your own finds `start`.
    pub device_address: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct PortInfo {
    pub gid: [u8; 16],
    pub lid: u16,
    pub sm_lid: u16,
    /// In bytes.
    pub mtu: u16,
    pub pkey_count: u16,
    pub megabits: u32,
    /// One of `IPOIB_PORT_...`.
    pub state: u8,
}

/// The way to a port or a group.
#[repr(C)]
pub struct Path {
    pub gid: [u8; 16],
    pub flow_label: u32,
    pub lid: u16,
    pub service_level: u8,
    /// As in `enum ibv_rate`.
    pub rate: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    /// Whether packets need a GRH.
    pub is_global: bool,
}

/// A send or a receive. A receive's buffer has 40 bytes for a GRH, and then the payload.
#[repr(C)]
#[derive(Default)]
pub struct Work {
    /// To be returned in its completion.
    pub id: u64,
    /// The device's, and a multiple of only 4.
    pub address: u64,
    pub length: u32,
    /// The rest is for a send.
    pub queue: u32,
    pub address_handle: u32,
    pub remote_qpn: u32,
    pub remote_qkey: u32,
}

#[repr(C)]
#[derive(Default)]
pub struct Completion {
    pub id: u64,
    /// One of `IPOIB_WORK_...`.
    pub status: i32,
    /// The rest is for `IPOIB_WORK_RECEIVED`. The length includes the 40 bytes.
    pub length: u32,
    pub queue: u32,
    pub source_qpn: u32,
    pub source_lid: u16,
    pub has_grh: bool,
}

/// An adapter of your own. The callbacks mean what the Rust traits `Adapter`, `Management` and `Cache`
/// say, and docs/porting.md. Each gets `context` first. An `int` result is `IPOIB_OK` or an error.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct AdapterCalls {
    pub context: *mut c_void,
    /// Comes first, with the most sends and receives that will be outstanding.
    pub start:
        Option<unsafe extern "C" fn(context: *mut c_void, sends: u32, receives: u32) -> c_int>,
    /// Comes last, if `start` succeeded. The device touches no memory after it.
    pub stop: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// This one and `pkey` may also come before `start`.
    pub port: Option<unsafe extern "C" fn(context: *mut c_void, info: *mut PortInfo) -> c_int>,
    pub pkey:
        Option<unsafe extern "C" fn(context: *mut c_void, index: u16, pkey: *mut u16) -> c_int>,
    /// `IPOIB_EXHAUSTED` if it has no further queue pair. One at a time is enough.
    pub open_queue: Option<
        unsafe extern "C" fn(
            context: *mut c_void,
            pkey_index: u16,
            qkey: u32,
            send_depth: u32,
            queue: *mut u32,
        ) -> c_int,
    >,
    pub restart_queue: Option<unsafe extern "C" fn(context: *mut c_void, queue: u32) -> c_int>,
    pub close_queue: Option<unsafe extern "C" fn(context: *mut c_void, queue: u32)>,
    pub create_address: Option<
        unsafe extern "C" fn(context: *mut c_void, path: *const Path, handle: *mut u32) -> c_int,
    >,
    pub destroy_address: Option<unsafe extern "C" fn(context: *mut c_void, handle: u32)>,
    /// The group's GID has 16 bytes.
    pub attach: Option<
        unsafe extern "C" fn(context: *mut c_void, queue: u32, gid: *const u8, lid: u16) -> c_int,
    >,
    pub detach:
        Option<unsafe extern "C" fn(context: *mut c_void, queue: u32, gid: *const u8, lid: u16)>,
    /// These two return false if the queue is full.
    pub post_send: Option<unsafe extern "C" fn(context: *mut c_void, work: *const Work) -> bool>,
    pub post_receive: Option<unsafe extern "C" fn(context: *mut c_void, work: *const Work) -> bool>,
    /// Returns 1 with a completion, 0 with none, or an error.
    pub poll:
        Option<unsafe extern "C" fn(context: *mut c_void, completion: *mut Completion) -> c_int>,
    /// Copies 256 bytes to queue pair 1, for the subnet administrator at `lid`.
    pub send_mad: Option<unsafe extern "C" fn(context: *mut c_void, lid: u16, mad: *const u8)>,
    /// Copies the next answer's 256 bytes, and returns whether there was one.
    pub receive_mad: Option<unsafe extern "C" fn(context: *mut c_void, mad: *mut u8) -> bool>,
    /// This one and the rest may be null. It returns one of `IPOIB_EVENT_...`, and may name a queue.
    pub poll_event: Option<unsafe extern "C" fn(context: *mut c_void, queue: *mut u32) -> c_int>,
    /// Flushes the sends of a queue pair that is stuck.
    pub stop_queue: Option<unsafe extern "C" fn(context: *mut c_void, queue: u32)>,
    /// Asks for an interrupt at the next completion, event or answer.
    pub arm: Option<unsafe extern "C" fn(context: *mut c_void)>,
    /// Where DMA is not coherent, these two clean whole cache lines, and the third invalidates them.
    pub before_send:
        Option<unsafe extern "C" fn(context: *mut c_void, lines: *mut c_void, size: usize)>,
    pub before_receive:
        Option<unsafe extern "C" fn(context: *mut c_void, lines: *mut c_void, size: usize)>,
    pub after_receive:
        Option<unsafe extern "C" fn(context: *mut c_void, lines: *mut c_void, size: usize)>,
}
