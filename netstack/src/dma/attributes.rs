//! What an adapter reports about its port, and how queues and destinations are described to it.

use core::fmt;

use crate::{Gid, Lid, Mtu, QKey, Qpn, Rate};

/// How far a port is on its way to carrying traffic.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum PortState {
    /// No physical link.
    #[default]
    Down,
    /// A physical link that no subnet manager has finished configuring (INIT or ARMED).
    Initializing,
    /// Ready.
    Active,
}

impl fmt::Display for PortState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Down => "down",
            Self::Initializing => "initializing",
            Self::Active => "active",
        })
    }
}

/// A port's present attributes. Start from [`PortInfo::new`] and set what is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfo {
    /// Whether it carries traffic.
    pub state: PortState,
    /// The GID at index 0.
    pub gid: Gid,
    /// Its base LID.
    pub lid: Lid,
    /// Where the subnet manager is.
    pub sm_lid: Lid,
    /// The active MTU.
    pub mtu: Mtu,
    /// The active rate.
    pub rate: Rate,
    /// How many entries the P_Key table has.
    pub pkey_count: u16,
}

impl PortInfo {
    /// A port that is down, with an MTU of 4096 and room for one P_Key.
    pub fn new(gid: Gid) -> Self {
        Self {
            state: PortState::Down,
            gid,
            lid: Lid::default(),
            sm_lid: Lid::default(),
            mtu: Mtu::BYTES_4096,
            rate: Rate::default(),
            pkey_count: 1,
        }
    }
}

/// Something that happened outside any work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The port lost its link. It may be back by the time this is read.
    PortDown,
    /// The port's state, LID, GID, P_Key table or subnet manager changed.
    PortChanged,
    /// The subnet manager may have forgotten this port's multicast memberships.
    Reregister,
    /// This queue pair has stopped, and needs `restart_queue`.
    QueueFailed(Qpn),
    /// The adapter was removed or has failed for good.
    Gone,
}

/// What a datagram queue pair is opened with.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct QueueConfig {
    /// Its entry in the port's P_Key table.
    pub pkey_index: u16,
    /// The key that datagrams must carry to be received.
    pub qkey: QKey,
    /// How many sends the caller would like to have outstanding.
    pub send_depth: u32,
    /// The longest payload that `post_send_inline` will be given. Zero on queues for traffic.
    pub max_inline: u32,
    /// A number that an adapter which can choose its QPNs may prefer.
    pub qpn_hint: Qpn,
}

/// The way to a port or a group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Path {
    /// The destination's LID.
    pub lid: Lid,
    /// The service level.
    pub service_level: u8,
    /// The rate not to exceed.
    pub rate: Rate,
    /// The GRH's fields. They are always set, since some ports need a GRH on everything.
    pub route: GlobalRoute,
    /// Whether packets must carry a GRH: for a group, or across a router.
    pub is_global: bool,
}

/// The fields of a GRH that a sender chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct GlobalRoute {
    /// The destination's GID.
    pub gid: Gid,
    /// The traffic class.
    pub traffic_class: u8,
    /// The flow label, 20 bits.
    pub flow_label: u32,
    /// The hop limit.
    pub hop_limit: u8,
}
