//! Which socket each MAC is behind.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ipoib_netstack::MacAddress;

use crate::daemon::frontend::Addressees;

/// So that one guest cannot take all of a partition's stations.
pub const MACS_A_GUEST: usize = 32;
/// In the place of a socket's number, for a MAC that a guest had and the host's side has used since.
pub const BEHIND_THE_TAP: usize = usize::MAX;
/// Any more of those are forgotten, and so a guest can take them again.
const MACS_BEHIND_THE_TAP: usize = 1024;
/// After this long a silence, a MAC makes room for another, or may move to another guest.
const IDLE: Duration = Duration::from_secs(300);

struct Entry {
    mac: u64,
    socket: usize,
    heard: Instant,
}

pub struct Table {
    /// Sorted by MAC.
    entries: Vec<Entry>,
    pub addressees: Arc<Addressees>,
}

#[inline]
fn key(mac: MacAddress) -> u64 {
    let [a, b, c, d, e, f] = mac.octets();
    u64::from_le_bytes([a, b, c, d, e, f, 0, 0])
}

fn octets(key: u64) -> [u8; 6] {
    std::array::from_fn(|at| key.to_le_bytes()[at])
}

impl Table {
    pub fn new(sockets: usize) -> Self {
        let entries = Vec::with_capacity(sockets * MACS_A_GUEST);
        Self { entries, addressees: Addressees::new().into() }
    }

    #[inline]
    fn place(&self, mac: MacAddress) -> Result<usize, usize> {
        self.entries.binary_search_by_key(&key(mac), |entry| entry.mac)
    }

    #[inline]
    pub fn find(&self, mac: MacAddress) -> Option<usize> {
        Some(self.entries[self.place(mac).ok()?].socket).filter(|&it| it != BEHIND_THE_TAP)
    }

    /// It may be [`BEHIND_THE_TAP`].
    pub fn find_recent(&self, mac: MacAddress, now: Instant) -> Option<usize> {
        let entry = &self.entries[self.place(mac).ok()?];
        (now < entry.heard + IDLE).then_some(entry.socket)
    }

    /// Returns whether the MAC is known to be behind this socket.
    #[inline]
    pub fn hear(&mut self, mac: MacAddress, socket: usize, now: Instant) -> bool {
        let entry = self.place(mac).ok().map(|place| &mut self.entries[place]);
        entry.filter(|entry| entry.socket == socket).map(|entry| entry.heard = now).is_some()
    }

    /// Adds or moves a MAC. Returns whether there was room.
    #[cold]
    pub fn learn(&mut self, mac: MacAddress, socket: usize, now: Instant) -> bool {
        let own = self.entries.iter().enumerate().filter(|(_, entry)| entry.socket == socket);
        let most = if socket == BEHIND_THE_TAP { MACS_BEHIND_THE_TAP } else { MACS_A_GUEST };
        if own.clone().count() == most {
            let oldest = own.min_by_key(|(_, entry)| entry.heard);
            let Some((place, _)) = oldest.filter(|(_, it)| it.heard + IDLE <= now) else {
                return false;
            };
            self.entries.remove(place);
        }
        let entry = Entry { mac: key(mac), socket, heard: now };
        match self.place(mac) {
            Ok(place) => self.entries[place] = entry,
            Err(place) => self.entries.insert(place, entry),
        }
        self.addressees.set(self.entries.iter().map(|entry| octets(entry.mac)));
        true
    }

    /// For the source of a frame from the TAP, which wins over any guest.
    #[inline]
    pub fn hear_from_tap(&mut self, mac: MacAddress) {
        if let Ok(place) = self.place(mac) {
            let now = Instant::now();
            if !self.hear(mac, BEHIND_THE_TAP, now) {
                self.entries.remove(place);
                self.learn(mac, BEHIND_THE_TAP, now);
            }
        }
    }

    pub fn macs(&self, socket: usize) -> impl Iterator<Item = MacAddress> {
        let own = self.entries.iter().filter(move |entry| entry.socket == socket);
        own.map(|entry| MacAddress::new(octets(entry.mac)))
    }
}
