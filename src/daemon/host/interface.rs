//! Reading and changing a network interface's settings, as `ip` would.

use std::io;
use std::net::IpAddr;

use ipnet::IpNet;
use ipoib_netstack::MacAddress;

use super::names::InterfaceName;
use super::netlink::{self, Request, find, terminated, text, u32_at};

// From linux/if_link.h, linux/if_bridge.h, linux/netconf.h and linux/rtnetlink.h.
const IFLA_PROP_LIST: u16 = 52;
const IFLA_ALT_IFNAME: u16 = 53;
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_BRPORT_MULTICAST_ROUTER: u16 = 25;
const MDB_RTR_TYPE_PERM: u8 = 2;
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_FORWARDING: u16 = 2;
const RTM_NEWLINKPROP: u16 = 108;
const RTM_DELLINKPROP: u16 = 109;
const RTEXT_FILTER_SKIP_STATS: u32 = 1 << 3;

const LINK_HEADER_LEN: usize = 16;
const ADDRESS_HEADER_LEN: usize = 8;
const NETCONF_HEADER_LEN: usize = 4;

/// An interface of the calling thread's network namespace. It may be renamed meanwhile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Interface {
    index: u32,
}

/// What the kernel says of an interface.
#[derive(Debug)]
pub struct Description {
    pub interface: Interface,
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

impl Interface {
    pub fn find(name: &InterfaceName) -> io::Result<Option<Description>> {
        let request = Self { index: 0 }.request(libc::RTM_GETLINK, 0);
        describe(request.with(libc::IFLA_IFNAME, &terminated(name.as_str())))
    }

    /// `None` once it has been deleted or moved to another namespace.
    pub fn describe(self) -> io::Result<Option<Description>> {
        describe(self.request(libc::RTM_GETLINK, 0))
    }

    pub fn index(self) -> u32 {
        self.index
    }

    pub fn set_mac(self, mac: MacAddress) -> io::Result<()> {
        self.set(libc::IFLA_ADDRESS, &mac.octets())
    }

    pub fn set_mtu(self, mtu: usize) -> io::Result<()> {
        self.set(libc::IFLA_MTU, &(mtu as u32).to_ne_bytes())
    }

    pub fn set_up(self) -> io::Result<()> {
        let header = self.header(libc::AF_UNSPEC, libc::IFF_UP as u32);
        Request::new(libc::RTM_SETLINK, 0, &header).send()
    }

    /// A snooping bridge sends a group only to ports that have reported it, and IPoIB hosts report
    /// to groups that we may not hear. As a router port we get every group.
    pub fn join_bridge(self, bridge: Self) -> io::Result<()> {
        self.set(libc::IFLA_MASTER, &bridge.index.to_ne_bytes())?;
        Request::new(libc::RTM_SETLINK, 0, &self.header(libc::AF_BRIDGE, 0))
            .with_nested(libc::IFLA_PROTINFO, IFLA_BRPORT_MULTICAST_ROUTER, &[MDB_RTR_TYPE_PERM])
            .send()
    }

    pub fn add_alternative_name(self, name: &str) -> io::Result<()> {
        self.change_alternative_name(RTM_NEWLINKPROP, name)
    }

    pub fn remove_alternative_name(self, name: &str) -> io::Result<()> {
        self.change_alternative_name(RTM_DELLINKPROP, name)
    }

    fn change_alternative_name(self, kind: u16, name: &str) -> io::Result<()> {
        self.request(kind, 0).with_nested(IFLA_PROP_LIST, IFLA_ALT_IFNAME, &terminated(name)).send()
    }

    /// The address is usable at once: IPv6 duplicate detection is skipped.
    pub fn add_address(self, cidr: IpNet) -> io::Result<()> {
        let (address, prefix_len) = (cidr.addr(), cidr.prefix_len());
        let start = |family: libc::c_int, flags: u32, octets: &[u8]| {
            let header = [[family as u8, prefix_len, flags as u8, 0], self.index.to_ne_bytes()];
            let create = libc::NLM_F_CREATE | libc::NLM_F_REPLACE;
            Request::new(libc::RTM_NEWADDR, create, header.as_flattened())
                .with(libc::IFA_LOCAL, octets)
        };
        match address {
            IpAddr::V4(address) if prefix_len <= 30 => {
                let broadcast = address.to_bits() | u32::MAX >> prefix_len;
                start(libc::AF_INET, 0, &address.octets())
                    .with(libc::IFA_BROADCAST, &broadcast.to_be_bytes())
            }
            IpAddr::V4(address) => start(libc::AF_INET, 0, &address.octets()),
            IpAddr::V6(address) => start(libc::AF_INET6, libc::IFA_F_NODAD, &address.octets()),
        }
        .send()
    }

