//! The fabric as this port sees it: partitions, peers, groups, the paths to them, and the queue
//! pair that each station has.
//!
//! `unicast.rs` and `multicast.rs` serve the pipelines. `joins.rs` follows the port and brings
//! partitions up, and `requests.rs` talks to the subnet administrator. The other files each hold one
//! kind of state with its transitions.

mod destinations;
mod group;
mod heritage;
mod joins;
mod multicast;
mod parking;
mod partition;
mod peer;
mod requests;
mod resolution;
mod sa;
mod unicast;

use alloc::boxed::Box;

use smoltcp::time::{Duration, Instant};

use self::destinations::Destinations;
use self::group::{Group, Quota};
pub use self::parking::{Datagram, Loss, Recipient};
use self::partition::PartitionEntry;
pub use self::peer::PeerId;
use self::peer::Peers;
pub use self::sa::WINDOW;
pub use self::unicast::can_be_peer;
use super::ids::{PartitionId, StationId};
use super::once::Once;
use super::table::Table;
use super::time::{Jitter, Sweep, Timer, earliest};
use super::transport::{Context, QueueId};
use crate::adapter::{Adapter, Path, QueueConfig};
use crate::dma::pool::{Sending, Slot};
use crate::wire::mad::Status;
use crate::{Config, DropReason, Error, ErrorKind, Gid, LinkAddress, LinkState, MacAddress, Mtu};

/// Groups that every partition joins: broadcast, and all hosts for each IP version.
const PERMANENT_GROUPS: usize = 3;
/// A send queue is locked memory too, so guests get short ones.
const GUEST_SEND_DEPTH: usize = 64;
/// After the adapter has refused a station's queue pair, it is not asked again for this long.
const REOPEN_DELAY: Duration = Duration::from_secs(1);

/// News of a granted broadcast join, which is renewed from time to time.
#[derive(Debug, PartialEq, Eq)]
pub struct Joined {
    pub partition: PartitionId,
    pub came_up: bool,
    /// Whether the link's own MAC has been given another queue pair.
    pub has_new_queue: bool,
}

pub struct Fabric {
    partitions: Box<[PartitionEntry]>,
    destinations: Destinations,
    peers: Peers,
    groups: Table<Group>,
    group_sweep: Sweep,
    /// Whether to leave a group that has lost its listeners.
    leaves_groups: bool,
    /// The join states that are being given up before an exit.
    leaving: Option<u8>,
    listeners: Quota,
    jitter: Jitter,
    /// By the index of a station's id, with the MAC that another driver has for that queue pair.
    station_queues: Box<[Option<(PartitionId, QueueId, MacAddress)>]>,
    next_queue_attempt: Instant,
    /// Rereads the port while something is amiss, since not every change has an event.
    port_timer: Timer,
    /// The link's own MAC.
    mac: MacAddress,
    max_mtu: Mtu,
    lacks_queues: Once,
    is_adapter_full: Once,
    is_peer_table_full: Once,
    /// Why a listener's join was last refused.
    last_refusal: Status,
}

impl Fabric {
    /// One destination for each peer and group, and one a partition for our own port.
    pub fn destination_capacity(config: &Config) -> usize {
        config.max_peers + Self::group_capacity(config) + config.partitions()
    }

    /// Listeners leave an eighth for senders, and so for neighbour discovery.
    fn group_capacity(config: &Config) -> usize {
        config.max_groups + config.max_groups.div_ceil(8) + PERMANENT_GROUPS * config.partitions()
    }

