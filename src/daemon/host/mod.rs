//! What the kernel knows about the host's interfaces, read and changed over netlink.

mod addresses;
mod bridge;
mod description;
mod groups;
mod interface;
mod names;
mod neighbours;
mod netlink;
mod rdma;
pub mod routes;
mod topology;
mod udev;
mod watch;

pub use description::{Description, HostInterface, Kind};
pub use names::InterfaceName;
pub use netlink::Notifications;
pub use watch::{HostView, Watch};
