//! Where each frame goes. A guest's packet for a peer is copied once, into the send pool, and a
//! peer's once, out of the receive pool. All else passes through a buffer, as on a bridge.

use std::time::Instant;

use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::translate::nd;
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{Burst, LinkExt, Recipients, SideDoor, Whereabouts};
use ipoib_netstack::{DropReason, Link, MacAddress, SendError};

use super::berths::Berths;
use super::card::{Glimpse, PEEK};
use super::plain::{MOST_PIECES, in_plain_frames};
use super::ring::Breach;
use super::table::{BEHIND_THE_TAP, Table};
use crate::daemon::frontend::{LONGEST_FRAME, Writer};
use crate::port::Port;

/// One guest's share of a turn. A frame costs its bytes, or this much for each of its segments if
/// that is more, and this much again for each of its descriptors.
const SHARE: usize = 256 << 10;
const COST_OF_A_PART: usize = 2 << 10;
/// For a frame that goes through the buffer, which may take a system call.
const COST_OF_A_DETOUR: usize = 6 << 10;

pub struct Switch {
    pub berths: Berths,
    pub table: Table,
}

/// A guest's frame while it is being sent.
pub struct Outbox {
    buffer: Box<[u8]>,
    /// One that the link has not taken in full.
    pub unsent: Option<Glimpse>,
    next_piece: usize,
    /// Whether all of it is in the buffer, and those on this host have had it.
    is_switched: bool,
}

impl Outbox {
    pub fn new() -> Self {
        let buffer = vec![0; LONGEST_FRAME].into();
        Self { buffer, unsent: None, next_piece: 0, is_switched: false }
    }
}

/// What a guest's frames go to.
pub struct Exits<'a> {
    pub link: &'a mut Link<Port>,
    pub host: &'a mut Writer,
}

fn may_be_a_guest(whereabouts: Whereabouts) -> bool {
    !matches!(whereabouts, Whereabouts::Fabric | Whereabouts::Host)
}

fn is_forged(header: &EthernetHeader, link: &Link<Port>) -> bool {
    !header.source.is_unicast() || !may_be_a_guest(link.whereabouts(header.vlan, header.source))
}

impl Switch {
    /// Passes on one turn's share. Returns whether anything moved.
    #[inline]
    pub fn send(
        &mut self,
        number: usize,
        outbox: &mut Outbox,
        exits: &mut Exits<'_>,
    ) -> Result<bool, Breach> {
        let (mut cost, mut now, mut burst) = (0, None, Burst::default());
        while cost < SHARE
            && let Some(card) = &mut self.berths.all[number].card
        {
            let frame = match outbox.unsent.take() {
                Some(frame) => frame,
                None => {
                    let start = outbox.buffer.first_chunk_mut().expect("it holds any frame");
                    let Some(frame) = card.glimpse(start)? else { break };
                    (outbox.next_piece, outbox.is_switched) = (0, false);
                    frame
                }
            };
            let (first_piece, now) = (outbox.next_piece, *now.get_or_insert_with(Instant::now));
            let result = self.route(number, &frame, outbox, exits, (now, &mut burst));
            if result == Err(SendError::Busy) {
                outbox.unsent = Some(frame);
                return Ok(cost > 0 || outbox.next_piece != first_piece);
            }
            self.berths.all[number].card.iter_mut().for_each(|card| card.finish(&frame));
            let pieces = frame.pieces().min(SHARE) * COST_OF_A_PART;
            cost += frame.len.min(SHARE).max(pieces) + frame.parts * COST_OF_A_PART;
            if outbox.is_switched {
                cost += COST_OF_A_DETOUR + pieces;
            }
        }
        Ok(cost > 0)
    }

    /// Any error but `Busy` is a drop that has been counted.
    #[inline(always)]
    fn route(
        &mut self,
        number: usize,
        frame: &Glimpse,
        Outbox { buffer, next_piece, is_switched, .. }: &mut Outbox,
        exits: &mut Exits<'_>,
        (now, burst): (Instant, &mut Burst),
    ) -> Result<(), SendError> {
        let (offload, outline) = (&frame.offload, buffer.get_mut(..frame.len));
        let checked = outline.ok_or(DropReason::TooBig).and_then(|outline| {
            let (header, _) = EthernetHeader::parse(outline)?;
            if frame.pieces() > MOST_PIECES {
                return Err(DropReason::MalformedOffload);
            } else if !self.table.hear(header.source, number, now) {
                self.admit(number, &header, exits.link, now)?;
            }
            Ok((header, outline))
        });
        let (header, outline) = checked.inspect_err(|&reason| self.berths.count(reason))?;
        if !*is_switched && let Some(card) = &self.berths.all[number].card {
            if let Some(result) = exits.link.send_fetched(
                burst,
                outline,
                offload,
                next_piece,
                #[inline(always)]
                |at, out| card.fetch(at, out),
            ) {
                return result;
            }
            // The header that was judged stays as it was.
            card.fetch(PEEK, outline.get_mut(PEEK..).unwrap_or_default());
            *is_switched = true;
            if !self.switch_locally(number, &header, outline, offload, exits) {
                return Ok(());
            }
        }
        exits.link.send_offloaded(outline, offload, next_piece)
    }

