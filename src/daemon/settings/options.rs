//! The settings of `ipoib up`. A configuration file has the same ones under the same names.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use ipnet::IpNet;
use ipoib_netstack::internal::check_config;
use ipoib_netstack::{ClientId, Config, Guid, MacAddress, PKey, Vlan};

use crate::daemon::frontend::TapOptions;
use crate::daemon::host::InterfaceName;
use crate::usage::UsageError;
use crate::{DeviceName, PoolMemory, PortOptions};

const STATIONS: RangeInclusive<usize> = 1..=65_536;
/// From the least of IPv4 to the most of IPoIB's datagram mode.
const MTUS: RangeInclusive<usize> = 68..=4092;
const LONGEST_DURATION: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// What is not given is `None` or empty, so that one source can fill the gaps of another.
#[derive(Args, Debug, Default)]
pub struct Options {
    /// The interface to create [default: ib0]
    #[arg(value_name = "IFNAME")]
    pub interface: Option<InterfaceName>,

    /// A verbs port, or soft[:NAME] for a software fabric [default: the first active InfiniBand port]
    #[arg(long, value_name = "DEV[:PORT]")]
    pub device: Option<DeviceName>,
    /// The partition of untagged frames [default: the first in the port's table]
    #[arg(long, value_name = "HEX")]
    pub pkey: Option<PKey>,
    /// An IPv4 or IPv6 address for the interface; repeatable
    #[arg(long, value_name = "CIDR", value_parser = parse_address)]
    pub address: Vec<IpNet>,
    /// The interface's Ethernet address [default: derived from the GUID and P_Key]
    #[arg(long, value_parser = parse_mac)]
    pub mac: Option<MacAddress>,
    /// Fix the interface's MTU [default: follow the broadcast group]
    #[arg(long, value_name = "BYTES", value_parser = parse_mtu)]
    pub mtu: Option<usize>,
    /// The port's GUID, on a software fabric only
    #[arg(long)]
    pub guid: Option<Guid>,
    /// How DHCP clients identify themselves: rfc4361, guid, mellanox or keep [default: rfc4361]
    #[arg(long, value_name = "STYLE")]
    pub client_id: Option<ClientId>,
    /// Carry frames with this tag on this partition; repeatable
    #[arg(long, value_name = "ID=PKEY")]
    pub vlan: Vec<Vlan>,
    /// Leave groups that lose their listeners; only if no other interface uses the port
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true)]
    pub leave_groups: Option<bool>,

    /// Make the interface a port of this existing bridge
    #[arg(long, value_name = "NAME", help_heading = "Bridging")]
    pub bridge: Option<InterfaceName>,
    /// Keep the interface at exit, and use one that was kept
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true, help_heading = "Bridging")]
    pub persist: Option<bool>,
    /// How many Ethernet addresses may have a queue pair, the interface's included [default: 128]
    #[arg(long, value_name = "N", value_parser = parse_stations, help_heading = "Bridging")]
    pub max_stations: Option<usize>,
    /// How long a station may be silent before it is probed [default: 5min]
    #[arg(long, value_name = "DURATION", value_parser = parse_idle, help_heading = "Bridging")]
    pub station_idle: Option<Duration>,

    /// Drop root and all capabilities for this user once the devices are open
    #[arg(long, value_name = "NAME", help_heading = "Service")]
    pub user: Option<String>,
    /// Record the InfiniBand side in this file
    #[arg(long, value_name = "FILE", help_heading = "Service")]
    pub capture: Option<PathBuf>,
    /// Serve the counters in Prometheus format at this address
    #[arg(long, value_name = "ADDR:PORT", value_parser = parse_endpoint, help_heading = "Service")]
    pub metrics: Option<SocketAddr>,

    /// Where the buffer pools lie: heap, hugepages or file:PATH [default: heap]
    #[arg(long, value_name = "KIND", help_heading = "Tuning")]
    pub pool_memory: Option<PoolMemory>,
    /// Exchange plain frames with the kernel, with no segmentation or coalescing
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", hide_possible_values = true, help_heading = "Tuning")]
    pub no_offload: Option<bool>,
    /// Keep polling for this long after a packet before sleeping, such as 5ms [default: 0]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, help_heading = "Tuning")]
    pub busy_poll: Option<Duration>,
}

