//! InfiniBand to Ethernet: converts a datagram in its slot, and names its sender and receiver.

use core::net::IpAddr;

use super::Link;
use super::partitions::{Partition, PartitionId};
use crate::adapter::{Adapter, Management, Received};
use crate::dma::engine::{GRH, PACKET, PAYLOAD};
use crate::dma::pool::{Receiving, Slot};
use crate::translate::ip::{self, IpPacket, Kind};
use crate::translate::nd::{self, Message};
use crate::translate::{dhcp, membership};
use crate::wire::arp::{self, Arp};
use crate::wire::datagram::{ENCAPSULATION_LEN, Envelope, GRH_LEN, Grh};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::{array_at, u16_at};
use crate::{DropReason, LinkAddress, MacAddress, Qpn};

/// A datagram on its way to being a frame.
struct Arrival<'a> {
    slot: &'a Slot<Receiving>,
    received: Received,
    grh: Option<Grh>,
    partition: PartitionId,
    header: EthernetHeader,
    /// Of the packet at [`PACKET`].
    len: usize,
}

impl<A: Adapter + Management> Link<A> {
    #[inline(always)]
    pub(super) fn accept(&mut self, slot: Slot<Receiving>, received: Received) {
        self.counters.received_packets += 1;
        self.counters.received_bytes += u64::from(received.len) - GRH_LEN as u64;
        if let Some((header, len)) = self.convert_plain_datagram(&slot, received) {
            return self.deliver(slot, &header, len);
        }
        match self.convert_datagram(&slot, received) {
            Ok((header, len)) => self.deliver(slot, &header, len),
            Err(reason) => {
                self.counters.count_drop(reason);
                self.dma.receive.release(slot);
            }
        }
    }

    /// Nearly all traffic: unicast TCP or UDP from another port. [`Self::convert_datagram`] comes
    /// to the same result, slowly.
    #[inline(always)]
    fn convert_plain_datagram(
        &mut self,
        slot: &Slot<Receiving>,
        received: Received,
    ) -> Option<(EthernetHeader, usize)> {
        let Received { queue, len, source_lid, source_qpn, has_grh } = received;
        if has_grh || source_lid == self.port.lid || self.observer.is_some() {
            return None;
        }
        let bytes = self.dma.receive.bytes(slot);
        let ether_type = u16_at(bytes, PAYLOAD);
        let len = ip::plain(ether_type, bytes.get(PACKET..GRH + len as usize)?)?.len;
        let (partition, destination) = self.receiver(queue)?;
        let source = self.mac_of_sender(partition, source_lid, source_qpn);
        let Partition { vlan, state, .. } = self.partition(partition);
        state
            .is_up()
            .then_some((EthernetHeader { destination, source, vlan: *vlan, ether_type }, len))
    }

    /// The station that has a queue pair. Traffic for it keeps it from ageing out.
    #[inline(always)]
    fn receiver(&mut self, queue: Qpn) -> Option<(PartitionId, MacAddress)> {
        let station = &mut self.stations[self.queues[self.queues.find(queue)?].station?];
        station.last_heard = self.now;
        Some((station.partition, station.mac))
    }

