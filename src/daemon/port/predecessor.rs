//! What a driver tells its successor about its ports, and which ones the successor then opens.
//!
//! The next release reads this too, so fields may be added but never changed. Which part of a pool
//! file is in use needs no telling, since that part is locked.

use ipoib_netstack::Guid;
use serde::{Deserialize, Serialize};

use crate::port::{DeviceName, PortOptions};
use crate::runtime::{Plan, Runtime};
use crate::soft::Seat;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Predecessor {
    /// In its order of preference.
    ports: Vec<UsedPort>,
    /// The GUID that its MAC and DHCP identities derive from, unless that is the only port's.
    identity: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
struct UsedPort {
    /// As its settings had it.
    named: String,
    /// The port that this led to.
    device: String,
    is_active: bool,
    seat: Option<Seat>,
}

impl Predecessor {
    pub fn of(runtime: &Runtime) -> Self {
        let ports = runtime.ports().into_iter().map(|port| UsedPort {
            named: port.named.to_string(),
            device: port.device.to_string(),
            is_active: port.is_active,
            seat: port.seat,
        });
        Self { ports: ports.collect(), identity: runtime.identity().map(Guid::get) }
    }

    /// A name that has not changed leads to the same port as before, and `auto` to the active one.
    /// The traffic stays on a spare unless the list has changed.
    pub(super) fn plan(&self, names: &[DeviceName], options: &PortOptions) -> Plan {
        let mut plan = Plan { is_beside: true, ..Plan::new(names) };
        let is_auto = names == [DeviceName::default()];
        let is_unchanged = self
            .ports
            .iter()
            .map(|port| port.named.clone())
            .eq(names.iter().map(|it| it.to_string()));
        if is_unchanged {
            plan.active = self.ports.iter().position(|port| port.is_active).unwrap_or(0);
        }
        // A real port's adapter may be away now. A software port's GUID is a setting.
        if is_auto || is_unchanged && options.guid.is_none() {
            plan.identity = self.identity.filter(|&guid| guid != 0).map(Guid::new);
        }
        let mut unclaimed: Vec<_> = self.ports.iter().collect();
        for (rank, choice) in plan.ports.iter_mut().enumerate() {
            let (named, guid) = (choice.named.to_string(), options.for_rank(rank).guid);
            let is_meant = |port: &&UsedPort| match port.seat {
                _ if is_auto => port.is_active,
                Some(seat) => port.device == named && guid.is_none_or(|it| it.get() == seat.guid),
                None => is_unchanged && port.named == named && choice.named.guid().is_none(),
            };
            if let Some(port) = unclaimed.iter().position(is_meant).map(|at| unclaimed.remove(at))
                && let Ok(device) = port.device.parse()
            {
                (choice.device, choice.seat) = (device, port.seat);
            }
        }
        plan
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The active rank, each port with its seat's GUID, and the identity.
    fn plan(json: &str, names: &[&str], guid: Option<u64>) -> (usize, Vec<String>, Option<u64>) {
        let names: Vec<_> = names.iter().map(|name| name.parse().unwrap()).collect();
        let options = PortOptions { guid: guid.map(Guid::new), ..PortOptions::default() };
        let plan = serde_json::from_str::<Predecessor>(json).unwrap().plan(&names, &options);
        let ports = plan.ports.iter().map(|port| match port.seat {
            Some(seat) => format!("{} {:x}", port.device, seat.guid),
            None => port.device.to_string(),
        });
        (plan.active, ports.collect(), plan.identity.map(Guid::get))
    }

    #[test]
    fn a_successor_takes_the_ports_in_use_unless_it_names_others() {
        let on_spare = r#"{"identity": 7, "later": 1, "ports": [
            {"named": "hca_a", "device": "hca_a:2"},
            {"named": "hca_b:1", "device": "hca_b:1", "is_active": true}]}"#;
        let plan = |names: &[&str]| plan(on_spare, names, None);
        assert_eq!(
            plan(&["hca_a", "hca_b:1"]),
            (1, vec!["hca_a:2".into(), "hca_b:1".into()], Some(7))
        );
        assert_eq!(plan(&["auto"]), (0, vec!["hca_b:1".into()], Some(7)));
        assert_eq!(
            plan(&["hca_a:2", "hca_b:1"]),
            (0, vec!["hca_a:2".into(), "hca_b:1".into()], None)
        );
    }

    #[test]
    fn a_software_port_is_shared_only_on_the_same_fabric_and_with_the_same_guid() {
        let soft = r#"{"ports": [{"named": "soft:a", "device": "soft:a", "is_active": true,
            "seat": {"guid": 5, "lid": 4097, "user": 9, "last_qpn": 100}}]}"#;
        assert_eq!(plan(soft, &["soft:a"], None).1, ["soft:a 5"]);
        assert_eq!(plan(soft, &["soft:a", "soft:a"], Some(5)).1, ["soft:a 5", "soft:a"]);
        assert_eq!(plan(soft, &["soft:a"], Some(6)).1, ["soft:a"]);
        assert_eq!(plan(soft, &["soft:b"], None).1, ["soft:b"]);
        assert_eq!(plan("{}", &["auto"], None), (0, vec!["auto".into()], None));
    }
}
