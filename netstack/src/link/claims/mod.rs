//! The IP addresses that peers claim in ARP and ND, and the search for ones that are used twice.
//!
//! Between two peers the link can only listen. When a peer claims a station's address, the station
//! gets time to let go, as in a failover, and is then asked whether it still has it.

mod table;

use alloc::collections::VecDeque;

use smoltcp::time::{Duration, Instant};

pub use self::table::Manner;
use self::table::{Holders, Key};
use super::fabric::PeerId;
use super::hosts::{Asker, can_be_owned};
use super::ids::StationId;
use super::parts::Parts;
use super::{actions, messages};
use crate::adapter::Adapter;
use crate::{Gid, MacAddress};

/// The time that a station has to let go, and then to answer each question.
const GRACE: Duration = Duration::from_secs(1);
/// Linux with a reverse-path filter answers only the second kind.
const ASKERS: [Asker; 2] = [Asker::Driver, Asker::Nobody];
/// Further disputes are taken up when their addresses are next claimed.
const MOST_DISPUTES: usize = 8;
/// Further duplicates are only counted, so that one peer cannot fill the log.
const MOST_LOGGED: u64 = 64;

/// A peer has claimed a station's address.
struct Dispute {
    key: Key,
    station: StationId,
    rival: PeerId,
    due: Instant,
    questions: usize,
    /// Whether the station has answered that it still has the address.
    is_upheld: bool,
}

pub struct Claims {
    holders: Holders,
    /// In the order in which they are due.
    disputes: VecDeque<Dispute>,
}

impl Claims {
    pub fn new(peers: usize, seed: u64) -> Self {
        let disputes = VecDeque::with_capacity(MOST_DISPUTES);
        Self { holders: Holders::new(peers + peers / 2, seed), disputes }
    }

    pub fn holders(&self) -> impl Iterator<Item = (Key, PeerId)> {
        self.holders.iter()
    }

    /// Another link has heard this claim. It is no evidence of a duplicate.
    pub fn inherit(&mut self, key: Key, peer: PeerId, now: Instant) {
        if can_be_owned(key.1) {
            self.holders.replace(key, peer, now);
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.disputes.front().map(|dispute| dispute.due)
    }

    #[inline]
    pub fn is_due(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|due| due <= now)
    }

    /// A station has answered a question of the link's about an address.
    pub fn answered(&mut self, key: Key, station: StationId, now: Instant) {
        let is_meant = |it: &Dispute| it.key == key && it.station == station && it.questions > 0;
        let position = self.disputes.iter().position(is_meant);
        if let Some(dispute) = position.and_then(|position| self.disputes.remove(position)) {
            self.disputes.push_front(Dispute { due: now, is_upheld: true, ..dispute });
        }
    }
}

impl<A: Adapter> Parts<A> {
    /// A peer has used an address as its own, and not as one that it shares or stands proxy for.
    pub fn note_claim(&mut self, key: Key, peer: PeerId, manner: Manner) {
        if !self.policy.originates || self.fabric.is_standing_by() || !can_be_owned(key.1) {
            return;
        }
        let now = self.cx.now;
        if let Some(other) = self.claims.holders.note(key, peer, manner, now) {
            // The two processes of a takeover share a port, and for a moment their addresses.
            if let (Some(first), Some(second)) = (self.describe(other), self.describe(peer))
                && first.1 != second.1
            {
                self.report_duplicate(key, first, second);
            }
        }
        let Claims { holders, disputes } = &mut self.claims;
        if let Some(station) = self.hosts.owner(key)
            && !holders.is_reported(key)
            && disputes.len() < MOST_DISPUTES
            && disputes.iter().all(|dispute| dispute.key != key)
        {
            let due = now + GRACE;
            let dispute =
                Dispute { key, station, rival: peer, due, questions: 0, is_upheld: false };
            disputes.push_back(dispute);
        }
    }

    #[cold]
    pub fn follow_disputes(&mut self) {
        let now = self.cx.now;
        while self.claims.is_due(now)
            && let Some(dispute) = self.claims.disputes.pop_front()
        {
            let Dispute { key: key @ (partition, ip), station, rival, questions, .. } = dispute;
            let is_on_duty = self.fabric.is_up(partition) && !self.fabric.is_standing_by();
            let own = self.hosts.stations().get(station).filter(|_| is_on_duty).map(|it| it.mac);
            let Some((own, theirs)) = own.zip(self.describe(rival)) else { continue };
            // smoltcp answers no stranger, but it has no addresses other than those that it was given.
            let is_given = self.ticker.is_smoltcp() && self.hosts.owner(key) == Some(station);
            if dispute.is_upheld || is_given {
                if self.report_duplicate(key, (own, self.cx.transport.port().gid), theirs) {
                    // The rival may have come later, and then has not heard of the station.
                    actions::announce_to(self, station, ip, theirs.0);
                }
            } else if let Some(&asker) = ASKERS.get(questions) {
                messages::ask(self, (partition, own), ip, asker);
                let (due, questions) = (now + GRACE, questions + 1);
                self.claims.disputes.push_back(Dispute { due, questions, ..dispute });
            }
        }
    }

    fn describe(&self, peer: PeerId) -> Option<(MacAddress, Gid)> {
        Some((self.fabric.peers().get(peer)?.mac, self.fabric.peer_address(peer).gid))
    }

    /// Returns whether it is news.
    #[cold]
    fn report_duplicate(
        &mut self,
        key @ (partition, ip): Key,
        (first_mac, first): (MacAddress, Gid),
        (second_mac, second): (MacAddress, Gid),
    ) -> bool {
        if !self.claims.holders.mark_reported(key) {
            return false;
        }
        self.cx.counters.duplicate_addresses += 1;
        if self.cx.counters.duplicate_addresses <= MOST_LOGGED {
            let pkey = self.fabric.partition(partition).pkey();
            log::warn!(
                "duplicate address {ip} on partition {pkey}: both {first} ({first_mac}) and \
                 {second} ({second_mac}) claim it; give one of them another address"
            );
        }
        true
    }
}
