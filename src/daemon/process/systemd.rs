//! Reports to the service manager (sd_notify(3)).

use std::env;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

/// Does nothing where no manager listens.
#[derive(Default)]
pub struct Supervisor(Option<UnixDatagram>);

impl Supervisor {
    /// Connects at once, since the socket may be out of reach after root is dropped.
    pub fn from_environment() -> Self {
        let Some(name) = env::var_os("NOTIFY_SOCKET") else { return Self(None) };
        let connect = || {
            let address = match name.as_bytes().strip_prefix(b"@") {
                Some(name) => SocketAddr::from_abstract_name(name)?,
                None => SocketAddr::from_pathname(&name)?,
            };
            let socket = UnixDatagram::unbound()?;
            socket.connect_addr(&address)?;
            socket.set_nonblocking(true)?;
            Ok(socket)
        };
        let warn = |error: &std::io::Error| {
            log::warn!("cannot reach the service manager at {}: {error}", name.display());
        };
        Self(connect().inspect_err(warn).ok())
    }

    pub fn is_present(&self) -> bool {
        self.0.is_some()
    }

    /// Sends one assignment, such as `READY=1`.
    pub fn notify(&self, message: &str) {
        let message = message.replace('\n', " ");
        if let Some(Err(error)) = self.0.as_ref().map(|socket| socket.send(message.as_bytes())) {
            log::warn!("cannot tell the service manager {message}: {error}");
        }
    }
}