    #[inline(never)]
    fn convert_datagram(
        &mut self,
        slot: &Slot<Receiving>,
        received: Received,
    ) -> Result<(EthernetHeader, usize), DropReason> {
        let bytes = self.dma.receive.bytes(slot);
        let grh = received.has_grh.then(|| Grh::parse(&array_at(bytes, GRH)));
        let ether_type = u16_at(bytes, PAYLOAD);
        if self.is_echo(&received, grh.as_ref()) {
            return Err(DropReason::OwnEcho);
        }
        let (partition, own_mac) = self.receiver(received.queue).ok_or(DropReason::NoStation)?;
        if self.observer.is_some() {
            self.observe_receive(slot, &received, grh, partition);
        }
        if !self.partition(partition).state.is_up() {
            return Err(DropReason::LinkDown);
        }
        let len = (received.len as usize).checked_sub(GRH_LEN + ENCAPSULATION_LEN);
        let is_multicast = grh.is_some_and(|grh| grh.route.gid.is_multicast());
        let header = EthernetHeader {
            destination: if is_multicast { MacAddress::BROADCAST } else { own_mac },
            source: self.mac_of_sender(partition, received.source_lid, received.source_qpn),
            vlan: self.partition(partition).vlan,
            ether_type,
        };
        let len = len.ok_or(DropReason::Truncated)?;
        let mut arrival = Arrival { slot, received, grh, partition, header, len };
        match ether_type {
            ether_type::IPV4 | ether_type::IPV6 => self.accept_ip(&mut arrival)?,
            ether_type::ARP => self.accept_arp(&mut arrival)?,
            _ => return Err(DropReason::NotIp),
        }
        Ok((arrival.header, arrival.len))
    }

    /// Any of our queue pairs counts, since a bridge has already flooded a guest's multicast to the
    /// other guests. Another queue pair on our port is a peer like any other.
    #[inline]
    fn is_echo(&self, received: &Received, grh: Option<&Grh>) -> bool {
        received.source_lid == self.port.lid
            && !self.config.replaying
            && grh.is_none_or(|grh| grh.source.guid() == self.port.gid.guid())
            && self.queues.find(received.source_qpn).is_some()
    }

    #[cold]
    fn observe_receive(
        &mut self,
        slot: &Slot<Receiving>,
        received: &Received,
        grh: Option<Grh>,
        partition: PartitionId,
    ) {
        let group = grh.map(|grh| grh.route.gid).filter(|gid| gid.is_multicast());
        let path = group.and_then(|gid| self.routes[self.routes.find((partition, gid))?].path);
        let partition = self.partition(partition);
        let path = path.unwrap_or(partition.parameters.path);
        let envelope = Envelope {
            source_lid: received.source_lid,
            source_qpn: received.source_qpn,
            destination_lid: if group.is_some() { path.lid } else { self.port.lid },
            destination_qpn: if group.is_some() { Qpn::MULTICAST } else { received.queue },
            service_level: path.service_level,
            pkey: partition.pkey(),
            qkey: partition.parameters.qkey,
            grh,
        };
        if let Some(observer) = &mut self.observer {
            observer(
                &envelope,
                &self.dma.receive.bytes(slot)[PAYLOAD..GRH + received.len as usize],
            );
        }
    }

    #[inline]
    fn packet(&self, arrival: &Arrival<'_>) -> &[u8] {
        &self.dma.receive.bytes(arrival.slot)[PACKET..PACKET + arrival.len]
    }

    #[inline]
    fn accept_ip(&mut self, arrival: &mut Arrival<'_>) -> Result<(), DropReason> {
        let ip = ip::inspect(arrival.header.ether_type, self.packet(arrival))?;
        arrival.len = ip.len;
        if let Some(grh) = arrival.grh {
            self.read_grh(arrival, &grh, &ip);
        }
        match ip.kind {
            Kind::Plain => {}
            Kind::Discovery => self.accept_discovery(arrival, &ip)?,
            Kind::Dhcp => {
                let EthernetHeader { source, destination, .. } = arrival.header;
                let station = Some(destination).filter(|mac| !mac.is_multicast());
                let context = dhcp::Arrival { partition: arrival.partition.0, source, station };
                let buffer = &mut self.dma.receive.bytes_mut(arrival.slot)[PACKET..];
                arrival.len = self.dhcp.to_ethernet(buffer, arrival.len, &context)?;
            }
            Kind::Membership if membership::is_suppressing_report(self.packet(arrival)) => {
                self.overhear_report(arrival.partition, ip.destination);
            }
            Kind::Membership => {}
        }
        Ok(())
    }

