//! Reading and changing a network interface's settings, as `ip` would.

use std::io;

use ipnet::IpNet;
use ipoib_netstack::MacAddress;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, NlasIterator,
    Parseable, parse_ip, parse_mac, parse_u32,
};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage,
};
use netlink_packet_route::link::{
    BridgeMulticastRouterType, InfoBridgePort, LinkAttribute, LinkExtentMask, LinkFlags,
    LinkHeader, LinkMessage, Prop,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::names::InterfaceName;
use super::netlink::{Request, find, to_bytes};

// From linux/if_link.h and linux/netconf.h.
const IFLA_PROP_LIST: u16 = 52;
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_PERSIST: u16 = 6;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;

/// An interface of the calling thread's network namespace. It may be renamed meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostInterface {
    index: u32,
}

/// What the kernel says of an interface.
#[derive(Debug)]
pub struct Description {
    pub interface: HostInterface,
    pub mac: Option<MacAddress>,
    pub mtu: usize,
    /// Whether it is a port of a bridge or the like.
    pub is_enslaved: bool,
    /// Whether the kernel has acted on its carrier. Until then it drops what is sent there.
    pub is_running: bool,
    pub is_bridge: bool,
    pub is_persistent_tap: bool,
    pub alternative_names: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AssignedAddress {
    pub cidr: IpNet,
    /// Duplicate detection has not cleared it yet, or has failed.
    pub is_tentative: bool,
}

impl HostInterface {
    pub fn find(name: &InterfaceName) -> io::Result<Option<Description>> {
        describe(Self { index: 0 }.message([LinkAttribute::IfName(name.to_string())]))
    }

    /// `None` once it has been deleted or moved to another namespace.
    pub fn describe(self) -> io::Result<Option<Description>> {
        describe(self.message([]))
    }

    pub fn index(self) -> u32 {
        self.index
    }

    pub fn set_mac(self, mac: MacAddress) -> io::Result<()> {
        set(self.message([LinkAttribute::Address(mac.octets().into())]))
    }

    pub fn set_mtu(self, mtu: usize) -> io::Result<()> {
        set(self.message([LinkAttribute::Mtu(mtu as u32)]))
    }

    pub fn set_up(self) -> io::Result<()> {
        let mut message = self.message([]);
        (message.header.flags, message.header.change_mask) = (LinkFlags::Up, LinkFlags::Up);
        set(message)
    }

    /// Also makes it a multicast router port. A snooping bridge sends other ports only the groups
    /// that they have reported, and we may not hear the reports of IPoIB hosts.
    pub fn join_bridge(self, bridge: Self) -> io::Result<()> {
        set(self.message([LinkAttribute::Controller(bridge.index)]))?;
        // The crate's `ProtoInfoBridge` lacks this setting.
        let router = InfoBridgePort::MulticastRouter(BridgeMulticastRouterType::Permanent);
        let settings = DefaultNla::new(libc::IFLA_PROTINFO | NLA_F_NESTED, to_bytes(&router));
        let mut message = self.message([LinkAttribute::Other(settings)]);
        message.header.interface_family = AddressFamily::Bridge;
        set(message)
    }

    pub fn add_alternative_name(self, name: &str) -> io::Result<()> {
        Request::new(Message::NewLinkProp(self.naming(name)), 0).send()
    }

    pub fn remove_alternative_name(self, name: &str) -> io::Result<()> {
        Request::new(Message::DelLinkProp(self.naming(name)), 0).send()
    }

    /// The address is usable at once: IPv6 duplicate detection is skipped.
    pub fn add_address(self, cidr: IpNet) -> io::Result<()> {
        let mut message = AddressMessage::default();
        let AddressMessage { header, attributes, .. } = &mut message;
        (header.index, header.prefix_len) = (self.index, cidr.prefix_len());
        attributes.push(AddressAttribute::Local(cidr.addr()));
        if let IpNet::V4(cidr) = cidr {
            header.family = AddressFamily::Inet;
            // A /31 or /32 has no broadcast address (RFC 3021).
            if cidr.prefix_len() <= 30 {
                attributes.push(AddressAttribute::Broadcast(cidr.broadcast()));
            }
        } else {
            (header.family, header.flags) = (AddressFamily::Inet6, AddressHeaderFlags::Nodad);
        }
        Request::new(Message::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE).send()
    }

    /// The first `limit` of its addresses.
    pub fn addresses(self, limit: usize) -> io::Result<Vec<AssignedAddress>> {
        let request = Request::new(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP);
        request.ask(limit, |body| parse_address(body, self.index))
    }

