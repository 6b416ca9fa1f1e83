//! Damage that leaves a capture readable must still be told.

use ipoib::replay::Options;

use crate::build::{Order::*, *};
use crate::containers::{gzip, pcapng};
use crate::{refusal, replay};

const RECORD_LEN: usize = 16 + 115;

fn with_snap_len(snap_len: u32, frames: usize) -> Vec<u8> {
    let mut file = pcap(1, &vec![some_frame(); frames]);
    file[16..20].copy_from_slice(&snap_len.to_le_bytes());
    for record in file[24..].chunks_mut(RECORD_LEN) {
        record[..8].copy_from_slice(&Little.words(&[1_700_000_000, 123_456]));
    }
    file
}

fn flipped(file: &[u8], field: usize, bit: usize) -> Vec<u8> {
    let mut file = file.to_vec();
    file[field + bit / 8] ^= 1 << (bit % 8);
    file
}

/// Whether replay fails or warns, and with the word "damaged".
fn is_called_damaged(file: &[u8]) -> bool {
    match ipoib::replay::run(file, &Options::default()) {
        Ok(outcome) => outcome.summary.damage.is_some(),
        Err(error) => error.to_string().contains("damaged"),
    }
}

fn damage(file: &[u8]) -> String {
    replay(file).summary.damage.expect("no damage was seen")
}

#[test]
fn a_record_longer_than_its_packet_and_the_snap_length_is_refused() {
    // The false length ends inside the one file, and beyond the other.
    for frames in [10_000, 100] {
        let file = flipped(&with_snap_len(262_144, frames), 24 + 3 * RECORD_LEN + 8, 19);
        let message = refusal(&file);
        assert!(message.starts_with("the record at byte 417 claims 524403 bytes"), "{message}");
    }
}

#[test]
fn any_wrong_bit_in_a_pcap_length_is_told() {
    let erf = crate::framing::convert(&with_snap_len(0, 50), ipoib::internal::Format::Erf);
    for file in [with_snap_len(0, 50), with_snap_len(65_535, 50), erf] {
        assert!(!is_called_damaged(&file));
        for bit in 0..32 {
            assert!(is_called_damaged(&flipped(&file, 24 + 8, bit)), "bit {bit}");
        }
    }
}

#[test]
fn any_wrong_bit_in_the_type_or_length_of_a_pcapng_packet_is_told() {
    let file = pcapng(Little, 50);
    assert!(!is_called_damaged(&file));
    // Bit 2 makes it an obsolete packet block, which holds the same packet.
    assert_eq!(replay(&flipped(&file, 48, 2)), replay(&file));
    for bit in (0..64).filter(|&bit| bit != 2) {
        assert!(is_called_damaged(&flipped(&file, 48, bit)), "bit {bit}");
    }
}

#[test]
fn what_a_careless_writer_could_have_made_is_converted_with_a_warning() {
    let (frame, len) = (some_frame(), some_frame().len() as u32);
    let record =
        |header: [u32; 4]| [with_snap_len(65_535, 1), Little.words(&header), frame.clone()];
    for (file, sign) in [
        (record([0, 0, len, 0]).concat(), "byte 155 is longer than its packet"),
        (record([0, 1_000_001, len, len]).concat(), "byte 155 has an impossible time"),
        (
            [pcapng(Big, 1), Big.block(6, &[0, 0, 0, len, 60], &frame)].concat(),
            "byte 196 is longer than its packet",
        ),
    ] {
        assert_eq!(damage(&file), format!("the record at {sign}"));
        assert_eq!(replay(&file).summary.converted, 2);
    }
    // Some writers give a snap length that they then exceed, which loses nothing.
    assert_eq!(replay(&with_snap_len(96, 2)).summary.damage, None);
}

#[test]
fn zeros_that_a_crash_has_left_are_not_taken_for_short_packets() {
    let file = [with_snap_len(0, 1), vec![0; 4096]].concat();
    assert_eq!(damage(&file), "the record at byte 155 is empty");
}

#[test]
fn an_erf_record_may_be_padded_but_must_agree_with_its_header() {
    let whole = erf(2, &some_frame());
    let (len, unpadded) = (whole.len() as u32, 18 + some_frame().len() as u32);
    let file = |record: &[u8]| {
        [&pcap(197, &[[0; 0]; 0]), &Little.words(&[0, 0, len, unpadded]), record].concat()
    };
    assert!(len > unpadded);
    assert_eq!(replay(&file(&whole)).summary.damage, None);
    assert!(damage(&file(&flipped(&whole, 11, 7))).ends_with("longer than its ERF header says"));
    assert!(damage(&file(&flipped(&whole, 9, 4))).contains("marked as faulty"));
}

#[test]
fn damaged_gzip_is_refused() {
    let packed = gzip(&with_snap_len(0, 3));
    let with_tail = |tail: &[u8]| [&packed, tail].concat();
    for file in [
        // Inside a packet, where only the checksum can tell.
        flipped(&packed, 150, 0),
        flipped(&packed, packed.len() - 4, 0),
        with_tail(b"not another member"),
        with_tail(&[&[0; 512][..], b"not another member"].concat()),
    ] {
        let message = refusal(&file);
        assert!(message.starts_with("the gzip data is damaged"), "{message}");
    }
}
