//! The datagrams that a test's ports have sent.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::time::Duration;

use ipoib_netstack::internal::wire::datagram::{ENCAPSULATION_LEN, Envelope};
use ipoib_netstack::{Gid, Lid, PKey};
use pcap_file::pcap::PcapTsResolution;

use crate::capture::{LinkType, Writer};

const MOST_KEPT: usize = 1 << 16;

/// An IPoIB datagram as it left a port, whether or not it arrived.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Packet {
    /// How many were sent before it. A gap shows that older ones have made room.
    pub number: u64,
    /// On the subnet's clock.
    pub time: Duration,
    /// The port that sent it.
    pub source: Lid,
    /// The port that it was for, or the group's LID.
    pub destination: Lid,
    /// The MGID, if it went to a group.
    pub group: Option<Gid>,
    /// Its partition.
    pub pkey: PKey,
    /// IPoIB's four-byte header, then the ARP or IP packet.
    pub payload: Vec<u8>,
    envelope: Envelope,
}

impl Packet {
    /// The IPv4 or IPv6 packet that it carries. `None` for ARP.
    pub fn ip(&self) -> Option<&[u8]> {
        self.payload.get(ENCAPSULATION_LEN..).filter(|_| !self.payload.starts_with(&[8, 6]))
    }
}

/// Writes packets as a pcap file of whole InfiniBand packets, for Wireshark or `ipoib replay`.
///
/// # Errors
///
/// Those of `output`.
pub fn write_pcap(output: impl Write, packets: &[Packet]) -> io::Result<()> {
    let mut writer = Writer::new(output, PcapTsResolution::NanoSecond);
    writer.add_file_header(LinkType::ERF);
    for packet in packets {
        writer.add_erf(packet.time, &packet.envelope, &packet.payload, 0);
        if writer.is_full() {
            writer.flush()?;
        }
    }
    writer.flush()
}

/// What the fabric's tap writes to. The tap may not ask the fabric, so the time is kept here too.
#[derive(Default)]
pub(super) struct Log {
    pub now: Duration,
    /// Whether anything has been sent since this was last cleared.
    pub is_busy: bool,
    pub packets: VecDeque<Packet>,
    count: u64,
}

impl Log {
    pub fn add(&mut self, envelope: &Envelope, payload: &[u8]) {
        self.is_busy = true;
        // The DMA probe's patterns loop back to the queue pair that sent them.
        let is_looped = (envelope.source_lid, envelope.source_qpn)
            == (envelope.destination_lid, envelope.destination_qpn);
        if is_looped {
            return;
        }
        if self.packets.len() == MOST_KEPT {
            self.packets.pop_front();
        }
        self.packets.push_back(Packet {
            number: self.count,
            time: self.now,
            source: envelope.source_lid,
            destination: envelope.destination_lid,
            group: envelope.grh.map(|grh| grh.route.gid).filter(|gid| gid.is_multicast()),
            pkey: envelope.pkey,
            payload: payload.to_vec(),
            envelope: *envelope,
        });
        self.count += 1;
    }
}
