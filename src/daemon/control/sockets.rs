//! The sockets on which a driver listens. They pass from one process to the next, so that no caller
//! finds them closed.

use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::Receiver;

use super::mailbox::Mailbox;
use super::{endpoint, metrics};
use crate::daemon::handover::{Descriptor, Descriptors};
use crate::daemon::host::HostInterface;
use crate::daemon::process::threads::{Doorbell, spawn};

/// How long clients that are being answered may hold up a handover.
const RETIREMENT_LIMIT: Duration = Duration::from_millis(500);

pub struct Sockets {
    status: Option<OwnedFd>,
    control: Option<OwnedFd>,
    /// With the address that was asked for, whose port may be 0.
    metrics: Option<(SocketAddr, OwnedFd)>,
    retirement: Doorbell,
}

/// The threads that answer `ipoib status` and requests for the metrics.
pub struct Servers {
    sockets: Arc<Sockets>,
    /// It disconnects when the last of them has ended.
    running: Receiver<()>,
}

impl Sockets {
    /// `address` and `is_patient` are for [`metrics::listen`].
    pub fn open(
        interface: HostInterface,
        address: Option<SocketAddr>,
        is_patient: bool,
    ) -> anyhow::Result<Self> {
        let metrics = listen_for_metrics(address, is_patient)?;
        let warn = |error: &_| log::warn!("`ipoib status` will not work: {error:#}");
        let (status, control) = endpoint::publish(interface).inspect_err(warn).ok().unzip();
        Ok(Self { status, control, metrics, retirement: Doorbell::new()? })
    }

    /// The predecessor's, whose metrics were asked for at `theirs`.
    pub fn inherit(
        descriptors: &mut Descriptors,
        theirs: Option<SocketAddr>,
        address: Option<SocketAddr>,
        is_patient: bool,
    ) -> anyhow::Result<Self> {
        let kept = descriptors.take(Descriptor::Metrics).filter(|_| theirs == address);
        let metrics = match address.zip(kept) {
            None => listen_for_metrics(address, is_patient)?,
            kept => kept,
        };
        let [status, control] =
            [Descriptor::Status, Descriptor::Control].map(|it| descriptors.take(it));
        Ok(Self { status, control, metrics, retirement: Doorbell::new()? })
    }

    pub fn control(&self) -> Option<BorrowedFd<'_>> {
        self.control.as_ref().map(AsFd::as_fd)
    }

    pub fn metrics_setting(&self) -> Option<SocketAddr> {
        self.metrics.as_ref().map(|&(address, _)| address)
    }

    pub fn descriptors(&self) -> impl Iterator<Item = (Descriptor, BorrowedFd<'_>)> {
        let all = [
            (Descriptor::Status, self.status.as_ref()),
            (Descriptor::Control, self.control.as_ref()),
            (Descriptor::Metrics, self.metrics.as_ref().map(|(_, listener)| listener)),
        ];
        all.into_iter().filter_map(|(name, socket)| Some((name, socket?.as_fd())))
    }

    pub fn serve(self: &Arc<Self>, mailbox: &'static Mailbox) -> Servers {
        let (alive, running) = crossbeam_channel::bounded(0);
        if self.status.is_some() {
            let (sockets, alive) = (self.clone(), alive.clone());
            spawn("status", "`ipoib status` will not work", move || {
                sockets
                    .status
                    .iter()
                    .for_each(|it| endpoint::serve(it, &sockets.retirement, mailbox));
                drop(alive);
            });
        }
        if self.metrics.is_some() {
            let sockets = self.clone();
            spawn("metrics", "no metrics are served", move || {
                let serve = |(_, it): &_| metrics::serve(it, &sockets.retirement, mailbox);
                sockets.metrics.iter().for_each(serve);
                drop(alive);
            });
        }
        Servers { sockets: self.clone(), running }
    }
}

impl Servers {
    /// Leaves new clients to the successor, and waits briefly for the present ones to be answered.
    pub fn retire(self) {
        self.sockets.retirement.ring();
        let _ = self.running.recv_timeout(RETIREMENT_LIMIT);
    }
}

fn listen_for_metrics(
    address: Option<SocketAddr>,
    is_patient: bool,
) -> anyhow::Result<Option<(SocketAddr, OwnedFd)>> {
    address.map(|address| Ok((address, metrics::listen(address, is_patient)?.into()))).transpose()
}
