//! How the running daemon is reached from outside: its sockets, `ipoib status` and `--metrics`.

mod client;
pub mod drivers;
pub mod endpoint;
mod http;
pub mod mailbox;
pub mod metrics;
mod server;
pub mod snapshot;
pub mod sockets;
mod status;
