//! The list of settings, and what they mean together.
//!
//! A comment's first paragraph is the help of `-h`. The rest is for `--help` and the manual page.
//! A field's name is its flag and its key, and so can never change.

use std::net::SocketAddr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use ipnet::IpNet;
use ipoib_netstack::internal::check_config;
use ipoib_netstack::{ClientId, Config, Guid, MacAddress, PKey, Vlan};

use super::key::{Key, Value, settings};
use super::{LinkLocal, parse};
use crate::daemon::host::InterfaceName;
use crate::memory::PoolMemory;
use crate::port::{DeviceName, PortOptions};
use crate::usage::UsageError;

/// RFC 8200 §5. Below it, Linux turns IPv6 off on the interface.
const SMALLEST_IPV6_MTU: usize = 1280;
const MOST_PORTS: usize = 8;
pub const MOST_GUEST_SOCKETS: usize = 64;
/// Linux takes 107 bytes, and a socket has a longer name until it is put in its place.
const SOCKET_PATH_LEN: usize = 96;
const AMPLE_RECEIVE_SLOTS: usize = 2048;
/// A worker has two trays, and all trays together get a quarter of the send pool.
const SLOTS_A_WORKER: usize = 8;

settings! {
    /// The interface to create [default: ib0]
    #[arg(value_name = "IFNAME")]
    interface: Option<InterfaceName>,

    /// A verbs port, its GUID, or soft[:NAME] for a software fabric; repeatable [default: the first active InfiniBand port]
    ///
    /// Further ones are spares, in order of preference. One of them takes over when the port in use fails.
    #[arg(long, value_name = "DEV[:PORT]")]
    device: Vec<DeviceName>,
    /// The partition of untagged frames [default: the first in the port's table]
    #[arg(long, value_name = "HEX")]
    pkey: Option<PKey>,
    /// An IPv4 or IPv6 address for the interface, usable at once; repeatable
    #[arg(long, value_name = "CIDR")]
    address: Vec<IpNet> = parse::address,
    /// The interface's Ethernet address [default: derived from the GUID and P_Key]
    ///
    /// The default is the same at every start.
    #[arg(long)]
    mac: Option<MacAddress> = parse::mac,
    /// Fix the interface's MTU [default: follow the broadcast group]
    #[arg(long, value_name = "BYTES")]
    mtu: Option<usize> = parse::mtu,
    /// What the IPv6 link-local and SLAAC addresses are derived from: mac or guid [default: mac]
    ///
    /// With guid they are those that the kernel's IPoIB interface has on the same port.
    #[arg(long, value_name = "SOURCE")]
    link_local: Option<LinkLocal>,
    /// The port's GUID, on a software fabric only
    #[arg(long)]
    guid: Option<Guid>,
    /// The form of DHCP option 61 on the fabric: rfc4361, guid, mellanox, mac or keep [default: rfc4361]
    #[arg(long, value_name = "STYLE")]
    client_id: Option<ClientId>,
    /// Carry frames with this tag on this partition; repeatable
    #[arg(long, value_name = "ID=PKEY")]
    vlan: Vec<Vlan>,
    /// Leave groups that lose their listeners [default: while nothing else uses the port]
    ///
    /// Membership of a multicast group belongs to the port, so leaving cuts off any other IPoIB
    /// interface on it.
    #[arg(long, switch())]
    leave_groups: Option<bool>,

    /// Make the interface a port of this existing bridge
    ///
    /// It also becomes a permanent multicast router port.
    #[arg(long, value_name = "NAME", help_heading = "Bridging")]
    bridge: Option<InterfaceName>,
    /// Keep the interface at exit, and use one that was kept
    #[arg(long, switch(), help_heading = "Bridging")]
    persist: Option<bool>,
    /// How many Ethernet addresses may have a queue pair, the interface's included [default: 128]
    ///
    /// More are refused and counted.
    #[arg(long, value_name = "N", help_heading = "Bridging")]
    max_stations: Option<usize> = parse::stations,
    /// How long a station may be silent before it is asked whether it is there [default: 5min]
    #[arg(long, value_name = "DURATION", help_heading = "Bridging")]
    station_idle: Option<Duration> = parse::idle,
    /// Serve one VM's virtio-net card on this socket, by vhost-user; repeatable
    ///
    /// The host's firewall does not see its traffic with peers or with other such VMs.
    #[arg(long, value_name = "PATH", help_heading = "Bridging")]
    vhost_user: Vec<PathBuf>,
    /// Open those sockets to this group [default: only to the user who starts the driver]
    #[arg(long, value_name = "NAME", help_heading = "Bridging")]
    vhost_user_group: Option<String>,

    /// Take the interface from the driver that has it, with no packet lost
    ///
    /// If no driver has it, start as usual.
    #[arg(long, switch(), help_heading = "Service")]
    takeover: Option<bool>,
    /// Drop root, all groups and all capabilities for this user once the devices are open
    #[arg(long, value_name = "NAME", help_heading = "Service")]
    user: Option<String> = parse::user,
    /// Record the InfiniBand side in this file, for Wireshark
    #[arg(long, value_name = "FILE", help_heading = "Service")]
    capture: Option<PathBuf>,
    /// Serve the counters in Prometheus format at this address
    ///
    /// They are at /metrics, with no authentication.
    #[arg(long, value_name = "ADDR:PORT", help_heading = "Service")]
    metrics: Option<SocketAddr> = parse::endpoint,

    /// How many threads carry traffic, up to 16 [default: 1]
    ///
    /// One keeps the link, and the others read and write the interface. Give each a core.
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    threads: Option<usize> = parse::threads,
    /// Where the buffer pools lie: heap, hugepages, file:PATH or dmabuf:PATH [default: heap]
    ///
    /// A dma-buf comes from /dev/udmabuf or from a heap in /dev/dma_heap.
    #[arg(long, value_name = "KIND", help_heading = "Tuning")]
    pool_memory: Option<PoolMemory>,
    /// Where in that file, device or dma-buf the pools begin, such as 0x100000 [default: 0]
    #[arg(long, value_name = "BYTES", help_heading = "Tuning")]
    pool_offset: Option<u64> = parse::offset,
    /// Buffers in the send pool [default: 512 a thread]
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    send_slots: Option<usize> = parse::slots,
    /// Buffers in the receive pool [default: 2048, or 512 where memory is short]
    ///
    /// An adapter drops a datagram that finds none free. Each locks about 4 KiB.
    #[arg(long, value_name = "N", help_heading = "Tuning")]
    receive_slots: Option<usize> = parse::slots,
    /// Exchange plain frames with the kernel, with no segmentation or coalescing
    #[arg(long, switch(), help_heading = "Tuning")]
    no_offload: Option<bool>,
    /// Keep polling for this long after a packet before sleeping, such as 5ms [default: 0]
    #[arg(long, value_name = "DURATION", help_heading = "Tuning")]
    busy_poll: Option<Duration> = parse::duration,
}

