//! Lists the adapters, chooses a port, and finds its device nodes.

use std::path::{Path, PathBuf};
use std::{fs, io, ops::RangeInclusive};

use ipoib_netstack::Rate;
use ipoib_netstack::adapter::PortState;

use super::device::{Device, PortAttributes};
use super::errors;
use crate::{Error, ErrorKind};

const SYSFS: &str = "/sys/class/infiniband";

/// The adapters that libibverbs can drive, by name. None on a kernel without RDMA.
fn usable_devices() -> Vec<String> {
    let Ok(list) = ibverbs::devices() else { return Vec::new() };
    let mut names: Vec<_> =
        list.iter().filter_map(|device| Some(device.name()?.to_str().ok()?.to_owned())).collect();
    names.sort();
    names
}

fn entries(directory: impl AsRef<Path>) -> impl Iterator<Item = String> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().into_string().ok())
}

/// One line for each port of each adapter.
pub(crate) fn describe_ports() -> Vec<String> {
    let describe = |name: String| match open(&name) {
        Ok(device) => ports(&device).map(|port| describe_port(&name, &device, port)).collect(),
        Err(error) => vec![format!("{name} ({})", error.cause())],
    };
    usable_devices().into_iter().flat_map(describe).collect()
}

fn describe_port(name: &str, device: &Device, port: u8) -> String {
    match device.port(port) {
        Ok(found) if found.is_infiniband => {
            format!("{name}:{port} (InfiniBand, {})", found.info.state)
        }
        Ok(_) => format!("{name}:{port} (Ethernet)"),
        Err(error) => format!("{name}:{port} ({error})"),
    }
}

pub(super) fn query(device: &Device, port: u8) -> Result<PortAttributes, Error> {
    device.port(port).map_err(|error| errors::failure("query the port", &error))
}

/// The port's rate as sysfs has it.
pub(super) fn exact_rate(name: &str, port: u8) -> Option<Rate> {
    parse_rate(&fs::read_to_string(format!("{SYSFS}/{name}/ports/{port}/rate")).ok()?)
}

/// Reads `800 Gb/sec (4X XDR)`.
fn parse_rate(text: &str) -> Option<Rate> {
    let gigabits: u32 = text.split_once(" Gb/sec")?.0.parse().ok()?;
    Rate::from_megabits(gigabits.checked_mul(1000)?)
}

fn ports(device: &Device) -> RangeInclusive<u8> {
    1..=device.limits.ports
}

fn active_port(device: &Device) -> Option<u8> {
    ports(device).find(|&port| {
        device
            .port(port)
            .is_ok_and(|port| port.is_infiniband && port.info.state == PortState::Active)
    })
}

fn open(name: &str) -> Result<Device, Error> {
    Device::open(name).map_err(|error| match error.kind() {
        io::ErrorKind::PermissionDenied => errors::node(&verbs_node(name), &error),
        _ => errors::failure(&format!("open {name}"), &error),
    })
}

/// Whether a file of sysfs holds just `expected`.
fn says(file: PathBuf, expected: &str) -> bool {
    fs::read_to_string(file).is_ok_and(|text| text.trim() == expected)
}

fn verbs_node(name: &str) -> PathBuf {
    let class = Path::new("/sys/class/infiniband_verbs");
    let node = entries(class).find(|node| says(class.join(node).join("ibdev"), name));
    Path::new("/dev/infiniband").join(node.as_deref().unwrap_or("uverbs*"))
}

/// The device through which a port's management datagrams pass.
pub(super) fn umad_node(name: &str, port: u8) -> Option<PathBuf> {
    let class = Path::new("/sys/class/infiniband_mad");
    let node = entries(class).find(|node| {
        node.starts_with("umad")
            && says(class.join(node).join("ibdev"), name)
            && says(class.join(node).join("port"), &port.to_string())
    })?;
    Some(Path::new("/dev/infiniband").join(node))
}

