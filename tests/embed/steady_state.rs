//! The TAP's whole path through two links and the fabric between processes allocates nothing.

use etherparse::PacketBuilder;
use ipoib::internal::Runtime;
use ipoib::{Config, DeviceName, PortOptions};
use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;

use crate::heap;

static DATA: [u8; 60_000] = [7; 60_000];

fn frames(from: MacAddress, to: MacAddress) -> [(Vec<u8>, Offload); 2] {
    let ip = || {
        PacketBuilder::ethernet2(from.octets(), to.octets()).ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64)
    };
    let (mut segments, mut datagram) = ([0; 54 + DATA.len()], [0; 42 + 64]);
    ip().tcp(1, 2, 0, 1000).ack(1).write_to_slice(&mut segments, &DATA).unwrap();
    ip().udp(1, 2).write_to_slice(&mut datagram, &DATA[..64]).unwrap();
    let segmented = Offload { gso_type: Offload::GSO_TCPV4, gso_size: 2000, ..Offload::default() };
    [(segments.to_vec(), segmented), (datagram.to_vec(), Offload::default())]
}

/// Polls both, and returns how many bytes the receiver was given.
fn turn(sender: &mut Runtime, receiver: &mut Runtime) -> usize {
    let mut bytes = 0;
    for node in [&mut *sender, &mut *receiver] {
        node.poll();
        node.arm();
    }
    while sender.link_mut().unwrap().receive(|_| ()).is_some() {}
    while receiver.link_mut().unwrap().receive_coalesced(Merging::TcpAndUdp, |_, parts| {
        bytes += parts.iter().map(|part| part.len()).sum::<usize>();
        true
    }) {}
    bytes
}

#[test]
fn segmenting_coalescing_and_small_packets_allocate_nothing() {
    let fabric = DeviceName::private_fabric().unwrap();
    let open = || Runtime::open(&fabric, PortOptions::default(), Config::default()).unwrap();
    let (mut sender, mut receiver) = (open(), open());
    receiver.set_addresses([[10, 0, 0, 2].into()]);
    let peer = loop {
        turn(&mut sender, &mut receiver);
        if let Some(peer) = sender.link().unwrap().peers().next().filter(|_| sender.state().is_up())
        {
            break peer.mac;
        }
        // Announces it again, in case the sender was not up yet.
        receiver.set_addresses([]);
        receiver.set_addresses([[10, 0, 0, 2].into()]);
    };
    let frames = frames(sender.mac(), peer);
    let mut carry = |rounds: usize| -> usize {
        let round = |_| {
            for (frame, offload) in &frames {
                sender.link_mut().unwrap().send_offloaded(frame, offload, &mut 0).unwrap();
            }
            turn(&mut sender, &mut receiver)
        };
        (0..rounds).map(round).sum()
    };
    carry(20);
    let (bytes, allocated) = heap::measure(|| carry(200));
    assert!(bytes >= 200 * DATA.len());
    assert_eq!(allocated, 0);
}
