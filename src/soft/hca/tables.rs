//! The adapter's posted sends, queue pairs and address handles.

use ipoib_netstack::Qpn;
use ipoib_netstack::adapter::{AddressHandle, Path, QueueConfig, SendRequest};

use crate::soft::random::HashMap;

pub(super) struct PostedSend {
    pub(super) request: SendRequest,
    pub(super) queue: Option<QueueIndex>,
    pub(super) is_inline: bool,
    /// It is on the wire. Its completion waits for those of earlier sends.
    pub(super) has_left: bool,
}

impl PostedSend {
    /// Whether it is an ordinary send that has yet to leave, from and to where `other` goes.
    #[inline(always)]
    pub(super) fn is_like(&self, other: &Self) -> bool {
        let way = |it: &Self| (it.queue, it.request.address, it.request.remote_qpn);
        way(self) == way(other)
            && self.request.remote_qkey == other.request.remote_qkey
            && !(self.is_inline | self.has_left)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum QueueState {
    Ready,
    /// After a send error. It still receives.
    SendStopped,
    Stopped,
    /// Closed with sends outstanding, which are flushed.
    Closed,
}

pub(super) struct Queue {
    pub(super) number: Qpn,
    pub(super) state: QueueState,
    pub(super) config: QueueConfig,
    /// What was granted of `config.send_depth`.
    pub(super) depth: u32,
    /// Sends whose completions have not been polled.
    pub(super) outstanding: u32,
    pub(super) attachments: u32,
}

/// A queue's place in [`Queues`], good while it is open or has sends outstanding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct QueueIndex(u32);

#[derive(Default)]
pub(super) struct Queues {
    slots: Vec<Queue>,
    free: Vec<QueueIndex>,
    by_number: HashMap<Qpn, QueueIndex>,
    /// The last lookup: packets come in runs for one queue.
    recent: Option<(Qpn, QueueIndex)>,
}

impl Queues {
    pub(super) fn len(&self) -> usize {
        self.by_number.len()
    }

    pub(super) fn contains(&self, number: Qpn) -> bool {
        self.by_number.contains_key(&number)
    }

    #[inline]
    pub(super) fn find(&mut self, number: Qpn) -> Option<QueueIndex> {
        if self.recent.is_none_or(|(recent, _)| recent != number) {
            self.recent = Some((number, *self.by_number.get(&number)?));
        }
        self.recent.map(|(_, index)| index)
    }

    pub(super) fn open(&mut self, number: Qpn, config: QueueConfig, depth: u32) {
        let state = QueueState::Ready;
        let queue = Queue { number, state, config, depth, outstanding: 0, attachments: 0 };
        let index = self.free.pop().unwrap_or(QueueIndex(self.slots.len() as u32));
        match self.slots.get_mut(index.0 as usize) {
            Some(slot) => *slot = queue,
            None => self.slots.push(queue),
        }
        self.by_number.insert(number, index);
    }

    pub(super) fn close(&mut self, index: QueueIndex) {
        let number = self[index].number;
        self.by_number.remove(&number);
        self.recent = None;
        self[index].state = QueueState::Closed;
        if self[index].outstanding == 0 {
            self.free.push(index);
        }
    }

    /// Notes that a send's completion was polled.
    #[inline]
    pub(super) fn complete_send(&mut self, index: QueueIndex) {
        let queue = &mut self[index];
        queue.outstanding -= 1;
        if queue.state == QueueState::Closed && queue.outstanding == 0 {
            self.free.push(index);
        }
    }
}

impl std::ops::Index<QueueIndex> for Queues {
    type Output = Queue;

    #[inline]
    fn index(&self, index: QueueIndex) -> &Queue {
        &self.slots[index.0 as usize]
    }
}

impl std::ops::IndexMut<QueueIndex> for Queues {
    #[inline]
    fn index_mut(&mut self, index: QueueIndex) -> &mut Queue {
        &mut self.slots[index.0 as usize]
    }
}

/// A handle's low 20 bits are its slot, and the rest count the slot's uses. So a destroyed handle
/// is still refused after its slot has been reused.
#[derive(Default)]
pub(super) struct Addresses {
    slots: Vec<(AddressHandle, Option<Path>)>,
    free: Vec<usize>,
}

impl Addresses {
    pub(super) const MAX: usize = 1 << 20;

    pub(super) fn len(&self) -> usize {
        self.slots.len() - self.free.len()
    }

    /// The caller keeps the count below [`Self::MAX`].
    pub(super) fn create(&mut self, path: Path) -> AddressHandle {
        let index = self.free.pop().unwrap_or_else(|| {
            self.slots.push((AddressHandle::new(self.slots.len() as u32), None));
            self.slots.len() - 1
        });
        let handle = AddressHandle::new(self.slots[index].0.get().wrapping_add(Self::MAX as u32));
        self.slots[index] = (handle, Some(path));
        handle
    }

    #[inline]
    pub(super) fn get(&self, handle: AddressHandle) -> Option<&Path> {
        let (current, path) = self.slots.get(handle.get() as usize % Self::MAX)?;
        path.as_ref().filter(|_| *current == handle)
    }

    /// Returns whether the handle existed.
    pub(super) fn destroy(&mut self, handle: AddressHandle) -> bool {
        let exists = self.get(handle).is_some();
        if exists {
            let index = handle.get() as usize % Self::MAX;
            self.slots[index].1 = None;
            self.free.push(index);
        }
        exists
    }
}
