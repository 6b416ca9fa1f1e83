//! The settings of `ipoib up`. Each is declared once, in `declared.rs`. Its flag, its key in the
//! configuration file, its line of `--check` and its entry in the manual page follow from that.

mod declared;
pub mod file;
mod key;
mod link_local;
pub mod parse;

#[cfg(feature = "vhost-user")]
pub use declared::MOST_GUEST_SOCKETS;
pub use declared::Settings;
pub use link_local::LinkLocal;