    fn read_grh(&mut self, arrival: &mut Arrival<'_>, grh: &Grh, ip: &IpPacket) {
        if arrival.header.destination.is_multicast() && ip.destination.is_multicast() {
            arrival.header.destination = MacAddress::for_ip_group(ip.destination);
        }
        let sender = LinkAddress::new(arrival.received.source_qpn, grh.source);
        if let Ok(peer) = self.learn_peer(arrival.partition, sender) {
            self.list_sender(peer, arrival.received.source_lid);
            arrival.header.source = self.peers[peer].mac;
        }
    }

    /// The MAC for a link address that a packet mentions.
    pub(super) fn mac_for(
        &mut self,
        partition: PartitionId,
        address: LinkAddress,
    ) -> Option<MacAddress> {
        if address.gid.is_multicast() {
            return Some(MacAddress::BROADCAST);
        }
        if let Some(mac) = self.own_mac(address) {
            return Some(mac);
        }
        let peer = (address != LinkAddress::default()).then(|| self.learn_peer(partition, address));
        Some(self.peers[peer?.ok()?].mac)
    }

    fn own_mac(&self, address: LinkAddress) -> Option<MacAddress> {
        let is_ours = address.gid == self.port.gid && !self.config.replaying;
        let queue = self.queues.find(address.qpn).filter(|_| is_ours)?;
        Some(self.stations[self.queues[queue].station?].mac)
    }

    /// Learns that `ip` is at `address`, as an ARP or ND packet says, and returns the MAC for it.
    fn accept_claim(
        &mut self,
        arrival: &mut Arrival<'_>,
        address: LinkAddress,
        ip: IpAddr,
    ) -> Result<MacAddress, DropReason> {
        if self.own_mac(address).is_some() {
            return Err(DropReason::BadSource);
        }
        let peer = self.learn_peer(arrival.partition, address)?;
        self.peers[peer].flags = address.flags;
        self.yield_address(arrival.partition, ip);
        // A proxy speaks for others, and its LID says nothing about theirs.
        let Received { source_lid, source_qpn, .. } = arrival.received;
        if address.qpn == source_qpn && arrival.grh.is_none_or(|grh| grh.source == address.gid) {
            self.list_sender(peer, source_lid);
            self.follow_lid(self.peers[peer].route, source_lid);
            arrival.header.source = self.peers[peer].mac;
        }
        Ok(self.peers[peer].mac)
    }

    fn accept_arp(&mut self, arrival: &mut Arrival<'_>) -> Result<(), DropReason> {
        let Arp { operation, sender, sender_ip, target, target_ip } =
            Arp::<LinkAddress>::parse(self.packet(arrival))?;
        let sender = self.accept_claim(arrival, sender, sender_ip.into())?;
        arrival.header.source = sender;
        // A request's target address means nothing, and some senders leave rubbish there.
        let target = (operation != arp::REQUEST).then(|| self.mac_for(arrival.partition, target));
        let target = target.flatten().unwrap_or_default();
        let arp = Arp { operation, sender, sender_ip, target, target_ip };
        arrival.len = arp.emit(&mut self.dma.receive.bytes_mut(arrival.slot)[PACKET..]);
        Ok(())
    }

    fn accept_discovery(
        &mut self,
        arrival: &mut Arrival<'_>,
        ip: &IpPacket,
    ) -> Result<(), DropReason> {
        let packet = self.packet(arrival);
        let (summary, [source, target]) = (nd::summary(packet)?, nd::infiniband_addresses(packet)?);
        let (own, own_ip, other) = match summary.target {
            Some(ip) if summary.message == Message::NeighborAdvertisement => {
                (target, ip.into(), source)
            }
            _ => (source, ip.source, target),
        };
        let own_mac = own.map(|address| self.accept_claim(arrival, address, own_ip)).transpose()?;
        let other_mac = other.and_then(|address| self.mac_for(arrival.partition, address));
        let buffer = &mut self.dma.receive.bytes_mut(arrival.slot)[PACKET..];
        arrival.len = nd::to_ethernet(buffer, arrival.len, |_, address| match Some(address) {
            address if address == own => own_mac,
            address => other_mac.filter(|_| address == other),
        })?;
        Ok(())
    }
}
