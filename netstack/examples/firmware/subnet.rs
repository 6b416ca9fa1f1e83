//! Stands in for all that lies beyond the board's connector: a switch and a subnet administrator.
//! A real port needs none of this.

use alloc::collections::VecDeque;
use core::cell::RefCell;

use ipoib_netstack::adapter::{MAD_LEN, Path, PortInfo, PortState};
use ipoib_netstack::{Gid, Guid, Lid, Mtu, QKey, Qpn, Rate};

pub const MTU: Mtu = Mtu::BYTES_2048;
const RATE: Rate = Rate::from_code(3);
const QKEY: QKey = QKey::new(0x0b1b);
const GUID_PREFIX: u64 = 0x0200_0000_0000_0000;
const FIRST_LID: u16 = 2;
const PORTS: usize = 2;
/// Packets that the switch holds for each port.
const DEPTH: usize = 64;

#[derive(Clone, Copy)]
pub struct Packet {
    pub source: PortInfo,
    pub source_qpn: Qpn,
    pub path: Path,
    pub qpn: Qpn,
    pub qkey: QKey,
    pub len: usize,
}

/// Packets, and their payloads one after another.
type Queue = (VecDeque<Packet>, VecDeque<u8>);

pub struct Subnet([RefCell<Queue>; PORTS]);

impl Subnet {
    pub fn new() -> Self {
        let queue =
            || (VecDeque::with_capacity(DEPTH), VecDeque::with_capacity(DEPTH * MTU.bytes()));
        Self([(); PORTS].map(|()| RefCell::new(queue())))
    }

    /// What the subnet manager has made of a port.
    pub fn port_info(port: usize) -> PortInfo {
        let lid = FIRST_LID + port as u16;
        let mut info = PortInfo::new(Gid::link_local(Guid::new(GUID_PREFIX | u64::from(lid))));
        (info.state, info.lid, info.sm_lid) = (PortState::Active, Lid::new(lid), Lid::new(1));
        (info.mtu, info.rate) = (MTU, RATE);
        info
    }

    /// Multicast goes to every port, the sender's too.
    pub fn forward(&self, packet: Packet, payload: &[u8]) {
        for (port, queue) in self.0.iter().enumerate() {
            let (to, (packets, bytes)) = (packet.path.lid, &mut *queue.borrow_mut());
            if (to.is_multicast() || to == Self::port_info(port).lid) && packets.len() < DEPTH {
                packets.push_back(packet);
                bytes.extend(payload);
            }
        }
    }

    /// Shows `receive` each packet that waits for a port, with its payload.
    pub fn take(&self, port: usize, mut receive: impl FnMut(&Packet, &[u8])) {
        let (packets, bytes) = &mut *self.0[port].borrow_mut();
        let mut rest = &*bytes.make_contiguous();
        for packet in packets.drain(..) {
            receive(&packet, rest.split_off(..packet.len).unwrap_or_default());
        }
        bytes.clear();
    }

    /// Grants every join, and knows the path to each port.
    pub fn answer(request: &[u8; MAD_LEN]) -> [u8; MAD_LEN] {
        const DELETE: u8 = 0x15;
        const PATH_RECORD: u8 = 0x35;
        const NO_RECORDS: u8 = 3;
        const EXACTLY: u8 = 0x80;

        let mut answer = *request;
        let (header, record) = answer.split_at_mut(56);
        header[3] = if header[3] == DELETE { 0x95 } else { 0x81 };
        let (mtu, rate) = (EXACTLY | MTU.code(), EXACTLY | RATE.code());
        if header[17] == PATH_RECORD {
            match (0..PORTS).map(Self::port_info).find(|port| port.gid.octets() == record[8..24]) {
                Some(port) => record[40..42].copy_from_slice(&port.lid.get().to_be_bytes()),
                None => header[4] = NO_RECORDS,
            }
            record[54..56].copy_from_slice(&[mtu, rate]);
        } else {
            let lid = [0xc0, record[15]];
            record[32..36].copy_from_slice(&QKEY.get().to_be_bytes());
            record[36..38].copy_from_slice(&lid);
            (record[38], record[42]) = (mtu, rate);
            record[40..42].fill(0xff);
        }
        answer
    }
}
