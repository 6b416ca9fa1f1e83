//! What the interface shows of the link: its MTU, speed, carrier and link-local address.
//!
//! Setting any of them waits for a lock that the whole kernel shares, and that another adapter's
//! driver can hold for seconds.

use std::os::fd::{AsFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::{io, mem};

use ipnet::IpNet;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::setup::Record;
use super::{ioctl, link_local};
use crate::daemon::host::HostInterface;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Appearance {
    pub mtu: usize,
    /// The port's rate, once it is known.
    pub megabits: Option<u32>,
    pub has_carrier: bool,
}

/// Set once a change has been refused for want of a privilege.
pub type Refusal = Arc<AtomicBool>;

/// It does not keep the interface from being removed.
#[derive(Clone)]
pub struct Controls {
    tap: Weak<OwnedFd>,
    interface: HostInterface,
    record: Record,
    /// What was last asked for, even if in vain.
    appearance: Appearance,
    /// False while the interface has the speed that every TAP starts with.
    has_speed: bool,
    has_failed_link_local: bool,
    /// `None` if no reload will make such a change, so that the user must.
    refusal: Option<Refusal>,
}

impl Controls {
    pub(super) fn new(tap: Weak<OwnedFd>, record: Record) -> Self {
        let setup = record.get();
        let now = setup.interface.describe().ok().flatten().unwrap_or_default();
        let (mtu, megabits) = (setup.mtu.unwrap_or(now.mtu), setup.megabits);
        Self {
            tap,
            interface: setup.interface,
            record,
            appearance: Appearance { mtu, megabits, has_carrier: now.is_carrier_on },
            has_speed: megabits.is_some(),
            has_failed_link_local: false,
            refusal: None,
        }
    }

    /// What the driver last gave the interface. Showing it again changes nothing.
    pub fn appearance(&self) -> Appearance {
        self.appearance
    }

    pub fn leave_refusals_to_a_reload(&mut self) {
        self.refusal = Some(Refusal::default());
    }

    /// Its clones share it.
    pub fn refusal(&self) -> Option<&Refusal> {
        self.refusal.as_ref()
    }

    pub fn interface(&self) -> HostInterface {
        self.interface
    }

    /// Changes the MTU and the speed only if they differ from the last call's, so that what the user
    /// has set since stays.
    pub fn show(&mut self, appearance: Appearance) {
        let Appearance { mtu, megabits, has_carrier } = appearance;
        let old = mem::replace(&mut self.appearance, appearance);
        if mtu != old.mtu {
            self.set_mtu(mtu);
        }
        // Bridges and bonds read the speed when the carrier comes on.
        if !mem::replace(&mut self.has_speed, true) || megabits != old.megabits {
            self.set_speed(megabits);
        }
        if let Some(tap) = self.tap.upgrade() {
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

    /// Adds the address of `--link-local guid` if it is not among the `assigned`. The kernel removes
    /// it whenever the interface goes down.
    pub fn keep_link_local(&mut self, assigned: &[IpNet]) {
        let cidr = link_local::cidr(self.record.with(|setup| setup.link_local), None);
        let Some(cidr) = cidr.filter(|it| !assigned.contains(it)) else { return };
        let Ok(Some(now)) = self.interface.describe() else { return };
        if !link_local::belongs_on(&now, now.is_up) {
            return;
        }
        let result = self.interface.add_link_local(cidr);
        let had_failed = mem::replace(&mut self.has_failed_link_local, result.is_err());
        if let Some(error) = result.err().filter(|_| !had_failed) {
            let name = now.name;
            if !self.is_left_to_a_reload(&error) {
                log::warn!(
                    "{name}: cannot put back the link-local address: {error}; run `ip address add \
                     {cidr} dev {name}`"
                );
            }
        }
    }

    fn set_mtu(&self, mtu: usize) {
        let Err(error) = self.interface.set_mtu(mtu) else {
            return self.record.with(|setup| setup.mtu = Some(mtu));
        };
        let name = self.name().unwrap_or_else(|_| "IFNAME".into());
        if !self.is_left_to_a_reload(&error) {
            log::warn!(
                "{name}: cannot change the MTU to {mtu}: {error}; traffic still passes, but run \
                 `ip link set {name} mtu {mtu}`, and next time give --mtu {mtu}"
            );
        }
    }

    fn set_speed(&self, megabits: Option<u32>) {
        let Ok(name) = self.name() else { return };
        match (ioctl::set_speed(&name, megabits), megabits) {
            (Ok(()), _) => self.record.with(|setup| setup.megabits = megabits),
            (Err(error), Some(speed)) if !self.is_left_to_a_reload(&error) => log::warn!(
                "{name}: cannot show the port's rate as the interface's speed: {error}; traffic \
                 still passes, but run `ethtool -s {name} speed {speed} duplex full`"
            ),
            (Err(_), _) => {}
        }
    }

    fn is_left_to_a_reload(&self, error: &io::Error) -> bool {
        let refusal = self.refusal.as_ref().filter(|_| error.raw_os_error() == Some(libc::EPERM));
        refusal.inspect(|refusal| refusal.store(true, Ordering::Relaxed)).is_some()
    }

    fn name(&self) -> io::Result<String> {
        Ok(self.interface.describe()?.ok_or(io::ErrorKind::NotFound)?.name)
    }
}
