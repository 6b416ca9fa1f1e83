//! What a caller can choose about a replay.

use ipoib_netstack::{ClientId, Mtu, Vlan};

/// One of a link's two sides.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Side {
    /// The host's side.
    Ethernet,
    /// The fabric's side.
    Infiniband,
}

/// How to replay. Start from [`Options::default`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Which tag goes with which partition. A frame with another tag is skipped, and a packet of
    /// another partition is delivered untagged.
    pub vlans: Vec<Vlan>,
    /// The MTU of the fabric that Ethernet frames are sent to: 2048 by default.
    pub mtu: Mtu,
    /// How DHCP clients on the Ethernet side identify themselves on the fabric.
    pub client_id: ClientId,
    /// Which records to take from a capture that has both kinds. By default, the kind of the first.
    pub from: Option<Side>,
}

impl Default for Options {
    fn default() -> Self {
        Self { vlans: Vec::new(), mtu: Mtu::BYTES_2048, client_id: ClientId::default(), from: None }
    }
}
