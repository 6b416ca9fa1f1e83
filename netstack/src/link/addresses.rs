//! The IP addresses of our stations, remembered so that peers can be told when a station's link
//! address changes.

use core::net::{IpAddr, Ipv4Addr};

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::listeners::QUERIER_V6;
use super::partitions::PartitionId;
use super::stations::StationId;
use super::table::{Cursor, Id, Keyed};
use crate::adapter::{Adapter, Management};
use crate::translate::icmp;
use crate::wire::arp::{self, Arp};
use crate::wire::ethernet::ether_type;
use crate::{MacAddress, SendError};

/// A datagram can be lost, so each announcement or question is repeated.
const REPEATS: u8 = 3;
const INTERVAL: Duration = Duration::from_secs(1);
/// The wait for a slot to write one in.
pub const SLOT_RETRY: Duration = Duration::from_millis(10);

pub struct Address {
    pub partition: PartitionId,
    pub ip: IpAddr,
    pub station: StationId,
    /// Given by the caller, rather than seen in ARP or ND.
    is_configured: bool,
    task: Task,
    repeats: u8,
    due: Instant,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Task {
    None,
    /// Checks that a silent station is there.
    Probe,
    /// Checks that the station still has the address: announcing one that has moved would steal it.
    ProbeThenAnnounce,
    Announce,
}

impl Address {
    fn begin(&mut self, task: Task, now: Instant) {
        (self.task, self.repeats, self.due) = (task, REPEATS, now);
    }
}

impl Keyed for Address {
    type Key = (PartitionId, IpAddr);

    fn key(&self) -> Self::Key {
        (self.partition, self.ip)
    }
}

fn can_be_owned(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && ip != Ipv4Addr::BROADCAST
}

impl<A: Adapter + Management> Link<A> {
    /// Tells the link one of its own untagged IP addresses. It is announced now and whenever the
    /// link comes up, so that peers learn a new queue pair at once. Traffic does not depend on it.
    pub fn add_address(&mut self, ip: IpAddr) {
        let home = self.partitions[0].home;
        if let Some(id) =
            self.remember_address(home, ip).filter(|&id| !self.addresses[id].is_configured)
        {
            self.addresses[id].is_configured = true;
            self.announce_where(|address| address.ip == ip && address.station == home);
            // smoltcp never reports a group that it joined while it had no IPv4 address.
            if self.stack.is_smoltcp {
                self.query_soon();
            }
        }
    }

    /// Undoes [`Link::add_address`].
    pub fn remove_address(&mut self, ip: IpAddr) {
        let home = self.partitions[0].home;
        self.forget_addresses(|address| address.ip == ip && address.station == home);
    }

    /// Says whether the link's own interface forwards IPv6, which its announcements must show.
    pub(crate) fn set_router(&mut self, is_router: bool) {
        self.stations[self.partitions[0].home].is_router = is_router;
    }

    /// One of the link's own, by preference one that the caller gave.
    pub(super) fn own_ipv4_address(&self) -> Option<Ipv4Addr> {
        let home = self.partitions[0].home;
        let own = self.addresses.values().filter(|address| address.station == home);
        let candidates = own.filter_map(|address| match address.ip {
            IpAddr::V4(ip) => Some((address.is_configured, ip)),
            IpAddr::V6(_) => None,
        });
        candidates.max().map(|(_, ip)| ip)
    }

    fn remember_address(&mut self, station: StationId, ip: IpAddr) -> Option<Id<Address>> {
        if self.config.replaying || !can_be_owned(ip) {
            return None;
        }
        let partition = self.stations[station].partition;
        let id = self.addresses.find((partition, ip)).or_else(|| {
            if self.addresses.room() == 0 {
                let victim = self.addresses.victim(|address| !address.is_configured)?;
                self.addresses.remove(victim);
            }
            let (is_configured, task, due) = (false, Task::None, self.now);
            self.addresses.insert(Address {
                partition,
                ip,
                station,
                is_configured,
                task,
                repeats: 0,
                due,
            })
        })?;
        let address = &mut self.addresses[id];
        if address.station != station {
            (address.station, address.is_configured, address.task) = (station, false, Task::None);
        }
        self.listen_for_solicitations(partition, ip);
        Some(id)
    }

    /// A station has used `ip` as its own in ARP or ND, in a frame for `to`.
    pub(super) fn learn_address(&mut self, station: StationId, ip: IpAddr, to: MacAddress) {
        let Some(id) = self.remember_address(station, ip) else { return };
        let is_news = to == self.driver_mac() && self.stations[station].sources.confirm(ip);
        let address = &mut self.addresses[id];
        if is_news || address.task == Task::ProbeThenAnnounce {
            address.begin(Task::Announce, self.now);
            self.timers.addresses.no_later_than(self.now);
        } else if address.task == Task::Probe {
            address.task = Task::None;
        }
    }

