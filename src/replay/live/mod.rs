//! Plays a capture onto a live fabric.
//!
//! A [`Script`] turns records of any kind into Ethernet frames. A [`Player`] finds out which of their
//! addresses are live, stands in for the other senders, and sends the frames through a link.

mod answers;
mod cast;
mod line;
pub(crate) mod neighbours;
mod pace;
mod player;
mod script;
mod stage;

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use ipoib_netstack::{ClientId, PKey, Vlan};

pub(crate) use self::player::{Player, Progress};
#[cfg(feature = "cli")]
pub(crate) use self::script::Cue;
pub(crate) use self::script::Script;
use super::{Delivered, Side, Summary};

/// How to play a capture. Start from [`PlayOptions::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PlayOptions {
    /// How many times faster than it was recorded: 1 by default, and `f64::INFINITY` for no pauses.
    pub speed: f64,
    /// The partition for untagged packets. By default, the first in the port's table.
    pub pkey: Option<PKey>,
    /// Which tag goes with which partition. A recorded packet of such a partition is played on it.
    pub vlans: Vec<Vlan>,
    /// How recorded DHCP clients identify themselves on the fabric.
    pub client_id: ClientId,
    /// Which records to take from a capture that has both kinds. By default, the kind of the first.
    pub from: Option<Side>,
}

impl Default for PlayOptions {
    fn default() -> Self {
        Self {
            speed: 1.0,
            pkey: None,
            vlans: Vec::new(),
            client_id: Default::default(),
            from: None,
        }
    }
}

/// What came of playing a capture.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Played {
    /// What became of the records. Those that were sent count as `converted`, and the further
    /// reasons to skip one are `live_sender` and `no_receiver`.
    pub summary: Summary,
    /// What live nodes sent to the recorded senders, as Ethernet frames. Times are on the link's clock.
    pub answers: Vec<Delivered>,
    /// How many of the answers are `arp`, `nd`, `dhcp`, `icmp`, `tcp`, `udp`, `fragment` or `other`.
    /// Each of these names is there.
    pub answered: BTreeMap<&'static str, u64>,
    /// The recorded addresses that live nodes turned out to have, up to 1024.
    pub live: BTreeSet<IpAddr>,
    /// What the player's own port or link lost, by the name of the reason. Such a packet may count
    /// as sent too.
    pub dropped: BTreeMap<&'static str, u64>,
}
