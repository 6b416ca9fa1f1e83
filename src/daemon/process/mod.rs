//! The process among others: its signals, its user, its service manager and its log.

pub mod logging;
pub mod signals;
pub mod systemd;
pub mod user;
