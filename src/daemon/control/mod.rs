//! How the running daemon is reached from outside: `ipoib status` and `--metrics`.

mod client;
pub mod endpoint;
mod http;
pub mod mailbox;
pub mod metrics;
mod server;
pub mod snapshot;
mod status;
