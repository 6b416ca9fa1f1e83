//! One type for every adapter that a program on Linux can open by name.
#![allow(unsafe_code)]

use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::{fmt, str::FromStr};

use ipoib_netstack::adapter::{
    Adapter, AddressHandle, Completion, Event, MAD_LEN, Management, Path, PortInfo, QueueConfig,
    ReceiveRequest, Regions, SendRequest,
};
use ipoib_netstack::{Error, ErrorKind, Gid, Guid, Lid, PKey, Qpn};
use tempfile::TempDir;

use crate::memory::PoolMemory;
use crate::soft::{Place, Seat, SharedPort, is_plain_name};
#[cfg(feature = "testing")]
use crate::testing::TestPort;
#[cfg(feature = "verbs")]
use crate::verbs::VerbsPort;

/// Which port to open.
///
/// | Text | Meaning |
/// |---|---|
/// | `auto`, the default | The first active InfiniBand port; never the software fabric |
/// | `mlx5_0` | That adapter's first active InfiniBand port, or else its first InfiniBand port |
/// | `mlx5_0:2` | That port, active or not |
/// | `0x0002c903000b6521` | The port with that GUID, active or not; also as ibv_devinfo, sysfs or `ip link` print the GUID, the GID or the link address |
/// | `soft`, `soft:NAME` | A new port on the software fabric called `default`, or NAME |
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceName(Name);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
enum Name {
    #[default]
    FirstActive,
    Verbs {
        device: String,
        port: Option<u8>,
    },
    Guid {
        guid: Guid,
        /// As it was written. An adapter that is called so comes first.
        text: String,
    },
    Soft {
        fabric: String,
    },
    Private(PrivateFabric),
    #[cfg(feature = "testing")]
    Test(TestPort),
}

/// The fabric's directory, which is removed when the last clone is dropped.
#[derive(Clone, Debug)]
struct PrivateFabric(Arc<TempDir>);

impl PartialEq for PrivateFabric {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for PrivateFabric {}

const DEFAULT_FABRIC: &str = "default";

impl DeviceName {
    /// Makes a software fabric that only this name and its clones lead to, as a test wants. It is
    /// removed when they and their ports have been dropped.
    pub fn private_fabric() -> Result<Self, Error> {
        let mut builder = tempfile::Builder::new();
        builder.prefix("ipoib-fabric-");
        match builder.tempdir().or_else(|_| builder.tempdir_in("/dev/shm")) {
            Ok(directory) => Ok(Self(Name::Private(PrivateFabric(Arc::new(directory))))),
            Err(error) => Err(Error::new(
                ErrorKind::Other,
                format!("cannot create a directory for the software fabric: {error}"),
                "set TMPDIR to a directory that you can write",
            )
            .with_source(error)),
        }
    }

    /// Whether it names a software fabric.
    pub fn is_soft(&self) -> bool {
        !matches!(self.0, Name::FirstActive | Name::Verbs { .. } | Name::Guid { .. })
    }

    #[cfg(feature = "testing")]
    pub(crate) fn for_test(port: TestPort) -> Self {
        Self(Name::Test(port))
    }

    #[cfg(feature = "testing")]
    pub(crate) fn test_port(&self) -> Option<&TestPort> {
        match &self.0 {
            Name::Test(port) => Some(port),
            _ => None,
        }
    }

    /// Whether it leaves the choice among real ports to us.
    #[cfg(feature = "cli")]
    pub(crate) fn is_vague(&self) -> bool {
        match &self.0 {
            Name::FirstActive => true,
            #[cfg(feature = "verbs")]
            Name::Verbs { device, port: None } => crate::verbs::has_several_ports(device),
            #[cfg(feature = "verbs")]
            Name::Guid { guid, text } => {
                let whole = crate::verbs::find_guid(*guid).ok().filter(|(_, port)| port.is_none());
                crate::verbs::has_several_ports(whole.as_ref().map_or(text, |(name, _)| name))
            }
            _ => false,
        }
    }

    /// The GUID, if that is how the port is named.
    pub(crate) fn guid(&self) -> Option<Guid> {
        match self.0 {
            Name::Guid { guid, .. } => Some(guid),
            _ => None,
        }
    }

