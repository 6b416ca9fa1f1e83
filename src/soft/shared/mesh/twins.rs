//! Ports with several users, as when a driver and its successor share a GUID and a LID.
//!
//! A sender gives each user a copy, and a user takes what is for its own queue pairs. So a user that
//! stops or dies costs the others nothing. A sender of version 0.1.0, or one that has not met the
//! newest user yet, writes to only one, which passes on what may be for another.

use ipoib_netstack::Lid;
use ipoib_netstack::internal::wire::datagram::Envelope;

use super::Mesh;
use crate::soft::counters::Counters;
use crate::soft::hca::{Attributes, Hca};
use crate::soft::shared::directory::Identity;
use crate::soft::shared::peer::Peer;
use crate::soft::shared::ring::{Corrupt, Record, Rings};

/// The most packets that one poll passes on.
const MOST_PASSED: usize = 256;

type Packet = (Envelope, Vec<u8>);

impl Mesh {
    /// Picks the newest live connection to each LID, and to each other user of that port. Any other
    /// is a second one to the same user, or leads to a process that has been replaced.
    pub(super) fn choose_current(&mut self) {
        self.by_lid.clear();
        self.recent = Default::default();
        let mut twins: Vec<Identity> = Vec::new();
        for index in (0..self.peers.len()).rev() {
            let Peer { identity, ref socket, .. } = self.peers[index];
            self.peers[index].is_current = socket.is_some() && {
                let newest = *self.by_lid.entry(identity.lid).or_insert(index);
                let is_twin =
                    identity.is_twin_of(self.peers[newest].identity) && !twins.contains(&identity);
                twins.extend(is_twin.then_some(identity));
                newest == index || is_twin
            };
        }
        self.current = self.by_lid.len() + twins.len();
        let is_shared = |lid| twins.iter().any(|twin| twin.lid == lid);
        self.has_twin = is_shared(self.claim.identity.lid);
        self.by_lid.retain(|&lid, _| !is_shared(lid));
        for peer in &mut self.peers {
            peer.rings.writes_copies = is_shared(peer.identity.lid);
        }
    }

    #[cold]
    pub(super) fn must_wait_for_twins(&mut self, port: Lid) -> bool {
        users(&mut self.peers, port).fold(false, |waits, user| user.must_wait(&self.pass) | waits)
    }

    /// For a LID that has several users, or none.
    #[cold]
    pub(super) fn carry_to_twins(
        &mut self,
        envelope: &Envelope,
        payload: &[u8],
        counters: &mut Counters,
    ) {
        let mut is_lost = true;
        for user in users(&mut self.peers, envelope.destination_lid) {
            user.carry(envelope, payload, &self.pass, counters);
            is_lost = false;
        }
        counters.drop_bad_dlid += u64::from(is_lost);
    }

    /// It does not wait for a full ring, since our own packets would wait too.
    #[cold]
    pub(super) fn pass_to_twins(&mut self, packets: &[Packet], counters: &mut Counters) {
        let we = self.claim.identity;
        for twin in users(&mut self.peers, we.lid).filter(|user| user.identity != we) {
            for (envelope, payload) in packets {
                match twin.rings.has_room() {
                    true => twin.rings.write(envelope, payload),
                    false => counters.drop_peer_stalled += 1,
                }
            }
            if twin.rings.publish() {
                twin.wake(counters);
            }
        }
    }
}

fn users(peers: &mut [Peer], port: Lid) -> impl Iterator<Item = &mut Peer> {
    peers.iter_mut().filter(move |peer| peer.is_current && peer.identity.lid == port)
}

/// Delivers a ring's packets until there are `enough` completions, on a port with other users.
#[cold]
pub(super) fn read(
    rings: &mut Rings,
    hca: &mut Hca,
    port: &Attributes,
    enough: usize,
    for_twins: &mut Vec<Packet>,
) -> Result<(), Corrupt> {
    rings.read(|record: &Record<'_>| {
        let Record { envelope, len, is_copied, .. } = record;
        let is_multicast = envelope.destination_lid.is_multicast();
        let is_theirs = !is_multicast && !hca.has_queue(envelope.destination_qpn);
        let is_taken = hca.completion_count() < enough
            && for_twins.len() < MOST_PASSED
            && (is_theirs || hca.deliver(port, envelope, *len, |to| record.copy_to(to)));
        hca.counters.left_to_other_users += u64::from(is_taken && is_theirs);
        if is_taken && !is_copied && (is_multicast || is_theirs) {
            let mut payload = vec![0; *len];
            record.copy_to(&mut payload);
            for_twins.push((*envelope, payload));
        }
        is_taken
    })
}
