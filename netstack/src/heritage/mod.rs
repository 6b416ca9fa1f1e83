//! What one link passes to another: at a takeover, at a failover, or through a file after a crash.
//!
//! The next release reads these records, so fields are only ever added. A record names another by
//! its place in a list. Nothing here is trusted: each part checks what it takes, and takes no more
//! than it has room for.

#[cfg(feature = "serde")]
mod encoding;

use alloc::vec::Vec;
use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use crate::report::Traffic;
use crate::{Guid, LinkAddress, MacAddress};

macro_rules! records {
    ($($(#[$doc:meta])* pub struct $name:ident $fields:tt)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        #[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize), serde(default))]
        pub struct $name $fields
    )*};
}

records! {
    /// All that a link knows which its successor needs in order to carry on unnoticed.
    pub struct Heritage {
        pub(crate) version: Version,
        pub(crate) identity: Option<Identity>,
        pub(crate) port: Option<Port>,
        pub(crate) partitions: List<Partition>,
        pub(crate) stations: List<Station>,
        pub(crate) addresses: List<Address>,
        pub(crate) listeners: List<Listener>,
        pub(crate) peers: List<Peer>,
        pub(crate) claims: List<Claim>,
        pub(crate) sent_groups: List<SentGroup>,
        pub(crate) dhcp: List<DhcpRequest>,
    }

    /// How the link is known on each side.
    pub struct Identity {
        pub mac: Hex<6>,
        /// The setting. A successor with another keeps its own MAC.
        pub configured_mac: Option<Hex<6>>,
        pub driver_mac: Hex<6>,
        /// DHCP client identifiers derive from it.
        pub guid: Hex<8>,
    }

    pub struct Port {
        pub gid: Hex<16>,
        pub lid: u16,
        /// The adapter is gone, so the stations' queue pair numbers may be given out again.
        pub is_closed: bool,
    }

    pub struct Partition {
        pub vlan: Option<u16>,
        pub pkey: u16,
        pub is_up: bool,
    }

    pub struct Station {
        pub partition: u8,
        /// `None` for the link's own.
        pub mac: Option<Hex<6>>,
        pub link_address: Option<Hex<20>>,
        pub is_router: bool,
        /// Whether it answers the link's ARP or ND, and whether only ARP from 0.0.0.0.
        pub answers: bool,
        pub answers_only_nobody: bool,
        pub heard: Option<Age>,
        pub reached: Option<Age>,
        /// Only for a failover. A predecessor goes on counting for a moment, and a successor whose
        /// counts are a little lower than its last would show in metrics as a burst.
        #[cfg_attr(feature = "serde", serde(skip))]
        pub traffic: Option<Traffic>,
    }

    pub struct Address {
        pub station: u32,
        pub ip: Option<IpAddr>,
        /// Whether the caller gave it, or the kernel lists it. Otherwise traffic showed it.
        pub is_given: bool,
        pub is_listed: bool,
        pub claimed: Option<Age>,
    }

    pub struct Listener {
        pub station: u32,
        pub group: Option<IpAddr>,
        /// Whether it ends unless it is repeated, or the kernel lists it. Otherwise it was reported.
        pub is_leased: bool,
        pub is_listed: bool,
    }

    pub struct Peer {
        pub partition: u8,
        pub mac: Hex<6>,
        pub link_address: Hex<20>,
        /// Where its unicast comes from, or 0.
        pub lid: u16,
        /// Whether the Ethernet side has sent to it, and so has its MAC in a cache.
        pub is_used: bool,
        pub path: Option<LocalPath>,
        /// As a station's.
        #[cfg_attr(feature = "serde", serde(skip))]
        pub traffic: Option<Traffic>,
    }

    /// An IP address that a peer has used as its own.
    pub struct Claim {
        pub partition: u8,
        pub mac: Hex<6>,
        pub ip: Option<IpAddr>,
    }

    /// A path that crosses no router.
    pub struct LocalPath {
        pub lid: u16,
        pub service_level: u8,
        pub rate: u8,
    }

    /// A group that the port has joined only to send.
    pub struct SentGroup {
        pub partition: u8,
        pub gid: Hex<16>,
    }

    /// A request that may still be answered, as each side saw it.
    pub struct DhcpRequest {
        pub partition: u8,
        pub is_from_the_fabric: bool,
        pub sender: Hex<6>,
        pub age: Age,
        /// The message up to the end of `chaddr`, with only the fields that translation changes.
        pub ethernet: Hex<44>,
        pub infiniband: Hex<44>,
        pub has_address: bool,
        pub is_answered: bool,
        pub id_hash: Option<Hex<6>>,
        /// A length, a client identifier and padding.
        pub infiniband_id: Hex<40>,
        pub ethernet_id: Option<Hex<40>>,
    }
}

impl Heritage {
    /// The GUID that the other link's DHCP identities derive from.
    pub fn guid(&self) -> Option<Guid> {
        self.identity.as_ref().map(|it| Guid::new(u64::from_be_bytes(it.guid.0)))
    }

    /// Only what is worth keeping over a crash. It stays equal while no station, address,
    /// listener or peer in use comes or goes.
    pub fn hints(&self) -> Self {
        let partition = |it: &Partition| Partition { is_up: false, ..*it };
        let station = |&Station { partition, mac, answers, answers_only_nobody, .. }: &Station| {
            Station { partition, mac, answers, answers_only_nobody, ..Station::default() }
        };
        let address =
            |&Address { station, ip, .. }: &Address| Address { station, ip, ..Address::default() };
        // The kernel lists its groups again, and an address brings its solicited-node group.
        let is_reported = |it: &&Listener| !it.is_leased && !it.is_listed;
        let peer = |it: &Peer| Peer { lid: 0, path: None, traffic: None, ..*it };
        Self {
            partitions: self.partitions.iter().map(partition).collect(),
            stations: self.stations.iter().map(station).collect(),
            addresses: self.addresses.iter().map(address).collect(),
            listeners: self.listeners.iter().filter(is_reported).cloned().collect(),
            peers: self.peers.iter().filter(|it| it.is_used).map(peer).collect(),
            ..Self::default()
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Version;

/// Milliseconds ago. Two links share no clock.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "serde", derive(serde::Serialize, serde::Deserialize))]
pub struct Age(u32);

impl Age {
    pub fn of(then: Instant, now: Instant) -> Self {
        Self((now.total_millis() - then.total_millis()).clamp(0, u32::MAX.into()) as u32)
    }

    pub fn before(self, now: Instant) -> Instant {
        now - Duration::from_millis(self.0.into())
    }
}

/// Bytes in their wire form, written as hex digits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Hex<const N: usize>(pub [u8; N]);

impl<const N: usize> Default for Hex<N> {
    fn default() -> Self {
        Self([0; N])
    }
}

impl From<MacAddress> for Hex<6> {
    fn from(mac: MacAddress) -> Self {
        Self(mac.octets())
    }
}

impl Hex<6> {
    pub fn mac(self) -> MacAddress {
        MacAddress::new(self.0)
    }
}

impl Hex<20> {
    pub fn address(self) -> LinkAddress {
        LinkAddress::from_octets(self.0)
    }
}

/// At most [`List::LONGEST`] records. Any further ones are left out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "serde", derive(serde::Serialize))]
pub struct List<T>(Vec<T>);

impl<T> List<T> {
    const LONGEST: usize = 1 << 17;
}

impl<T> core::ops::Deref for List<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

impl<T> FromIterator<T> for List<T> {
    fn from_iter<I: IntoIterator<Item = T>>(records: I) -> Self {
        Self(records.into_iter().take(Self::LONGEST).collect())
    }
}
