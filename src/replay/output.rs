//! Where a running replay puts its packets and its counts.

use std::io::{self, Write};
use std::time::Duration;

use ipoib_netstack::internal::wire::datagram::Envelope;

use super::offline_link::PORT_GID;
use super::options::Side;
use super::outcome::{Delivered, Outcome, Sent, Summary};
use crate::capture::{LinkType, Skip, Writer};
use crate::{Error, ErrorKind};

/// How InfiniBand packets are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Whole packets, as ERF type 21.
    #[default]
    Erf,
    /// Payloads, as link type 242.
    Ipoib,
}

pub(super) type File<'a> = (Writer<&'a mut dyn Write>, Format);

pub(super) struct Output<'a> {
    /// The time of the record being replayed, which its packets are given.
    pub time: Duration,
    pub summary: Summary,
    /// Takes the packets. Without one, they are kept in `sent` and `delivered`.
    file: Option<File<'a>>,
    sent: Vec<Sent>,
    pub delivered: Vec<Delivered>,
}

impl<'a> Output<'a> {
    pub fn new(file: Option<File<'a>>, from: Side) -> Self {
        let summary = Summary::new(from);
        Self { time: Duration::ZERO, summary, file, sent: Vec::new(), delivered: Vec::new() }
    }

    /// Called once, before any packet, when the summary's side is settled.
    pub fn begin(&mut self) {
        if let Some((writer, format)) = &mut self.file {
            writer.add_file_header(match (self.summary.from, format) {
                (Side::Infiniband, _) => LinkType::ETHERNET,
                (Side::Ethernet, Format::Erf) => LinkType::ERF,
                (Side::Ethernet, Format::Ipoib) => LinkType::IPOIB,
            });
        }
    }

    pub fn sent(&mut self, envelope: &Envelope, payload: &[u8]) {
        self.summary.written += 1;
        match &mut self.file {
            Some((writer, Format::Erf)) => writer.add_erf(self.time, envelope, payload, 0),
            Some((writer, Format::Ipoib)) => {
                writer.add_ipoib(self.time, envelope, payload, PORT_GID)
            }
            None => self.sent.push(Sent {
                time: self.time,
                pkey: envelope.pkey,
                source: envelope.source_qpn,
                destination: envelope.destination_qpn,
                group: envelope.grh.map(|grh| grh.route.gid).filter(|gid| gid.is_multicast()),
                payload: payload.to_vec(),
            }),
        }
    }

    /// Takes the frame that `records` records have become.
    pub fn delivered(&mut self, frame: &[u8], records: u64) {
        self.summary.converted += records;
        self.summary.written += 1;
        match &mut self.file {
            Some((writer, _)) => writer.add_ethernet(self.time, frame),
            None => self.delivered.push(Delivered { time: self.time, bytes: frame.to_vec() }),
        }
    }

    pub fn skip(&mut self, reason: Skip, records: u64) {
        *self.summary.skipped.entry(reason.name()).or_default() += records;
    }

    /// Writes out what the file has collected, if that is a batch or `is_urgent`.
    #[inline]
    pub fn flush(&mut self, is_urgent: bool) -> Result<(), Error> {
        match &mut self.file {
            Some((writer, _)) if is_urgent || writer.is_full() => {
                writer.flush().map_err(unwritable)
            }
            _ => Ok(()),
        }
    }

    pub fn finish(mut self) -> Result<Outcome, Error> {
        self.flush(true)?;
        Ok(Outcome { sent: self.sent, delivered: self.delivered, summary: self.summary })
    }
}

pub fn unwritable(error: io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::BrokenPipe => "the program that was reading it has ended",
        _ => "check that there is room for it",
    };
    Error::new(ErrorKind::Other, format!("cannot write the output: {error}"), remedy)
        .with_source(error)
}
