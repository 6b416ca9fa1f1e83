//! `doctor --peer`: why this host does or does not reach another on the link.

mod driver;
mod echo;
mod visitor;

use std::net::IpAddr;

use ipoib_netstack::adapter::Adapter;
use ipoib_netstack::report::{Peer, Resolution};
use ipoib_netstack::{Error, PKey};

pub use self::driver::Driver;
use self::echo::{Echo, Pinger};
use self::visitor::{Holder, Visitor};
use super::findings::{Check, Findings};
use crate::daemon::settings::Settings;
use crate::port::{DeviceName, Port, PortOptions};

/// As many as an adapter's table holds. The software fabric's has every key that there is.
const MOST_PARTITIONS: usize = 128;
/// The host's addresses that are checked for duplicates.
const MOST_OWN: usize = 16;
const SMALL_PING: usize = 64;

pub fn examine(
    ip: IpAddr,
    settings: &Settings,
    driver: Option<&Driver>,
    findings: &mut Findings,
) -> Result<(), Error> {
    if let Some(driver) = driver {
        let name = &driver.name;
        match driver.trouble() {
            Some((cause, remedy)) => {
                findings.fail(Check::Driver, format_args!("{name} is down: {cause}"), remedy)
            }
            None if !driver.has_route(ip) => findings.fail(
                Check::Driver,
                format_args!("this host has no route to {ip} through {name}"),
                "give the interface an address in the peer's network",
            ),
            None => findings.pass(Check::Driver, format_args!("{name} is up")),
        }
    }
    let device = &settings.devices()[0];
    let table = partitions_of(device)?;
    let first = settings.pkey.or(table.first().copied()).unwrap_or(PKey::DEFAULT);
    let tagged = settings
        .vlan
        .iter()
        .map(|vlan| vlan.pkey)
        .chain(driver.into_iter().flat_map(Driver::pkeys));
    let mut others = distinct(first, tagged);
    // The host looks for an address of the untagged network nowhere else.
    let is_untagged = driver.is_some_and(|it| it.is_in_network(ip))
        || settings.address.iter().any(|own| own.contains(&ip));
    let carried = if is_untagged { Vec::new() } else { others.clone() };

    let mut visitor = Visitor::open(device, first, &carried)?;
    let own =
        settings.address.iter().copied().chain(driver.into_iter().flat_map(Driver::addresses));
    let mut sought: Vec<_> =
        [ip].into_iter().chain(own.map(|own| own.addr()).take(MOST_OWN)).collect();
    sought.sort();
    sought.dedup();
    let holders = visitor.holders(&sought)?;
    if let Some(holder) = holders.iter().find(|holder| holder.ip == ip) {
        let Holder { pkey, peer: Peer { address, .. }, .. } = holder;
        findings.pass(
            Check::PeerAnswer,
            format_args!("{ip} is at {}, QPN {}", address.gid, address.qpn),
        );
        findings.pass(Check::PeerPartition, format_args!("{pkey}, which this host is on"));
        check_duplicates(ip, &holders, driver.is_some(), findings);
        if check_path(&mut visitor, holder, findings)? {
            check_mtu(visitor, *holder, settings, driver, findings)?;
        }
        return Ok(());
    }

    let known =
        driver.and_then(|it| it.last_heard(ip)).and_then(|(pkey, at)| visitor.assume(ip, pkey, at));
    let lost = known
        .map(|holder| Ok::<_, Error>(Holder { peer: visitor.find_path(&holder)?, ..holder }))
        .transpose()?;
    drop(visitor);
    others = distinct(first, others.into_iter().chain(table.iter().copied()));
    others.retain(|pkey| !carried.contains(pkey));
    let elsewhere = match others.is_empty() {
        true => None,
        false => Visitor::open(device, first, &others)?
            .holders(&[ip])?
            .into_iter()
            .find(|it| it.peer.vlan.is_some()),
    };
    let membership = table.iter().copied().find(|pkey| pkey.same_partition(first)).unwrap_or(first);
    match (elsewhere, lost) {
        (Some(Holder { pkey, peer, .. }), _) => findings.fail(
            Check::PeerPartition,
            format_args!("{ip} is at {} on another partition, {pkey}, and not on {membership}", peer.address.gid),
            &format!("start the driver with `--pkey {pkey}`, or put the address on a VLAN that `--vlan ID={pkey}` maps"),
        ),
        (None, Some(lost)) if lost.peer.path != Resolution::Ready => _ = judge_path(&lost, findings),
        _ => explain_silence(ip, membership, findings),
    }
    Ok(())
}

/// The valid keys at the start of the port's table.
fn partitions_of(device: &DeviceName) -> Result<Vec<PKey>, Error> {
    let mut port = Port::open(device, &PortOptions::default())?;
    let count = port.port()?.pkey_count;
    let keys = (0..count).filter_map(|index| port.pkey(index).ok()).filter(|pkey| pkey.is_valid());
    Ok(keys.take(MOST_PARTITIONS).collect())
}

/// One key for each partition other than `first`.
fn distinct(first: PKey, keys: impl Iterator<Item = PKey>) -> Vec<PKey> {
    let mut found = Vec::new();
    for pkey in keys.map(PKey::as_full_member) {
        if !pkey.same_partition(first)
            && !found.contains(&pkey)
            && found.len() < usize::from(u8::MAX)
        {
            found.push(pkey);
        }
    }
    found
}

