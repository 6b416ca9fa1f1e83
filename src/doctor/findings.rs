//! The checks, their outcomes, and how they print.

use std::fmt::{self, Display};
use std::net::IpAddr;

use serde::Serialize;

use crate::usage::{printable, with_flags};

/// In the order in which they print. The names in JSON are stable.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Check {
    Tun,
    Device,
    Permissions,
    LinkLayer,
    PortState,
    SubnetManager,
    LockedMemory,
    PoolMemory,
    DmaProbe,
    Pkey,
    BroadcastGroup,
    Vlans,
    Spares,
    KernelDriver,
    Settings,
    Driver,
    PeerAnswer,
    PeerPartition,
    DuplicateAddress,
    PeerPath,
    PeerMtu,
}

/// In the order of [`Check`].
const TITLES: [(Check, &str); 21] = [
    (Check::Tun, "TUN device"),
    (Check::Device, "device"),
    (Check::Permissions, "permissions"),
    (Check::LinkLayer, "link layer"),
    (Check::PortState, "port state"),
    (Check::SubnetManager, "subnet manager"),
    (Check::LockedMemory, "locked memory"),
    (Check::PoolMemory, "pool memory"),
    (Check::DmaProbe, "DMA probe"),
    (Check::Pkey, "P_Key"),
    (Check::BroadcastGroup, "broadcast group"),
    (Check::Vlans, "VLANs"),
    (Check::Spares, "spare ports"),
    (Check::KernelDriver, "kernel's driver"),
    (Check::Settings, "settings"),
    (Check::Driver, "running driver"),
    (Check::PeerAnswer, "peer's answer"),
    (Check::PeerPartition, "peer's partition"),
    (Check::DuplicateAddress, "unique addresses"),
    (Check::PeerPath, "path to the peer"),
    (Check::PeerMtu, "peer's MTU"),
];
/// The checks after this one apply only to some hosts, and are left out on the others.
const LAST_FOR_ALL: Check = Check::BroadcastGroup;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Verdict {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Serialize)]
struct Finding {
    name: Check,
    status: Verdict,
    detail: String,
    remedy: Option<String>,
}

/// A later finding replaces an earlier one. A check without any counts as skipped.
pub struct Findings {
    checks: [Finding; TITLES.len()],
    conclusion: Conclusion,
}

/// What follows if all is well.
pub enum Conclusion {
    Run(String),
    Reaches(IpAddr),
}

impl Findings {
    pub fn new(conclusion: Conclusion) -> Self {
        let (status, detail) = (Verdict::Skipped, "depends on a check that failed");
        let skipped = |(name, _)| Finding { name, status, detail: detail.into(), remedy: None };
        Self { checks: TITLES.map(skipped), conclusion }
    }

    pub fn pass(&mut self, check: Check, detail: impl Display) {
        self.record(check, Verdict::Ok, detail, None);
    }

    pub fn warn(&mut self, check: Check, detail: impl Display, remedy: &str) {
        self.record(check, Verdict::Warning, detail, Some(remedy));
    }

    pub fn fail(&mut self, check: Check, cause: impl Display, remedy: &str) {
        self.record(check, Verdict::Failed, cause, Some(remedy));
    }

    fn record(&mut self, name: Check, status: Verdict, detail: impl Display, remedy: Option<&str>) {
        let (detail, remedy) = (detail.to_string(), remedy.map(with_flags));
        self.checks[name as usize] = Finding { name, status, detail, remedy };
    }

    pub fn has_passed(&self, check: Check) -> bool {
        self.checks[check as usize].status == Verdict::Ok
    }

    pub fn is_healthy(&self) -> bool {
        self.count(Verdict::Failed) == 0
    }

    fn count(&self, status: Verdict) -> usize {
        self.checks.iter().filter(|finding| finding.status == status).count()
    }

    fn shown(&self) -> impl Iterator<Item = &Finding> {
        let applies =
            |it: &&Finding| it.name as u8 <= LAST_FOR_ALL as u8 || it.status != Verdict::Skipped;
        self.checks.iter().filter(applies)
    }

    pub fn to_json(&self) -> String {
        let (ok, checks) = (self.is_healthy(), self.shown().collect::<Vec<_>>());
        let command = match &self.conclusion {
            Conclusion::Run(command) if ok => Some(command),
            _ => None,
        };
        format!("{:#}\n", serde_json::json!({ "ok": ok, "checks": checks, "command": command }))
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for finding in self.shown() {
            let (_, title) = TITLES[finding.name as usize];
            let status = match finding.status {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Failed => "FAILED",
                Verdict::Skipped => "skipped",
            };
            writeln!(f, "{status:<8} {title:<16} {}", printable(&finding.detail))?;
            if let Some(remedy) = &finding.remedy {
                writeln!(f, "{:<25} remedy: {}", "", printable(remedy))?;
            }
        }
        match (self.count(Verdict::Failed), &self.conclusion) {
            (0, Conclusion::Run(command)) => writeln!(f, "\nReady for `{}`.", printable(command)),
            (0, Conclusion::Reaches(peer)) => writeln!(f, "\nThe link reaches {peer}."),
            (1, _) => writeln!(f, "\nOne check failed."),
            (failed, _) => writeln!(f, "\n{failed} checks failed."),
        }
    }
}
