//! Opens the port and brings a real link as far up as it goes.

use std::time::{Duration, Instant};

use ipoib_netstack::adapter::{Adapter, PortInfo, PortState};
use ipoib_netstack::report::Probe;
use ipoib_netstack::{Config, DownReason, Error, ErrorKind, Link, LinkState};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::host;
use super::report::{Check, Report};
use crate::{DeviceName, Port, PortOptions};

/// The link gives its own verdict on a silent fabric well before this.
const PATIENCE: Duration = Duration::from_secs(20);

pub fn check(device: &DeviceName, options: &PortOptions, config: Config, report: &mut Report) {
    let Some(mut port) = open(device, options, report) else { return };
    match port.port() {
        Ok(info) => check_state(&info, report),
        Err(error) => return fail(Check::PortState, &error, report),
    }
    let started = Instant::now();
    let mut link = match Link::new(port, config, smoltcp::time::Instant::ZERO) {
        Ok(link) => link,
        Err(error) if error.cause().contains("locked memory") => {
            return fail(Check::LockedMemory, &error, report);
        }
        Err(error) => return fail(Check::PoolMemory, &error, report),
    };
    describe_memory(&link, options, report);
    settle(&mut link, started);
    check_state(link.port(), report);
    check_link(&link, report);
}

fn fail(check: Check, error: &Error, report: &mut Report) {
    report.fail(check, error.cause(), error.remedy());
}

fn open(device: &DeviceName, options: &PortOptions, report: &mut Report) -> Option<Port> {
    let ports = || Port::describe_all().join(", ");
    let port = match Port::open(device, options) {
        Ok(port) => port,
        Err(error) => {
            let check = match error.kind() {
                ErrorKind::PermissionDenied => Check::Permissions,
                ErrorKind::InvalidInput if !device.is_soft() => Check::LinkLayer,
                _ => Check::Device,
            };
            if !device.is_soft() {
                report.pass(Check::Device, format_args!("found {}", ports()));
            }
            fail(check, &error, report);
            return None;
        }
    };
    if device.is_soft() {
        report.pass(Check::Device, format_args!("{}, a software fabric", port.name()));
        report.pass(Check::Permissions, "the fabric's directory is usable");
        report.pass(Check::LinkLayer, "InfiniBand, in software");
    } else {
        report.pass(Check::Device, format_args!("using {}; found {}", port.name(), ports()));
        report.pass(Check::Permissions, "the uverbs and umad devices open");
        report.pass(Check::LinkLayer, "InfiniBand");
    }
    Some(port)
}

fn check_state(port: &PortInfo, report: &mut Report) {
    let PortInfo { state, lid, gid, mtu, rate, .. } = port;
    match state {
        PortState::Active => report.pass(
            Check::PortState,
            format_args!("active, LID {lid}, GUID {}, MTU {mtu}, {rate}", gid.guid()),
        ),
        PortState::Down => explain(Check::PortState, &DownReason::PortDown, report),
        _ => {
            report.pass(Check::PortState, format_args!("{state}, with a link of {rate}"));
            explain(Check::SubnetManager, &DownReason::NoSubnetManager, report);
        }
    }
}

fn explain(check: Check, reason: &DownReason, report: &mut Report) {
    report.fail(check, reason.cause(), reason.remedy());
}

fn describe_memory(link: &Link<Port>, options: &PortOptions, report: &mut Report) {
    let pools = link.pools();
    let bytes: usize =
        [pools.send, pools.receive].iter().map(|pool| pool.slots * pool.slot_bytes).sum();
    if link.adapter().name().is_soft() {
        report.pass(Check::LockedMemory, "the software fabric locks none");
    } else {
        let limit = host::locked_memory_limit();
        report.pass(Check::LockedMemory, format_args!("the pools lock {bytes} bytes, and {limit}"));
    }
    let memory = &options.pool_memory;
    report.pass(
        Check::PoolMemory,
        format_args!("{bytes} bytes of {memory} are registered, for local access only"),
    );
}

