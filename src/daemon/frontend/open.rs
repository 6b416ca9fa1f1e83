//! Opening the TAP's descriptors: one for the interface, and one for each queue if it has several.
//!
//! Linux moves a flow to the queue on which its last answer was written, which can reorder it. A
//! write to a detached queue does not do that. So with several queues, the interface's own
//! descriptor is detached, and takes all writes.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, anyhow};

use super::ioctl;
use super::tap::{check_name, deleted, taken};
use crate::daemon::host::{HostInterface, InterfaceName};
use crate::daemon::settings::Settings;

const TUN_PATH: &str = "/dev/net/tun";
/// A full queue holds senders back instead of dropping. Kernels before 7.3 ignore it.
const IFF_BACKPRESSURE: libc::c_int = 0x80;
const ALWAYS: libc::c_int = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_NO_CARRIER;
const OFFLOADED: libc::c_int = libc::IFF_VNET_HDR | IFF_BACKPRESSURE;

/// Creates the interface with no carrier, or attaches to a persistent one.
pub fn interface(settings: &Settings) -> anyhow::Result<OwnedFd> {
    check_name(settings)?;
    let name = &settings.name();
    // A persistent one cannot change its kind.
    let found = HostInterface::find(name)?;
    let has_queues = found.map_or(settings.workers() > 1, |found| found.tap_queues.is_some());
    let is_plain = settings.no_offload == Some(true);
    let flag = |is_set: bool, flag| if is_set { flag } else { 0 };
    let flags = flag(!is_plain, OFFLOADED)
        | flag(has_queues, libc::IFF_MULTI_QUEUE)
        | flag(settings.persist != Some(true), libc::IFF_TUN_EXCL);
    let file = match is_plain && !has_queues {
        true => ioctl::attach_plain(name),
        false => attach(name.as_str(), flags),
    };
    let file = file.map_err(|error| explain(name, &error))?;
    ioctl::set_carrier(file.as_fd(), false)
        .context("cannot control the TAP's carrier, which needs Linux 5.0 or later")?;
    if has_queues {
        ioctl::detach_queue(file.as_fd()).map_err(|error| explain(name, &error))?;
    }
    Ok(file)
}

/// Adds a queue to the interface that `tap` belongs to.
pub fn queue(tap: BorrowedFd<'_>) -> anyhow::Result<OwnedFd> {
    let (name, flags) = ioctl::attachment(tap).map_err(|_| deleted())?;
    attach(&name, flags & (OFFLOADED | libc::IFF_MULTI_QUEUE)).map_err(|error| {
        anyhow!("cannot add a queue to {name}: {error}; run as root, or lower --threads")
    })
}

fn attach(name: &str, flags: libc::c_int) -> io::Result<OwnedFd> {
    let tun =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(TUN_PATH)?;
    ioctl::attach(tun.as_fd(), name, ALWAYS | flags)?;
    Ok(tun.into())
}

fn explain(name: &InterfaceName, error: &io::Error) -> anyhow::Error {
    match error.raw_os_error() {
        Some(libc::EBUSY | libc::EEXIST) => taken(name),
        Some(libc::EPERM) => anyhow!(
            "no permission to create the interface {name}; run as root, or with CAP_NET_ADMIN and \
             access to {TUN_PATH}"
        ),
        Some(libc::EACCES) => anyhow!(
            "no permission to open {TUN_PATH}; run as root, or with CAP_NET_ADMIN after \
             `chmod 0666 {TUN_PATH}`"
        ),
        Some(libc::ENOENT | libc::ENODEV | libc::ENXIO) => anyhow!(
            "{TUN_PATH} is not available; run `modprobe tun`, or give the container \
             `--device {TUN_PATH}`"
        ),
        _ => anyhow!("cannot create the interface {name}: {error}; `ipoib doctor` may say why"),
    }
}
