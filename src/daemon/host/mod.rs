//! What the kernel knows about the host's interfaces, read and changed over netlink.

mod interface;
mod monitor;
mod names;
mod netlink;

pub use interface::HostInterface;
pub use monitor::{HostView, Monitor};
pub use names::InterfaceName;
