//! How the running daemon is reached from outside: `ipoib status` and `--metrics`.

pub mod endpoint;
pub mod mailbox;
pub mod metrics;
mod server;
pub mod snapshot;
mod status;
