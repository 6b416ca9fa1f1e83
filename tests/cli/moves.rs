//! Guests that move between hosts with their caches, as virtual machines do.

use crate::node::Host;
use crate::process::{Background, wait_until};
use crate::sandbox::{Need, sandboxed};

fn hypervisors<const N: usize>(numbers: [u8; N], options: &str) -> ([Host; N], [Background; N]) {
    let hosts = numbers.map(Host::new);
    hosts.iter().for_each(|host| host.add_bridge());
    (hosts, hosts.map(|host| host.up_bare(&format!("--bridge br0 {options}"))))
}

/// A bridge between the guest and its port hides the move from it.
struct Machine {
    guest: Host,
    hall: Host,
}

impl Machine {
    fn new(number: u8, home: Host) -> Self {
        let [guest, hall] = [number, number + 100].map(Host::new);
        hall.within(|| {
            std::fs::write("/proc/sys/net/ipv6/conf/default/disable_ipv6", "1").unwrap()
        });
        hall.run("ip link add br0 up type bridge mcast_snooping 0");
        hall.plug_in(guest);
        guest.never_doubt_neighbours("eth0");
        let machine = Self { guest, hall };
        machine.connect(home);
        machine
    }

    fn connect(&self, to: Host) {
        let (port, host) = (format!("vm{}", self.guest.number()), to.number());
        self.hall
            .run(&format!("ip link add out up master br0 type veth peer {port} netns host{host}"));
        to.run(&format!("ip link set {port} up master br0"));
        for (host, port) in [(to, &*port), (self.hall, "out")] {
            let line = format!("bridge link show dev {port}");
            wait_until("it forwards", || host.run(&line).contains("forwarding"));
        }
    }

    /// All that the guest then says is QEMU's RARP (RFC 903), once.
    fn move_to(&self, to: Host) {
        self.hall.run("ip link delete out");
        self.connect(to);
        let mac = [0x52, 0x54, 0, 0, 0, self.guest.number()];
        let header = [0x80, 0x35, 0, 1, 8, 0, 6, 4, 0, 3];
        let frame = [&[0xff; 6][..], &mac, &header, &mac, &[0; 4], &mac, &[0; 22]].concat();
        std::fs::write("/run/rarp", frame).unwrap();
        self.guest.run("socat -u OPEN:/run/rarp INTERFACE:eth0");
    }
}

fn all_reach_each_other(hosts: &[Host]) {
    for (from, to) in hosts.iter().flat_map(|from| hosts.iter().map(move |to| (from, to))) {
        to.addresses().into_iter().for_each(|address| from.wait_to_reach(address));
    }
}

#[test]
fn a_guest_that_sends_only_a_rarp_reaches_and_is_reached_by_everyone_wherever_it_goes() {
    sandboxed(&[Need::Program("socat")], || {
        let ([a, b, c], _drivers) = hypervisors([1, 2, 3], "");
        let (peer, machine) = (Host::new(4), Machine::new(10, a));
        let _peer = peer.up("");
        peer.never_doubt_neighbours("ib0");
        let neighbours = [Machine::new(11, a), Machine::new(12, b)];
        let everyone = [peer, neighbours[0].guest, neighbours[1].guest, machine.guest];
        all_reach_each_other(&everyone);
        for host in [b, c, a] {
            machine.move_to(host);
            all_reach_each_other(&everyone);
        }
    });
}

#[test]
fn a_guest_keeps_its_lease_only_if_its_identity_is_its_mac() {
    sandboxed(&[Need::Program("dnsmasq"), Need::Program("udhcpc"), Need::Program("socat")], || {
        let server = Host::new(1);
        let (_driver, _dnsmasq) = (server.up(""), crate::dhcp::serve_range(server));
        for (first, style, keeps) in [(2, "mac", true), (4, "rfc4361", false)] {
            let ([a, b], _drivers) =
                hypervisors([first, first + 1], &format!("--client-id {style}"));
            let machine = Machine::new(10 + first, a);
            let leased = crate::dhcp::ask_once(machine.guest, "eth0");
            machine.move_to(b);
            assert_eq!(crate::dhcp::ask_once(machine.guest, "eth0") == leased, keeps);
        }
    });
}
