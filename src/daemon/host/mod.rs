//! What the kernel knows about the host's interfaces, read and changed over netlink.

mod bridge;
mod description;
mod groups;
mod interface;
mod names;
mod netlink;
mod rdma;
mod topology;
mod watch;

pub use description::{HostInterface, Kind};
pub use names::InterfaceName;
pub use netlink::Notifications;
pub use watch::{HostView, Watch};
