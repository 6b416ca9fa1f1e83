//! The process itself: its signals, its user, its threads, its service manager, its log and its output.

pub mod logging;
pub mod output;
pub mod signals;
pub mod stderr;
pub mod systemd;
pub mod threads;
pub mod user;