trait Switch {
    /// A flag that alone means true, and that can also undo the file, as in `--persist=false`.
    fn switch(self) -> Self;
}

impl Switch for clap::Arg {
    fn switch(self) -> Self {
        let optional = self.value_name("BOOL").num_args(0..=1).require_equals(true);
        optional.default_missing_value("true").hide_possible_values(true)
    }
}

impl Settings {
    /// Finds settings that could start on no host, so that a service is not restarted for them.
    pub fn check(&self, config_file: Option<&Path>) -> Result<(), UsageError> {
        if self.guid.is_some() && !self.devices().iter().all(DeviceName::is_soft) {
            return Err(UsageError(
                "a real port has a GUID of its own; use --guid only with --device soft".into(),
            ));
        }
        if self.device.len() > MOST_PORTS {
            return Err(UsageError(format!("--device can be given {MOST_PORTS} times at most")));
        }
        if self.device.len() > 1 && self.device.contains(&DeviceName::default()) {
            return Err(UsageError(
                "`auto` could be any port; beside a spare, give --device each port's name".into(),
            ));
        }
        if let (Some(bridge), Some(address)) = (&self.bridge, self.address.first()) {
            return Err(UsageError(format!(
                "a bridge's port cannot use an address; leave out --address, and run \
                 `ip address add {address} dev {bridge}`"
            )));
        }
        if let Some(bridge) = self.bridge.as_ref().filter(|&bridge| *bridge == self.name()) {
            return Err(UsageError(format!(
                "{bridge} cannot be its own bridge; give the interface another name than --bridge"
            )));
        }
        if let Some(mtu) = self.mtu.filter(|&mtu| mtu < SMALLEST_IPV6_MTU)
            && let Some(address) = self.address.iter().find(|cidr| cidr.addr().is_ipv6())
        {
            return Err(UsageError(format!(
                "IPv6 does not run at an MTU of {mtu}; raise --mtu to {SMALLEST_IPV6_MTU}, or \
                 leave out the address {address}"
            )));
        }
        if self.link_local == Some(LinkLocal::Guid)
            && (self.bridge.is_some() || self.mtu.is_some_and(|mtu| mtu < SMALLEST_IPV6_MTU))
        {
            return Err(UsageError(format!(
                "the interface has no use for a link-local address as a bridge's port, or at an \
                 MTU under {SMALLEST_IPV6_MTU}; leave out --link-local guid"
            )));
        }
        let least = SLOTS_A_WORKER * self.workers();
        if self.send_slots.is_some_and(|slots| slots < least) {
            return Err(UsageError(format!(
                "the workers borrow from the send pool; raise --send-slots to {least}, or lower \
                 --threads"
            )));
        }
        self.check_files(config_file)?;
        self.check_guest_sockets()?;
        self.placed_memory().map_err(|error| UsageError(error.to_string()))?;
        check_config(&self.link_config()).map_err(|error| UsageError(error.to_string()))
    }

