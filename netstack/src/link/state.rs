//! Whether a link carries traffic, and if not, why.

use core::fmt;

use super::transport::SEND_PATIENCE;
use crate::wire::mad::Status;
use crate::{Error, Gid, Lid, Mtu, PKey, Rate};

/// Whether a link, or one of its partitions, carries traffic.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkState {
    /// It has carrier.
    Up,
    /// It has none, and will come up by itself once the reason is gone.
    Down(DownReason),
    /// It will not come up: the DMA path was broken from the start, the adapter's completions
    /// cannot be trusted, or the adapter is gone. Drop the link.
    Failed(Error),
}

impl LinkState {
    /// Whether this is [`LinkState::Up`].
    pub fn is_up(&self) -> bool {
        matches!(self, Self::Up)
    }
}

impl fmt::Display for LinkState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Up => f.write_str("up"),
            Self::Down(reason) => write!(f, "down: {reason}"),
            Self::Failed(error) => write!(f, "failed: {error}"),
        }
    }
}

/// What a link is waiting for. It prints as its cause and its remedy.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DownReason {
    /// The port has no physical link.
    PortDown,
    /// No subnet manager has made the port active.
    NoSubnetManager,
    /// The DMA probe is running.
    Probing,
    /// The DMA probe's datagrams do not come back.
    ProbeUnanswered,
    /// The port's table lacks this P_Key.
    PKeyMissing(PKey),
    /// The first join of the broadcast group is under way.
    Joining,
    /// The subnet administrator at this LID does not answer.
    SaSilent(Lid),
    /// This partition has no broadcast group.
    GroupMissing(PKey),
    /// The port is slower, or has a smaller MTU, than the broadcast group.
    #[non_exhaustive]
    GroupMismatch {
        /// The port's active MTU.
        port_mtu: Mtu,
        /// The port's active rate.
        port_rate: Rate,
        /// The group's MTU.
        group_mtu: Mtu,
        /// The group's rate.
        group_rate: Rate,
    },
    /// The subnet administrator refused the broadcast join for another reason.
    #[non_exhaustive]
    JoinRefused {
        /// The partition.
        pkey: PKey,
        /// The status of its answer.
        status: u16,
    },
    /// The broadcast group has this MTU, which exceeds [`Config::max_mtu`](crate::Config::max_mtu).
    SlotsTooSmall(Mtu),
    /// The adapter refused something that the link needs.
    Adapter(Error),
    /// The DMA path has broken since the link came up. The probe is repeated until it passes.
    DmaFault(Error),
    /// Sends do not complete, though their queue pair was reset. The probe is repeated until it passes.
    SendQueueStuck,
}

impl DownReason {
    /// A short, stable name for programs.
    pub fn name(&self) -> &'static str {
        match self {
            Self::PortDown => "port_down",
            Self::NoSubnetManager => "no_subnet_manager",
            Self::Probing => "probing",
            Self::ProbeUnanswered => "probe_unanswered",
            Self::PKeyMissing(_) => "pkey_missing",
            Self::Joining => "joining",
            Self::SaSilent(_) => "sa_silent",
            Self::GroupMissing(_) => "group_missing",
            Self::GroupMismatch { .. } => "group_mismatch",
            Self::JoinRefused { .. } => "join_refused",
            Self::SlotsTooSmall(_) => "slots_too_small",
            Self::Adapter(_) => "adapter",
            Self::DmaFault(_) => "dma_fault",
            Self::SendQueueStuck => "send_queue_stuck",
        }
    }

    /// Whether this is an ordinary step on the way up, with nothing to mend.
    pub fn is_transient(&self) -> bool {
        matches!(self, Self::Probing | Self::Joining)
    }

    /// What is wrong.
    pub fn cause(&self) -> impl fmt::Display + '_ {
        Cause(self)
    }

    /// What to do about it.
    pub fn remedy(&self) -> &str {
        match self {
            Self::PortDown => "check the cable and the switch port",
            Self::NoSubnetManager => "start a subnet manager, such as opensm, on this subnet",
            Self::Probing | Self::Joining => "this takes a moment",
            Self::ProbeUnanswered => "check the port's error counters with perfquery",
            Self::PKeyMissing(_) => {
                "add this port to the partition in the subnet manager's partitions.conf"
            }
            Self::SaSilent(_) => "check that the subnet manager is running (sminfo)",
            Self::GroupMissing(_) => {
                "give the partition the `ipoib` flag in the subnet manager's partitions.conf"
            }
            Self::GroupMismatch { .. } => {
                "lower `mtu=` or `rate=` for the partition in partitions.conf, or mend the port's link"
            }
            Self::JoinRefused { .. } => "see the subnet manager's log for this port's join",
            Self::SlotsTooSmall(mtu) if *mtu > Mtu::BYTES_4096 => {
                "lower the group's MTU to 4096 or less in the Omni-Path fabric manager's configuration"
            }
            Self::SlotsTooSmall(_) => "raise the link's max_mtu",
            Self::Adapter(error) | Self::DmaFault(error) => error.remedy(),
            Self::SendQueueStuck => {
                "see the kernel's log and the port's XmitWait counter (perfquery), or reset the adapter"
            }
        }
    }
}

struct Cause<'a>(&'a DownReason);

impl fmt::Display for Cause<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            DownReason::PortDown => f.write_str("the port is down: it has no physical link"),
            DownReason::NoSubnetManager => {
                f.write_str("the port has a link, but no subnet manager has made it active")
            }
            DownReason::Probing => f.write_str("probing the DMA path"),
            DownReason::ProbeUnanswered => {
                f.write_str("the DMA probe's datagrams are sent, but do not loop back")
            }
            DownReason::PKeyMissing(pkey) => write!(f, "P_Key {pkey} is not in the port's table"),
            DownReason::Joining => f.write_str("joining the broadcast group"),
            DownReason::SaSilent(lid) => {
                write!(f, "the subnet manager (SA) at LID {lid} does not answer")
            }
            DownReason::GroupMissing(pkey) => write!(
                f,
                "the broadcast group {} of partition {pkey} does not exist",
                Gid::broadcast(*pkey)
            ),
            DownReason::GroupMismatch { port_mtu, port_rate, group_mtu, group_rate } => write!(
                f,
                "the broadcast group needs MTU {group_mtu} and rate {group_rate}, \
                 but the port has MTU {port_mtu} and rate {port_rate}"
            ),
            DownReason::JoinRefused { pkey, status } => write!(
                f,
                "the join of broadcast group {} was refused ({})",
                Gid::broadcast(*pkey),
                Status(*status)
            ),
            DownReason::SlotsTooSmall(mtu) => {
                write!(f, "the broadcast group's MTU of {mtu} does not fit the pools' slots")
            }
            DownReason::Adapter(error) | DownReason::DmaFault(error) => f.write_str(error.cause()),
            DownReason::SendQueueStuck => write!(
                f,
                "the send queue is stuck: sends do not complete in {SEND_PATIENCE} s, even after a reset"
            ),
        }
    }
}

impl fmt::Display for DownReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause(), self.remedy())
    }
}
