//! What is stacked on our interface: bridges, bonds, VLAN devices and macvlans.

use std::collections::BTreeMap;
use std::{fmt, iter};

use super::bridge::Vlans;
use super::description::{Description, HostInterface, Kind, PortOf};

/// The kernel's own limit, `MAX_NEST_DEV`. A list that changed while it was read may hold a loop.
const MAX_DEPTH: usize = 8;
const NO_CARRIER: &str = "no_carrier";

/// Why the host lets nothing pass, even if the link is up.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Obstacle {
    /// A stable name for programs.
    pub reason: &'static str,
    pub cause: String,
    pub remedy: String,
}

impl Obstacle {
    pub(super) fn interface_down(name: &str) -> Self {
        Self {
            reason: "interface_down",
            cause: "the interface is administratively down".into(),
            remedy: format!("run `ip link set {name} up`"),
        }
    }

    /// False for the one that usually just follows from the link's state.
    pub fn is_the_hosts(&self) -> bool {
        self.reason != NO_CARRIER
    }
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}; {}", self.cause, self.remedy)
    }
}

pub struct Topology<'a> {
    own: &'a Description,
    all: BTreeMap<HostInterface, &'a Description>,
    /// Of each master.
    ports: BTreeMap<HostInterface, Vec<&'a Description>>,
    vlans: Vlans,
}

impl<'a> Topology<'a> {
    pub fn new(own: &'a Description, others: &'a [Description], vlans: Vlans) -> Self {
        let all: BTreeMap<_, _> = others.iter().chain([own]).map(|it| (it.interface, it)).collect();
        let mut ports = BTreeMap::<_, Vec<_>>::new();
        for (&port, (master, _)) in all.values().filter_map(|it| Some((it, it.port?))) {
            ports.entry(master).or_default().push(port);
        }
        Self { own, all, ports, vlans }
    }

    /// The interfaces that are up and send through ours, with the tag that their frames then have.
    pub fn tags(&self) -> BTreeMap<HostInterface, Option<u16>> {
        let up = self.all.values().filter(|it| it.is_up);
        up.filter_map(|it| Some((it.interface, self.descend(it, None, MAX_DEPTH)?))).collect()
    }

    /// Those whose addresses the host answers for at our MAC, with no tag.
    pub fn at_our_mac(&self) -> Vec<HostInterface> {
        let answers = |it: &&&Description| it.mac == self.own.mac && it.port.is_none();
        let untagged = |it: &&&Description| self.descend(it, None, MAX_DEPTH) == Some(None);
        self.all.values().filter(answers).filter(untagged).map(|it| it.interface).collect()
    }

    /// The tag with which a frame that `from` sends reaches our interface, if it does.
    fn descend(&self, from: &Description, tag: Option<u16>, depth: usize) -> Option<Option<u16>> {
        if from.interface == self.own.interface {
            return Some(tag);
        }
        let depth = depth.checked_sub(1)?;
        if let Kind::Child { parent, vlan } = from.kind {
            // The link carries no frame with two tags.
            let parent = self.all.get(&parent).filter(|_| tag.and(vlan).is_none())?;
            return self.descend(parent, tag.or(vlan), depth);
        }
        self.ports.get(&from.interface)?.iter().find_map(|port| {
            let tag = match from.kind {
                Kind::Bridge { filters_vlans: true } => {
                    self.vlans.egress(from.interface, port.interface, tag)?
                }
                _ => tag,
            };
            self.descend(port, tag, depth)
        })
    }

