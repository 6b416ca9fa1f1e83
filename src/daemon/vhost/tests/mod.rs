//! A card, against rings that are laid out byte by byte as virtio 1.2 §2.7 and §5.1.6 say.

mod scramble;

use std::os::unix::fs::FileExt;

use ipoib_netstack::internal::wire::virtio::Offload;
use proptest::prelude::*;

use self::scramble::{Machine, REGION, SIZE, rings, scramble};
use super::card::{FEATURES, Refusal};
use super::ring::Breach;

const RECEIVE: u64 = 0;
const SEND: u64 = 1;
const NEXT: u16 = 1;
const WRITE: u16 = 2;
const INDIRECT: u16 = 4;

/// An address, a length, flags and the next one.
type Descriptor = (u64, u32, u16, u16);

fn table(descriptors: &[Descriptor]) -> Vec<u8> {
    let bytes = |&(address, len, flags, next): &Descriptor| {
        [&address.to_le_bytes()[..], &len.to_le_bytes(), &flags.to_le_bytes(), &next.to_le_bytes()]
            .concat()
    };
    descriptors.iter().flat_map(bytes).collect()
}

fn words(words: impl IntoIterator<Item = u16>) -> Vec<u8> {
    words.into_iter().flat_map(u16::to_le_bytes).collect()
}

impl Machine {
    fn offer(&self, queue: u64, descriptors: &[Descriptor], heads: &[u16]) {
        self.write(rings(queue)[0], &table(descriptors));
        self.write(rings(queue)[1], &words([&[0, heads.len() as u16], heads].concat()));
    }

    fn read(&self, address: u64, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.read_exact_at(&mut bytes, Self::in_file(address)).unwrap();
        bytes
    }
}

#[test]
fn a_frame_is_read_through_an_indirect_table_and_across_regions() {
    let (machine, frame) = (Machine::new(), Vec::from_iter(0..200));
    machine.write(0x1000, &[3, 1, 54, 0, 0xd4, 0x07, 34, 0, 16, 0, 0, 0]);
    machine.write(REGION - 5, &frame);
    machine.write(0x2000, &table(&[(0x1000, 12, NEXT, 2), (0, 0, 0, 0), (REGION - 5, 200, 0, 0)]));
    machine.offer(SEND, &[(0, 0, 0, 0), (0x2000, 48, INDIRECT, 0)], &[1]);
    let mut card = machine.card(FEATURES);
    let (glimpse, mut copy) = (card.glimpse(&mut [0; _]).unwrap().unwrap(), [0; 200]);
    // The guest's claim that the checksum is valid has gone.
    let offload = Offload {
        flags: 1,
        gso_type: 1,
        hdr_len: 54,
        gso_size: 2004,
        csum_start: 34,
        csum_offset: 16,
    };
    assert_eq!((glimpse.offload, glimpse.len), (offload, 200));
    card.fetch(0, &mut copy);
    assert_eq!(copy[..], frame);
    card.finish(&glimpse);
    card.publish().unwrap();
    assert_eq!(machine.read(rings(SEND)[2] + 2, 10), words([1, 1, 0, 0, 0]));
    assert!(card.glimpse(&mut [0; _]).unwrap().is_none());
}

#[test]
fn merged_buffers_are_used_together_or_not_at_all() {
    let machine = Machine::new();
    machine.offer(RECEIVE, &[(0x1000, 100, WRITE, 0), (0x2000, 100, WRITE, 0)], &[1, 0]);
    let mut card = machine.card(FEATURES);
    assert_eq!(card.deliver(&Offload::default(), &[&[7; 189]]), Err(Refusal::NoBuffer));
    assert_eq!(card.deliver(&Offload::default(), &[&[7; 50], &[8; 70]]), Ok(()));
    assert_eq!(machine.read(rings(RECEIVE)[2] + 2, 2), [0, 0]);
    card.publish().unwrap();
    assert_eq!(machine.read(rings(RECEIVE)[2] + 2, 18), words([2, 1, 0, 100, 0, 0, 0, 32, 0]));
    assert_eq!(machine.read(0x2000, 100), [&[0; 10][..], &[2, 0], &[7; 50], &[8; 38]].concat());
    assert_eq!(machine.read(0x1000, 33), [&[8; 32][..], &[0]].concat());
}

