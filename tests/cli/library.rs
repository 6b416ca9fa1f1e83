//! The library's smoltcp interface, against Linux's stack behind `ipoib up`.

use std::net::IpAddr;
use std::thread;
use std::time::{Duration, Instant};

use ipoib::Interface;
use ipoib::smoltcp::iface::SocketSet;
use ipoib::smoltcp::socket::dhcpv4;

use crate::node::Host;
use crate::process::{Background, PATIENCE, wait_until};
use crate::sandbox::{Need, sandboxed};

const LEASED: &str = "192.0.2.77";

#[test]
fn smoltcp_gets_and_renews_a_lease() {
    sandboxed(&[Need::Program("dnsmasq")], || {
        let server = Host::new(1);
        let _driver = server.up("");
        let dnsmasq = Background::start(server.command(&format!(
            "dnsmasq --no-daemon --conf-file=/dev/null --port=0 --no-ping --interface=ib0 \
             --dhcp-range={LEASED},{LEASED},2m --dhcp-option=option:T1,3 --dhcp-authoritative \
             --dhcp-leasefile=/run/server-leases"
        )));
        wait_until("dnsmasq serves", || dnsmasq.log().contains("IP range"));

        let mut interface = Interface::open(&"soft".parse().unwrap()).unwrap();
        let mut client = dhcpv4::Socket::new();
        // With a buffer for it, every acknowledgement is an event, not only one that changes something.
        let mut packet = [0; 2048];
        client.set_receive_packet_buffer(&mut packet);
        let mut sockets = SocketSet::new(Vec::new());
        let client = sockets.add(client);
        let mut renewals = 0;
        let mut turn = || {
            interface.poll(&mut sockets).unwrap();
            if let Some(event) = sockets.get_mut::<dhcpv4::Socket>(client).poll() {
                interface.apply_dhcp(&event).unwrap();
                // RFC 2131 §4.3.2: only a renewal has ciaddr, and its acknowledgement repeats it.
                if let dhcpv4::Event::Configured(dhcpv4::Config { packet: Some(ack), .. }) = event {
                    renewals += usize::from(ack.client_ip().to_string() == LEASED);
                }
            }
            interface.wait(&sockets, Some(Duration::from_millis(100))).unwrap();
            renewals
        };
        let start = Instant::now();
        while turn() == 0 {
            assert!(start.elapsed() < PATIENCE, "no renewal:\n{}", dnsmasq.log());
        }
        thread::scope(|scope| {
            let ping = scope.spawn(|| server.ping(LEASED.parse::<IpAddr>().unwrap(), ""));
            while !ping.is_finished() {
                turn();
            }
        });
    });
}