    /// `homes` are the stations of the link's own `mac`, one a partition.
    pub fn new(
        config: &Config,
        mac: MacAddress,
        homes: &[StationId],
        seed: u64,
        now: Instant,
    ) -> Self {
        let tagged = config.vlans.iter().map(|vlan| (Some(vlan.id), Some(vlan.pkey)));
        let partitions = [(None, config.pkey)].into_iter().chain(tagged).zip(homes);
        let capacity = Self::destination_capacity(config);
        Self {
            partitions: partitions
                .map(|((vlan, pkey), &home)| PartitionEntry::new(vlan, pkey, home, config.max_mtu))
                .collect(),
            destinations: Destinations::new(capacity, config, seed, now),
            peers: Peers::new(config.max_peers, seed),
            groups: Table::new(Self::group_capacity(config), seed),
            group_sweep: Sweep::default(),
            leaves_groups: config.leave_groups,
            leaving: None,
            listeners: Quota::new(config.max_groups),
            jitter: Jitter::new(!seed),
            station_queues: alloc::vec![None; config.station_capacity()].into(),
            next_queue_attempt: now,
            port_timer: Timer::default(),
            mac,
            max_mtu: config.max_mtu,
            lacks_queues: Once::default(),
            is_adapter_full: Once::default(),
            is_peer_table_full: Once::default(),
            last_refusal: Status::OK,
        }
    }

    pub fn partitions(&self) -> &[PartitionEntry] {
        &self.partitions
    }

    #[inline(always)]
    pub fn partition(&self, id: PartitionId) -> &PartitionEntry {
        &self.partitions[id.index()]
    }

    #[inline(always)]
    pub fn is_up(&self, id: PartitionId) -> bool {
        self.partition(id).state.is_up()
    }

    /// Up if any partition is. Otherwise the state of the untagged one.
    pub fn state(&self) -> &LinkState {
        let up = self.partitions.iter().find(|partition| partition.state.is_up());
        &up.unwrap_or(&self.partitions[0]).state
    }

    #[inline]
    pub fn has_failed(&self) -> bool {
        matches!(self.partitions[0].state, LinkState::Failed(_))
    }

    /// The partition that carries frames with this tag, if it is up.
    #[inline(always)]
    pub fn partition_for(&self, vlan: Option<u16>) -> Result<PartitionId, DropReason> {
        let id = self.partition_tagged(vlan).ok_or(DropReason::UnmappedVlan)?;
        if self.is_up(id) { Ok(id) } else { Err(DropReason::LinkDown) }
    }

    #[inline(always)]
    pub fn partition_tagged(&self, vlan: Option<u16>) -> Option<PartitionId> {
        let index = self.partitions.iter().position(|partition| partition.vlan == vlan)?;
        Some(PartitionId(index as u8))
    }

    pub fn deadline(&self, now: Instant) -> Option<Instant> {
        let (port, groups) = (self.port_timer.due(), self.group_sweep.timer.due());
        earliest([port, groups, self.destinations.deadline(now)])
    }

    #[inline(always)]
    pub fn queue(&self, station: StationId) -> Option<QueueId> {
        self.station_queues[station.index()].map(|(_, queue, _)| queue)
    }

    /// Whether the adapter has just refused a queue pair, and none has been closed since.
    pub fn lacks_queues(&self, now: Instant) -> bool {
        now < self.next_queue_attempt
    }

    /// Whether the MAC stands for an interface on the fabric: here for a peer, or at another
    /// driver for one of ours. Only a loop brings such a source to the Ethernet side, and making
    /// stations of them would have two drivers fill each other's tables.
    pub fn stands_in(&self, partition: PartitionId, mac: MacAddress) -> bool {
        let mut ours = self.station_queues.iter().flatten();
        self.peers.find(partition, mac).is_some() || ours.any(|&(.., stand_in)| stand_in == mac)
    }

    /// Opens a queue pair for a station that has none.
    #[cold]
    pub fn open_queue(
        &mut self,
        cx: &mut Context<impl Adapter>,
        station: StationId,
        (partition, mac): (PartitionId, MacAddress),
    ) -> Result<QueueId, DropReason> {
        if self.lacks_queues(cx.now) {
            return Err(DropReason::NoQueue);
        }
        self.try_open_queue(cx, station, (partition, mac)).map_err(|error| {
            // The loss of the adapter has an event, and a message, of its own.
            let is_news = error.kind() != ErrorKind::AdapterGone;
            if is_news && self.lacks_queues.is_first() {
                log::warn!("no queue pair for {mac}: {error}");
            }
            self.next_queue_attempt = cx.now + REOPEN_DELAY;
            DropReason::NoQueue
        })
    }

