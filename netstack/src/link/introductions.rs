//! Announces a new station's addresses. Peers may know them from before a restart, or from another
//! host, and the station sees no reason to say anything: on its side nothing has changed.

use core::net::IpAddr;

use super::Link;
use super::stations::StationId;
use crate::adapter::{Adapter, Management};
use crate::translate::ip::PackedIp;

/// A router sends from any number of addresses, so only this many are looked into.
const SOURCES: usize = 8;

/// The first source addresses of a station's packets.
#[derive(Default)]
pub struct Sources([Option<Source>; SOURCES]);

#[derive(Clone, Copy)]
struct Source {
    ip: PackedIp,
    /// Whether the station has yet to say that it is its own.
    is_in_question: bool,
}

impl Sources {
    /// Where `ip` goes, if it is new and there is room.
    #[inline]
    fn place_for(&self, ip: PackedIp) -> Option<usize> {
        let place = self.0.iter().position(|source| source.is_none_or(|source| source.ip == ip))?;
        self.0[place].is_none().then_some(place)
    }

    #[inline(always)]
    pub fn is_new(&self, ip: PackedIp) -> bool {
        self.place_for(ip).is_some()
    }

    /// The station has answered for `ip`. Returns whether that was in question.
    pub fn confirm(&mut self, ip: IpAddr) -> bool {
        let source = self.0.iter_mut().flatten().find(|source| source.ip == ip.into());
        source.is_some_and(|source| core::mem::take(&mut source.is_in_question))
    }
}

impl<A: Adapter + Management> Link<A> {
    #[inline]
    pub(super) fn notice_source(&mut self, station: StationId, ip: IpAddr) {
        if let Some(place) = self.stations[station].sources.place_for(ip.into()) {
            self.question_source(station, ip, place);
        }
    }

    /// The packet may be a forwarded one, so the station is asked, and its answer is announced.
    #[cold]
    fn question_source(&mut self, station: StationId, ip: IpAddr, place: usize) {
        let is_in_question = self.needs_introduction(station, ip);
        // Without a slot, the next packet tries again.
        if !is_in_question || self.ask_station(station, ip) {
            self.stations[station].sources.0[place] =
                Some(Source { ip: ip.into(), is_in_question });
        }
    }
}
