//! Which requests the adapter holds.
//!
//! The adapter reports only the last send of a chain, does not say of which kind a failed request
//! was, and forgets requests at a reset. These records turn that into one completion a request.

use std::collections::VecDeque;

use ipoib_netstack::Qpn;
use ipoib_netstack::adapter::{Completion, WorkError, WorkId};

/// What a request's `wr_id` stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Tag {
    Send { queue: Qpn, sequence: u32 },
    Receive { slot: u32 },
}

impl Tag {
    const SEND: u64 = 0x53;
    const RECEIVE: u64 = 0x52;

    pub(super) fn encode(self) -> u64 {
        match self {
            Self::Send { queue, sequence } => {
                Self::SEND << 56 | u64::from(queue.get()) << 32 | u64::from(sequence)
            }
            Self::Receive { slot } => Self::RECEIVE << 56 | u64::from(slot),
        }
    }

    pub(super) fn decode(id: u64) -> Option<Self> {
        let (middle, low) = (Qpn::new((id >> 32) as u32), id as u32);
        match id >> 56 {
            Self::SEND => Some(Self::Send { queue: middle, sequence: low }),
            Self::RECEIVE if middle.get() == 0 => Some(Self::Receive { slot: low }),
            _ => None,
        }
    }
}

/// One queue's sends, oldest first.
pub(super) struct Sends {
    posted: VecDeque<WorkId>,
    /// Sends that were never given to the adapter. They fail once all before them have completed.
    rejected: VecDeque<(WorkId, WorkError)>,
    oldest: u32,
    depth: usize,
}

impl Sends {
    pub(super) fn new(depth: usize) -> Self {
        Self { posted: VecDeque::with_capacity(depth), rejected: VecDeque::new(), oldest: 0, depth }
    }

    pub(super) fn len(&self) -> usize {
        self.posted.len() + self.rejected.len()
    }

    pub(super) fn room(&self) -> usize {
        self.depth.saturating_sub(self.len())
    }

    /// The sequence number of the next send to be posted.
    pub(super) fn next_sequence(&self) -> u32 {
        self.oldest.wrapping_add(self.posted.len() as u32)
    }

    pub(super) fn post(&mut self, ids: impl Iterator<Item = WorkId>) {
        self.posted.extend(ids);
    }

    pub(super) fn reject(&mut self, id: WorkId, error: WorkError, out: &mut VecDeque<Completion>) {
        self.rejected.push_back((id, error));
        self.release_rejected(out);
    }

    /// Completes a send, and as successes the unreported ones before it. False if it is unknown.
    pub(super) fn complete(
        &mut self,
        sequence: u32,
        error: Option<WorkError>,
        out: &mut VecDeque<Completion>,
    ) -> bool {
        let position = sequence.wrapping_sub(self.oldest) as usize;
        let Some(&id) = self.posted.get(position) else { return false };
        out.extend(self.posted.drain(..=position).take(position).map(Completion::Sent));
        out.push_back(error.map_or(Completion::Sent(id), |error| Completion::Failed(id, error)));
        self.oldest = sequence.wrapping_add(1);
        self.release_rejected(out);
        true
    }

    /// Completes all that a reset has made the adapter forget.
    pub(super) fn flush(&mut self, out: &mut VecDeque<Completion>) {
        self.oldest = self.next_sequence();
        out.extend(self.posted.drain(..).map(|id| Completion::Failed(id, WorkError::Flushed)));
        self.release_rejected(out);
    }

    fn release_rejected(&mut self, out: &mut VecDeque<Completion>) {
        if self.posted.is_empty() {
            out.extend(self.rejected.drain(..).map(|(id, error)| Completion::Failed(id, error)));
        }
    }
}

/// The posted receives, which complete in any order.
pub(super) struct Receives {
    slots: Vec<Option<WorkId>>,
    free: Vec<u32>,
}

impl Receives {
    pub(super) fn new(depth: u32) -> Self {
        Self { slots: vec![None; depth as usize], free: (0..depth).rev().collect() }
    }

    /// Returns its slot, unless the queue is full.
    pub(super) fn post(&mut self, id: WorkId) -> Option<u32> {
        let slot = self.free.pop()?;
        self.slots[slot as usize] = Some(id);
        Some(slot)
    }

    pub(super) fn take(&mut self, slot: u32) -> Option<WorkId> {
        let id = self.slots.get_mut(slot as usize)?.take()?;
        self.free.push(slot);
        Some(id)
    }

    /// Completes all that a reset has made the adapter forget.
    pub(super) fn flush(&mut self, out: &mut VecDeque<Completion>) {
        let slots = 0..self.slots.len() as u32;
        let ids = slots.filter_map(|slot| self.take(slot));
        out.extend(ids.map(|id| Completion::Failed(id, WorkError::Flushed)));
    }
}

#[cfg(test)]
mod tests {
    use Completion::{Failed, Sent};
    use WorkError::{Flushed, Operation, Protection};

    use super::*;

    const ID: fn(u64) -> WorkId = WorkId::new;

    fn posted(count: u64, oldest: u32) -> (Sends, VecDeque<Completion>) {
        let mut sends = Sends { oldest, ..Sends::new(8) };
        sends.post((0..count).map(ID));
        (sends, VecDeque::new())
    }

    #[test]
    fn one_completion_answers_for_its_chain_even_as_the_sequence_wraps() {
        let (mut sends, mut out) = posted(4, u32::MAX - 1);
        assert!(sends.complete(0, None, &mut out));
        assert_eq!(out, [Sent(ID(0)), Sent(ID(1)), Sent(ID(2))]);
        assert_eq!((sends.room(), sends.next_sequence()), (7, 2));
    }

    #[test]
    fn an_error_in_a_chain_fails_only_its_own_request() {
        let (mut sends, mut out) = posted(3, 0);
        assert!(sends.complete(1, Some(Protection), &mut out));
        assert!(sends.complete(2, Some(Flushed), &mut out));
        assert_eq!(out, [Sent(ID(0)), Failed(ID(1), Protection), Failed(ID(2), Flushed)]);
    }

    #[test]
    fn a_rejected_send_waits_its_turn() {
        let (mut sends, mut out) = posted(1, 0);
        sends.reject(ID(9), Operation, &mut out);
        assert!(out.is_empty());
        sends.flush(&mut out);
        assert_eq!(out, [Failed(ID(0), Flushed), Failed(ID(9), Operation)]);
    }

    #[test]
    fn repeated_and_impossible_completions_complete_nothing() {
        let (mut sends, mut out) = posted(2, 0);
        assert!(sends.complete(0, None, &mut out));
        assert!(!sends.complete(0, None, &mut out) && !sends.complete(2, None, &mut out));
        assert_eq!(out.len(), 1);

        let mut receives = Receives::new(1);
        let slot = receives.post(ID(5)).unwrap();
        assert_eq!(receives.post(ID(6)), None);
        assert_eq!([slot, slot, 77].map(|slot| receives.take(slot)), [Some(ID(5)), None, None]);
        assert_eq!([0, u64::MAX, 0xdbdb_dbdb_dbdb_dbdb].map(Tag::decode), [None; 3]);
    }
}
