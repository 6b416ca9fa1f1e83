//! One type for every adapter that a program on Linux can open by name.
#![allow(unsafe_code)]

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
use crate::soft::{SharedPort, is_plain_name};
#[cfg(feature = "verbs")]
use crate::verbs::VerbsPort;

/// Which port to open.
///
/// | Text | Meaning |
/// |---|---|
/// | `auto`, the default | The first active InfiniBand port; never the software fabric |
/// | `mlx5_0` | That adapter's first active InfiniBand port, or else its first InfiniBand port |
/// | `mlx5_0:2` | That port, active or not |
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
    Soft {
        fabric: String,
    },
    Private(PrivateFabric),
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
            )),
        }
    }

    /// Whether it names a software fabric.
    pub fn is_soft(&self) -> bool {
        matches!(self.0, Name::Soft { .. } | Name::Private(_))
    }
}

impl FromStr for DeviceName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |remedy| {
            Error::new(ErrorKind::InvalidInput, format!("`{text}` is not a device name"), remedy)
        };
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
                return Err(invalid("expected DEV[:PORT], such as mlx5_0:1, or soft[:NAME]"));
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

fn parse_port(text: &str) -> Option<u8> {
    text.parse().ok().filter(|&port| port != 0 && !text.starts_with('+'))
}

impl fmt::Display for DeviceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Name::FirstActive => f.write_str("auto"),
            Name::Verbs { device, port: None } => f.write_str(device),
            Name::Verbs { device, port: Some(port) } => write!(f, "{device}:{port}"),
            Name::Soft { fabric } if fabric == DEFAULT_FABRIC => f.write_str("soft"),
            Name::Soft { fabric } => write!(f, "soft:{fabric}"),
            Name::Private(_) => f.write_str("soft (private)"),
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
        }
    };
}

impl Port {
    /// Opens a port. A real one needs access to its `uverbs` and `umad` devices.
    pub fn open(name: &DeviceName, options: &PortOptions) -> Result<Self, Error> {
        let (guid, memory) = (options.guid, &options.pool_memory);
        let port = match &name.0 {
            Name::Soft { fabric } => SharedPort::open(fabric, guid, memory),
            Name::Private(fabric) => SharedPort::open_in(fabric.0.path(), "private", guid, memory),
            _ if guid.is_some() => Err(Error::new(
                ErrorKind::InvalidInput,
                "a real port has a GUID of its own",
                "choose a GUID only with the device `soft`",
            )),
            real => return Self::open_verbs(real, memory),
        }?;
        Ok(Self { name: name.clone(), backend: Backend::Soft(Box::new(port)) })
    }

    /// The name that opens this very port, such as `mlx5_0:1` for `auto`.
    pub fn name(&self) -> &DeviceName {
        &self.name
    }

    /// What the software adapter has dropped or refused, by cause. A real port gives none.
    #[cfg(feature = "cli")]
    pub(crate) fn counters(&self) -> Vec<(&'static str, u64)> {
        match &self.backend {
            #[cfg(feature = "verbs")]
            Backend::Verbs(_) => Vec::new(),
            Backend::Soft(port) => port.counters().drops().collect(),
        }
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
        ))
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
        on_backend!(&self.backend, port => port.as_fd())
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
    fn a_missing_adapter_is_an_error_that_names_the_software_fabric() {
        let error =
            Port::open(&"no_such_hca".parse().unwrap(), &PortOptions::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::NotFound);
        assert!(error.remedy().contains("the device `soft`"), "{error}");
    }
}
