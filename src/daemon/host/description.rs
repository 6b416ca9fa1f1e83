//! What the kernel says of one interface.

use ipoib_netstack::{Guid, LinkAddress, MacAddress};
use netlink_packet_core::{Emitable, NlasIterator, Parseable, parse_mac, parse_u16, parse_u32};
use netlink_packet_route::link::{LinkFlags, LinkHeader, Prop};
use serde::{Deserialize, Serialize};

use super::netlink::find;

// From linux/if_link.h and linux/if_bridge.h.
const IFLA_PROP_LIST: u16 = 52;
const IFLA_TUN_TYPE: u16 = 3;
const IFLA_TUN_PERSIST: u16 = 6;
const IFLA_TUN_NUM_QUEUES: u16 = 8;
const IFLA_TUN_NUM_DISABLED_QUEUES: u16 = 9;
const IFLA_VLAN_ID: u16 = 1;
const IFLA_VLAN_PROTOCOL: u16 = 5;
const IFLA_BR_VLAN_FILTERING: u16 = 7;
const IFLA_BRPORT_STATE: u16 = 1;
const BR_STATE_FORWARDING: u8 = 3;
// From linux/if_link.h, linux/ip.h and linux/ipv6.h.
pub(super) const IFLA_INET_CONF: u16 = 1;
const IFLA_INET6_CONF: u16 = 2;
pub(super) const IPV4_DEVCONF_PROMOTE_SECONDARIES: u16 = 20;
const DEVCONF_DISABLE_IPV6: u16 = 26;

/// An interface of the calling thread's network namespace. It may be renamed meanwhile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct HostInterface {
    pub(super) index: u32,
}

