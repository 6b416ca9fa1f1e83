//! The loop over a capture's records, which accounts for each of them.

use super::from_ethernet::{self, Framer};
use super::from_infiniband::FromInfiniband;
use super::offline_link::OfflineLink;
use super::options::{Options, Side};
use super::outcome::Outcome;
use super::output::{File, Output};
use super::tables::{ADDRESSES, CONNECTIONS};
use crate::capture::frame::{Frame, describe_link};
use crate::capture::reassembly::Reassembly;
use crate::capture::{LinkType, Reader, Record, Skip};
use crate::{Error, ErrorKind};

/// Replays every record.
pub(super) fn run(reader: Reader, options: &Options, file: Option<File>) -> Result<Outcome, Error> {
    let mut engine = Engine::new(reader, options, file, Goal::OtherSide)?;
    while engine.step()? {}
    engine.conclude()?;
    engine.out.finish()
}

/// What the records are to become.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    OtherSide,
    /// Ethernet frames, whichever side they are from.
    #[cfg_attr(not(any(feature = "cli", feature = "testing")), expect(dead_code))]
    Frames,
}

pub(super) struct Engine<'s, 'o> {
    pub out: Output<'o>,
    reader: Reader<'s>,
    options: Options,
    goal: Goal,
    /// Unless the options choose the side, the first usable record does.
    feeder: Option<Feeder>,
    first_unknown: Option<String>,
}

impl<'s, 'o> Engine<'s, 'o> {
    pub fn new(
        reader: Reader<'s>,
        options: &Options,
        file: Option<File<'o>>,
        goal: Goal,
    ) -> Result<Self, Error> {
        options.check()?;
        let usual_side = reader.only_link_type().map_or(Ok(Side::Ethernet), usual_side)?;
        let (out, options) =
            (Output::new(file, options.from.unwrap_or(usual_side)), options.clone());
        Ok(Self { out, reader, options, goal, feeder: None, first_unknown: None })
    }

    /// Replays one record, and returns whether there was one.
    #[inline]
    pub fn step(&mut self) -> Result<bool, Error> {
        let Self { out, reader, options, goal, feeder, first_unknown } = self;
        let Some(mut record) = reader.next_record()? else { return Ok(false) };
        let frame = Frame::decode(&mut record);
        out.summary.read += 1;
        out.time = record.time;
        let result = match (frame, &mut *feeder) {
            (Ok(frame), None) => {
                let side = if frame.is_infiniband() { Side::Infiniband } else { Side::Ethernet };
                out.summary.from = options.from.unwrap_or(side);
                feeder.insert(Feeder::start(options, *goal, out)?).feed(&record, frame, out)
            }
            (Ok(frame), Some(feeder)) => feeder.feed(&record, frame, out),
            (Err(reason), _) => Err(reason),
        };
        if let Err(reason) = result {
            if reason == Skip::UnknownLinkType {
                first_unknown.get_or_insert_with(|| describe_link(&record));
            }
            out.skip(reason, 1);
        }
        out.flush(reader.may_wait()).map(|()| true)
    }

    /// After the last record, completes the summary.
    pub fn conclude(&mut self) -> Result<(), Error> {
        let (out, mut tables) = (&mut self.out, Vec::new());
        match (self.feeder.take(), self.first_unknown.take()) {
            (Some(Feeder::Infiniband(feeder, mut reassembly)), _) => {
                tables.extend(feeder.full_tables());
                tables.extend(reassembly.has_overflowed().then_some(CONNECTIONS.name));
                reassembly.finish(|reason, records| out.skip(reason, records));
            }
            (Some(Feeder::Ethernet(framer, offline)), _) => {
                tables.extend(framer.is_full().then_some(ADDRESSES.name));
                tables.extend(offline.iter().flat_map(|offline| offline.full_tables()));
            }
            // Every record was of a link type that replay does not read.
            (None, Some(name)) if out.summary.skipped.len() == 1 => return Err(unknown_link(name)),
            (None, _) => out.begin(),
        }
        out.summary.full_tables.extend(tables);
        out.summary.is_cut_off = self.reader.was_cut_off();
        out.summary.damage = self.reader.damage().map(String::from);
        Ok(())
    }
}

/// Puts records into one side of the link.
enum Feeder {
    /// Without a link, the frames are the result.
    Ethernet(Box<Framer>, Option<Box<OfflineLink>>),
    Infiniband(Box<FromInfiniband>, Reassembly),
}

impl Feeder {
    /// Brings up a link for the side that the summary names.
    fn start(options: &Options, goal: Goal, out: &mut Output) -> Result<Self, Error> {
        let offline = || OfflineLink::new(options, out.summary.from);
        let feeder = match out.summary.from {
            Side::Ethernet => {
                let offline = (goal == Goal::OtherSide).then(offline).transpose()?;
                Self::Ethernet(Box::new(Framer::new()), offline.map(Box::new))
            }
            Side::Infiniband => {
                Self::Infiniband(Box::new(FromInfiniband::new(offline()?)), Reassembly::default())
            }
        };
        out.begin();
        Ok(feeder)
    }

    fn feed(&mut self, record: &Record, frame: Frame, out: &mut Output) -> Result<(), Skip> {
        match (self, frame) {
            (Self::Ethernet(framer, offline), _) => {
                let frame = framer.complete(record, frame)?;
                match offline {
                    Some(offline) => from_ethernet::send(offline, frame, out)?,
                    None => out.delivered(frame, 1),
                }
                Ok(())
            }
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
