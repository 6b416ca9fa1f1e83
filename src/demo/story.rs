//! What the demo does with its nodes, and what it says. Every figure comes from the run.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use anyhow::{Context, anyhow, ensure};
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::datagram::Envelope;
use ipoib_netstack::{Link, LinkAddress, MacAddress};

use super::nodes::{CAST, GONE, PATIENCE, Stage};
use crate::daemon::process::output;
use crate::port::Port;
use crate::runtime::Runtime;

const TRANSFER_LEN: usize = 16 << 20;
const ECHO_HEADER_LEN: usize = 8;

macro_rules! say {
    ($($text:tt)*) => { output::print(&(format!($($text)*) + "\n"))? };
}

pub fn tell(Stage { kind, identities, mut nodes }: Stage) -> anyhow::Result<()> {
    let [alice, bob] = &CAST;
    say!("Two nodes, {kind}.");
    say!("A software fabric stands in for the InfiniBand subnet.\n");
    for (role, node) in CAST.iter().zip(&identities) {
        say!("  {:5}  {}  {}  MTU {}", role.name, role.ipv4, role.ipv6, node.mtu);
        say!("         Ethernet    {}", node.mac);
        say!("         InfiniBand  QPN {}, GID {}", node.address.qpn, node.address.gid);
    }

    let first = nodes.ping(bob.ipv4.into(), 56).context("the first ping failed")?;
    say!("\n1. {} looks for {} with ARP.", alice.name, bob.name);
    let sent = identities[0].arp_datagram.try_recv().context("the fabric saw no ARP request")?;
    show_arp(&nodes.arp_frame()?, sent)?;

    say!("\n2. {} pings {}.\n", alice.name, bob.name);
    let mtu = identities[0].mtu;
    let full = |ip_header_len| mtu - ip_header_len - ECHO_HEADER_LEN;
    show_ping(bob.ipv4.into(), 56, first, "after ARP and a path query")?;
    for (to, len, note) in [
        (bob.ipv4.into(), full(20), "a full MTU"),
        (bob.ipv6.into(), 56, "after neighbour discovery"),
        (bob.ipv6.into(), full(40), "a full MTU"),
    ] {
        let time = nodes.ping(to, len).with_context(|| format!("the ping to {to} failed"))?;
        show_ping(to, len, time, note)?;
    }

    say!("\n3. {} sends {} MiB to {} over TCP.\n", alice.name, TRANSFER_LEN >> 20, bob.name);
    let data = pattern(TRANSFER_LEN);
    let start = Instant::now();
    let arrived = nodes.transfer(&data).context("the TCP transfer failed")?;
    let seconds = start.elapsed().as_secs_f64();
    ensure!(arrived == data, "{} bytes arrived, which are not those that were sent", arrived.len());
    let rate = arrived.len() as f64 * 8e-9 / seconds;
    say!("  {} bytes arrived intact in {seconds:.3} s ({rate:.2} Gb/s).", arrived.len());

    say!("\n4. Every packet lay in a pool that was registered before the first one was sent.\n");
    let [first, second] = nodes.stop()?.map(audit);
    show_pools([first?, second?])?;
    say!("\nNext: `ipoib doctor` checks a real adapter, and `ipoib up` runs on it.");
    Ok(())
}

fn show_ping(to: IpAddr, len: usize, time: std::time::Duration, note: &str) -> anyhow::Result<()> {
    let (version, milliseconds) = (if to.is_ipv4() { 4 } else { 6 }, time.as_secs_f64() * 1e3);
    say!("  IPv{version} reply from {to:11}  {len:4} bytes  {milliseconds:7.3} ms  ({note})");
    Ok(())
}