impl Options {
    /// Takes from `other` what is not given here. A list is taken whole or not at all.
    pub fn or(self, other: Self) -> Self {
        Self {
            interface: self.interface.or(other.interface),
            device: self.device.or(other.device),
            pkey: self.pkey.or(other.pkey),
            address: if self.address.is_empty() { other.address } else { self.address },
            mac: self.mac.or(other.mac),
            mtu: self.mtu.or(other.mtu),
            guid: self.guid.or(other.guid),
            client_id: self.client_id.or(other.client_id),
            vlan: if self.vlan.is_empty() { other.vlan } else { self.vlan },
            leave_groups: self.leave_groups.or(other.leave_groups),
            bridge: self.bridge.or(other.bridge),
            persist: self.persist.or(other.persist),
            max_stations: self.max_stations.or(other.max_stations),
            station_idle: self.station_idle.or(other.station_idle),
            user: self.user.or(other.user),
            capture: self.capture.or(other.capture),
            metrics: self.metrics.or(other.metrics),
            pool_memory: self.pool_memory.or(other.pool_memory),
            no_offload: self.no_offload.or(other.no_offload),
            busy_poll: self.busy_poll.or(other.busy_poll),
        }
    }

    /// Finds settings that contradict each other.
    pub fn check(&self) -> Result<(), UsageError> {
        if self.guid.is_some() && !self.device.as_ref().is_some_and(DeviceName::is_soft) {
            return Err(UsageError(
                "a real port has a GUID of its own; use --guid only with --device soft".into(),
            ));
        }
        if let (Some(bridge), Some(address)) = (&self.bridge, self.address.first()) {
            return Err(UsageError(format!(
                "a bridge's port cannot use an address; leave out --address, and run \
                 `ip address add {address} dev {bridge}`"
            )));
        }
        check_config(&self.link_config()).map_err(|error| UsageError(error.to_string()))
    }

    pub fn name(&self) -> InterfaceName {
        self.interface.clone().unwrap_or_default()
    }

    pub fn tap_options(&self) -> TapOptions {
        TapOptions { offload: self.no_offload != Some(true), persist: self.persist == Some(true) }
    }

    pub fn port_options(&self) -> PortOptions {
        PortOptions { guid: self.guid, pool_memory: self.pool_memory.clone().unwrap_or_default() }
    }

    pub fn link_config(&self) -> Config {
        let mut config = Config::default();
        config.pkey = self.pkey;
        config.mac = self.mac;
        config.vlans.clone_from(&self.vlan);
        config.client_id = self.client_id.unwrap_or(config.client_id);
        config.max_stations = self.max_stations.unwrap_or(config.max_stations);
        config.station_idle = self.station_idle.unwrap_or(config.station_idle);
        config.leave_groups = self.leave_groups.unwrap_or(config.leave_groups);
        config
    }
}

pub fn parse_mac(text: &str) -> Result<MacAddress, String> {
    match text.parse::<MacAddress>() {
        Ok(mac) if mac.is_unicast() => Ok(mac),
        Ok(mac) => Err(format!(
            "an interface cannot have {mac}; expected a unicast MAC: not zero, with an even first \
             octet"
        )),
        Err(error) => Err(error.to_string()),
    }
}

pub fn parse_mtu(text: &str) -> Result<usize, String> {
    parse_within(text, "an MTU", MTUS)
}

pub fn parse_stations(text: &str) -> Result<usize, String> {
    parse_within(text, "a number of stations", STATIONS)
}

fn parse_within(text: &str, what: &str, range: RangeInclusive<usize>) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| range.contains(number));
    number.ok_or_else(|| {
        format!("`{text}` is not {what}; expected {} to {}", range.start(), range.end())
    })
}

pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text.trim()).ok();
    duration.filter(|&duration| duration <= LONGEST_DURATION).ok_or_else(|| {
        format!(
            "`{text}` is not a duration; expected a number with a unit, such as 50us, 5ms, 30s or \
             5min, of at most a year"
        )
    })
}

pub fn parse_idle(text: &str) -> Result<Duration, String> {
    Some(parse_duration(text)?)
        .filter(|&idle| idle >= Duration::from_secs(1))
        .ok_or_else(|| format!("`{text}` is too short; expected 1s or more"))
}

pub fn parse_endpoint(text: &str) -> Result<SocketAddr, String> {
    text.trim().parse().map_err(|_| {
        format!("`{text}` is not ADDR:PORT; expected, for example, 127.0.0.1:9617 or [::1]:9617")
    })
}

pub fn parse_address(text: &str) -> Result<IpNet, String> {
    let parts = text.trim().split_once('/').and_then(|(address, prefix_len)| {
        Some((address.parse::<IpAddr>().ok()?, prefix_len.parse().ok()?))
    });
    let Some((address, prefix_len)) = parts else {
        return Err(format!(
            "`{text}` is not an address with a prefix length; expected CIDR form, such as \
             10.0.0.1/24 or fd00::1/64"
        ));
    };
    let cidr = IpNet::new(address, prefix_len).map_err(|_| {
        let longest = IpNet::from(address).max_prefix_len();
        format!("the prefix of `{text}` is too long; expected at most /{longest}")
    })?;
    let is_special = address.is_unspecified() || address.is_loopback();
    if is_special || address.is_multicast() || address == Ipv4Addr::BROADCAST {
        return Err(format!("an interface cannot have {address}; expected a unicast address"));
    }
    Ok(cidr)
}
