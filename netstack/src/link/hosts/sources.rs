//! The first source addresses of a station's packets.
//!
//! Peers may know a new station's addresses from before a restart, or from another host. The
//! station sees no reason to announce them, since on its side nothing has changed. So the link
//! asks it about each address that it sends from, and announces those that it confirms.

use crate::translate::ip::PackedIp;

/// A router sends from any number of addresses, so only this many are looked into.
const SOURCES: usize = 8;

#[derive(Default)]
pub struct Sources {
    seen: [PackedIp; SOURCES],
    len: u8,
}

impl Sources {
    /// Whether `ip` has not been seen, and there is room for it.
    #[inline(always)]
    pub fn is_new(&self, ip: PackedIp) -> bool {
        // The first is nearly always the one, and an unused place holds `::`, which nobody owns.
        self.seen[0] != ip && usize::from(self.len) < SOURCES && !self.seen.contains(&ip)
    }

    pub fn add(&mut self, ip: PackedIp) {
        if let Some(free) = self.seen.get_mut(usize::from(self.len)) {
            *free = ip;
            self.len += 1;
        }
    }
}
