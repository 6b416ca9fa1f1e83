//! The TAP's offloads: checksums and segmentation that the kernel leaves to us.

use std::io;
use std::os::fd::BorrowedFd;

use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::internal::wire::virtio::Offload;

use super::ioctl;

/// Earlier kernels may hand merged datagrams uncut to a tunnel's socket, such as VXLAN's.
const CUTS_UDP_SAFELY: [u32; 2] = [6, 9];

/// For a TAP with the virtio header.
pub fn enable(tun: BorrowedFd<'_>) -> io::Result<()> {
    ioctl::set_header_len(tun, Offload::LEN)?;
    let tcp = libc::TUN_F_CSUM | libc::TUN_F_TSO4 | libc::TUN_F_TSO6;
    // UDP segmentation came with Linux 6.2.
    ioctl::set_offloads(tun, tcp | libc::TUN_F_USO4 | libc::TUN_F_USO6)
        .or_else(|_| ioctl::set_offloads(tun, tcp))
}

pub fn disable(tun: BorrowedFd<'_>) -> io::Result<()> {
    ioctl::set_offloads(tun, 0)
}

/// What a kernel of this release takes in merged frames.
pub fn merging() -> Merging {
    merging_for(&rustix::system::uname().release().to_string_lossy())
}

fn merging_for(kernel_release: &str) -> Merging {
    let version = kernel_release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok());
    if version.ge(CUTS_UDP_SAFELY) { Merging::TcpAndUdp } else { Merging::Tcp }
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
