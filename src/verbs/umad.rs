//! Requests to the subnet administrator, through libibumad.
#![allow(unsafe_code)]

use std::ffi::{CString, c_char, c_int, c_long, c_void};
use std::os::fd::{AsFd, BorrowedFd};
use std::{fs, io, ptr};

use ipoib_netstack::adapter::MAD_LEN;
use ipoib_netstack::{Gid, Lid, QKey, Qpn};
use rustix::io::{FdFlags, fcntl_setfd};

use super::{discover, errors};
use crate::{Error, ErrorKind};

const SA_CLASS: c_int = 3;
const SA_CLASS_VERSION: c_int = 2;
/// The kernel passes on an answer only while it remembers the request.
const ANSWER_WINDOW_MS: c_int = 3000;

#[link(name = "ibumad")]
unsafe extern "C" {
    fn umad_open_port(device: *const c_char, port: c_int) -> c_int;
    fn umad_close_port(port: c_int) -> c_int;
    safe fn umad_size() -> usize;
    fn umad_register(
        port: c_int,
        class: c_int,
        version: c_int,
        rmpp: u8,
        methods: *mut c_long,
    ) -> c_int;
    fn umad_send(
        port: c_int,
        agent: c_int,
        packet: *mut c_void,
        len: c_int,
        timeout_ms: c_int,
        retries: c_int,
    ) -> c_int;
    fn umad_recv(port: c_int, packet: *mut c_void, len: *mut c_int, timeout_ms: c_int) -> c_int;
}

/// `struct ib_user_mad` up to its data. Byte arrays are big-endian.
#[repr(C)]
#[derive(Default)]
struct Header {
    agent: u32,
    status: u32,
    timeout_ms: u32,
    retries: u32,
    len: u32,
    qpn: [u8; 4],
    qkey: [u8; 4],
    lid: [u8; 2],
    service_level: u8,
    path_bits: u8,
    has_grh: u8,
    gid_index: u8,
    hop_limit: u8,
    traffic_class: u8,
    gid: [u8; 16],
    flow_label: [u8; 4],
    pkey_index: u16,
    reserved: [u8; 6],
}

#[repr(C, align(8))]
struct Packet {
    header: Header,
    mad: [u8; MAD_LEN],
}

/// What it takes, besides a LID, to reach the subnet administrator.
#[derive(Clone, Copy)]
pub(super) struct SaAddress {
    pub(super) service_level: u8,
    pub(super) pkey_index: u16,
    /// Set if the port needs a GRH on every packet.
    pub(super) gid: Option<Gid>,
}

pub(super) struct Umad {
    /// libibumad's port id is the descriptor itself.
    fd: c_int,
    agent: c_int,
    /// Requests that have yet to come back, answered or timed out. At zero, no read is needed.
    due: usize,
}

impl Umad {
    pub(super) fn open(device: &str, port: u8) -> Result<Self, Error> {
        // Asked about a port without a node, libibumad would print to stderr.
        let node = discover::umad_node(device, port).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("{device}:{port} has no umad device, which joining a group needs"),
                "load the module with `modprobe ib_umad`",
            )
        })?;
        let unusable = |error: io::Error| errors::node(&node, &error);
        // libibumad reports every failure to open as EIO.
        fs::File::options().read(true).write(true).open(&node).map_err(unusable)?;

        let name = CString::new(device).map_err(|error| unusable(error.into()))?;
        // SAFETY: the name is a C string.
        let fd = non_negative(unsafe { umad_open_port(name.as_ptr(), port.into()) })
            .map_err(unusable)?;
        let mut umad = Self { fd, agent: 0, due: 0 };
        fcntl_setfd(&umad, FdFlags::CLOEXEC).map_err(|error| unusable(error.into()))?;
        if umad_size() != size_of::<Header>() {
            return Err(unusable(io::ErrorKind::Unsupported.into()));
        }
        // SAFETY: the port is open. With no methods, the agent receives only answers.
        let agent = unsafe { umad_register(fd, SA_CLASS, SA_CLASS_VERSION, 0, ptr::null_mut()) };
        umad.agent = non_negative(agent).map_err(unusable)?;
        Ok(umad)
    }

    pub(super) fn send(&mut self, to: Lid, sa: SaAddress, mad: &[u8; MAD_LEN]) -> io::Result<()> {
        let header = Header {
            qpn: Qpn::MANAGEMENT.get().to_be_bytes(),
            qkey: QKey::MANAGEMENT.get().to_be_bytes(),
            lid: to.get().to_be_bytes(),
            service_level: sa.service_level,
            has_grh: sa.gid.is_some().into(),
            gid: sa.gid.unwrap_or_default().octets(),
            pkey_index: sa.pkey_index,
            ..Header::default()
        };
        let mut packet = Packet { header, mad: *mad };
        let packet = (&raw mut packet).cast();
        // SAFETY: the packet is a header of the size that `open` checked, and that many bytes more.
        non_negative(unsafe {
            umad_send(self.fd, self.agent, packet, MAD_LEN as c_int, ANSWER_WINDOW_MS, 0)
        })?;
        self.due += 1;
        Ok(())
    }

    /// Skips requests that come back timed out: the link has its own timers.
    pub(super) fn receive(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        while self.due > 0 {
            let mut packet = Packet { header: Header::default(), mad: [0; MAD_LEN] };
            let mut len = MAD_LEN as c_int;
            // SAFETY: the packet is a header of the size that `open` checked, and `len` bytes more.
            if unsafe { umad_recv(self.fd, (&raw mut packet).cast(), &mut len, 0) } < 0 {
                break;
            }
            self.due -= 1;
            if packet.header.status == 0 {
                *mad = packet.mad;
                return true;
            }
        }
        false
    }

    /// The descriptor was seen readable, so the next receive must empty it, whatever is due.
    pub(super) fn expect_packet(&mut self) {
        self.due = self.due.max(1);
    }
}

impl AsFd for Umad {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor stays open until this is dropped.
        unsafe { BorrowedFd::borrow_raw(self.fd) }
    }
}

impl Drop for Umad {
    fn drop(&mut self) {
        // SAFETY: the port is open, and is not used again. Closing it unregisters the agent.
        unsafe { umad_close_port(self.fd) };
    }
}

fn non_negative(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(result) }
}
