//! What the kernel knows of a real port beyond our own use of it: its losses, and its other users.
//!
//! The kernel asks the adapter's firmware for both, so neither belongs on the data thread.

use std::path::{Path, PathBuf};
use std::{fs, io};

use netlink_packet_core::{DefaultNla, NLM_F_DUMP, NlasIterator, parse_u32, parse_u64};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netlink};
use rustix::{process::getpid, thread::gettid};

use super::netlink::{Request, find, to_bytes};
use crate::port::DeviceName;

const SYSFS: &str = "/sys/class/infiniband";

// From rdma/rdma_netlink.h. A message's type is its client, here 5, and then its command.
const GET_DEVICES: u16 = 5 << 10 | 1;
const GET_QUEUE_PAIRS: u16 = 5 << 10 | 10;
const GET_DOMAINS: u16 = 5 << 10 | 14;
const GET_COUNTERS: u16 = 5 << 10 | 17;
const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const PORT: u16 = 3;
const QUEUE_PAIRS: u16 = 19;
const TYPE: u16 = 26;
const STATE: u16 = 27;
const PID: u16 = 28;
const KERNEL_MODULE: u16 = 29;
const DOMAINS: u16 = 46;
const COUNTERS: u16 = 80;
const COUNTER_NAME: u16 = 82;
const COUNTER_VALUE: u16 = 83;
// From `enum ib_qp_type` and `enum ib_qp_state`.
const MANAGEMENT: u8 = 1;
const DATAGRAM: u8 = 4;
const RESET: u8 = 0;

/// The most messages that are read of one list. Each holds a hundred entries or more.
const MAX_MESSAGES: usize = 1024;

impl DeviceName {
    /// What the adapter has counted for all users of the port. Empty if it has no such counter.
    pub(crate) fn port_wide_counters(&self) -> Vec<(&'static str, u64)> {
        let lost = self.in_sysfs().and_then(|(adapter, port)| lost_datagrams(&adapter, port));
        lost.map(|count| ("port_wide_no_receive_buffer", count)).into_iter().collect()
    }

    /// Whether anything but this process may be listening to groups on the port. True when in doubt.
    pub(crate) fn is_shared(&self) -> bool {
        let Some((adapter, port)) = self.in_sysfs() else { return !self.is_soft() };
        Users::of(&adapter)
            .inspect_err(|error| log::debug!("cannot list the users of {self}: {error}"))
            .map_or(true, |users| users.may_listen(port))
    }

    /// The adapter's directory and the port's number, if this names one real port.
    fn in_sysfs(&self) -> Option<(PathBuf, u32)> {
        let name = self.to_string();
        let (adapter, port) = name.split_once(':').filter(|_| !self.is_soft())?;
        Some((Path::new(SYSFS).join(adapter), port.parse().ok()?))
    }
}

/// Datagrams that found no posted receive. mlx5 counts them for each port, and mlx4 for the adapter.
fn lost_datagrams(adapter: &Path, port: u32) -> Option<u64> {
    let of_adapter = fs::read_to_string(adapter.join("hw_counters/rq_num_udsdprd"));
    of_adapter.map_or_else(|_| out_of_buffer(adapter, port), |text| text.trim().parse().ok())
}

