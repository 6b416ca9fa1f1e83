//! Reports to the service manager (sd_notify(3)), without ever waiting for it.

use std::collections::VecDeque;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{env, io};

use crate::usage::printable;

/// How soon a message is offered again to a manager that did not take it.
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Does nothing where no manager listens.
#[derive(Default)]
pub struct Supervisor(Option<Manager>);

struct Manager {
    socket: UnixDatagram,
    address: SocketAddr,
    /// The latest value of each variable, in order.
    unsent: VecDeque<(&'static str, String)>,
    retry_at: Instant,
    has_warned: bool,
}

impl Supervisor {
    /// Connects at once, since the socket may be out of reach after root is dropped.
    pub fn from_environment() -> Self {
        let Some(name) = env::var_os("NOTIFY_SOCKET") else { return Self(None) };
        let address = match name.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&name),
        };
        let warn = |error: &io::Error| {
            let name = name.display();
            log::warn!("cannot reach the service manager at {name}: {error}; check NOTIFY_SOCKET");
        };
        Self(address.and_then(Manager::connect).inspect_err(warn).ok())
    }

    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    /// Sends one assignment, such as `READY=1`, or keeps it for [`Supervisor::retry`].
    pub fn notify(&mut self, variable: &'static str, value: &str) {
        let Some(manager) = &mut self.0 else { return };
        manager.unsent.retain(|&(other, _)| other != variable);
        manager.unsent.push_back((variable, printable(value)));
        manager.send();
    }

    /// Sends what the manager had no room for. Returns how soon it must be called again, if at all.
    #[inline]
    pub fn retry(&mut self) -> Option<Duration> {
        let manager = self.0.as_mut().filter(|manager| !manager.unsent.is_empty())?;
        if manager.retry_at <= Instant::now() {
            manager.send();
        }
        Some(RETRY_INTERVAL)
    }
}

impl Manager {
    fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = UnixDatagram::unbound()?;
        socket.connect_addr(&address)?;
        socket.set_nonblocking(true)?;
        let (unsent, retry_at) = (VecDeque::new(), Instant::now());
        Ok(Self { socket, address, unsent, retry_at, has_warned: false })
    }

    fn send(&mut self) {
        self.retry_at = Instant::now() + RETRY_INTERVAL;
        while let Some((variable, value)) = self.unsent.front() {
            let message = format!("{variable}={value}");
            let result = self.socket.send(message.as_bytes()).or_else(|error| {
                // A manager that has executed itself again has a new socket at the old address.
                self.socket.connect_addr(&self.address).map_err(|_| error)?;
                self.socket.send(message.as_bytes())
            });
            match result {
                Ok(_) => drop(self.unsent.pop_front()),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return,
                Err(_) if self.has_warned => return,
                Err(error) => {
                    self.has_warned = true;
                    return log::warn!(
                        "cannot tell the service manager {message}: {error}; it is tried again \
                         until the manager is back"
                    );
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::iter;

    use super::*;

    fn listen(address: &SocketAddr) -> UnixDatagram {
        let socket = UnixDatagram::bind_addr(address).unwrap();
        socket.set_nonblocking(true).unwrap();
        socket
    }

    /// Reads until the supervisor has nothing left to send.
    fn hear(manager: &UnixDatagram, supervisor: &mut Supervisor) -> Vec<String> {
        let (mut heard, mut buffer) = (Vec::new(), [0; 64]);
        loop {
            let is_done = supervisor.retry().is_none();
            heard.extend(iter::from_fn(|| {
                let len = manager.recv(&mut buffer).ok()?;
                String::from_utf8(buffer[..len].into()).ok()
            }));
            if is_done {
                return heard;
            }
        }
    }

    fn pair(name: &str) -> (SocketAddr, UnixDatagram, Supervisor) {
        let name = format!("ipoib-test-{name}-{}", std::process::id());
        let address = SocketAddr::from_abstract_name(name).unwrap();
        let manager = listen(&address);
        (address.clone(), manager, Supervisor(Some(Manager::connect(address).unwrap())))
    }

    #[test]
    fn a_busy_manager_later_hears_of_readiness_and_the_latest_status() {
        let (_, manager, mut supervisor) = pair("busy");
        while supervisor.retry().is_none() {
            supervisor.notify("STATUS", "filler");
        }
        supervisor.notify("READY", "1");
        supervisor.notify("STATUS", "a\nMAINPID=1");
        let mut heard = hear(&manager, &mut supervisor);
        heard.dedup();
        assert_eq!(heard, ["STATUS=filler", "READY=1", r"STATUS=a\nMAINPID=1"]);
    }

    #[test]
    fn a_manager_that_returns_hears_what_it_missed() {
        let (address, manager, mut supervisor) = pair("returning");
        drop(manager);
        supervisor.notify("READY", "1");
        assert_eq!(hear(&listen(&address), &mut supervisor), ["READY=1"]);
    }
}
