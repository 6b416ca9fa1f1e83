//! The driver's two sockets: one that only gives the status, and one for takeovers and reloads.
//!
//! They are abstract, so they belong to the network namespace, as the interface does. Anyone may bind
//! an abstract name, so ours is random and is published as an alternative name of the interface, which
//! takes CAP_NET_ADMIN.

use std::io;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener};

use anyhow::Context;
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};

use super::client::Request;
use super::mailbox::Mailbox;
use super::server::{self, Protocol};
use super::status;
use crate::daemon::host::HostInterface;
use crate::daemon::process::threads::Doorbell;

pub(super) const PREFIX: &str = "ipoib-status-";

pub fn control_name(status: &str) -> String {
    format!("{status}-control")
}

/// Returns the status socket and the control socket.
pub fn publish(interface: HostInterface) -> anyhow::Result<(OwnedFd, OwnedFd)> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let name = format!("{PREFIX}{}-{:016x}", geteuid().as_raw(), u64::from_ne_bytes(random));
    let (status, control) = (listen(&name)?, listen(&control_name(&name))?);

    let names = interface.describe()?.map(|found| found.alternative_names).unwrap_or_default();
    for stale in names.iter().filter(|name| name.starts_with(PREFIX)) {
        interface.remove_alternative_name(stale)?;
    }
    interface
        .add_alternative_name(&name)
        .context("cannot give the interface an alternative name, which needs Linux 5.5")?;
    Ok((status, control))
}

fn listen(name: &str) -> io::Result<OwnedFd> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true)?;
    Ok(listener.into())
}

pub fn serve(listener: &OwnedFd, retirement: &Doorbell, mailbox: &Mailbox) {
    let protocol = Protocol {
        name: "`ipoib status`",
        parse: |_| Request::ForStatus(<[u8]>::len),
        encode: |now| format!("{:#}\n", status::to_json(now)).into(),
        apology: Vec::new(),
    };
    server::serve(listener, retirement, &protocol, || mailbox.ask_for_snapshot());
}
