use ipoib_netstack::DropReason;
use ipoib_netstack::internal::translate::split::{self, Split};

use crate::checks::pieces;
use crate::support::*;

fn segments(packet: &[u8], mss: Option<usize>, mtu: usize) -> Vec<Vec<u8>> {
    pieces(Split::tcp(packet, mss, mtu).unwrap(), packet)
}

#[test]
fn tcp_is_cut_as_linux_cuts_it() {
    for name in ["tso4", "tso6", "tso6-cwr-options"] {
        let (packet, linux) = (recorded(name), recorded_pieces(name));
        assert_eq!(segments(&packet, Some(100), 2044), linux, "{name}");
        assert_eq!(segments(&packet, None, linux[0].len()), linux, "{name}");
        assert_eq!(segments(&packet, Some(9000), linux[0].len()), linux, "{name}");
    }
}

#[test]
fn udp_is_cut_as_linux_cuts_it_and_nowhere_else() {
    for name in ["uso4", "uso6"] {
        let (packet, linux) = (recorded(name), recorded_pieces(name));
        assert_eq!(pieces(Split::udp(&packet, 100, linux[0].len()).unwrap(), &packet), linux);
        assert_eq!(Split::udp(&packet, 100, linux[0].len() - 1), Err(DropReason::TooBig));
    }
}

#[test]
fn ipv4_is_fragmented_as_linux_fragments_it() {
    let (packet, linux) = (recorded("fragmented"), recorded_pieces("fragmented"));
    assert_eq!(pieces(Split::fragments(&packet, 130).unwrap(), &packet), linux);

    let again = pieces(Split::fragments(&linux[1], 80).unwrap(), &linux[1]);
    let flags_and_offsets: Vec<_> = again.iter().map(|piece| &piece[6..8]).collect();
    assert_eq!(flags_and_offsets, [[0x20, 12], [0x20, 18]]);
    assert_eq!([&again[0][28..], &again[1][28..]].concat(), linux[1][28..]);
}

#[test]
fn a_source_route_leaves_the_checksum_that_of_the_final_destination() {
    let linux = recorded_pieces("tso6");
    assert_eq!(segments(&recorded("tso6-routed"), Some(100), 2044)[0][80..], linux[0][40..]);

    let mut routed = changed(&recorded("tso4"), 16, &[10, 0, 0, 9]);
    routed[0] = 0x47;
    routed.splice(20..20, hex("01 83 07 04 0a000002"));
    assert_eq!(segments(&resealed(routed), Some(100), 2044)[0][28..], recorded("tso4-0")[20..]);
}

#[test]
fn big_tcp_loses_its_jumbo_header() {
    for (name, length_field, header_len) in [("tso4", 2, 52), ("tso6", 4, 72)] {
        let mut packet = changed(&recorded(name), length_field, &[0, 0]);
        packet.resize(header_len + 150_000, 9);
        if name == "tso6" {
            packet[6] = 0;
            packet.splice(40..40, hex("0600 c204 00024a18"));
        }
        let cut = segments(&packet, Some(100), 2044);
        assert_eq!((cut.len(), &cut[..2]), (1500, &recorded_pieces(name)[..2]));
        assert_sealed(&cut[1499]);
    }
}

#[test]
fn syn_and_urgent_data_keep_their_places_in_the_stream() {
    let mut packet = changed(&recorded("tso4"), 33, &[0x22]);
    set(&mut packet, 38, &[0, 150]);
    let fields: Vec<_> = segments(&packet, Some(100), 2044)
        .iter()
        .map(|segment| (segment[27], segment[33], segment[39]))
        .collect();
    assert_eq!(fields, [(0x80, 0x22, 150), (0xe5, 0x20, 49), (0x49, 0, 0)]);
}

#[test]
fn what_cannot_be_cut_is_named() {
    let (tcp, udp) = (recorded("tso4"), recorded("uso4"));
    assert_eq!(Split::tcp(&udp, None, 2044), Err(DropReason::MalformedOffload));
    assert_eq!(Split::tcp(&tcp, Some(0), 2044), Err(DropReason::MalformedOffload));
    assert_eq!(Split::tcp(&tcp, None, 52), Err(DropReason::TooBig));
    assert_eq!(Split::udp(&tcp, 100, 2044), Err(DropReason::MalformedOffload));
    assert_eq!(Split::fragments(&udp, 130), Err(DropReason::TooBig));
    assert_eq!(Split::fragments(&recorded("uso6"), 130), Err(DropReason::TooBig));
    let past_the_end = changed(&recorded("fragmented"), 6, &[0x1f, 0xff]);
    assert_eq!(Split::fragments(&past_the_end, 130), Err(DropReason::MalformedIp));

    let split = Split::tcp(&tcp, Some(100), 2044).unwrap();
    assert_eq!(split.write(&tcp, 3, &mut [0; 200]), 0);
    assert_eq!(split.write(&tcp, 0, &mut [0; 151]), 0);
    assert_eq!(split.write(&tcp[..300], 0, &mut [0; 200]), 0);
}

#[test]
fn a_partial_checksum_is_finished() {
    for (name, start, offset) in [("tso4", 20, 16), ("uso6", 40, 6)] {
        let mut packet = recorded(name);
        assert_eq!(split::finish_checksum(&mut packet, start, offset), Ok(()));
        assert_eq!(packet, resealed(recorded(name)));
    }
    let mut sums_to_zero = hex("ffff 0000 0000 0000");
    assert_eq!(split::finish_checksum(&mut sums_to_zero, 0, 6), Ok(()));
    assert_eq!(sums_to_zero[6..], [0xff, 0xff]);
    for (start, offset) in [(0, 7), (9, 0), (1, usize::MAX)] {
        let result = split::finish_checksum(&mut sums_to_zero, start, offset);
        assert_eq!(result, Err(DropReason::MalformedOffload));
    }
}
