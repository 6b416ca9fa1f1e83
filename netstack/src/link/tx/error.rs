//! Why a frame was not sent.

use core::fmt;

use crate::DropReason;

/// Why [`Link::send`](crate::Link::send) did not send a frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum SendError {
    /// The send pool is full. Nothing was counted: poll, and offer the frame again.
    Busy,
    /// The frame was dropped, and counted under this reason.
    Dropped(DropReason),
}

impl From<DropReason> for SendError {
    fn from(reason: DropReason) -> Self {
        Self::Dropped(reason)
    }
}

impl fmt::Display for SendError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy => "The send pool is full; poll the link and try again.",
            Self::Dropped(reason) => reason.meaning(),
        })
    }
}

impl core::error::Error for SendError {}
