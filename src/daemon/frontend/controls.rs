//! What the interface shows of the link: its MTU, speed and carrier.
//!
//! Setting any of them waits for a lock that the whole kernel shares, and that another adapter's
//! driver can hold for seconds.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Weak;

use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::ioctl;
use crate::daemon::host::HostInterface;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Appearance {
    pub mtu: usize,
    /// The port's rate, once it is known.
    pub megabits: Option<u32>,
    pub has_carrier: bool,
}

/// It does not keep the interface from being removed.
#[derive(Clone)]
pub struct Controls {
    tap: Weak<OwnedFd>,
    interface: HostInterface,
    mtu: usize,
    /// `None` while the interface has the speed that every TAP starts with.
    megabits: Option<Option<u32>>,
    has_carrier: bool,
}

impl Controls {
    pub(super) fn new(tap: Weak<OwnedFd>, interface: HostInterface, mtu: usize) -> Self {
        Self { tap, interface, mtu, megabits: None, has_carrier: false }
    }

    pub fn interface(&self) -> HostInterface {
        self.interface
    }

    /// Changes only what differs from the last call, so that what the user has set since stays.
    pub fn show(&mut self, Appearance { mtu, megabits, has_carrier }: Appearance) {
        if mtu != self.mtu {
            self.mtu = mtu;
            self.set_mtu(mtu);
        }
        // Bridges and bonds read the speed when the carrier comes on.
        if self.megabits.replace(megabits) != Some(megabits) {
            self.set_speed(megabits);
        }
        if let Some(tap) = self.tap.upgrade().filter(|_| has_carrier != self.has_carrier) {
            self.has_carrier = has_carrier;
            // It fails only once the interface is deleted, which ends the event loop.
            let _ = ioctl::set_carrier(tap.as_fd(), has_carrier);
            // The kernel may delay a change of carrier, but applies it when asked about the interface.
            drop(self.interface.describe());
        }
    }

    /// Whether the interface is up, in whichever namespace it is. `None` once it is deleted.
    pub fn is_up(&self) -> Option<bool> {
        let tap = self.tap.upgrade()?;
        // A TAP is writable only while it is up.
        let mut watched = [PollFd::new(&tap, PollFlags::OUT)];
        poll(&mut watched, Some(&Timespec::default())).ok()?;
        let events = watched[0].revents();
        (!events.contains(PollFlags::ERR)).then_some(events.contains(PollFlags::OUT))
    }

    fn set_mtu(&self, mtu: usize) {
        if let Err(error) = self.interface.set_mtu(mtu) {
            let name = self.name().unwrap_or_else(|_| "IFNAME".into());
            log::warn!(
                "{name}: cannot change the MTU to {mtu}: {error}; traffic still passes, but run \
                 `ip link set {name} mtu {mtu}`, and next time give --mtu {mtu}"
            );
        }
    }

    fn set_speed(&self, megabits: Option<u32>) {
        let Ok(name) = self.name() else { return };
        if let (Err(error), Some(speed)) = (ioctl::set_speed(&name, megabits), megabits) {
            log::warn!(
                "{name}: cannot show the port's rate as the interface's speed: {error}; traffic \
                 still passes, but run `ethtool -s {name} speed {speed} duplex full`"
            );
        }
    }

    fn name(&self) -> io::Result<String> {
        Ok(self.interface.describe()?.ok_or(io::ErrorKind::NotFound)?.name)
    }
}
