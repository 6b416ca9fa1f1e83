//! The checks, their outcomes, and how they print.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::Serialize;

use crate::usage::with_flags;

/// In the order in which they print. The names in JSON are stable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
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
enum Status {
    Ok,
    Warning,
    Failed,
    Skipped,
}

#[derive(Clone, Serialize)]
struct Finding {
    name: Check,
    status: Status,
    detail: String,
    remedy: Option<String>,
}

/// A later finding replaces an earlier one. A check without any counts as skipped.
#[derive(Default)]
pub struct Findings(BTreeMap<Check, Finding>);

impl Findings {
    pub fn pass(&mut self, check: Check, detail: impl Display) {
        self.record(check, Status::Ok, detail, None);
    }

    pub fn warn(&mut self, check: Check, detail: impl Display, remedy: &str) {
        self.record(check, Status::Warning, detail, Some(remedy));
    }

    pub fn fail(&mut self, check: Check, cause: impl Display, remedy: &str) {
        self.record(check, Status::Failed, cause, Some(remedy));
    }

    fn record(&mut self, name: Check, status: Status, detail: impl Display, remedy: Option<&str>) {
        let (detail, remedy) = (detail.to_string(), remedy.map(with_flags));
        self.0.insert(name, Finding { name, status, detail, remedy });
    }

    pub fn is_healthy(&self) -> bool {
        self.count(Status::Failed) == 0
    }

    fn count(&self, status: Status) -> usize {
        self.findings().filter(|(_, finding)| finding.status == status).count()
    }

    fn findings(&self) -> impl Iterator<Item = (&'static str, Finding)> {
        TITLES.into_iter().map(|(name, title)| {
            let skipped = || Finding {
                name,
                status: Status::Skipped,
                detail: "depends on a check that failed".into(),
                remedy: None,
            };
            (title, self.0.get(&name).cloned().unwrap_or_else(skipped))
        })
    }

    pub fn to_json(&self) -> serde_json::Result<String> {
        #[derive(Serialize)]
        struct Document {
            ok: bool,
            checks: Vec<Finding>,
        }
        let checks = self.findings().map(|(_, finding)| finding).collect();
        Ok(serde_json::to_string_pretty(&Document { ok: self.is_healthy(), checks })? + "\n")
    }
}

impl Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (title, finding) in self.findings() {
            let status = match finding.status {
                Status::Ok => "ok",
                Status::Warning => "warning",
                Status::Failed => "FAILED",
                Status::Skipped => "skipped",
            };
            writeln!(f, "{status:<8} {title:<16} {}", finding.detail)?;
            if let Some(remedy) = finding.remedy {
                writeln!(f, "{:<25} remedy: {remedy}", "")?;
            }
        }
        match self.count(Status::Failed) {
            0 => writeln!(f, "\nReady for `ipoib up`."),
            1 => writeln!(f, "\nOne check failed."),
            failed => writeln!(f, "\n{failed} checks failed."),
        }
    }
}
