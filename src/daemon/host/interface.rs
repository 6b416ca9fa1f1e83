//! Reading and changing a network interface's settings, as `ip` would.

use std::io;

use ipoib_netstack::MacAddress;
use netlink_packet_core::{DefaultNla, NLA_F_NESTED, NLM_F_DUMP, parse_u32};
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

    pub fn set_up(self, is_up: bool) -> io::Result<()> {
        let mut message = self.message([]);
        message.header.flags.set(LinkFlags::Up, is_up);
        message.header.change_mask = LinkFlags::Up;
        set(message)
    }

    pub fn set_master(self, master: Option<Self>) -> io::Result<()> {
        set(self.message([LinkAttribute::Controller(master.map_or(0, |it| it.index))]))
    }

    /// Also makes it a multicast router port. A snooping bridge sends other ports only the groups
    /// that they have reported, and we may not hear the reports of IPoIB hosts.
    pub fn join_bridge(self, bridge: Self) -> io::Result<()> {
        self.set_master(Some(bridge))?;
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

pub(super) fn set(message: LinkMessage) -> io::Result<()> {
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
