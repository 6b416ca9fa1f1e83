//! Turns an adapter's asynchronous notices into the events of one port.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use ipoib_netstack::Qpn;
use ipoib_netstack::adapter::Event;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::device::{Device, Notice};
use super::errors;

/// How often notices are read while the link is too busy to sleep. Every poll would be too slow.
const READ_INTERVAL: Duration = Duration::from_millis(10);
/// Adapters announce a drained queue pair within microseconds, if they do so at all.
pub(super) const DRAIN_LIMIT: Duration = Duration::from_millis(100);

pub(super) struct Events {
    device: Arc<Device>,
    port: u8,
    /// No event is in it twice, so its length is bounded.
    pending: VecDeque<Event>,
    failed: BTreeSet<Qpn>,
    drained: BTreeSet<Qpn>,
    next_read: Instant,
    is_gone: bool,
}

impl Events {
    pub(super) fn new(device: Arc<Device>, port: u8) -> Self {
        Self {
            device,
            port,
            pending: VecDeque::new(),
            failed: BTreeSet::new(),
            drained: BTreeSet::new(),
            next_read: Instant::now(),
            is_gone: false,
        }
    }

    pub(super) fn next(&mut self) -> Option<Event> {
        if self.pending.is_empty() && Instant::now() >= self.next_read {
            self.read();
        }
        self.pending.pop_front()
    }

    /// Reads every notice that is waiting in the kernel.
    pub(super) fn read(&mut self) {
        self.next_read = Instant::now() + READ_INTERVAL;
        while !self.is_gone
            && let Some(notice) = self.device.next_notice()
        {
            match notice {
                Notice::PortDown(port) if port == self.port => self.push(Event::PortDown),
                Notice::PortChanged(port) if port == self.port => self.push(Event::PortChanged),
                Notice::Reregister(port) if port == self.port => self.push(Event::Reregister),
                Notice::QueueFailed(queue) => self.queue_failed(queue),
                Notice::QueueDrained(queue) => {
                    self.drained.insert(queue);
                    self.queue_failed(queue);
                }
                Notice::Fatal => self.mark_gone(),
                _ => {}
            }
        }
    }

    /// Whether the adapter was removed. The port is queried too, as calls fail before the notice comes.
    pub(super) fn check_gone(&mut self) -> bool {
        self.read();
        if !self.is_gone
            && self.device.port(self.port).is_err_and(|error| errors::means_gone(&error))
        {
            self.mark_gone();
        }
        self.is_gone
    }

    /// Reports a stopped queue pair, once until it is restarted.
    pub(super) fn queue_failed(&mut self, queue: Qpn) {
        if self.failed.insert(queue) {
            self.push(Event::QueueFailed(queue));
        }
    }

    /// Withdraws what is known of a queue pair that was restarted or closed.
    pub(super) fn forget_queue(&mut self, queue: Qpn) {
        self.failed.remove(&queue);
        self.drained.remove(&queue);
        self.pending.retain(|&event| event != Event::QueueFailed(queue));
    }

    /// Whether a stopped queue pair has completed every receive that it took.
    pub(super) fn is_drained(&self, queue: Qpn) -> bool {
        self.drained.contains(&queue) || self.is_gone
    }

    pub(super) fn has_failed(&self, queue: Qpn) -> bool {
        self.failed.contains(&queue)
    }

    /// Waits until a stopped queue pair has completed every receive that it took.
    pub(super) fn await_drained(&mut self, queue: Qpn, deadline: Instant) {
        self.read();
        while !self.is_drained(queue)
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            let mut notices = [PollFd::from_borrowed_fd(self.device.notices(), PollFlags::IN)];
            let _ = poll(&mut notices, Timespec::try_from(left).ok().as_ref());
            self.read();
        }
    }

    fn mark_gone(&mut self) {
        self.is_gone = true;
        self.pending.clear();
        self.push(Event::Gone);
    }

    fn push(&mut self, event: Event) {
        self.pending.retain(|&earlier| earlier != event);
        self.pending.push_back(event);
    }
}
