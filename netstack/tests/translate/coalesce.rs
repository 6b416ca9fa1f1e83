use ipoib_netstack::internal::translate::coalesce::{Merging, Run};
use ipoib_netstack::internal::translate::split::{Offload, Split};

use crate::checks::{framed, merged, pieces};
use crate::support::*;

fn frames(packets: &[Vec<u8>]) -> Vec<Vec<u8>> {
    packets.iter().map(|packet| framed(packet)).collect()
}

fn merged_count(packets: &[Vec<u8>]) -> usize {
    merged(&frames(packets)).map_or(0, |(_, _, count)| count)
}

#[test]
fn linuxs_segments_merge_into_the_frame_that_it_cut_them_from() {
    let tag = |mut frame: Vec<u8>, tag: &[u8]| {
        frame.splice(12..12, tag.iter().copied());
        frame
    };
    for (name, gso_type, transport, header_len, csum_offset) in [
        ("tso4", 1, 34, 32, 16),
        ("tso6", 4, 54, 32, 16),
        ("uso4", 5, 34, 8, 6),
        ("uso6", 5, 54, 8, 6),
    ] {
        for vlan in [&[][..], &[0x81, 0, 0, 7]] {
            let segments = frames(&recorded_pieces(name)).into_iter().map(|frame| tag(frame, vlan));
            let csum_start = transport + vlan.len() as u16;
            let hdr_len = csum_start + header_len;
            let offload =
                Offload { flags: 1, gso_type, hdr_len, gso_size: 100, csum_start, csum_offset };
            let whole = tag(framed(&recorded(name)), vlan);
            assert_eq!(merged(&segments.collect::<Vec<_>>()), Some((offload, whole, 3)));
        }
    }
}

#[test]
fn a_lone_segment_is_left_for_the_host_to_verify() {
    let frame = framed(&changed(&recorded("tso4-0"), 36, &[0, 0]));
    assert_eq!(merged(std::slice::from_ref(&frame)), Some((Offload::default(), frame, 1)));
}

#[test]
fn no_damaged_bit_of_any_segment_is_merged() {
    for name in ["tso4", "tso6", "uso4", "uso6"] {
        let sound = frames(&recorded_pieces(name));
        for (index, frame) in sound.iter().enumerate() {
            for offset in 0..frame.len() {
                let mut damaged = sound.clone();
                damaged[index][offset] ^= 1 << (offset % 8);
                let count = merged(&damaged).map_or(0, |(_, _, count)| count);
                assert!(count <= index.max(1), "{name}, segment {index}, byte {offset}");
            }
        }
    }
}

#[test]
fn a_sound_segment_that_differs_in_any_header_field_is_not_merged() {
    for (name, transport, computed) in [("tso4", 20, &[2, 3, 10, 11][..]), ("tso6", 40, &[4, 5])] {
        let [first, second, _] = &recorded_pieces(name)[..] else { unreachable!() };
        let is_computed = |offset| computed.contains(&offset) || offset / 2 == transport / 2 + 8;
        for offset in (1..transport + 32).filter(|&offset| !is_computed(offset)) {
            let other = resealed(changed(second, offset, &[second[offset] ^ 0x10]));
            assert_eq!(merged_count(&[first.clone(), other]), 1, "{name}, byte {offset}");
        }
    }
}

#[test]
fn frames_with_different_tags_are_not_merged() {
    let tagged = |name| {
        let frame = framed(&recorded(name));
        [&frame[..12], &[0x81, 0, 0, 7], &frame[12..]].concat()
    };
    for offset in 0..18 {
        let mut other = tagged("tso4-1");
        other[offset] ^= 2;
        assert_eq!(merged(&[tagged("tso4-0"), other]).unwrap().2, 1, "byte {offset}");
    }
}

#[test]
fn datagrams_merge_only_in_one_flow_and_with_checksums() {
    let [first, second, _] = recorded_pieces("uso4").try_into().unwrap();
    let other_port = |offset| resealed(changed(&second, offset, &[1, 1]));
    // Its data makes up for the missing checksum, so the sum alone would pass it.
    let unchecked = |packet: &[u8]| {
        let packet = resealed(changed(packet, 28, &[0, 0]));
        changed(&packet, 26, &[0, 0, packet[26], packet[27]])
    };
    let shortened = changed(&second, 24, &[0, 106, second[26], second[27] + 2]);
    for other in [other_port(20), other_port(22), unchecked(&second), shortened] {
        assert_eq!(sums(&other), [0xffff; 2]);
        assert_eq!(merged_count(&[first.clone(), other]), 1);
    }
    assert_eq!(merged_count(&[unchecked(&first), second]), 0);
}

#[test]
fn datagrams_that_packet_sockets_read_are_not_merged() {
    let datagram = recorded("uso4-0");
    for frame in [
        framed(&resealed(changed(&datagram, 22, &[0, 67]))),
        framed(&resealed(changed(&datagram, 22, &[0, 68]))),
        changed(&framed(&datagram), 0, &[0xff; 6]),
        changed(&framed(&datagram), 0, &[1, 0, 0x5e]),
    ] {
        assert!(Run::start(&frame, Merging::TcpAndUdp).is_none(), "{frame:x?}");
    }
}

#[test]
fn a_fixed_id_merges_only_with_df() {
    for (flags, expected) in [(0x40, 2), (0, 1)] {
        let fixed = |name| resealed(changed(&recorded(name), 4, &[0, 0, flags]));
        assert_eq!(merged_count(&[fixed("tso4-0"), fixed("tso4-1")]), expected);
    }
}

#[test]
fn a_push_a_short_segment_or_a_long_one_ends_the_run() {
    let [first, second, third] = recorded_pieces("tso6").try_into().unwrap();
    let pushed = resealed(changed(&second, 53, &[0x18]));
    assert_eq!(merged_count(&[first.clone(), pushed, third.clone()]), 2);
    let short = resealed(second[..second.len() - 1].to_vec());
    let follower = resealed(changed(&third, 47, &[0x47]));
    assert_eq!(merged_count(&[first.clone(), short, follower]), 2);
    assert_eq!(merged_count(&[first, resealed([&second[..], &[0]].concat())]), 1);
}

#[test]
fn a_run_stops_at_64_segments_and_at_64_kib() {
    let mut packet = changed(&recorded("tso4"), 2, &[0, 0]);
    packet.resize(100_000, 3);
    for (mss, expected) in [(100, 64), (1992, 32), (4040, 16)] {
        let segments = pieces(Split::tcp(&packet, Some(mss), 4092).unwrap(), &packet);
        assert_eq!(merged_count(&segments), expected);
    }
}

#[test]
fn only_plain_data_starts_a_run() {
    let segment = recorded("tso4-0");
    for packet in [
        recorded("uso4-0"),
        recorded("tso4-2"),
        recorded("tso6-cwr-options-1"),
        changed(&segment, 6, &[0x20]),
        changed(&segment, 33, &[0x12]),
        changed(&segment, 33, &[0x90]),
        resealed(segment[..52].to_vec()),
        [&segment[..], &[0]].concat(),
    ] {
        assert!(Run::start(&framed(&packet), Merging::Tcp).is_none(), "{packet:x?}");
    }
}
