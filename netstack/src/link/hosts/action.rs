//! What the hosts ask of the rest of the link, and what they are told in order to decide.

use core::net::IpAddr;

use smoltcp::time::{Duration, Instant};

use super::searches::Search;
use crate::link::ids::{PartitionId, StationId};

/// The wait for a slot to write a packet in.
pub const SLOT_RETRY: Duration = Duration::from_millis(10);

/// Who an ARP question seems to come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Asker {
    Driver,
    /// 0.0.0.0, which passes any reverse-path filter.
    Nobody,
}

/// A request to receive a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Listening {
    pub group: IpAddr,
    pub until: Instant,
    /// How many groups of its kind the listener had before, and MACs its guest. Where groups compete the lower rank
    /// wins, so that whoever holds most gives way.
    pub rank: u32,
}

#[cfg_attr(test, derive(Clone, Copy, Debug, PartialEq))]
pub enum Action {
    /// Ask a station whether it has this address.
    Ask(StationId, IpAddr, Asker),
    /// Tell the fabric that a station has this address.
    Announce(StationId, IpAddr),
    /// Ask the other drivers whether they have had this guest.
    Inquire(StationId),
    /// Tell one station that a guest which has moved in beside it has this address.
    Introduce { guest: StationId, ip: IpAddr, to: StationId },
    /// Look for a MAC that a station sends to.
    Search(StationId, Search),
    /// Send the Ethernet side one message of a round of membership queries.
    Query { partition: PartitionId, source: IpAddr, destination: IpAddr },
    /// Keep receiving the solicitations for this address.
    Solicited(StationId, IpAddr),
    /// Keep receiving a group.
    Listen(StationId, Listening),
    /// Stop receiving a group, unless another listener speaks up.
    LastCall(StationId, IpAddr),
    /// Remove a station that has left.
    Remove(StationId),
}

/// The rest of the link at one moment. An action that needs carrier or a slot waits until it has it.
pub struct Conditions<'a> {
    pub now: Instant,
    pub is_up: &'a dyn Fn(PartitionId) -> bool,
    /// Whether there is a slot for a packet to the fabric.
    pub can_send: bool,
    /// Whether there is a slot for a frame to the Ethernet side.
    pub can_deliver: bool,
}
