//! A VM's process and its guest's driver, on rust-vmm's front end. It uses its memory as a file.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};
use vhost::vhost_user::message::{VhostUserHeaderFlag, VhostUserProtocolFeatures};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo, VringConfigData};
use vmm_sys_util::eventfd::EventFd;

const SIZE: u16 = 256;
const BUFFER: u64 = 0x1000;
const QUEUE: u64 = 0x4000 + SIZE as u64 * BUFFER;
const IN_PROCESS: u64 = 1 << 40;
const RECEIVE: u64 = 0;
const SEND: u64 = 1;
const HEADER: usize = 12;

pub struct Vm {
    pub number: u8,
    pub memory: File,
    frontend: Frontend,
    kick: EventFd,
    /// For each queue, how many buffers it has offered.
    offered: [u16; 2],
    received: u16,
}

impl Vm {
    pub fn socket(number: u8) -> String {
        format!("/run/vm{number}")
    }

    pub fn start(number: u8) -> Self {
        let memory = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        memory.set_len((2 * QUEUE).next_multiple_of(1 << 16)).unwrap();
        let frontend = Frontend::connect(Self::socket(number), 2).unwrap();
        let kick = EventFd::new(libc::EFD_CLOEXEC).unwrap();
        let mut vm = Self { number, memory, frontend, kick, offered: [0; 2], received: 0 };
        (0..SIZE).for_each(|_| vm.offer(RECEIVE, BUFFER as u32, 2));
        vm.set_up();
        vm
    }

    pub fn reconnect(&mut self) {
        self.frontend = Frontend::connect(Self::socket(self.number), 2).unwrap();
        self.set_up();
    }

    /// Each request is acknowledged, so the card runs when this returns.
    fn set_up(&mut self) {
        let frontend = &mut self.frontend;
        frontend.set_owner().unwrap();
        // VIRTIO_F_VERSION_1, and the protocol's features.
        let features = frontend.get_features().unwrap() & (1 << 32 | 1 << 30);
        frontend.get_protocol_features().unwrap();
        frontend.set_features(features).unwrap();
        frontend.set_protocol_features(VhostUserProtocolFeatures::REPLY_ACK).unwrap();
        frontend.set_hdr_flags(VhostUserHeaderFlag::NEED_REPLY);
        let region = VhostUserMemoryRegionInfo {
            guest_phys_addr: 0,
            memory_size: self.memory.metadata().unwrap().len(),
            userspace_addr: IN_PROCESS,
            mmap_offset: 0,
            mmap_handle: self.memory.as_raw_fd(),
        };
        frontend.set_mem_table(&[region]).unwrap();
        for queue in 0..2 {
            let start = IN_PROCESS + queue as u64 * QUEUE;
            let rings = VringConfigData {
                queue_max_size: SIZE,
                queue_size: SIZE,
                desc_table_addr: start,
                avail_ring_addr: start + 0x1000,
                used_ring_addr: start + 0x2000,
                ..Default::default()
            };
            frontend.set_vring_num(queue, SIZE).unwrap();
            frontend.set_vring_addr(queue, &rings).unwrap();
            frontend.set_vring_kick(queue, &self.kick).unwrap();
            frontend.set_vring_enable(queue, true).unwrap();
        }
    }

    /// As a guest does while it reboots.
    pub fn set_running(&mut self, is_running: bool) {
        self.frontend.set_vring_enable(0, is_running).unwrap();
    }

    pub fn is_connected(&self) -> bool {
        self.frontend.get_features().is_ok()
    }

    fn read<const N: usize>(&self, at: u64) -> [u8; N] {
        let mut bytes = [0; N];
        self.memory.read_exact_at(&mut bytes, at).unwrap();
        bytes
    }

    fn buffer(queue: u64, count: u16) -> u64 {
        queue * QUEUE + 0x4000 + u64::from(count % SIZE) * BUFFER
    }

    /// The descriptor names itself as the next.
    fn offer(&mut self, queue: u64, len: u32, flags: u16) {
        let (count, start) = (&mut self.offered[queue as usize], queue * QUEUE);
        let (head, address) = (*count % SIZE, Self::buffer(queue, *count));
        let descriptor = [
            &address.to_le_bytes()[..],
            &len.to_le_bytes(),
            &flags.to_le_bytes(),
            &head.to_le_bytes(),
        ];
        *count = count.wrapping_add(1);
        self.memory.write_all_at(&descriptor.concat(), start + 16 * u64::from(head)).unwrap();
        self.memory
            .write_all_at(&head.to_le_bytes(), start + 0x1004 + 2 * u64::from(head))
            .unwrap();
        self.memory.write_all_at(&count.to_le_bytes(), start + 0x1002).unwrap();
    }

    fn used(&self, queue: u64) -> u16 {
        u16::from_le_bytes(self.read(queue * QUEUE + 0x2002))
    }

    pub fn kick(&self) {
        self.kick.write(1).unwrap();
    }

    /// The frames that the device has yet to give back.
    pub fn unsent(&self) -> u16 {
        self.offered[1].wrapping_sub(self.used(SEND))
    }

    /// A full ring loses the frame.
    pub fn queue(&mut self, header: [u8; HEADER], frame: &[u8]) {
        if self.unsent() < SIZE {
            let bytes = [&header, frame].concat();
            self.memory.write_all_at(&bytes, Self::buffer(SEND, self.offered[1])).unwrap();
            self.offer(SEND, bytes.len() as u32, 0);
        }
    }

    /// It kicks only if the device has asked for that.
    pub fn send(&mut self, frame: &[u8]) {
        self.queue([0; HEADER], frame);
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        if self.read(SEND * QUEUE + 0x2000) == [0] {
            self.kick();
        }
    }

    pub fn send_a_loop(&mut self) {
        self.offer(SEND, 99, 1);
        self.kick();
    }

    pub fn receive(&mut self) -> Option<Vec<u8>> {
        (self.used(RECEIVE) != self.received).then(|| {
            let len = u32::from_le_bytes(self.read(0x2008 + 8 * u64::from(self.received % SIZE)));
            let bytes: [u8; BUFFER as usize] = self.read(Self::buffer(RECEIVE, self.received));
            self.received = self.received.wrapping_add(1);
            self.offer(RECEIVE, BUFFER as u32, 2);
            bytes[HEADER..len as usize].to_vec()
        })
    }
}