    /// The interface's `forwarding` sysctl. False where IPv6 is disabled.
    pub fn forwards_ipv6(self) -> bool {
        let header = [libc::AF_INET6 as u8, 0, 0, 0];
        let index = to_bytes(&DefaultNla::new(NETCONFA_IFINDEX, self.index.to_ne_bytes().into()));
        let parse =
            |body: &[u8]| parse_u32(find(body.get(header.len()..)?, NETCONFA_FORWARDING)?).ok();
        let request = Request::raw(libc::RTM_GETNETCONF, 0, &[&header, &index[..]].concat());
        request.ask(1, parse).is_ok_and(|values| values.iter().any(|&value| value != 0))
    }

    fn naming(self, name: &str) -> LinkMessage {
        self.message([LinkAttribute::PropList(vec![Prop::AltIfName(name.into())])])
    }

    fn message(self, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
        let mut message = LinkMessage::default();
        (message.header.index, message.attributes) = (self.index, attributes.into());
        message
    }
}

fn set(message: LinkMessage) -> io::Result<()> {
    Request::new(Message::SetLink(message), 0).send()
}

fn describe(mut message: LinkMessage) -> io::Result<Option<Description>> {
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    match Request::new(Message::GetLink(message), 0).ask(1, parse_link) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        result => Ok(result?.pop()),
    }
}

fn parse_link(body: &[u8]) -> Option<Description> {
    let header = LinkHeader::parse(body).ok()?;
    let all = body.get(header.buffer_len()..)?;
    let info = find(all, libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = find(info, libc::IFLA_INFO_KIND).unwrap_or_default();
    let data = find(info, libc::IFLA_INFO_DATA).unwrap_or_default();
    let properties = NlasIterator::new(find(all, IFLA_PROP_LIST).unwrap_or_default()).flatten();
    let names = properties.filter_map(|property| match Prop::parse(&property) {
        Ok(Prop::AltIfName(name)) => Some(name),
        _ => None,
    });
    Some(Description {
        interface: HostInterface { index: header.index },
        mac: find(all, libc::IFLA_ADDRESS).and_then(|mac| parse_mac(mac).ok()).map(MacAddress::new),
        mtu: parse_u32(find(all, libc::IFLA_MTU)?).ok()? as usize,
        is_enslaved: find(info, libc::IFLA_INFO_SLAVE_KIND).is_some_and(|kind| kind != b"vrf\0"),
        is_running: header.flags.contains(LinkFlags::Running),
        is_bridge: kind == b"bridge\0",
        is_persistent_tap: kind == b"tun\0"
            && find(data, IFLA_TUN_TYPE) == Some(&[libc::IFF_TAP as u8])
            && find(data, IFLA_TUN_PERSIST) == Some(&[1]),
        alternative_names: names.collect(),
    })
}

/// `None` for an address of another interface than `index`.
fn parse_address(body: &[u8], index: u32) -> Option<AssignedAddress> {
    let header = AddressHeader::parse(body).ok().filter(|header| header.index == index)?;
    let all = body.get(header.buffer_len()..)?;
    // With a peer configured, IFA_ADDRESS is the peer's.
    let octets = find(all, libc::IFA_LOCAL).or_else(|| find(all, libc::IFA_ADDRESS))?;
    let cidr = IpNet::new(parse_ip(octets).ok()?, header.prefix_len).ok()?;
    let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    Some(AssignedAddress { cidr, is_tentative: header.flags.intersects(unusable) })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A `struct rtattr` and its value, padded.
    fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
        let len = (4 + value.len() as u16).to_ne_bytes();
        let mut bytes = [&len, &kind.to_ne_bytes(), value].concat();
        bytes.resize(bytes.len().next_multiple_of(4), 0);
        bytes
    }

    #[test]
    fn attributes_that_the_crate_cannot_parse_cost_none_of_the_others() {
        // IFLA_BR_FORWARD_DELAY and IFLA_TXQLEN, grown to 64 bits; a name that is not UTF-8.
        let data = attribute(libc::IFLA_INFO_DATA, &attribute(1, &[0; 8]));
        let info = [attribute(libc::IFLA_INFO_KIND, b"bridge\0"), data].concat();
        let names = [attribute(53, b"\xff\0"), attribute(53, b"other\0")].concat();
        let body = [
            [0, 7, libc::IFF_RUNNING, 0].map(i32::to_ne_bytes).concat(),
            attribute(libc::IFLA_TXQLEN, &[0; 8]),
            attribute(libc::IFLA_LINKINFO, &info),
            attribute(IFLA_PROP_LIST | 0x8000, &names),
            attribute(libc::IFLA_MTU, &2044_u32.to_ne_bytes()),
        ]
        .concat();
        assert!(LinkMessage::parse(&body[..]).is_err());

        let link = parse_link(&body).unwrap();
        assert_eq!((link.interface.index(), link.mtu), (7, 2044));
        assert!(link.is_bridge && link.is_running && !link.is_enslaved);
        assert_eq!(link.alternative_names, ["other"]);
    }
}
