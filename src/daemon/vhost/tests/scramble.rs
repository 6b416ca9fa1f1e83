//! Runs a card on memory of any content. The fuzzer `ring` uses it too.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ipoib_netstack::internal::wire::virtio::Offload;
use rustix::fs::{MemfdFlags, memfd_create};

use crate::daemon::vhost::card::{Card, FEATURES, Queue};
use crate::daemon::vhost::memory::{Memory, Place};
use crate::daemon::vhost::ring::Layout;

/// Of each of the two regions, and of the gaps round them in the file. It is a page anywhere.
pub const REGION: u64 = 1 << 16;
pub const SIZE: u16 = 8;
const IN_PROCESS: u64 = 0x7f00_0000_0000;

/// The guest addresses of a queue's descriptors, available ring and used ring.
pub fn rings(queue: u64) -> [u64; 3] {
    [0, 0x80, 0xa0].map(|offset| queue * 0x100 + offset)
}

/// Two regions that are neighbours for the guest, but not in the file.
pub struct Machine(pub File);

impl Machine {
    pub fn new() -> Self {
        let file = File::from(memfd_create("guest", MemfdFlags::CLOEXEC).unwrap());
        file.set_len(5 * REGION).unwrap();
        Self(file)
    }

    pub fn in_file(address: u64) -> u64 {
        address + (1 + address / REGION) * REGION
    }

    pub fn write(&self, address: u64, bytes: &[u8]) {
        let (first, rest) = bytes.split_at(bytes.len().min((REGION - address % REGION) as usize));
        self.0.write_all_at(first, Self::in_file(address)).unwrap();
        self.0.write_all_at(rest, Self::in_file(address + first.len() as u64)).unwrap();
    }

    pub fn card(&self, features: u64) -> Card {
        let region = |in_guest| {
            let (in_process, in_file) = (IN_PROCESS + in_guest, Self::in_file(in_guest));
            (Place { in_guest, in_process, in_file, len: REGION }, self.0.try_clone().unwrap())
        };
        let memory = Memory::map([0, REGION].map(region).into_iter()).unwrap();
        let queue = |number| {
            let [descriptors, available, used] = rings(number).map(|it| IN_PROCESS + it);
            let layout = Layout { size: SIZE, descriptors, available, used };
            Queue { layout, kick: None, call: None }
        };
        Card::new(memory.into(), features, [0, 1].map(queue)).unwrap()
    }
}

/// The first 8 bytes are the features, and the rest is the start of the memory. Whatever they are,
/// the card ends each step, reads what it has announced, and writes nowhere but in the regions.
pub fn scramble(bytes: &[u8]) {
    let Some((&features, bytes)) = bytes.split_first_chunk() else { return };
    let machine = Machine::new();
    machine.write(0, &bytes[..bytes.len().min(REGION as usize)]);
    let (mut card, mut copy) = (machine.card(u64::from_le_bytes(features) & FEATURES), [0; 300]);
    for step in 0..3 * usize::from(SIZE) {
        let mut start = [0; _];
        if let Ok(Some(frame)) = card.glimpse(&mut start) {
            let copy = &mut copy[..frame.len.min(300)];
            card.fetch(0, copy);
            assert!(copy.iter().zip(start).all(|(&one, other)| one == other));
            card.fetch(frame.len - copy.len(), copy);
            card.finish(&frame);
        }
        // What is delivered may land on the rings, and so change them under the card.
        let _ = card.deliver(&Offload::default(), &[&copy[..step], &copy]);
        assert_eq!(card.publish(), Ok(()));
        card.arm();
    }
    let (mut gap, zeros) = (vec![0; REGION as usize], vec![0; REGION as usize]);
    for start in [0, 2 * REGION, 4 * REGION] {
        machine.0.read_exact_at(&mut gap, start).unwrap();
        assert!(gap == zeros);
    }
}
