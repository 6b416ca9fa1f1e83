//! One port of a test's subnet, and what can go wrong with it.

use std::fmt;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};

use ipoib_netstack::adapter::PortState;
use ipoib_netstack::{Error, ErrorKind, Gid, Lid, PKey};
use rustix::event::{EventfdFlags, eventfd};
use smoltcp::time::Duration;

use super::subnet::{Subnet, lock};
use crate::runtime::no_descriptor;
use crate::soft::{Faults, Impossible, LocalPort, PortId};
use crate::{DeviceName, PoolMemory};

/// Longer than any test, and far from the end of the clock.
const FOR_EVER: Duration = Duration::from_secs(1 << 32);

/// A way in which an adapter fails to reach the pools.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DmaFault {
    /// The pools cannot be registered, so the port does not open.
    CannotRegister,
    /// Sends fail with a protection error.
    CannotRead,
    /// Receives fail with a protection error.
    CannotWrite,
    /// Sends succeed, but carry garbage, as from a cache that was not cleaned.
    StaleReads,
    /// Receives succeed, but the buffer does not change.
    LostWrites,
    /// The adapter drops the upper 32 bits of each address.
    TruncatedAddresses,
    /// The adapter reports work that was never posted.
    ImpossibleCompletions,
    /// Asking for completions fails.
    FailingPoll,
    /// Sends never complete.
    StuckSends,
}

/// A port of a [`Subnet`]. Clones are handles to the same one.
///
/// It can be opened again, as by a program that restarts, and keeps its addresses and its faults.
#[derive(Clone)]
pub struct TestPort {
    subnet: Subnet,
    id: PortId,
    condition: Arc<Mutex<Condition>>,
}

#[derive(Default)]
struct Condition {
    fault: Option<DmaFault>,
    is_removed: bool,
}

impl TestPort {
    pub(super) fn new(subnet: Subnet, id: PortId) -> Self {
        Self { subnet, id, condition: Arc::default() }
    }

    /// What to give [`Interface::open`](crate::Interface::open) or [`Port::open`](crate::Port::open).
    pub fn device(&self) -> DeviceName {
        DeviceName::for_test(self.clone())
    }

    /// Its LID, by which [packets](super::Packet) name it.
    pub fn lid(&self) -> Lid {
        self.subnet.fabric().port_info(self.id).lid
    }

    /// Its GID.
    pub fn gid(&self) -> Gid {
        self.subnet.fabric().port_info(self.id).gid
    }

    /// Takes the port down, which also ends its memberships of groups.
    pub fn pull_cable(&self) {
        self.subnet.fabric().set_port_state(self.id, PortState::Down);
    }

    /// The port becomes active, as soon as there is a subnet manager.
    pub fn plug_cable(&self) {
        if self.subnet.fabric().port_info(self.id).state == PortState::Down {
            self.subnet.train(self.id);
        }
    }

    /// Replaces the port's P_Key table. A key without its top bit makes it a limited member.
    pub fn set_pkeys(&self, pkeys: &[PKey]) {
        self.subnet.fabric().set_pkeys(self.id, pkeys);
    }

    /// Breaks the DMA path in one way from now on, or with `None` mends it.
    pub fn set_dma_fault(&self, fault: Option<DmaFault>) {
        lock(&self.condition).fault = fault;
        self.subnet.fabric().adapters(self.id).into_iter().for_each(|id| self.inflict(id, fault));
    }

    /// Takes the adapter from under its users, as when its driver is unloaded.
    pub fn remove_adapter(&self) {
        lock(&self.condition).is_removed = true;
        let fabric = self.subnet.fabric();
        fabric.adapters(self.id).into_iter().for_each(|id| fabric.remove_adapter(id));
        fabric.forget_memberships(self.id);
    }

    /// Lets the port be opened again.
    pub fn restore_adapter(&self) {
        lock(&self.condition).is_removed = false;
    }

    pub(crate) fn subnet(&self) -> &Subnet {
        &self.subnet
    }

    /// An adapter on this port, and a descriptor to stand for it in an event loop.
    pub(crate) fn open(&self, memory: &PoolMemory) -> Result<(LocalPort, OwnedFd), Error> {
        let Condition { fault, is_removed } = *lock(&self.condition);
        if is_removed {
            let remedy = "call TestPort::restore_adapter";
            return Err(Error::new(
                ErrorKind::NotFound,
                "the test has removed the adapter",
                remedy,
            ));
        }
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC).map_err(no_descriptor)?;
        let adapter = self.subnet.fabric().add_adapter_in(self.id, memory.clone());
        self.inflict(adapter.id(), fault);
        Ok((adapter, descriptor))
    }

    fn inflict(&self, adapter: PortId, fault: Option<DmaFault>) {
        let has = |this| fault == Some(this);
        let faults = Faults {
            cannot_register: has(DmaFault::CannotRegister),
            no_read: has(DmaFault::CannotRead),
            no_write: has(DmaFault::CannotWrite),
            stale_reads: has(DmaFault::StaleReads),
            lost_writes: has(DmaFault::LostWrites),
            truncated_addresses: has(DmaFault::TruncatedAddresses),
            impossible_completions: has(DmaFault::ImpossibleCompletions)
                .then_some(Impossible::UnknownId),
            negative_poll: has(DmaFault::FailingPoll),
            ..Faults::default()
        };
        let delay = if has(DmaFault::StuckSends) { FOR_EVER } else { Duration::ZERO };
        self.subnet.fabric().set_faults(adapter, |old| *old = faults);
        self.subnet.fabric().set_send_delay(adapter, delay);
    }
}

impl PartialEq for TestPort {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.condition, &other.condition)
    }
}

impl Eq for TestPort {}

impl fmt::Debug for TestPort {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TestPort").field("lid", &self.lid()).finish_non_exhaustive()
    }
}
