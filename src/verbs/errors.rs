//! Gives the error numbers of libibverbs a cause and a remedy.

use std::{fmt, io, path::Path};

use ipoib_netstack::adapter::QueueConfig;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::os_error::CausedBy;
use crate::{Error, ErrorKind, Fault, PoolMemory};

/// Locked memory to allow for besides the pools: most adapters lock their queues too.
const QUEUE_ALLOWANCE: usize = 1 << 20;

/// Whether this is the error that every call gives once the adapter has been removed.
pub(super) fn means_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::IO | Errno::NODEV))
}

/// The error "cannot `action`", with a remedy chosen by the error number.
pub(super) fn failure(action: &str, error: &io::Error) -> Error {
    let (kind, remedy) = match Errno::from_io_error(error) {
        _ if means_gone(error) => {
            (ErrorKind::AdapterGone, "the adapter was removed or has failed; see `dmesg`")
        }
        Some(Errno::NOMEM | Errno::NOSPC | Errno::AGAIN) => (
            ErrorKind::Exhausted,
            "see what holds the adapter's resources with `rdma resource`, and check `ulimit -l`",
        ),
        Some(Errno::MFILE | Errno::NFILE) => {
            (ErrorKind::Exhausted, "raise the limit on open files (`ulimit -n`)")
        }
        Some(Errno::PERM | Errno::ACCESS) => {
            (ErrorKind::PermissionDenied, "run as root, or check the security policy")
        }
        _ => (ErrorKind::Other, "the adapter's driver may give the reason in `dmesg`"),
    };
    Error::new(kind, format!("cannot {action}: {error}"), remedy).caused_by(error)
}

/// A device node could not be opened.
pub(super) fn node(path: &Path, error: &io::Error) -> Error {
    let action = format!("open {}", path.display());
    let (kind, remedy) = match error.kind() {
        // A file's permissions give EACCES. This comes from a namespace or a cgroup, even to root.
        _ if Errno::from_io_error(error) == Some(Errno::PERM) => (
            ErrorKind::PermissionDenied,
            "if `rdma system` says `netns exclusive`, move the adapter here with \
             `rdma dev set DEV netns NAME`; else allow the device in this cgroup \
             (in Docker, pass `--device /dev/infiniband`)",
        ),
        io::ErrorKind::PermissionDenied => (
            ErrorKind::PermissionDenied,
            "run as root, or give this user read and write permission with a udev rule \
             (in Docker, pass `--device /dev/infiniband`)",
        ),
        io::ErrorKind::NotFound => {
            (ErrorKind::NotFound, "check udev, or in Docker pass `--device /dev/infiniband`")
        }
        _ => return failure(&action, error),
    };
    Error::new(kind, format!("cannot {action}: {error}"), remedy).caused_by(error)
}

/// The MAC and the DHCP identity derive from the GUID, so all such ports would share theirs.
pub(super) fn no_guid(name: &str, port: u8) -> Error {
    Error::new(
        ErrorKind::NotReady,
        format!("{name}:{port} has no GUID yet, as on a new virtual function"),
        "on the host, run `ip link set PF vf N node_guid GUID port_guid GUID`, and bind the \
         function's driver again",
    )
}

/// A queue pair could not be made ready.
pub(super) fn start(config: &QueueConfig, error: &io::Error) -> Error {
    let is_controlled = config.qkey.get() >> 31 == 1;
    if is_controlled && error.kind() == io::ErrorKind::PermissionDenied {
        return Error::new(
            ErrorKind::PermissionDenied,
            format!("Q_Key {} is a controlled one, which needs CAP_NET_RAW", config.qkey),
            "give the partition a Q_Key below 0x80000000, or grant that capability and do not \
             let the driver change its user, which drops it",
        );
    }
    failure("make a queue pair ready", error)
}

/// The pools, `len` bytes together, could not be registered.
pub(super) fn registration(memory: &PoolMemory, len: usize, error: &io::Error) -> Error {
    let errno = Errno::from_io_error(error);
    if matches!(errno, Some(Errno::NOMEM | Errno::PERM | Errno::AGAIN))
        && let Some(limit) = getrlimit(Resource::Memlock).current
        && limit < (len + QUEUE_ALLOWANCE) as u64
    {
        return locked_memory(len, limit).caused_by(error);
    }
    let remedy = match (errno, memory) {
        _ if means_gone(error) => return failure("register the pools", error),
        (Some(Errno::NOMEM), _) => {
            "free some memory, or raise the locked-memory limit (`ulimit -l`)"
        }
        (_, PoolMemory::Heap | PoolMemory::HugePages) => {
            "the adapter's driver may give the reason in `dmesg`"
        }
        _ => {
            "the kernel will not pin this mapping: name a file on hugetlbfs or in /dev/shm, \
             or a device whose memory has ordinary pages"
        }
    };
    let cause = format!("the memory cannot be registered ({len} bytes of {memory}): {error}");
    Error::new(ErrorKind::Memory, cause, remedy).caused_by(error)
}

pub(super) fn dmabuf_registration(error: &io::Error) -> Error {
    let (why, remedy) = match Errno::from_io_error(error) {
        _ if means_gone(error) => return failure("register the pools", error),
        Some(Errno::OPNOTSUPP | Errno::PROTONOSUPPORT) => (
            "this adapter's provider or driver has no ibv_reg_dmabuf_mr".into(),
            "use an adapter that has it, such as mlx5 on Linux 5.12 or later, or other pool memory",
        ),
        _ => {
            (error.to_string(), "check in `dmesg` that the adapter can reach the exporter's memory")
        }
    };
    Error::new(ErrorKind::Memory, format!("the dma-buf cannot be registered: {why}"), remedy)
        .caused_by(error)
}

fn locked_memory(needed: usize, limit: u64) -> Error {
    let mebibytes = (needed + QUEUE_ALLOWANCE).div_ceil(1 << 20).next_power_of_two();
    Error::new(
        ErrorKind::Memory,
        format!(
            "the memory cannot be registered: the pools need {needed} bytes of locked memory, \
             and the limit is {limit} bytes"
        ),
        format!(
            "raise it with `ulimit -l {}`, `LimitMEMLOCK={mebibytes}M` in a systemd unit or \
             `--ulimit memlock={}` in Docker, or grant CAP_IPC_LOCK",
            mebibytes << 10,
            mebibytes << 20,
        ),
    )
}

/// The completion queue gave something that a working adapter never writes.
pub(super) fn incoherent(found: fmt::Arguments<'_>) -> Error {
    Error::new(
        ErrorKind::Memory,
        format!("DMA is not cache-coherent: polling the completion queue gave {found}"),
        "check that DMA on this bus is cache-coherent, and see `dmesg`",
    )
    .with_fault(Fault::NotCoherent)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn root_is_advised_only_where_a_files_permissions_are_to_blame() {
        let remedy = |errno: Errno| node(Path::new("umad0"), &errno.into()).remedy().to_owned();
        assert!(remedy(Errno::ACCESS).contains("run as root"));
        assert!(
            remedy(Errno::PERM).contains("rdma dev set") && !remedy(Errno::PERM).contains("root")
        );
    }

    #[test]
    fn the_locked_memory_error_gives_both_figures_and_a_limit_that_suffices() {
        let text = locked_memory(4_325_376, 65_536).to_string();
        for part in ["4325376", "65536", "ulimit -l 8192", "LimitMEMLOCK=8M", "memlock=8388608"] {
            assert!(text.contains(part), "{text}");
        }
    }
}