/// Runs the link until it is up, or knows why not.
fn settle(link: &mut Link<Port>, started: Instant) {
    let now = || smoltcp::time::Instant::from_micros(started.elapsed().as_micros() as i64);
    loop {
        link.poll(now());
        while link.receive(|_| ()).is_some() {}
        let may_sleep = link.arm(now());
        let is_on_its_way =
            matches!(link.state(), LinkState::Down(reason) if reason.is_transient());
        let Some(left) = PATIENCE.checked_sub(started.elapsed()).filter(|_| is_on_its_way) else {
            return;
        };
        if may_sleep {
            let until = |deadline: smoltcp::time::Instant| {
                let micros = deadline.total_micros() - now().total_micros();
                Duration::from_micros(micros.try_into().unwrap_or(0))
            };
            let timeout = Timespec::try_from(link.deadline().map_or(left, until).min(left));
            // An interrupted sleep is only a short one.
            let _ = poll(&mut [PollFd::new(link.adapter(), PollFlags::IN)], timeout.ok().as_ref());
        }
    }
}

fn check_link(link: &Link<Port>, report: &mut Report) {
    match link.probe() {
        Some(Probe::Verified(count)) => report.pass(
            Check::DmaProbe,
            format_args!(
                "{count} datagrams went out of one pool and came back intact into the other"
            ),
        ),
        Some(_) => report.warn(
            Check::DmaProbe,
            "sends complete, but no data was compared: a limited member cannot hear itself",
            "make the port a full member of any partition to probe both directions",
        ),
        None => {}
    }
    let Some(partition) = link.partitions().next() else { return };
    let culprit = culprit(link.state(), link.probe().is_some());
    if matches!(culprit, None | Some(Check::BroadcastGroup)) || link.sa_is_silent() {
        let membership = if partition.pkey.is_full_member() { "full" } else { "limited" };
        report.pass(
            Check::Pkey,
            format_args!("{} is in the port's table: a {membership} member", partition.pkey),
        );
    }
    let manager = link.port().sm_lid;
    if link.port().state == PortState::Active {
        let answers = matches!(culprit, None | Some(Check::BroadcastGroup));
        let proof = if answers { "and it answers" } else { "as the port has it; it was not asked" };
        report.pass(Check::SubnetManager, format_args!("at LID {manager}, {proof}"));
    }
    match (link.state(), culprit, partition.broadcast) {
        (LinkState::Failed(error), Some(check), _) => fail(check, error, report),
        (LinkState::Down(reason), Some(check), _) if reason.is_transient() => report.fail(
            check,
            format_args!("still {} after {} s", reason.cause(), PATIENCE.as_secs()),
            "run again with -v, and see `dmesg` and the subnet manager's log",
        ),
        (LinkState::Down(reason), Some(check), _) => explain(check, reason, report),
        (_, _, Some(group)) => report.pass(
            Check::BroadcastGroup,
            format_args!(
                "joined {}: MTU {} (IP MTU {}), {}, Q_Key {}",
                group.gid,
                group.mtu,
                link.mtu(),
                group.rate,
                group.qkey
            ),
        ),
        _ => {}
    }
}

/// The check that stands for what holds the link down.
fn culprit(state: &LinkState, has_passed_probe: bool) -> Option<Check> {
    Some(match state {
        LinkState::Up => return None,
        LinkState::Failed(error) if error.kind() == ErrorKind::AdapterGone => Check::Device,
        LinkState::Down(DownReason::PortDown) => Check::PortState,
        LinkState::Down(DownReason::PKeyMissing(_)) => Check::Pkey,
        LinkState::Down(DownReason::NoSubnetManager | DownReason::SaSilent(_)) => {
            Check::SubnetManager
        }
        LinkState::Down(DownReason::Joining) if has_passed_probe => Check::SubnetManager,
        LinkState::Down(_) if has_passed_probe => Check::BroadcastGroup,
        _ => Check::DmaProbe,
    })
}
