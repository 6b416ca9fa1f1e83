//! What the driver itself has set on the interface. Whatever else is there, others have set.

use std::net::Ipv6Addr;
use std::sync::{Arc, Mutex, PoisonError};

use ipnet::IpNet;
use ipoib_netstack::MacAddress;
use serde::{Deserialize, Serialize};

use crate::daemon::host::HostInterface;
use crate::daemon::settings::{LinkLocal, Settings};

/// The most addresses that are believed of another driver's record.
const MAX_ADDRESSES: usize = 4096;

/// Later releases read it too. The default is that of an interface on which nothing was set.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Setup {
    /// By its index, which outlasts a change of name.
    pub(super) interface: HostInterface,
    pub(super) mac: Option<[u8; 6]>,
    pub(super) mtu: Option<usize>,
    /// Whether they came from the settings, and not from the link.
    pub(super) is_mac_given: bool,
    pub(super) is_mtu_given: bool,
    pub(super) megabits: Option<u32>,
    pub(super) brought_up: bool,
    pub(super) addresses: Vec<IpNet>,
    /// In place of the address that the kernel derives from the MAC.
    pub(super) link_local: Option<Ipv6Addr>,
    pub(super) bridge: Option<HostInterface>,
    pub(super) persist: bool,
    pub(super) offload: bool,
}

impl Setup {
    /// Makes `settings` ask for what was given before, wherever they neither name it nor rule it out.
    pub fn fill_gaps(&self, settings: &mut Settings) {
        let bridge = self.bridge.and_then(|it| it.describe().ok()??.name.parse().ok());
        let has_ip = !settings.address.is_empty() || settings.link_local == Some(LinkLocal::Guid);
        let is_port = settings.bridge.is_some();
        let given = Settings {
            mac: self.mac.map(MacAddress::new).filter(|it| self.is_mac_given && it.is_unicast()),
            mtu: self.mtu.filter(|_| self.is_mtu_given),
            address: if is_port { Vec::new() } else { self.bounded().addresses },
            link_local: self.link_local.filter(|_| !is_port).map(|_| LinkLocal::Guid),
            bridge: bridge.filter(|_| !has_ip),
            persist: self.persist.then_some(true),
            no_offload: (!self.offload).then_some(true),
            ..Settings::default()
        };
        *settings = std::mem::take(settings).or(given);
    }

    /// The MAC that the driver chose, unless the settings gave one.
    pub fn derived_mac(&self) -> Option<MacAddress> {
        self.mac.map(MacAddress::new).filter(|it| !self.is_mac_given && it.is_unicast())
    }

    pub fn persists(&self) -> bool {
        self.persist
    }

    /// For the next start, which then brings the interface up even if others have taken it down.
    pub fn after_orderly_stop(self) -> Self {
        Self { brought_up: false, ..self }
    }

    /// A copy of a record that another process has made.
    pub(super) fn bounded(&self) -> Self {
        let addresses = self.addresses.iter().copied().take(MAX_ADDRESSES).collect();
        Self { addresses, ..*self }
    }
}

/// The one [`Setup`] of an interface. The monitor's thread changes the MTU and the speed in it.
#[derive(Clone)]
pub(super) struct Record(Arc<Mutex<Setup>>);

impl Record {
    pub fn new(setup: Setup) -> Self {
        Self(Arc::new(Mutex::new(setup)))
    }

    pub fn get(&self) -> Setup {
        self.with(|setup| setup.clone())
    }

    /// `access` must not wait, since the thread that carries traffic takes this lock too.
    pub fn with<T>(&self, access: impl FnOnce(&mut Setup) -> T) -> T {
        access(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_version_is_read_also_with_fields_missing_or_added() {
        let first = r#"{"interface":7,"mac":[2,0,94,16,0,1],"mtu":2044,
            "is_mac_given":true,"is_mtu_given":false,"megabits":56000,
            "brought_up":true,"addresses":["192.0.2.1/24"],"link_local":"fe80::202:c903:0:1",
            "bridge":3,"persist":true,"offload":true}"#;
        let setup: Setup = serde_json::from_str(first).unwrap();
        let written = serde_json::to_string(&setup).unwrap();
        assert_eq!(written, first.split_whitespace().collect::<String>());

        let sparse: Setup = serde_json::from_str(r#"{"mtu":1500,"queues":[4]}"#).unwrap();
        assert_eq!(sparse, Setup { mtu: Some(1500), ..Setup::default() });
    }
}
