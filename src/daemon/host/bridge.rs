//! What a Linux bridge knows: the MACs behind its ports, and their VLANs.

use std::collections::BTreeMap;
use std::io;

use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::Guest;
use netlink_packet_core::{Emitable, NLM_F_DUMP, NlasIterator, parse_mac, parse_u16};
use netlink_packet_route::link::{LinkAttribute, LinkExtentMask, LinkHeader};
use netlink_packet_route::neighbour::{NeighbourHeader, NeighbourState};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage};

use super::description::{Description, HostInterface, Kind};
use super::netlink::{Request, find, to_bytes};

const MAX_GUESTS: usize = 8192;
const MAX_GUESTS_OF_A_PORT: usize = 256;

// From linux/if_bridge.h.
const IFLA_BRIDGE_VLAN_INFO: u16 = 2;
const PVID: u16 = 1 << 1;
const UNTAGGED: u16 = 1 << 2;
const RANGE_END: u16 = 1 << 4;

/// The MACs behind these ports, each given with its MTU. Each port is asked by itself and has an
/// equal share, so that one which floods hides no other's, and costs little.
pub fn guests(ports: &[(HostInterface, usize)]) -> io::Result<Vec<Guest>> {
    let share = (MAX_GUESTS / ports.len().max(1)).clamp(1, MAX_GUESTS_OF_A_PORT);
    let mut guests = Vec::new();
    for &(port, mtu) in ports {
        // Without strict checking, the kernel takes the port from a link's header.
        let mut header = LinkHeader::default();
        (header.interface_family, header.index) = (AddressFamily::Bridge, port.index);
        let request = Request::raw(libc::RTM_GETNEIGH, NLM_F_DUMP, &to_bytes(&header));
        let macs = request.sample(share, parse_guest)?;
        guests.extend(macs.into_iter().map(|mac| Guest { mac, port: port.index, mtu }));
    }
    // A MAC has an entry for each of its VLANs.
    guests.sort_by_key(|guest| (guest.mac, guest.mtu));
    guests.dedup_by_key(|guest| guest.mac);
    Ok(guests)
}

/// A permanent entry is an address of the port itself.
fn parse_guest(body: &[u8]) -> Option<MacAddress> {
    let header = NeighbourHeader::parse(body).ok()?;
    let mac = parse_mac(find(body.get(header.buffer_len()..)?, libc::NDA_LLADDR)?).ok()?;
    (header.state != NeighbourState::Permanent).then_some(MacAddress::new(mac))
}

/// The VLANs of each bridge and port, as flags and an id. A range is its first and its last.
#[derive(Default)]
pub struct Vlans(pub(super) BTreeMap<HostInterface, Vec<(u16, u16)>>);

impl Vlans {
    /// Empty unless one of `all` is a bridge that filters by them.
    pub fn read(all: &[Description]) -> io::Result<Self> {
        if !all.iter().any(|it| it.kind == Kind::Bridge { filters_vlans: true }) {
            return Ok(Self::default());
        }
        let mask = LinkAttribute::ExtMask(vec![LinkExtentMask::BrvlanCompressed]);
        let mut message = HostInterface::default().message([mask]);
        message.header.interface_family = AddressFamily::Bridge;
        let request = Request::new(RouteNetlinkMessage::GetLink(message), NLM_F_DUMP);
        Ok(Self(request.ask(all.len(), parse_vlans)?.into_iter().collect()))
    }

    /// The tag with which a frame that `bridge` itself sends leaves by `port`, if it does.
    pub fn egress(
        &self,
        bridge: HostInterface,
        port: HostInterface,
        tag: Option<u16>,
    ) -> Option<Option<u16>> {
        let pvid =
            || self.0.get(&bridge)?.iter().find(|(flags, _)| flags & PVID != 0).map(|it| it.1);
        let id = tag.or_else(pvid)?;
        // They are in order, so the first that is not below the id is it, or ends its range.
        let &(flags, found) = self.0.get(&port)?.iter().find(|&&(_, other)| other >= id)?;
        (found == id || flags & RANGE_END != 0).then_some((flags & UNTAGGED == 0).then_some(id))
    }
}

fn parse_vlans(body: &[u8]) -> Option<(HostInterface, Vec<(u16, u16)>)> {
    let header = LinkHeader::parse(body).ok()?;
    let all = NlasIterator::new(find(body.get(header.buffer_len()..)?, libc::IFLA_AF_SPEC)?);
    let vlans = all.flatten().filter(|it| it.kind() == IFLA_BRIDGE_VLAN_INFO).filter_map(|it| {
        let (flags, id) = it.value().split_at_checked(2)?;
        parse_u16(flags).ok().zip(parse_u16(id).ok())
    });
    // An adapter with a switch of its own adds a second message for its interface, with none.
    let vlans: Vec<_> = vlans.collect();
    (!vlans.is_empty()).then_some((HostInterface { index: header.index }, vlans))
}
