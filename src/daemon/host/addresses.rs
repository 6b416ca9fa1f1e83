//! An interface's IP addresses, and how the kernel makes its own.

use std::io;
use std::net::Ipv6Addr;

use ipnet::IpNet;
use netlink_packet_core::{
    DefaultNla, Emitable, NLA_F_NESTED, NLM_F_CREATE, NLM_F_DUMP, NLM_F_REPLACE, parse_ip,
};
use netlink_packet_route::address::{
    AddressAttribute, AddressHeader, AddressHeaderFlags, AddressMessage,
};
use netlink_packet_route::link::{
    AfSpecInet, AfSpecInet6, AfSpecUnspec, In6AddrGenMode, LinkAttribute,
};
use netlink_packet_route::{AddressFamily, RouteNetlinkMessage as Message};

use super::description::{HostInterface, IFLA_INET_CONF, IPV4_DEVCONF_PROMOTE_SECONDARIES};
use super::interface::set;
use super::netlink::{Request, find, to_bytes};

/// The most addresses that are read of one interface before it is changed.
const MAX_OWN_ADDRESSES: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AssignedAddress {
    pub interface: HostInterface,
    pub cidr: IpNet,
    /// Duplicate detection has not cleared it yet, or has failed.
    pub is_tentative: bool,
}

impl HostInterface {
    /// The first `limit` of the addresses of these interfaces.
    pub fn addresses(of: &[Self], limit: usize) -> io::Result<Vec<AssignedAddress>> {
        let request = Request::new(Message::GetAddress(AddressMessage::default()), NLM_F_DUMP);
        request.ask(limit, |body| parse_address(body).filter(|it| of.contains(&it.interface)))
    }

    pub fn own_addresses(self) -> io::Result<Vec<IpNet>> {
        Ok(Self::addresses(&[self], MAX_OWN_ADDRESSES)?.iter().map(|it| it.cidr).collect())
    }

    /// The address is usable at once: IPv6 duplicate detection is skipped.
    pub fn add_address(self, cidr: IpNet) -> io::Result<()> {
        let mut message = self.address_message(cidr);
        match cidr {
            // A /31 or /32 has no broadcast address (RFC 3021).
            IpNet::V4(cidr) if cidr.prefix_len() > 30 => {}
            IpNet::V4(cidr) => {
                message.attributes.push(AddressAttribute::Broadcast(cidr.broadcast()));
            }
            IpNet::V6(_) => message.header.flags = AddressHeaderFlags::Nodad,
        }
        Request::new(Message::NewAddress(message), NLM_F_CREATE | NLM_F_REPLACE).send()
    }

    /// As the kernel adds its own: it waits for the carrier, looks for a duplicate, and then asks
    /// for routers.
    pub fn add_link_local(self, cidr: IpNet) -> io::Result<()> {
        let message = Message::NewAddress(self.address_message(cidr));
        Request::new(message, NLM_F_CREATE | NLM_F_REPLACE).send()
    }

    /// Removes only this one. By default the first IPv4 address of a subnet takes the others with it.
    pub fn remove_address(self, cidr: IpNet) -> io::Result<()> {
        let takes_others =
            cidr.addr().is_ipv4() && self.describe()?.is_some_and(|it| !it.promotes_secondaries);
        if takes_others {
            self.set_promotes_secondaries(true)?;
        }
        let mut message = self.address_message(cidr);
        // Without it the prefix length is not compared.
        message.attributes.push(AddressAttribute::Address(cidr.addr()));
        let result = Request::new(Message::DelAddress(message), 0).send();
        if takes_others {
            self.set_promotes_secondaries(false)?;
        }
        match result {
            Err(error) if error.raw_os_error() == Some(libc::EADDRNOTAVAIL) => Ok(()),
            result => result,
        }
    }

    /// Whether the kernel derives a link-local address from the MAC when the interface comes up.
    pub fn set_makes_link_local(self, makes: bool) -> io::Result<()> {
        let mode = if makes { In6AddrGenMode::Eui64 } else { In6AddrGenMode::None };
        self.set_for_family(AfSpecUnspec::Inet6(vec![AfSpecInet6::AddrGenMode(mode)]))
    }

    /// The second half of the addresses that SLAAC makes. With `::` it comes from the MAC.
    pub fn set_token(self, token: Ipv6Addr) -> io::Result<()> {
        self.set_for_family(AfSpecUnspec::Inet6(vec![AfSpecInet6::Token(token)]))
    }

    fn set_promotes_secondaries(self, promotes: bool) -> io::Result<()> {
        // The crate's `DevConfRequest` leaves out a value of zero.
        let value = u32::from(promotes).to_ne_bytes().into();
        let list = to_bytes(&DefaultNla::new(IPV4_DEVCONF_PROMOTE_SECONDARIES, value));
        let settings = DefaultNla::new(IFLA_INET_CONF | NLA_F_NESTED, list);
        self.set_for_family(AfSpecUnspec::Inet(vec![AfSpecInet::Other(settings)]))
    }

    fn set_for_family(self, settings: AfSpecUnspec) -> io::Result<()> {
        set(self.message([LinkAttribute::AfSpecUnspec(vec![settings])]))
    }

    fn address_message(self, cidr: IpNet) -> AddressMessage {
        let mut message = AddressMessage::default();
        let AddressMessage { header, attributes, .. } = &mut message;
        (header.index, header.prefix_len) = (self.index, cidr.prefix_len());
        header.family =
            if cidr.addr().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        attributes.push(AddressAttribute::Local(cidr.addr()));
        message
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