    /// For an adapter's name, its first InfiniBand port, whichever is active.
    pub(crate) fn pinned(&self) -> Self {
        match &self.0 {
            #[cfg(feature = "verbs")]
            Name::Verbs { device, port: None } => {
                let port = crate::verbs::first_infiniband_port(device);
                Self(Name::Verbs { device: device.clone(), port })
            }
            _ => self.clone(),
        }
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |remedy| {
            Error::new(ErrorKind::InvalidInput, format!("`{text}` is not a device name"), remedy)
        };
        if let Some(guid) = parse_guid(text) {
            return Ok(Self(Name::Guid { guid, text: text.into() }));
        }
        let (device, suffix) = match text.split_once(':') {
            Some((device, suffix)) => (device, Some(suffix)),
            None => (text, None),
        };
        Ok(Self(match (device, suffix) {
            ("auto", None) => Name::FirstActive,
            ("soft", None) => Name::Soft { fabric: DEFAULT_FABRIC.into() },
            ("soft", Some(fabric)) if is_plain_name(fabric) => Name::Soft { fabric: fabric.into() },
            ("soft", _) => {
                return Err(invalid(
                    "a fabric's name has up to 64 letters, digits, `-`, `_` and `.`",
                ));
            }
            _ if !is_plain_name(device) => {
                return Err(invalid(
                    "expected DEV[:PORT], such as mlx5_0:1, a port's GUID, or soft[:NAME]",
                ));
            }
            (_, Some(rest)) if rest.contains(':') => {
                return Err(invalid("expected DEV[:PORT], or a GUID such as 0002:c903:000b:6521"));
            }
            _ => {
                let port = suffix.map(|port| {
                    parse_port(port).ok_or_else(|| invalid("a port is a number from 1 to 255"))
                });
                Name::Verbs { device: device.into(), port: port.transpose()? }
            }
        }))
    }
}

/// A whole GUID, or what ends in one: a GID, or the 20 bytes of an IPoIB link address.
fn parse_guid(text: &str) -> Option<Guid> {
    let groups: Vec<_> = text.split(':').collect();
    let is_hex = |group: &&str| group.bytes().all(|digit| digit.is_ascii_hexdigit());
    let are = |digits| groups.iter().all(|group| group.len() == digits && is_hex(group));
    match groups.len() {
        1 if are(16) || text.len() == 18 && text.get(..2)?.eq_ignore_ascii_case("0x") => {
            text.parse().ok().filter(|_| is_plain_name(text))
        }
        4 if are(4) => text.parse().ok(),
        count @ (8 | 20) if are(2) => groups[count - 8..].join(":").parse().ok(),
        _ => {
            let gid = Gid::new(text.parse::<Ipv6Addr>().ok()?.octets());
            Some(gid.guid()).filter(|guid| guid.get() != 0 && !gid.is_multicast())
        }
    }
}

fn parse_port(text: &str) -> Option<u8> {
    text.parse().ok().filter(|&port| port != 0 && !text.starts_with('+'))
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Name::FirstActive => f.write_str("auto"),
            Name::Verbs { device, port: None } => f.write_str(device),
            Name::Verbs { device, port: Some(port) } => write!(f, "{device}:{port}"),
            Name::Guid { text, .. } => f.write_str(text),
            Name::Soft { fabric } if fabric == DEFAULT_FABRIC => f.write_str("soft"),
            Name::Soft { fabric } => write!(f, "soft:{fabric}"),
            Name::Private(_) => f.write_str("soft (private)"),
            #[cfg(feature = "testing")]
            Name::Test(port) => write!(f, "soft (test, LID {})", port.lid()),
        }
    }
}

/// How to open a [`Port`]. Start from the default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortOptions {
    /// The port's GUID, on the software fabric only.
    pub guid: Option<Guid>,
    /// Where the buffer pools live.
    pub pool_memory: PoolMemory,
}

impl PortOptions {
    /// Those of the port at this place in the order of preference. A software spare's GUID has its
    /// rank in the second byte, where it does not meet the GUIDs of nodes that are numbered in turn.
    pub(crate) fn for_rank(&self, rank: usize) -> Self {
        let guid = self.guid.map(|guid| Guid::new(guid.get() ^ (rank as u64) << 48));
        Self { guid, ..self.clone() }
    }
}

/// A port of a real adapter or of the software fabric, ready to be given to a link.
///
/// Its descriptor becomes readable when there is work, once the port has been armed.
pub struct Port {
    backend: Backend,
    /// Dropped last, since it may hold a private fabric's directory.
    name: DeviceName,
}

enum Backend {
    #[cfg(feature = "verbs")]
    Verbs(Box<VerbsPort>),
    Soft(Box<SharedPort>),
    /// The descriptor is never readable.
    #[cfg(feature = "testing")]
    Test(crate::soft::LocalPort, std::os::fd::OwnedFd),
}

