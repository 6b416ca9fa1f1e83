//! Learns which groups the Ethernet side listens to. InfiniBand has no promiscuous multicast, so
//! the link reads IGMP and MLD reports, and acts as the querier that keeps them coming.

use alloc::vec::Vec;
use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use core::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::addresses::SLOT_RETRY;
use super::groups::Listening;
use super::partitions::PartitionId;
use super::table::Cursor;
use crate::adapter::{Adapter, Management};
use crate::dma::pool::{Sending, Slot};
use crate::translate::icmp;
use crate::translate::membership::{self, Change};
use crate::wire::ethernet::ether_type;
use crate::{MacAddress, Mtu};

/// The defaults of RFC 3376 §8: a listener may miss one query.
const QUERY_INTERVAL: Duration = Duration::from_secs(125);
const MEMBERSHIP: Duration = Duration::from_secs(260);
pub const RESPONSE_TIME: Duration = Duration::from_secs(1);
/// After a leave, how long the other listeners have to speak up.
const LAST_CALL: Duration = Duration::from_secs(4);

/// High addresses, so that a real querier wins the election.
pub const QUERIER_V6: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0xfdff, 0xffff, 0xffff, 0xff00);
const QUERIER_V4: Ipv4Addr = Ipv4Addr::new(203, 0, 113, 254);

/// The source and destination of each message in a round. The first two tell a snooping bridge to
/// send us all multicast, whoever wins the election. The rest are queries: an older bridge does the
/// same for a querier, but only if its source is not zero, and a host with reverse-path filtering
/// hears only the one whose source is.
const QUERIES: [(IpAddr, IpAddr); 5] = [
    (IpAddr::V4(QUERIER_V4), IpAddr::V4(membership::ALL_SNOOPERS_V4)),
    (IpAddr::V6(QUERIER_V6), IpAddr::V6(membership::ALL_SNOOPERS_V6)),
    (IpAddr::V4(QUERIER_V4), IpAddr::V4(ALL_HOSTS)),
    (IpAddr::V4(Ipv4Addr::UNSPECIFIED), IpAddr::V4(ALL_HOSTS)),
    (IpAddr::V6(QUERIER_V6), IpAddr::V6(icmp::ALL_NODES)),
];
pub const ALL_HOSTS: Ipv4Addr = Ipv4Addr::new(224, 0, 0, 1);

pub struct Querier {
    /// Starts short and doubles, since the interface often joins a bridge just after it comes up.
    interval: Duration,
    last_round: Option<Instant>,
    /// How far a round has come that ran out of slots.
    sent: usize,
    /// Holds a report while the tables change, which can touch the pool.
    report: Vec<u8>,
}

impl Querier {
    pub fn new(mtu: Mtu) -> Self {
        let report = Vec::with_capacity(mtu.min(Mtu::BYTES_4096).bytes());
        Self { interval: QUERY_INTERVAL, last_round: None, sent: 0, report }
    }
}

/// Interface-local groups never leave their host.
fn reaches_the_link(group: IpAddr) -> bool {
    match group {
        IpAddr::V4(group) => group.is_multicast(),
        IpAddr::V6(group) => group.is_multicast() && group.octets()[1] & 0xf >= 2,
    }
}

impl<A: Adapter + Management> Link<A> {
    /// Asks the Ethernet side for its multicast groups, now and a few times more. Call it when that
    /// side has changed, such as when the interface has joined a bridge.
    pub(crate) fn query_listeners(&mut self) {
        self.querier.interval = RESPONSE_TIME * 2;
        self.query_soon();
    }

    /// At most once a response time, however many reasons there are.
    pub(super) fn query_soon(&mut self) {
        if !self.config.replaying {
            let earliest = self.querier.last_round.map_or(self.now, |last| last + RESPONSE_TIME);
            self.timers.query.no_later_than(earliest.max(self.now));
        }
    }

    /// A partition has come up. Its listeners get time to answer before they expire.
    pub(super) fn find_listeners(&mut self, partition: PartitionId) {
        self.query_listeners();
        let grace = self.now + LAST_CALL * 4;
        for group in self.groups.values_mut().filter(|group| group.partition == partition) {
            if let Listening::Until(until) = &mut group.listening {
                *until = grace.max(*until);
                self.timers.groups.no_later_than(*until);
            }
        }
        self.renew_solicited_groups();
    }

