//! What the pump and the workers ask of a second front end, which switches frames among its own
//! guests, the TAP and the link.

use std::os::fd::BorrowedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use ipoib_netstack::Link;
use ipoib_netstack::internal::wire::virtio::Offload;
use serde::{Deserialize, Serialize};

use super::writer::Writer;
use crate::port::Port;

pub trait Guests: Send {
    /// Puts the sockets where VMs look for them. It takes the privileges that opening them took.
    fn take_paths(&self) -> anyhow::Result<()>;

    fn give_up_paths(&self);

    /// Starts threads.
    fn serve(&self);

    fn report(&self) -> Vec<GuestPort>;

    fn addressees(&self) -> Arc<Addressees>;

    /// Begins a turn: takes the guests' frames from those that the link has for the Ethernet side.
    /// This one and the next return whether anything moved.
    fn deliver(&mut self, link: &mut Link<Port>) -> bool;

    /// Passes on one turn's share of what each guest has sent.
    fn send(&mut self, link: &mut Link<Port>, host: &mut Writer) -> bool;

    /// Shows the guests what the turn has done.
    fn end_turn(&mut self, link: &mut Link<Port>);

    /// A whole turn, while there is no link. Returns how many frames it has dropped.
    fn discard(&mut self) -> usize;

    /// Sees a frame from the TAP. Returns whether it was for a guest alone.
    fn take_from_host(&mut self, link: &mut Link<Port>, frame: &[u8], offload: &Offload) -> bool;

    /// Returns whether the caller may sleep, until [`Guests::bell`] is readable.
    fn arm(&mut self) -> bool;

    fn bell(&self) -> BorrowedFd<'_>;

    fn silence(&self);
}

/// One socket, for the status and for a successor.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GuestPort {
    pub path: PathBuf,
    /// "waiting" for a VM, "connected" to one whose card is stopped, or "running".
    pub state: String,
    /// The one that it is open to.
    pub group: Option<String>,
    pub macs: Vec<String>,
    pub faults: u64,
    pub last_fault: Option<String>,
}

/// Tells a worker, without a lock, which frames the guests must see. It may take others for them.
pub struct Addressees([AtomicU64; WORDS]);

const WORDS: usize = 256;

fn bit_of(mac: [u8; 6]) -> (usize, u64) {
    let [a, b, c, d, e, f] = mac;
    let hash = u64::from_le_bytes([a, b, c, d, e, f, 0, 0]).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((hash >> 56) as usize % WORDS, 1 << ((hash >> 50) & 63))
}

#[cfg(feature = "vhost-user")]
impl Addressees {
    pub fn new() -> Self {
        Self([const { AtomicU64::new(0) }; _])
    }

    pub fn set(&self, macs: impl Iterator<Item = [u8; 6]>) {
        let mut words = [0; WORDS];
        macs.map(bit_of).for_each(|(word, bit)| words[word] |= bit);
        self.0.iter().zip(words).for_each(|(shared, word)| shared.store(word, Relaxed));
    }
}

impl Addressees {
    #[inline]
    pub fn may_want(&self, frame: &[u8]) -> bool {
        let is_listed = |&mac: &[u8; 6]| {
            let (word, bit) = bit_of(mac);
            mac[0] & 1 != 0 || self.0[word].load(Relaxed) & bit != 0
        };
        // A guest's MAC as the source shows that it has moved behind the TAP.
        frame.as_chunks().0.iter().take(2).any(is_listed)
    }
}
