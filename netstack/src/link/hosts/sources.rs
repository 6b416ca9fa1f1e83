//! The first source addresses of a station's packets.
//!
//! Peers may know a new station's addresses from before a restart, or from another host. The
//! station sees no reason to announce them, since on its side nothing has changed. So the link
//! asks it about each address that it sends from, and announces those that it confirms.

use crate::translate::ip::PackedIp;

/// A router sends from any number of addresses, so only this many are looked into.
const SOURCES: usize = 8;

#[derive(Default)]
pub struct Sources([Option<Source>; SOURCES]);

#[derive(Clone, Copy)]
struct Source {
    ip: PackedIp,
    /// Whether the station has been asked about the address, and has not answered yet.
    is_in_question: bool,
}

impl Sources {
    /// Whether `ip` has not been seen, and there is room for it.
    #[inline(always)]
    pub fn is_new(&self, ip: PackedIp) -> bool {
        let place = self.0.iter().find(|source| source.is_none_or(|source| source.ip == ip));
        place.is_some_and(Option::is_none)
    }

    pub fn add(&mut self, ip: PackedIp, is_in_question: bool) {
        if let Some(free) = self.0.iter_mut().find(|source| source.is_none()) {
            *free = Some(Source { ip, is_in_question });
        }
    }

    /// The station has answered for `ip`. Returns whether that was in question.
    pub fn confirm(&mut self, ip: PackedIp) -> bool {
        let source = self.0.iter_mut().flatten().find(|source| source.ip == ip);
        source.is_some_and(|source| core::mem::take(&mut source.is_in_question))
    }
}
