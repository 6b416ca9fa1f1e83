//! Queue pairs: opening them, bringing them back after an error, and closing them once idle.

use smoltcp::time::Duration;

use super::Link;
use super::partitions::PartitionId;
use super::stations::StationId;
use super::table::{Cursor, Id, Keyed};
use crate::adapter::{Adapter, Management, QueueConfig};
use crate::{DropReason, Error, ErrorKind, QKey, Qpn};

/// A send queue is locked memory too, so guests get short ones.
const GUEST_SEND_DEPTH: usize = 64;
const REOPEN_DELAY: Duration = Duration::from_secs(1);

pub type QueueId = Id<Queue>;

pub struct Queue {
    pub qpn: Qpn,
    pub qkey: QKey,
    /// `None` for the probe's, and for one that is waiting to be closed.
    pub station: Option<StationId>,
    /// Its owner, and each packet that is parked or in flight. It closes with the last.
    pub users: u32,
    stopped: bool,
}

impl Keyed for Queue {
    type Key = Qpn;

    fn key(&self) -> Qpn {
        self.qpn
    }
}

impl<A: Adapter + Management> Link<A> {
    pub(super) fn create_queue(&mut self, config: &QueueConfig) -> Result<QueueId, Error> {
        let qpn = self.dma.control().open_queue(config)?;
        let queue = Queue { qpn, qkey: config.qkey, station: None, users: 1, stopped: false };
        self.queues.insert(queue).ok_or_else(|| {
            let cause = "the adapter gave one number to two queue pairs";
            Error::new(ErrorKind::Other, cause, "report this to the adapter's makers")
        })
    }

    /// The station's queue pair, opened now if it has none.
    pub(super) fn open_queue(&mut self, id: StationId) -> Result<QueueId, Error> {
        let station = &self.stations[id];
        if let Some(queue) = station.queue {
            return Ok(queue);
        }
        let partition = self.partition(station.partition);
        let slots = self.dma.send.slots();
        let queue = self.create_queue(&QueueConfig {
            pkey_index: partition.binding.map_or(0, |binding| binding.index),
            qkey: partition.parameters.qkey,
            send_depth: if partition.home == id { slots } else { slots.min(GUEST_SEND_DEPTH) }
                as u32,
            max_inline: 0,
            qpn_hint: station.mac.qpn_hint(),
        })?;
        self.queues[queue].station = Some(id);
        self.stations[id].queue = Some(queue);
        if core::mem::replace(&mut self.stations[id].has_had_queue, true) {
            self.announce_where(|address| address.station == id);
        }
        Ok(queue)
    }

    #[inline]
    pub(super) fn queue_of(&mut self, id: StationId) -> Result<QueueId, DropReason> {
        match self.stations[id].queue {
            Some(queue) => Ok(queue),
            None if self.now < self.next_queue_attempt => Err(DropReason::NoQueue),
            None => self.open_queue(id).map_err(|error| {
                // The loss of the adapter has an event, and a message, of its own.
                let is_news = error.kind() != ErrorKind::AdapterGone;
                if is_news && self.counters.dropped(DropReason::NoQueue) == 0 {
                    log::warn!("no queue pair for {}: {error}", self.stations[id].mac);
                }
                self.next_queue_attempt = self.now + REOPEN_DELAY;
                DropReason::NoQueue
            }),
        }
    }

    #[inline(always)]
    pub(super) fn release_queue(&mut self, id: QueueId) {
        let queue = &mut self.queues[id];
        queue.users -= 1;
        if queue.users == 0 {
            let qpn = self.queues.remove(id).qpn;
            self.dma.control().close_queue(qpn);
        }
    }

    pub(super) fn close_queue(&mut self, station: StationId) {
        let partition = self.stations[station].partition;
        if let Some(queue) = self.stations[station].queue.take() {
            if self.partition(partition).home == station {
                self.detach_all(partition);
            }
            self.queues[queue].station = None;
            self.release_queue(queue);
        }
    }

    pub(super) fn close_queues(&mut self, partition: PartitionId) {
        let mut stations = Cursor::default();
        while let Some(id) = stations.next(&self.stations, |station| station.partition == partition)
        {
            self.close_queue(id);
        }
    }

    pub(super) fn stall(&mut self, queue: QueueId) {
        self.queues[queue].stopped = true;
        self.stalled = true;
    }

    /// A failed receive does not say whose it was.
    pub(super) fn stall_all(&mut self) {
        self.queues.values_mut().for_each(|queue| queue.stopped = true);
        self.stalled = true;
    }

    /// Restarts the stopped queues once every posted send is back. Returns whether it has.
    #[cold]
    pub(super) fn restart_queues(&mut self) -> bool {
        if self.dma.posted_sends() > 0 {
            return false;
        }
        let mut queues = Cursor::default();
        while let Some(id) = queues.next(&self.queues, |queue| queue.stopped) {
            self.queues[id].stopped = false;
            let Queue { qpn, station, .. } = self.queues[id];
            match (self.dma.control().restart_queue(qpn), station) {
                (Ok(()), Some(_)) => self.counters.queue_restarts += 1,
                (Err(error), _) if error.kind() == ErrorKind::AdapterGone => {
                    self.fail(error);
                    return false;
                }
                (Err(error), Some(station)) => {
                    log::warn!(
                        "replacing queue pair {qpn}, which does not restart: {}",
                        error.cause()
                    );
                    self.close_queue(station);
                    let _ = self.queue_of(station);
                    // The join's answer attaches the new queue, or takes the partition down.
                    self.join_broadcast(self.stations[station].partition);
                }
                (_, None) => {}
            }
        }
        self.stalled = false;
        true
    }
}
