//! A smoltcp interface that follows its link.

mod dead_ends;
mod device;
mod overflow;
mod oversize;
mod reassembly;
mod touch_up;

use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};
use std::{fmt, mem};

use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::{Config, DropReason, Error, ErrorKind, Link, LinkState, MacAddress};
use smoltcp::config::{IFACE_MAX_ADDR_COUNT, IFACE_MAX_MULTICAST_GROUP_COUNT};
use smoltcp::iface::{self, Context, PollIngressSingleResult, PollResult, Routes, SocketSet};
use smoltcp::socket::dhcpv4;
use smoltcp::wire::{IpAddress, IpCidr};

use self::dead_ends::LastResorts;
use self::device::{Device, Shim};
use crate::port::{DeviceName, Port, PortOptions};
use crate::runtime::Runtime;

/// Frames taken in one poll, so that a flood cannot keep the caller from its own work.
const RECEIVE_BUDGET: usize = 256;
/// While the link cannot send, a socket with data would ask to be polled without pause. It is
/// polled this often instead, which is enough for its timeouts.
const BLOCKED_INTERVAL: Duration = Duration::from_millis(250);

/// An IP stack on an InfiniBand port.
///
/// It can be used as soon as it is open: packets stay in their sockets until the link is up. It
/// answers ping, has an IPv6 link-local address, takes its MTU from the fabric, announces its
/// addresses whenever the link comes up, and reopens an adapter that was removed. It fragments and
/// reassembles, and drops and counts a packet that has no route or whose neighbour stays silent.
///
/// The sockets are smoltcp's, and the caller's. One turn of the loop is [`poll`](Self::poll), work
/// on the sockets, then [`wait`](Self::wait) or [`arm`](Self::arm). The
/// [crate's documentation](crate) has an example.
pub struct Interface {
    runtime: Runtime,
    stack: iface::Interface,
    shim: Shim,
    /// The address that [`Interface::apply_dhcp`] set, and whether it set the default route.
    lease: Option<(IpCidr, bool)>,
}

impl Interface {
    /// Opens a port, with the partition and the capacities of [`Config::default`].
    ///
    /// # Errors
    ///
    /// If the port does not exist, may not be opened, or cannot register the pools.
    pub fn open(device: &DeviceName) -> Result<Self, Error> {
        Self::open_with(device, PortOptions::default(), Config::default())
    }

    /// Opens a port with a choice of memory, partition, MAC and capacities.
    ///
    /// # Errors
    ///
    /// As for [`Interface::open`], and if `config` is not valid or has VLANs.
    pub fn open_with(
        device: &DeviceName,
        options: PortOptions,
        config: Config,
    ) -> Result<Self, Error> {
        if !config.vlans.is_empty() {
            let remedy = "open one interface for each partition, with Config::pkey";
            return Err(Error::new(ErrorKind::InvalidInput, "smoltcp has no VLANs", remedy));
        }
        let mut runtime = Runtime::open(device, options, config)?;
        let (mac, now, mut shim) =
            (runtime.mac(), runtime.now(), Shim::new(runtime.clock().seed()));
        let mut settings = iface::Config::new(mac.into());
        settings.random_seed = runtime.clock().seed();
        let link = runtime.link_mut().expect("a link has just been opened");
        let stack = iface::Interface::new(settings, &mut Device { link, shim: &mut shim }, now);
        let mut interface = Self { runtime, stack, shim, lease: None };
        interface.add_address(link_local(mac), 64)?;
        Ok(interface)
    }

    /// Moves packets between the fabric and the sockets, and runs all timers. It never blocks.
    ///
    /// # Errors
    ///
    /// Only if the link has failed for good, as when the adapter cannot reach the pools. A link
    /// that is merely down comes back by itself, and [`Interface::state`] says what it waits for.
    pub fn poll(&mut self, sockets: &mut SocketSet<'_>) -> Result<(), Error> {
        self.poll_each(sockets, |_| {})
    }

