//! The host's side of our interface, read again as far as it may have changed.

use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{io, mem};

use ipnet::IpNet;
use ipoib_netstack::internal::HostFacts;

use super::bridge::{self, Vlans};
use super::description::HostInterface;
use super::groups::GroupLists;
use super::neighbours;
use super::netlink::Notifications;
use super::topology::{Obstacle, Topology};

const MAX_ADDRESSES: usize = 1024;
/// How often groups, guests and neighbours are read. Kernels before 6.13 do not tell of groups, and a flood of
/// MACs would tell of guests without end.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The host's side of the interface at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostView {
    pub name: String,
    pub mtu: usize,
    /// Those of the interface itself, usable or not.
    pub addresses: Vec<IpNet>,
    pub forwards_ipv6: bool,
    /// The bridge or bond that it is a port of.
    pub master: Option<HostInterface>,
    pub obstacle: Option<Obstacle>,
    /// In another network namespace, where nothing is known of it but whether it is up.
    pub is_elsewhere: bool,
    pub facts: HostFacts,
}

/// Its descriptor becomes readable when an interface or an address changes.
pub struct Watch {
    interface: HostInterface,
    changes: Notifications,
    learning: Notifications,
    groups: GroupLists,
    /// `None` while the interface is not in this namespace.
    layout: Option<Layout>,
    doubts_interfaces: bool,
    doubts_guests: bool,
    doubts_neighbours: bool,
    next_poll: Instant,
}

/// What is kept between two readings of the interfaces.
struct Layout {
    view: HostView,
    /// The interfaces that send through ours, each with the tag that its frames then have.
    tags: BTreeMap<HostInterface, Option<u16>>,
    /// The bridge's other ports, each with its MTU.
    ports: Vec<(HostInterface, usize)>,
}

impl Watch {
    pub fn new(interface: HostInterface) -> io::Result<Self> {
        Ok(Self {
            interface,
            changes: Notifications::open(&[
                libc::RTNLGRP_LINK,
                libc::RTNLGRP_IPV4_IFADDR,
                libc::RTNLGRP_IPV6_IFADDR,
                libc::RTNLGRP_IPV6_NETCONF,
            ])?,
            learning: Notifications::open(&[libc::RTNLGRP_NEIGH])?,
            groups: GroupLists::open(),
            layout: None,
            doubts_interfaces: true,
            doubts_guests: true,
            doubts_neighbours: true,
            next_poll: Instant::now(),
        })
    }

    /// When [`Watch::view`] is due even if the descriptor stays silent.
    pub fn deadline(&self) -> Instant {
        self.next_poll
    }

    /// For a change that the kernel may be slow to tell of.
    pub fn doubt_interfaces(&mut self) {
        self.doubts_interfaces = true;
    }

    /// If the interface is not in this namespace, it keeps its `last` name and MTU, and `is_up` is asked.
    /// `None` if that does not know it either.
    pub fn view(
        &mut self,
        last: &HostView,
        is_up: impl FnOnce() -> Option<bool>,
    ) -> io::Result<Option<HostView>> {
        let is_due = self.next_poll <= Instant::now();
        if is_due {
            self.next_poll = Instant::now() + POLL_INTERVAL;
            let (mut guests, mut neighbours) = (false, false);
            let is_lost = self.learning.take(|family| {
                *if family == libc::AF_BRIDGE as u8 { &mut guests } else { &mut neighbours } = true;
                false
            });
            self.doubts_guests |= guests || is_lost;
            self.doubts_neighbours |= neighbours || is_lost;
        }
        self.doubts_interfaces |= self.changes.take(|_| true);
        if self.doubts_interfaces {
            let old = mem::replace(&mut self.layout, Layout::read(self.interface)?);
            if let Some((old, new)) = old.zip(self.layout.as_mut()) {
                new.view.facts.guests = old.view.facts.guests;
                new.view.facts.neighbours = old.view.facts.neighbours;
            }
            (self.doubts_interfaces, self.doubts_guests, self.doubts_neighbours) =
                (false, true, true);
        }
        let Some(Layout { view, tags, ports }) = &mut self.layout else {
            return Ok(is_up().map(|is_up| HostView {
                name: last.name.clone(),
                mtu: last.mtu,
                obstacle: (!is_up).then(|| Obstacle::interface_down(&last.name)),
                is_elsewhere: true,
                ..HostView::default()
            }));
        };
        view.facts.groups = self.groups.read(tags)?;
        if is_due && self.doubts_guests {
            view.facts.guests = bridge::guests(ports)?;
            self.doubts_guests = false;
        }
        if is_due && self.doubts_neighbours {
            view.facts.neighbours = neighbours::read(tags)?;
            self.doubts_neighbours = false;
        }
        Ok(Some(view.clone()))
    }
}

impl AsFd for Watch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.changes.as_fd()
    }
}

impl Layout {
    fn read(interface: HostInterface) -> io::Result<Option<Self>> {
        // Asked for by itself, since a list that changes while it is read may lack it.
        let Some(own) = interface.describe()? else { return Ok(None) };
        let all = HostInterface::describe_all()?;
        let topology = Topology::new(&own, &all, Vlans::read(&all)?);
        let (tags, at_our_mac) = (topology.tags(), topology.at_our_mac());

        let holders = [&at_our_mac[..], &[interface]].concat();
        let assigned = HostInterface::addresses(&holders, MAX_ADDRESSES)?;
        let usable =
            assigned.iter().filter(|it| !it.is_tentative && at_our_mac.contains(&it.interface));
        let of_own = assigned.iter().filter(|it| it.interface == interface);
        let view = HostView {
            name: own.name.clone(),
            mtu: own.mtu,
            addresses: of_own.map(|it| it.cidr).collect(),
            forwards_ipv6: at_our_mac.first().is_some_and(|it| it.forwards_ipv6()),
            master: own.port.map(|(master, _)| master),
            obstacle: topology.obstacle(),
            is_elsewhere: false,
            facts: HostFacts {
                mac: own.mac,
                addresses: usable.map(|it| it.cidr.addr()).collect(),
                mtu: topology.is_switched().then_some(own.mtu),
                ..HostFacts::default()
            },
        };
        Ok(Some(Self { view, tags, ports: topology.other_ports() }))
    }
}
