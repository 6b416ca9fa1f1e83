//! What the link relies on in Linux's bridge, and in a Linux guest.

use std::net::{Ipv4Addr, UdpSocket};
use std::time::Duration;

use serde_json::Value;

use crate::node::{Host, stop};
use crate::process::{succeeds, wait_until};
use crate::sandbox::sandboxed;

fn bridge_with_a_guest(hypervisor: Host, guest: Host, bridge_options: &str) {
    hypervisor.run(&format!("ip link add br0 up type bridge {bridge_options}"));
    hypervisor.run("ip link add port up master br0 type veth peer name eth0 netns host2");
    guest.run("ip link set eth0 up");
    guest.run("ip address add 192.0.2.2/24 dev eth0");
}

fn set(host: Host, setting: &str, value: &str) {
    host.within(|| std::fs::write(format!("/proc/sys/net/ipv4/{setting}"), value).unwrap());
}

#[test]
fn a_guest_with_a_strict_reverse_path_filter_is_announced_after_a_restart() {
    sandboxed(&[], || {
        let [hypervisor, guest, peer] = [1, 2, 3].map(Host::new);
        bridge_with_a_guest(hypervisor, guest, "");
        set(guest, "conf/all/rp_filter", "1");
        let (driver, _peer) = (hypervisor.up_bare("--bridge br0 --persist"), peer.up(""));
        guest.ping(peer.ipv4(), "");
        // Neither side may find the other's new address by asking for it.
        let known = guest.run("ip neighbour show 192.0.2.3");
        let mac = known.split(' ').nth(4).unwrap();
        guest.run(&format!("ip neighbour replace 192.0.2.3 lladdr {mac} dev eth0 nud permanent"));
        set(peer, "neigh/ib0/delay_first_probe_time", "600");
        stop(driver);
        let _driver = hypervisor.up_bare("--bridge br0 --persist");
        wait_until("the peer follows", || succeeds(&guest.here("ping -c 1 -W 1 192.0.2.3")));
    });
}

#[test]
fn a_bridge_stays_querier_while_a_silent_listener_is_found() {
    sandboxed(&[], || {
        let [hypervisor, guest, peer] = [1, 2, 3].map(Host::new);
        // With these, only the driver's query can find the listener in the test's time.
        let slow = "mcast_stats_enabled 1 mcast_querier 1 mcast_startup_query_count 1 mcast_query_interval 60000";
        bridge_with_a_guest(hypervisor, guest, slow);
        set(guest, "conf/all/rp_filter", "1");
        set(guest, "igmp_qrv", "1");
        let group = Ipv4Addr::new(239, 1, 2, 3);
        let listener = guest.within(|| UdpSocket::bind((group, 5000)).unwrap());
        listener.join_multicast_v4(&group, &guest.ipv4()).unwrap();
        listener.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
        wait_until("it has reported", || hypervisor.run("bridge mdb").contains("239.1.2.3"));

        let _drivers = [hypervisor.up_bare("--bridge br0"), peer.up("")];
        peer.run("ip route add 239.0.0.0/8 dev ib0");
        let sender = peer.within(|| UdpSocket::bind((peer.ipv4(), 0)).unwrap());
        wait_until("the group arrives", || {
            sender.send_to(b"x", (group, 5000)).is_ok() && listener.recv(&mut [0]).is_ok()
        });
        let counts = hypervisor.run("ip -json link xstats type bridge_slave dev ib0");
        let counts: Value = serde_json::from_str(&counts).unwrap();
        let multicast = &counts[0]["multicast"];
        let queries = [&multicast["igmp_queries"]["rx_v3"], &multicast["mld_queries"]["rx_v2"]];
        assert_eq!(queries, [0, 0], "the bridge took none of ours for a querier's");
    });
}
