//! A smoltcp interface that follows its link.

use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::os::fd::{AsFd, BorrowedFd};
use std::time::{Duration, Instant};

use ipoib_netstack::{Config, Error, ErrorKind, Link, LinkState, MacAddress};
use smoltcp::config::{IFACE_MAX_ADDR_COUNT, IFACE_MAX_MULTICAST_GROUP_COUNT};
use smoltcp::iface::{self, Context, PollIngressSingleResult, PollResult, Routes, SocketSet};
use smoltcp::socket::dhcpv4;
use smoltcp::wire::IpCidr;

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
/// addresses whenever the link comes up, and reopens an adapter that was removed.
///
/// The sockets are smoltcp's, and the caller's. One turn of the loop is [`poll`](Self::poll), work
/// on the sockets, then [`wait`](Self::wait) or [`arm`](Self::arm). The
/// [crate's documentation](crate) has an example.
pub struct Interface {
    runtime: Runtime,
    stack: iface::Interface,
    /// The MTU that `stack` was made with.
    mtu: usize,
    /// The groups that were joined. A new `stack` must join them again, and smoltcp cannot list them.
    groups: Vec<IpAddr>,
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
        let now = runtime.now();
        let stack = new_stack(runtime.link_mut().expect("a link has just been opened"), now);
        let (mac, mtu) = (runtime.mac(), runtime.mtu());
        let mut interface = Self { runtime, stack, mtu, groups: Vec::new(), lease: None };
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
        self.runtime.poll();
        let now = self.runtime.now();
        for _ in 0..RECEIVE_BUDGET {
            // Looking for a frame polls the link, and a join may end at any poll.
            self.follow_mtu();
            let Some(link) = self.runtime.link_mut() else { break };
            if self.stack.poll_ingress_single(now, link, sockets) == PollIngressSingleResult::None {
                break;
            }
        }
        self.follow_mtu();
        self.stack.poll_maintenance(now);
        if let Some(link) = self.runtime.link_mut() {
            while self.stack.poll_egress(now, link, sockets) != PollResult::None {}
            link.flush();
        }
        match self.runtime.state() {
            // The next poll closes the port, and starts to wait for the adapter to return.
            LinkState::Failed(error) if error.kind() == ErrorKind::AdapterGone => Ok(()),
            LinkState::Failed(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// smoltcp reads the MTU only once, so a new MTU needs a new stack. Sockets do not notice.
    #[inline]
    fn follow_mtu(&mut self) {
        if self.runtime.mtu() == self.mtu {
            return;
        }
        let now = self.runtime.now();
        let Some(link) = self.runtime.link_mut() else { return };
        self.mtu = link.mtu();
        let mut old = std::mem::replace(&mut self.stack, new_stack(link, now));
        std::mem::swap(self.stack.routes_mut(), old.routes_mut());
        for &group in &self.groups {
            // It fitted in the old table.
            let _ = self.stack.join_multicast_group(group);
        }
        self.stack.update_ip_addrs(|addresses| addresses.extend(old.ip_addrs().iter().copied()));
    }

    /// Sleeps until [`poll`](Self::poll) has work, a signal arrives, or `limit` has passed.
    ///
    /// # Errors
    ///
    /// If the system refuses to wait, for want of memory.
    pub fn wait(&mut self, sockets: &SocketSet<'_>, limit: Option<Duration>) -> Result<(), Error> {
        let timeout = self.timeout(sockets).into_iter().chain(limit).min();
        self.runtime.sleep([], timeout).map(drop)
    }

    /// For a loop of the caller's own, in place of [`wait`](Self::wait): asks for a wake-up, and
    /// returns a deadline. Poll when the [descriptor](AsFd) is readable or the deadline has come,
    /// which it may have already. Call this last before each sleep.
    #[must_use = "sleeping past the deadline stalls the link"]
    pub fn arm(&mut self, sockets: &SocketSet<'_>) -> Option<Instant> {
        self.timeout(sockets).map(|timeout| Instant::now() + timeout)
    }

    fn timeout(&mut self, sockets: &SocketSet<'_>) -> Option<Duration> {
        let for_link = self.runtime.arm();
        if for_link == Some(Duration::ZERO) {
            return for_link;
        }
        let can_send = self.link().is_some_and(Link::can_send);
        let least = if can_send { Duration::ZERO } else { BLOCKED_INTERVAL };
        let for_sockets = self.stack.poll_delay(self.runtime.now(), sockets);
        let for_sockets = for_sockets.map(|delay| least.max(delay.into()));
        for_sockets.into_iter().chain(for_link).min()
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
        })?;
        if !self.groups.contains(&group) {
            self.groups.push(group);
        }
        Ok(())
    }

    /// Stops listening to a group, if the interface has joined it.
    pub fn leave_group(&mut self, group: impl Into<IpAddr>) {
        let group = group.into();
        if let Some(position) = self.groups.iter().position(|&joined| joined == group) {
            self.groups.swap_remove(position);
            // It fails only for an address that could not have been joined.
            let _ = self.stack.leave_multicast_group(group);
        }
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
        self.mtu
    }

    /// The link, for its counters, peers and groups. `None` while the adapter is away.
    pub fn link(&self) -> Option<&Link<Port>> {
        self.runtime.link()
    }

    /// For the demo, which watches what passes between the stack and the link.
    #[cfg(feature = "cli")]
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

fn new_stack(link: &mut Link<Port>, now: smoltcp::time::Instant) -> iface::Interface {
    let mut config = iface::Config::new(link.mac().into());
    config.random_seed = RandomState::new().hash_one(());
    iface::Interface::new(config, link, now)
}

/// From the MAC (RFC 4291, appendix A). One from the GUID would clash with the kernel's own ib0.
fn link_local(mac: MacAddress) -> Ipv6Addr {
    let [a, b, c, d, e, f] = mac.octets();
    Ipv6Addr::from([0xfe, 0x80, 0, 0, 0, 0, 0, 0, a ^ 2, b, c, 0xff, 0xfe, d, e, f])
}

/// Refuses what smoltcp would panic on.
fn host_cidr(ip: IpAddr, prefix_len: u8) -> Result<IpCidr, Error> {
    let address = smoltcp::wire::IpAddress::from(ip);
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
