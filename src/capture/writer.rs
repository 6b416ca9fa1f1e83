//! Writes little-endian pcap files of Ethernet frames or InfiniBand datagrams.

use std::io::{self, Write};
use std::time::Duration;

use ipoib_netstack::Gid;
use ipoib_netstack::internal::wire::datagram::{Envelope, GRH_LEN, Grh};
use pcap_file::Endianness;
use pcap_file::pcap::{PcapHeader, PcapTsResolution};

use super::frame::{ERF_HEADER_LEN, ERF_INFINIBAND};
use super::infiniband::{datagram_len, emit_datagram};
use super::record::LinkType;

/// libpcap's own maximum, which is above anything written here.
const SNAP_LEN: u32 = 262_144;
const BATCH_LEN: usize = 128 << 10;
const ERF_VARYING_LENGTH: u8 = 4;

/// Collects records in memory. Only [`Writer::flush`] does I/O.
pub struct Writer<W> {
    output: W,
    batch: Vec<u8>,
    precision: PcapTsResolution,
    sequence: u32,
}

impl<W: Write> Writer<W> {
    pub fn new(output: W, precision: PcapTsResolution) -> Self {
        Self { output, batch: Vec::with_capacity(2 * BATCH_LEN), precision, sequence: 0 }
    }

    /// Comes first. The caller then adds only records of that link type.
    pub fn add_file_header(&mut self, link_type: LinkType) {
        let header = PcapHeader {
            snaplen: SNAP_LEN,
            datalink: u32::from(link_type.0).into(),
            endianness: Endianness::Little,
            ts_resolution: self.precision,
            ..PcapHeader::default()
        };
        header.write_to(&mut self.batch).expect("writing to a vector cannot fail");
    }

    pub fn add_ethernet(&mut self, time: Duration, frame: &[u8]) {
        self.begin_record(time, frame.len());
        self.batch.extend_from_slice(frame);
    }

    /// Adds a datagram as ibdump would. `lost` is how many were missed since the one before.
    pub fn add_erf(&mut self, time: Duration, envelope: &Envelope, payload: &[u8], lost: u16) {
        let wire_len = datagram_len(envelope, payload.len());
        let record_len = ERF_HEADER_LEN + wire_len;
        self.begin_record(time, record_len);
        // Rounded up, so that a reader finds the same nanosecond whether it rounds or truncates.
        let fraction = (u64::from(time.subsec_nanos()) << 32).div_ceil(1_000_000_000);
        self.batch.extend_from_slice(&(u64::from(seconds(time)) << 32 | fraction).to_le_bytes());
        self.batch.extend_from_slice(&[ERF_INFINIBAND, ERF_VARYING_LENGTH]);
        for field in [record_len as u16, lost, wire_len as u16] {
            self.batch.extend_from_slice(&field.to_be_bytes());
        }
        emit_datagram(&mut self.batch, envelope, self.sequence, payload);
        self.sequence = self.sequence.wrapping_add(1);
    }

    /// Link type 242 as tcpdump and Wireshark read it: a GRH whose second word is the source QPN,
    /// then the payload. `port` stands for both ends of a datagram that has no GRH.
    pub fn add_ipoib(&mut self, time: Duration, envelope: &Envelope, payload: &[u8], port: Gid) {
        self.begin_record(time, GRH_LEN + payload.len());
        let grh = envelope.grh.unwrap_or_else(|| {
            let mut grh = Grh { source: port, ..Grh::default() };
            grh.route.gid = port;
            grh
        });
        let mut prefix = grh.emit(payload.len());
        prefix[4..8].copy_from_slice(&envelope.source_qpn.get().to_be_bytes());
        self.batch.extend_from_slice(&prefix);
        self.batch.extend_from_slice(payload);
    }

    /// Whether enough has collected to be worth a system call.
    pub fn is_full(&self) -> bool {
        self.batch.len() >= BATCH_LEN
    }

    pub fn flush(&mut self) -> io::Result<()> {
        let result = self.output.write_all(&self.batch);
        self.batch.clear();
        result.and_then(|()| self.output.flush())
    }

    fn begin_record(&mut self, time: Duration, len: usize) {
        let fraction = match self.precision {
            PcapTsResolution::MicroSecond => time.subsec_micros(),
            PcapTsResolution::NanoSecond => time.subsec_nanos(),
        };
        let fields = [seconds(time), fraction, len as u32, len as u32].map(u32::to_le_bytes);
        self.batch.extend_from_slice(fields.as_flattened());
    }
}

/// pcap's times end in 2106.
fn seconds(time: Duration) -> u32 {
    time.as_secs().try_into().unwrap_or(u32::MAX)
}
