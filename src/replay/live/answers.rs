//! Which of the frames that arrive are answers to the capture, and of what kind.

use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::translate::ip::{self, Kind};
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::ip::{Layout, UDP_HEADER_LEN, protocol};

use super::cast::{Cast, is_station};

pub(super) const KINDS: [&str; 8] =
    ["arp", "nd", "dhcp", "icmp", "tcp", "udp", "fragment", "other"];

/// In a BOOTP message (RFC 951 §3).
const BOOT_REPLY: u8 = 2;
const CLIENT_ADDRESS: usize = 28;

/// `None` for what is not meant for a recorded sender.
pub(super) fn kind_of(header: &EthernetHeader, packet: &[u8], cast: &Cast) -> Option<&'static str> {
    let is_ours = is_station(header.destination);
    if header.ether_type == ether_type::ARP {
        return is_ours.then_some("arp");
    }
    let layout = Layout::parse(packet).ok()?;
    let kind = match (ip::inspect(header.ether_type, packet).ok()?.kind, layout.protocol) {
        // A client that has no address yet is answered by broadcast.
        (Kind::Dhcp, _) => {
            let client = client_of_reply(layout.payload(packet));
            return (is_ours || client.is_some_and(|mac| cast.is_recorded(mac))).then_some("dhcp");
        }
        (Kind::Discovery, _) => "nd",
        (_, protocol::ICMP | protocol::ICMPV6) => "icmp",
        (_, protocol::TCP) => "tcp",
        (_, protocol::UDP) => "udp",
        (_, protocol::FRAGMENT) => "fragment",
        _ => "other",
    };
    is_ours.then_some(kind)
}

fn client_of_reply(udp: &[u8]) -> Option<MacAddress> {
    let message = udp.get(UDP_HEADER_LEN..).filter(|it| it.starts_with(&[BOOT_REPLY]))?;
    message.get(CLIENT_ADDRESS..)?.first_chunk().copied().map(MacAddress::new)
}
