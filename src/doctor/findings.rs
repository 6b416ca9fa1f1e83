//! The checks, their outcomes, and how they print.

use std::fmt::{self, Display};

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
}

/// In the order of [`Check`].
const TITLES: [(Check, &str); 11] = [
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
];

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
    /// What to run if all is well.
    command: String,
}

impl Findings {
    pub fn new(command: String) -> Self {
        let (status, detail) = (Verdict::Skipped, "depends on a check that failed");
        let skipped = |(name, _)| Finding { name, status, detail: detail.into(), remedy: None };
        Self { checks: TITLES.map(skipped), command }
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

    pub fn is_healthy(&self) -> bool {
        self.count(Verdict::Failed) == 0
    }

    fn count(&self, status: Verdict) -> usize {
        self.checks.iter().filter(|finding| finding.status == status).count()
    }

    pub fn to_json(&self) -> String {
        format!("{:#}\n", serde_json::json!({ "ok": self.is_healthy(), "checks": self.checks }))
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for ((_, title), finding) in TITLES.iter().zip(&self.checks) {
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
        match self.count(Verdict::Failed) {
            0 => writeln!(f, "\nReady for `{}`.", printable(&self.command)),
            1 => writeln!(f, "\nOne check failed."),
            failed => writeln!(f, "\n{failed} checks failed."),
        }
    }
}