fn explain_silence(ip: IpAddr, pkey: PKey, findings: &mut Findings) {
    let question = if ip.is_ipv4() { "ARP" } else { "neighbour solicitations" };
    let mut remedy = format!(
        "check that the peer is up and has that address, and that partitions.conf puts its port in \
         {pkey}; for a host behind a router, give --peer the router's address"
    );
    if !pkey.is_full_member() {
        remedy = format!(
            "this port is a limited member, which has no path to another such: make one of the two \
             `full` in partitions.conf; otherwise {remedy}"
        );
    }
    findings.fail(
        Check::PeerAnswer,
        format_args!("no answer from {ip} to {question} on partition {pkey}"),
        &remedy,
    );
}

/// A running driver answers for the host's own addresses too.
fn check_duplicates(peer: IpAddr, holders: &[Holder], has_driver: bool, findings: &mut Findings) {
    for holder @ Holder { ip, pkey, .. } in holders {
        let same = holders.iter().filter(|other| (other.ip, other.pkey) == (*ip, *pkey));
        let places: Vec<_> = same
            .map(|it| format!("{} (QPN {})", it.peer.address.gid, it.peer.address.qpn))
            .collect();
        let is_taken = *ip != peer && !has_driver && holder.peer.vlan.is_none();
        if places.len() > 1 || is_taken {
            let whose = if *ip == peer { "the peer's" } else { "this host's" };
            return findings.fail(
                Check::DuplicateAddress,
                format_args!("duplicate address: {whose} {ip} is at {}", places.join(" and at ")),
                "give one of them another address; if they are two ports of one Linux host, set its \
                 `arp_ignore` to 1",
            );
        }
    }
    findings
        .pass(Check::DuplicateAddress, "no second interface answers for the peer or for this host");
}

/// Returns whether there is one.
fn check_path(
    visitor: &mut Visitor,
    holder: &Holder,
    findings: &mut Findings,
) -> Result<bool, Error> {
    Ok(judge_path(&Holder { peer: visitor.find_path(holder)?, ..*holder }, findings))
}

fn judge_path(&Holder { ip, pkey, peer }: &Holder, findings: &mut Findings) -> bool {
    let gid = peer.address.gid;
    match (peer.path, peer.lid) {
        (Resolution::Ready, Some(lid)) => {
            findings
                .pass(Check::PeerPath, format_args!("the subnet manager gives one, to LID {lid}"));
            return true;
        }
        (Resolution::Pending, _) => findings.fail(
            Check::PeerPath,
            format_args!("no path to {ip} at {gid}: the subnet manager does not answer"),
            "check that it is running (sminfo)",
        ),
        _ => findings.fail(
            Check::PeerPath,
            format_args!("no path to {ip} at {gid} on partition {pkey}, says the subnet manager"),
            "check that the peer's port is active (ibstat there), and that in partitions.conf both \
             ports are in the partition and at least one is `full`",
        ),
    }
    false
}

fn check_mtu(
    mut visitor: Visitor,
    holder: Holder,
    settings: &Settings,
    driver: Option<&Driver>,
    findings: &mut Findings,
) -> Result<(), Error> {
    let Holder { ip, peer, .. } = holder;
    let limits = [visitor.mtu(peer.vlan), driver.map_or(settings.mtu, Driver::mtu)];
    let Some(mtu) = limits.into_iter().flatten().min() else { return Ok(()) };
    let of_kernel = match (ip, driver) {
        (IpAddr::V4(ip), Some(driver))
            if driver.trouble().is_none() && driver.has_route(holder.ip) =>
        {
            Some(Pinger::of_kernel(ip))
        }
        _ => None,
    };
    let mut pinger = match of_kernel {
        Some(Ok(pinger)) => pinger,
        _ => Pinger::Link(&mut visitor, holder),
    };
    let remedy = |theirs: &str| {
        format!("give both ends the same MTU: {mtu} on the peer, or `--mtu {theirs}` here")
    };
    if pinger.ping(SMALL_PING)? == Echo::Lost {
        let (how, remedy) = match pinger {
            Pinger::Kernel(_) => ("a ping", "check the firewall and the routes of both hosts"),
            Pinger::Link(..) if ip.is_ipv6() => ("a ping", "check the peer's firewall"),
            Pinger::Link(..) => {
                ("an IPv6 ping", "to ping over IPv4, run this as root beside a driver")
            }
        };
        findings.warn(
            Check::PeerMtu,
            format_args!("it is not known, since {ip} does not answer {how}"),
            remedy,
        );
        return Ok(());
    }
    match pinger.ping(mtu)? {
        Echo::Whole => findings.pass(Check::PeerMtu, format_args!("pings of {mtu} bytes come back whole")),
        Echo::Limited(theirs) => findings.fail(
            Check::PeerMtu,
            format_args!("{ip} has a smaller MTU: its packets have at most {theirs} bytes, and ours {mtu}"),
            &remedy(&theirs.to_string()),
        ),
        Echo::Lost => findings.fail(
            Check::PeerMtu,
            format_args!("{ip} or the way to it has a smaller MTU: small pings are answered, but none of {mtu} bytes"),
            &remedy("BYTES"),
        ),
    }
    Ok(())
}
