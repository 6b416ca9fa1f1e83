//! Sends a capture's frames through the link.

use std::net::IpAddr;

use etherparse::EtherType;
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{LinkExt, group_mac, peer_mac};
use ipoib_netstack::{DropReason, MacAddress, SendError};

use super::addresses::PacketAddresses;
use super::nodes::stand_in_for;
use super::offline_link::OfflineLink;
use super::output::Output;
use super::recent::{Recent, is_full, recent};
use crate::capture::frame::{Bare, Frame};
use crate::capture::{Record, Skip, u16_at};

/// Makes whole frames of records.
pub(super) struct Framer {
    /// The MACs learnt from records that have no Ethernet header, to make headers for later ones.
    neighbours: Recent<IpAddr, MacAddress>,
    /// Room to put a header before such a record.
    scratch: Vec<u8>,
}

impl Framer {
    pub fn new() -> Self {
        Self { neighbours: recent(), scratch: Vec::new() }
    }

    pub fn is_full(&self) -> bool {
        is_full(&self.neighbours)
    }

    #[inline]
    pub fn complete<'a>(&'a mut self, record: &Record, frame: Frame<'a>) -> Result<&'a [u8], Skip> {
        let frame = match frame {
            // Linux's loopback interface has no addresses.
            Frame::Ethernet(frame) if frame.starts_with(&[0; 12]) => {
                self.add_header(Bare::new(EtherType(u16_at(frame, 12)?), &frame[14..]))?
            }
            Frame::Ethernet(frame) => frame,
            Frame::BareEthernet(bare) => self.add_header(bare)?,
            _ => return Err(Skip::OtherDirection),
        };
        if record.is_cut && states_no_length(frame) { Err(Skip::TRUNCATED) } else { Ok(frame) }
    }

    fn add_header(&mut self, bare: Bare) -> Result<&[u8], Skip> {
        let mut inner = bare;
        if bare.ether_type == EtherType::VLAN_TAGGED_FRAME {
            (inner.ether_type, inner.packet) =
                (EtherType(u16_at(bare.packet, 2)?), &bare.packet[4..]);
        }
        let (destination, source) = self.macs(&inner)?;
        self.scratch.clear();
        self.scratch.extend_from_slice([destination.octets(), source.octets()].as_flattened());
        self.scratch.extend_from_slice(&bare.ether_type.0.to_be_bytes());
        self.scratch.extend_from_slice(bare.packet);
        Ok(&self.scratch)
    }

    /// The destination and source MACs for a packet that was recorded without them.
    fn macs(&mut self, bare: &Bare) -> Result<(MacAddress, MacAddress), Skip> {
        let addresses = PacketAddresses::<MacAddress>::of(bare)?;
        let recorded = bare.source.map(|mac| (addresses.source, mac));
        for (ip, mac) in [recorded, addresses.other, addresses.sender].into_iter().flatten() {
            self.neighbours.put(ip, mac);
        }
        let mut find =
            |ip| self.neighbours.get(&ip).copied().unwrap_or_else(|| peer_mac(stand_in_for(ip)));
        let destination = match (addresses.group, addresses.destination) {
            (Some(group), _) => group_mac(group),
            (None, Some(ip)) => find(ip),
            (None, None) => MacAddress::BROADCAST,
        };
        Ok((destination, bare.source.unwrap_or_else(|| find(addresses.source))))
    }
}

#[inline]
pub(super) fn send(offline: &mut OfflineLink, frame: &[u8], out: &mut Output) -> Result<(), Skip> {
    let (written_before, mut next_piece) = (out.summary.written, 0);
    loop {
        let result = offline.link.send_offloaded(frame, &Offload::default(), &mut next_piece);
        let written = out.summary.written;
        offline.take_sent(|envelope, payload| out.sent(envelope, payload));
        match result {
            Err(SendError::Busy) if out.summary.written > written => {}
            Err(SendError::Dropped(reason)) => {
                if reason == DropReason::UnmappedVlan {
                    out.summary.unmapped_vlans.extend(EthernetHeader::parse(frame)?.0.vlan);
                }
                return Err(reason.into());
            }
            Err(_) => return Err(DropReason::NoBuffer.into()),
            // Accepted, yet nothing left: the frame was for the link's own MAC.
            Ok(()) if out.summary.written == written_before => {
                return Err(DropReason::LocalDestination.into());
            }
            Ok(()) => {
                out.summary.converted += 1;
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
