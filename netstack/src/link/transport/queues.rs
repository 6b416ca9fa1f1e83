//! The lives of queue pairs and address handles. Each stays until the last send that names it has
//! completed, as the adapter's contract demands.

use super::{Handle, HandleId, Queue, QueueId, Restart, Transport};
use crate::adapter::{Adapter, Path, QueueConfig};
use crate::link::ids::StationId;
use crate::link::table::Cursor;
use crate::{Counters, Error, ErrorKind, Qpn};

impl<A: Adapter> Transport<A> {
    /// The caller owns the queue pair until it calls [`Self::disown_queue`].
    pub fn open_queue(
        &mut self,
        config: &QueueConfig,
        station: Option<StationId>,
    ) -> Result<QueueId, Error> {
        let qpn = self.dma.control().open_queue(config)?;
        let queue = Queue { qpn, qkey: config.qkey, station, users: 1, is_stopped: false };
        self.queues.insert(queue).ok_or_else(|| {
            let cause = "the adapter gave one number to two queue pairs";
            Error::new(ErrorKind::Other, cause, "report this to the adapter's makers")
        })
    }

    pub fn qpn(&self, queue: QueueId) -> Qpn {
        self.queues[queue].qpn
    }

    pub fn has_queue(&self, qpn: Qpn) -> bool {
        self.queues.find(qpn).is_some()
    }

    #[inline(always)]
    pub fn station_of(&self, qpn: Qpn) -> Option<StationId> {
        self.queues[self.queues.find(qpn)?].station
    }

    /// Keeps a queue pair open until [`Self::release_queue`].
    pub fn hold_queue(&mut self, id: QueueId) {
        self.queues[id].users += 1;
    }

    #[inline(always)]
    pub fn release_queue(&mut self, id: QueueId) {
        let queue = &mut self.queues[id];
        queue.users -= 1;
        if queue.users == 0 {
            self.close_queue(id);
        }
    }

    #[cold]
    fn close_queue(&mut self, id: QueueId) {
        let qpn = self.queues.remove(id).qpn;
        self.dma.control().close_queue(qpn);
    }

    pub fn disown_queue(&mut self, id: QueueId) {
        self.queues[id].station = None;
        self.release_queue(id);
    }

    /// Marks one queue pair, or all of them, for a restart.
    #[cold]
    pub fn stall(&mut self, qpn: Option<Qpn>) {
        match qpn.map(|qpn| self.queues.find(qpn)) {
            Some(Some(id)) => self.queues[id].is_stopped = true,
            Some(None) => return,
            None => self.queues.values_mut().for_each(|queue| queue.is_stopped = true),
        }
        self.is_stalled = true;
    }

    pub fn is_stalled(&self) -> bool {
        self.is_stalled
    }

    /// Restarts the stopped queue pairs once every posted send is back. An error means that the
    /// adapter is gone.
    #[cold]
    pub fn restart_queues(&mut self, counters: &mut Counters) -> Result<Restart, Error> {
        if self.dma.posted_sends() > 0 {
            return Ok(Restart::Waiting);
        }
        let mut queues = Cursor::default();
        while let Some(id) = queues.next(&self.queues, |queue| queue.is_stopped) {
            self.queues[id].is_stopped = false;
            let Queue { qpn, station, .. } = self.queues[id];
            match (self.dma.control().restart_queue(qpn), station) {
                (Ok(()), Some(_)) => counters.queue_restarts += 1,
                (Err(error), _) if error.kind() == ErrorKind::AdapterGone => return Err(error),
                (Err(error), Some(station)) => {
                    let cause = error.cause();
                    log::warn!(
                        "replacing queue pair {qpn}, which does not restart: {cause}; \
                         if that recurs, see the kernel's log"
                    );
                    return Ok(Restart::Broken(station));
                }
                (_, None) => {}
            }
        }
        self.is_stalled = false;
        Ok(Restart::Done)
    }

    /// The caller owns the handle until it calls [`Self::disown_handle`].
    pub fn create_handle(&mut self, path: &Path) -> Result<HandleId, Error> {
        let address = self.dma.control().create_address(path)?;
        let handle = self.handles.insert(Handle { address, users: 1, is_current: false });
        Ok(handle.expect("room for a handle a destination and a send slot"))
    }

    /// Whether no send names the handle.
    pub fn is_idle(&self, handle: HandleId) -> bool {
        self.handles[handle].users == 1
    }

    /// Tells those who have cached the handle's id whether they may use it.
    pub fn set_current(&mut self, handle: HandleId, is_current: bool) {
        self.handles[handle].is_current = is_current;
    }

    /// False also for a handle that no longer exists.
    #[inline(always)]
    pub fn is_current(&self, handle: HandleId) -> bool {
        self.handles.get(handle).is_some_and(|handle| handle.is_current)
    }

    pub fn disown_handle(&mut self, id: HandleId) {
        self.set_current(id, false);
        self.release_handle(id);
    }

    #[inline(always)]
    pub(super) fn release_handle(&mut self, id: HandleId) {
        let handle = &mut self.handles[id];
        handle.users -= 1;
        if handle.users == 0 {
            self.destroy_handle(id);
        }
    }

    #[cold]
    fn destroy_handle(&mut self, id: HandleId) {
        let address = self.handles.remove(id).address;
        self.dma.control().destroy_address(address);
    }
}