    /// A guest may not pass for the host, a peer or another guest, even one that reboots.
    #[cold]
    fn admit(
        &mut self,
        number: usize,
        header: &EthernetHeader,
        link: &Link<Port>,
        now: Instant,
    ) -> Result<(), DropReason> {
        let is_there = |owner| owner == BEHIND_THE_TAP || self.berths.has_guest(owner);
        if is_forged(header, link)
            || self.table.find_recent(header.source, now).is_some_and(is_there)
        {
            return Err(DropReason::BadSource);
        }
        self.table.learn(header.source, number, now).then_some(()).ok_or(DropReason::StationLimit)
    }

    /// Returns whether the link is to have the frame too.
    #[inline(never)]
    fn switch_locally(
        &mut self,
        number: usize,
        header: &EthernetHeader,
        frame: &[u8],
        offload: &Offload,
        Exits { link, host }: &mut Exits<'_>,
    ) -> bool {
        // The table knows no VLANs, and may have had the MAC before its owner came.
        if is_forged(header, link) {
            self.berths.count(DropReason::BadSource);
            return false;
        }
        let whereabouts = link.whereabouts(header.vlan, header.destination);
        if header.destination.is_multicast() {
            self.berths.flood(Some(number), frame, offload);
        } else if let Some(other) = self.guest_at(header.destination, whereabouts) {
            if other != number {
                self.berths.give(other, frame, offload);
            }
            return other == number;
        } else if whereabouts == Whereabouts::Fabric {
            return true;
        }
        let written = if host.takes(offload) {
            Ok(host.put(offload, frame))
        } else {
            let put = |piece: &[u8]| host.put(&Offload::default(), piece);
            in_plain_frames(frame, offload, &mut self.berths.room, put)
        };
        if written != Ok(true) {
            self.berths.count(written.err().unwrap_or(DropReason::HostRefused));
        }
        whereabouts == Whereabouts::Unknown
    }

    /// The table may be older than the host's MAC, or than a peer's. The link searches for a guest
    /// that has gone, since it may be on another host.
    fn guest_at(&self, mac: MacAddress, whereabouts: Whereabouts) -> Option<usize> {
        self.table.find(mac).filter(|&it| may_be_a_guest(whereabouts) && self.berths.has_guest(it))
    }

    /// Returns whether the frame was for a guest alone.
    pub fn take_from_host(&mut self, link: &Link<Port>, frame: &[u8], offload: &Offload) -> bool {
        let Ok((header, _)) = EthernetHeader::parse(frame) else { return false };
        self.table.hear_from_tap(header.source);
        if header.destination.is_multicast() {
            self.berths.flood(None, frame, offload);
        }
        let guest = self.table.find(header.destination).and_then(|_| {
            self.guest_at(header.destination, link.whereabouts(header.vlan, header.destination))
        });
        guest.map(|number| self.berths.give(number, frame, offload)).is_some()
    }
}

/// The switch, as the link offers it frames.
pub struct Arrivals<'a> {
    switch: &'a mut Switch,
    host: MacAddress,
    driver: MacAddress,
    claimant: usize,
}

impl<'a> Arrivals<'a> {
    pub fn new(switch: &'a mut Switch, link: &Link<Port>) -> Self {
        Self { switch, host: link.mac(), driver: link.driver_mac(), claimant: 0 }
    }
}

impl Recipients for Arrivals<'_> {
    #[inline]
    fn claim(&mut self, frame: &[u8]) -> Option<Merging> {
        let (header @ EthernetHeader { destination, source, .. }, len) =
            EthernetHeader::parse(frame).ok()?;
        if destination == self.host {
            return None;
        }
        if let Some(number) = self.switch.table.find(destination) {
            self.claimant = number;
            return Some(self.switch.berths.merging(number));
        }
        // After a crash the link asks for its old stations, and a silent guest must hear that.
        // The link's other messages may quote a station's packet.
        let is_discovery = || match header.ether_type {
            ether_type::IPV6 => nd::summary(&frame[len..]).is_ok(),
            other => other == ether_type::ARP,
        };
        if destination.is_multicast() || (source == self.driver && is_discovery()) {
            self.switch.berths.flood(None, frame, &Offload::default());
        }
        None
    }

    #[inline]
    fn take(&mut self, offload: &Offload, parts: &[&[u8]]) {
        self.switch.berths.put(self.claimant, offload, parts);
    }
}
