//! The bytes that replay writes around a packet.

use std::time::Duration;

use ipoib::internal::Format;
use ipoib::internal::capture::Reader;
use ipoib::replay::Options;

use crate::build::*;
use crate::replay;

pub fn convert(capture: &[u8], format: Format) -> Vec<u8> {
    let mut output = Vec::new();
    ipoib::internal::convert(capture, &mut output, format, &Options::default()).unwrap();
    output
}

pub fn records(capture: &[u8]) -> Vec<(Duration, Vec<u8>)> {
    let mut reader = Reader::new(capture).unwrap();
    let next = || reader.next_record().unwrap().map(|record| (record.time, record.bytes.to_vec()));
    std::iter::from_fn(next).collect()
}

/// A reflected CRC, a bit at a time. tests/tshark checks the same rules against real adapters' CRCs.
fn crc(polynomial: u32, ones: u32, bytes: &[u8]) -> u32 {
    let shift = |crc: u32, _| crc >> 1 ^ if crc & 1 == 1 { polynomial } else { 0 };
    ones ^ bytes.iter().fold(ones, |crc, &byte| (0..8).fold(crc ^ u32::from(byte), shift))
}

fn assert_crcs(packet: &[u8], variant_bits: &[(usize, u8)]) {
    let (covered, crcs) = packet.split_at(packet.len() - 6);
    let mut masked = covered.to_vec();
    for &(offset, bits) in variant_bits {
        masked[offset] |= bits;
    }
    assert_eq!(crcs[..4], crc(0xedb8_8320, u32::MAX, &masked).to_le_bytes());
    assert_eq!(crcs[4..], crc(0xd008, 0xffff, &packet[..packet.len() - 2]).to_le_bytes()[..2]);
}

#[test]
fn unicast_is_an_erf_record_of_lrh_bth_deth_padded_payload_and_crcs() {
    let file = convert(&pcap(1, &[some_frame(), some_frame()]), Format::Erf);
    assert_eq!(file[20..24], 197_u32.to_le_bytes());
    let (_, record) = &records(&file)[1];
    let (erf, packet) = record.split_at(16);
    // 8 + 12 + 8 of headers, 4 + 101 + 3 of payload, 4 + 2 of CRCs.
    assert_eq!(erf, [0, 0, 0, 0, 1, 0, 0, 0, 21, 4, 0, 158, 0, 0, 0, 142]);
    assert_eq!((&packet[..2], &packet[4..6]), (&[0, 2][..], &[0, 35][..]));
    assert_eq!(packet[8..12], [0x64, 0x40 | 3 << 4, 0xff, 0xff]);
    assert_eq!(packet[20..24], [0, 0, 0x0b, 0x1b]);
    assert_eq!(packet[28..136], [&[8, 0, 0, 0], &some_frame()[14..], &[0; 3]].concat());
    assert_crcs(packet, &[(0, 0xf0), (12, 0xff)]);
}

#[test]
fn multicast_has_a_grh_whose_variant_fields_the_icrc_leaves_out() {
    let input = pcap(1, &[frame(BROADCAST, mac(1), &udp(ip(1), [255; 4], 100))]);
    let (_, record) = &records(&convert(&input, Format::Erf))[0];
    let packet = &record[16..];
    assert_eq!((packet[1], packet[2]), (3, 0xc0));
    assert_eq!(packet[8..15], [0x60, 0, 0, 0, 0, 128, 0x1b]);
    assert_eq!(packet[32..48], *b"\xff\x12\x40\x1b\xff\xff\0\0\0\0\0\0\xff\xff\xff\xff");
    assert_eq!(packet[53..56], [0xff; 3]);
    let whole_bytes = (0..8).chain([9, 10, 11, 15, 52]).map(|offset| (offset, 0xff));
    assert_crcs(packet, &whole_bytes.chain([(8, 0x0f)]).collect::<Vec<_>>());
}

#[test]
fn link_type_242_has_the_forty_bytes_that_tcpdump_and_wireshark_expect() {
    let input = pcap(1, &[some_frame()]);
    let file = convert(&input, Format::Ipoib);
    assert_eq!(file[20..24], 242_u32.to_le_bytes());
    let (_, record) = &records(&file)[0];
    assert_eq!(record[0], 0x60);
    assert_eq!(record[4..8], replay(&input).sent[0].source.get().to_be_bytes());
    assert_eq!(record[40..], encapsulated(IPV4, &some_frame()[14..]));
}

#[test]
fn nanoseconds_survive_erfs_binary_fractions() {
    let order = Order::Little;
    let ticks = [0, 1, 499_999_999, 999_999_999].map(|nanos| 1_700_000_000_000_000_000 + nanos);
    let packets = ticks.map(|ticks| order.packet(0, ticks, &some_frame())).concat();
    let input = [order.section(), order.interface(1, &[(9, &[9])]), packets].concat();
    let back = convert(&convert(&input, Format::Erf), Format::Erf);
    let times: Vec<_> = records(&back).into_iter().map(|(time, _)| time).collect();
    assert_eq!(times, ticks.map(Duration::from_nanos));
}
