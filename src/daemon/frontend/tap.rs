//! The TAP device: creating and configuring it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::sync::Arc;

use anyhow::{Context, anyhow, bail};
use ipoib_netstack::MacAddress;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;

use super::controls::Controls;
use super::ioctl;
use crate::daemon::host::{HostInterface, InterfaceName, Kind};
use crate::daemon::settings::Settings;

const TUN_PATH: &str = "/dev/net/tun";
/// A full queue holds senders back instead of dropping. Kernels before 7.3 ignore it.
const IFF_BACKPRESSURE: libc::c_int = 0x80;
/// Earlier kernels may hand merged datagrams uncut to a tunnel's socket, such as VXLAN's.
const CUTS_UDP_SAFELY: [u32; 2] = [6, 9];

/// An open TAP device. Reads and writes never block.
pub struct Tap {
    file: Arc<OwnedFd>,
    interface: HostInterface,
    persists: bool,
    merging: Option<Merging>,
}

impl Tap {
    /// Creates and configures the interface, which starts with no carrier.
    pub fn create(settings: &Settings, mac: MacAddress, mtu: usize) -> anyhow::Result<Self> {
        let bridge = check_host(settings)?;
        let name = &settings.name();
        let (offload, persists) =
            (settings.no_offload != Some(true), settings.persist == Some(true));
        let file = if offload { attach(name, persists) } else { ioctl::attach_plain(name) };
        let file = file.map_err(|error| explain(name, &error))?;
        ioctl::set_carrier(file.as_fd(), false)
            .context("cannot control the TAP's carrier, which needs Linux 5.0 or later")?;
        let merging = set_offloads(file.as_fd(), offload)
            .context("cannot set the TAP's offloads; try --no-offload")?;
        let found = HostInterface::find(name)?
            .with_context(|| format!("{name} has vanished; start the driver again"))?;
        let interface = found.interface;

        (interface.set_mac(mac).and_then(|()| interface.set_mtu(mtu)))
            .and_then(|()| interface.set_up())
            .with_context(|| format!("cannot configure {name}, which takes CAP_NET_ADMIN"))?;
        for &cidr in &settings.address {
            let ipv6_hint = " (is IPv6 disabled, or the MTU under 1280?)";
            let hint = if cidr.addr().is_ipv6() { ipv6_hint } else { "" };
            let failure = || format!("cannot give {name} the address {cidr}{hint}");
            interface.add_address(cidr).with_context(failure)?;
        }
        if let Some(bridge) = bridge {
            interface.join_bridge(bridge).map_err(|error| {
                anyhow!(
                    "cannot bridge {name}: {error}; check that the bridge still exists and takes \
                     ports (`bridge link`)"
                )
            })?;
        }
        Ok(Self { file: file.into(), interface, persists, merging })
    }

    /// Applies `--persist`. This comes last, so that a failed start leaves no interface behind.
    pub fn commit(&self) -> io::Result<()> {
        if self.persists { ioctl::set_persistent(self.as_fd()) } else { Ok(()) }
    }

    pub fn interface(&self) -> HostInterface {
        self.interface
    }

    /// What the kernel takes in merged frames. `None` without offloads.
    pub fn merging(&self) -> Option<Merging> {
        self.merging
    }

    /// `mtu` is the one that it was created with.
    pub fn controls(&self, mtu: usize) -> Controls {
        Controls::new(Arc::downgrade(&self.file), self.interface, mtu)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Checks that the interface's name is free, and finds the bridge that the settings name. It needs
/// no privilege, and changes nothing.
pub fn check_host(settings: &Settings) -> anyhow::Result<Option<HostInterface>> {
    let name = &settings.name();
    let found = HostInterface::find(name).map_err(|error| {
        anyhow!(
            "cannot ask the kernel about its interfaces: {error}; allow this process netlink sockets"
        )
    })?;
    match found {
        Some(found) if found.kind != Kind::PersistentTap => return Err(taken(name)),
        Some(_) if settings.persist != Some(true) => bail!(
            "the interface name {name} is taken by a persistent TAP; add --persist to use it, \
             remove it with `ip link delete {name}`, or choose another name"
        ),
        _ => {}
    }
    let Some(name) = &settings.bridge else { return Ok(None) };
    match HostInterface::find(name)? {
        Some(found) if matches!(found.kind, Kind::Bridge { .. }) => Ok(Some(found.interface)),
        Some(_) => bail!("{name} is not a bridge; give --bridge a Linux bridge"),
        None => bail!("there is no bridge {name}; create it with `ip link add {name} type bridge`"),
    }
}

/// What every operation on the TAP fails with after `ip link delete`.
pub fn deleted() -> anyhow::Error {
    anyhow!("the interface was deleted; start the driver again to get it back")
}

fn attach(name: &InterfaceName, persists: bool) -> io::Result<OwnedFd> {
    let tun =
        File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(TUN_PATH)?;
    let exclusive = if persists { 0 } else { libc::IFF_TUN_EXCL };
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
