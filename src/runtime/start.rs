//! Opens a runtime's ports, and settles which GUID the interface is known by.

use std::os::fd::OwnedFd;

use ipoib_netstack::adapter::Adapter;
use ipoib_netstack::internal::{LinkExt, port_mac};
use ipoib_netstack::{Config, Error, ErrorKind, Guid, PKey};
use rustix::event::epoll;

use super::member::{Member, no_descriptor};
use super::wishes::Wishes;
use super::{Clock, Runtime};
use crate::port::{DeviceName, Port, PortOptions};
use crate::soft::Seat;

/// Which ports to open.
#[derive(Default)]
pub(crate) struct Plan {
    /// In order of preference, and at least one.
    pub(crate) ports: Vec<Choice>,
    /// The rank of the port to begin on, if it opens.
    pub(crate) active: usize,
    /// The GUID that the MAC and the DHCP identities derive from. By default, the first port's.
    pub(crate) identity: Option<Guid>,
    /// Whether a predecessor is on duty, and has its pools.
    pub(crate) is_beside: bool,
}

pub(crate) struct Choice {
    pub(crate) named: DeviceName,
    /// What to open for that name.
    pub(crate) device: DeviceName,
    /// The predecessor's, on a software fabric.
    pub(crate) seat: Option<Seat>,
}

impl Plan {
    pub(crate) fn new(names: &[DeviceName]) -> Self {
        let choose = |named: &DeviceName| {
            let device = if names.len() > 1 { named.pinned() } else { named.clone() };
            Choice { named: named.clone(), device, seat: None }
        };
        Self { ports: names.iter().map(choose).collect(), ..Self::default() }
    }
}

/// Why a runtime, or one of its ports, did not open.
#[derive(Debug)]
pub(crate) enum Unopened {
    /// The port is not there, or has no GUID. That may change.
    Absent(Error),
    Refused(Error),
}

impl Unopened {
    fn of_port(error: Error) -> Self {
        match error.kind() {
            ErrorKind::NotFound | ErrorKind::NotReady | ErrorKind::AdapterGone => {
                Self::Absent(error)
            }
            _ => Self::Refused(error),
        }
    }

    pub(crate) fn into_error(self) -> Error {
        let (Self::Absent(error) | Self::Refused(error)) = self;
        error
    }
}

impl Runtime {
    /// Opens the port and registers the pools. A `config.seed` of 0 is replaced by a random one.
    pub fn open(device: &DeviceName, options: PortOptions, config: Config) -> Result<Self, Error> {
        Self::open_all(std::slice::from_ref(device), options, config)
    }

    /// As [`Runtime::open`], for one or more ports in order of preference.
    pub fn open_all(
        devices: &[DeviceName],
        options: PortOptions,
        config: Config,
    ) -> Result<Self, Error> {
        Self::follow(Plan::new(devices), &options, config).map_err(Unopened::into_error)
    }

    /// As [`Runtime::open`], for a port that was opened with `options`.
    pub fn on_port(port: Port, options: PortOptions, config: Config) -> Result<Self, Error> {
        let clock = Clock::of(port.name());
        let (wishes, epoll) = prepare(config, &clock)?;
        let mut member = Member::new(0, port.name().clone(), options);
        member.take(port, &wishes, &epoll, clock.now())?;
        Ok(Self::assemble(member, Vec::new(), wishes, epoll, clock))
    }

