//! What a link does differently when it converts a capture, in which every node is a station.

use super::Link;
use super::partitions::PartitionId;
use super::routes::{Route, RouteId};
use crate::adapter::{Adapter, Management};
use crate::{DropReason, LinkAddress, MacAddress, Qpn};

/// The most MACs that one frame names: two in its header and two in ARP or ND.
const STATIONS_A_FRAME: usize = 4;

impl<A: Adapter + Management> Link<A> {
    /// The MAC that stands for a link address.
    pub(crate) fn mac_of_address(
        &mut self,
        vlan: Option<u16>,
        address: LinkAddress,
    ) -> Result<MacAddress, DropReason> {
        self.mac_for(self.partition_for(vlan)?, address).ok_or(DropReason::BadSource)
    }

    /// The queue pair on which a datagram must arrive to be framed for `mac`.
    pub(crate) fn open_station(
        &mut self,
        vlan: Option<u16>,
        mac: MacAddress,
    ) -> Result<Qpn, DropReason> {
        let partition = self.partition_for(vlan)?;
        if self.config.replaying {
            self.make_room_for_stations();
        }
        let station = self.station_for(partition, mac)?;
        Ok(self.address_of(station)?.qpn)
    }

    /// Removing a station loses nothing, as its QPN follows from its MAC. It happens before a frame
    /// is looked at, so that none goes while the frame uses it.
    pub(super) fn make_room_for_stations(&mut self) {
        let home = self.mac;
        while self.stations.room() < STATIONS_A_FRAME {
            let Some(victim) = self.stations.victim(|station| station.mac != home) else { break };
            self.remove_station(victim);
        }
    }

    /// The way to another station: out to our own port, and back.
    pub(super) fn route_to_station(
        &mut self,
        partition: PartitionId,
        mac: MacAddress,
    ) -> Result<(RouteId, Qpn), DropReason> {
        let station = self.station_for(partition, mac)?;
        let LinkAddress { qpn, gid, .. } = self.address_of(station)?;
        let route = self.routes.find((partition, gid)).or_else(|| {
            // Counted as a peer's, so that it stays.
            self.routes.insert(Route { peers: 1, ..Route::new(partition, gid, self.now) })
        });
        Ok((route.ok_or(DropReason::NoPath)?, qpn))
    }
}
