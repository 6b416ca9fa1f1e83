//! pcap, pcapng and gzip, whole and damaged.

use std::io::{self, Read, Write};
use std::time::Duration;

use flate2::{Compression, write::GzEncoder};
use ipoib::replay::{Options, Side};
use proptest::prelude::*;

use crate::build::{Order, Order::*, *};
use crate::{recording, refusal, replay, replay_with, skipped};

fn times(capture: &[u8]) -> Vec<Duration> {
    replay(capture).sent.iter().map(|sent| sent.time).collect()
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::none());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn pcapng(order: Order, frames: usize) -> Vec<u8> {
    let packets = order.packet(0, 0, &some_frame()).repeat(frames);
    [order.section(), order.interface(1, &[]), packets].concat()
}

#[test]
fn pcap_is_read_in_either_byte_order_and_either_precision() {
    let (frame, len) = (some_frame(), some_frame().len() as u32);
    for order in [Little, Big] {
        for (magic, nanos) in [(0xa1b2_c3d4, 999_999_000), (0xa1b2_3c4d, 999_999)] {
            let header = order.words(&[magic, order.pair(2, 4), 0, 0, 65535, 1]);
            let file = [header, order.words(&[7, 999_999, len, len]), frame.clone()].concat();
            assert_eq!(times(&file), [Duration::new(7, nanos)]);
        }
    }
}

#[test]
fn a_frame_check_sequence_is_left_behind() {
    let file = pcap(0x2400_0001, &[[some_frame(), vec![0xfc; 4]].concat()]);
    assert_eq!(replay(&file).sent[0].payload[4..], some_frame()[14..]);
}

#[test]
fn each_pcapng_interface_has_its_own_clock_and_times_may_go_back() {
    let (frame, len) = (some_frame(), some_frame().len() as u32);
    let file = [
        Little.section(),
        Little.interface(1, &[(2, b"not UTF-8: \xff")]),
        Little.interface(1, &[(9, &[9]), (14, &100_i64.to_le_bytes())]),
        Little.block(0x0bad, &[1, 2, 3], b"a block of no interest"),
        Little.packet(1, 5_000_000_001, &frame),
        Little.packet(0, 2_000_001, &frame),
        Big.section(),
        Big.interface(1, &[(9, &[0x80 | 10])]),
        Big.packet(0, 3 * 1024 + 512, &frame),
        Big.block(3, &[len], &frame),
        Big.block(2, &[Big.pair(0, 9), 0, 1024, len, len], &frame),
    ];
    let expected = [(105, 1), (2, 1000), (3, 500_000_000), (3, 500_000_000), (1, 0)];
    assert_eq!(times(&file.concat()), expected.map(|(secs, nanos)| Duration::new(secs, nanos)));
}

#[test]
fn time_offsets_and_obsolete_packet_blocks_are_read_in_either_byte_order() {
    let (frame, len) = (some_frame(), some_frame().len() as u32);
    for (order, offset) in [(Little, 100_i64.to_le_bytes()), (Big, 100_i64.to_be_bytes())] {
        let file = [
            order.section(),
            order.interface(1, &[]),
            order.interface(1, &[(14, &offset)]),
            // Interface 1, and a count of 9 drops.
            order.block(2, &[order.pair(1, 9), 0, 2_000_000, len, len], &frame),
        ];
        assert_eq!(times(&file.concat()), [Duration::from_secs(102)]);
    }
}

#[test]
fn a_damaged_pcapng_block_is_named_with_its_place() {
    for order in [Little, Big] {
        for (block, fault) in [
            (order.block(6, &[0; 4], &[]), "is too short for a packet block"),
            (order.block(6, &[0, 0, 0, 9, 9], &[0; 8]), "claims a packet longer than its block"),
            (order.block(3, &[9], &[0; 8]), "claims a packet longer than its block"),
            (order.block(1, &[0, 0, order.pair(2, 9)], &[]), "is not a valid interface"),
            (order.words(&[5, 12, 16]), "ends with another length"),
        ] {
            let message = refusal(&[pcapng(order, 0), block].concat());
            assert!(message.contains(&format!("the record at byte 48 {fault}")), "{message}");
        }
    }
}

#[test]
fn a_mixed_capture_goes_the_way_of_its_first_record_unless_told() {
    let packet = datagram(1, 2, &encapsulated(IPV4, &udp(ip(1), ip(2), 60)));
    let interfaces = [105, 1, 247].map(|link_type| Little.interface(link_type, &[])).concat();
    let records = [(0, &some_frame()), (1, &some_frame()), (2, &packet), (2, &packet)];
    let records = records.map(|(interface, bytes)| Little.packet(interface, 0, bytes)).concat();
    let file = [Little.section(), interfaces, records].concat();
    assert_eq!(skipped(&replay(&file).summary), [("other_direction", 2), ("unknown_link_type", 1)]);
    let told = replay_with(&file, |options| options.from = Some(Side::Infiniband));
    assert_eq!(told.delivered.len(), 2);
}

