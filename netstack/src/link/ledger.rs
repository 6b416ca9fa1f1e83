//! Books traffic and drops to the station and the peer that they belong to.

use super::fabric::{Loss, PeerId};
use super::ids::StationId;
use super::parts::Parts;
use crate::adapter::{Adapter, Received};
use crate::report::Traffic;
use crate::wire::ethernet::EthernetHeader;
use crate::{DropReason, MacAddress};

/// The two ends of a packet. One for a group, or from a stranger, has no peer.
#[derive(Clone, Copy)]
pub struct Parties {
    pub station: StationId,
    pub peer: Option<PeerId>,
}

/// Datagrams that are booked together.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    packets: u64,
    bytes: u64,
}

impl Tally {
    #[inline(always)]
    pub fn one(bytes: usize) -> Self {
        Self { packets: 1, bytes: bytes as u64 }
    }

    #[inline(always)]
    pub fn add(&mut self, bytes: usize) {
        self.packets += 1;
        self.bytes += bytes as u64;
    }
}

impl<A: Adapter> Parts<A> {
    #[inline(always)]
    fn book(&mut self, Parties { station, peer }: Parties, enter: impl Fn(&mut Traffic)) {
        enter(self.hosts.traffic_mut(station));
        if let Some(peer) = peer {
            enter(self.fabric.traffic_mut(peer));
        }
    }

    #[inline(always)]
    pub fn book_sent(&mut self, parties: Parties, tally: Tally) {
        self.book(parties, |traffic| {
            traffic.sent_packets += tally.packets;
            traffic.sent_bytes += tally.bytes;
        });
    }

    #[inline(always)]
    pub fn book_received(&mut self, parties: Parties, tally: Tally) {
        self.book(parties, |traffic| {
            traffic.received_packets += tally.packets;
            traffic.received_bytes += tally.bytes;
        });
    }

    pub fn book_drop(&mut self, parties: Parties, reason: DropReason) {
        self.book(parties, |traffic| {
            traffic.dropped += 1;
            traffic.last_drop = Some(reason);
        });
    }

    pub fn parties_of_datagram(&self, received: &Received) -> Option<Parties> {
        let station = self.cx.transport.station_of(received.queue)?;
        let (partition, _) = self.hosts.identity(station);
        let peer =
            self.fabric.peers().find_sender(partition, received.source_lid, received.source_qpn);
        Some(Parties { station, peer })
    }

    /// A frame whose source has not become a station is booked to nobody.
    #[cold]
    pub fn book_dropped_frame(&mut self, header: &EthernetHeader, reason: DropReason) {
        if let Some(partition) = self.fabric.partition_tagged(header.vlan)
            && let Some(station) = self.hosts.find(partition, header.source)
        {
            let peer = self.fabric.peers().find(partition, header.destination);
            self.book_drop(Parties { station, peer }, reason);
        }
    }

    /// Books the packets that have waited for a path in vain.
    #[inline]
    pub fn book_losses(&mut self) {
        while let Some(Loss { from, partition, to, reason }) = self.fabric.take_loss() {
            if let Some(station) = self.cx.transport.station_of(from) {
                let peer = self.fabric.peers().find(partition, MacAddress::for_peer(to, 0));
                self.book_drop(Parties { station, peer }, reason);
            }
        }
    }
}
