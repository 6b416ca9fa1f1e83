//! Ethernet to InfiniBand: converts a packet in its slot, and finds its way.

use core::net::IpAddr;
use core::ops::Range;

use super::Link;
use super::oversize::Offender;
use super::partitions::PartitionId;
use super::queues::QueueId;
use super::routes::{Datagram, HandleId, RouteId};
use super::stations::StationId;
use crate::adapter::{Adapter, Management};
use crate::dma::pool::{Sending, Slot};
use crate::translate::ip::{self, IpPacket, Kind};
use crate::translate::nd::{self, Message};
use crate::translate::{dhcp, icmp};
use crate::wire::arp::{self, Arp};
use crate::wire::datagram::ENCAPSULATION_LEN;
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::{DropReason, LinkAddress, MacAddress, Qpn};

/// What an Ethernet header says, looked up.
pub struct Origin {
    pub partition: PartitionId,
    pub station: StationId,
    pub destination: MacAddress,
    pub ether_type: u16,
    /// Whether the link wrote the packet itself, so that there is nothing to learn from it.
    pub is_made_up: bool,
}

impl Origin {
    pub fn without_padding<'a>(&self, packet: &'a [u8]) -> Result<&'a [u8], DropReason> {
        let len = match self.ether_type {
            ether_type::ARP => Arp::<MacAddress>::LEN,
            ether_type => ip::inspect(ether_type, packet)?.len,
        };
        packet.get(..len).ok_or(DropReason::Truncated)
    }
}

/// An ARP or IP packet in a send slot.
pub struct Packet {
    pub slot: Slot<Sending>,
    pub start: usize,
    pub len: usize,
}

impl Packet {
    #[inline]
    fn bytes(&self) -> Range<usize> {
        self.start..self.start + self.len
    }
}

#[derive(Clone, Copy)]
pub struct Way {
    queue: QueueId,
    route: RouteId,
    remote_qpn: Qpn,
    /// The route's handle, if the route need not be asked.
    shortcut: Option<HandleId>,
}

#[derive(Clone, Copy)]
enum Target {
    Broadcast,
    Group(IpAddr),
    /// The frame's destination MAC.
    Unicast,
}

impl<A: Adapter + Management> Link<A> {
    #[inline(always)]
    pub(super) fn origin_of(&mut self, header: &EthernetHeader) -> Result<Origin, DropReason> {
        let EthernetHeader { destination, source, vlan, ether_type } = *header;
        if !matches!(ether_type, ether_type::IPV4 | ether_type::IPV6 | ether_type::ARP) {
            return Err(DropReason::NotIp);
        }
        let partition = self.partition_for(vlan)?;
        if self.config.replaying {
            self.make_room_for_stations();
        }
        let station = self.station_for(partition, source)?;
        self.stations[station].last_heard = self.now;
        Ok(Origin { partition, station, destination, ether_type, is_made_up: false })
    }

    /// Converts and sends a packet, or frees its slot. The caller counts a drop.
    #[inline(always)]
    pub(super) fn dispatch(&mut self, origin: &Origin, packet: Packet) -> Result<(), DropReason> {
        self.dispatch_leading(origin, packet).map(|_| ())
    }

    /// Also returns the way that it went, for further pieces of the same frame.
    #[inline(always)]
    pub(super) fn dispatch_leading(
        &mut self,
        origin: &Origin,
        mut packet: Packet,
    ) -> Result<Option<Way>, DropReason> {
        if let Some(way) = self.convert_plain(origin, &mut packet) {
            return self.encapsulate(origin, packet, way).map(|()| Some(way));
        }
        match self.convert(origin, &mut packet) {
            Ok(Some(way)) => self.encapsulate(origin, packet, way).map(|()| Some(way)),
            outcome => {
                self.dma.send.release(packet.slot);
                outcome
            }
        }
    }

    #[inline(always)]
    pub(super) fn encapsulate(
        &mut self,
        origin: &Origin,
        packet: Packet,
        way: Way,
    ) -> Result<(), DropReason> {
        let bytes = packet.start - ENCAPSULATION_LEN..packet.start + packet.len;
        let [high, low] = origin.ether_type.to_be_bytes();
        self.dma.send.bytes_mut(&packet.slot)[bytes.start..packet.start]
            .copy_from_slice(&[high, low, 0, 0]);
        let Way { queue, route, remote_qpn, shortcut } = way;
        let datagram = Datagram { slot: packet.slot, bytes, queue, route, remote_qpn };
        let Some(handle) = shortcut else { return self.transmit(datagram) };
        self.stage(datagram, handle);
        Ok(())
    }

