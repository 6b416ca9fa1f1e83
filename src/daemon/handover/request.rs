//! Calling on a running driver, to take its interface or to have it reload.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use anyhow::bail;

use super::channel::{Broken, Channel, Descriptors};
use super::message::Message;
use crate::credentials::peer_user;
use crate::daemon::control::drivers::{self, Driver, PATIENCE, Unreachable};
use crate::daemon::control::endpoint::control_name;
use crate::daemon::host::InterfaceName;

/// More than a whole handover can take, since the driver does one at a time.
const TURN_LIMIT: Duration = Duration::from_secs(60);

/// Returns when a new process has replaced the driver, with the name of its interface.
pub fn reload(interface: Option<&InterfaceName>) -> anyhow::Result<String> {
    let driver = drivers::find(interface, Instant::now() + PATIENCE)?;
    let name = driver.interface.name.clone();
    match request(&call(driver)?, &Message::Reload {}) {
        Ok((Message::Reloaded {}, _)) => Ok(name),
        other => {
            let broken = other.err().unwrap_or_else(Broken::out_of_turn);
            Err(broken.blame(&format!("the driver of {name}")))
        }
    }
}

/// Waits for the driver's greeting, and returns its answer to `wish`.
pub(super) fn request(channel: &Channel, wish: &Message) -> Result<(Message, Descriptors), Broken> {
    let Message::Hello {} = channel.receive(TURN_LIMIT)? else { return Err(Broken::out_of_turn()) };
    channel.send(wish)?;
    channel.receive_with(Some(TURN_LIMIT))
}

/// Connects to the driver's control socket.
pub(super) fn call(driver: Driver) -> anyhow::Result<Channel> {
    let (name, socket) = (driver.interface.name.clone(), control_name(&driver.socket));
    let (owner, deadline) = (peer_user(&driver.stream)?, Instant::now() + PATIENCE);
    // A driver that is busy with another handover gives its status, and one that hangs does not.
    driver.status(deadline)?;
    match drivers::connect_to(&socket, deadline) {
        // Beside a driver that has no such socket, anyone may have bound its name.
        Ok(stream) if peer_user(&stream)? == owner => Ok(Channel::new(stream)),
        Err(error) if error.kind() != ErrorKind::ConnectionRefused => {
            Err(Unreachable::Silent(name, error).into())
        }
        _ => bail!(
            "the driver of {name} is of an earlier release, which cannot hand over or reload, so \
             nothing was changed; stop it and start it again when a short outage is acceptable"
        ),
    }
}
