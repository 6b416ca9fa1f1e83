//! A link that is up on a fabric of its own.
//!
//! The clock stands still once the link is up, so that no timer makes the output depend on the
//! gaps between records.

use ipoib_netstack::internal::wire::datagram::{Envelope, Grh};
use ipoib_netstack::internal::{LinkExt, REASSEMBLED_MTU, check_config};
use ipoib_netstack::{Config, DropReason, Gid, Guid, Lid, Link, PKey, Qpn};
use smoltcp::time::{Duration, Instant};

use super::nodes::Ends;
use super::options::{Options, Side};
use super::tables::{DHCP, GROUPS, STATIONS};
use crate::capture::Skip;
use crate::soft::{Fabric, LocalPort, PortConfig, PortId};
use crate::{Error, ErrorKind};

/// Locally administered, and spells "replay".
const PORT_GUID: Guid = Guid::new(0x0272_6570_6c61_7900);
pub(super) const PORT_GID: Gid = Gid::link_local(PORT_GUID);
const PORT_LID: Lid = Lid::new(2);
/// For InfiniBand input. There an evicted peer or station gets the same MAC when it returns, and
/// making it anew costs less than the cache misses of a large table.
const CACHED_TABLE_LEN: usize = 256;
/// Each record leaves the pools before the next comes, so a few slots do, and stay in the cache.
const SLOTS: usize = 8;
const MAX_STARTUP_POLLS: usize = 10_000;
/// The link ignores a time before its latest, so a poll at this one leaves its clock standing.
const STILL: Instant = Instant::ZERO;

pub(super) struct OfflineLink {
    pub link: Link<LocalPort>,
    fabric: Fabric,
    port: PortId,
    from: Side,
    /// Untagged first.
    partitions: Vec<JoinedPartition>,
    /// The link's `sa_requests` counter when the fabric's groups were last deleted to save memory.
    requests_forgotten: u64,
}

#[derive(Clone, Copy)]
struct JoinedPartition {
    vlan: Option<u16>,
    /// The headers of a packet to its broadcast group, on which injected packets are modelled.
    broadcast: Envelope,
}

impl Options {
    fn config(&self, from: Side) -> Config {
        let mut config = Config::default();
        config.vlans.clone_from(&self.vlans);
        config.client_id = self.client_id;
        config.max_dhcp_transactions = DHCP.limit;
        config.max_mtu = if from == Side::Ethernet { self.mtu } else { REASSEMBLED_MTU };
        (config.send_slots, config.receive_slots) = (SLOTS, SLOTS);
        [config.max_stations, config.max_peers, config.max_groups] = match from {
            Side::Ethernet => [STATIONS.limit, STATIONS.limit, GROUPS.limit],
            Side::Infiniband => [CACHED_TABLE_LEN; 3],
        };
        config
    }

    /// Whether the options agree with each other.
    pub(crate) fn check(&self) -> Result<(), Error> {
        check_config(&self.config(Side::Ethernet))
    }

    /// The P_Key of untagged frames. With InfiniBand input it never shows in the output, so any key
    /// that no VLAN uses will do.
    fn untagged_pkey(&self, from: Side) -> PKey {
        let is_free = |pkey: &PKey| !self.vlans.iter().any(|vlan| vlan.pkey.same_partition(*pkey));
        let spare = (0x8001..=0xffff).rev().map(PKey::new).find(is_free);
        spare.filter(|_| from == Side::Infiniband).unwrap_or(PKey::DEFAULT)
    }
}

impl OfflineLink {
    pub fn new(options: &Options, from: Side) -> Result<Self, Error> {
        let config = options.config(from);
        let tagged = options.vlans.iter().map(|vlan| vlan.pkey.as_full_member());
        let fabric = Fabric::permissive(0);
        let port = fabric.add_port(PortConfig {
            guid: Some(PORT_GUID),
            lid: Some(PORT_LID),
            mtu: config.max_mtu,
            pkeys: [options.untagged_pkey(from)].into_iter().chain(tagged).collect(),
            honours_qpn_hints: true,
            ..PortConfig::default()
        });
        let id = port.id();
        let mut link = Link::for_replay(port, config, fabric.now())?;
        for _ in 0..MAX_STARTUP_POLLS {
            link.poll(fabric.advance(Duration::from_millis(1)));
            if let Some(partitions) = partitions(&link).filter(|_| !fabric.has_work(id)) {
                fabric.hold_sends();
                return Ok(Self {
                    link,
                    fabric,
                    port: id,
                    from,
                    partitions,
                    requests_forgotten: 0,
                });
            }
        }
        let cause = format!("the link for the replay stayed {}", link.state());
        Err(Error::new(ErrorKind::Other, cause, "this is a bug in ipoib; please report it"))
    }

