//! How the running daemon is reached from outside: `ipoib status` and `--metrics`.

pub mod channel;
pub mod endpoint;
pub mod metrics;
pub mod report;
mod server;
pub mod snapshot;
