//! Snapshots of what a link knows, for status displays.

use core::fmt;
use core::net::IpAddr;

use crate::adapter::WorkError;
use crate::wire::datagram::Envelope;
use crate::wire::mad::Status;
use crate::{DropReason, Gid, Lid, LinkAddress, LinkState, MacAddress, Mtu, PKey, QKey, Qpn, Rate};

/// Who has one pool's slots. The four owners add up to `slots`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PoolUse {
    /// How many there are.
    pub slots: usize,
    /// The memory that is registered for each.
    pub slot_bytes: usize,
    /// Nobody.
    pub free: usize,
    /// The CPU: being filled, or waiting to be posted or delivered.
    pub held: usize,
    /// Waiting for a path or a join.
    pub parked: usize,
    /// The adapter.
    pub posted: usize,
}

/// The use of both pools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Pools {
    /// All free when the link is idle.
    pub send: PoolUse,
    /// All but a few posted when the link is idle.
    pub receive: PoolUse,
}

/// One partition of a link.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Partition<'a> {
    /// Its tag on the Ethernet side.
    pub vlan: Option<u16>,
    /// As the port's table has it, or else as configured.
    pub pkey: PKey,
    /// Whether it carries traffic.
    pub state: &'a LinkState,
    /// The broadcast group, once joined.
    pub broadcast: Option<Broadcast>,
}

/// The parameters that a broadcast group gives its partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Broadcast {
    /// Its MGID.
    pub gid: Gid,
    /// Its MLID.
    pub lid: Lid,
    /// The Q_Key of all traffic.
    pub qkey: QKey,
    /// Four more than the IP MTU.
    pub mtu: Mtu,
    /// Its rate.
    pub rate: Rate,
}

/// One station's or peer's part in the link's traffic, since the link has known it.
///
/// What goes to the fabric is sent, and what comes from it is received. Bytes count from IPoIB's
/// header on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Traffic {
    /// Datagrams from the station, or for the peer. One that waits for its path counts at once.
    pub sent_packets: u64,
    /// Their bytes.
    pub sent_bytes: u64,
    /// Datagrams for the station, or from the peer. Multicast is for the link's own station.
    pub received_packets: u64,
    /// Their bytes.
    pub received_bytes: u64,
    /// Packets in either direction that the link could not convert or find a path for.
    pub dropped: u64,
    /// Why the last of those was dropped.
    pub last_drop: Option<DropReason>,
}

/// An IP address that a station or a peer has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Address {
    /// Its partition's tag.
    pub vlan: Option<u16>,
    /// The station's or the peer's Ethernet address.
    pub mac: MacAddress,
    /// The address itself.
    pub ip: IpAddr,
}

/// An Ethernet address on our side.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Station {
    /// Its partition's tag.
    pub vlan: Option<u16>,
    /// Its Ethernet address.
    pub mac: MacAddress,
    /// What peers see, while it has a queue pair.
    pub address: Option<LinkAddress>,
    /// What has passed from and to it.
    pub traffic: Traffic,
}

/// An interface on the fabric.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Peer {
    /// Its partition's tag.
    pub vlan: Option<u16>,
    /// What the Ethernet side sees.
    pub mac: MacAddress,
    /// Its own address.
    pub address: LinkAddress,
    /// Its LID, if known.
    pub lid: Option<Lid>,
    /// Whether there is a path to it.
    pub path: Resolution,
    /// What has passed to and from it.
    pub traffic: Traffic,
}

/// A multicast group.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Group {
    /// Its partition's tag.
    pub vlan: Option<u16>,
    /// Its MGID.
    pub gid: Gid,
    /// Its MLID, once joined.
    pub lid: Option<Lid>,
    /// Whether the Ethernet side listens. Otherwise it only sends.
    pub listening: bool,
    /// Whether the port is a member.
    pub join: Resolution,
}

/// What the subnet administrator has said about a path or a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Resolution {
    /// Nothing has needed it yet.
    NotAsked,
    /// There is no answer yet.
    Pending,
    /// It can be used.
    Ready,
    /// There is no path to the peer.
    NoPath,
    /// The group does not exist, since nobody listens.
    NoListener,
    /// The request was refused with this status.
    Refused(u16),
    /// The port has joined, but the adapter cannot attach to one more group.
    NotAttached,
}

impl fmt::Display for Resolution {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::NotAsked => "not asked",
            Self::Pending => "pending",
            Self::Ready => "ready",
            Self::NoPath => "no path (the peer is gone, or both ports are limited members)",
            Self::NoListener => "no listener",
            Self::Refused(status) => return write!(f, "refused ({})", Status(*status)),
            Self::NotAttached => "not attached (the adapter has reached its limit of groups)",
        })
    }
}

/// What the DMA probe showed, once it has passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Probe {
    /// This many datagrams came back intact.
    Verified(usize),
    /// Sends completed. A port that is only a limited member cannot hear itself, so no data was compared.
    SendsOnly,
}

/// A work request that failed for a reason of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkFailure {
    /// "send" or "receive".
    pub operation: &'static str,
    /// The slot's index in its pool.
    pub slot: usize,
    /// The adapter's verdict.
    pub error: WorkError,
}

impl fmt::Display for WorkFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} in slot {} failed: {}", self.operation, self.slot, self.error)
    }
}

/// A datagram that a link has sent or received.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    pub(crate) envelope: &'a Envelope,
    pub(crate) payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    /// The port and the queue pair that sent it.
    pub fn source(&self) -> (Lid, Qpn) {
        (self.envelope.source_lid, self.envelope.source_qpn)
    }

    /// The port or group, and the queue pair, that it is for. The subnet administrator's is 1.
    pub fn destination(&self) -> (Lid, Qpn) {
        (self.envelope.destination_lid, self.envelope.destination_qpn)
    }

    /// The MGID, if it is for a group.
    pub fn group(&self) -> Option<Gid> {
        self.envelope.grh.map(|grh| grh.route.gid).filter(|gid| gid.is_multicast())
    }

    /// Its partition.
    pub fn pkey(&self) -> PKey {
        self.envelope.pkey
    }

    /// IPoIB's four-byte header and the packet, or a management datagram.
    pub fn payload(&self) -> &'a [u8] {
        self.payload
    }
}
