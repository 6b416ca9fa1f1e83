//! Seeded, so that every run tries the same cases. The fuzz targets do the exploring.

use ipoib_netstack::internal::translate::split::Split;
use ipoib_netstack::internal::translate::{checksum, ip, nd};
use ipoib_netstack::{Gid, LinkAddress, MacAddress, Qpn};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use crate::checks;
use crate::support::*;

fn config(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(4391);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

/// A recorded packet with a few bytes changed, and sometimes cut short.
fn damaged() -> impl Strategy<Value = Vec<u8>> {
    let packets: Vec<_> = recordings().map(|(_, packet)| packet).collect();
    let value = prop_oneof![any::<u8>(), 0..5_u8, Just(61), Just(255)];
    let cut = prop::option::weighted(0.1, any::<Index>());
    (select(packets), vec((any::<Index>(), value), 0..6), cut).prop_map(
        |(mut packet, edits, cut)| {
            for (index, value) in edits {
                *index.get_mut(&mut packet) = value;
            }
            packet.truncate(cut.map_or(usize::MAX, |cut| cut.index(packet.len())));
            packet
        },
    )
}

/// An ND option with any contents: an Ethernet address, or something else.
fn nd_option() -> impl Strategy<Value = Vec<u8>> {
    (prop_oneof![1..3_u8, 3..=255_u8], 1..5_u8, vec(any::<u8>(), 30)).prop_map(
        |(kind, units, body)| {
            let units = if kind < 3 { 1 } else { units };
            [&[kind, units], &body[..usize::from(units) * 8 - 2]].concat()
        },
    )
}

proptest! {
    #![proptest_config(config(4000))]

    #[test]
    fn no_damage_breaks_a_parser(packet in damaged(), mtu in 0..400_u16, size in 0..120_u16) {
        for check in [checks::arp, checks::nd, checks::dhcp, checks::membership, checks::mad] {
            check(&packet);
        }
        let fields = [0, mtu, size, mtu, size].map(u16::to_ne_bytes);
        checks::offload(&[fields.as_flattened(), &packet].concat());
    }

    #[test]
    fn the_quick_look_never_contradicts_the_full_one(packet in damaged()) {
        for ether_type in [0x0800, 0x86dd] {
            let Some(plain) = ip::plain(ether_type, &packet) else { continue };
            let full = ip::inspect(ether_type, &packet).unwrap();
            prop_assert_eq!((plain.source, plain.len, ip::Kind::Plain), (full.source.into(), full.len, full.kind));
        }
    }
}

proptest! {
    #![proptest_config(config(256))]

    #[test]
    fn the_fast_sum_is_the_plain_one(bytes in vec(any::<u8>(), 0..600), start in 0..8_usize) {
        let bytes = &bytes[start.min(bytes.len())..];
        let mut copy = vec![POISON; bytes.len()];
        prop_assert_eq!(checksum::copy_and_sum(&mut copy, bytes), plain_sum(bytes));
        prop_assert_eq!(copy, bytes);
    }

    #[test]
    fn neighbour_discovery_round_trips(options in vec(nd_option(), 0..8)) {
        let packet = resealed([&recorded("ethernet-ns")[..64], &options.concat()].concat());
        let mut macs = Vec::<MacAddress>::new();
        let wide = in_slot(&packet, |slot, len| nd::to_infiniband(slot, len, |_, mac| {
            macs.push(mac);
            Some(LinkAddress::new(Qpn::new(macs.len() as u32 - 1), Gid::default()))
        }))?;
        assert_sealed(&wide);
        let back = in_slot(&wide, |slot, len| {
            nd::to_ethernet(slot, len, |_, address| Some(macs[address.qpn.get() as usize]))
        })?;
        prop_assert_eq!(back, packet);
    }

    #[test]
    fn segments_carry_the_data_and_merge_back(
        (name, header_len) in select(&[("tso4", 52), ("tso6", 72)]),
        data in vec(any::<u8>(), 1..3000),
        mss in 50..1500_usize,
    ) {
        let packet = resealed([&recorded(name)[..header_len], &data].concat());
        let segments = checks::pieces(Split::tcp(&packet, Some(mss), 2044)?, &packet);
        for (segment, data) in segments.iter().zip(data.chunks(mss)) {
            assert_sealed(segment);
            prop_assert_eq!(&segment[header_len..], data);
        }
        prop_assert_eq!(segments.len(), data.len().div_ceil(mss));
        if segments.len() > 1 {
            let frames: Vec<_> = segments.iter().map(|segment| checks::framed(segment)).collect();
            let (_, frame, _) = checks::merged(&frames).unwrap();
            prop_assert_eq!(resealed(frame[14..].to_vec()), packet);
        }
    }

    #[test]
    fn fragments_reassemble(data in vec(any::<u8>(), 8..3000), mtu in 68..2044_usize) {
        let packet = resealed([&recorded("fragmented")[..28], &data].concat());
        let mut whole = packet[..28].to_vec();
        for fragment in checks::pieces(Split::fragments(&packet, mtu)?, &packet) {
            let field = usize::from(u16::from_be_bytes([fragment[6], fragment[7]]));
            prop_assert_eq!(28 + (field & 0x1fff) * 8, whole.len());
            whole.extend(&fragment[28..]);
            prop_assert_eq!(field & 0x2000 != 0, whole.len() < packet.len());
            prop_assert!(fragment.len() <= mtu && plain_sum(&fragment[..28]) == 0xffff);
        }
        prop_assert_eq!(whole, packet);
    }
}

/// With BIG TCP's length of 0, a packet can be longer than any of its inner lengths can say.
#[test]
fn no_packet_beyond_64_kib_breaks_a_parser() {
    let ip_packets = recordings().filter(|(_, packet)| matches!(packet[0] >> 4, 4 | 6));
    for (name, mut packet) in ip_packets {
        let length_field = if packet[0] >> 4 == 4 { 2 } else { 4 };
        set(&mut packet, length_field, &[0, 0]);
        if name.ends_with("-discover") {
            set(&mut packet, 24, &[0xff, 0xff]);
        }
        packet.resize(66_000, 0);
        checks::nd(&packet);
        checks::dhcp(&packet);
        checks::offload(&[&[9; 10], &packet[..]].concat());
    }
}
