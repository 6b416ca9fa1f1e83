//! What two drivers do for one TCP stream, without the TAP: 64 KiB frames are segmented, carried
//! and coalesced on one core.

use std::time::Instant;

use etherparse::PacketBuilder;
use ipoib::DeviceName;
use ipoib::internal::Runtime;
use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;

use crate::frames::{arp_frame, arp_sender};
use crate::open;

/// As Linux sends at MTU 2044, with timestamps.
const SEGMENT_LEN: usize = 1992;
const DATA_LEN: usize = 32 * SEGMENT_LEN;
const TIMESTAMPS: [u8; 12] = [1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2];

fn large_frame(to: MacAddress, from: MacAddress) -> Vec<u8> {
    let ethernet = PacketBuilder::ethernet2(from.octets(), to.octets());
    let tcp = ethernet.ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).tcp(1, 2, 0, 1000).ack(1);
    let tcp = tcp.options_raw(&TIMESTAMPS).expect("valid options");
    let mut frame = vec![0; tcp.size(DATA_LEN)];
    tcp.write_to_slice(&mut frame, &vec![7; DATA_LEN]).expect("a packet that fits");
    frame
}

/// Returns the receiver's MAC, as the sender knows it.
fn introduce(sender: &mut Runtime, receiver: &mut Runtime) -> MacAddress {
    loop {
        let request = arp_frame(receiver.mac());
        // Lost while either link is still down, and then repeated.
        let _ = receiver.link_mut().expect("a link").send(&request);
        receiver.poll();
        sender.poll();
        let link = sender.link_mut().expect("a link");
        if let Some(Some(mac)) = link.receive(arp_sender) {
            return mac;
        }
    }
}

/// Named, so that callgrind can count it alone. Returns how many bytes arrived.
#[inline(never)]
fn exchange_packets(
    sender: &mut Runtime,
    receiver: &mut Runtime,
    frame: &[u8],
    count: usize,
) -> usize {
    let offload = Offload {
        gso_type: Offload::GSO_TCPV4,
        gso_size: SEGMENT_LEN as u16,
        ..Offload::default()
    };
    let mut arrived = 0;
    for _ in 0..count {
        let link = sender.link_mut().expect("a link");
        link.send_offloaded(frame, &offload, &mut 0).expect("a path and slots");
        sender.poll();
        receiver.poll();
        while receiver.link_mut().expect("a link").receive_coalesced(Merging::Tcp, |_, parts| {
            arrived += parts[1..].iter().map(|part| part.len()).sum::<usize>();
            true
        }) {}
    }
    arrived
}

pub fn run(segments: usize) {
    let fabric = DeviceName::private_fabric().expect("a fabric's name");
    let (mut sender, mut receiver) = (open(&fabric), open(&fabric));
    let frame = large_frame(introduce(&mut sender, &mut receiver), sender.mac());
    let start = Instant::now();
    let bytes =
        exchange_packets(&mut sender, &mut receiver, &frame, segments * SEGMENT_LEN / DATA_LEN);
    assert!(bytes >= segments * SEGMENT_LEN / 100 * 99, "only {bytes} bytes arrived");
    println!("tcp_gbps={:.2}", bytes as f64 * 8e-9 / start.elapsed().as_secs_f64());
}