    pub(super) fn send_queries(&mut self) {
        while self.querier.sent < self.partitions.len() * QUERIES.len() {
            let partition = PartitionId((self.querier.sent / QUERIES.len()) as u8);
            let (source, all) = QUERIES[self.querier.sent % QUERIES.len()];
            let ether_type = if source.is_ipv4() { ether_type::IPV4 } else { ether_type::IPV6 };
            let millis = RESPONSE_TIME.total_millis() as u32;
            let query = |out: &mut [u8]| match all {
                IpAddr::V4(membership::ALL_SNOOPERS_V4)
                | IpAddr::V6(membership::ALL_SNOOPERS_V6) => {
                    membership::emit_router_advertisement(out, source)
                }
                _ => membership::emit_query(out, source, None, millis),
            };
            if self.partition(partition).state.is_up()
                && !self.notify(partition, MacAddress::for_ip_group(all), ether_type, query)
            {
                return self.timers.query.no_later_than(self.now + SLOT_RETRY);
            }
            self.querier.sent += 1;
        }
        (self.querier.sent, self.querier.last_round) = (0, Some(self.now));
        self.renew_solicited_groups();
        if self.state().is_up() {
            self.timers.query.no_later_than(self.now + self.querier.interval);
            self.querier.interval = QUERY_INTERVAL.min(self.querier.interval * 2);
        }
    }

    /// Keeps the stations of a stack that sends no MLD reports reachable.
    fn renew_solicited_groups(&mut self) {
        let mut addresses = Cursor::default();
        while let Some(id) = addresses.next(&self.addresses, |address| address.ip.is_ipv6()) {
            self.listen_for_solicitations(self.addresses[id].partition, self.addresses[id].ip);
        }
    }

    pub(super) fn listen_for_solicitations(&mut self, partition: PartitionId, ip: IpAddr) {
        if let IpAddr::V6(ip) = ip {
            self.listen(partition, icmp::solicited_node(ip).into());
        }
    }

    fn listen(&mut self, partition: PartitionId, group: IpAddr) {
        if self.partition(partition).state.is_up() && !self.config.replaying {
            self.listen_until(partition, self.mgid(partition, group), self.now + MEMBERSHIP);
        }
    }

    /// Acts on an IGMP or MLD message from the Ethernet side.
    pub(super) fn snoop(
        &mut self,
        partition: PartitionId,
        slot: &Slot<Sending>,
        packet: Range<usize>,
    ) {
        let mut report = core::mem::take(&mut self.querier.report);
        let packet = &self.dma.send.bytes(slot)[packet];
        report.clear();
        report.extend(packet.iter().take(report.capacity()));
        membership::reports(&report, |group, change| match change {
            _ if !reaches_the_link(group) => {}
            Change::Listen => self.listen(partition, group),
            // smoltcp 0.14 swaps MLD's two kinds of change, so this is its join. A group that it
            // has left expires when the queries go unanswered.
            Change::Leave if self.stack.is_smoltcp && group.is_ipv6() => {
                self.listen(partition, group);
            }
            // Another station, or another IP group with the same MGID, may still want it. A general
            // query finds both.
            Change::Leave => {
                if self.move_expiry(partition, group, |until, now| until.min(now + LAST_CALL)) {
                    self.query_soon();
                }
            }
        });
        self.querier.report = report;
        self.stack.expect_reports(self.now);
    }

    /// An old-style report from the fabric makes our own listeners hold theirs back.
    pub(super) fn overhear_report(&mut self, partition: PartitionId, group: IpAddr) {
        self.move_expiry(partition, group, |_, now| now + MEMBERSHIP);
    }

    /// Returns whether the group has listeners that can expire.
    fn move_expiry(
        &mut self,
        partition: PartitionId,
        group: IpAddr,
        moved: impl Fn(Instant, Instant) -> Instant,
    ) -> bool {
        let id = self.find_group(partition, self.mgid(partition, group));
        let Some(Listening::Until(until)) = id.map(|id| &mut self.groups[id].listening) else {
            return false;
        };
        *until = moved(*until, self.now);
        self.timers.groups.no_later_than(*until);
        true
    }
}