/// Defines methods that pass their arguments on to whichever backend there is.
macro_rules! forward {
    ($(fn $name:ident(&mut self $(, $argument:ident: $type:ty)*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self $(, $argument: $type)*) $(-> $result)? {
            on_backend!(&mut self.backend, port => port.$name($($argument),*))
        }
    )*};
}

/// Evaluates one expression on whichever backend there is.
macro_rules! on_backend {
    ($backend:expr, $port:ident => $call:expr) => {
        match $backend {
            #[cfg(feature = "verbs")]
            Backend::Verbs($port) => $call,
            Backend::Soft($port) => $call,
            #[cfg(feature = "testing")]
            Backend::Test($port, _) => $call,
        }
    };
}

impl Port {
    /// Opens a port. A real one needs access to its `uverbs` and `umad` devices.
    pub fn open(name: &DeviceName, options: &PortOptions) -> Result<Self, Error> {
        Self::open_at(name, options, None)
    }

    /// On a software fabric, `seat` is that of another user whose port is to be shared.
    pub(crate) fn open_at(
        name: &DeviceName,
        options: &PortOptions,
        seat: Option<Seat>,
    ) -> Result<Self, Error> {
        let (guid, memory) = (options.guid, &options.pool_memory);
        let place = seat.map_or(Place::New(guid), Place::Beside);
        let port = match &name.0 {
            Name::Soft { fabric } => SharedPort::open(fabric, place, memory),
            Name::Private(fabric) => SharedPort::open_in(fabric.0.path(), "private", place, memory),
            _ if guid.is_some() => Err(Error::new(
                ErrorKind::InvalidInput,
                "a real port has a GUID of its own",
                "choose a GUID only with the device `soft`",
            )),
            #[cfg(feature = "testing")]
            Name::Test(port) => {
                let (adapter, descriptor) = port.open(memory)?;
                return Ok(Self {
                    name: name.clone(),
                    backend: Backend::Test(adapter, descriptor),
                });
            }
            real => return Self::open_verbs(real, memory),
        }?;
        Ok(Self { name: name.clone(), backend: Backend::Soft(Box::new(port)) })
    }

    /// The name that opens this very port, such as `mlx5_0:1` for `auto`.
    pub fn name(&self) -> &DeviceName {
        &self.name
    }

    /// `None` for a real port, which anyone can open beside us.
    #[cfg(feature = "cli")]
    pub(crate) fn seat(&self) -> Option<Seat> {
        self.on_shared_fabric().map(SharedPort::seat)
    }

    #[cfg(feature = "cli")]
    fn on_shared_fabric(&self) -> Option<&SharedPort> {
        match &self.backend {
            Backend::Soft(port) => Some(port),
            #[cfg(any(feature = "verbs", feature = "testing"))]
            _ => None,
        }
    }

    /// The mapping that holds the pools, once they are registered.
    #[cfg(feature = "cli")]
    pub(crate) fn memory(&self) -> Option<Arc<crate::memory::Mapping>> {
        match &self.backend {
            #[cfg(feature = "verbs")]
            Backend::Verbs(port) => port.memory(),
            _ => self.on_shared_fabric()?.memory(),
        }
    }

    /// What the software adapter has dropped or refused, by cause. A real port gives none.
    #[cfg(feature = "cli")]
    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        self.on_shared_fabric().iter().flat_map(|port| port.counters().drops()).collect()
    }

    /// A few words on each port of each real adapter.
    #[cfg_attr(not(feature = "cli"), expect(dead_code))]
    pub(crate) fn describe_all() -> Vec<String> {
        #[cfg(feature = "verbs")]
        return crate::verbs::describe_ports();
        #[cfg(not(feature = "verbs"))]
        Vec::new()
    }

    #[cfg(feature = "verbs")]
    fn open_verbs(name: &Name, memory: &PoolMemory) -> Result<Self, Error> {
        let port = match name {
            Name::Verbs { device, port } => VerbsPort::open(device, *port, memory)?,
            Name::Guid { text, .. } if crate::verbs::has_adapter(text) => {
                VerbsPort::open(text, None, memory)?
            }
            Name::Guid { guid, .. } => {
                let (device, port) = crate::verbs::find_guid(*guid)?;
                VerbsPort::open(&device, port, memory)?
            }
            _ => VerbsPort::first_active(memory)?,
        };
        let (device, number) = port.location();
        let name = DeviceName(Name::Verbs { device: device.into(), port: Some(number) });
        Ok(Self { name, backend: Backend::Verbs(Box::new(port)) })
    }

    #[cfg(not(feature = "verbs"))]
    fn open_verbs(_: &Name, _: &PoolMemory) -> Result<Self, Error> {
        Err(Error::new(
            ErrorKind::NotFound,
            "this build cannot drive an InfiniBand port",
            "rebuild with the `verbs` feature, or use the device `soft` for the software fabric",
        )
        .with_fault(ipoib_netstack::Fault::BuiltWithoutVerbs))
    }
}