    /// Ports that are absent are opened when they appear, as long as one is there now and the
    /// first one's GUID is known.
    pub(crate) fn follow(
        plan: Plan,
        options: &PortOptions,
        config: Config,
    ) -> Result<Self, Unopened> {
        let clock = Clock::of(&plan.ports[0].device);
        let (mut wishes, epoll) = prepare(config, &clock).map_err(Unopened::Refused)?;
        (wishes.identity, wishes.stands_by) = (plan.identity, plan.is_beside);
        let has_spares = plan.ports.len() > 1;
        let mut members: Vec<Member> = Vec::new();
        let mut first_absence = None;
        for (rank, Choice { named, device, seat }) in plan.ports.into_iter().enumerate() {
            let alone = options.for_rank(rank);
            let pool_memory = alone.pool_memory.clone().beside_others();
            let beside = PortOptions { pool_memory, ..alone.clone() };
            // The first to open finds out whether a stranger has the pool file.
            let is_first = !plan.is_beside && members.iter().all(|it| it.link.is_none());
            let opened = open_port(&device, if is_first { &alone } else { &beside }, seat);
            if has_spares && wishes.identity.is_none() {
                wishes.identity = Some(identity_of(&named, &opened)?);
            }
            let pkey = wishes.config.pkey.unwrap_or(PKey::DEFAULT);
            wishes.config.mac = wishes.config.mac.or(wishes.identity.map(|it| port_mac(it, pkey)));

            let later = if has_spares || plan.is_beside { beside } else { alone };
            let mut member = Member::new(rank, named, later);
            match opened {
                Ok((port, _)) => check_distinct(&port, &members)
                    .and_then(|()| member.take(port, &wishes, &epoll, clock.now()))
                    .map_err(Unopened::Refused)?,
                Err(Unopened::Absent(error)) => {
                    first_absence.get_or_insert(error.clone());
                    member.close(error, &epoll, clock.now());
                }
                Err(refused) => return Err(refused),
            }
            members.push(member);
        }
        let open = members.iter().filter(|member| member.link.is_some()).map(|member| member.rank);
        match open.min_by_key(|&rank| (rank != plan.active, rank)) {
            Some(rank) => Ok(Self::assemble(members.remove(rank), members, wishes, epoll, clock)),
            None => Err(Unopened::Absent(first_absence.expect("a plan has a port"))),
        }
    }

    fn assemble(
        active: Member,
        spares: Vec<Member>,
        wishes: Wishes,
        epoll: OwnedFd,
        clock: Clock,
    ) -> Self {
        let watch = Default::default();
        let mut runtime =
            Self { active, spares, watch, wishes, bequest: None, reopens: 0, clock, epoll };
        let on_duty = usize::from(!runtime.wishes.stands_by);
        runtime.links_mut().skip(on_duty).for_each(|link| link.stand_by());
        runtime
    }
}

fn prepare(mut config: Config, clock: &Clock) -> Result<(Wishes, OwnedFd), Error> {
    if config.seed == 0 {
        config.seed = clock.seed();
    }
    let epoll = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(no_descriptor)?;
    Ok((Wishes { config, ..Wishes::default() }, epoll))
}

fn open_port(
    device: &DeviceName,
    options: &PortOptions,
    seat: Option<Seat>,
) -> Result<(Port, Guid), Unopened> {
    let sort = if device.is_soft() { Unopened::Refused } else { Unopened::of_port };
    let mut port = Port::open_at(device, options, seat).map_err(sort)?;
    let guid = port.port().map_err(sort)?.gid.guid();
    Ok((port, guid))
}

/// The first port's GUID, which must be the same whether or not its adapter is there.
fn identity_of(
    named: &DeviceName,
    opened: &Result<(Port, Guid), Unopened>,
) -> Result<Guid, Unopened> {
    match (opened, named.guid()) {
        (Ok((port, guid)), Some(given)) if given != *guid => Err(Unopened::Refused(Error::new(
            ErrorKind::InvalidInput,
            format!("{named} is the GUID of an adapter, not of its port"),
            format!("beside a spare, name {} as {guid}", port.name()),
        ))),
        (&Ok((_, guid)), _) | (Err(_), Some(guid)) => Ok(guid),
        (Err(Unopened::Absent(error)), None) => Err(Unopened::Absent(
            Error::new(
                error.kind(),
                error.cause().to_owned(),
                format!(
                    "the MAC derives from the first port's GUID, so name that port by its GUID to \
                 start on a spare without it; otherwise {}",
                    error.remedy()
                ),
            )
            .with_source(error.clone()),
        )),
        (Err(Unopened::Refused(error)), None) => Err(Unopened::Refused(error.clone())),
    }
}

fn check_distinct(port: &Port, earlier: &[Member]) -> Result<(), Error> {
    let name = port.name();
    if name.is_soft() || earlier.iter().all(|member| member.device != *name) {
        return Ok(());
    }
    Err(Error::new(
        ErrorKind::InvalidInput,
        format!("the port {name} is named twice"),
        "name another port as the spare, in the form DEV:PORT or by its GUID",
    ))
}
