//! The TAP's whole path through two links and the fabric between processes allocates nothing.

use etherparse::PacketBuilder;
use ipoib::internal::Runtime;
use ipoib::{Config, DeviceName, PortOptions};
use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{Lender, LinkExt, Pledge, ReceiveTray, SendTray, Unwritten};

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

/// A sender, a receiver, and the frames that go from one to the other.
fn pair() -> (Runtime, Runtime, [(Vec<u8>, Offload); 2]) {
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
    (sender, receiver, frames)
}

#[test]
#[allow(unsafe_code)]
fn trays_carry_the_same_bytes_and_allocate_nothing() {
    let (mut sender, mut receiver, frames) = pair();
    // SAFETY: the trays are dropped before the runtimes, whose adapters stay.
    let pledge =
        |node: &Runtime| unsafe { Pledge::new(node.link().unwrap().pools_id(), Box::new(())) };
    // A frame takes several trays, and ends in the middle of one.
    let mut outward = SendTray::new(pledge(&sender), 7);
    let mut inward =
        [(); 3].map(|()| ReceiveTray::new(pledge(&receiver), receiver.link().unwrap()));
    let mut round = || {
        for (frame, offload) in &frames {
            let (link, mut next_piece, mut outcome) =
                (sender.link_mut().unwrap(), 0, Err(Unwritten::Full));
            while outcome == Err(Unwritten::Full) && outward.fill(link) {
                outcome = outward.write(frame, offload, &mut next_piece);
                outward.send(link);
            }
        }
        sender.poll();
        receiver.poll();
        let (link, mut whole) = (receiver.link_mut().unwrap(), 0);
        ReceiveTray::deal(link, &mut inward);
        for tray in &mut inward {
            while tray.receive_coalesced(Merging::Tcp, |_, parts| {
                let is = |frame: &[u8]| parts.iter().copied().flatten().skip(54).eq(&frame[54..]);
                whole += frames.iter().filter(|(frame, _)| is(frame)).count();
                true
            }) {}
            tray.give_back(link);
        }
        whole
    };
    (0..20).for_each(|_| _ = round());
    assert_eq!(heap::measure(|| (0..20).map(|_| round()).sum()), (40, 0));
}

#[test]
fn segmenting_coalescing_and_small_packets_allocate_nothing() {
    let (mut sender, mut receiver, frames) = pair();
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