fn show_arp(frame: &[u8], (envelope, datagram): (Envelope, Vec<u8>)) -> anyhow::Result<()> {
    say!("\n  Before: an Ethernet frame of {} bytes\n", frame.len());
    let mut fields = Fields(frame);
    fields.show(6, |bytes| format!("to {}", mac(bytes)))?;
    fields.show(6, |bytes| format!("from {}", mac(bytes)))?;
    fields.show(2, |_| "type".into())?;
    fields.show_arp(MacAddress::BROADCAST.octets().len(), mac)?;

    let group = envelope.grh.context("the ARP request was sent to no group")?.route.gid;
    say!("\n  After: an IPoIB datagram of {} bytes, to the group {group}\n", datagram.len());
    let mut fields = Fields(&datagram);
    fields.show(4, |_| "type, reserved".into())?;
    fields.show_arp(LinkAddress::LEN, |bytes| {
        let address = LinkAddress::from_octets(bytes.try_into().unwrap_or_default());
        format!("QPN {} and GID", address.qpn)
    })
}

fn mac(bytes: &[u8]) -> String {
    MacAddress::new(bytes.try_into().unwrap_or_default()).to_string()
}

/// The part of a packet that has not been shown yet.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn show(&mut self, len: usize, meaning: impl Fn(&[u8]) -> String) -> anyhow::Result<()> {
        let field = self.0.split_off(..len).context("the ARP request is too short")?;
        let hex: String = field.iter().map(|byte| format!("{byte:02x}")).collect();
        say!("    {hex:40}  {}", meaning(field));
        Ok(())
    }

    fn show_arp(&mut self, address_len: usize, address: fn(&[u8]) -> String) -> anyhow::Result<()> {
        let ip = |bytes: &[u8]| Ipv4Addr::from(<[u8; 4]>::try_from(bytes).unwrap_or_default());
        self.show(6, |bytes| format!("hardware type {}, {}-byte addresses", bytes[1], bytes[4]))?;
        self.show(2, |_| "request".into())?;
        self.show(address_len, |bytes| format!("sender: {}", address(bytes)))?;
        self.show(4, |bytes| format!("sender: {}", ip(bytes)))?;
        self.show(address_len, |_| "target: to be found".into())?;
        self.show(4, |bytes| format!("target: {}", ip(bytes)))
    }
}

/// Waits for the last sends to complete, and checks that each buffer has one owner.
fn audit(runtime: &mut Runtime) -> anyhow::Result<&Link<Port>> {
    let is_idle = runtime.run_until([], PATIENCE, |runtime| {
        let link = runtime.link().context(GONE)?;
        link.audit().map_err(|why| anyhow!("the audit of the pools failed: {why}"))?;
        anyhow::Ok(link.pools().send.free == link.pools().send.slots)
    })?;
    runtime.link().filter(|_| is_idle).context("the last sends have not completed")
}

fn show_pools(links: [&Link<Port>; 2]) -> anyhow::Result<()> {
    say!("  node   pool     datagrams  slots   free  posted  held  parked");
    let mut slots = 0;
    for (role, link) in CAST.iter().zip(links) {
        let (name, pools, counters) = (role.name, link.pools(), link.counters());
        for (pool_name, pool, datagrams) in [
            ("send", pools.send, counters.sent_packets),
            ("receive", pools.receive, counters.received_packets),
        ] {
            let (free, posted, held, parked) = (pool.free, pool.posted, pool.held, pool.parked);
            say!(
                "  {name:5}  {pool_name:7}  {datagrams:9}  {:5}  {free:5}  {posted:6}  {held:4}  {parked:6}",
                pool.slots
            );
            let is_whole = free + posted + held + parked == pool.slots;
            ensure!(is_whole, "{name} has lost buffers of the {pool_name} pool");
            slots += pool.slots;
        }
    }
    say!("\n  All {slots} buffers are accounted for.");
    for (role, link) in CAST.iter().zip(links) {
        for (reason, count) in link.counters().drops().filter(|&(_, count)| count != 0) {
            say!("  {} dropped {count} as {reason}: {}", role.name, reason.meaning());
        }
    }
    Ok(())
}

/// Each word differs from every other, so a misplaced segment shows.
fn pattern(len: usize) -> Vec<u8> {
    let mut data = vec![0; len];
    for (index, word) in (0u64..).zip(data.as_chunks_mut().0) {
        *word = index.wrapping_mul(0x9e37_79b9_7f4a_7c15).to_le_bytes();
    }
    data
}
