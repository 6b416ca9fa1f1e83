//! Tries each step of `ipoib up`, short of creating an interface, and names what fails.

mod findings;
mod host;
mod peer;
mod setup;

use std::fmt::Display;
use std::time::Duration;

use ipoib_netstack::adapter::{Adapter, PortInfo, PortState};
use ipoib_netstack::report::Probe;
use ipoib_netstack::{Config, DownReason, Error, ErrorKind, Link, LinkState};

use self::findings::{Check, Conclusion, Findings};
use self::peer::Driver;
pub use self::setup::{Patient, quote};
use crate::port::{DeviceName, Port, PortOptions};
use crate::runtime::Runtime;

/// How long the link gets to come up. It reports a silent subnet manager well before this.
const PATIENCE: Duration = Duration::from_secs(20);

/// A failure after which no more can be checked, and the check to blame for it.
type Fatal = (Check, Error);

pub fn examine(mut patient: Patient<'_>) -> Findings {
    let is_running = patient.choose_name();
    let command = || Conclusion::Run(patient.command(is_running));
    let mut findings = Findings::new(patient.peer.map_or_else(command, Conclusion::Reaches));
    let driver = patient.peer.and_then(|peer| Driver::find(&patient, peer));
    match &driver {
        Some(driver) => {
            findings.pass(Check::Tun, format_args!("the driver of {} has it open", driver.name));
            driver.lend_settings(&mut patient.settings);
        }
        None => host::check_tun(&mut findings),
    }
    patient.check(is_running, &mut findings);
    let (devices, mut options) = (patient.settings.devices(), patient.settings.port_options());
    if is_running {
        // The driver has its pools in that memory, and on a software fabric it has that GUID.
        options = PortOptions { guid: None, pool_memory: options.pool_memory.beside_others() };
    }
    if let Err((check, error)) = bring_up(&patient, &devices[0], options.clone(), &mut findings) {
        findings.fail(check, error.cause(), error.remedy());
    }
    match patient.peer {
        Some(peer) if findings.has_passed(Check::BroadcastGroup) => {
            if let Err(error) =
                peer::examine(peer, &patient.settings, driver.as_ref(), &mut findings)
            {
                findings.fail(Check::PeerAnswer, error.cause(), error.remedy());
            }
        }
        Some(_) => {}
        None => {
            check_spares(&devices[1..], &options, &patient.settings.link_config(), &mut findings)
        }
    }
    findings
}

/// Opens the port, and brings a real link as far up as it goes.
fn bring_up(
    patient: &Patient<'_>,
    device: &DeviceName,
    options: PortOptions,
    findings: &mut Findings,
) -> Result<(), Fatal> {
    let (mut port, config) = (open(device, &options, findings)?, patient.settings.link_config());
    let info = port.port().map_err(|error| (Check::PortState, error))?;
    check_state(&info, findings);
    // Where netlink is closed to us, the check of the settings says so.
    let _ = patient.check_kernel_driver(info.gid.guid(), findings);
    let mut runtime = Runtime::on_port(port, options.clone(), config).map_err(|error| {
        let is_limit = error.cause().contains("locked memory");
        (if is_limit { Check::LockedMemory } else { Check::PoolMemory }, error)
    })?;
    runtime.link().inspect(|link| describe_memory(link, &options, findings));
    settle(&mut runtime).map_err(|error| (Check::Device, error))?;
    if let Some(link) = runtime.link() {
        check_state(link.port(), findings);
        check_link(link, findings);
        check_vlans(link, findings);
    } else if let LinkState::Down(DownReason::Adapter(error)) = runtime.state() {
        return Err((Check::Device, error.clone()));
    }
    Ok(())
}

/// Runs the link until each partition is up, or has a reason not to be.
fn settle(runtime: &mut Runtime) -> Result<(), Error> {
    let has_settled = |runtime: &mut Runtime| {
        while runtime.link_mut().and_then(|link| link.receive(|_| ())).is_some() {}
        let mut partitions = runtime.link().into_iter().flat_map(Link::partitions);
        Ok::<_, Error>(
            !partitions.any(|it| matches!(it.state, LinkState::Down(why) if why.is_transient())),
        )
    };
    runtime.run_until([], PATIENCE, has_settled)?;
    runtime.set_leaves_groups(!runtime.device().is_shared());
    Ok(())
}

/// The driver starts without them, so a fault is only a warning.
fn check_spares(
    spares: &[DeviceName],
    options: &PortOptions,
    config: &Config,
    findings: &mut Findings,
) {
    for device in spares {
        let state = Runtime::open(device, options.clone(), config.clone())
            .and_then(|mut runtime| settle(&mut runtime).map(|()| runtime.state().clone()));
        if !warn_unless_up(
            Check::Spares,
            device,
            &state.unwrap_or_else(LinkState::Failed),
            findings,
        ) {
            return;
        }
        findings.pass(Check::Spares, "each can carry the traffic");
    }
}

fn check_vlans(link: &Link<Port>, findings: &mut Findings) {
    for partition in link.partitions().filter(|_| link.state().is_up()) {
        let Some(id) = partition.vlan else { continue };
        if !warn_unless_up(Check::Vlans, format_args!("VLAN {id}"), partition.state, findings) {
            return;
        }
        findings.pass(Check::Vlans, "each has joined its broadcast group");
    }
}

