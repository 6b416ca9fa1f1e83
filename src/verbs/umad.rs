//! Requests to the subnet administrator, through the kernel's `umad` device (rdma/ib_user_mad.h).
//!
//! libibumad is not used: it cannot open `umad64` or above, or an adapter with a long name, and it
//! hides the reason for a failure.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;

use ipoib_netstack::adapter::MAD_LEN;
use ipoib_netstack::{Gid, Lid, QKey, Qpn};
use rustix::ioctl::{Opcode, Updater, ioctl, opcode};

use super::{discover, errors};
use crate::{Error, ErrorKind};

const SA_CLASS: u8 = 3;
const SA_CLASS_VERSION: u8 = 2;
/// The kernel passes on an answer only while it remembers the request. This is a link's longest wait.
const ANSWER_WINDOW_MS: u32 = 4000;

/// `IB_USER_MAD_REGISTER_AGENT2`, which also selects the header that has a P_Key index.
const REGISTER_AGENT: Opcode = opcode::read_write::<Registration>(0x1b, 4);

/// `struct ib_user_mad_reg_req2`.
#[repr(C, align(8))]
#[derive(Default)]
struct Registration {
    agent: u32,
    qpn: u32,
    class: u8,
    class_version: u8,
    reserved: u16,
    flags: u32,
    /// With none, the agent receives only answers.
    methods: [u64; 2],
    oui: u32,
    rmpp_version: u8,
    padding: [u8; 3],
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

const PACKET_LEN: usize = 64 + MAD_LEN;

impl Packet {
    fn bytes(&mut self) -> &mut [u8; PACKET_LEN] {
        const { assert!(size_of::<Self>() == PACKET_LEN) };
        // SAFETY: the fields are integers that add up to that size, so there is no padding and any
        // bytes are valid.
        unsafe { &mut *(&raw mut *self).cast() }
    }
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
    file: File,
    agent: u32,
    /// Requests that have yet to come back, answered or timed out. At zero, no read is needed.
    due: usize,
}

impl Umad {
    pub(super) fn open(device: &str, port: u8) -> Result<Self, Error> {
        let node = discover::umad_node(device, port).ok_or_else(|| {
            Error::new(
                ErrorKind::NotFound,
                format!("{device}:{port} has no umad device, which joining a group needs"),
                "load the module with `modprobe ib_umad`",
            )
        })?;
        let file = (File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK))
            .open(&node)
            .map_err(|error| errors::node(&node, &error))?;
        let agent = register(&file).map_err(|error| {
            errors::failure(&format!("register an agent on {}", node.display()), &error)
        })?;
        Ok(Self { file, agent, due: 0 })
    }

    pub(super) fn send(&mut self, to: Lid, sa: SaAddress, mad: &[u8; MAD_LEN]) -> io::Result<()> {
        let header = Header {
            agent: self.agent,
            timeout_ms: ANSWER_WINDOW_MS,
            qpn: Qpn::MANAGEMENT.get().to_be_bytes(),
            qkey: QKey::MANAGEMENT.get().to_be_bytes(),
            lid: to.get().to_be_bytes(),
            service_level: sa.service_level,
            has_grh: sa.gid.is_some().into(),
            gid: sa.gid.unwrap_or_default().octets(),
            pkey_index: sa.pkey_index,
            ..Header::default()
        };
        self.file.write_all(Packet { header, mad: *mad }.bytes())?;
        self.due += 1;
        Ok(())
    }

    /// Skips requests that come back timed out: the link has its own timers.
    pub(super) fn receive(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        while self.due > 0 {
            let mut packet = Packet { header: Header::default(), mad: [0; MAD_LEN] };
            if self.file.read(packet.bytes()).is_err() {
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
        self.file.as_fd()
    }
}

/// Returns the new agent's number. Closing the file ends the agent.
fn register(file: &File) -> io::Result<u32> {
    let (qpn, class, class_version) = (Qpn::MANAGEMENT.get(), SA_CLASS, SA_CLASS_VERSION);
    let mut request = Registration { qpn, class, class_version, ..Registration::default() };
    // SAFETY: the kernel reads and writes one such structure, whose size is part of the opcode.
    unsafe { ioctl(file, Updater::<REGISTER_AGENT, _>::new(&mut request)) }?;
    Ok(request.agent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_registration_keeps_the_kernels_reason() {
        let error = register(&File::open("/dev/null").unwrap()).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENOTTY));
        assert!(!errors::failure("register", &error).remedy().contains("root"));
    }
}
