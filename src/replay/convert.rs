//! A replay from one capture file into another.

use std::io::{self, Read, Write};
use std::time::Duration;

use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{Error, ErrorKind};

use super::engine;
use super::offline_link::PORT_GID;
use super::options::{Options, Side};
use super::outcome::{Sink, Summary};
use crate::capture::{LinkType, Reader, Writer};

/// How InfiniBand packets are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// Whole packets, as ERF type 21.
    #[default]
    Erf,
    /// Payloads, as link type 242.
    Ipoib,
}

/// Streams `input` through a link into `output`. `format` applies only to Ethernet input.
pub fn convert(
    input: impl Read,
    output: impl Write,
    format: Format,
    options: &Options,
) -> Result<Summary, Error> {
    let reader = Reader::new(input)?;
    let file = File { writer: Writer::new(output, reader.precision()), format };
    let mut out = engine::run(reader, options, file)?;
    out.sink.writer.flush().map_err(unwritable)?;
    Ok(out.summary)
}

struct File<W> {
    writer: Writer<W>,
    format: Format,
}

impl<W: Write> Sink for File<W> {
    fn begin(&mut self, from: Side) {
        self.writer.add_file_header(match (from, self.format) {
            (Side::Infiniband, _) => LinkType::ETHERNET,
            (Side::Ethernet, Format::Erf) => LinkType::ERF,
            (Side::Ethernet, Format::Ipoib) => LinkType::IPOIB,
        });
    }

    fn sent(&mut self, time: Duration, envelope: &Envelope, payload: &[u8]) {
        match self.format {
            Format::Erf => self.writer.add_erf(time, envelope, payload, 0),
            Format::Ipoib => self.writer.add_ipoib(time, envelope, payload, PORT_GID),
        }
    }

    fn delivered(&mut self, time: Duration, frame: &[u8]) {
        self.writer.add_ethernet(time, frame);
    }

    fn end_record(&mut self, may_wait: bool) -> Result<(), Error> {
        if may_wait || self.writer.is_full() {
            self.writer.flush().map_err(unwritable)?;
        }
        Ok(())
    }
}

fn unwritable(error: io::Error) -> Error {
    let remedy = match error.kind() {
        io::ErrorKind::BrokenPipe => "the program that was reading it has ended",
        _ => "check that there is room for it",
    };
    Error::new(ErrorKind::Other, format!("cannot write the output: {error}"), remedy)
}