    fn try_open_queue(
        &mut self,
        cx: &mut Context<impl Adapter>,
        station: StationId,
        (id, mac): (PartitionId, MacAddress),
    ) -> Result<QueueId, Error> {
        let (partition, slots) = (self.partition(id), cx.transport.send_pool().slots());
        let depth = if partition.home == station { slots } else { slots.min(GUEST_SEND_DEPTH) };
        let config = QueueConfig {
            pkey_index: partition.binding.map_or(0, |(index, _)| index),
            qkey: partition.parameters.qkey,
            send_depth: depth as u32,
            max_inline: 0,
            qpn_hint: mac.qpn_hint(),
        };
        let queue = cx.transport.open_queue(&config, Some(station))?;
        let address = LinkAddress::new(cx.transport.qpn(queue), cx.transport.port().gid);
        self.station_queues[station.index()] = Some((id, queue, MacAddress::for_peer(address, 0)));
        Ok(queue)
    }

    fn groups_of(&mut self, partition: PartitionId) -> impl Iterator<Item = &mut Group> {
        self.groups.values_mut().filter(move |group| group.partition == partition)
    }

    pub fn close_queue(&mut self, cx: &mut Context<impl Adapter>, station: StationId) {
        if let Some((partition, queue, _)) = self.station_queues[station.index()].take() {
            if self.partition(partition).home == station {
                self.groups_of(partition).for_each(|group| group.detach(cx));
            }
            cx.transport.disown_queue(queue);
            self.next_queue_attempt = cx.now;
        }
    }

    pub fn peers(&self) -> &Peers {
        &self.peers
    }

    /// One of our own queue pairs. The datagram goes out to the port and back.
    pub fn own_recipient(
        &mut self,
        id: PartitionId,
        own: LinkAddress,
        now: Instant,
    ) -> Option<Recipient> {
        let known = self.destinations.find(id, own.gid);
        let destination = known.or_else(|| self.destinations.acquire(id, own.gid, now))?;
        Some(Recipient { destination, qpn: own.qpn, shortcut: None })
    }

    pub fn broadcast_recipient(&self, partition: PartitionId) -> Result<Recipient, DropReason> {
        self.partition(partition).broadcast.map(Recipient::members_of).ok_or(DropReason::LinkDown)
    }

    /// Stages a datagram, parks it, or frees its slot. The caller counts a drop.
    #[inline(always)]
    pub fn send(
        &mut self,
        cx: &mut Context<impl Adapter>,
        datagram: Datagram,
    ) -> Result<(), DropReason> {
        match datagram.to.shortcut {
            Some(handle) => self.destinations.stage(cx, datagram, handle),
            None => self.destinations.send_or_park(cx, datagram)?,
        }
        Ok(())
    }

    pub fn path_to(&self, partition: PartitionId, gid: Gid) -> Option<Path> {
        self.destinations[self.destinations.find(partition, gid)?].state.path()
    }

    pub fn parked_slots(&self) -> impl ExactSizeIterator<Item = &Slot<Sending>> {
        self.destinations.parked_slots()
    }

    /// The next of the parked packets that have been dropped.
    #[inline]
    pub fn take_loss(&mut self) -> Option<Loss> {
        self.destinations.take_loss()
    }

    /// Checks its own counts, and returns how many holds it has on queue pairs and on handles.
    pub fn audit(&self) -> Result<(usize, usize), &'static str> {
        let queues = self.station_queues.iter().flatten().count() + self.parked_slots().len();
        Ok((queues, self.destinations.audit()?))
    }
}

#[cfg(test)]
mod tests;
