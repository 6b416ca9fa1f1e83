//! Takes in what the fabric says, and sends each frame in its turn.

use std::collections::VecDeque;
use std::time::Duration;

use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{LinkExt, driver_mac};
use ipoib_netstack::{DropReason, Link, SendError};

use super::cast::{Cast, Casting};
use super::line::Line;
use super::neighbours::{self, Question, Speaker};
use super::pace::Pace;
use super::{Played, answers};
use crate::capture::Skip;
use crate::interface::link_local;
use crate::port::Port;
use crate::replay::Delivered;

/// Answers to ARP and ND that wait for the link.
const MOST_REPLIES: usize = 1024;
/// Frames each way in one poll.
const BUDGET: usize = 256;
/// Why a packet that has waited for its path or group may be dropped after all.
const LATE_DROPS: [DropReason; 7] = [
    DropReason::NoPath,
    DropReason::NoListener,
    DropReason::JoinFailed,
    DropReason::SaTimeout,
    DropReason::LinkDown,
    DropReason::NoAddressHandle,
    DropReason::ParkingFull,
];

/// A frame of the capture that the link has begun to send.
pub(super) struct Flight {
    line: Line,
    offload: Offload,
    /// `None` once the link has all of it.
    next_piece: Option<usize>,
    drops_before: [u64; LATE_DROPS.len()],
}

/// All of a player but its link.
pub(super) struct Stage {
    pub cast: Cast,
    pub pace: Pace,
    pub lines: VecDeque<Line>,
    pub bytes: usize,
    pub has_all: bool,
    /// Whether this pass through the capture has given a line yet.
    pub has_begun: bool,
    pub tags: Vec<u16>,
    pub flight: Option<Flight>,
    pub last_sent: Option<Duration>,
    /// The player's own ARP and ND.
    pub outbox: VecDeque<Vec<u8>>,
    pub played: Played,
}

impl Stage {
    pub fn skip(&mut self, reason: Skip, records: u64) {
        self.played.summary.read += records;
        *self.played.summary.skipped.entry(reason.name()).or_default() += records;
    }

    pub fn listen(&mut self, link: &mut Link<Port>, now: Duration) {
        let own = link.mac();
        for _ in 0..BUDGET {
            let Some(bytes) = link.receive(<[u8]>::to_vec) else { return };
            let Ok((header, header_len)) = EthernetHeader::parse(&bytes) else { continue };
            let (vlan, packet) = (header.vlan, &bytes[header_len..]);
            let is_live = header.source != driver_mac(own);
            if let Some((ip, peer)) = neighbours::claim(&header, packet).filter(|_| is_live) {
                self.cast.hear((vlan, ip), peer);
            }
            if let Some(question) = Question::parse(&header, packet) {
                if let Some(applicant) = question.applicant().filter(|_| is_live) {
                    self.cast.hear((vlan, question.sought), applicant);
                    link.forget_address(vlan, question.sought);
                }
                let is_own = question.sought == link_local(own);
                match self.cast.holder((vlan, question.sought)).or(is_own.then_some(own)) {
                    Some(_) if self.outbox.len() >= MOST_REPLIES => {
                        link.count_drop(DropReason::NoBuffer)
                    }
                    Some(mac) => self.outbox.push_back(Speaker { vlan, mac }.answer(&question)),
                    None => {}
                }
            } else if let Some(kind) =
                answers::kind_of(&header, packet, &self.cast).filter(|_| is_live)
            {
                *self.played.answered.entry(kind).or_default() += 1;
                self.played.answers.push(Delivered { time: now, bytes });
            }
        }
    }

    /// Returns when there is more to do, unless that waits for the link.
    ///
    /// A frame of the capture never waits for the subnet administrator beside another, so the link's
    /// counters tell whether it was dropped.
    pub fn speak(&mut self, link: &mut Link<Port>, now: Duration) -> Option<Duration> {
        for _ in 0..BUDGET {
            self.land(link, now)?;
            while let Some(frame) = self.outbox.pop_front().or_else(|| self.cast.poll(now)) {
                if link.send(&frame) == Err(SendError::Busy) {
                    self.outbox.push_front(frame);
                    return None;
                }
            }
            let Some(line) = self.lines.front() else { return self.cast.deadline() };
            let due = self.pace.due(line);
            if now < due {
                return Some(self.cast.deadline().map_or(due, |other| other.min(due)));
            }
            match self.cast.decide(line, now) {
                Casting::Skipped(reason) => {
                    let line = self.take_line(now)?;
                    self.skip(reason, line.records);
                }
                Casting::Ready(source, destination) if link.parked() == 0 => {
                    let mut line = self.take_line(now)?;
                    line.readdress(source, destination);
                    let offload = line.offload(mtu_of(link, line.header.vlan));
                    let drops_before = LATE_DROPS.map(|reason| link.counters().dropped(reason));
                    self.flight = Some(Flight { line, offload, next_piece: Some(0), drops_before });
                }
                Casting::Ready(..) => return self.cast.deadline(),
                Casting::Undecided => {
                    self.pace.hold();
                    return self.cast.deadline();
                }
            }
        }
        Some(now)
    }

    fn take_line(&mut self, now: Duration) -> Option<Line> {
        let line = self.lines.pop_front()?;
        self.bytes -= line.bytes.len();
        self.pace.pass(&line, now);
        Some(line)
    }

    /// Sends what is left of the frame in flight, and counts it. `None` while that waits for the link.
    fn land(&mut self, link: &mut Link<Port>, now: Duration) -> Option<()> {
        let Some(flight) = &mut self.flight else { return Some(()) };
        let mut dropped = None;
        if let Some(next_piece) = &mut flight.next_piece {
            match link.send_offloaded(&flight.line.bytes, &flight.offload, next_piece) {
                Err(SendError::Dropped(reason)) => dropped = Some(reason),
                Err(_) => return None,
                Ok(()) => flight.next_piece = None,
            }
        }
        if dropped.is_none() && link.parked() > 0 {
            return None;
        }
        let Flight { line, drops_before, .. } = self.flight.take()?;
        let mut late = LATE_DROPS.into_iter().zip(drops_before);
        let late = late.find(|&(reason, before)| link.counters().dropped(reason) > before);
        match dropped.or(late.map(|(reason, _)| reason)) {
            Some(reason) => self.skip(reason.into(), line.records),
            None => {
                let summary = &mut self.played.summary;
                summary.read += line.records;
                summary.converted += line.records;
                summary.written += 1;
                self.last_sent = Some(now);
            }
        }
        Some(())
    }
}

fn mtu_of(link: &Link<Port>, vlan: Option<u16>) -> usize {
    let group = link.partitions().find(|it| it.vlan == vlan).and_then(|it| it.broadcast);
    group.map_or(link.mtu(), |group| group.mtu.bytes() - ENCAPSULATION_LEN)
}
