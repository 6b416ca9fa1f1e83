//! Creating the TAP device.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, anyhow, bail};
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;

use super::ioctl;
use crate::daemon::host::{HostInterface, InterfaceName};

const TUN_PATH: &str = "/dev/net/tun";
/// A full queue holds senders back instead of dropping. Kernels before 7.3 ignore it.
const IFF_BACKPRESSURE: libc::c_int = 0x80;
/// Earlier kernels may hand merged datagrams uncut to a tunnel's socket, such as VXLAN's.
const CUTS_UDP_SAFELY: [u32; 2] = [6, 9];

#[derive(Clone, Copy, Debug)]
pub struct TapOptions {
    /// Frames carry a virtio header, and may be unsegmented or lack checksums.
    pub offload: bool,
    /// The interface outlives the process, and one that did is used again.
    pub persist: bool,
}

/// An open TAP device. Reads and writes never block.
pub struct Tap {
    file: OwnedFd,
    interface: HostInterface,
    persists: bool,
    merging: Option<Merging>,
}

impl Tap {
    /// The interface starts with no carrier.
    pub fn create(name: &InterfaceName, options: TapOptions) -> anyhow::Result<Self> {
        ensure_name_is_free(name, options)?;
        let file = if options.offload { attach(name, options) } else { ioctl::attach_plain(name) };
        let file = file.map_err(|error| explain(name, &error))?;
        ioctl::set_carrier(file.as_fd(), false)
            .context("cannot control the TAP's carrier, which needs Linux 5.0 or later")?;
        let merging = set_offloads(file.as_fd(), options.offload)
            .context("cannot set the TAP's offloads; try --no-offload")?;
        let description =
            HostInterface::find(name)?.with_context(|| format!("{name} has vanished"))?;
        Ok(Self { file, interface: description.interface, persists: options.persist, merging })
    }

    /// Called once the set-up has succeeded, so that a failed start leaves nothing behind.
    pub fn commit(&self) -> io::Result<()> {
        if self.persists { ioctl::set_persistent(self.as_fd()) } else { Ok(()) }
    }

    pub fn interface(&self) -> HostInterface {
        self.interface
    }

    pub fn has_offload(&self) -> bool {
        self.merging.is_some()
    }

    /// What the kernel takes in merged frames. `None` without offloads.
    pub fn merging(&self) -> Option<Merging> {
        self.merging
    }

    pub fn set_carrier(&self, on: bool) -> io::Result<()> {
        ioctl::set_carrier(self.as_fd(), on)?;
        // The kernel acts on a carrier later, or when someone asks about the interface.
        drop(self.interface.describe());
        Ok(())
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Needs no privilege, and changes nothing.
pub fn ensure_name_is_free(name: &InterfaceName, options: TapOptions) -> anyhow::Result<()> {
    match HostInterface::find(name).context("cannot ask the kernel about its interfaces")? {
        None => Ok(()),
        Some(found) if found.is_persistent_tap && options.persist => Ok(()),
        Some(found) if found.is_persistent_tap => bail!(
            "the interface name {name} is taken by a persistent TAP; add --persist to use it, \
             remove it with `ip link delete {name}`, or choose another name"
        ),
        Some(_) => Err(taken(name)),
    }
}

fn attach(name: &InterfaceName, options: TapOptions) -> io::Result<OwnedFd> {
    let tun =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(TUN_PATH)?;
    let exclusive = if options.persist { 0 } else { libc::IFF_TUN_EXCL };
    let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | libc::IFF_NO_CARRIER;
    ioctl::attach(tun.as_fd(), name, flags | exclusive | IFF_BACKPRESSURE)?;
    Ok(tun.into())
}

/// Sets everything, since a persistent interface remembers what its last user chose.
fn set_offloads(tun: BorrowedFd<'_>, offload: bool) -> io::Result<Option<Merging>> {
    if !offload {
        return ioctl::set_offloads(tun, 0).map(|()| None);
    }
    ioctl::set_header_len(tun, Offload::LEN)?;
    let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
    // UDP segmentation came with Linux 6.2.
    match ioctl::set_offloads(tun, tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6) {
        Ok(()) => Ok(Some(merging_for(&rustix::system::uname().release().to_string_lossy()))),
        Err(_) => ioctl::set_offloads(tun, tcp).map(|()| Some(Merging::Tcp)),
    }
}

fn merging_for(kernel_release: &str) -> Merging {
    let version = kernel_release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    if version.ge(CUTS_UDP_SAFELY) { Merging::TcpAndUdp } else { Merging::Tcp }
}

fn taken(name: &InterfaceName) -> anyhow::Error {
    let other = if name.as_str() == "ipoib0" { "ipoib1" } else { "ipoib0" };
    anyhow!(
        "the interface name {name} is taken: such an interface already exists; choose another, \
         as in `ipoib up {other}`"
    )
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn udp_is_merged_only_for_kernels_that_cut_it_before_tunnels() {
        for release in ["6.9.0", "6.12.38+deb13-amd64", "7.0-rc1"] {
            assert_eq!(merging_for(release), Merging::TcpAndUdp, "{release}");
        }
        for release in ["6.8.0-51-generic", "5.14.0-503.el9.x86_64", "6", "unknown"] {
            assert_eq!(merging_for(release), Merging::Tcp, "{release}");
        }
    }
}
