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
    mtu: usize,
    narrowest: usize,
}

impl Bridge {
    pub fn new(facts: &HostFacts) -> Self {
        let (mut guests, mtu) = (facts.guests.clone(), facts.mtu.unwrap_or(usize::MAX));
        guests.sort_unstable_by_key(|guest| guest.mac);
        let narrowest = guests.iter().map(|guest| guest.mtu).fold(mtu, usize::min);
        Self { guests, mtu, narrowest }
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
