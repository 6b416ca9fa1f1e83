//! Seeded properties of whole links. `PROPTEST_CASES` runs more cases.

use std::net::IpAddr;

use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::Grh;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::{Config, DropReason, Gid, MacAddress, PKey};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use crate::net::*;
use crate::packets::*;

fn pair() -> (Net, MacAddress) {
    let mut net = Net::empty();
    let mut small = Config::smallest();
    (small.max_stations, small.max_peers, small.max_groups) = (3, 4, 4);
    (0..2).for_each(|_| _ = net.add(small.clone()));
    let peer = net.introduce(0, 1);
    (net, peer)
}

/// Well-formed packets with `address` as the sender's, for damage to start from.
fn samples(address: &[u8]) -> Vec<Vec<u8>> {
    let (one, two) = (v6("fd00::1"), v6("fd00::2"));
    let mut dhcp = vec![0; 236];
    dhcp[..3].copy_from_slice(&[1, 1, 6]);
    dhcp.extend([99, 130, 83, 99, 53, 1, 1, 61, 2, 0, 1, 255]);
    vec![
        arp(1, address, ip(0), address, ip(1)),
        arp(2, address, ip(0), address, ip(1)),
        solicitation(one, two, two, address),
        advertisement(one, v6("ff02::1"), 0xa0, address),
        udp_between((ip(0).into(), 68), (ip(1).into(), 67), &dhcp),
        tcp(ip(0).into(), ip(1).into(), 1, &[7; 1500]),
        tcp(one.into(), two.into(), 1, &[7; 1500]),
        report(guest(1), "239.1.2.3", true)[14..].to_vec(),
        report(guest(1), "ff05::2", false)[14..].to_vec(),
        udp(ip(0).into(), ip(1).into(), 9, &[7; 5000]),
    ]
}

#[derive(Clone, Debug)]
struct Damage {
    sample: Index,
    changes: Vec<(u8, u8)>,
    cut: Option<Index>,
    to_all: bool,
}

impl Damage {
    fn apply(&self, mut bytes: Vec<u8>) -> Vec<u8> {
        for &(position, value) in &self.changes {
            let position = usize::from(position) % bytes.len().min(100);
            bytes[position] = value;
        }
        bytes.truncate(self.cut.map_or(usize::MAX, |cut| cut.index(bytes.len())));
        bytes
    }
}

fn damage() -> impl Strategy<Value = Damage> {
    (
        any::<Index>(),
        vec(any::<(u8, u8)>(), 0..4),
        prop::option::weighted(0.2, any::<Index>()),
        any::<bool>(),
    )
        .prop_map(|(sample, changes, cut, to_all)| Damage { sample, changes, cut, to_all })
}

fn offload() -> impl Strategy<Value = Offload> {
    let any_header = (0..4u8, 0..7u8, 0..3000u16, 0..80u16, 0..30u16).prop_map(
        |(flags, gso_type, gso_size, csum_start, csum_offset)| Offload {
            flags,
            gso_type,
            hdr_len: 0,
            gso_size,
            csum_start,
            csum_offset,
        },
    );
    prop_oneof![Just(Offload::default()), any_header]
}

fn all_drops(net: &Net, node: usize) -> u64 {
    DropReason::ALL.iter().map(|&reason| net.dropped(node, reason)).sum()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4391),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn ip_packets_cross_unchanged_and_without_padding(
        from: [u8; 16],
        to: [u8; 16],
        is_ipv4: bool,
        data in vec(any::<u8>(), 0..=2044 - 48),
        padding in vec(any::<u8>(), 0..40),
    ) {
        let address = |[a, b, c, d, ..]: [u8; 16], whole| if is_ipv4 { IpAddr::from([a, b, c, d]) } else { IpAddr::from(whole) };
        let packet = udp(address(from, from), address(to, to), 9, &data);
        let (mut net, peer) = pair();
        net.send(0, &[frame(peer, net.mac(0), &packet), padding].concat());
        prop_assert_eq!(net.wire_one().1, encapsulated(&packet));
        let heard = net.delivered_one(1);
        prop_assert_eq!(&heard, &frame(net.mac(1), source(&heard), &packet));
    }

    #[test]
    fn no_frame_panics_or_loses_a_slot(frames in vec((damage(), offload()), 1..40)) {
        let (mut net, peer) = pair();
        let samples = samples(&net.mac(0).octets());
        for (damage, offload) in frames {
            let to = if damage.to_all { BROADCAST } else { peer };
            let frame = damage.apply(frame(to, net.mac(0), &samples[damage.sample.index(samples.len())]));
            let (before, mut next_piece) = (all_drops(&net, 0), 0);
            let mut result = Err(ipoib_netstack::SendError::Busy);
            while result == Err(ipoib_netstack::SendError::Busy) {
                result = net.link(0).send_offloaded(&frame, &offload, &mut next_piece);
                net.run(millis(20));
            }
            prop_assert!(result.is_ok() || all_drops(&net, 0) > before);
        }
        net.assert_all_slots_are_back();
    }

    #[test]
    fn every_datagram_is_delivered_or_counted(datagrams in vec((damage(), vec(any::<u8>(), 0..60)), 1..40)) {
        let (mut net, _) = pair();
        let peer = Stranger::new(9, 9, 0x99);
        let samples = samples(&peer.address.octets());
        let mut envelope = peer.envelope(net.link(0).port().lid, net.address(0));
        for (damage, noise) in datagrams {
            let mut grh = Grh { source: peer.address.gid, ..Grh::default() };
            grh.route.gid = net.address(0).gid;
            if damage.cut.is_some() {
                grh.source = Gid::broadcast(PKey::DEFAULT);
            }
            envelope.grh = damage.to_all.then_some(grh);
            let mut damaged = damage.apply(encapsulated(&samples[damage.sample.index(samples.len())]));
            damaged.truncate(2048);
            for payload in [damaged, noise] {
                let before = all_drops(&net, 0);
                net.forget();
                net.fabric.inject(net.id(0), &envelope, &payload);
                net.poll_until_quiet();
                prop_assert_eq!(net.nodes[0].frames.len() as u64 + all_drops(&net, 0) - before, 1);
            }
        }
        net.assert_all_slots_are_back();
    }
}
