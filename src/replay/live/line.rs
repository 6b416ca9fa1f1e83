//! One recorded frame: whom it is from and for, and how it is changed to be played.

use std::net::IpAddr;
use std::time::Duration;

use etherparse::EtherType;
use ipoib_netstack::internal::translate::ip::{self, Kind};
use ipoib_netstack::internal::translate::{checksum, nd};
use ipoib_netstack::internal::wire::arp::{self, Arp};
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::ip::{Layout, UDP_CHECKSUM, protocol};
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::internal::{can_be_owned, group_mac};
use ipoib_netstack::{DropReason, MacAddress};

use crate::capture::frame::Bare;
use crate::capture::u16_at;
use crate::replay::Delivered;
use crate::replay::addresses::PacketAddresses;

const TCP_CHECKSUM: usize = 16;

pub(super) struct Line {
    pub time: Duration,
    pub bytes: Vec<u8>,
    /// How many records it came from.
    pub records: u64,
    /// As it was recorded.
    pub header: EthernetHeader,
    header_len: usize,
    /// Its source address, unless that is 0.0.0.0 or the like.
    pub source: Option<IpAddr>,
    /// What it claims in ARP or ND.
    pub claim: Option<IpAddr>,
    pub audience: Audience,
    /// Whether it is the first of a further pass through the capture.
    pub begins_pass: bool,
}

#[derive(Clone, Copy)]
pub(super) enum Audience {
    One(IpAddr),
    /// By a group's MAC, or the broadcast one.
    Many(MacAddress),
}

impl Line {
    pub fn new(Delivered { time, bytes }: Delivered, records: u64) -> Result<Self, DropReason> {
        let (header, header_len) = EthernetHeader::parse(&bytes)?;
        let mut bare = Bare::new(EtherType(header.ether_type), &bytes[header_len..]);
        bare.is_broadcast = header.destination.is_multicast();
        let addresses = PacketAddresses::<MacAddress>::of(&bare)?;
        if header.source.is_multicast() {
            return Err(DropReason::BadSource);
        }
        let audience = match addresses.destination {
            Some(ip) => Audience::One(ip),
            None => Audience::Many(addresses.group.map_or(MacAddress::BROADCAST, group_mac)),
        };
        let source = Some(addresses.source).filter(|&ip| can_be_owned(ip));
        let claim = addresses.sender.map(|(ip, _)| ip).filter(|&ip| can_be_owned(ip));
        Ok(Self {
            time,
            bytes,
            records,
            header,
            header_len,
            source,
            claim,
            audience,
            begins_pass: false,
        })
    }

    /// The addresses in whose names it speaks.
    pub fn speakers(&self) -> impl Iterator<Item = IpAddr> + use<> {
        self.source.into_iter().chain(self.claim)
    }

    /// Puts the live MACs in place of the recorded ones, in ARP and ND too.
    pub fn readdress(&mut self, source: MacAddress, destination: MacAddress) {
        let (header, packet) = self.bytes.split_at_mut(self.header_len);
        header[..12].copy_from_slice([destination.octets(), source.octets()].as_flattened());
        let kind = ip::inspect(self.header.ether_type, packet).map(|ip| ip.kind);
        // The link drops, and so counts, a message that does not parse.
        if self.header.ether_type == ether_type::ARP
            && let Ok(arp) = Arp::<MacAddress>::parse(packet)
        {
            let target = match arp.operation {
                arp::REQUEST => arp.target,
                _ if destination.is_multicast() => source,
                _ => destination,
            };
            Arp { sender: source, target, ..arp }.emit(packet);
        } else if kind == Ok(Kind::Discovery) {
            let is_redirect =
                nd::summary(packet).is_ok_and(|it| it.message == nd::Message::Redirect);
            // A Redirect's target is a third party, whom its receiver can look up for itself.
            let own =
                |role, _: MacAddress| (role == nd::Role::Source || !is_redirect).then_some(source);
            let _ = nd::readdress(packet, own);
        }
    }

    /// What its sender's adapter had yet to do when it was recorded: cut TCP to the `mtu`, or
    /// finish a checksum that holds only the pseudo-header's sum. Other wrong checksums stay wrong.
    pub fn offload(&self, mtu: usize) -> Offload {
        let packet = &self.bytes[self.header_len..];
        let is_ip = self.header.ether_type != ether_type::ARP;
        let Some(layout) = Layout::parse(packet).ok().filter(|_| is_ip) else {
            return Offload::default();
        };
        let (payload, to) = (layout.payload(packet), layout.final_destination(packet));
        let offset = match layout.protocol {
            protocol::TCP if layout.len > mtu => {
                let gso_type = if to.is_ipv4() { Offload::GSO_TCPV4 } else { Offload::GSO_TCPV6 };
                return Offload { gso_type, gso_size: u16::MAX, ..Offload::default() };
            }
            protocol::TCP => TCP_CHECKSUM,
            protocol::UDP => UDP_CHECKSUM,
            _ => return Offload::default(),
        };
        let unfinished = checksum::pseudo_header(layout.source, to, layout.protocol, payload.len());
        // Padding would be summed too.
        let is_unfinished = u16_at(payload, offset) == Ok(unfinished) && layout.len == packet.len();
        Offload {
            flags: if is_unfinished { Offload::NEEDS_CSUM } else { 0 },
            csum_start: (self.header_len + layout.transport) as u16,
            csum_offset: offset as u16,
            ..Offload::default()
        }
    }
}