    /// Nearly all traffic: TCP or UDP to a peer that the last packet reached. [`Self::convert`]
    /// comes to the same result, slowly.
    #[inline(always)]
    fn convert_plain(&mut self, origin: &Origin, packet: &mut Packet) -> Option<Way> {
        let plain =
            ip::plain(origin.ether_type, &self.dma.send.bytes(&packet.slot)[packet.bytes()])?;
        let station = &self.stations[origin.station];
        let queue = station.queue?;
        if plain.len > self.partition(origin.partition).mtu || station.sources.is_new(plain.source)
        {
            return None;
        }
        let (route, remote_qpn, handle) =
            self.use_shortcut(self.find_peer(origin.partition, origin.destination)?)?;
        packet.len = plain.len;
        Some(Way { queue, route, remote_qpn, shortcut: Some(handle) })
    }

    /// `None` for an answer to the link's own probe, which goes no further.
    #[inline(never)]
    fn convert(&mut self, origin: &Origin, packet: &mut Packet) -> Result<Option<Way>, DropReason> {
        let (target, ip) = if origin.ether_type == ether_type::ARP {
            (self.convert_arp(origin, packet)?, None)
        } else {
            let ip =
                ip::inspect(origin.ether_type, &self.dma.send.bytes(&packet.slot)[packet.bytes()])?;
            packet.len = ip.len;
            (self.convert_ip(origin, packet, &ip)?, Some(ip))
        };
        if packet.len > self.partition(origin.partition).mtu {
            // The sender can do nothing about a message that only our translation made too big.
            if ip.is_some_and(|ip| ip.len == packet.len) {
                self.report_too_big(origin, Offender::InSlot(&packet.slot, packet.bytes()));
            }
            return Err(DropReason::TooBig);
        }
        let queue = self.queue_of(origin.station)?;
        let (route, remote_qpn) = match target {
            Target::Unicast => match self.find_peer(origin.partition, origin.destination) {
                Some(peer) => self.use_peer(peer),
                None if origin.destination == self.driver_mac() => return Ok(None),
                None => self.route_to_stranger(origin, ip.as_ref())?,
            },
            Target::Group(group) => {
                let gid = self.mgid(origin.partition, group);
                (self.group_route(origin.partition, gid)?, Qpn::MULTICAST)
            }
            Target::Broadcast => (
                self.partition(origin.partition).broadcast.ok_or(DropReason::LinkDown)?,
                Qpn::MULTICAST,
            ),
        };
        Ok(Some(Way { queue, route, remote_qpn, shortcut: None }))
    }

    #[cold]
    fn route_to_stranger(
        &mut self,
        origin: &Origin,
        ip: Option<&IpPacket>,
    ) -> Result<(RouteId, Qpn), DropReason> {
        if self.config.replaying {
            return self.route_to_station(origin.partition, origin.destination);
        }
        if self.find_station(origin.partition, origin.destination).is_some() {
            return Err(DropReason::LocalDestination);
        }
        if let Some(ip) = ip {
            self.rediscover(origin.station, origin.destination, ip);
        }
        Err(DropReason::UnknownDestination)
    }

    /// Whether a frame is for a MAC that the link has forgotten, or never knew.
    fn is_lost(&self, origin: &Origin) -> bool {
        let Origin { partition, destination, .. } = *origin;
        !self.config.replaying
            && !destination.is_multicast()
            && destination != self.driver_mac()
            && self.find_peer(partition, destination).is_none()
            && self.find_station(partition, destination).is_none()
    }

    #[inline]
    fn convert_ip(
        &mut self,
        origin: &Origin,
        packet: &mut Packet,
        ip: &IpPacket,
    ) -> Result<Target, DropReason> {
        // The group comes from the IP header, since a multicast MAC keeps too few of its bits.
        let target = match origin.destination.is_multicast() {
            true if ip.destination.is_multicast() => Target::Group(ip.destination),
            true => Target::Broadcast,
            false => Target::Unicast,
        };
        if !origin.is_made_up {
            self.notice_source(origin.station, ip.source);
        }
        let instead = match ip.kind {
            Kind::Plain => None,
            Kind::Discovery => self.convert_discovery(origin, packet, ip)?,
            Kind::Dhcp => self.convert_dhcp(origin, packet)?,
            Kind::Membership => {
                self.snoop(origin.partition, &packet.slot, packet.bytes());
                None
            }
        };
        Ok(instead.unwrap_or(target))
    }

    /// The link address for a MAC that a packet gives as somebody's own, and the station if it is one.
    /// It need not be the frame's source: a bond or a virtual router speaks for other MACs.
    fn claimant(
        &mut self,
        origin: &Origin,
        mac: MacAddress,
    ) -> Result<(LinkAddress, Option<StationId>), DropReason> {
        if let Some(peer) = self.find_peer(origin.partition, mac) {
            return Ok((self.address_of_peer(&self.peers[peer]), None));
        }
        let station = if mac.is_unicast() {
            self.station_for(origin.partition, mac)?
        } else {
            origin.station
        };
        self.stations[station].last_heard = self.now;
        Ok((self.address_of(station)?, Some(station).filter(|_| !origin.is_made_up)))
    }