impl fmt::Debug for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Port({})", self.name)
    }
}

// SAFETY: every call goes unchanged to one backend, which gives the same guarantees.
unsafe impl Adapter for Port {
    forward! {
        fn register(&mut self, send_bytes: usize, receive_bytes: usize, sends: u32, receives: u32)
            -> Result<Regions, Error>;
        fn port(&mut self) -> Result<PortInfo, Error>;
        fn pkey(&mut self, index: u16) -> Result<PKey, Error>;
        fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error>;
        fn stop_queue(&mut self, queue: Qpn);
        fn restart_queue(&mut self, queue: Qpn) -> Result<(), Error>;
        fn close_queue(&mut self, queue: Qpn);
        fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error>;
        fn destroy_address(&mut self, address: AddressHandle);
        fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error>;
        fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid);
        fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error>;
        fn poll_event(&mut self) -> Option<Event>;
        fn arm(&mut self);
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        // SAFETY: the caller's promise is passed on.
        unsafe { on_backend!(&mut self.backend, port => port.post_send(requests)) }
    }

    unsafe fn post_send_inline(&mut self, request: &SendRequest) -> bool {
        // SAFETY: the caller's promise is passed on.
        unsafe { on_backend!(&mut self.backend, port => port.post_send_inline(request)) }
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        // SAFETY: the caller's promise is passed on.
        unsafe { on_backend!(&mut self.backend, port => port.post_receive(requests)) }
    }
}

impl Management for Port {
    forward! {
        fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]);
        fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool;
    }
}

impl AsFd for Port {
    fn as_fd(&self) -> BorrowedFd<'_> {
        match &self.backend {
            #[cfg(feature = "verbs")]
            Backend::Verbs(port) => port.as_fd(),
            Backend::Soft(port) => port.as_fd(),
            #[cfg(feature = "testing")]
            Backend::Test(_, descriptor) => descriptor.as_fd(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_read_back_as_they_print() {
        for text in ["auto", "mlx5_0", "ibp3s0f1:2", "soft", "soft:lab-1"] {
            let name: DeviceName = text.parse().unwrap();
            assert_eq!(name.to_string(), text);
            assert_eq!(name.is_soft(), text.starts_with("soft"));
        }
        for text in
            ["", ":1", "a:", "a:0", "a:+1", "a:256", "a:1:1", "soft:", "soft:..", "soft:a/b"]
        {
            assert!(text.parse::<DeviceName>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_guid_is_read_as_each_tool_prints_it_and_other_names_are_not_taken_for_one() {
        for text in [
            "0x0002c903000b6521",
            "0X0002C903000B6521",
            "0002c903000b6521",
            "0002:c903:000b:6521",
            "00:02:c9:03:00:0b:65:21",
            "fe80:0000:0000:0000:0002:c903:000b:6521",
            "fe80::2:c903:b:6521",
            "80:00:02:08:fe:80:00:00:00:00:00:00:00:02:c9:03:00:0b:65:21",
        ] {
            let name: DeviceName = text.parse().unwrap();
            assert_eq!(name.guid(), Some(Guid::new(0x0002_c903_000b_6521)), "{text}");
            assert_eq!(name.to_string(), text);
        }
        for text in ["face", "0x1", "beef:1", "0002c903000b6521:1", "0x0000000000000000"] {
            assert_eq!(text.parse::<DeviceName>().unwrap().guid(), None, "{text}");
        }
        for text in
            ["0002:c903:000b", "00:02:c9:03:00:0b", "fe80::", "ff12:401b::1", "é0000000000000000"]
        {
            assert!(text.parse::<DeviceName>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_missing_adapter_is_an_error_that_names_the_software_fabric() {
        let error =
            Port::open(&"no_such_hca".parse().unwrap(), &PortOptions::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert_eq!(error.fault().is_some(), cfg!(not(feature = "verbs")));
        assert!(error.remedy().contains("the device `soft`"), "{error}");
    }
}
