//! What the loop tells others of itself: the log, the service manager, the status and the next start.

use ipoib_netstack::internal::{Heritage, LinkExt};
use ipoib_netstack::report::Partition;
use ipoib_netstack::{Link, LinkState};

use super::EventLoop;
use crate::daemon::capture::Capture;
use crate::daemon::control::snapshot::{LinkSnapshot, Snapshot};
use crate::daemon::frontend::GuestPort;
use crate::daemon::hints::{Hints, Notebook, Secretary};
use crate::daemon::host::HostView;
use crate::runtime::Runtime;

/// The link as the service manager last heard of it.
pub(super) struct Told {
    state: LinkState,
    /// Those of the partitions that are not up.
    troubles: Vec<LinkState>,
}

impl Told {
    pub(super) fn of(runtime: &Runtime) -> Self {
        let troubles = troubled(runtime).map(|it| it.state.clone()).collect();
        Self { state: runtime.state().clone(), troubles }
    }

    pub(super) fn still_holds(&self, runtime: &Runtime) -> bool {
        self.state == *runtime.state() && troubled(runtime).map(|it| it.state).eq(&self.troubles)
    }
}

fn troubled(runtime: &Runtime) -> impl Iterator<Item = Partition<'_>> {
    runtime.link().into_iter().flat_map(Link::partitions).filter(|it| !it.state.is_up())
}

impl EventLoop {
    pub fn log_arrival(&self) {
        let interface = self.pump.tap().interface().describe().ok().flatten();
        let mac = interface.and_then(|it| it.mac).unwrap_or(self.runtime.mac());
        log::info!("{}: on {} as {mac}", self.host.name, self.runtime.device());
    }

    pub(super) fn tell_supervisor(&mut self) {
        let (HostView { name, obstacle, .. }, state) = (&*self.host, self.runtime.state());
        let describe = |Partition { vlan, pkey, state, .. }| match vlan {
            Some(id) => format!("partition {pkey} (VLAN {id}) is {state}"),
            None => format!("partition {pkey} is {state}"),
        };
        let troubles: Vec<_> = troubled(&self.runtime).map(describe).collect();
        let status = match (obstacle, &troubles[..]) {
            _ if !state.is_up() => format!("{name} is {state}"),
            (Some(obstacle), _) => format!("{name} is down: {obstacle}"),
            (None, []) => format!("{name} is up"),
            (None, [only]) => format!("{name} is up, but {only}"),
            (None, [first, ..]) => {
                format!("{name} is up, but {} partitions are not: {first}", troubles.len())
            }
        };
        self.supervisor.notify("STATUS", &status);
    }

    pub fn snapshot(&mut self) -> Snapshot {
        Snapshot {
            device: self.runtime.device().clone(),
            state: self.runtime.state().clone(),
            mac: self.runtime.mac(),
            offload: self.pump.tap().merging().is_some(),
            threads: self.pump.threads(),
            host: self.host.clone(),
            counters: self.runtime.counters().clone(),
            reopens: self.reopens(),
            failovers: self.failovers(),
            ports: self.runtime.ports(),
            guests: self.guest_ports(),
            capture: self.capture.as_ref().map(Capture::status),
            link: self.runtime.link().map(LinkSnapshot::of).unwrap_or_default(),
        }
    }

    pub(super) fn guest_ports(&self) -> Vec<GuestPort> {
        self.pump.guests.iter().flat_map(|guests| guests.report()).collect()
    }

    pub(super) fn reopens(&self) -> u64 {
        self.runtime.reopens().saturating_add(self.earlier.0)
    }

    pub(super) fn failovers(&self) -> u64 {
        self.runtime.failovers().saturating_add(self.earlier.1)
    }

    /// From now on the `notebook` follows the link, which is to `recall` what an earlier one knew.
    pub fn keep_hints(&mut self, notebook: Option<Notebook>, recall: Option<Heritage>) {
        self.unrecalled = recall;
        self.secretary = notebook.and_then(|notebook| Secretary::hire(notebook, self.mailbox));
    }

    /// `None` while another driver is on duty, and so has the notebook.
    pub fn hints(&mut self) -> Option<Hints> {
        let link = || self.unrecalled.clone().unwrap_or_else(|| self.runtime.heritage().hints());
        (!self.runtime.stands_by()).then(|| Hints { setup: self.pump.tap().setup(), link: link() })
    }

    /// Stations are asked only a few times, so the hints wait until the questions can reach them.
    #[inline]
    pub(super) fn follow_hints(&mut self) {
        let Some(link) = self.runtime.link_mut() else { return };
        let can_ask = |_: &mut _| link.state().is_up() && self.host.obstacle.is_none();
        if let Some(hints) = self.unrecalled.take_if(can_ask) {
            link.recall(&hints);
        }
        if let Some(secretary) = &mut self.secretary {
            secretary.follow(link.addresses_learned());
        }
    }
}
