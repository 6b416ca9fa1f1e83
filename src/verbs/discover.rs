//! Lists the adapters, chooses a port, and finds its device nodes.

use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};
use std::{fs, io, ops::RangeInclusive};

use ipoib_netstack::adapter::PortState;
use ipoib_netstack::{Gid, Guid, Rate};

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

pub(crate) fn has_adapter(name: &str) -> bool {
    entries(SYSFS).any(|present| present == name)
}

pub(crate) fn first_infiniband_port(adapter: &str) -> Option<u8> {
    let mut ports = port_guids(Path::new(SYSFS)).into_iter();
    ports.find_map(|(name, number, _)| (name == adapter).then_some(number))
}

#[cfg(feature = "cli")]
pub(crate) fn has_several_ports(adapter: &str) -> bool {
    port_guids(Path::new(SYSFS)).iter().filter(|(name, ..)| name == adapter).count() > 1
}

/// The adapter, the number and the GUID of each InfiniBand port under `sysfs`.
fn port_guids(sysfs: &Path) -> Vec<(String, u8, Guid)> {
    let read = |name: &str, number: &str| {
        let port = sysfs.join(name).join("ports").join(number);
        says(port.join("link_layer"), "InfiniBand").then_some(())?;
        let gid: Ipv6Addr = fs::read_to_string(port.join("gids/0")).ok()?.trim().parse().ok()?;
        Some((name.to_owned(), number.parse().ok()?, Gid::new(gid.octets()).guid()))
    };
    let of_adapter = |name: String| {
        entries(sysfs.join(&name).join("ports")).filter_map(move |number| read(&name, &number))
    };
    let mut ports: Vec<_> = entries(sysfs).flat_map(of_adapter).collect();
    ports.sort();
    ports
}

/// The port that has this GUID, or else the adapter that has it as a whole.
pub(crate) fn find_guid(guid: Guid) -> Result<(String, Option<u8>), Error> {
    find_guid_in(Path::new(SYSFS), guid)
}

fn find_guid_in(sysfs: &Path, guid: Guid) -> Result<(String, Option<u8>), Error> {
    let ports = port_guids(sysfs);
    if let Some((name, number, _)) = ports.iter().find(|&&(.., found)| found == guid) {
        return Ok((name.clone(), Some(*number)));
    }
    let has_it = |name: &String| {
        let text = fs::read_to_string(sysfs.join(name).join("node_guid"));
        text.is_ok_and(|text| text.parse() == Ok(guid))
    };
    entries(sysfs).find(has_it).map(|name| (name, None)).ok_or_else(|| {
        let known = ports.iter().map(|(name, number, guid)| format!("{guid} ({name}:{number})"));
        let remedy = match ports.is_empty() {
            true => "this host has none: load the adapter's driver",
            false => &format!("choose one of {}", known.collect::<Vec<_>>().join(", ")),
        };
        not_found(&format!("there is no InfiniBand port with the GUID {guid}"), remedy)
    })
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
        if has_adapter(name) {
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
    fn a_guid_finds_its_port_or_else_its_adapter() {
        let sysfs = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("mlx4_0/node_guid", "0002:c903:000b:6520\n"),
            ("mlx4_0/ports/1/link_layer", "Ethernet\n"),
            ("mlx4_0/ports/1/gids/0", "fe80:0000:0000:0000:0002:c903:000b:6521\n"),
            ("mlx4_0/ports/2/link_layer", "InfiniBand\n"),
            ("mlx4_0/ports/2/gids/0", "fec0:0000:0000:0001:0002:c903:000b:6522\n"),
        ] {
            let path = sysfs.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let find = |last: u64| find_guid_in(sysfs.path(), Guid::new(0x0002_c903_000b_6500 | last));
        assert_eq!(find(0x22), Ok(("mlx4_0".into(), Some(2))));
        assert_eq!(find(0x20), Ok(("mlx4_0".into(), None)));
        let error = find(0x21).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.remedy().contains("0x0002c903000b6522 (mlx4_0:2)"), "{error}");
    }

    #[test]
    fn sysfs_gives_the_rates_of_xdr_ports() {
        let texts = ["800 Gb/sec (4X XDR)\n", "200 Gb/sec (1X XDR)\n", "4294967295 Gb/sec", ""];
        let rates = texts.map(|text| parse_rate(text).and_then(Rate::megabits));
        assert_eq!(rates, [Some(800_000), Some(200_000), None, None]);
    }
}
