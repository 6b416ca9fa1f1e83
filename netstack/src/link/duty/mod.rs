//! How one link takes another's place. It stands by, inherits, and takes duty, while the other
//! stands by in its turn and delivers what still comes to its queue pairs.
//!
//! `bequest.rs` writes a heritage and `inheritance.rs` reads one. `notices.rs` tells other drivers
//! where the stations have gone.

mod bequest;
mod inheritance;
mod notices;

use alloc::vec::Vec;
use core::net::IpAddr;

use smoltcp::time::Instant;

use self::notices::Predecessor;
pub use self::notices::screen;
use super::hosts::Told;
use super::ids::PartitionId;
use super::{Activity, Link};
use crate::adapter::{Adapter, Management};
use crate::dma::engine::BATCH;
use crate::{DownReason, Gid, LinkState, MacAddress, PKey, heritage};

/// What a link holds of another.
#[derive(Default)]
pub struct Succession {
    /// Since it last began to stand by.
    pub told: Told,
    has_inherited: bool,
    /// The partitions that the other link had up.
    expected: Vec<PartitionId>,
    waiting: Vec<Neighbours>,
    predecessor: Predecessor,
}

/// Part of a heritage that waits for a partition to come up, since only then is its P_Key sure.
struct Neighbours {
    partition: PartitionId,
    pkey: PKey,
    peers: Vec<heritage::Peer>,
    claims: Vec<(MacAddress, IpAddr)>,
    sent_groups: Vec<Gid>,
}

impl Succession {
    pub fn deadline(&self) -> Option<Instant> {
        self.predecessor.deadline()
    }
}

impl<A: Adapter + Management> Link<A> {
    pub(super) fn begin_standing_by(&mut self) {
        if self.parts.fabric.is_standing_by() {
            return;
        }
        // The successor may have passed over the multicast that has arrived so far.
        self.take_all_arrivals();
        self.parts.fabric.set_standing_by(true);
        let waiting = core::mem::take(&mut self.parts.succession.waiting);
        self.parts.succession = Succession { waiting, ..Succession::default() };
    }

    pub(super) fn end_standing_by(&mut self) {
        if self.parts.fabric.is_standing_by() && !self.parts.succession.has_inherited {
            // A successor has died. Its announcements would pass for a rival's.
            self.take_all_arrivals();
        }
        let parts = &mut self.parts;
        parts.fabric.set_standing_by(false);
        parts.open_all_queues();
        parts.hosts.took_duty(parts.cx.now);
        parts.succession.predecessor.begin_notices(parts.cx.now);
    }

    fn take_all_arrivals(&mut self) {
        for _ in 0..=self.config.receive_slots / BATCH {
            let mut activity = Activity::default();
            if let Err(error) = self.take_completions(&mut activity) {
                self.fail(error);
            }
            if !activity.is_busy {
                break;
            }
        }
    }

    pub(super) fn has_settled(&self) -> bool {
        let (fabric, succession) = (&self.parts.fabric, &self.parts.succession);
        let is_on_its_way = |id: PartitionId| match &fabric.partition(id).state {
            // What works for the other link is not given up for want of an answer.
            LinkState::Down(DownReason::SaSilent(_) | DownReason::ProbeUnanswered) => {
                succession.expected.contains(&id)
            }
            LinkState::Down(reason) => reason.is_transient(),
            LinkState::Up => !fabric.has_first_answers(id),
            LinkState::Failed(_) => false,
        };
        !PartitionId::all(fabric.partitions().len()).any(is_on_its_way)
    }
}
