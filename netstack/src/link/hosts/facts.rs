//! What a kernel knows about the Ethernet side. Packets can be filtered, so this is trusted above them.

use alloc::vec::Vec;
use core::net::IpAddr;

use crate::MacAddress;

/// The host's side of the interface at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostFacts {
    /// The interface's MAC. The link's own station takes it, and keeps its queue pair.
    pub mac: Option<MacAddress>,
    /// The untagged addresses at that MAC. Only those that the host answers for are announced.
    pub addresses: Vec<IpAddr>,
    /// The groups that the host has joined, each with its VLAN tag.
    pub groups: Vec<(Option<u16>, IpAddr)>,
    /// The largest IP packet that passes, where a larger one would be dropped in silence.
    pub mtu: Option<usize>,
    /// The MACs that a bridge has learned.
    pub guests: Vec<Guest>,
    /// What the host has resolved through the interface.
    pub neighbours: Vec<Neighbour>,
}

/// An IP address at a MAC. A backup in a bond has no other way to know whom the MAC stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Neighbour {
    /// The tag that frames for it have.
    pub vlan: Option<u16>,
    /// Its Ethernet address.
    pub mac: MacAddress,
    /// Its IP address.
    pub ip: IpAddr,
}

/// A MAC behind a bridge.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Guest {
    /// Its address.
    pub mac: MacAddress,
    /// The index of the bridge's port that it is behind.
    pub port: u32,
    /// That port's MTU.
    pub mtu: usize,
}

/// The ports and sizes of the Ethernet side. Without a bridge it is empty, and limits nothing.
pub struct Bridge {
    /// Sorted by MAC.
    guests: Vec<Guest>,
    /// Sorted.
    neighbours: Vec<Neighbour>,
    mtu: usize,
    narrowest: usize,
}

impl Bridge {
    pub fn new(facts: &HostFacts) -> Self {
        let (mut guests, mtu) = (facts.guests.clone(), facts.mtu.unwrap_or(usize::MAX));
        guests.sort_unstable_by_key(|guest| guest.mac);
        let narrowest = guests.iter().map(|guest| guest.mtu).fold(mtu, usize::min);
        let mut neighbours = facts.neighbours.clone();
        neighbours.sort_unstable();
        Self { guests, neighbours, mtu, narrowest }
    }

    pub fn addresses_of(&self, vlan: Option<u16>, mac: MacAddress) -> impl Iterator<Item = IpAddr> {
        let first = self.neighbours.partition_point(|it| (it.vlan, it.mac) < (vlan, mac));
        let rest = self.neighbours[first..].iter();
        rest.take_while(move |it| (it.vlan, it.mac) == (vlan, mac)).map(|it| it.ip)
    }

    pub fn exists(&self) -> bool {
        self.mtu != usize::MAX || !self.guests.is_empty()
    }

    fn guest(&self, mac: MacAddress) -> Option<&Guest> {
        Some(&self.guests[self.guests.binary_search_by_key(&mac, |guest| guest.mac).ok()?])
    }

    pub fn port_of(&self, mac: MacAddress) -> Option<u32> {
        self.guest(mac).map(|guest| guest.port)
    }

    /// The largest IP packet that reaches `mac`.
    pub fn mtu_of(&self, mac: MacAddress) -> usize {
        self.guest(mac).map_or(self.mtu, |guest| guest.mtu.min(self.mtu))
    }

    /// The largest IP packet that reaches every guest.
    #[inline(always)]
    pub fn narrowest(&self) -> usize {
        self.narrowest
    }
}