    /// As [`Interface::poll`], and calls `after_packet` after each that has arrived.
    pub(crate) fn poll_each<'s>(
        &mut self,
        sockets: &mut SocketSet<'s>,
        mut after_packet: impl FnMut(&mut SocketSet<'s>),
    ) -> Result<(), Error> {
        self.runtime.poll();
        let Self { runtime, stack, shim, .. } = self;
        let now = runtime.now();
        stack.poll_maintenance(now);
        if let Some(link) = runtime.link_mut() {
            shim.set_addresses(stack.ip_addrs());
            let resorts = LastResorts::add(stack, shim.addresses());
            let device = &mut Device { link, shim };
            let mut queued = overflow::queued(sockets);
            for _ in 0..RECEIVE_BUDGET {
                if stack.poll_ingress_single(now, device, sockets) == PollIngressSingleResult::None
                {
                    break;
                }
                if let Some(arrival) = device.shim.take_arrival() {
                    let before = mem::replace(&mut queued, overflow::queued(sockets));
                    if arrival.has_overflowed(queued.saturating_sub(before), stack, sockets) {
                        device.link.count_drop(DropReason::SocketFull);
                    }
                }
                after_packet(sockets);
            }
            loop {
                while stack.poll_egress(now, device, sockets) != PollResult::None {}
                if !device.shim.has_answer() || !device.link.can_send() {
                    break;
                }
                stack.poll_ingress_single(now, device, sockets);
                after_packet(sockets);
            }
            resorts.remove(stack);
            device.shim.settle(device.link, now);
            device.link.flush();
        }
        match self.runtime.state() {
            // The next poll closes the port, and starts to wait for the adapter to return.
            LinkState::Failed(error) if error.kind() == ErrorKind::AdapterGone => Ok(()),
            LinkState::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Sleeps until [`poll`](Self::poll) has work, a signal arrives, or `limit` has passed.
    ///
    /// # Errors
    ///
    /// If the system refuses to wait, for want of memory.
    pub fn wait(&mut self, sockets: &SocketSet<'_>, limit: Option<Duration>) -> Result<(), Error> {
        // The test's loop moves the clock, once every node has had its turn.
        #[cfg(feature = "testing")]
        if self.runtime.device().test_port().is_some_and(|port| port.subnet().is_running()) {
            return Ok(());
        }
        let timeout = self.timeout(sockets).into_iter().chain(limit).min();
        self.runtime.sleep([], timeout).map(drop)
    }

    /// For a loop of the caller's own, in place of [`wait`](Self::wait): asks for a wake-up, and
    /// returns a deadline. Poll when the [descriptor](AsFd) is readable or the deadline has come,
    /// which it may have already. Call this last before each sleep.
    #[must_use = "sleeping past the deadline stalls the link"]
    pub fn arm(&mut self, sockets: &SocketSet<'_>) -> Option<Instant> {
        // A test's subnet never makes the descriptor readable.
        #[cfg(feature = "testing")]
        if self.runtime.device().test_port().is_some() {
            return Some(Instant::now());
        }
        self.timeout(sockets).map(|timeout| Instant::now() + timeout)
    }

    /// The time that the link and the sockets go by. It is monotonic, and in a test it is the
    /// subnet's, so a program that times its own work by it can be tested without waiting.
    pub fn now(&self) -> smoltcp::time::Instant {
        self.runtime.now()
    }

    fn timeout(&mut self, sockets: &SocketSet<'_>) -> Option<Duration> {
        let for_link = self.runtime.arm();
        if for_link == Some(Duration::ZERO) {
            return for_link;
        }
        let can_send = self.link().is_some_and(Link::can_send) && !self.shim.is_blocked();
        let least = if can_send { Duration::ZERO } else { BLOCKED_INTERVAL };
        let for_sockets = self.stack.poll_delay(self.runtime.now(), sockets);
        let for_sockets = for_sockets.map(|delay| least.max(delay.into()));
        let for_shim = self.shim.deadline().filter(|_| self.link().is_some());
        let for_shim = for_shim.map(|deadline| self.runtime.clock().until(deadline));
        [for_sockets, for_link, for_shim].into_iter().flatten().min()
    }

    /// Adds an address, or changes the prefix length of one, and announces it.
    ///
    /// # Errors
    ///
    /// If it cannot be a host's address, or there is no room for another.
    pub fn add_address(&mut self, ip: impl Into<IpAddr>, prefix_len: u8) -> Result<(), Error> {
        let ip = ip.into();
        let cidr = host_cidr(ip, prefix_len)?;
        let position = self.addresses().iter().position(|old| old.address() == cidr.address());
        if position.is_none() && self.addresses().len() == IFACE_MAX_ADDR_COUNT {
            return Err(Error::new(
                ErrorKind::Exhausted,
                format!("there is no room for {ip} beside {IFACE_MAX_ADDR_COUNT} addresses"),
                "remove one, or build with a higher SMOLTCP_IFACE_MAX_ADDR_COUNT",
            ));
        }
        self.stack.update_ip_addrs(|addresses| match position {
            Some(position) => addresses[position] = cidr,
            None => addresses.extend([cidr]),
        });
        self.share_addresses();
        Ok(())
    }

    /// Removes an address, if the interface has it.
    pub fn remove_address(&mut self, ip: impl Into<IpAddr>) {
        let ip = ip.into().into();
        self.stack.update_ip_addrs(|addresses| addresses.retain(|old| old.address() != ip));
        self.share_addresses();
    }

    fn share_addresses(&mut self) {
        self.runtime.set_addresses(self.stack.ip_addrs().iter().map(|cidr| cidr.address().into()));
    }

    /// Its addresses, the link-local one included.
    pub fn addresses(&self) -> &[IpCidr] {
        self.stack.ip_addrs()
    }

    /// Sets or removes the address and the default route of a lease, as a DHCP socket reports it.
    ///
    /// # Errors
    ///
    /// As for [`Interface::add_address`], and if the routing table is full.
    pub fn apply_dhcp(&mut self, event: &dhcpv4::Event<'_>) -> Result<(), Error> {
        let (address, router) = match event {
            dhcpv4::Event::Configured(lease) => (Some(IpCidr::from(lease.address)), lease.router),
            dhcpv4::Event::Deconfigured => (None, None),
        };
        if let Some((old, has_route)) = self.lease.take() {
            if Some(old) != address {
                self.remove_address(old.address());
            }
            if has_route {
                self.routes_mut().remove_default_ipv4_route();
            }
        }
        let Some(address) = address else { return Ok(()) };
        if !self.addresses().contains(&address) {
            self.add_address(address.address(), address.prefix_len())?;
        }
        // smoltcp panics on a next hop that is not a host, and this one comes from the network.
        let router = router.filter(|&router| host_cidr(router.into(), 0).is_ok());
        let route = router.map(|router| self.routes_mut().add_default_ipv4_route(router));
        self.lease = Some((address, matches!(route, Some(Ok(_)))));
        route.transpose().map(drop).map_err(|_| {
            Error::new(
                ErrorKind::Exhausted,
                "there is no room for the lease's default route",
                "remove a route, or build with a higher SMOLTCP_IFACE_MAX_ROUTE_COUNT",
            )
        })
    }

    /// Listens to a multicast group. Sending to one needs no join.
    ///
    /// # Errors
    ///
    /// If the address is not a group's, or there is no room for another.
    pub fn join_group(&mut self, group: impl Into<IpAddr>) -> Result<(), Error> {
        let group = group.into();
        self.stack.join_multicast_group(group).map_err(|error| match error {
            iface::MulticastError::Unaddressable => Error::new(
                ErrorKind::InvalidInput,
                format!("{group} is not a multicast address"),
                "expected one in 224.0.0.0/4 or ff00::/8",
            ),
            iface::MulticastError::GroupTableFull => Error::new(
                ErrorKind::Exhausted,
                format!(
                    "there is no room for {group} beside {IFACE_MAX_MULTICAST_GROUP_COUNT} groups"
                ),
                "leave one, or build with a higher SMOLTCP_IFACE_MAX_MULTICAST_GROUP_COUNT",
            ),
        })
    }

    /// Stops listening to a group, if the interface has joined it.
    pub fn leave_group(&mut self, group: impl Into<IpAddr>) {
        // It fails only for an address that could not have been joined.
        let _ = self.stack.leave_multicast_group(group.into());
    }

    /// The routes to other networks.
    pub fn routes_mut(&mut self) -> &mut Routes {
        self.stack.routes_mut()
    }

    /// What smoltcp's TCP `connect` and DNS `start_query` ask for.
    pub fn context(&mut self) -> &mut Context {
        self.stack.context()
    }

    /// Whether it has carrier, and if not, the cause and the remedy.
    pub fn state(&self) -> &LinkState {
        self.runtime.state()
    }

    /// The IP MTU, from the last join of the broadcast group. Before the first, it is 2044.
    pub fn mtu(&self) -> usize {
        self.runtime.mtu()
    }

    /// The link, for its counters, peers and groups. `None` while the adapter is away.
    pub fn link(&self) -> Option<&Link<Port>> {
        self.runtime.link()
    }

    /// For the demo, which watches what passes between the stack and the link, and for `net`.
    #[cfg(any(feature = "cli", feature = "tokio"))]
    pub(crate) fn parts(&mut self) -> (&mut Runtime, &mut iface::Interface) {
        (&mut self.runtime, &mut self.stack)
    }
}

/// Readable after [`Interface::arm`] when there is work. It stays the same while the interface lives.
impl AsFd for Interface {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.runtime.as_fd()
    }
}

impl fmt::Debug for Interface {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Interface")
            .field("device", self.runtime.device())
            .field("state", self.state())
            .field("addresses", &self.addresses())
            .finish_non_exhaustive()
    }
}

/// From the MAC (RFC 4291, appendix A). One from the GUID would clash with the kernel's own ib0.
pub(crate) fn link_local(mac: MacAddress) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.octets();
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

pub(crate) fn is_own(ip: impl Into<IpAddress>, addresses: &[IpCidr]) -> bool {
    let ip = ip.into();
    addresses.iter().any(|own| own.address() == ip)
}

/// Refuses what smoltcp would panic on.
fn host_cidr(ip: IpAddr, prefix_len: u8) -> Result<IpCidr, Error> {
    let address = IpAddress::from(ip);
    let longest = if ip.is_ipv4() { 32 } else { 128 };
    if address.is_unicast() && prefix_len <= longest {
        return Ok(IpCidr::new(address, prefix_len));
    }
    Err(Error::new(
        ErrorKind::InvalidInput,
        format!("{ip}/{prefix_len} cannot be an interface's address"),
        format!("expected a unicast address and a prefix length of 0 to {longest}"),
    ))
}
