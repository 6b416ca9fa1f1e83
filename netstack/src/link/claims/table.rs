//! Which peer last claimed each IP address, and the rule that tells a duplicate from a move.
//!
//! An address moves when its holder restarts, migrates or fails over, and the former holder is then
//! silent about it. So one change of holder proves nothing.

use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use crate::link::fabric::PeerId;
use crate::link::ids::PartitionId;
use crate::link::table::{Keyed, Table};

/// A holder that is displaced and speaks again this soon has not let go.
const RETORT: Duration = Duration::from_secs(3);
/// Two answers this close are to one question.
const ONE_QUESTION: Duration = Duration::from_millis(500);

/// An IP address in a partition.
pub type Key = (PartitionId, IpAddr);

/// In what packet a peer claimed an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    /// A request or an announcement.
    Unasked,
    Answer,
}

struct Claim {
    key: Key,
    holder: PeerId,
    /// The one that `holder` has displaced, at `since`.
    former: Option<PeerId>,
    /// When `holder` took the address, or last answered for it while it had no rival.
    since: Instant,
    manner: Manner,
    is_reported: bool,
    /// Cleared by the search for a claim to forget.
    is_recent: bool,
}

impl Keyed for Claim {
    type Key = Key;

    fn key(&self) -> Key {
        self.key
    }
}

pub struct Holders(Table<Claim>);

impl Holders {
    pub fn new(capacity: usize, seed: u64) -> Self {
        Self(Table::new(capacity, seed))
    }

    /// Some of the peers may have been forgotten.
    pub fn iter(&self) -> impl Iterator<Item = (Key, PeerId)> {
        self.0.values().map(|claim| (claim.key, claim.holder))
    }

    /// Notes a claim. Returns the other peer, if it shows that two have the address.
    pub fn note(&mut self, key: Key, peer: PeerId, manner: Manner, now: Instant) -> Option<PeerId> {
        let Some(id) = self.0.find(key) else {
            let is_spare = |claim: &mut Claim| !core::mem::take(&mut claim.is_recent);
            if let Some(victim) = (self.0.room() == 0).then(|| self.0.victim(is_spare)).flatten() {
                self.0.remove(victim);
            }
            self.0.insert(Claim {
                key,
                holder: peer,
                former: None,
                since: now,
                manner,
                is_reported: false,
                is_recent: false,
            });
            return None;
        };
        let claim = &mut self.0[id];
        claim.is_recent = true;
        if claim.holder == peer {
            claim.former.take_if(|_| now >= claim.since + RETORT);
            if claim.former.is_none() && manner == Manner::Answer {
                (claim.since, claim.manner) = (now, manner);
            }
            return None;
        }
        let retorts = claim.former == Some(peer) && now < claim.since + RETORT;
        let both_answer =
            [claim.manner, manner] == [Manner::Answer; 2] && now < claim.since + ONE_QUESTION;
        let other = core::mem::replace(&mut claim.holder, peer);
        (claim.former, claim.since, claim.manner) = (Some(other), now, manner);
        (retorts || both_answer).then_some(other)
    }

    /// Gives an address to a peer, with no rival.
    pub fn replace(&mut self, key: Key, peer: PeerId, now: Instant) {
        match self.0.find(key) {
            Some(id) => (self.0[id].holder, self.0[id].former) = (peer, None),
            None => _ = self.note(key, peer, Manner::Unasked, now),
        }
    }

    pub fn is_reported(&self, key: Key) -> bool {
        self.0.find(key).is_some_and(|id| self.0[id].is_reported)
    }

    /// Returns whether that is news.
    pub fn mark_reported(&mut self, key: Key) -> bool {
        self.0.find(key).is_some_and(|id| !core::mem::replace(&mut self.0[id].is_reported, true))
    }
}
