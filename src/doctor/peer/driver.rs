//! What a running driver says of this host and of the peer.

use std::ffi::OsStr;
use std::fs;
use std::net::{IpAddr, Ipv6Addr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Instant;

use ipnet::IpNet;
use ipoib_netstack::{Gid, LinkAddress, PKey, Qpn};
use serde_json::Value;

use crate::daemon::control::drivers::{self, PATIENCE};
use crate::daemon::host::routes;
use crate::daemon::settings::Settings;
use crate::doctor::Patient;
use crate::port::DeviceName;

pub struct Driver {
    pub name: String,
    status: Value,
}

fn parsed<T: std::str::FromStr>(value: &Value) -> Option<T> {
    value.as_str()?.parse().ok()
}

impl Driver {
    /// Among those that the settings allow, by preference one with an address in the peer's network.
    pub fn find(patient: &Patient<'_>, peer: IpAddr) -> Option<Self> {
        let settings = &patient.settings;
        let is_meant = |driver: &Self| match patient.config {
            Some(_) => driver.name == settings.name().as_str(),
            None => {
                settings.device.first().is_none_or(|device| driver.is_on(device))
                    && settings
                        .pkey
                        .is_none_or(|pkey| driver.pkeys().any(|it| it.same_partition(pkey)))
            }
        };
        Self::all().filter(is_meant).min_by_key(|driver| !driver.is_in_network(peer))
    }

    /// The one that was given a configuration file, or else has one of the addresses in it.
    pub fn of_file(file: &Path, addresses: &[IpNet]) -> Option<Self> {
        let has_address = |driver: &Self| driver.addresses().any(|own| addresses.contains(&own));
        let (given, others): (Vec<_>, _) = Self::all().partition(|driver| driver.was_given(file));
        given.into_iter().chain(others.into_iter().filter(has_address)).next()
    }

    /// Whether its command line names the file.
    pub fn was_given(&self, file: &Path) -> bool {
        let process = PathBuf::from(format!("/proc/{}", self.status["pid"]));
        let (Ok(line), Ok(file)) = (fs::read(process.join("cmdline")), file.canonicalize()) else {
            return false;
        };
        line.split(|&byte| byte == 0).any(|word| {
            let word = OsStr::from_bytes(word.strip_prefix(b"--config=").unwrap_or(word));
            process.join("cwd").join(word).canonicalize().is_ok_and(|named| named == file)
        })
    }

    pub fn all() -> impl Iterator<Item = Self> {
        let deadline = Instant::now() + PATIENCE;
        drivers::find_all(deadline).into_iter().flatten().filter_map(move |(name, it)| {
            Some(Self { name, status: it.ok()?.status(deadline).ok()? })
        })
    }

    fn list(&self, key: &str) -> impl Iterator<Item = &Value> {
        self.status[key].as_array().into_iter().flatten()
    }

    fn is_on(&self, device: &DeviceName) -> bool {
        let (own, named) = (self.status["device"].as_str().unwrap_or_default(), device.to_string());
        let is_its_adapter = !device.is_soft() && own.starts_with(&format!("{named}:"));
        let has_guid =
            device.guid().is_some() && device.guid() == parsed(&self.status["port"]["guid"]);
        own == named || is_its_adapter || has_guid || *device == DeviceName::default()
    }

    /// Its active port, and its untagged partition unless another was asked for.
    pub fn lend_settings(&self, settings: &mut Settings) {
        if let Some(device) = parsed(&self.status["device"]) {
            settings.device = vec![device];
        }
        settings.pkey = settings.pkey.or(self.pkeys().next());
    }

    /// The untagged partition's comes first.
    pub fn pkeys(&self) -> impl Iterator<Item = PKey> {
        self.list("partitions").filter_map(|partition| parsed(&partition["pkey"]))
    }

    /// Those of the interface itself, which are untagged.
    pub fn addresses(&self) -> impl Iterator<Item = IpNet> {
        self.list("addresses").filter_map(parsed)
    }

    /// Every interface has the link-local network, so that says nothing.
    pub fn is_in_network(&self, peer: IpAddr) -> bool {
        let is_link_local = matches!(peer, IpAddr::V6(ip) if ip.is_unicast_link_local());
        !is_link_local && self.addresses().any(|own| own.contains(&peer))
    }

    /// A link-local peer needs no route, and the host's own address has none to the link.
    pub fn has_route(&self, peer: IpAddr) -> bool {
        matches!(peer, IpAddr::V6(ip) if ip.is_unicast_link_local())
            || self.addresses().any(|own| own.addr() == peer)
            || routes::leaves_by(&self.name, peer).unwrap_or(true)
    }

    pub fn mtu(&self) -> Option<usize> {
        self.status["mtu"].as_u64().map(|mtu| mtu as usize)
    }

    /// The cause and the remedy, unless it is up.
    pub fn trouble(&self) -> Option<(&str, &str)> {
        self.status["cause"].as_str().zip(self.status["remedy"].as_str())
    }

    /// Where it has last heard of `ip`, and in which partition.
    pub fn last_heard(&self, ip: IpAddr) -> Option<(PKey, LinkAddress)> {
        let has_it = |peer: &&Value| {
            peer["addresses"].as_array().into_iter().flatten().any(|it| parsed(it) == Some(ip))
        };
        let peer = self.list("peers").find(has_it)?;
        let partition = self.list("partitions").find(|it| it["vlan"] == peer["vlan"])?;
        let qpn = u32::from_str_radix(peer["qpn"].as_str()?.trim_start_matches("0x"), 16).ok()?;
        let gid = Gid::new(parsed::<Ipv6Addr>(&peer["gid"])?.octets());
        Some((parsed(&partition["pkey"])?, LinkAddress::new(Qpn::new(qpn), gid)))
    }
}
