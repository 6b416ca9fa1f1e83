//! What the `ipoib` crate and the tests need beyond the public API. It may change in any release.

pub use crate::dma::loan::{Pledge, PoolsId};
pub use crate::heritage::Heritage;
pub use crate::link::ext::{Detached, Guest, HostFacts, LinkExt, Neighbour, can_be_owned};
pub use crate::link::side_door::{Burst, Recipients, SideDoor, Sieve, Whereabouts};
pub use crate::link::smoltcp::{frame_of, write_or_revoke};
pub use crate::link::trays::{Lender, ReceiveTray, SendTray, Unwritten};
use crate::{Config, Counters, Error, Guid, LinkAddress, MacAddress, Mtu, PKey};

/// Wire formats.
pub mod wire {
    pub use crate::wire::*;
}

/// Translation between Ethernet and IPoIB, on slices.
pub mod translate {
    pub use crate::translate::*;
}

/// Drives a bare adapter.
#[cfg(feature = "conformance")]
pub mod harness {
    pub use crate::conformance::harness::*;
}

/// Holds a whole connected-mode message. Only a replay's port has it.
pub const REASSEMBLED_MTU: Mtu = Mtu::REASSEMBLED;

/// Finds what [`Link::new`](crate::Link::new) would refuse, without an adapter.
pub fn check_config(config: &Config) -> Result<(), Error> {
    config.check()
}

/// Every field of the counters: its name, its meaning and its value.
pub fn totals(counters: &Counters) -> impl Iterator<Item = (&'static str, &'static str, u64)> {
    counters.totals()
}

/// The MAC that a link takes on this port and partition unless it is given one.
pub fn port_mac(guid: Guid, pkey: PKey) -> MacAddress {
    MacAddress::for_port(guid, pkey)
}

/// The MAC that stands for a peer unless another has it already.
pub fn peer_mac(peer: LinkAddress) -> MacAddress {
    MacAddress::for_peer(peer, 0)
}

/// The source of the frames that a link with this MAC writes itself.
pub fn driver_mac(link: MacAddress) -> MacAddress {
    MacAddress::for_driver(link)
}

/// The MAC of an IP multicast group.
pub fn group_mac(group: core::net::IpAddr) -> MacAddress {
    MacAddress::for_ip_group(group)
}

/// Whether both name one interface. Flags do not count.
pub fn same_interface(one: LinkAddress, other: LinkAddress) -> bool {
    one.same_interface(other)
}

/// All that its headers say.
pub fn envelope_of<'a>(datagram: &crate::report::Datagram<'a>) -> &'a wire::datagram::Envelope {
    datagram.envelope
}
