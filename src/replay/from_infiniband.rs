//! Feeds a capture's InfiniBand packets to the link, which delivers them as Ethernet frames.

use etherparse::EtherType;
use ipoib_netstack::internal::translate::nd;
use ipoib_netstack::internal::wire::arp::Arp;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::internal::{REASSEMBLED_MTU, same_interface};
use ipoib_netstack::{DropReason, LinkAddress, PKey};

use super::addresses::PacketAddresses;
use super::nodes::{Ends, Nodes};
use super::offline_link::OfflineLink;
use super::outcome::{Output, Sink};
use crate::capture::frame::Bare;
use crate::capture::infiniband::{Packet, is_management};
use crate::capture::reassembly::Reassembly;
use crate::capture::{Record, Skip};

pub(super) struct FromInfiniband {
    receiver: Receiver,
    reassembly: Reassembly,
    /// Room to put IPoIB's header before a packet that was recorded without it.
    scratch: Vec<u8>,
}

/// Names the two ends of each message, and passes the message through the link.
struct Receiver {
    offline: OfflineLink,
    nodes: Nodes,
    renamed: Vec<u8>,
}

impl FromInfiniband {
    pub fn new(offline: OfflineLink) -> Self {
        let receiver = Receiver { offline, nodes: Nodes::new(), renamed: Vec::new() };
        Self { receiver, reassembly: Reassembly::default(), scratch: Vec::new() }
    }

    #[inline]
    pub fn packet(
        &mut self,
        record: &Record,
        bytes: &[u8],
        out: &mut Output<impl Sink>,
    ) -> Result<(), Skip> {
        let packet = Packet::parse(bytes)?;
        if is_management(&packet.envelope) {
            return Err(Skip::Management);
        }
        let message = self.reassembly.push(&packet, |reason, records| out.skip(reason, records));
        let Some(message) = message else { return Ok(()) };
        match self
            .receiver
            .message(&packet, message.payload, |frame| out.sink.delivered(record.time, frame))
        {
            Ok(()) => {
                out.summary.converted += message.packets;
                out.summary.written += 1;
            }
            Err(reason) => out.skip(reason, message.packets),
        }
        Ok(())
    }

    pub fn bare(
        &mut self,
        record: &Record,
        bare: Bare,
        out: &mut Output<impl Sink>,
    ) -> Result<(), Skip> {
        if ENCAPSULATION_LEN + bare.packet.len() > REASSEMBLED_MTU.bytes() {
            return Err(DropReason::TooBig.into());
        }
        let addresses = PacketAddresses::of(&bare)?;
        let ends = self.receiver.nodes.of_bare(&addresses);
        let [high, low] = bare.ether_type.0.to_be_bytes();
        self.scratch.clear();
        self.scratch.extend_from_slice(&[high, low, 0, 0]);
        self.scratch.extend_from_slice(bare.packet);
        let deliver = |frame: &[u8]| out.sink.delivered(record.time, frame);
        self.receiver.receive(None, &ends, &addresses, &self.scratch, deliver)?;
        out.summary.converted += 1;
        out.summary.written += 1;
        Ok(())
    }

    pub fn finish(&mut self, out: &mut Output<impl Sink>) {
        self.reassembly.finish(|reason, records| out.skip(reason, records));
    }
}

impl Receiver {
    /// Delivers a whole message. `last` is its last packet, whose headers name the two ends.
    #[inline]
    fn message(
        &mut self,
        last: &Packet,
        payload: &[u8],
        deliver: impl FnOnce(&[u8]),
    ) -> Result<(), Skip> {
        // Nothing in the headers marks IPoIB, so other protocols are told by their first bytes.
        let bare = Bare::encapsulated(payload).ok().filter(Bare::is_plausible_ipoib);
        let addresses = PacketAddresses::of(&bare.ok_or(Skip::NOT_IP)?)?;
        let ends = self.nodes.of_packet(last, &addresses);
        self.receive(Some(last.envelope.pkey.as_full_member()), &ends, &addresses, payload, deliver)
    }

    #[inline]
    fn receive(
        &mut self,
        pkey: Option<PKey>,
        ends: &Ends,
        addresses: &PacketAddresses<LinkAddress>,
        payload: &[u8],
        deliver: impl FnOnce(&[u8]),
    ) -> Result<(), Skip> {
        let stated = [addresses.sender, addresses.other];
        if stated.iter().flatten().all(|&(_, at)| same_interface(self.nodes.name_of(at), at)) {
            self.offline.inject(pkey, ends, payload)?;
        } else {
            self.rename(payload)?;
            self.offline.inject(pkey, ends, &self.renamed)?;
        }
        self.offline.receive(deliver)
    }

    /// Copies an ARP or ND payload to `renamed`, with each link address replaced by its node's name.
    fn rename(&mut self, payload: &[u8]) -> Result<(), Skip> {
        let ether_type = Bare::encapsulated(payload)?.ether_type;
        payload.clone_into(&mut self.renamed);
        let packet = &mut self.renamed[ENCAPSULATION_LEN..];
        if ether_type == EtherType::ARP {
            let mut arp = Arp::<LinkAddress>::parse(packet)?;
            arp.sender = self.nodes.name_of(arp.sender);
            arp.target = self.nodes.name_of(arp.target);
            arp.emit(packet);
        } else {
            nd::readdress(packet, |address| self.nodes.name_of(address))?;
        }
        Ok(())
    }
}
