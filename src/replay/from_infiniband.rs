//! Feeds a capture's InfiniBand packets to the link, which delivers them as Ethernet frames.

use etherparse::EtherType;
use ipoib_netstack::internal::translate::nd;
use ipoib_netstack::internal::wire::arp::Arp;
use ipoib_netstack::internal::wire::datagram::ENCAPSULATION_LEN;
use ipoib_netstack::internal::{REASSEMBLED_MTU, same_interface};
use ipoib_netstack::{DropReason, LinkAddress};

use super::addresses::PacketAddresses;
use super::nodes::Nodes;
use super::offline_link::OfflineLink;
use super::output::Output;
use super::tables::ADDRESSES;
use crate::capture::Skip;
use crate::capture::frame::Bare;
use crate::capture::infiniband::{Packet, is_management};
use crate::capture::reassembly::{Message, Reassembly};

pub(super) struct FromInfiniband {
    offline: OfflineLink,
    nodes: Nodes,
    /// Room for a payload that cannot be passed on as it was recorded.
    scratch: Vec<u8>,
}

impl FromInfiniband {
    pub fn new(offline: OfflineLink) -> Self {
        Self { offline, nodes: Nodes::new(), scratch: Vec::new() }
    }

    pub fn full_tables(&self) -> impl Iterator<Item = &'static str> {
        self.offline.full_tables().chain(self.nodes.is_full().then_some(ADDRESSES.name))
    }

    #[inline]
    pub fn packet(
        &mut self,
        bytes: &[u8],
        reassembly: &mut Reassembly,
        out: &mut Output,
    ) -> Result<(), Skip> {
        let packet = Packet::parse(bytes)?;
        if is_management(&packet.envelope) {
            return Err(Skip::Management);
        }
        if let Some(message) = reassembly.push(&packet, |reason, records| out.skip(reason, records))
            && let Err(reason) = self.message(&packet, &message, out)
        {
            out.skip(reason, message.packets);
        }
        Ok(())
    }

    /// Delivers a whole message. `last` is its last packet, whose headers name the two ends.
    #[inline]
    fn message(&mut self, last: &Packet, message: &Message, out: &mut Output) -> Result<(), Skip> {
        let mut payload = message.payload;
        // Nothing in the headers marks IPoIB, so other protocols are told by their first bytes.
        let bare = Bare::encapsulated(payload).ok().filter(Bare::is_plausible_ipoib);
        let bare = bare.ok_or(Skip::NOT_IP)?;
        let addresses = PacketAddresses::of(&bare)?;
        let ends = self.nodes.of_packet(last, &addresses);
        if self.needs_renaming(&addresses) {
            payload.clone_into(&mut self.scratch);
            self.rename(bare.ether_type)?;
            payload = &self.scratch;
        }
        let pkey = Some(last.envelope.pkey.as_full_member());
        self.offline.receive(pkey, &ends, payload, |frame| out.delivered(frame, message.packets))
    }

    pub fn bare(&mut self, bare: Bare, out: &mut Output) -> Result<(), Skip> {
        if ENCAPSULATION_LEN + bare.packet.len() > REASSEMBLED_MTU.bytes() {
            return Err(DropReason::TooBig.into());
        }
        let addresses = PacketAddresses::of(&bare)?;
        let ends = self.nodes.of_bare(&addresses);
        let [high, low] = bare.ether_type.0.to_be_bytes();
        self.scratch.clear();
        self.scratch.extend_from_slice(&[high, low, 0, 0]);
        self.scratch.extend_from_slice(bare.packet);
        if self.needs_renaming(&addresses) {
            self.rename(bare.ether_type)?;
        }
        self.offline.receive(None, &ends, &self.scratch, |frame| out.delivered(frame, 1))
    }

    /// Whether ARP or ND gives the link address of a node that has a stand-in for its name.
    #[inline]
    fn needs_renaming(&mut self, addresses: &PacketAddresses<LinkAddress>) -> bool {
        let stated = [addresses.sender, addresses.other];
        stated.iter().flatten().any(|&(_, at)| !same_interface(self.nodes.name_of(at), at))
    }

    /// Replaces each link address of the ARP or ND payload in `scratch` by its node's name.
    fn rename(&mut self, ether_type: EtherType) -> Result<(), Skip> {
        let packet = &mut self.scratch[ENCAPSULATION_LEN..];
        if ether_type == EtherType::ARP {
            let mut arp = Arp::<LinkAddress>::parse(packet)?;
            arp.sender = self.nodes.name_of(arp.sender);
            arp.target = self.nodes.name_of(arp.target);
            arp.emit(packet);
        } else {
            nd::readdress(packet, |_, address| Some(self.nodes.name_of(address)))?;
        }
        Ok(())
    }
}
