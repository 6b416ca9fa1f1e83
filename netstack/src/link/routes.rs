//! The way to each GID, a peer's or a group's, and the packets that wait for it.

use core::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::completions::InFlight;
use super::groups::GroupId;
use super::partitions::{PartitionId, REFUSALS_TOLERATED};
use super::queues::QueueId;
use super::sa::Priority;
use super::table::{Cursor, Id, Keyed};
use crate::adapter::{Adapter, AddressHandle, Management, Path};
use crate::dma::engine::Addressing;
use crate::dma::pool::{Sending, Slot};
use crate::report::Resolution;
use crate::wire::datagram::{Envelope, Grh};
use crate::wire::mad::Status;
use crate::{DropReason, Error, Gid, Lid, Qpn};

/// Long enough for two lost requests.
const PARKING_TIME: Duration = Duration::from_secs(4);
/// Enough for the fragments of the largest IP packet.
const PARKED_A_ROUTE: usize = 64;
const LONGEST_PATH_RETRY: Duration = Duration::from_secs(4);

pub type RouteId = Id<Route>;
pub type HandleId = Id<Handle>;

pub struct Route {
    pub partition: PartitionId,
    pub gid: Gid,
    pub path: Option<Path>,
    /// Made for the first send along `path`.
    pub handle: Option<HandleId>,
    pub group: Option<GroupId>,
    /// The peers at this GID. The route goes with the last.
    pub peers: u32,
    pub parked: u16,
    /// The path is used, but the next packet asks for it again.
    pub stale: bool,
    /// Packets wait for the answer although there is a path.
    pub held: bool,
    pub asking: bool,
    pub timeouts: u8,
    pub refusals: u8,
    /// Why there is no path, if the subnet administrator has said.
    pub refusal: Option<Resolution>,
    /// No packet starts a request before this.
    pub quiet_until: Instant,
}

impl Route {
    pub fn new(partition: PartitionId, gid: Gid, now: Instant) -> Self {
        Self {
            partition,
            gid,
            path: None,
            handle: None,
            group: None,
            peers: 0,
            parked: 0,
            stale: false,
            held: false,
            asking: false,
            timeouts: 0,
            refusals: 0,
            refusal: None,
            quiet_until: now,
        }
    }

    pub fn resolution(&self) -> Resolution {
        match (self.refusal, self.path) {
            (Some(refusal), _) => refusal,
            (None, Some(_)) => Resolution::Ready,
            (None, None) if self.asking => Resolution::Pending,
            (None, None) => Resolution::NotAsked,
        }
    }

    fn drop_reason(&self) -> Option<DropReason> {
        Some(match self.refusal? {
            _ if self.group.is_none() => DropReason::NoPath,
            Resolution::NoListener => DropReason::NoListener,
            _ => DropReason::JoinFailed,
        })
    }
}

impl Keyed for Route {
    type Key = (PartitionId, Gid);

    fn key(&self) -> Self::Key {
        (self.partition, self.gid)
    }
}

/// An address handle. Its route and each send that names it are its users, and it goes with the last.
pub struct Handle {
    pub address: AddressHandle,
    pub users: u32,
    /// The route whose peers may use it without asking the route, which has nothing to add.
    pub shortcut_for: Option<RouteId>,
}

/// A finished IPoIB payload, with where it is from and going.
pub struct Datagram {
    pub slot: Slot<Sending>,
    pub bytes: Range<usize>,
    pub queue: QueueId,
    pub route: RouteId,
    pub remote_qpn: Qpn,
}

/// It counts as a user of its queue.
pub struct Parked {
    pub datagram: Datagram,
    pub deadline: Instant,
}

impl<A: Adapter + Management> Link<A> {
    /// Sends a datagram, parks it or drops it. The caller counts a drop.
    pub(super) fn transmit(&mut self, datagram: Datagram) -> Result<(), DropReason> {
        match self.routes[datagram.route] {
            Route { handle: Some(handle), stale: false, held: false, .. } => {
                self.stage(datagram, handle);
                Ok(())
            }
            _ => self.transmit_slowly(datagram),
        }
    }