#[test]
fn gzip_members_padding_and_a_trickling_pipe_change_nothing() {
    struct Trickle<'a>(&'a [u8]);
    impl Read for Trickle<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
            self.0.read(&mut buffer[..1])
        }
    }
    let file = recording("tap/ipv6.pcap");
    let members = [gzip(&file[..1000]), gzip(&file[1000..])].concat();
    let padded = |zeros| [gzip(&file), vec![0; zeros]].concat();
    let apart = [gzip(&file[..9]), vec![0; 99], gzip(b""), gzip(&file[9..])].concat();
    for bytes in [&file, &members, &padded(1), &padded(512), &padded(100_000), &apart] {
        assert_eq!(replay(bytes), replay(&file));
        assert_eq!(ipoib::replay::run(Trickle(bytes), &Options::default()).unwrap(), replay(&file));
    }
}

#[test]
fn a_file_cut_anywhere_gives_its_whole_records() {
    let pcap = |frames| pcap(1, &vec![some_frame(); frames]);
    for (two, three) in [(pcap(2), pcap(3)), (pcapng(Big, 2), pcapng(Big, 3))] {
        for len in two.len()..three.len() {
            let summary = replay(&three[..len]).summary;
            assert_eq!((summary.converted, summary.is_cut_off), (2, len > two.len()));
            assert_eq!(summary.damage, None);
        }
        let packed = gzip(&three);
        for (lost, converted) in [(4, 3), (30, 2)] {
            let summary = replay(&packed[..packed.len() - lost]).summary;
            assert_eq!((summary.converted, summary.is_cut_off), (converted, true));
        }
    }
}

#[test]
fn a_capture_without_records_is_no_error() {
    assert_eq!(replay(&pcap(197, &[[0; 0]; 0])).summary.from, Side::Infiniband);
    assert_eq!(replay(&pcapng(Little, 0)).summary.read, 0);
}

#[test]
fn what_is_not_a_usable_capture_is_named() {
    let wireless = [Big.section(), Big.interface(127, &[]), Big.packet(0, 0, &[0; 40])].concat();
    for (file, words) in [
        (Vec::new(), "empty"),
        (gzip(b""), "empty"),
        (
            b"<!DOCTYPE html><html></html>".to_vec(),
            "not a pcap or pcapng file (it starts with \"<!",
        ),
        (b"\x28\xb5\x2f\xfd....".to_vec(), "zstd -dc"),
        (pcap(1, &[some_frame()])[..10].to_vec(), "cut off"),
        (pcapng(Little, 1)[..26].to_vec(), "cut off"),
        (pcap(105, &[[0; 0]; 0]), "link type 105 (IEEE802_11)"),
        (pcap(4000, &[some_frame()]), "link type 4000"),
        (wireless, "link type 127"),
        (pcap(197, &[erf(3, &[0; 52])]), "ERF type 3"),
        (pcap(113, &[cooked(824, &[], IPV4, &[0; 20])]), "ARPHRD type 824"),
        ([Big.section(), Big.packet(0, 0, &[0; 40])].concat(), "undescribed interface"),
    ] {
        let message = refusal(&file);
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn an_absurd_length_is_refused_before_any_of_it_is_read() {
    struct Unread;
    impl Read for Unread {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            panic!("read on after the length");
        }
    }
    let len = (1 << 20) + 4;
    for file in [
        [pcap(1, &[some_frame()]), Little.words(&[0, 0, len, len])].concat(),
        [pcapng(Little, 1), Little.words(&[6, len, 0])].concat(),
    ] {
        let error = ipoib::replay::run(file.chain(Unread), &Options::default()).unwrap_err();
        assert!(
            error.cause().ends_with("claims 1048580 bytes, and the limit is 1048576"),
            "{error}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(128))]

    #[test]
    fn damage_gives_an_error_or_a_summary_that_adds_up(
        name in prop::sample::select(&[
            "tap/dhcpcd.pcap",
            "tap/ipv6.pcap",
            "lab/dhcp-networkd.ib0.pcap",
            "lab/ipv6-dad-nd-ping6.wire.pcap",
        ][..]),
        changes in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..24),
    ) {
        let mut file = recording(name);
        for (index, byte) in changes {
            *index.get_mut(&mut file) = byte;
        }
        if let Ok(outcome) = ipoib::replay::run(&file[..], &Options::default()) {
            let summary = outcome.summary;
            prop_assert_eq!(summary.read, summary.converted + summary.skipped.values().sum::<u64>());
        }
    }
}