/// Sysfs has this too, but only in the adapter's own network namespace.
fn out_of_buffer(adapter: &Path, port: u32) -> Option<u64> {
    let port = to_bytes(&DefaultNla::new(PORT, port.to_ne_bytes().into()));
    let request = Request::raw(GET_COUNTERS, 0, &[index_of(adapter).ok()?, port].concat());
    let values = list(&request, COUNTERS, |counter| {
        find(counter, COUNTER_NAME).filter(|&name| name == b"out_of_buffer\0")?;
        parse_u64(find(counter, COUNTER_VALUE)?).ok()
    });
    values.ok()?.into_iter().flatten().next()
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Owner {
    KernelIpoib,
    Us,
    Other,
}

#[derive(Clone, Copy)]
struct QueuePair {
    owner: Owner,
    kind: Option<u8>,
    port: Option<u32>,
    is_reset: bool,
}

/// Those who use an adapter, in every namespace.
struct Users {
    queue_pairs: Vec<QueuePair>,
    /// Counted by their protection domains, since mlx5 does not list their queue pairs.
    kernel_interfaces: usize,
    /// Those of them that are in our network namespace, and down.
    seen_down: usize,
}

impl Users {
    fn of(adapter: &Path) -> io::Result<Self> {
        let index = index_of(adapter)?;
        let all = |command| Request::raw(command, NLM_F_DUMP, &index);
        // Queue pairs first: an interface that appears in between then counts as up.
        let queue_pairs = list(&all(GET_QUEUE_PAIRS), QUEUE_PAIRS, |entry| QueuePair {
            owner: owner(entry),
            kind: find(entry, TYPE).and_then(<[u8]>::first).copied(),
            port: find(entry, PORT).and_then(|port| parse_u32(port).ok()),
            is_reset: find(entry, STATE) == Some(&[RESET]),
        })?;
        let seen_down = interfaces_down(adapter);
        let domains = list(&all(GET_DOMAINS), DOMAINS, owner)?;
        let kernel_interfaces =
            domains.iter().filter(|&&owner| owner == Owner::KernelIpoib).count();
        Ok(Self { queue_pairs, kernel_interfaces, seen_down })
    }

    fn may_listen(&self, port: u32) -> bool {
        // Every port has this one. Old kernels hide it, and much else, from a container.
        let is_complete = self.queue_pairs.iter().any(|pair| pair.kind == Some(MANAGEMENT));
        let (idle, active): (Vec<&QueuePair>, Vec<_>) = (self.queue_pairs.iter())
            .filter(|pair| pair.kind.is_none_or(|kind| kind == DATAGRAM))
            .filter(|pair| pair.owner != Owner::Us)
            .partition(|pair| pair.is_reset || pair.port.is_some_and(|other| other != port));
        let idle_interfaces = idle.iter().filter(|pair| pair.owner == Owner::KernelIpoib).count();
        !is_complete
            || !active.is_empty()
            || self.kernel_interfaces > idle_interfaces.max(self.seen_down)
    }
}

fn owner(entry: &[u8]) -> Owner {
    match (find(entry, KERNEL_MODULE), find(entry, PID).map(parse_u32)) {
        (Some(b"ib_ipoib\0"), _) => Owner::KernelIpoib,
        // The kernel names the thread that made it.
        (_, Some(Ok(id)))
            if [getpid(), gettid()].iter().any(|own| own.as_raw_pid() as u32 == id) =>
        {
            Owner::Us
        }
        _ => Owner::Other,
    }
}

/// How many of the adapter's IPoIB interfaces sysfs shows, and are down.
fn interfaces_down(adapter: &Path) -> usize {
    let is_down = |interface: &PathBuf| {
        let read = |file| fs::read_to_string(interface.join(file)).ok();
        let flags = u32::from_str_radix(read("flags")?.trim().strip_prefix("0x")?, 16).ok()?;
        let is_ipoib = read("type")?.trim().parse() == Ok(libc::ARPHRD_INFINIBAND);
        Some(is_ipoib && flags & libc::IFF_UP as u32 == 0)
    };
    let interfaces = fs::read_dir(adapter.join("device/net")).into_iter().flatten().flatten();
    interfaces.map(|entry| entry.path()).filter(|path| is_down(path) == Some(true)).count()
}

/// The attribute that names the adapter in a request.
fn index_of(adapter: &Path) -> io::Result<Vec<u8>> {
    let name = [adapter.file_name().unwrap_or_default().as_encoded_bytes(), b"\0"].concat();
    let mut found = ask(&Request::raw(GET_DEVICES, NLM_F_DUMP, &[]), |device| {
        let index =
            find(device, DEVICE_INDEX).filter(|_| find(device, DEVICE_NAME) == Some(&name))?;
        Some(to_bytes(&DefaultNla::new(DEVICE_INDEX, index.into())))
    })?;
    found.pop().ok_or(io::ErrorKind::NotFound.into())
}

fn ask<T>(request: &Request, parse: impl Fn(&[u8]) -> Option<T>) -> io::Result<Vec<T>> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::RAW, flags, Some(netlink::RDMA))?;
    let values = request.ask_on(&socket, MAX_MESSAGES, parse)?;
    if values.len() < MAX_MESSAGES { Ok(values) } else { Err(io::ErrorKind::OutOfMemory.into()) }
}

