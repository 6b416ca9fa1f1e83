//! The process itself: its signals, its user, its service manager, its log and its output.

pub mod logging;
pub mod output;
pub mod signals;
pub mod systemd;
pub mod user;
