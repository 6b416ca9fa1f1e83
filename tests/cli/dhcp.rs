//! Stock DHCP clients on one node, and dnsmasq on another.

use std::fs;

use rustix::process::Signal;

use crate::node::Host;
use crate::process::{Background, run, wait_until};
use crate::sandbox::{Need, sandboxed};

const SERVER: Need = Need::Program("dnsmasq");
const LEASED: &str = "192.0.2.77";

/// In place of each client's own script, which would change the host's files. The first two give
/// the event in `$reason`, and udhcpc in `$1`.
const SCRIPT: &str = r#"#!/bin/sh
event=$(echo "${reason:-$1}" | tr a-z A-Z)
address=${new_ip_address:-$ip}
[ "$event" = BOUND ] && ip address replace "$address/24" dev ib0
echo "$event $address" >>/run/events
"#;

#[test]
fn dhclient_gets_and_renews_a_lease() {
    sandboxed(&[SERVER, Need::Program("dhclient")], || {
        // A copy, so that AppArmor's profile for the original does not forbid our script.
        let original = run("which dhclient");
        fs::copy(original.trim(), "/run/bin/dhclient").unwrap();
        lease("/run/bin/dhclient -d -cf /dev/null -sf /run/script -lf /run/leases ib0", None);
    });
}

#[test]
fn dhcpcd_gets_and_renews_a_lease() {
    sandboxed(&[SERVER, Need::Program("dhcpcd")], || {
        // With no user of its own it stays root, the only user that a user namespace has.
        fs::write("/run/passwd", "root:x:0:0::/:/bin/sh\n").unwrap();
        run("mount --bind /run/passwd /etc/passwd");
        lease("dhcpcd -4 -B -f /dev/null -c /run/script --noarp --nodelay --noipv4ll ib0", None);
    });
}

#[test]
fn udhcpc_gets_and_renews_a_lease() {
    // It ignores the server's renewal time, and renews on a signal.
    sandboxed(&[SERVER, Need::Program("udhcpc")], || {
        lease("udhcpc -f -i ib0 -s /run/script", Some(Signal::USR1));
    });
}

/// Once on each TAP path.
fn lease(client_command: &str, renew: Option<Signal>) {
    fs::write("/run/script", SCRIPT).unwrap();
    run("chmod +x /run/script");
    for (numbers, options) in [([1, 2], ""), ([3, 4], "--no-offload")] {
        for file in ["/run/events", "/run/leases", "/run/server-leases"] {
            fs::write(file, "").unwrap();
        }
        run("mount -t tmpfs tmpfs /var/lib");
        let [server, client] = numbers.map(Host::new);
        let _drivers = [server.up(options), client.up_bare(options)];
        let dnsmasq = Background::start(server.command(&format!(
            "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --interface=ib0 \
             --dhcp-range={LEASED},{LEASED},2m --dhcp-option=option:T1,3 --dhcp-authoritative \
             --dhcp-leasefile=/run/server-leases"
        )));
        wait_until("dnsmasq serves", || dnsmasq.log().contains("IP range"));

        let process = Background::start(client.command(client_command));
        let has = |event| {
            fs::read_to_string("/run/events").unwrap().contains(&format!("{event} {LEASED}"))
        };
        wait_until("the client is bound", || has("BOUND"));
        server.ping(LEASED.parse::<std::net::IpAddr>().unwrap(), "");
        renew.into_iter().for_each(|signal| process.signal(signal));
        wait_until("the client has renewed", || has("RENEW"));

        // RFC 4390: on the fabric the client has an RFC 4361 identifier, whose type is 255.
        let leases = fs::read_to_string("/run/server-leases").unwrap();
        assert!(leases.split_whitespace().last().unwrap().starts_with("ff:"), "{leases}");
    }
}

/// Each new client gets another address.
pub fn serve_range(server: Host) -> Background {
    let dnsmasq = Background::start(server.command(
        "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --interface=ib0 \
         --dhcp-range=192.0.2.200,192.0.2.250,1h --dhcp-sequential-ip --dhcp-leasefile=/run/leases",
    ));
    wait_until("dnsmasq serves", || dnsmasq.log().contains("IP range"));
    dnsmasq
}

/// The address that a client with no memory of an earlier lease is given.
pub fn ask_once(client: Host, interface: &str) -> String {
    let line = format!("udhcpc -f -q -n -t 30 -T 1 -s /bin/true -i {interface}");
    let log = String::from_utf8(client.command(&line).output().unwrap().stderr).unwrap();
    let rest = log.split_once("lease of ").unwrap_or_else(|| panic!("{log}")).1;
    rest.split(' ').next().unwrap().into()
}
