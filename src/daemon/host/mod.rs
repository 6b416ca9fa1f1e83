//! What the kernel knows about the host's interfaces, read and changed over netlink.

mod interface;
mod monitor;
mod names;
mod netlink;

pub use interface::Interface as HostInterface;
pub use monitor::{HostView, Monitor};
pub use names::InterfaceName;
