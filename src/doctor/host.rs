//! What the process is allowed to do on this host.

use std::fs::File;
use std::io::ErrorKind;

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::findings::{Check, Findings};

const TUN: &str = "/dev/net/tun";

fn has_capability(capability: CapabilitySet) -> bool {
    capabilities(None).is_ok_and(|sets| sets.effective.contains(capability))
}

/// Creates no interface, which network managers would notice.
pub fn check_tun(findings: &mut Findings) {
    match File::options().read(true).write(true).open(TUN) {
        Ok(_) if has_capability(CapabilitySet::NET_ADMIN) => {
            findings
                .pass(Check::Tun, format_args!("{TUN} opens, and the process has CAP_NET_ADMIN"));
        }
        Ok(_) => findings.fail(
            Check::Tun,
            "creating an interface needs CAP_NET_ADMIN, which the process lacks",
            "run as root, or grant it: `AmbientCapabilities=CAP_NET_ADMIN` in a systemd unit, \
             `--cap-add NET_ADMIN` in Docker",
        ),
        Err(error) => {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => format!("run as root, or `chmod 0666 {TUN}`"),
                _ => format!("run `modprobe tun`, or in Docker pass `--device {TUN}`"),
            };
            findings.fail(Check::Tun, format_args!("cannot open {TUN}: {error}"), &remedy);
        }
    }
}

pub fn locked_memory_limit() -> String {
    match getrlimit(Resource::Memlock).current {
        None => "there is no limit".into(),
        Some(limit) if has_capability(CapabilitySet::IPC_LOCK) => {
            format!("CAP_IPC_LOCK lifts the limit of {limit} bytes")
        }
        Some(limit) => format!("the limit is {limit} bytes"),
    }
}
