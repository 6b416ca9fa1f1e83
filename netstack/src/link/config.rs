//! What a link is set up with.

use alloc::format;
use alloc::vec::Vec;
use core::str::FromStr;
use core::time::Duration;

use crate::adapter::PortInfo;
use crate::{ClientId, Error, ErrorKind, MacAddress, Mtu, PKey};

/// Carries the frames with one 802.1Q tag on another partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Vlan {
    /// The tag, 1 to 4094.
    pub id: u16,
    /// The partition.
    pub pkey: PKey,
}

impl Vlan {
    /// Maps a tag to a partition.
    pub fn new(id: u16, pkey: PKey) -> Result<Self, Error> {
        let vlan = Self { id, pkey };
        vlan.check().map(|()| vlan)
    }

    fn check(self) -> Result<(), Error> {
        if (1..=4094).contains(&self.id) {
            return Ok(());
        }
        Err(invalid(format!("{} is not a VLAN id", self.id), "expected 1 to 4094"))
    }
}

/// `ID=PKEY`, with a decimal id and a hexadecimal key.
impl FromStr for Vlan {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text.split_once('=').map(|(id, pkey)| (id.trim().parse(), pkey)) {
            Some((Ok(id), pkey)) => Self::new(id, pkey.parse()?),
            _ => Err(invalid(
                format!("`{text}` is not a VLAN mapping"),
                "expected ID=PKEY with an id of 1 to 4094, such as 100=0x8001",
            )),
        }
    }
}

/// A link's partitions and capacities. Start from [`Config::default`] or [`Config::smallest`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    /// The partition of untagged frames. By default, the first in the port's table, as on Linux.
    pub pkey: Option<PKey>,
    /// The link's own Ethernet address. By default it derives from the GUID and `pkey`.
    pub mac: Option<MacAddress>,
    /// Further partitions.
    pub vlans: Vec<Vlan>,
    /// How DHCP clients on the Ethernet side identify themselves on the fabric.
    pub client_id: ClientId,
    /// The largest broadcast group MTU that the link can join. A slot is 128 bytes longer.
    pub max_mtu: Mtu,
    /// Slots in the send pool, at least 4.
    pub send_slots: usize,
    /// Slots in the receive pool, at least 4.
    pub receive_slots: usize,
    /// Ethernet addresses with a queue pair of their own, the link's included. A further one is
    /// refused, unless it can take the place of one that has left.
    pub max_stations: usize,
    /// Peers on the fabric. Past that, one that has not been used lately is forgotten.
    pub max_peers: usize,
    /// Multicast groups to listen to, beside the three that each partition always joins. Groups
    /// that are only sent to use what is left, and an eighth as many again.
    pub max_groups: usize,
    /// IP addresses on the Ethernet side that are remembered in order to announce them, beside one
    /// for each guest.
    pub max_addresses: usize,
    /// DHCP requests that are remembered for each side. Past that, whoever has most loses its oldest.
    pub max_dhcp_transactions: usize,
    /// How long a station may be silent before it is asked, and removed if it does not answer.
    pub station_idle: Duration,
    /// Whether to leave a group that has lost its listeners. The subnet administrator keeps one
    /// membership a port, so set this only if no other IPoIB interface uses the port.
    pub leave_groups: bool,
    /// Varies retry delays and hash tables. Give a random value where one is to be had.
    pub seed: u64,
}

/// For a host: 4.1 MiB of pools.
impl Default for Config {
    fn default() -> Self {
        Self {
            max_mtu: Mtu::BYTES_4096,
            send_slots: 512,
            receive_slots: 512,
            max_stations: 128,
            max_peers: 14_000,
            max_groups: 2048,
            max_addresses: 1024,
            max_dhcp_transactions: 1024,
            ..Self::smallest()
        }
    }
}

impl Config {
    /// For an appliance: one station on a partition with the usual MTU of 2048.
    pub fn smallest() -> Self {
        Self {
            pkey: None,
            mac: None,
            vlans: Vec::new(),
            client_id: ClientId::default(),
            max_mtu: Mtu::BYTES_2048,
            send_slots: 16,
            receive_slots: 24,
            max_stations: 1,
            max_peers: 32,
            max_groups: 16,
            max_addresses: 8,
            max_dhcp_transactions: 4,
            station_idle: Duration::from_secs(300),
            leave_groups: false,
            seed: 0,
        }
    }

    /// Differs between nodes even where all leave `seed` at its default.
    pub(crate) fn seed_for(&self, port: &PortInfo) -> u64 {
        self.seed ^ port.gid.guid().get()
    }

    pub(crate) fn partitions(&self) -> usize {
        1 + self.vlans.len()
    }

    /// The link's own MAC counts once against `max_stations`, but is a station in every partition.
    pub(crate) fn station_capacity(&self) -> usize {
        self.max_stations + self.vlans.len()
    }

    /// Finds what [`Link::new`](crate::Link::new) would refuse, without an adapter.
    pub(crate) fn check(&self) -> Result<(), Error> {
        const MOST_SLOTS: usize = 1 << 15;
        const MOST_ENTRIES: usize = 1 << 20;
        for (name, value, least, most) in [
            ("send_slots", self.send_slots, 4, MOST_SLOTS),
            ("receive_slots", self.receive_slots, 4, MOST_SLOTS),
            ("max_stations", self.max_stations, 1, MOST_ENTRIES),
            ("max_peers", self.max_peers, 2, MOST_ENTRIES),
            ("max_groups", self.max_groups, 1, MOST_ENTRIES),
            ("max_addresses", self.max_addresses, 1, MOST_ENTRIES),
            ("max_dhcp_transactions", self.max_dhcp_transactions, 1, MOST_ENTRIES),
            ("the number of VLANs", self.vlans.len(), 0, usize::from(u8::MAX)),
        ] {
            if !(least..=most).contains(&value) {
                let remedy = format!("expected {least} to {most}");
                return Err(Error::new(
                    ErrorKind::InvalidInput,
                    format!("{name} is {value}"),
                    remedy,
                ));
            }
        }
        if let Some(mac) = self.mac.filter(|mac| !mac.is_unicast()) {
            let cause = format!("{mac} cannot be an interface's address");
            return Err(invalid(cause, "give a non-zero MAC whose first octet is even"));
        }
        self.check_partitions()
    }

    fn check_partitions(&self) -> Result<(), Error> {
        let pkeys = self.pkey.into_iter().chain(self.vlans.iter().map(|vlan| vlan.pkey));
        for (index, pkey) in pkeys.clone().enumerate() {
            if !pkey.is_valid() {
                return Err(invalid(format!("{pkey} is not a P_Key"), "give a partition's key"));
            }
            if pkeys.clone().take(index).any(|earlier| earlier.same_partition(pkey)) {
                let cause = format!("partition {pkey} is named twice");
                return Err(invalid(cause, "give each VLAN a partition of its own"));
            }
        }
        for (index, vlan) in self.vlans.iter().enumerate() {
            vlan.check()?;
            if self.vlans[..index].iter().any(|earlier| earlier.id == vlan.id) {
                let cause = format!("VLAN {} is mapped twice", vlan.id);
                return Err(invalid(cause, "map each VLAN to one partition"));
            }
        }
        Ok(())
    }
}

fn invalid(cause: alloc::string::String, remedy: &'static str) -> Error {
    Error::new(ErrorKind::InvalidInput, cause, remedy)
}
