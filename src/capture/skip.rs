//! Why a record of a capture has no counterpart in the output.

use ipoib_netstack::DropReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Skip {
    /// For a reason that the running driver has too.
    Dropped(DropReason),
    Management,
    TransportOnly,
    MalformedRecord,
    IncompleteMessage,
    OtherDirection,
    UnknownLinkType,
    LiveSender,
    NoReceiver,
}

impl Skip {
    pub const TRUNCATED: Self = Self::Dropped(DropReason::Truncated);
    pub const NOT_IP: Self = Self::Dropped(DropReason::NotIp);

    pub fn all() -> impl Iterator<Item = Self> {
        DropReason::ALL.iter().copied().map(Self::Dropped).chain([
            Self::Management,
            Self::TransportOnly,
            Self::MalformedRecord,
            Self::IncompleteMessage,
            Self::OtherDirection,
            Self::UnknownLinkType,
            Self::LiveSender,
            Self::NoReceiver,
        ])
    }

    /// The counter's name, which is stable.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Dropped(reason) => reason.name(),
            Self::Management => "management",
            Self::TransportOnly => "transport_only",
            Self::MalformedRecord => "malformed_record",
            Self::IncompleteMessage => "incomplete_message",
            Self::OtherDirection => "other_direction",
            Self::UnknownLinkType => "unknown_link_type",
            Self::LiveSender => "live_sender",
            Self::NoReceiver => "no_receiver",
        }
    }

    /// One sentence for a person.
    pub const fn meaning(self) -> &'static str {
        match self {
            Self::Dropped(reason) => reason.meaning(),
            Self::Management => "Subnet and connection management has no Ethernet form.",
            Self::TransportOnly => "An acknowledgement, RDMA or atomic operation carries no IP.",
            Self::MalformedRecord => "The InfiniBand headers contradict each other.",
            Self::IncompleteMessage => {
                "Part of a connected-mode message that lacks a packet, or a repeat of a part."
            }
            Self::OtherDirection => "The capture mixes Ethernet and InfiniBand interfaces.",
            Self::UnknownLinkType => "The record is neither Ethernet nor InfiniBand.",
            Self::LiveSender => "Its sender is live on the fabric, and is not impersonated.",
            Self::NoReceiver => "No live node has its destination address.",
        }
    }
}

impl From<DropReason> for Skip {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}