/// Returns whether it is up.
fn warn_unless_up(
    check: Check,
    what: impl Display,
    state: &LinkState,
    findings: &mut Findings,
) -> bool {
    let (cause, remedy) = match state {
        LinkState::Down(why) => (why.cause().to_string(), why.remedy()),
        LinkState::Failed(error) => (error.cause().into(), error.remedy()),
        _ => return true,
    };
    findings.warn(check, format_args!("{what} is down: {cause}"), remedy);
    false
}

fn open(
    device: &DeviceName,
    options: &PortOptions,
    findings: &mut Findings,
) -> Result<Port, Fatal> {
    let ports = || Port::describe_all().join(", ");
    let port = Port::open(device, options).map_err(|error| {
        if !device.is_soft() {
            findings.pass(Check::Device, format!("found {}", ports()));
        }
        match error.kind() {
            ErrorKind::PermissionDenied => (Check::Permissions, error),
            ErrorKind::InvalidInput if !device.is_soft() => (Check::LinkLayer, error),
            _ => (Check::Device, error),
        }
    })?;
    if device.is_soft() {
        findings.pass(Check::Device, format!("{}, a software fabric", port.name()));
        findings.pass(Check::Permissions, "the fabric's directory is usable");
        findings.pass(Check::LinkLayer, "InfiniBand, in software");
    } else {
        findings.pass(Check::Device, format!("using {}; found {}", port.name(), ports()));
        findings.pass(Check::Permissions, "the uverbs and umad devices open");
        findings.pass(Check::LinkLayer, "InfiniBand");
    }
    Ok(port)
}

fn check_state(port: &PortInfo, findings: &mut Findings) {
    let PortInfo { state, lid, gid, mtu, rate, .. } = port;
    match state {
        PortState::Active => findings.pass(
            Check::PortState,
            format!("active, LID {lid}, GUID {}, MTU {mtu}, {rate}", gid.guid()),
        ),
        PortState::Down => explain(Check::PortState, &DownReason::PortDown, findings),
        _ => {
            findings.pass(Check::PortState, format!("{state}, with a link of {rate}"));
            explain(Check::SubnetManager, &DownReason::NoSubnetManager, findings);
        }
    }
}

fn explain(check: Check, reason: &DownReason, findings: &mut Findings) {
    findings.fail(check, reason.cause(), reason.remedy());
}

fn describe_memory(link: &Link<Port>, options: &PortOptions, findings: &mut Findings) {
    let pools = link.pools();
    let bytes: usize =
        [pools.send, pools.receive].iter().map(|pool| pool.slots * pool.slot_bytes).sum();
    if link.adapter().name().is_soft() {
        findings.pass(Check::LockedMemory, "the software fabric locks none");
    } else {
        let limit = host::locked_memory_limit();
        findings.pass(Check::LockedMemory, format!("the pools lock {bytes} bytes, and {limit}"));
    }
    let memory = &options.pool_memory;
    let detail = format!("{bytes} bytes of {memory} are registered, for local access only");
    findings.pass(Check::PoolMemory, detail);
}

fn check_link(link: &Link<Port>, findings: &mut Findings) {
    match link.probe() {
        Some(Probe::Verified(count)) => findings.pass(
            Check::DmaProbe,
            format!("{count} datagrams went out of one pool and came back intact into the other"),
        ),
        Some(_) => findings.warn(
            Check::DmaProbe,
            "sends complete, but no data was compared: a limited member cannot hear itself",
            "make the port a full member of any partition to probe both directions",
        ),
        None => {}
    }
    let Some(partition) = link.partitions().next() else { return };
    // A VLAN can be up while the untagged partition is not.
    let state = if link.state().is_up() { partition.state } else { link.state() };
    let culprit = culprit(state, link.probe().is_some());
    if matches!(culprit, None | Some(Check::BroadcastGroup)) || link.sa_is_silent() {
        let membership = if partition.pkey.is_full_member() { "full" } else { "limited" };
        findings.pass(
            Check::Pkey,
            format!("{} is in the port's table: a {membership} member", partition.pkey),
        );
    }
    let manager = link.port().sm_lid;
    if link.port().state == PortState::Active {
        let answers = matches!(culprit, None | Some(Check::BroadcastGroup));
        let proof = if answers { "and it answers" } else { "as the port has it; it was not asked" };
        findings.pass(Check::SubnetManager, format!("at LID {manager}, {proof}"));
    }
    match (state, culprit, partition.broadcast) {
        (LinkState::Failed(error), Some(check), _) => {
            findings.fail(check, error.cause(), error.remedy())
        }
        (LinkState::Down(reason), Some(check), _) if reason.is_transient() => findings.fail(
            check,
            format!("still {} after {} s", reason.cause(), PATIENCE.as_secs()),
            "run again with -v, and see `dmesg` and the subnet manager's log",
        ),
        (LinkState::Down(reason), Some(check), _) => explain(check, reason, findings),
        (_, _, Some(group)) => findings.pass(
            Check::BroadcastGroup,
            format!(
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

/// The check to blame for a link that is not up.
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