    /// Those of the link's tables that have had to forget something that shows in the output.
    pub fn full_tables(&self) -> impl Iterator<Item = &'static str> {
        let lost_stations =
            self.from == Side::Ethernet && self.link.counters().stations_removed > 0;
        // Each group costs a request, so the fabric forgets groups no later than the link does.
        let lost_groups = self.requests_forgotten > 0;
        let lost_requests = self.link.counters().dhcp_requests_forgotten > 0;
        [(STATIONS, lost_stations), (GROUPS, lost_groups), (DHCP, lost_requests)]
            .into_iter()
            .filter_map(|(table, is_full)| is_full.then_some(table.name))
    }

    /// Polls until the link has sent all that it holds, and shows each datagram to `each`.
    #[inline]
    pub fn take_sent(&mut self, each: impl FnMut(&Envelope, &[u8])) {
        let requests = self.link.counters().sa_requests;
        self.link.poll(STILL);
        if self.link.counters().sa_requests != requests {
            self.finish_requests();
        }
        self.fabric.take_held_sends(each);
    }

    #[cold]
    fn finish_requests(&mut self) {
        while self.fabric.has_work(self.port) {
            self.link.poll(STILL);
        }
        // The fabric would keep every request and every group for ever.
        self.fabric.take_sa_requests();
        let requests = self.link.counters().sa_requests;
        if requests - self.requests_forgotten > GROUPS.limit as u64 {
            self.requests_forgotten = requests;
            for partition in &self.partitions {
                self.fabric.remove_partition(partition.broadcast.pkey);
            }
        }
    }

    /// Hands the port a datagram, and lends `deliver` the frame that the link makes of it. A key
    /// that no tag is mapped to is the untagged partition's.
    ///
    /// The source's name goes into the GRH, from which the link derives its MAC. The destination is
    /// opened as a station of the link, so that the packet has a queue pair to arrive on.
    #[inline]
    pub fn receive(
        &mut self,
        pkey: Option<PKey>,
        ends: &Ends,
        payload: &[u8],
        deliver: impl FnOnce(&[u8]),
    ) -> Result<(), Skip> {
        let tagged = self.partitions[1..].iter().find(|other| Some(other.broadcast.pkey) == pkey);
        let JoinedPartition { vlan, broadcast: mut envelope } =
            *tagged.unwrap_or(&self.partitions[0]);
        let grh = envelope.grh.get_or_insert_default();
        (envelope.source_qpn, grh.source) = (ends.source.qpn, ends.source.gid);
        if let Some(destination) = ends.destination {
            let mac = self.link.mac_of_address(vlan, destination)?;
            envelope.destination_qpn = self.link.open_station(vlan, mac)?;
            (envelope.destination_lid, grh.route.gid) = (PORT_LID, PORT_GID);
        }
        self.fabric.inject(self.port, &envelope, payload);
        self.link.poll_arrivals(STILL)?;
        Ok(self.link.receive(deliver).ok_or(DropReason::ReceiveError)?)
    }
}

/// The link's partitions, or `None` until each has joined its broadcast group.
fn partitions(link: &Link<LocalPort>) -> Option<Vec<JoinedPartition>> {
    let describe = |partition: ipoib_netstack::report::Partition<'_>| {
        let group = partition.broadcast?;
        let mut grh = Grh::default();
        grh.route.gid = group.gid;
        let broadcast = Envelope {
            source_lid: PORT_LID,
            destination_lid: group.lid,
            destination_qpn: Qpn::MULTICAST,
            pkey: partition.pkey,
            qkey: group.qkey,
            grh: Some(grh),
            ..Envelope::default()
        };
        Some(JoinedPartition { vlan: partition.vlan, broadcast })
    };
    link.partitions().map(describe).collect()
}
