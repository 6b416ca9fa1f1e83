//! The socket between `ipoib status` and the driver.
//!
//! It is abstract, so it belongs to the network namespace, as the interface does. Anyone may bind an
//! abstract name, so ours is random and is published as an alternative name of the interface, which
//! takes CAP_NET_ADMIN. The driver only ever writes to it.

use std::io::{self, Read};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::geteuid;
use rustix::rand::{GetRandomFlags, getrandom};
use serde_json::Value;

use super::client::Request;
use super::mailbox::Mailbox;
use super::server::{self, Protocol};
use super::status;
use crate::credentials::peer_user;
use crate::daemon::host::{HostInterface, InterfaceName, Kind};

const PREFIX: &str = "ipoib-status-";
const TIMEOUT: Duration = Duration::from_secs(8);
const RETRY_INTERVAL: Duration = Duration::from_millis(50);
const LONGEST_ANSWER: u64 = 64 << 20;

pub fn publish(interface: HostInterface) -> anyhow::Result<UnixListener> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let name = format!("{PREFIX}{}-{:016x}", geteuid().as_raw(), u64::from_ne_bytes(random));
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    listener.set_nonblocking(true)?;

    let names = interface.describe()?.map(|found| found.alternative_names).unwrap_or_default();
    for stale in names.iter().filter(|name| name.starts_with(PREFIX)) {
        interface.remove_alternative_name(stale)?;
    }
    interface
        .add_alternative_name(&name)
        .context("cannot give the interface an alternative name, which needs Linux 5.5")?;
    Ok(listener)
}

pub fn serve(listener: UnixListener, mailbox: &Mailbox) {
    let protocol = Protocol {
        name: "`ipoib status`",
        parse: |_| Request::ForStatus(<[u8]>::len),
        encode: |now| format!("{:#}\n", status::to_json(now)).into(),
        apology: Vec::new(),
    };
    server::serve(listener.into(), &protocol, || mailbox.ask_for_snapshot());
}

/// The status of the interface's driver. An answer that is cut off is asked for again.
pub fn ask(interface: &InterfaceName) -> anyhow::Result<Value> {
    let deadline = Instant::now() + TIMEOUT;
    loop {
        match serde_json::from_slice(&ask_once(interface)?) {
            Ok(status) => return Ok(status),
            Err(error) if !error.is_eof() => bail!(
                "cannot understand the driver of {interface} (is it of another version?): {error}"
            ),
            Err(_) if Instant::now() < deadline => thread::sleep(RETRY_INTERVAL),
            Err(_) => bail!(
                "the driver of {interface} breaks off its answer; it is stuck, or this user has \
                 too many connections to it (see `ss -xp`)"
            ),
        }
    }
}

fn ask_once(interface: &InterfaceName) -> anyhow::Result<Vec<u8>> {
    let Some(found) = HostInterface::find(interface)? else {
        bail!(
            "there is no interface {interface} in this network namespace; start it with \
             `ipoib up {interface}`, or name another"
        );
    };
    let not_running = || {
        anyhow!(
            "no ipoib driver is running for {interface} in this network namespace; start one with \
             `ipoib up`, or name another interface"
        )
    };
    let name = found.alternative_names.iter().find(|name| name.starts_with(PREFIX));
    let name = name.ok_or_else(not_running)?;
    let silent = |error: io::Error| match error.kind() {
        io::ErrorKind::ConnectionRefused => not_running(),
        _ => {
            anyhow!("the driver of {interface} does not answer ({error}); is its process stopped?")
        }
    };
    let stream = connect(name).map_err(silent)?;

    // A persistent interface keeps the name after its driver has gone, and anyone may bind it then.
    let owner = peer_user(&stream)?;
    let is_publisher = name.starts_with(&format!("{PREFIX}{}-", owner.as_raw()));
    if found.kind == Kind::PersistentTap && !is_publisher && !owner.is_root() {
        return Err(not_running());
    }
    let mut answer = Vec::new();
    stream.take(LONGEST_ANSWER).read_to_end(&mut answer).map_err(silent)?;
    Ok(answer)
}

fn connect(name: &str) -> io::Result<UnixStream> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let stream = UnixStream::from(socket);
    // The first also limits the wait for a place in a full backlog.
    stream.set_write_timeout(Some(TIMEOUT))?;
    stream.set_read_timeout(Some(TIMEOUT))?;
    net::connect(&stream, &SocketAddrUnix::new_abstract_name(name.as_bytes())?)?;
    Ok(stream)
}
