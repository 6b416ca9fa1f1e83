//! The TAP device: creating and configuring it.

use std::io;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use ipnet::IpNet;
use ipoib_netstack::internal::translate::coalesce::Merging;
use ipoib_netstack::{Guid, MacAddress};

use super::change::Change;
use super::controls::Controls;
use super::reader::Reader;
use super::setup::{Record, Setup};
use super::writer::Writer;
use super::{MOST_QUEUES, ioctl, link_local, offload, open};
use crate::daemon::host::{HostInterface, InterfaceName, Kind};
use crate::daemon::settings::{LinkLocal, Settings};

/// An open TAP device. Reads and writes never block.
pub struct Tap {
    file: Arc<OwnedFd>,
    /// `None` for an interface with one queue, which `file` reads.
    queues: Option<Vec<Arc<OwnedFd>>>,
    interface: HostInterface,
    record: Record,
    is_to_persist: bool,
    /// Whether a virtio header comes before each frame. It stays when the offloads are turned off.
    has_header: bool,
    merging: Option<Merging>,
}

impl Tap {
    /// Creates and configures the interface, which starts with no carrier. If it is a persistent
    /// or `kept` one that `earlier` describes, what others have set on it stays.
    ///
    /// `mtu` is a guess, for an interface that has had none.
    pub fn create(
        settings: &Settings,
        mac: MacAddress,
        mtu: usize,
        guid: Option<Guid>,
        kept: Option<OwnedFd>,
        earlier: Option<&Setup>,
    ) -> anyhow::Result<Self> {
        let is_new = kept.is_none() && HostInterface::find(&settings.name())?.is_none();
        let file = kept.map_or_else(|| open::interface(settings), Ok)?;
        let (name, flags) = ioctl::attachment(file.as_fd()).map_err(|_| deleted())?;
        let (has_header, persists) =
            (flags & libc::IFF_VNET_HDR != 0, flags & libc::IFF_PERSIST != 0);
        // An interface that has stayed remembers what its last user chose.
        offload::disable(file.as_fd())
            .context("cannot set the TAP's offloads; try --no-offload")?;
        let found = HostInterface::describe_all()?.into_iter().find(|it| it.name == name);
        let found =
            found.with_context(|| format!("{name} has vanished; start the driver again"))?;
        let interface = found.interface;
        if is_new {
            // If it fails, so does the second time, which is reported.
            let _ = interface.set_mac(mac);
            interface.wait_for_udev();
        }

        let standing =
            earlier.filter(|it| it.interface == interface && !is_new).map(Setup::bounded);
        let standing =
            Setup { interface, persist: persists, offload: false, ..standing.unwrap_or_default() };
        let mtu = settings.mtu.or(standing.mtu).unwrap_or(mtu);
        let record = Record::new(standing);
        let mut tap = Self {
            file: file.into(),
            queues: (flags & libc::IFF_MULTI_QUEUE != 0).then(Vec::new),
            interface,
            record,
            is_to_persist: settings.persist == Some(true),
            has_header,
            merging: None,
        };
        tap.add_queues(settings)?;
        let wanted = tap.wanted(settings, mac, mtu, guid.map(link_local::of_port))?;
        tap.change_to(Setup { persist: persists && wanted.persist, ..wanted })?;
        Ok(tap)
    }

    /// Applies `--persist`. This comes last, so that a failed start leaves no interface behind.
    pub fn commit(&self) -> io::Result<()> {
        if self.is_to_persist {
            ioctl::set_persistent(self.as_fd(), true)?;
            self.record.with(|setup| setup.persist = true);
        }
        Ok(())
    }

    /// The TAP of another driver, which has given it `setup`. Nothing is changed.
    pub fn adopt(file: OwnedFd, queues: Vec<OwnedFd>, setup: &Setup) -> anyhow::Result<Self> {
        let (name, flags) = ioctl::attachment(file.as_fd()).map_err(|_| deleted())?;
        ensure!(
            setup.interface.describe()?.is_some_and(|found| found.name == name),
            "{name} is in another network namespace than its driver; move it back, or restart the \
             driver where the interface is to live"
        );
        let has_header = flags & libc::IFF_VNET_HDR != 0;
        Ok(Self {
            file: file.into(),
            queues: (flags & libc::IFF_MULTI_QUEUE != 0)
                .then(|| queues.into_iter().take(MOST_QUEUES).map(Arc::new).collect()),
            interface: setup.interface,
            record: Record::new(setup.bounded()),
            is_to_persist: false,
            has_header,
            merging: (has_header && setup.offload).then(offload::merging),
        })
    }

    /// Gives each worker a queue, if the interface can have several. None is ever taken away, since
    /// the frames in it would be lost.
    pub fn add_queues(&mut self, settings: &Settings) -> anyhow::Result<()> {
        let Some(queues) = &mut self.queues else {
            if settings.workers() > 1 {
                log::warn!(
                    "{} was made with one queue, so only one worker can read it; stop the driver, \
                     delete the interface if it stays, and start again to get more",
                    settings.name()
                );
            }
            return Ok(());
        };
        while queues.len() < settings.workers().max(1) {
            queues.push(open::queue(self.file.as_fd())?.into());
        }
        Ok(())
    }

    /// Those beside the interface's own descriptor.
    pub fn queues(&self) -> &[Arc<OwnedFd>] {
        self.queues.as_deref().unwrap_or_default()
    }

    /// The share of the queues that falls to one of several `readers`.
    pub(super) fn reader(&self, number: usize, readers: usize) -> Reader {
        let all = self.queues.as_deref().unwrap_or(std::slice::from_ref(&self.file));
        Reader::new(all.iter().skip(number).step_by(readers).cloned().collect(), self.has_header)
    }

