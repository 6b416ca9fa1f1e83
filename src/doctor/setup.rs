//! Whether the settings fit this host, and the command that starts them.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::time::Instant;

use ipoib_netstack::Guid;

use super::findings::{Check, Findings};
use super::peer::Driver;
use crate::daemon::check_host;
use crate::daemon::control::drivers::{self, PATIENCE};
use crate::daemon::host::{Description, HostInterface, InterfaceName};
use crate::daemon::process::user::Account;
use crate::daemon::settings::Settings;
use crate::os_error::in_full;

/// Where `ipoib@NAME.service` has its `NAME.toml`.
const SERVICE_FILES: &str = "/etc/ipoib";

/// What is to be examined, and how it was asked for.
pub struct Patient<'a> {
    pub settings: Settings,
    pub config: Option<&'a Path>,
    /// Those of the command line, as `ipoib up` takes them.
    pub flags: Vec<String>,
    /// A host that this one should reach.
    pub peer: Option<IpAddr>,
}

impl Patient<'_> {
    /// Settles the interface's name. Returns whether a driver has that interface now.
    pub(super) fn choose_name(&mut self) -> bool {
        let settings = &mut self.settings;
        let of_service = service_name(self.config);
        settings.interface = of_service.or(settings.interface.take());
        if let Some(file) = self.config {
            // A driver may have been given the file, and its name on the command line.
            let of_driver = || Driver::of_file(file, &settings.address)?.name.parse().ok();
            settings.interface = settings.interface.clone().or_else(of_driver);
            if drivers::find(Some(&settings.name()), Instant::now() + PATIENCE).is_ok() {
                return true;
            }
        }
        if settings.interface.is_none() && crate::daemon::check_name(settings).is_err() {
            // Not ib1, which the kernel may yet want for another port.
            let mut others = (0..u16::MAX).filter_map(|number| format!("eib{number}").parse().ok());
            settings.interface = others.find(|name| matches!(HostInterface::find(name), Ok(None)));
        }
        false
    }

    /// The command that puts the settings to work.
    pub(super) fn command(&self, is_running: bool) -> String {
        let name = self.settings.interface.as_ref().map(|name| quote(name.as_str()));
        if is_running && self.flags.is_empty() && self.driver_has_the_file() {
            return format!("ipoib reload {}", name.unwrap_or_default());
        }
        let config = self.config.map(|path| format!("--config {}", quote(&path.to_string_lossy())));
        let takeover = is_running.then(|| "--takeover".into());
        let words = name.into_iter().chain(config).chain(self.flags.clone()).chain(takeover);
        words.fold("ipoib up".into(), |line, word| line + " " + &word)
    }

    fn driver_has_the_file(&self) -> bool {
        let is_meant = |driver: &Driver| driver.name == self.settings.name().as_str();
        Driver::all().find(is_meant).zip(self.config).is_some_and(|(it, file)| it.was_given(file))
    }

    /// What a configuration file names beside the port.
    pub(super) fn check(&self, is_running: bool, findings: &mut Findings) {
        let Some(path) = self.config else { return };
        match self.try_settings(is_running) {
            Ok(()) => findings.pass(
                Check::Settings,
                format_args!("{} fits this host, for {}", path.display(), self.settings.name()),
            ),
            Err(error) => {
                let text = in_full(&error);
                let (cause, remedy) = text.split_once("; ").unwrap_or((&text, "change the file"));
                findings.fail(Check::Settings, cause, remedy);
            }
        }
    }

    fn try_settings(&self, is_running: bool) -> anyhow::Result<()> {
        let Settings { user, capture, metrics, .. } = &self.settings;
        user.as_deref().map(Account::find).transpose()?;
        if let Some(path) = capture {
            let directory = path.parent().filter(|it| !it.as_os_str().is_empty());
            anyhow::ensure!(
                directory.is_none_or(Path::is_dir) && !path.is_dir(),
                "{} is a directory, or lies in none; give --capture another file",
                path.display()
            );
        }
        if is_running {
            return crate::daemon::find_bridge(&self.settings).map(drop);
        }
        if let Some(address) = *metrics {
            let is_to_come = self.settings.address.iter().any(|own| own.addr() == address.ip());
            crate::daemon::control::metrics::listen(address, is_to_come)?;
        }
        check_host(&self.settings)
    }

    /// Linux's own interfaces can share the port, but not an address.
    pub(super) fn check_kernel_driver(
        &self,
        port: Guid,
        findings: &mut Findings,
    ) -> io::Result<()> {
        let mut theirs = HostInterface::describe_all()?;
        theirs.retain(|it| it.port_guid == Some(port));
        for Description { interface, name, .. } in &theirs {
            let is_wanted = |ip| self.settings.address.iter().any(|ours| ours.addr() == ip);
            if let Some(cidr) = interface.own_addresses()?.iter().find(|it| is_wanted(it.addr())) {
                findings.fail(
                    Check::KernelDriver,
                    format_args!("Linux's {name} on this port has the address {cidr}"),
                    &format!("run `ip address delete {cidr} dev {name}`, and see migrating.md"),
                );
                return Ok(());
            }
        }
        let describe =
            |it: &Description| format!("{} ({})", it.name, if it.is_up { "up" } else { "down" });
        let names = theirs.iter().map(describe).collect::<Vec<_>>().join(", ");
        if !theirs.is_empty() {
            findings.pass(
                Check::KernelDriver,
                format_args!("Linux has {names} on this port, and can share it"),
            );
        }
        Ok(())
    }
}

fn service_name(config: Option<&Path>) -> Option<InterfaceName> {
    let path = std::path::absolute(config?).ok()?;
    let is_services = path.parent()? == Path::new(SERVICE_FILES) && path.extension()? == "toml";
    path.file_stem().filter(|_| is_services)?.to_str()?.parse().ok()
}

/// One word for a shell.
pub fn quote(text: &str) -> String {
    shlex::Quoter::new().allow_nul(true).quote(text).unwrap_or_default().into_owned()
}
