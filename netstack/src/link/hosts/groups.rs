//! What the pipelines tell the hosts about IGMP and MLD.

use core::net::IpAddr;

use smoltcp::time::Instant;

use super::action::Listening;
use super::listeners::Basis;
use super::querier::MEMBERSHIP;
use super::{Hosts, Speaker};
use crate::link::ids::{PartitionId, StationId};

impl Hosts {
    /// Asks for membership reports soon. With `repeatedly`, it does so a few times more.
    pub fn query(&mut self, now: Instant, repeatedly: bool) {
        match &mut self.speaker {
            Some(speaker) if repeatedly => speaker.querier.restart(now),
            Some(speaker) => speaker.querier.query_soon(now),
            None => {}
        }
    }

    /// A general query from `source` has reached the Ethernet side, or come from it.
    pub fn heard_querier(&mut self, partition: PartitionId, source: IpAddr, now: Instant) {
        if let Some(speaker) = &mut self.speaker {
            speaker.querier.heard(partition, source, now);
        }
    }

    /// A station listens to a group. Returns what to ask of the fabric.
    pub fn listen(
        &mut self,
        id: StationId,
        group: IpAddr,
        basis: Basis,
        now: Instant,
    ) -> Option<Listening> {
        let Speaker { listeners, querier, .. } = self.speaker.as_deref_mut()?;
        let rank = listeners.add(id, group, basis, now)?;
        let was_queried = &mut self.stations[id].was_queried[usize::from(group.is_ipv6())];
        if basis == Basis::Report && !core::mem::replace(was_queried, true) {
            // Now that it has something to report, a query shows whether it answers.
            querier.query_soon(now);
        }
        Some(Listening { group, until: now + MEMBERSHIP, rank: rank + self.stations[id].handicap })
    }

    /// A station has answered a query of `group`'s IP version.
    pub fn answered_query(&mut self, id: StationId, group: IpAddr, now: Instant) {
        let (station, version) = (&mut self.stations[id], usize::from(group.is_ipv6()));
        station.answers_queries[version] = true;
        if self.speaker.as_ref().is_some_and(|speaker| speaker.querier.expects_all_groups(now)) {
            station.reported[version] = Some(now);
        }
    }

    pub fn is_listening(&self, id: StationId, group: IpAddr) -> bool {
        self.speaker.as_ref().is_some_and(|speaker| speaker.listeners.has(id, group))
    }

    pub fn unlist(&mut self, id: StationId, group: IpAddr, now: Instant) {
        if let Some(speaker) = &mut self.speaker {
            speaker.listeners.unlist(id, group, now);
        }
    }

    pub fn leave(&mut self, id: StationId, group: IpAddr, now: Instant) {
        if let Some(speaker) = &mut self.speaker {
            speaker.listeners.leave(id, group, now);
        }
    }
}
