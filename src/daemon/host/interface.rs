//! Reading and changing a network interface's settings, as `ip` would.

use std::io;

use ipnet::IpNet;
use ipoib_netstack::MacAddress;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, parse_ip,
    parse_u32,
};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage,
};
use netlink_packet_route::link::{
    BridgeMulticastRouterType, InfoBridgePort, LinkAttribute, LinkExtentMask, LinkFlags,
    LinkMessage, Prop,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::description::{Description, HostInterface};
use super::names::InterfaceName;
use super::netlink::{Request, find, to_bytes};

// From linux/netconf.h.
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;

/// The most interfaces that are read of a namespace.
const MAX_INTERFACES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AssignedAddress {
    pub interface: HostInterface,
    pub cidr: IpNet,
    /// Duplicate detection has not cleared it yet, or has failed.
    pub is_tentative: bool,
}

impl HostInterface {
    pub fn find(name: &InterfaceName) -> io::Result<Option<Description>> {
        describe(Self { index: 0 }.message([LinkAttribute::IfName(name.to_string())]))
    }

    pub fn describe_all() -> io::Result<Vec<Description>> {
        let message = Message::GetLink(without_statistics(LinkMessage::default()));
        Request::new(message, NLM_F_DUMP).ask(MAX_INTERFACES, Description::parse)
    }

    /// `None` once it has been deleted or moved to another namespace.
    pub fn describe(self) -> io::Result<Option<Description>> {
        describe(self.message([]))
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

    /// The first `limit` of the addresses of these interfaces.
    pub fn addresses(of: &[Self], limit: usize) -> io::Result<Vec<AssignedAddress>> {
        let request = Request::new(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP);
        request.ask(limit, |body| parse_address(body).filter(|it| of.contains(&it.interface)))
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

    pub(super) fn message(self, attributes: impl Into<Vec<LinkAttribute>>) -> LinkMessage {
        let mut message = LinkMessage::default();
        (message.header.index, message.attributes) = (self.index, attributes.into());
        message
    }
}

fn set(message: LinkMessage) -> io::Result<()> {
    Request::new(Message::SetLink(message), 0).send()
}

fn without_statistics(mut message: LinkMessage) -> LinkMessage {
    message.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    message
}

fn describe(message: LinkMessage) -> io::Result<Option<Description>> {
    match Request::new(Message::GetLink(without_statistics(message)), 0).ask(1, Description::parse)
    {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        result => Ok(result?.pop()),
    }
}

fn parse_address(body: &[u8]) -> Option<AssignedAddress> {
    let header = AddressHeader::parse(body).ok()?;
    let all = body.get(header.buffer_len()..)?;
    // With a peer configured, IFA_ADDRESS is the peer's.
    let octets = find(all, libc::IFA_LOCAL).or_else(|| find(all, libc::IFA_ADDRESS))?;
    let cidr = IpNet::new(parse_ip(octets).ok()?, header.prefix_len).ok()?;
    let unusable = AddressHeaderFlags::Tentative | AddressHeaderFlags::Dadfailed;
    let interface = HostInterface { index: header.index };
    Some(AssignedAddress { interface, cidr, is_tentative: header.flags.intersects(unusable) })
}