/// Each entry of the `table` that the answers hold.
fn list<T>(request: &Request, table: u16, parse: fn(&[u8]) -> T) -> io::Result<Vec<T>> {
    let parts = ask(request, |answer| {
        let entries = NlasIterator::new(find(answer, table)?).flatten();
        Some(entries.map(|entry| parse(entry.value())).collect::<Vec<_>>())
    })?;
    Ok(parts.into_iter().flatten().collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const OURS: QueuePair =
        QueuePair { owner: Owner::Us, kind: Some(DATAGRAM), port: Some(1), is_reset: false };
    const AGENT: QueuePair = QueuePair { owner: Owner::Other, kind: Some(MANAGEMENT), ..OURS };
    const IB0: QueuePair = QueuePair { owner: Owner::KernelIpoib, ..OURS };

    fn is_shared(others: &[QueuePair], kernel_interfaces: usize, seen_down: usize) -> bool {
        let queue_pairs = [&[AGENT, OURS], others].concat();
        Users { queue_pairs, kernel_interfaces, seen_down }.may_listen(1)
    }

    #[test]
    fn another_process_shares_the_port_only_with_a_datagram_queue_pair_on_it() {
        assert!(!is_shared(&[], 0, 0));
        let theirs = QueuePair { owner: Owner::Other, ..OURS };
        assert!(is_shared(&[theirs], 0, 0));
        assert!(is_shared(&[QueuePair { port: None, kind: None, ..theirs }], 0, 0));
        assert!(!is_shared(&[QueuePair { port: Some(2), ..theirs }], 0, 0));
        assert!(!is_shared(&[QueuePair { kind: Some(2), ..theirs }], 0, 0));
    }

    #[test]
    fn a_kernel_interface_shares_the_port_unless_it_is_known_to_be_down() {
        let down = QueuePair { is_reset: true, ..IB0 };
        assert!(is_shared(&[IB0], 1, 0));
        assert!(!is_shared(&[down], 1, 0));
        assert!(is_shared(&[down], 2, 1));
        // mlx5 lists no queue pair, so only our own namespace shows that one is down.
        assert!(is_shared(&[], 1, 0));
        assert!(!is_shared(&[], 1, 1));
    }

    #[test]
    fn a_port_whose_users_cannot_be_seen_counts_as_shared() {
        let users = Users { queue_pairs: vec![OURS], kernel_interfaces: 0, seen_down: 0 };
        assert!(users.may_listen(1));
        let is_shared = |name: &str| name.parse::<DeviceName>().unwrap().is_shared();
        assert!(is_shared("no_such_hca:1") && is_shared("auto") && !is_shared("soft:1"));
    }

    #[test]
    #[ignore = "runs in the lab"]
    fn the_lab_port_is_shared_as_the_scenario_says() {
        let name: DeviceName = "vib1:1".parse().unwrap();
        let _own = crate::runtime::Runtime::open(&name, <_>::default(), <_>::default()).unwrap();
        assert_eq!(Ok(name.is_shared().to_string()), std::env::var("IS_SHARED"));
    }

    #[test]
    fn mlx4s_losses_are_read_from_the_adapters_own_counters() {
        let adapter = tempfile::tempdir().unwrap();
        assert_eq!(lost_datagrams(adapter.path(), 2), None);
        fs::create_dir(adapter.path().join("hw_counters")).unwrap();
        fs::write(adapter.path().join("hw_counters/rq_num_udsdprd"), "17\n").unwrap();
        assert_eq!(lost_datagrams(adapter.path(), 2), Some(17));
    }
}