    fn check_files(&self, config_file: Option<&Path>) -> Result<(), UsageError> {
        let pool = self.pool_memory.as_ref().map(ToString::to_string).unwrap_or_default();
        let (pool, capture) = (pool.strip_prefix("file:").map(Path::new), self.capture.as_deref());
        let sockets = self.vhost_user.iter().map(PathBuf::as_path);
        if let Some(path) =
            pool.into_iter().chain(capture).chain(sockets).find(|path| !can_name_a_file(path))
        {
            return Err(UsageError(format!(
                "`{}` cannot name a file; expected a path that does not end in a directory, with \
                 no NUL and no part over {} bytes",
                path.display(),
                libc::NAME_MAX
            )));
        }
        for (other, what) in [(pool, "the pool file"), (config_file, "the configuration")] {
            if capture.zip(other).is_some_and(|(capture, other)| is_same_file(capture, other)) {
                return Err(UsageError(format!(
                    "the capture would replace {what}; give --capture a file of its own"
                )));
            }
        }
        Ok(())
    }

    fn check_guest_sockets(&self) -> Result<(), UsageError> {
        let paths: Vec<_> = self.vhost_user.iter().flat_map(path::absolute).collect();
        let is_unfit = |path: &&PathBuf| path.to_str().is_none_or(|it| it.len() >= SOCKET_PATH_LEN);
        let mut repeats = paths.iter().enumerate().filter(|&(at, path)| paths[..at].contains(path));
        Err(UsageError(if !paths.is_empty() && !cfg!(feature = "vhost-user") {
            "this build has no vhost-user; build it with the feature `vhost-user`".into()
        } else if paths.len() > MOST_GUEST_SOCKETS {
            format!("--vhost-user can be given {MOST_GUEST_SOCKETS} times at most")
        } else if let Some(path) = paths.iter().find(is_unfit) {
            format!(
                "{path:?} cannot name a socket; expected under {SOCKET_PATH_LEN} bytes of UTF-8"
            )
        } else if let Some((_, path)) = repeats.next() {
            format!("--vhost-user names {path:?} twice; give each VM a socket of its own")
        } else {
            return Ok(());
        }))
    }

    pub fn name(&self) -> InterfaceName {
        self.interface.clone().unwrap_or_default()
    }

    /// In order of preference, and at least one.
    pub fn devices(&self) -> Vec<DeviceName> {
        if self.device.is_empty() { vec![DeviceName::default()] } else { self.device.clone() }
    }

    /// The threads that carry traffic beside the link's.
    pub fn workers(&self) -> usize {
        self.threads.map_or(0, |threads| threads - 1)
    }

    pub fn port_options(&self) -> PortOptions {
        let pool_memory = self.placed_memory().expect("the settings have been checked");
        PortOptions { guid: self.guid, pool_memory }
    }

    pub fn placed_memory(&self) -> Result<PoolMemory, crate::Error> {
        let memory = self.pool_memory.clone().unwrap_or_default();
        self.pool_offset.map_or(Ok(memory.clone()), |offset| memory.at_offset(offset))
    }

    /// [`Settings::link_config`] with a receive pool in which one TCP stream loses nothing, if the
    /// user has neither chosen the pool's size nor set memory aside for it.
    pub fn ample_link_config(&self) -> Option<Config> {
        let mut config = self.link_config();
        config.receive_slots = AMPLE_RECEIVE_SLOTS;
        let is_heap = self.port_options().pool_memory == PoolMemory::Heap;
        (self.receive_slots.is_none() && is_heap).then_some(config)
    }

    pub fn link_config(&self) -> Config {
        let (mut config, threads) = (Config::default(), 1 + self.workers());
        config.pkey = self.pkey;
        config.mac = self.mac;
        config.vlans.clone_from(&self.vlan);
        config.client_id = self.client_id.unwrap_or(config.client_id);
        config.max_stations = self.max_stations.unwrap_or(config.max_stations);
        config.station_idle = self.station_idle.unwrap_or(config.station_idle);
        config.leave_groups = self.leave_groups.unwrap_or(config.leave_groups);
        config.send_slots = self.send_slots.unwrap_or(config.send_slots * threads);
        config.receive_slots = self.receive_slots.unwrap_or(config.receive_slots);
        config
    }
}

fn can_name_a_file(path: &Path) -> bool {
    let bytes = path.as_os_str().as_bytes();
    let mut parts = bytes.rsplit(|&byte| byte == b'/');
    !matches!(parts.clone().next(), Some(b"" | b"." | b".."))
        && parts.all(|part| part.len() <= libc::NAME_MAX as usize && !part.contains(&0))
        && bytes.len() < libc::PATH_MAX as usize
}

fn is_same_file(one: &Path, other: &Path) -> bool {
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.is_file(), it.dev(), it.ino()));
    match identity(one) {
        Some((is_file, ..)) => is_file && identity(one) == identity(other),
        None => path::absolute(one).ok() == path::absolute(other).ok(),
    }
}