    /// The first `limit` of its addresses.
    pub fn addresses(self, limit: usize) -> io::Result<Vec<AssignedAddress>> {
        let mut addresses = Vec::new();
        Request::new(libc::RTM_GETADDR, libc::NLM_F_DUMP, &[0; ADDRESS_HEADER_LEN]).ask(
            |body| {
                if u32_at(body, 4) == Some(self.index) && addresses.len() < limit {
                    addresses.extend(parse_address(body));
                }
            },
        )?;
        Ok(addresses)
    }

    /// The interface's `forwarding` sysctl. False where IPv6 is disabled.
    pub fn forwards_ipv6(self) -> bool {
        let mut forwards = false;
        let asked = Request::new(libc::RTM_GETNETCONF, 0, &[libc::AF_INET6 as u8])
            .with(NETCONFA_IFINDEX, &self.index.to_ne_bytes())
            .ask(|body| {
                let value =
                    body.get(NETCONF_HEADER_LEN..).and_then(|all| find(all, NETCONFA_FORWARDING));
                forwards = value.and_then(|value| u32_at(value, 0)).is_some_and(|value| value != 0);
            });
        asked.is_ok() && forwards
    }

    fn set(self, attribute: u16, value: &[u8]) -> io::Result<()> {
        self.request(libc::RTM_SETLINK, 0).with(attribute, value).send()
    }

    fn request(self, kind: u16, flags: libc::c_int) -> Request {
        Request::new(kind, flags, &self.header(libc::AF_UNSPEC, 0))
    }

    /// A `struct ifinfomsg` that turns `flags` on.
    fn header(self, family: libc::c_int, flags: u32) -> Vec<u8> {
        let flags = flags.to_ne_bytes();
        [[family as u8, 0, 0, 0], self.index.to_ne_bytes(), flags, flags].concat()
    }
}

fn describe(request: Request) -> io::Result<Option<Description>> {
    let mut description = None;
    let request = request.with(libc::IFLA_EXT_MASK, &RTEXT_FILTER_SKIP_STATS.to_ne_bytes());
    match request.ask(|body| description = parse_link(body)) {
        Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(None),
        result => result.map(|()| description),
    }
}

fn parse_link(body: &[u8]) -> Option<Description> {
    let all = body.get(LINK_HEADER_LEN..)?;
    let info = find(all, libc::IFLA_LINKINFO).unwrap_or_default();
    let kind = find(info, libc::IFLA_INFO_KIND).map(text).unwrap_or_default();
    let data = find(info, libc::IFLA_INFO_DATA).unwrap_or_default();
    let properties = netlink::attributes(find(all, IFLA_PROP_LIST).unwrap_or_default());
    Some(Description {
        interface: Interface { index: u32_at(body, 4)? },
        mac: find(all, libc::IFLA_ADDRESS).and_then(|mac| mac.try_into().ok()).map(MacAddress::new),
        mtu: u32_at(find(all, libc::IFLA_MTU)?, 0)? as usize,
        is_enslaved: find(info, libc::IFLA_INFO_SLAVE_KIND).is_some_and(|kind| text(kind) != "vrf"),
        is_running: u32_at(body, 8).is_some_and(|flags| flags & libc::IFF_RUNNING as u32 != 0),
        is_bridge: kind == "bridge",
        is_persistent_tap: kind == "tun"
            && find(data, IFLA_TUN_TYPE) == Some(&[libc::IFF_TAP as u8])
            && find(data, IFLA_TUN_PERSIST) == Some(&[1]),
        alternative_names: properties
            .filter(|&(kind, _)| kind == IFLA_ALT_IFNAME)
            .map(|(_, name)| text(name))
            .collect(),
    })
}

fn parse_address(body: &[u8]) -> Option<AssignedAddress> {
    let (&[_, prefix_len, flags, ..], all) = body.split_first_chunk::<ADDRESS_HEADER_LEN>()?;
    // With a peer configured, IFA_ADDRESS is the peer's.
    let octets = find(all, libc::IFA_LOCAL).or_else(|| find(all, libc::IFA_ADDRESS))?;
    let address = (<[u8; 4]>::try_from(octets).map(IpAddr::from))
        .or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from))
        .ok()?;
    let is_tentative = u32::from(flags) & (libc::IFA_F_TENTATIVE | libc::IFA_F_DADFAILED) != 0;
    Some(AssignedAddress { cidr: IpNet::new(address, prefix_len).ok()?, is_tentative })
}
