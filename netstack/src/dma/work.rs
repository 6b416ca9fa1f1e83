//! Work requests and their completions.

use core::fmt;

use super::region::{DeviceAddress, LKey};
use crate::{Lid, QKey, Qpn};

/// The caller's tag on a work request. The completion returns it unchanged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct WorkId(u64);

impl WorkId {
    /// Wraps a tag.
    pub const fn new(id: u64) -> Self {
        Self(id)
    }

    /// The tag as a number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

/// The adapter's name for a destination, such as an index into its own table.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct AddressHandle(u32);

impl AddressHandle {
    /// Wraps a name.
    pub const fn new(handle: u32) -> Self {
        Self(handle)
    }

    /// The name as a number.
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// One scatter entry.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Buffer {
    /// Its first byte.
    pub address: DeviceAddress,
    /// Its length in bytes.
    pub len: u32,
    /// The key of the region that holds it.
    pub lkey: LKey,
}

impl Buffer {
    /// Describes a range. Posting it is what needs `unsafe`.
    pub const fn new(address: DeviceAddress, len: u32, lkey: LKey) -> Self {
        Self { address, len, lkey }
    }
}

/// One datagram to send.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct SendRequest {
    /// Returned in the completion.
    pub id: WorkId,
    /// The whole payload.
    pub buffer: Buffer,
    /// The queue pair to send from.
    pub queue: Qpn,
    /// The destination port or group.
    pub address: AddressHandle,
    /// The destination queue pair, or [`Qpn::MULTICAST`].
    pub remote_qpn: Qpn,
    /// The key that the destination expects.
    pub remote_qkey: QKey,
}

/// Room for one datagram: 40 bytes for a GRH, present or not, then the payload.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct ReceiveRequest {
    /// Returned in the completion.
    pub id: WorkId,
    /// Where the adapter may write.
    pub buffer: Buffer,
}

/// What a successful receive reports.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The queue pair that it arrived on.
    pub queue: Qpn,
    /// The payload's length plus 40.
    pub len: u32,
    /// The sending port.
    pub source_lid: Lid,
    /// The sending queue pair.
    pub source_qpn: Qpn,
    /// Whether the first 40 bytes hold a GRH. Otherwise they mean nothing.
    pub has_grh: bool,
}

impl Received {
    /// Describes a received datagram.
    pub const fn new(
        queue: Qpn,
        len: u32,
        source_lid: Lid,
        source_qpn: Qpn,
        has_grh: bool,
    ) -> Self {
        Self { queue, len, source_lid, source_qpn, has_grh }
    }
}

/// The end of one work request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Completion {
    /// A send has left, or was lost on the way.
    Sent(WorkId),
    /// A receive buffer holds a datagram.
    Received(WorkId, Received),
    /// A request failed. Hardware does not say of which kind it was.
    Failed(WorkId, WorkError),
}

impl Default for Completion {
    fn default() -> Self {
        Self::Sent(WorkId::default())
    }
}

/// Why a work request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WorkError {
    /// The adapter may not, or cannot, access the buffer.
    Protection,
    /// A send exceeds the MTU, or a datagram exceeds its receive buffer.
    Length,
    /// The request was not valid for its queue pair.
    Operation,
    /// The queue had stopped after an earlier error, or was closed.
    Flushed,
    /// Another `ibv_wc_status`.
    Other(u32),
}

impl fmt::Display for WorkError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Protection => f.write_str(
                "local protection error (the adapter cannot access the buffer under its key)",
            ),
            Self::Length => {
                f.write_str("local length error (the packet exceeds the port's MTU or its buffer)")
            }
            Self::Operation => {
                f.write_str("local queue pair operation error (the adapter rejected the request)")
            }
            Self::Flushed => f.write_str("flushed (the queue pair had stopped)"),
            Self::Other(status) => write!(f, "completion status {status} (see ibv_wc_status)"),
        }
    }
}