    fn transmit_slowly(&mut self, datagram: Datagram) -> Result<(), DropReason> {
        let id = datagram.route;
        let route = &self.routes[id];
        let usable = route.path.is_some() && !route.held;
        if self.now >= route.quiet_until && (route.stale || !usable) {
            self.ask(id, if usable { Priority::Paced } else { Priority::Urgent });
        }
        if usable {
            return self.transmit_now(datagram);
        }
        let route = &mut self.routes[id];
        // Half the pool at most, so that ARP and traffic to other peers always get slots.
        let parking = self.dma.send.slots() / 2;
        let is_full = self.parked.len() >= parking
            || usize::from(route.parked) >= PARKED_A_ROUTE.min(parking.div_ceil(2));
        let refusal = route.drop_reason();
        if is_full || (refusal.is_some() && !route.asking) {
            self.dma.send.release(datagram.slot);
            return Err(refusal.unwrap_or(DropReason::ParkingFull));
        }
        route.parked += 1;
        self.queues[datagram.queue].users += 1;
        self.parked.push_back(Parked { datagram, deadline: self.now + PARKING_TIME });
        Ok(())
    }

    /// Sends along the path that the route has.
    fn transmit_now(&mut self, datagram: Datagram) -> Result<(), DropReason> {
        let Some(handle) = self.handle_for(datagram.route) else {
            self.dma.send.release(datagram.slot);
            return Err(DropReason::NoAddressHandle);
        };
        self.stage(datagram, handle);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn stage(&mut self, datagram: Datagram, handle: HandleId) {
        let to = self.pin(&datagram.slot, datagram.bytes.len(), datagram.queue, handle);
        let to = Addressing { remote_qpn: datagram.remote_qpn, ..to };
        if self.observer.is_some() {
            self.observe_send(&datagram.slot, datagram.bytes.clone(), datagram.route, to);
        }
        self.dma.stage_send(datagram.slot, datagram.bytes, to);
    }

    /// Keeps a queue and a handle alive until a slot's send completes. Addresses the queue itself.
    #[inline(always)]
    pub(super) fn pin(
        &mut self,
        slot: &Slot<Sending>,
        len: usize,
        queue: QueueId,
        handle: HandleId,
    ) -> Addressing {
        self.in_flight[slot.index()] = Some(InFlight { queue, handle, len: len as u32 });
        let (queue, handle) = (&mut self.queues[queue], &mut self.handles[handle]);
        queue.users += 1;
        handle.users += 1;
        let (qpn, remote_qkey) = (queue.qpn, queue.qkey);
        Addressing { queue: qpn, address: handle.address, remote_qpn: qpn, remote_qkey }
    }

    #[cold]
    fn observe_send(
        &mut self,
        slot: &Slot<Sending>,
        bytes: Range<usize>,
        route: RouteId,
        to: Addressing,
    ) {
        let route = &self.routes[route];
        let path = route.path.unwrap_or_default();
        let envelope = Envelope {
            source_lid: self.port.lid,
            source_qpn: to.queue,
            destination_lid: path.lid,
            destination_qpn: to.remote_qpn,
            service_level: path.service_level,
            pkey: self.partition(route.partition).pkey(),
            qkey: to.remote_qkey,
            grh: path.is_global.then_some(Grh { source: self.port.gid, route: path.route }),
        };
        if let Some(observer) = &mut self.observer {
            observer(&envelope, &self.dma.send.bytes(slot)[bytes]);
        }
    }

    fn handle_for(&mut self, route: RouteId) -> Option<HandleId> {
        if self.routes[route].handle.is_none() {
            let path = self.routes[route].path?;
            self.routes[route].handle = self.create_handle(&path).ok().or_else(|| {
                // The adapter has run out, so a route with nothing in flight gives up its own.
                let handles = &self.handles;
                let is_idle =
                    |other: &mut Route| other.handle.is_some_and(|id| handles[id].users == 1);
                let victim = self.routes.victim(is_idle)?;
                self.retire_handle(victim);
                self.create_handle(&path).ok()
            });
        }
        self.routes[route].handle
    }

    pub(super) fn create_handle(&mut self, path: &Path) -> Result<HandleId, Error> {
        let address = self.dma.control().create_address(path)?;
        let handle = self.handles.insert(Handle { address, users: 1, shortcut_for: None });
        Ok(handle.expect("room for a handle a route and a send slot"))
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

    /// A route's handle, if packets need nothing else from the route.
    pub(super) fn open_shortcut(&mut self, id: RouteId) -> Option<HandleId> {
        let Route { handle, stale, held, .. } = self.routes[id];
        let handle = handle.filter(|_| !stale && !held)?;
        self.handles[handle].shortcut_for = Some(id);
        Some(handle)
    }

    fn close_shortcut(&mut self, id: RouteId) {
        if let Some(handle) = self.routes[id].handle {
            self.handles[handle].shortcut_for = None;
        }
    }

    /// Lets a route's next packet ask again, whatever the last answer was.
    pub(super) fn doubt(&mut self, id: RouteId) {
        self.close_shortcut(id);
        let route = &mut self.routes[id];
        (route.stale, route.quiet_until) = (true, self.now);
    }

    fn retire_handle(&mut self, route: RouteId) {
        self.close_shortcut(route);
        if let Some(handle) = self.routes[route].handle.take() {
            self.release_handle(handle);
        }
    }

    pub(super) fn set_path(&mut self, route: RouteId, path: Option<Path>) {
        if core::mem::replace(&mut self.routes[route].path, path) != path {
            self.retire_handle(route);
        }
    }

    pub(super) fn path_found(&mut self, id: RouteId, path: Path) {
        self.set_path(id, Some(path));
        let route = &mut self.routes[id];
        (route.stale, route.refusal, route.refusals) = (false, None, 0);
        route.quiet_until = self.now;
        self.unpark(id);
    }

    pub(super) fn path_refused(&mut self, id: RouteId, status: Status) {
        self.back_off(id, LONGEST_PATH_RETRY);
        if self.routes[id].path.is_none() || self.routes[id].refusals > REFUSALS_TOLERATED {
            let is_missing = status == Status::NO_RECORDS;
            self.refuse(
                id,
                if is_missing { Resolution::NoPath } else { Resolution::Refused(status.0) },
            );
        }
    }

    /// Counts a refusal, and returns when to ask again.
    pub(super) fn back_off(&mut self, id: RouteId, longest: Duration) -> Instant {
        let route = &mut self.routes[id];
        route.quiet_until = self.now + self.jitter.backoff(route.refusals, longest);
        route.refusals = route.refusals.saturating_add(1);
        route.quiet_until
    }

    /// Takes a route's path away, and drops what was waiting for it.
    pub(super) fn refuse(&mut self, id: RouteId, refusal: Resolution) {
        self.set_path(id, None);
        self.routes[id].refusal = Some(refusal);
        if let Some(reason) = self.routes[id].drop_reason() {
            self.drop_parked(id, reason);
        }
    }

    /// A peer's own ARP or ND packet shows where it is now, sooner than the administrator could.
    pub(super) fn follow_lid(&mut self, id: RouteId, lid: Lid) {
        let moved = |path: &Path| path.lid != lid && !path.is_global && lid.is_unicast();
        if let Some(path) = self.routes[id].path.filter(moved) {
            self.set_path(id, Some(Path { lid, ..path }));
            self.doubt(id);
        }
    }

    /// Sends what waits for a route, in order, if it has a path.
    pub(super) fn unpark(&mut self, route: RouteId) {
        if self.routes[route].path.is_some() {
            self.settle_parked(route, Self::transmit_now);
        }
    }

    fn drop_parked(&mut self, route: RouteId, reason: DropReason) {
        self.settle_parked(route, |link, datagram| {
            link.dma.send.release(datagram.slot);
            Err(reason)
        });
    }

    fn settle_parked(
        &mut self,
        route: RouteId,
        settle: impl Fn(&mut Self, Datagram) -> Result<(), DropReason>,
    ) {
        if core::mem::take(&mut self.routes[route].parked) == 0 {
            return;
        }
        for _ in 0..self.parked.len() {
            let Some(parked) = self.parked.pop_front() else { break };
            if parked.datagram.route != route {
                self.parked.push_back(parked);
                continue;
            }
            let queue = parked.datagram.queue;
            if let Err(reason) = settle(self, parked.datagram) {
                self.counters.count_drop(reason);
            }
            self.release_queue(queue);
        }
    }

    pub(super) fn expire_parked(&mut self) {
        while self.parked.front().is_some_and(|parked| parked.deadline <= self.now) {
            let Some(Parked { datagram, .. }) = self.parked.pop_front() else { break };
            self.routes[datagram.route].parked -= 1;
            self.counters.count_drop(DropReason::SaTimeout);
            self.dma.send.release(datagram.slot);
            self.release_queue(datagram.queue);
        }
    }

    /// Makes a partition's routes as they were before the first request.
    pub(super) fn reset_routes(&mut self, partition: PartitionId) {
        self.sa.cancel(|route| self.routes[route].partition == partition);
        let mut routes = Cursor::default();
        while let Some(id) = routes.next(&self.routes, |route| route.partition == partition) {
            self.drop_parked(id, DropReason::LinkDown);
            self.retire_handle(id);
            let Route { gid, group, peers, .. } = self.routes[id];
            self.routes[id] = Route { group, peers, ..Route::new(partition, gid, self.now) };
            if let Some(group) = group {
                self.reset_group(group);
            }
        }
    }

    pub(super) fn remove_route(&mut self, id: RouteId) {
        if self.routes[id].asking {
            self.sa.cancel(|route| route == id);
        }
        self.drop_parked(id, DropReason::ParkingFull);
        self.retire_handle(id);
        self.routes.remove(id);
    }
}
