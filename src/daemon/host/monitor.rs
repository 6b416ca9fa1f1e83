//! Follows what the host does to our interface: addresses, forwarding, its MAC and its bridge.

use std::convert::Infallible;
use std::io;
use std::os::fd::OwnedFd;

use ipoib_netstack::MacAddress;
use rustix::io::Errno;
use rustix::net::{self, RecvFlags};

use super::interface::{AssignedAddress, HostInterface};
use super::netlink;

const MAX_ADDRESSES: usize = 1024;

/// The host's side of the interface at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostView {
    pub addresses: Vec<AssignedAddress>,
    pub mtu: usize,
    pub forwards_ipv6: bool,
    /// The MAC at which the host answers for these addresses. `None` on a port of a bridge or bond.
    pub mac: Option<MacAddress>,
}

pub struct Monitor {
    interface: HostInterface,
    notifications: OwnedFd,
}

impl Monitor {
    pub fn new(interface: HostInterface) -> io::Result<Self> {
        let groups = [
            libc::RTNLGRP_LINK,
            libc::RTNLGRP_IPV4_IFADDR,
            libc::RTNLGRP_IPV6_IFADDR,
            libc::RTNLGRP_IPV6_NETCONF,
        ];
        let notifications = netlink::open(groups.iter().map(|group| 1 << (group - 1)).sum())?;
        Ok(Self { interface, notifications })
    }

    /// Reads everything afresh, so that a lost notification does no harm.
    pub fn view(&self) -> io::Result<HostView> {
        let Some(description) = self.interface.describe()? else { return Ok(HostView::default()) };
        Ok(HostView {
            addresses: self.interface.addresses(MAX_ADDRESSES)?,
            mtu: description.mtu,
            forwards_ipv6: self.interface.forwards_ipv6(),
            mac: description.mac.filter(|_| !description.is_enslaved),
        })
    }

    /// Shows `report` the view whenever it may have changed. A burst of changes counts once.
    pub fn follow(&self, report: impl Fn(HostView)) -> io::Result<Infallible> {
        let (mut buffer, mut changed) = (vec![0; netlink::DATAGRAM_LEN], false);
        loop {
            let flags = if changed { RecvFlags::DONTWAIT } else { RecvFlags::empty() };
            match net::recv(&self.notifications, &mut buffer[..], flags) {
                Ok((len, _)) => {
                    // Link and address messages both hold the index at offset 4.
                    let index = self.interface.index().to_ne_bytes();
                    changed |= netlink::messages(&buffer[..len]).any(|message| {
                        message.message_type() == libc::RTM_NEWNETCONF
                            || message.payload().get(4..8) == Some(&index)
                    });
                }
                Err(Errno::NOBUFS) => changed = true,
                Err(Errno::INTR) => {}
                Err(Errno::AGAIN) => {
                    changed = false;
                    report(self.view()?);
                }
                Err(error) => return Err(error.into()),
            }
        }
    }
}
