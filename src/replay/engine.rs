//! The loop over a capture's records, which accounts for each of them.

use super::from_ethernet::FromEthernet;
use super::from_infiniband::FromInfiniband;
use super::offline_link::OfflineLink;
use super::options::{Options, Side};
use super::outcome::Outcome;
use super::output::{File, Output};
use super::tables::CONNECTIONS;
use crate::capture::frame::{Frame, describe_link};
use crate::capture::reassembly::Reassembly;
use crate::capture::{LinkType, Reader, Record, Skip};
use crate::{Error, ErrorKind};

/// Replays every record. Unless the options choose the side, the first usable record does.
pub(super) fn run(
    mut reader: Reader,
    options: &Options,
    file: Option<File>,
) -> Result<Outcome, Error> {
    options.check()?;
    let usual_side = reader.only_link_type().map_or(Ok(Side::Ethernet), usual_side)?;
    let mut out = Output::new(file, options.from.unwrap_or(usual_side));
    let (mut feeder, mut first_unknown) = (None, None);
    while let Some(mut record) = reader.next_record()? {
        let frame = Frame::decode(&mut record);
        out.summary.read += 1;
        out.time = record.time;
        let result = match (frame, &mut feeder) {
            (Ok(frame), None) => {
                let side = if frame.is_infiniband() { Side::Infiniband } else { Side::Ethernet };
                out.summary.from = options.from.unwrap_or(side);
                feeder.insert(Feeder::start(options, &mut out)?).feed(&record, frame, &mut out)
            }
            (Ok(frame), Some(feeder)) => feeder.feed(&record, frame, &mut out),
            (Err(reason), _) => Err(reason),
        };
        if let Err(reason) = result {
            if reason == Skip::UnknownLinkType {
                first_unknown.get_or_insert_with(|| describe_link(&record));
            }
            out.skip(reason, 1);
        }
        out.flush(reader.may_wait())?;
    }

    match (feeder, first_unknown) {
        (Some(Feeder::Infiniband(feeder, mut reassembly)), _) => {
            out.summary.full_tables.extend(feeder.full_tables());
            out.summary.full_tables.extend(reassembly.has_overflowed().then_some(CONNECTIONS.name));
            reassembly.finish(|reason, records| out.skip(reason, records));
        }
        (Some(Feeder::Ethernet(feeder)), _) => out.summary.full_tables.extend(feeder.full_tables()),
        // Every record was of a link type that replay does not read.
        (None, Some(name)) if out.summary.skipped.len() == 1 => return Err(unknown_link(name)),
        (None, _) => out.begin(),
    }
    out.summary.is_cut_off = reader.was_cut_off();
    out.summary.damage = reader.damage().map(String::from);
    out.finish()
}

/// Puts records into one side of the link.
enum Feeder {
    Ethernet(Box<FromEthernet>),
    Infiniband(Box<FromInfiniband>, Reassembly),
}

impl Feeder {
    /// Brings up a link for the side that the summary names.
    fn start(options: &Options, out: &mut Output) -> Result<Self, Error> {
        let offline = OfflineLink::new(options, out.summary.from)?;
        out.begin();
        Ok(match out.summary.from {
            Side::Ethernet => Self::Ethernet(Box::new(FromEthernet::new(offline))),
            Side::Infiniband => {
                Self::Infiniband(Box::new(FromInfiniband::new(offline)), Reassembly::default())
            }
        })
    }

    fn feed(&mut self, record: &Record, frame: Frame, out: &mut Output) -> Result<(), Skip> {
        match (self, frame) {
            (Self::Ethernet(feeder), Frame::Ethernet(frame)) => feeder.frame(record, frame, out),
            (Self::Ethernet(feeder), Frame::BareEthernet(bare)) => feeder.bare(record, bare, out),
            (Self::Infiniband(feeder, reassembly), Frame::Infiniband(bytes)) => {
                feeder.packet(bytes, reassembly, out)
            }
            (Self::Infiniband(feeder, _), Frame::BareIpoib(bare)) => feeder.bare(bare, out),
            _ => Err(Skip::OtherDirection),
        }
    }
}

/// The side to report for a capture with no usable record, going by its file header.
fn usual_side(link_type: LinkType) -> Result<Side, Error> {
    match link_type {
        LinkType::ERF | LinkType::IPOIB | LinkType::INFINIBAND => Ok(Side::Infiniband),
        LinkType::ETHERNET
        | LinkType::LINUX_COOKED
        | LinkType::LINUX_COOKED_2
        | LinkType::BSD_LOOPBACK => Ok(Side::Ethernet),
        other if other.is_raw_ip() => Ok(Side::Ethernet),
        other => Err(unknown_link(other.to_string())),
    }
}

fn unknown_link(name: String) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("{name} is not supported"),
        "replay reads Ethernet (1), Linux cooked (113, 276), raw IP (101, 228, 229), ERF (197) of \
         Ethernet, IP or InfiniBand, IPoIB (242), InfiniBand (247) and BSD loopback (0)",
    )
}