#[derive(Clone, Debug, Default)]
pub struct Description {
    pub interface: HostInterface,
    pub name: String,
    pub mac: Option<MacAddress>,
    /// If it is an interface of Linux's own IPoIB driver.
    pub port_guid: Option<Guid>,
    pub mtu: usize,
    /// As `ip link set` leaves it.
    pub is_up: bool,
    pub has_carrier: bool,
    /// The carrier as it was last set, which shows only while the interface is up.
    pub is_carrier_on: bool,
    /// Whether the kernel has acted on its carrier. Until then it drops what is sent there.
    pub is_running: bool,
    pub kind: Kind,
    /// How many queues are open, if it is a TAP that can have several.
    pub tap_queues: Option<u32>,
    pub master: Option<HostInterface>,
    /// The master that takes its frames, which a VRF does not.
    pub port: Option<(HostInterface, PortOf)>,
    pub alternative_names: Vec<String>,
    pub has_ipv6: bool,
    /// The sysctl `promote_secondaries`.
    pub promotes_secondaries: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    PersistentTap,
    Bridge {
        filters_vlans: bool,
    },
    /// A VLAN device, a macvlan or the like, whose parent is in this namespace.
    Child {
        parent: HostInterface,
        vlan: Option<u16>,
    },
    #[default]
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PortOf {
    Bridge {
        is_forwarding: bool,
    },
    /// Or of a team.
    Bond,
    /// Open vSwitch, for one, whose rules we cannot see.
    Other,
}

impl Description {
    /// From the body of an `RTM_NEWLINK`.
    pub(super) fn parse(body: &[u8]) -> Option<Self> {
        let header = LinkHeader::parse(body).ok()?;
        let all = body.get(header.buffer_len()..)?;
        let info = find(all, libc::IFLA_LINKINFO).unwrap_or_default();
        let properties = NlasIterator::new(find(all, IFLA_PROP_LIST).unwrap_or_default()).flatten();
        let names = properties.filter_map(|property| match Prop::parse(&property) {
            Ok(Prop::AltIfName(name)) => Some(name),
            _ => None,
        });
        let name = String::from_utf8_lossy(find(all, libc::IFLA_IFNAME).unwrap_or_default());
        let address = find(all, libc::IFLA_ADDRESS).unwrap_or_default();
        Some(Self {
            interface: HostInterface { index: header.index },
            name: name.trim_end_matches('\0').into(),
            mac: parse_mac(address).ok().map(MacAddress::new),
            port_guid: address.try_into().ok().map(|it| LinkAddress::from_octets(it).gid.guid()),
            mtu: parse_u32(find(all, libc::IFLA_MTU)?).ok()? as usize,
            is_up: header.flags.contains(LinkFlags::Up),
            has_carrier: header.flags.contains(LinkFlags::LowerUp),
            is_carrier_on: find(all, libc::IFLA_CARRIER) == Some(&[1]),
            is_running: header.flags.contains(LinkFlags::Running),
            kind: kind(all, info).unwrap_or_default(),
            tap_queues: tap_queues(info),
            master: interface(all, libc::IFLA_MASTER),
            port: interface(all, libc::IFLA_MASTER).zip(port_of(info)),
            alternative_names: names.collect(),
            has_ipv6: sysctl(all, libc::AF_INET6, IFLA_INET6_CONF, DEVCONF_DISABLE_IPV6) == Some(0),
            // IPv4 numbers them from 1.
            promotes_secondaries: sysctl(
                all,
                libc::AF_INET,
                IFLA_INET_CONF,
                IPV4_DEVCONF_PROMOTE_SECONDARIES - 1,
            )
            .is_some_and(|it| it != 0),
        })
    }
}

fn interface(all: &[u8], attribute: u16) -> Option<HostInterface> {
    Some(HostInterface { index: parse_u32(find(all, attribute)?).ok()? })
}

/// One entry of the array in which a family tells the interface's sysctls.
fn sysctl(all: &[u8], family: libc::c_int, array: u16, index: u16) -> Option<u32> {
    let array = find(find(find(all, libc::IFLA_AF_SPEC)?, family as u16)?, array)?;
    parse_u32(array.chunks(size_of::<u32>()).nth(index.into())?).ok()
}

fn kind(all: &[u8], info: &[u8]) -> Option<Kind> {
    let data = |attribute| find(find(info, libc::IFLA_INFO_DATA)?, attribute);
    // The index of a parent in another namespace means nothing here.
    let is_here = find(all, libc::IFLA_LINK_NETNSID).is_none();
    let parent = interface(all, libc::IFLA_LINK).filter(|_| is_here);
    Some(match find(info, libc::IFLA_INFO_KIND)? {
        b"tun\0"
            if data(IFLA_TUN_TYPE)? == [libc::IFF_TAP as u8] && data(IFLA_TUN_PERSIST)? == [1] =>
        {
            Kind::PersistentTap
        }
        b"bridge\0" => Kind::Bridge { filters_vlans: data(IFLA_BR_VLAN_FILTERING) == Some(&[1]) },
        b"vlan\0" if data(IFLA_VLAN_PROTOCOL)? == (libc::ETH_P_8021Q as u16).to_be_bytes() => {
            Kind::Child { parent: parent?, vlan: Some(parse_u16(data(IFLA_VLAN_ID)?).ok()?) }
        }
        b"macvlan\0" | b"macvtap\0" | b"ipvlan\0" | b"ipvtap\0" => {
            Kind::Child { parent: parent?, vlan: None }
        }
        _ => Kind::Other,
    })
}

fn tap_queues(info: &[u8]) -> Option<u32> {
    let data = find(info, libc::IFLA_INFO_DATA)
        .filter(|_| find(info, libc::IFLA_INFO_KIND) == Some(b"tun\0"))?;
    let count = |attribute| parse_u32(find(data, attribute)?).ok();
    count(IFLA_TUN_NUM_QUEUES)?.checked_add(count(IFLA_TUN_NUM_DISABLED_QUEUES)?)
}

fn port_of(info: &[u8]) -> Option<PortOf> {
    let state = || find(find(info, libc::IFLA_INFO_SLAVE_DATA)?, IFLA_BRPORT_STATE);
    match find(info, libc::IFLA_INFO_SLAVE_KIND)? {
        b"vrf\0" => None,
        b"bridge\0" => Some(PortOf::Bridge {
            is_forwarding: state().is_none_or(|state| state == [BR_STATE_FORWARDING]),
        }),
        b"bond\0" | b"team\0" => Some(PortOf::Bond),
        _ => Some(PortOf::Other),
    }
}

#[cfg(test)]
mod tests {
    use netlink_packet_route::link::LinkMessage;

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

        let link = Description::parse(&body).unwrap();
        assert_eq!((link.interface.index, link.mtu), (7, 2044));
        assert!(
            link.kind == Kind::Bridge { filters_vlans: false }
                && link.is_running
                && link.port.is_none()
        );
        assert_eq!(link.alternative_names, ["other"]);
    }

    #[test]
    fn a_vlan_device_has_a_tag_and_a_parent_unless_that_is_in_another_namespace() {
        // `ip link add link ib0 name storage type vlan id 10`, where ib0 has the index 3.
        let parse = |protocol: u16, more: &[u8]| {
            let data = [attribute(5, &protocol.to_be_bytes()), attribute(1, &10_u16.to_ne_bytes())];
            let info = [attribute(1, b"vlan\0"), attribute(2, &data.concat())].concat();
            let [mtu, parent] =
                [(4, 2044_u32), (5, 3)].map(|it| attribute(it.0, &it.1.to_ne_bytes()));
            let body = [&[0; 16][..], &mtu, &parent, &attribute(18, &info), more].concat();
            Description::parse(&body).unwrap().kind
        };
        let parent = HostInterface { index: 3 };
        assert_eq!(parse(0x8100, &[]), Kind::Child { parent, vlan: Some(10) });
        assert_eq!(parse(0x88a8, &[]), Kind::Other);
        assert_eq!(parse(0x8100, &attribute(37, &[0; 4])), Kind::Other);
    }
}