    pub(super) fn writer(&self) -> Writer {
        Writer::new(self.file.clone(), self.has_header, self.merging.unwrap_or(Merging::Nothing))
    }

    /// The [`Setup`] that the settings ask of an interface which has had a driver.
    pub fn wish(
        &self,
        settings: &Settings,
        mac: MacAddress,
        mtu: usize,
        guid: Option<Guid>,
    ) -> anyhow::Result<Setup> {
        // Another port carries on under the addresses of the first, as it does under its MAC.
        let present = self.setup();
        let kept = present.link_local.filter(|_| present.mac == Some(mac.octets()));
        self.wanted(
            settings,
            mac,
            mtu,
            kept.or(guid.map(link_local::of_port)).or(present.link_local),
        )
    }

    /// Applies the part of `wanted` that takes nothing from the present driver: new addresses, and
    /// a larger MTU.
    pub fn add_from(&mut self, wanted: &Setup) -> anyhow::Result<Change> {
        let mut both = self.setup();
        let is_new = |new: &&IpNet| both.addresses.iter().all(|old| old.addr() != new.addr());
        let added: Vec<_> = wanted.addresses.iter().filter(is_new).copied().collect();
        both.addresses.extend(added);
        both.mtu = both.mtu.max(wanted.mtu);
        self.change_to(both)
    }

    pub fn setup(&self) -> Setup {
        self.record.get()
    }

    pub fn interface(&self) -> HostInterface {
        self.interface
    }

    /// What the kernel takes in merged frames. `None` without offloads.
    pub fn merging(&self) -> Option<Merging> {
        self.merging
    }

    /// They start from what the interface shows now.
    pub fn controls(&self) -> Controls {
        Controls::new(Arc::downgrade(&self.file), self.record.clone())
    }

    fn wanted(
        &self,
        settings: &Settings,
        mac: MacAddress,
        mtu: usize,
        link_local: Option<Ipv6Addr>,
    ) -> anyhow::Result<Setup> {
        if !self.has_header && settings.no_offload != Some(true) {
            log::warn!(
                "{} was made with --no-offload, and cannot gain offloads while it is in use; stop \
                 the driver and start it again to get them",
                settings.name()
            );
        }
        Ok(Setup {
            interface: self.interface,
            mac: Some(mac.octets()),
            mtu: Some(mtu),
            is_mac_given: settings.mac.is_some(),
            is_mtu_given: settings.mtu.is_some(),
            megabits: self.record.with(|setup| setup.megabits),
            brought_up: true,
            addresses: settings.address.clone(),
            link_local: link_local.filter(|_| settings.link_local == Some(LinkLocal::Guid)),
            bridge: find_bridge(settings)?,
            persist: settings.persist == Some(true),
            offload: self.has_header && settings.no_offload != Some(true),
        })
    }

    /// Applies what differs from the present [`Setup`], so that what others have set stays. After
    /// a failure the interface is as it was.
    pub fn change_to(&mut self, wanted: Setup) -> anyhow::Result<Change> {
        let merging = (self.has_header && wanted.offload).then(offload::merging);
        let change = Change::make(&self.file, &self.record, wanted)?;
        self.merging = merging;
        Ok(change)
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

/// Checks the interface's name and the bridge. It needs no privilege, and changes nothing.
pub fn check_host(settings: &Settings) -> anyhow::Result<()> {
    check_name(settings)?;
    find_bridge(settings).map(drop)
}

pub fn check_name(settings: &Settings) -> anyhow::Result<()> {
    let name = &settings.name();
    let found = HostInterface::find(name).map_err(|error| {
        anyhow!(
            "cannot ask the kernel about its interfaces: {error}; allow this process netlink sockets"
        )
    })?;
    match found {
        Some(found) if found.kind != Kind::PersistentTap => Err(taken(name)),
        // The kernel would let a second driver add queues to it.
        Some(found) if found.tap_queues.is_some_and(|open| open > 0) => Err(taken(name)),
        Some(_) if settings.persist != Some(true) => bail!(
            "the interface name {name} is taken by a persistent TAP; add --persist to use it, \
             remove it with `ip link delete {name}`, or choose another name"
        ),
        _ => Ok(()),
    }
}

/// The bridge that the settings name.
pub fn find_bridge(settings: &Settings) -> anyhow::Result<Option<HostInterface>> {
    let Some(name) = &settings.bridge else { return Ok(None) };
    match HostInterface::find(name)? {
        Some(found) if matches!(found.kind, Kind::Bridge { .. }) => Ok(Some(found.interface)),
        Some(_) => bail!("{name} is not a bridge; give --bridge a Linux bridge"),
        None => bail!("there is no bridge {name}; create it with `ip link add {name} type bridge`"),
    }
}

/// What every operation on the TAP fails with after `ip link delete`.
pub fn deleted() -> anyhow::Error {
    anyhow!("the interface was deleted; start the driver again to get it back")
}

/// For an interface that stays while no driver reads it.
pub fn cut_carrier(tap: &impl AsFd) {
    // It fails only once the interface is deleted.
    let _ = ioctl::set_carrier(tap.as_fd(), false);
}

pub(super) fn taken(name: &InterfaceName) -> anyhow::Error {
    let other = if name.as_str() == "ipoib0" { "ipoib1" } else { "ipoib0" };
    anyhow!(
        "the interface name {name} is taken: such an interface already exists; choose another, \
         as in `ipoib up {other}`, or add --takeover if it is another ipoib's"
    )
}