#[test]
fn a_legacy_guest_has_a_short_header_and_one_buffer_a_frame() {
    let machine = Machine::new();
    machine.offer(RECEIVE, &[(0x1000, 100, WRITE, 0), (0x2000, 100, WRITE, 0)], &[0, 1]);
    let mut card = machine.card(0);
    assert_eq!(card.deliver(&Offload::default(), &[&[7; 91]]), Err(Refusal::TooLong));
    // VIRTIO_NET_HDR_F_DATA_VALID, which this guest has not asked for.
    assert_eq!(card.deliver(&Offload { flags: 2, ..Offload::default() }, &[&[7; 90]]), Ok(()));
    assert_eq!(machine.read(0x1000, 100), [&[0; 10][..], &[7; 90]].concat());
}

#[test]
fn each_broken_chain_is_named() {
    let cases: [(&[Descriptor], u16, &str); 9] = [
        (&[(0x1000, 9, NEXT, 1), (0x1000, 9, NEXT, 0)], 0, "loops"),
        (&[(0x1000, 0, NEXT, 0)], 0, "is empty"),
        (&[(0x1000, 99, 0, 0)], SIZE, "outside its table"),
        (&[(0x1000, 99, NEXT, SIZE)], 0, "outside its table"),
        (&[(2 * REGION - 9, 99, 0, 0)], 0, "outside its memory"),
        (&[(u64::MAX, u32::MAX, 0, 0)], 0, "outside its memory"),
        (&[(0x1000, 99, WRITE, 0)], 0, "wrong direction"),
        (&[(rings(SEND)[0], 16, INDIRECT, 0)], 0, "names another"),
        (&[(0x1000, 11, 0, 0)], 0, "no header"),
    ];
    for (descriptors, head, cause) in cases {
        let machine = Machine::new();
        machine.offer(SEND, descriptors, &[head]);
        let found = machine.card(FEATURES).glimpse(&mut [0; _]).err();
        assert!(found.is_some_and(|it| it.0.contains(cause)), "{descriptors:x?}: {found:?}");
    }
}

#[test]
fn memory_that_shrinks_is_a_breach_and_no_signal() {
    let machine = Machine::new();
    machine.offer(SEND, &[(REGION, 99, 0, 0)], &[0]);
    let mut card = machine.card(FEATURES);
    machine.0.set_len(2 * REGION).unwrap();
    assert!(card.glimpse(&mut [0; _]).is_ok());
    assert_eq!(card.publish(), Err(Breach("its memory has shrunk")));
}

/// Mostly plausible, or no chain would get past its first descriptor.
fn queue() -> impl Strategy<Value = Vec<u8>> {
    let address = prop_oneof![4 => 0..0x400u64, 2 => REGION - 99..REGION, 1 => 2 * REGION - 99..2 * REGION, 1 => any::<u64>()];
    let len = prop_oneof![9 => 0..400u32, 1 => any::<u32>()];
    let flags = prop_oneof![9 => 0..4u16, 1 => 0..8u16];
    let descriptors = prop::collection::vec((address, len, flags, 0..=SIZE), usize::from(SIZE));
    (descriptors, prop::collection::vec(0..=SIZE, 2 + usize::from(SIZE))).prop_map(
        |(descriptors, ring)| {
            let mut bytes = [table(&descriptors), words(ring)].concat();
            bytes.resize(0x100, 0);
            bytes
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(3000))]

    #[test]
    fn any_rings_do_no_harm(features: [u8; 8], receive in queue(), send in queue()) {
        scramble(&[&features[..], &receive, &send].concat());
    }
}