    /// Whether `ip` could be the station's, and is not one that the caller has had announced.
    pub(super) fn needs_introduction(&self, station: StationId, ip: IpAddr) -> bool {
        let known = self.addresses.find((self.stations[station].partition, ip));
        !self.config.replaying
            && can_be_owned(ip)
            && known.is_none_or(|id| !self.addresses[id].is_configured)
    }

    /// A peer has used `ip` as its own.
    pub(super) fn yield_address(&mut self, partition: PartitionId, ip: IpAddr) {
        if let Some(id) =
            self.addresses.find((partition, ip)).filter(|&id| !self.addresses[id].is_configured)
        {
            self.addresses.remove(id);
        }
    }

    pub(super) fn forget_addresses(&mut self, unwanted: impl Fn(&Address) -> bool) {
        let mut addresses = Cursor::default();
        while let Some(id) = addresses.next(&self.addresses, &unwanted) {
            self.addresses.remove(id);
        }
    }

    pub(super) fn announce_where(&mut self, wanted: impl Fn(&Address) -> bool) {
        for address in self.addresses.values_mut().filter(|address| wanted(address)) {
            let task = if address.is_configured { Task::Announce } else { Task::ProbeThenAnnounce };
            address.begin(task, self.now);
            self.timers.addresses.no_later_than(self.now);
        }
    }

    pub(super) fn probe_station(&mut self, station: StationId) {
        let is_free =
            |address: &&mut Address| address.station == station && address.task == Task::None;
        for address in self.addresses.values_mut().filter(is_free) {
            address.begin(Task::Probe, self.now);
            self.timers.addresses.no_later_than(self.now);
        }
        // One whose addresses are not known may still answer this.
        self.query_soon();
    }

    pub(super) fn tend_addresses(&mut self) {
        let mut addresses = Cursor::default();
        while let Some(id) = addresses.next(&self.addresses, |address| address.task != Task::None) {
            let Address { partition, ip, station, task, repeats, due, .. } = self.addresses[id];
            // Coming up starts the task anew.
            if repeats == 0 || !self.partition(partition).state.is_up() {
                self.addresses[id].task = Task::None;
                continue;
            }
            if due <= self.now {
                let is_sent = match task {
                    Task::Announce => self.announce(station, ip),
                    _ => self.ask_station(station, ip),
                };
                let address = &mut self.addresses[id];
                address.repeats -= u8::from(is_sent);
                address.due = self.now + if is_sent { INTERVAL } else { SLOT_RETRY };
            }
            self.timers.addresses.no_later_than(self.addresses[id].due);
        }
    }

    /// A gratuitous ARP or an unsolicited advertisement. Returns false if there was no slot.
    fn announce(&mut self, station: StationId, ip: IpAddr) -> bool {
        let (mac, is_router) = (self.stations[station].mac, self.stations[station].is_router);
        let result = match ip {
            IpAddr::V4(ip) => {
                self.originate(station, ether_type::ARP, |out| request(mac, ip, ip).emit(out))
            }
            IpAddr::V6(ip) => self.originate(station, ether_type::IPV6, |out| {
                icmp::unsolicited_advertisement(out, ip, mac, is_router)
            }),
        };
        result != Err(SendError::Busy)
    }

    /// Asks the Ethernet side who has `ip`. Returns false if there was no slot.
    pub(super) fn ask_station(&mut self, station: StationId, ip: IpAddr) -> bool {
        let (from, to) = (self.driver_mac(), self.stations[station].mac);
        let partition = self.stations[station].partition;
        match ip {
            // With no sender address, it needs none on the station's network and fills no cache.
            IpAddr::V4(ip) => self.notify(partition, to, ether_type::ARP, |out| {
                request(from, Ipv4Addr::UNSPECIFIED, ip).emit(out)
            }),
            IpAddr::V6(ip) => self.notify(partition, to, ether_type::IPV6, |out| {
                icmp::neighbor_solicitation(out, QUERIER_V6, ip, ip, from)
            }),
        }
    }
}

pub fn request(sender: MacAddress, sender_ip: Ipv4Addr, target_ip: Ipv4Addr) -> Arp<MacAddress> {
    Arp { operation: arp::REQUEST, sender, sender_ip, target: MacAddress::default(), target_ip }
}
