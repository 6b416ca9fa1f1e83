//! Taking the interface from one [`Setup`] to another, in steps that can be taken back.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, anyhow};
use ipnet::IpNet;
use ipoib_netstack::MacAddress;

use super::setup::{Record, Setup};
use super::tap::deleted;
use super::{ioctl, link_local, offload};
use crate::daemon::host::{Description, HostInterface};

/// What has been done to the interface. Dropping it leaves that in place.
pub struct Change {
    tap: Arc<OwnedFd>,
    record: Record,
    before: Setup,
    name: String,
    /// In the order in which their opposites were taken.
    way_back: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Step {
    Offload(bool),
    Persist(bool),
    Mac(MacAddress),
    Mtu(usize),
    /// The link-local address whose second half the interface's IPv6 addresses are to share.
    Identifier(Option<Ipv6Addr>),
    Up(bool),
    Add(IpNet),
    AddLinkLocal(IpNet),
    Remove(IpNet),
    Bridge(HostInterface),
    Master(Option<HostInterface>),
}

impl Change {
    /// Applies what differs between `record` and `wanted`: all of it, or after a failure nothing.
    pub(super) fn make(tap: &Arc<OwnedFd>, record: &Record, wanted: Setup) -> anyhow::Result<Self> {
        let before = record.get();
        let now = before.interface.describe()?.ok_or_else(deleted)?;
        let steps = plan(&before, &wanted, &now, &before.interface.own_addresses()?);
        let (tap, record) = (tap.clone(), record.clone());
        let mut change = Self { tap, record, before, name: now.name, way_back: Vec::new() };
        for (step, opposite) in steps {
            if let Err(error) = change.take(step) {
                // It may have done a part of its work.
                let _ = change.take(opposite);
                change.undo();
                return Err(error);
            }
            change.way_back.push(opposite);
        }
        change.record.with(|setup| *setup = wanted);
        Ok(change)
    }

    /// Puts back what was there, as far as this process still may.
    pub fn undo(self) {
        for &step in self.way_back.iter().rev() {
            if let Err(error) = self.take(step) {
                let name = &self.name;
                log::warn!("cannot put {name} back as it was: {error:#}; see `ip address`");
            }
        }
        self.record.with(|setup| *setup = self.before);
    }

    fn take(&self, step: Step) -> anyhow::Result<()> {
        let (name, interface, tap) = (&self.name, self.before.interface, self.tap.as_fd());
        let configure = |result: io::Result<()>| {
            result.with_context(|| format!("cannot configure {name}, which takes CAP_NET_ADMIN"))
        };
        match step {
            Step::Offload(false) => configure(offload::disable(tap)),
            Step::Offload(true) => {
                offload::enable(tap).context("cannot set the TAP's offloads; try --no-offload")
            }
            Step::Persist(persists) => configure(ioctl::set_persistent(tap, persists)),
            Step::Mac(mac) => configure(interface.set_mac(mac)),
            Step::Mtu(mtu) => configure(interface.set_mtu(mtu)),
            Step::Up(is_up) => configure(interface.set_up(is_up)),
            Step::Master(master) => configure(interface.set_master(master)),
            Step::AddLinkLocal(cidr) => configure(interface.add_link_local(cidr)),
            Step::Remove(cidr) => configure(interface.remove_address(cidr)),
            Step::Identifier(address) => link_local::set_identifier(interface, name, address),
            Step::Add(cidr) => interface.add_address(cidr).with_context(|| {
                let ipv6_hint = " (is IPv6 disabled, or the MTU under 1280?)";
                let hint = if cidr.addr().is_ipv6() { ipv6_hint } else { "" };
                format!("cannot give {name} the address {cidr}{hint}")
            }),
            Step::Bridge(bridge) => interface.join_bridge(bridge).map_err(|error| {
                anyhow!(
                    "cannot bridge {name}: {error}; check that the bridge still exists and takes \
                     ports (`bridge link`)"
                )
            }),
        }
    }
}

/// Each step with its opposite, which puts back what the interface has `now`, whoever set that.
///
/// What takes something away comes last: routes that go with an address, and the MTUs of VLAN
/// devices that shrink with ours, do not come back.
fn plan(old: &Setup, new: &Setup, now: &Description, assigned: &[IpNet]) -> Vec<(Step, Step)> {
    let mut steps = Vec::new();
    let mut push = |step, opposite| steps.extend((step != opposite).then_some((step, opposite)));
    push(Step::Offload(new.offload), Step::Offload(old.offload));
    push(Step::Persist(new.persist), Step::Persist(old.persist));
    let is_new_mac = new.mac != old.mac || new.is_mac_given && !old.is_mac_given;
    if let Some((mac, present)) = new.mac.filter(|_| is_new_mac).zip(now.mac) {
        push(Step::Mac(MacAddress::new(mac)), Step::Mac(present));
    }
    let is_new_mtu = new.mtu != old.mtu || new.is_mtu_given && !old.is_mtu_given;
    let mtu = new.mtu.filter(|_| is_new_mtu).unwrap_or(now.mtu);
    push(Step::Mtu(mtu.max(now.mtu)), Step::Mtu(now.mtu));
    push(Step::Identifier(new.link_local), Step::Identifier(old.link_local));
    let is_up = now.is_up || new.brought_up && !old.brought_up;
    push(Step::Up(is_up), Step::Up(now.is_up));

    let [old_link_local, new_link_local] =
        [old, new].map(|setup| link_local::cidr(setup.link_local, now.mac));
    // An address or a bridge that has gone with nothing in its place is put back.
    if let Some(cidr) = new_link_local.filter(|it| !assigned.contains(it))
        && old.link_local.or(new.link_local).is_some()
        && link_local::belongs_on(now, is_up)
    {
        push(Step::AddLinkLocal(cidr), Step::Remove(cidr));
    }
    let added: Vec<_> = new.addresses.iter().filter(|it| !assigned.contains(it)).collect();
    let replaced = old_link_local.filter(|_| old.link_local != new.link_local);
    let is_surplus = |it: &&IpNet| assigned.contains(it) && !new.addresses.contains(it);
    let removed = old.addresses.iter().chain(&replaced).filter(is_surplus);
    // An IPv6 address can have only one prefix length at a time.
    let (in_the_way, removed): (Vec<&IpNet>, Vec<_>) = removed
        .partition(|old| old.addr().is_ipv6() && added.iter().any(|new| new.addr() == old.addr()));
    in_the_way.into_iter().for_each(|&cidr| push(Step::Remove(cidr), Step::Add(cidr)));
    added.into_iter().for_each(|&cidr| push(Step::Add(cidr), Step::Remove(cidr)));

    if let Some(bridge) = new.bridge.filter(|_| new.bridge != old.bridge || now.master.is_none()) {
        let was_ours = now.master.filter(|_| now.master == old.bridge);
        push(Step::Bridge(bridge), was_ours.map_or(Step::Master(now.master), Step::Bridge));
    } else if let Some(bridge) = old.bridge.filter(|_| new.bridge.is_none())
        && now.master == old.bridge
    {
        push(Step::Master(None), Step::Bridge(bridge));
    }
    removed.into_iter().for_each(|&cidr| push(Step::Remove(cidr), Step::Add(cidr)));
    push(Step::Mtu(mtu.min(now.mtu)), Step::Mtu(now.mtu));
    steps
}
