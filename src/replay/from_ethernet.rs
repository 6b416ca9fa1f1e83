//! Sends a capture's frames through the link.

use std::net::IpAddr;

use etherparse::EtherType;
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{LinkExt, group_mac, peer_mac};
use ipoib_netstack::{DropReason, MacAddress, SendError};

use super::addresses::PacketAddresses;
use super::engine::{Sink, Tally};
use super::nodes::stand_in_for;
use super::offline_link::OfflineLink;
use super::recent::Recent;
use crate::capture::frame::Bare;
use crate::capture::{Record, Skip, u16_at};

pub(super) struct FromEthernet {
    offline: OfflineLink,
    /// What records without an Ethernet header have shown so far.
    neighbours: Recent<IpAddr, MacAddress>,
    /// Where such a record gets its header.
    scratch: Vec<u8>,
}

impl FromEthernet {
    pub fn new(offline: OfflineLink) -> Self {
        Self { offline, neighbours: Recent::default(), scratch: Vec::new() }
    }

    #[inline]
    pub fn frame(
        &mut self,
        record: &Record<'_>,
        frame: &[u8],
        sink: &mut impl Sink,
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        // Linux's loopback interface has no addresses.
        if let Some((addresses, rest)) = frame.split_first_chunk::<12>()
            && *addresses == [0; 12]
        {
            return self.bare(
                record,
                Bare::new(EtherType(u16_at(rest, 0)?), &rest[2..]),
                sink,
                tally,
            );
        }
        send(&mut self.offline, record, frame, sink, tally)
    }

    pub fn bare(
        &mut self,
        record: &Record<'_>,
        bare: Bare<'_>,
        sink: &mut impl Sink,
        tally: &mut Tally,
    ) -> Result<(), Skip> {
        let mut inner = bare;
        if bare.ether_type == EtherType::VLAN_TAGGED_FRAME {
            (inner.ether_type, inner.packet) =
                (EtherType(u16_at(bare.packet, 2)?), &bare.packet[4..]);
        }
        let (destination, source) = self.macs(&inner)?;
        self.scratch.clear();
        for part in [&destination.octets()[..], &source.octets(), &bare.ether_type.0.to_be_bytes()]
        {
            self.scratch.extend_from_slice(part);
        }
        self.scratch.extend_from_slice(bare.packet);
        send(&mut self.offline, record, &self.scratch, sink, tally)
    }

    /// The destination and the source.
    fn macs(&mut self, bare: &Bare<'_>) -> Result<(MacAddress, MacAddress), Skip> {
        let addresses = PacketAddresses::<MacAddress>::of(bare)?;
        let recorded = bare.source.map(|mac| (addresses.source, mac));
        for (ip, mac) in [recorded, addresses.other, addresses.sender].into_iter().flatten() {
            self.neighbours.insert(ip, mac);
        }
        let mut find = |ip| self.neighbours.get(ip).unwrap_or_else(|| peer_mac(stand_in_for(ip)));
        let destination = match (addresses.group, addresses.destination) {
            (Some(group), _) => group_mac(group),
            (None, Some(ip)) => find(ip),
            (None, None) => MacAddress::BROADCAST,
        };
        Ok((destination, bare.source.unwrap_or_else(|| find(addresses.source))))
    }
}

#[inline]
fn send(
    offline: &mut OfflineLink,
    record: &Record<'_>,
    frame: &[u8],
    sink: &mut impl Sink,
    tally: &mut Tally,
) -> Result<(), Skip> {
    if record.is_cut && states_no_length(frame) {
        return Err(Skip::TRUNCATED);
    }
    let (written_before, mut next_piece) = (tally.written, 0);
    loop {
        let result = offline.link.send_offloaded(frame, &Offload::default(), &mut next_piece);
        let written = tally.written;
        offline.take_sent(|envelope, payload| {
            tally.written += 1;
            sink.sent(record.time, envelope, payload);
        });
        match result {
            Err(SendError::Busy) if tally.written > written => {}
            Err(SendError::Dropped(reason)) => {
                if reason == DropReason::UnmappedVlan {
                    tally.unmapped_vlans.extend(EthernetHeader::parse(frame)?.0.vlan);
                }
                return Err(reason.into());
            }
            Err(_) => return Err(DropReason::NoBuffer.into()),
            // The link takes a frame for its own address as an answer to itself.
            Ok(()) if tally.written == written_before => {
                return Err(DropReason::LocalDestination.into());
            }
            Ok(()) => {
                tally.converted += 1;
                return Ok(());
            }
        }
    }
}

/// Offloaded TCP may leave the IP length at zero, and the link cannot then tell that it is cut.
fn states_no_length(frame: &[u8]) -> bool {
    EthernetHeader::parse(frame).is_ok_and(|(header, len)| match header.ether_type {
        ether_type::IPV4 => u16_at(frame, len + 2) == Ok(0),
        ether_type::IPV6 => u16_at(frame, len + 4) == Ok(0),
        _ => false,
    })
}
