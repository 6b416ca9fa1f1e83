//! The loop over a capture's records, which accounts for each of them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::time::Duration;

use ipoib_netstack::internal::wire::datagram::Envelope;

use super::from_ethernet::FromEthernet;
use super::from_infiniband::FromInfiniband;
use super::offline_link::OfflineLink;
use super::{Options, Side, Summary};
use crate::capture::frame::{Frame, describe_link};
use crate::capture::{LinkType, Reader, Record, Skip};
use crate::{Error, ErrorKind};

/// Takes what comes out of the link.
pub(super) trait Sink {
    fn sent(&mut self, time: Duration, envelope: &Envelope, payload: &[u8]);

    fn delivered(&mut self, time: Duration, frame: &[u8]);

    /// `may_wait` says that the next record could be long in coming.
    fn end_record(&mut self, _may_wait: bool) -> Result<(), Error> {
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Tally {
    pub converted: u64,
    pub written: u64,
    pub unmapped_vlans: BTreeSet<u16>,
    skipped: BTreeMap<Skip, u64>,
}

impl Tally {
    pub fn skip(&mut self, reason: Skip, records: u64) {
        *self.skipped.entry(reason).or_default() += records;
    }
}

enum Feeder {
    Ethernet(Box<FromEthernet>),
    Infiniband(Box<FromInfiniband>),
}

/// What exists once the direction is known.
struct Running<S> {
    from: Side,
    feeder: Feeder,
    sink: S,
}

impl<S: Sink> Running<S> {
    fn feed(
        &mut self,
        record: &Record<'_>,
        frame: Frame<'_>,
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        let (time, sink) = (record.time, &mut self.sink);
        match (&mut self.feeder, frame) {
            (Feeder::Ethernet(feeder), Frame::Ethernet(frame)) => {
                feeder.frame(record, frame, sink, tally)
            }
            (Feeder::Ethernet(feeder), Frame::BareEthernet(bare)) => {
                feeder.bare(record, bare, sink, tally)
            }
            (Feeder::Infiniband(feeder), Frame::Infiniband(packet)) => {
                feeder.packet(time, packet, sink, tally)
            }
            (Feeder::Infiniband(feeder), Frame::BareIpoib(bare)) => {
                feeder.bare(time, bare, sink, tally)
            }
            _ => Err(Skip::OtherDirection),
        }
    }
}

/// Calls `open_sink` as soon as the direction is known.
pub(super) fn run<S: Sink>(
    mut reader: Reader<impl Read>,
    options: &Options,
    open_sink: impl FnOnce(Side) -> Result<S, Error>,
) -> Result<(Summary, S), Error> {
    options.check()?;
    let start = |from| {
        let offline = OfflineLink::new(options, from)?;
        let feeder = match from {
            Side::Ethernet => Feeder::Ethernet(Box::new(FromEthernet::new(offline))),
            Side::Infiniband => Feeder::Infiniband(Box::new(FromInfiniband::new(offline))),
        };
        Ok::<_, Error>(Running { from, feeder, sink: open_sink(from)? })
    };
    let usual_side = reader.only_link_type().map_or(Ok(Side::Ethernet), usual_side)?;
    let (mut read, mut tally, mut first_unknown) = (0, Tally::default(), None);

    // Up to the first record that shows the direction.
    let mut running = loop {
        let Some(mut record) = reader.next_record()? else {
            if let Some(link) = first_unknown.filter(|_| tally.skipped.len() == 1) {
                return Err(unknown_link(link));
            }
            break start(options.from.unwrap_or(usual_side))?;
        };
        read += 1;
        match Frame::decode(&mut record) {
            Ok(frame) => {
                let side = if frame.is_infiniband() { Side::Infiniband } else { Side::Ethernet };
                let mut running = start(options.from.unwrap_or(side))?;
                if let Err(reason) = running.feed(&record, frame, &mut tally) {
                    tally.skip(reason, 1);
                }
                break running;
            }
            Err(reason) => {
                if reason == Skip::UnknownLinkType {
                    first_unknown.get_or_insert_with(|| describe_link(&record));
                }
                tally.skip(reason, 1);
            }
        }
    };
    loop {
        running.sink.end_record(reader.may_wait())?;
        let Some(mut record) = reader.next_record()? else { break };
        read += 1;
        let frame = Frame::decode(&mut record);
        if let Err(reason) = frame.and_then(|frame| running.feed(&record, frame, &mut tally)) {
            tally.skip(reason, 1);
        }
    }

    if let Feeder::Infiniband(feeder) = &mut running.feeder {
        feeder.finish(&mut tally);
    }
    let summary = Summary {
        from: running.from,
        read,
        converted: tally.converted,
        written: tally.written,
        skipped: tally.skipped.into_iter().map(|(reason, count)| (reason.name(), count)).collect(),
        unmapped_vlans: tally.unmapped_vlans,
        is_cut_off: reader.was_cut_off(),
    };
    Ok((summary, running.sink))
}

/// The side of a capture that has no record to tell.
fn usual_side(link_type: LinkType) -> Result<Side, Error> {
    match link_type {
        LinkType::ERF | LinkType::IPOIB | LinkType::INFINIBAND => Ok(Side::Infiniband),
        LinkType::ETHERNET
        | LinkType::LINUX_COOKED
        | LinkType::LINUX_COOKED_2
        | LinkType::BSD_LOOPBACK => Ok(Side::Ethernet),
        other => Err(unknown_link(other.to_string())),
    }
}

fn unknown_link(name: String) -> Error {
    Error::new(
        ErrorKind::InvalidInput,
        format!("{name} is not supported"),
        "replay reads Ethernet (1), Linux cooked (113, 276), ERF InfiniBand (197), IPoIB (242), \
         InfiniBand (247) and BSD loopback (0)",
    )
}
