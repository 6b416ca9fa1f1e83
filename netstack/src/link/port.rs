//! Follows the port: its state, its LID and its P_Key table.

use smoltcp::time::Duration;

use super::partitions::Binding;
use super::{DownReason, Link, LinkState};
use crate::adapter::{Adapter, Event, Management, PortState};
use crate::{Error, ErrorKind, PKey};

/// How often the port is reread while it keeps a partition down.
const RECHECK: Duration = Duration::from_secs(1);
/// Bounds the work of one poll.
const EVENTS_A_POLL: usize = 32;

impl<A: Adapter + Management> Link<A> {
    /// Returns whether there were any.
    pub(super) fn take_events(&mut self) -> bool {
        for taken in 0..EVENTS_A_POLL {
            let Some(event) = self.dma.control().poll_event() else { return taken > 0 };
            match event {
                Event::PortDown => {
                    self.stop_all(&DownReason::PortDown);
                    self.read_port();
                }
                Event::PortChanged => self.read_port(),
                Event::Reregister => {
                    self.read_port();
                    self.reregister();
                }
                Event::QueueFailed(qpn) => {
                    if let Some(queue) = self.queues.find(qpn) {
                        self.stall(queue);
                    }
                }
                Event::Gone => self.fail(Error::new(
                    ErrorKind::AdapterGone,
                    "the adapter is gone: it was removed, reset or has failed",
                    "see the kernel's log, and reload the adapter's driver",
                )),
            }
            if self.has_failed() {
                break;
            }
        }
        true
    }

    /// Brings everything in line with the port as it is now.
    pub(super) fn read_port(&mut self) {
        if self.has_failed() {
            return;
        }
        match self.follow_port() {
            Ok(()) => {}
            Err(DownReason::Adapter(error)) if error.kind() == ErrorKind::AdapterGone => {
                self.fail(error);
            }
            Err(reason) => {
                self.stop_all(&reason);
                self.recheck_port_soon();
            }
        }
    }

    pub(super) fn recheck_port_soon(&mut self) {
        self.timers.port.no_later_than(self.now + RECHECK);
    }

    fn follow_port(&mut self) -> Result<(), DownReason> {
        let port = self.dma.control().port().map_err(DownReason::Adapter)?;
        let old = core::mem::replace(&mut self.port, port);
        match port.state {
            PortState::Down => return Err(DownReason::PortDown),
            PortState::Active if port.lid.is_unicast() => {}
            _ => return Err(DownReason::NoSubnetManager),
        }
        if (old.lid, old.gid) != (port.lid, port.gid) {
            self.stop_all(&DownReason::Joining);
        } else if old.sm_lid != port.sm_lid {
            self.reregister();
        }
        if !self.probe.has_passed() {
            return self.start_probe();
        }
        for partition in self.partition_ids() {
            let binding = match self.partition(partition).configured {
                Some(wanted) => self.find_pkey(|pkey| pkey.same_partition(wanted)),
                None => self.binding_at(0),
            };
            self.bind(partition, binding.map_err(DownReason::Adapter)?);
        }
        Ok(())
    }

    fn binding_at(&mut self, index: u16) -> Result<Option<Binding>, Error> {
        let pkey = self.dma.control().pkey(index)?;
        Ok(pkey.is_valid().then_some(Binding { index, pkey }))
    }

    /// The first entry that is `wanted`, preferring full membership.
    pub(super) fn find_pkey(
        &mut self,
        wanted: impl Fn(PKey) -> bool,
    ) -> Result<Option<Binding>, Error> {
        let mut limited = None;
        for index in 0..self.port.pkey_count {
            match self.binding_at(index)?.filter(|binding| wanted(binding.pkey)) {
                Some(binding) if binding.pkey.is_full_member() => return Ok(Some(binding)),
                binding => limited = limited.or(binding),
            }
        }
        Ok(limited)
    }

    fn stop_all(&mut self, reason: &DownReason) {
        self.abandon_probe();
        for partition in self.partition_ids() {
            self.stop(partition, LinkState::Down(reason.clone()));
        }
    }

    /// Ends the link for good. Posted slots stay with the adapter, which may still touch them.
    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        self.abandon_probe();
        for partition in self.partition_ids() {
            self.stop(partition, LinkState::Failed(error.clone()));
        }
    }

    #[inline]
    pub(super) fn has_failed(&self) -> bool {
        matches!(self.partitions[0].state, LinkState::Failed(_))
    }
}
