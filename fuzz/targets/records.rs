//! A capture file, through its container, its link type, InfiniBand's headers and reassembly.
#![no_main]

use ipoib::internal::capture::Reader;
use ipoib::internal::capture::frame::Frame;
use ipoib::internal::capture::infiniband::{self, Packet, Part};
use ipoib::internal::capture::reassembly::Reassembly;

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let Ok(mut reader) = Reader::new(file) else { return };
    let mut reassembly = Reassembly::default();
    let (mut pushed, mut reported) = (0, 0);
    while let Ok(Some(mut record)) = reader.next_record() {
        let Ok(Frame::Infiniband(bytes)) = Frame::decode(&mut record) else { continue };
        let Ok(packet) = Packet::parse(bytes) else { continue };
        if packet.part == Part::Datagram && packet.payload.len() <= 4096 {
            let mut again = Vec::new();
            infiniband::emit_datagram(
                &mut again,
                &packet.envelope,
                packet.sequence,
                packet.payload,
            );
            assert_eq!(Packet::parse(&again), Ok(packet));
        }
        pushed += 1;
        let message = reassembly.push(&packet, |_, packets| reported += packets);
        reported += message.map_or(0, |message| message.packets);
    }
    reassembly.finish(|_, packets| reported += packets);
    assert_eq!(reported, pushed, "each packet is accounted for once");
});