    /// The link address for a MAC that a packet only mentions.
    fn mentioned(&mut self, partition: PartitionId, mac: MacAddress) -> Option<LinkAddress> {
        if let Some(peer) = self.find_peer(partition, mac) {
            return Some(self.address_of_peer(&self.peers[peer]));
        }
        if mac == MacAddress::BROADCAST {
            let route = self.partition(partition).broadcast?;
            return Some(LinkAddress::new(Qpn::MULTICAST, self.routes[route].gid));
        }
        let station = match self.config.replaying && mac.is_unicast() {
            true => self.station_for(partition, mac).ok(),
            false => self.find_station(partition, mac),
        };
        self.address_of(station?).ok()
    }

    fn convert_arp(&mut self, origin: &Origin, packet: &mut Packet) -> Result<Target, DropReason> {
        let Arp { operation, sender, sender_ip, target, target_ip } =
            Arp::<MacAddress>::parse(&self.dma.send.bytes(&packet.slot)[packet.bytes()])?;
        let (address, station) = self.claimant(origin, sender)?;
        if let Some(station) = station {
            self.learn_address(station, sender_ip.into(), origin.destination);
        }
        let target = match operation {
            arp::REQUEST => None,
            // Linux takes a reply as gratuitous only if these two are equal.
            _ if target == sender => Some(address),
            _ => self.mentioned(origin.partition, target),
        };
        let arp = Arp {
            operation,
            sender: address,
            sender_ip,
            target: target.unwrap_or_default(),
            target_ip,
        };
        packet.len = arp.emit(&mut self.dma.send.bytes_mut(&packet.slot)[packet.start..]);
        let to_all = origin.destination.is_multicast() || self.is_lost(origin);
        Ok(if to_all { Target::Broadcast } else { Target::Unicast })
    }

    /// Returns the target, if it is not the usual one.
    fn convert_discovery(
        &mut self,
        origin: &Origin,
        packet: &mut Packet,
        ip: &IpPacket,
    ) -> Result<Option<Target>, DropReason> {
        let bytes = &self.dma.send.bytes(&packet.slot)[packet.bytes()];
        let (summary, [source, target]) = (nd::summary(bytes)?, nd::ethernet_addresses(bytes)?);
        let is_advertisement = summary.message == Message::NeighborAdvertisement;
        let (own_mac, own_ip) = match summary.target {
            Some(ip) if is_advertisement => (target, ip.into()),
            _ => (source, ip.source),
        };
        let (own_address, station) = self.claimant(origin, own_mac.unwrap_or_default())?;
        if let Some(station) = station {
            if let Some(is_router) = summary.is_router {
                self.stations[station].is_router = is_router;
            }
            self.learn_address(station, own_ip, origin.destination);
        }
        let other_mac = if is_advertisement { source } else { target };
        let other_address = other_mac.and_then(|mac| self.mentioned(origin.partition, mac));
        let buffer = &mut self.dma.send.bytes_mut(&packet.slot)[packet.start..];
        packet.len = nd::to_infiniband(buffer, packet.len, |_, mac| match Some(mac) {
            mac if mac == own_mac => Some(own_address),
            mac => other_address.filter(|_| mac == other_mac),
        })?;

        let Some(sought) =
            summary.target.filter(|_| summary.message == Message::NeighborSolicitation)
        else {
            return Ok(None);
        };
        if ip.source.is_unspecified() {
            // Duplicate address detection: the station must hear a rival, and later be found.
            self.listen_for_solicitations(origin.partition, sought.into());
        }
        Ok(self.is_lost(origin).then(|| Target::Group(icmp::solicited_node(sought).into())))
    }

    /// Returns the target, if it is not the usual one.
    fn convert_dhcp(
        &mut self,
        origin: &Origin,
        packet: &mut Packet,
    ) -> Result<Option<Target>, DropReason> {
        let sender = dhcp::Sender {
            partition: origin.partition.0,
            mac: self.stations[origin.station].mac,
            is_first_station: self.partition(origin.partition).home == origin.station,
            guid: self.port.gid.guid(),
        };
        let buffer = &mut self.dma.send.bytes_mut(&packet.slot)[packet.start..];
        let rewritten = self.dhcp.to_infiniband(buffer, packet.len, &sender)?;
        packet.len = rewritten.len;
        // A server on our side frames its reply to the stand-in for the client's hardware address.
        Ok((rewritten.broadcast || self.is_lost(origin)).then_some(Target::Broadcast))
    }
}
