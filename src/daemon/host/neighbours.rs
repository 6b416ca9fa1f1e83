//! The kernel's ARP and ND caches. They say which address a MAC stands for, where the link never
//! knew or has forgotten: on a bond's backup, or after a restart.

use std::collections::BTreeMap;
use std::io;

use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::Neighbour;
use netlink_packet_core::{Emitable, NLM_F_DUMP, parse_ip, parse_mac};
use netlink_packet_route::neighbour::NeighbourHeader;

use super::description::HostInterface;
use super::netlink::{Request, find, to_bytes};

/// Four times what Linux keeps by default, of both IP versions together.
const MAX_NEIGHBOURS: usize = 8192;

/// Those of these interfaces, each given with the tag that its frames have.
pub fn read(tags: &BTreeMap<HostInterface, Option<u16>>) -> io::Result<Vec<Neighbour>> {
    let request =
        Request::raw(libc::RTM_GETNEIGH, NLM_F_DUMP, &to_bytes(&NeighbourHeader::default()));
    let mut neighbours = request.sample(MAX_NEIGHBOURS, |body| {
        let header = NeighbourHeader::parse(body).ok()?;
        let vlan = *tags.get(&HostInterface { index: header.ifindex })?;
        let all = body.get(header.buffer_len()..)?;
        let mac = MacAddress::new(parse_mac(find(all, libc::NDA_LLADDR)?).ok()?);
        let ip = parse_ip(find(all, libc::NDA_DST)?).ok()?;
        mac.is_unicast().then_some(Neighbour { vlan, mac, ip })
    })?;
    neighbours.sort_unstable();
    Ok(neighbours)
}
