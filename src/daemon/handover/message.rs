//! What two processes say to each other. The next release must understand all of it, so a field may
//! be added, with a default, but none may change its name or meaning within a version.

use std::ffi::OsString;
use std::net::SocketAddr;

use ipoib_netstack::Counters;
use ipoib_netstack::internal::Heritage;
use serde::{Deserialize, Serialize};

use crate::daemon::frontend::{GuestPort, Setup};
use crate::daemon::port;

pub const VERSION: u32 = 1;

/// In the order in which they are said.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Message {
    /// The running driver speaks first, so that a later release learns which version to answer in.
    Hello {},
    Reload {},
    TakeOver {},
    Offer(Box<Offer>),
    /// The successor has joined its groups, and can carry all that the predecessor does.
    Ready {
        pid: u32,
    },
    /// The predecessor has stopped reading the interface, and this is its last state.
    Duty(Box<Heritage>),
    /// It is also the answer to the next.
    Carrying {},
    /// The predecessor has delivered its stragglers.
    Parting {},
    /// The predecessor will not come back.
    Farewell(Box<Farewell>),
    /// From the successor to the client of a reload.
    Reloaded {},
    /// In place of any other message: why the sender does not go on.
    Refusal(String),

    /// The first message to a starter, from a driver that has yet to give up root.
    Recipe {
        program: OsString,
        arguments: Vec<OsString>,
        file: String,
    },
    /// To a starter: launch a successor, with the file as it is now or as it was.
    Start {
        rereads: bool,
    },
    /// To a starter: end the successor, which has failed.
    Abandon {},
    /// From a starter to the successor: the text to use instead of reading the file.
    Launch {
        file: Option<String>,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Offer {
    /// The interface's name in the predecessor's settings. It may have been renamed since.
    pub interface: String,
    pub port: port::Predecessor,
    pub setup: Setup,
    pub heritage: Heritage,
    /// The partitions that carry traffic, by VLAN id, with `None` for the untagged one.
    #[serde(default)]
    pub working: Vec<Option<u16>>,
    /// The setting for which [`Descriptor::Metrics`] was bound.
    #[serde(default)]
    pub metrics: Option<SocketAddr>,
    /// How many reloads for want of root came in a row.
    #[serde(default)]
    pub renewals: u32,
    /// The sockets for vhost-user. The successor makes its own, and puts them in their places.
    #[serde(default)]
    pub guests: Vec<GuestPort>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Farewell {
    pub counters: Counters,
    /// How often an adapter came back, and a spare port took over.
    pub reopens: u64,
    pub failovers: u64,
    /// Whether the capture ends with a whole record.
    pub is_capture_whole: bool,
}

/// What a descriptor that comes with a message is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Descriptor {
    Tap,
    /// One for each, in order, if the TAP can have several.
    Queue,
    Status,
    Control,
    Metrics,
    Capture,
    Lifeline,
    Client,
    Channel,
    /// One that a later release sends, and this one closes.
    #[serde(other)]
    Unknown,
}