/// An error whose remedy ends by offering the software fabric.
fn or_soft(kind: ErrorKind, cause: &str, remedy: &str) -> Error {
    let remedy = format!("{remedy}, or use the device `soft` for the software fabric");
    Error::new(kind, cause.to_owned(), remedy)
}

/// An adapter is missing. In the kernel's exclusive mode it may belong to another network namespace.
fn not_found(cause: &str, remedy: &str) -> Error {
    let elsewhere = match says("/sys/module/ib_core/parameters/netns_mode".into(), "N") {
        true => "move the adapter to this network namespace with `rdma dev set DEV netns NAME`, ",
        false => "",
    };
    or_soft(ErrorKind::NotFound, cause, &format!("{elsewhere}{remedy}"))
}

fn hidden_from_libibverbs(name: &str) -> Error {
    let cause = format!("the kernel has the adapter {name}, but libibverbs cannot use it");
    let remedy = "run `modprobe ib_uverbs`, install ibverbs-providers, \
                  in Docker pass `--device /dev/infiniband`";
    not_found(&cause, remedy)
}

pub(super) fn first_active() -> Result<(String, Device, u8), Error> {
    let names = usable_devices();
    let mut first_failure = None;
    for name in &names {
        match open(name).map(|device| (active_port(&device), device)) {
            Ok((Some(port), device)) => return Ok((name.clone(), device, port)),
            Ok((None, _)) => {}
            Err(error) => first_failure = first_failure.or(Some(error)),
        }
    }
    if let Some(error) = first_failure {
        return Err(or_soft(error.kind(), error.cause(), error.remedy()));
    }
    if !names.is_empty() {
        let cause = format!("no InfiniBand port is active: found {}", describe_ports().join(", "));
        let remedy =
            "check the cable and the subnet manager, name a port as DEV[:PORT] to wait for it";
        return Err(or_soft(ErrorKind::NotFound, &cause, remedy));
    }
    if let Some(name) = entries(SYSFS).next() {
        return Err(hidden_from_libibverbs(&name));
    }
    Err(not_found("no InfiniBand port was found", "load the adapter's driver (such as mlx5_ib)"))
}

/// With no port given, the first active InfiniBand one, or else the first that could become so.
pub(super) fn named(name: &str, port: Option<u8>) -> Result<(Device, u8), Error> {
    let names = usable_devices();
    if !names.iter().any(|usable| usable == name) {
        if entries(SYSFS).any(|present| present == name) {
            return Err(hidden_from_libibverbs(name));
        }
        let remedy = match names.is_empty() {
            true => "this host has none: load the adapter's driver",
            false => &format!("choose one of {}", names.join(", ")),
        };
        let cause = format!("there is no InfiniBand adapter called {name}");
        return Err(not_found(&cause, remedy));
    }

    let device = open(name)?;
    let is_infiniband = |&port: &u8| device.port(port).is_ok_and(|port| port.is_infiniband);
    let port = port
        .or_else(|| active_port(&device))
        .or_else(|| ports(&device).find(is_infiniband))
        .unwrap_or(1);
    if !ports(&device).contains(&port) {
        return Err(Error::new(
            ErrorKind::NotFound,
            format!("{name} has no port {port}"),
            format!("it has {}, counted from 1", device.limits.ports),
        ));
    }
    if !query(&device, port)?.is_infiniband {
        let cause =
            format!("{name}:{port} is an Ethernet port (RoCE or iWARP), and those have no IPoIB");
        let remedy = "use its Ethernet interface, switch the port to InfiniBand";
        return Err(or_soft(ErrorKind::InvalidInput, &cause, remedy));
    }
    Ok((device, port))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sysfs_gives_the_rates_of_xdr_ports() {
        let texts = ["800 Gb/sec (4X XDR)\n", "200 Gb/sec (1X XDR)\n", "4294967295 Gb/sec", ""];
        let rates = texts.map(|text| parse_rate(text).and_then(Rate::megabits));
        assert_eq!(rates, [Some(800_000), Some(200_000), None, None]);
    }
}
