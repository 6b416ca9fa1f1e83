//! Finding the drivers of this network namespace, and asking them for their status.

use std::io::{self, ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use anyhow::bail;
use rustix::io::retry_on_intr;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use serde_json::Value;

use super::endpoint::PREFIX;
use crate::credentials::peer_user;
use crate::daemon::host::{Description, HostInterface, InterfaceName, Kind};

/// How long a driver may take to answer, unless the caller is in a hurry.
pub const PATIENCE: Duration = Duration::from_secs(8);
pub const RETRY_INTERVAL: Duration = Duration::from_millis(50);
/// What a driver still gets when another has used up the time that they share.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_ANSWER: usize = 64 << 20;

/// A driver that has taken a connection to the socket which its interface names.
pub struct Driver {
    pub interface: Description,
    /// The abstract name of its status socket.
    pub socket: String,
    /// Its other end is known to be the interface's driver. The status arrives here unasked.
    pub stream: UnixStream,
}

#[derive(Debug)]
pub enum Unreachable {
    NoInterface(String),
    /// For this interface, or for any.
    NoDriver(Option<String>),
    /// It is there, but takes no connection or gives no answer.
    Silent(String, io::Error),
    /// No interface was named, and none of these is `ib0`.
    Several(Vec<String>),
    Kernel(io::Error),
}

/// The driver of `interface`. With no name, that of `ib0`, or else the only one.
pub fn find(interface: Option<&InterfaceName>, deadline: Instant) -> Result<Driver, Unreachable> {
    if let Some(name) = interface {
        let found = HostInterface::find(name).map_err(Unreachable::Kernel)?;
        return connect(found.ok_or_else(|| Unreachable::NoInterface(name.to_string()))?, deadline);
    }
    let mut all = find_all(deadline)?;
    if all.len() > 1 && !is_default(&all[0].0) {
        return Err(Unreachable::Several(all.into_iter().map(|(name, _)| name).collect()));
    }
    all.swap_remove(0).1
}

/// An interface's name, and its driver.
pub type Found = (String, Result<Driver, Unreachable>);

/// Every driver, of which there is at least one: that of `ib0` first, and the others by name.
pub fn find_all(deadline: Instant) -> Result<Vec<Found>, Unreachable> {
    let interfaces = HostInterface::describe_all().map_err(Unreachable::Kernel)?;
    let mut all: Vec<_> = (interfaces.into_iter())
        .map(|interface| (interface.name.clone(), connect(interface, deadline)))
        .filter(|(_, driver)| !matches!(driver, Err(Unreachable::NoDriver(_))))
        .collect();
    all.sort_by_key(|(name, _)| (!is_default(name), name.clone()));
    if all.is_empty() { Err(Unreachable::NoDriver(None)) } else { Ok(all) }
}

pub fn is_default(name: &str) -> bool {
    name == InterfaceName::default().as_str()
}

fn connect(interface: Description, deadline: Instant) -> Result<Driver, Unreachable> {
    for socket in interface.alternative_names.iter().filter(|name| name.starts_with(PREFIX)) {
        match dial(socket, interface.kind, deadline) {
            Ok(stream) => return Ok(Driver { socket: socket.clone(), interface, stream }),
            Err(error) if error.kind() == ErrorKind::ConnectionRefused => {}
            Err(error) => return Err(Unreachable::Silent(interface.name, error)),
        }
    }
    Err(Unreachable::NoDriver(Some(interface.name)))
}

/// To an abstract name, whoever has it.
pub fn connect_to(name: &str, deadline: Instant) -> io::Result<UnixStream> {
    // An alternative name can be longer than any socket's.
    let address = SocketAddrUnix::new_abstract_name(name.as_bytes())
        .map_err(|_| ErrorKind::ConnectionRefused)?;
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    let stream = UnixStream::from(socket);
    // This limits the wait for a place in a full backlog.
    stream.set_write_timeout(Some(time_until(deadline)))?;
    retry_on_intr(|| net::connect(&stream, &address))?;
    Ok(stream)
}

/// A socket that is not the driver's counts as refusing.
fn dial(name: &str, interface: Kind, deadline: Instant) -> io::Result<UnixStream> {
    let stream = connect_to(name, deadline)?;
    // A persistent interface keeps the name after its driver has gone, and anyone may bind it then.
    let owner = peer_user(&stream)?;
    let is_publisher = name.starts_with(&format!("{PREFIX}{}-", owner.as_raw()));
    if interface == Kind::PersistentTap && !is_publisher && !owner.is_root() {
        return Err(ErrorKind::ConnectionRefused.into());
    }
    Ok(stream)
}

fn time_until(deadline: Instant) -> Duration {
    (deadline - Instant::now()).max(SHORTEST_WAIT)
}

impl Driver {
    /// An answer that is cut off is asked for again.
    pub fn status(mut self, deadline: Instant) -> anyhow::Result<Value> {
        let name = self.interface.name.clone();
        loop {
            let answer =
                self.read(deadline).map_err(|error| Unreachable::Silent(name.clone(), error))?;
            match serde_json::from_slice(&answer) {
                Ok(status) => return Ok(status),
                Err(error) if !error.is_eof() => bail!(
                    "cannot understand the driver of {name} (is it of another version?): {error}"
                ),
                Err(_) if Instant::now() < deadline => thread::sleep(RETRY_INTERVAL),
                Err(_) => bail!(
                    "the driver of {name} breaks off its answer; it is stuck, or this user has \
                     too many connections to it (see `ss -xp`)"
                ),
            }
            // It may have ended, and its successor may have another socket.
            let now = self.interface.interface.describe().map_err(Unreachable::Kernel)?;
            self = connect(now.ok_or_else(|| Unreachable::NoInterface(name.clone()))?, deadline)?;
        }
    }

    fn read(&mut self, deadline: Instant) -> io::Result<Vec<u8>> {
        let deadline = Instant::now() + time_until(deadline);
        let (mut answer, mut chunk) = (Vec::new(), vec![0; 1 << 16]);
        while answer.len() < LONGEST_ANSWER {
            let left = Some(deadline - Instant::now()).filter(|left| !left.is_zero());
            self.stream.set_read_timeout(Some(left.ok_or(ErrorKind::TimedOut)?))?;
            match self.stream.read(&mut chunk) {
                Ok(0) => break,
                Ok(len) => answer.extend_from_slice(&chunk[..len]),
                Err(error) if error.kind() == ErrorKind::ConnectionReset => break,
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Ok(answer)
    }
}

impl fmt::Display for Unreachable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoInterface(name) => write!(
                f,
                "there is no interface {name} in this network namespace; start it with \
                 `ipoib up {name}`, or name another"
            ),
            Self::NoDriver(Some(name)) => write!(
                f,
                "no ipoib driver is running for {name} in this network namespace; start one with \
                 `ipoib up`, or name another interface"
            ),
            Self::NoDriver(None) => write!(
                f,
                "no ipoib driver is running in this network namespace; start one with `ipoib up`"
            ),
            Self::Silent(name, error) => {
                write!(f, "the driver of {name} does not answer ({error}); is its process stopped?")
            }
            Self::Several(names) => {
                write!(f, "several drivers are running, for {}; name one", names.join(", "))
            }
            Self::Kernel(error) => write!(
                f,
                "cannot ask the kernel about its interfaces: {error}; allow this process netlink \
                 sockets"
            ),
        }
    }
}

impl std::error::Error for Unreachable {}