    /// From our interface upwards: each port, what it is a port of, and that master.
    fn masters(&self) -> impl Iterator<Item = (&'a Description, PortOf, &'a Description)> {
        let step = |port: &'a Description| {
            let (master, role) = port.port?;
            Some((port, role, *self.all.get(&master)?))
        };
        iter::successors(step(self.own), move |&(.., master)| step(master)).take(MAX_DEPTH)
    }

    /// Whether our frames go to a switch, which drops in silence what is too large for a port.
    pub fn is_switched(&self) -> bool {
        self.masters().any(|(_, role, _)| role != PortOf::Bond)
    }

    /// The other ports of our bridge, each with its MTU.
    pub fn other_ports(&self) -> Vec<(HostInterface, usize)> {
        let bridge = self.masters().find(|(_, role, _)| matches!(role, PortOf::Bridge { .. }));
        let Some((ours, _, bridge)) = bridge else { return Vec::new() };
        let ports = self.ports.get(&bridge.interface).into_iter().flatten();
        ports.filter(|it| it.interface != ours.interface).map(|it| (it.interface, it.mtu)).collect()
    }

    pub fn obstacle(&self) -> Option<Obstacle> {
        let Description { name, is_up, has_carrier, .. } = self.own;
        if !is_up {
            return Some(Obstacle::interface_down(name));
        }
        if !has_carrier {
            return Some(Obstacle {
                reason: NO_CARRIER,
                cause: "the interface has no carrier yet".into(),
                remedy: format!("if that lasts, run `ip link set {name} carrier on`"),
            });
        }
        self.masters().find_map(|(port, role, master)| match role {
            // Open vSwitch's master is always down.
            PortOf::Other => None,
            _ if !master.is_up => Some(Obstacle {
                reason: "master_down",
                cause: format!("{} is a port of {}, which is down", port.name, master.name),
                remedy: format!("run `ip link set {} up`", master.name),
            }),
            PortOf::Bridge { is_forwarding: false } => Some(Obstacle {
                reason: "bridge_port_blocked",
                cause: format!("the bridge {} does not forward on {}", master.name, port.name),
                remedy: "wait for its spanning tree, or see the state in `bridge link`".into(),
            }),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use ipoib_netstack::MacAddress;

    use super::*;

    const FORWARDING: PortOf = PortOf::Bridge { is_forwarding: true };
    const BRIDGE: Kind = Kind::Bridge { filters_vlans: false };

    fn id(index: u32) -> HostInterface {
        HostInterface { index }
    }

    fn child(parent: u32, vlan: Option<u16>) -> Kind {
        Kind::Child { parent: id(parent), vlan }
    }

    /// Numbered from 0, which is ours. All are up, and have one MAC.
    fn host(list: &[(Kind, Option<(u32, PortOf)>)]) -> Vec<Description> {
        let describe = |(index, &(kind, port)): (u32, &(Kind, Option<_>))| Description {
            interface: id(index),
            mac: Some(MacAddress::new([2; 6])),
            mtu: 1500 + index as usize,
            is_up: true,
            has_carrier: true,
            kind,
            port: port.map(|(master, role)| (id(master), role)),
            ..Description::default()
        };
        (0..).zip(list).map(describe).collect()
    }

    fn tags(all: &[Description], vlans: Vlans) -> Vec<(u32, Option<u16>)> {
        let tags = Topology::new(&all[0], all, vlans).tags();
        tags.into_iter().map(|(interface, tag)| (interface.index, tag)).collect()
    }

    #[test]
    fn a_bond_in_a_bridge_carries_what_is_stacked_on_either() {
        let mut all = host(&[
            (Kind::Other, Some((1, PortOf::Bond))),
            (Kind::Other, Some((2, FORWARDING))),
            (BRIDGE, None),
            (child(2, Some(10)), None),
            (child(3, None), None),
            (child(3, Some(20)), None),
            (Kind::Other, Some((2, FORWARDING))),
            (child(6, None), None),
        ]);
        let expected = [(0, None), (1, None), (2, None), (3, Some(10)), (4, Some(10))];
        assert_eq!(tags(&all, Vlans::default()), expected);
        let topology = Topology::new(&all[0], &all, Vlans::default());
        assert_eq!(topology.at_our_mac(), [id(2)]);
        assert_eq!(topology.other_ports(), [(id(6), 1506)]);
        assert!(topology.is_switched() && topology.obstacle().is_none());

        all[2].is_up = false;
        let obstacle = Topology::new(&all[0], &all, Vlans::default()).obstacle();
        assert_eq!(obstacle.unwrap().reason, "master_down");
    }

    #[test]
    fn a_filtering_bridge_tags_as_our_port_is_set() {
        let mut list = vec![
            (Kind::Other, Some((1, FORWARDING))),
            (Kind::Bridge { filters_vlans: true }, None),
        ];
        list.extend([10, 15, 25, 40].map(|vlan| (child(1, Some(vlan)), None)));
        // The bridge has "1 pvid untagged", and our port "1", "10 pvid untagged" and "20-30".
        let vlans = [(id(1), vec![(6, 1)]), (id(0), vec![(0, 1), (6, 10), (8, 20), (16, 30)])];
        let expected = [(0, None), (1, Some(1)), (2, None), (4, Some(25))];
        assert_eq!(tags(&host(&list), Vlans(vlans.into())), expected);
    }

    #[test]
    fn a_bond_limits_no_size_and_open_vswitchs_master_is_no_obstacle() {
        for (role, is_switched) in [(PortOf::Bond, false), (PortOf::Other, true)] {
            let mut all = host(&[(Kind::Other, Some((1, role))), (Kind::Other, None)]);
            all[1].is_up = false;
            let topology = Topology::new(&all[0], &all, Vlans::default());
            assert_eq!(topology.is_switched(), is_switched);
            assert_eq!(topology.obstacle().is_none(), is_switched);
        }
    }

    #[test]
    fn a_loop_in_the_list_ends_the_search() {
        let all = host(&[(Kind::Other, None), (child(2, None), None), (child(1, None), None)]);
        assert_eq!(tags(&all, Vlans::default()), [(0, None)]);
    }
}
