//! Tries each step of `ipoib up`, short of creating an interface, and names what fails.

mod findings;
mod host;

use std::time::Duration;

use ipoib_netstack::adapter::{Adapter, PortInfo, PortState};
use ipoib_netstack::report::Probe;
use ipoib_netstack::{Config, DownReason, Error, ErrorKind, Link, LinkState};

use self::findings::{Check, Findings};
use crate::memory::PoolMemory;
use crate::port::{DeviceName, Port, PortOptions};
use crate::runtime::Runtime;

/// How long the link gets to come up. It reports a silent subnet manager well before this.
const PATIENCE: Duration = Duration::from_secs(20);

/// A failure after which no more can be checked, and the check to blame for it.
type Fatal = (Check, Error);

pub fn examine(device: &DeviceName, options: PortOptions, config: Config) -> Findings {
    let mut findings = Findings::new(up_command(device, &options, &config));
    host::check_tun(&mut findings);
    if let Err((check, error)) = bring_up(device, options, config, &mut findings) {
        findings.fail(check, error.cause(), error.remedy());
    }
    findings
}

/// The command that starts what is examined here, under a name that is free.
fn up_command(device: &DeviceName, options: &PortOptions, config: &Config) -> String {
    let memory = &options.pool_memory;
    let arguments = [
        host::free_name(),
        (*device != DeviceName::default()).then(|| format!("--device {device}")),
        config.pkey.map(|pkey| format!("--pkey {pkey}")),
        (*memory != PoolMemory::default())
            .then(|| format!("--pool-memory '{}'", memory.to_string().replace('\'', r"'\''"))),
    ];
    arguments.into_iter().flatten().fold("ipoib up".into(), |line, word| line + " " + &word)
}

/// Opens the port, and brings a real link as far up as it goes.
fn bring_up(
    device: &DeviceName,
    options: PortOptions,
    config: Config,
    findings: &mut Findings,
) -> Result<(), Fatal> {
    let mut port = open(device, &options, findings)?;
    check_state(&port.port().map_err(|error| (Check::PortState, error))?, findings);
    let mut runtime = Runtime::on_port(port, options.clone(), config).map_err(|error| {
        let is_limit = error.cause().contains("locked memory");
        (if is_limit { Check::LockedMemory } else { Check::PoolMemory }, error)
    })?;
    runtime.link().inspect(|link| describe_memory(link, &options, findings));
    let has_settled = |runtime: &mut Runtime| {
        while runtime.link_mut().and_then(|link| link.receive(|_| ())).is_some() {}
        Ok(!matches!(runtime.state(), LinkState::Down(why) if why.is_transient()))
    };
    runtime.run_until([], PATIENCE, has_settled).map_err(|error| (Check::Device, error))?;
    runtime.set_leaves_groups(!runtime.device().is_shared());
    if let Some(link) = runtime.link() {
        check_state(link.port(), findings);
        check_link(link, findings);
    } else if let LinkState::Down(DownReason::Adapter(error)) = runtime.state() {
        return Err((Check::Device, error.clone()));
    }
    Ok(())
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
    let culprit = culprit(link.state(), link.probe().is_some());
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
    match (link.state(), culprit, partition.broadcast) {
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
