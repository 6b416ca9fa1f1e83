//! The vhost-user protocol, on a thread for each socket, so that a slow VM holds up nothing else.
//!
//! The link's thread has the card while it runs. Any change takes it back, and makes a new one.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use crossbeam_channel::Sender;
use rustix::net::{RecvFlags, recv};
use vhost::VhostUserMemoryRegionBase;
use vhost::vhost_user::message::*;
use vhost::vhost_user::{
    BackendReqHandler, Error, GpuBackend, Result, VhostUserBackendReqHandlerMut,
};

use super::card::{Card, FEATURES, Queue};
use super::memory::{Memory, Place};
use super::ring::Layout;
use super::socket::Socket;
use crate::daemon::process::threads::Doorbell;

const PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();
/// For descriptors or memory to become free.
const PAUSE: Duration = Duration::from_secs(1);

/// Puts a card or none in the place of what a socket had. That comes back.
pub struct Swap {
    pub number: usize,
    pub card: Option<Box<Card>>,
    pub answer: Sender<Option<Box<Card>>>,
}

/// A session's way to the link's thread.
#[derive(Clone)]
pub struct Slot {
    pub number: usize,
    pub swaps: Sender<Swap>,
    pub bell: Arc<Doorbell>,
}

impl Slot {
    fn swap(&self, card: Option<Box<Card>>) -> Option<Box<Card>> {
        let (answer, answers) = crossbeam_channel::bounded(1);
        self.swaps.send(Swap { number: self.number, card, answer }).ok()?;
        self.bell.ring();
        answers.recv().ok()?
    }
}

/// Serves one VM after another, until the socket is closed.
pub fn serve(socket: &Socket, slot: &Slot) {
    loop {
        let connection = match socket.accept() {
            Ok(connection) => connection,
            Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
            Err(error) => {
                let path = socket.path.display();
                log::warn!(
                    "cannot accept a guest at {path}: {error}; raise the limit of open files"
                );
                std::thread::sleep(PAUSE);
                continue;
            }
        };
        let session = Arc::new(Mutex::new(Session::new(slot.clone())));
        match converse(&connection, session.clone()) {
            Error::Disconnected | Error::SocketBroken(_) => _ = socket.hang_up(),
            Error::ReqHandlerError(cause) => socket.fail(cause),
            error => socket.fail(format_args!("it has broken the vhost-user protocol ({error})")),
        }
        session.lock().unwrap_or_else(PoisonError::into_inner).stop();
    }
}

fn converse(mut connection: &UnixStream, session: Arc<Mutex<Session>>) -> Error {
    let mut handler = match connection.try_clone() {
        Ok(copy) => BackendReqHandler::from_stream(copy, session),
        Err(error) => return Error::ReqHandlerError(error),
    };
    loop {
        let mut header = [[0; 4]; 2];
        // A failure shows again in the read.
        let _ = recv(connection, header.as_flattened_mut(), RecvFlags::PEEK);
        let [request, flags] = header.map(u32::from_ne_bytes);
        match handler.handle_request() {
            Ok(()) => {}
            // QEMU enables the rings before it sets the features, which the crate refuses.
            // So they count as enabled from the start.
            Err(Error::InactiveFeature(_))
                if flags & VhostUserHeaderFlag::NEED_REPLY.bits() == 0 => {}
            Err(Error::InactiveFeature(_)) => {
                let success = [request, 1 | VhostUserHeaderFlag::REPLY.bits(), 8, 0, 0];
                let _ = connection.write_all(success.map(u32::to_ne_bytes).as_flattened());
            }
            Err(error) => return error,
        }
    }
}

struct Session {
    slot: Slot,
    features: u64,
    memory: Option<Arc<Memory>>,
    queues: [Queue; 2],
    positions: [u16; 2],
    disabled: [bool; 2],
    is_running: bool,
}

fn refusal(cause: &'static str) -> Error {
    Error::ReqHandlerError(io::Error::other(cause))
}

fn ring(index: impl Into<u32>) -> Result<usize> {
    let index = index.into() as usize;
    if index < 2 { Ok(index) } else { Err(refusal("it has more than one pair of queues")) }
}

impl Session {
    fn new(slot: Slot) -> Self {
        let (features, memory, queues, positions, disabled) = Default::default();
        Self { slot, features, memory, queues, positions, disabled, is_running: false }
    }

    fn stop(&mut self) {
        if std::mem::take(&mut self.is_running)
            && let Some(card) = self.slot.swap(None)
        {
            self.positions = card.positions();
        }
    }

    fn change(&mut self, change: impl FnOnce(&mut Self)) -> Result<()> {
        self.stop();
        change(self);
        let is_ready =
            self.queues.iter().all(|it| it.kick.is_some()) && self.disabled == [false; 2];
        if let Some(memory) = self.memory.clone().filter(|_| is_ready) {
            let card = Card::new(memory, self.features, self.queues.clone());
            self.slot.swap(Some(card.map_err(|breach| refusal(breach.0))?.into()));
            self.is_running = true;
        }
        Ok(())
    }
}

/// The requests that belong to features which are not offered.
macro_rules! refuse {
    ($($name:ident($($argument:ty),*) -> $result:ty;)*) => {$(
        fn $name(&mut self $(, _: $argument)*) -> Result<$result> {
            Err(Error::InvalidMessage)
        }
    )*};
}

impl VhostUserBackendReqHandlerMut for Session {
    fn set_owner(&mut self) -> Result<()> {
        Ok(())
    }

    fn reset_owner(&mut self) -> Result<()> {
        self.change(|it| it.queues = Default::default())
    }

    fn get_features(&mut self) -> Result<u64> {
        Ok(FEATURES | PROTOCOL_FEATURES)
    }

    fn set_features(&mut self, features: u64) -> Result<()> {
        self.change(|it| it.features = features & (FEATURES | PROTOCOL_FEATURES))
    }

    fn get_protocol_features(&mut self) -> Result<VhostUserProtocolFeatures> {
        Ok(VhostUserProtocolFeatures::empty())
    }

    fn set_protocol_features(&mut self, _: u64) -> Result<()> {
        Ok(())
    }

    fn set_mem_table(
        &mut self,
        regions: &[VhostUserMemoryRegion],
        files: Vec<File>,
        _: Option<bool>,
    ) -> Result<Option<Vec<VhostUserMemoryRegionBase>>> {
        let places = regions.iter().map(|it| Place {
            in_guest: it.guest_phys_addr,
            in_process: it.user_addr,
            in_file: it.mmap_offset,
            len: it.memory_size,
        });
        let memory = Memory::map(places.zip(files)).map_err(Error::ReqHandlerError)?;
        self.change(|it| it.memory = Some(memory.into())).map(|()| None)
    }

    fn set_vring_num(&mut self, index: u32, size: u32) -> Result<()> {
        let index = ring(index)?;
        self.change(|it| it.queues[index].layout.size = size.try_into().unwrap_or(0))
    }

    fn set_vring_addr(
        &mut self,
        index: u32,
        _: VhostUserVringAddrFlags,
        descriptors: u64,
        used: u64,
        available: u64,
        _: u64,
    ) -> Result<()> {
        let index = ring(index)?;
        let layout = Layout { descriptors, available, used, ..self.queues[index].layout };
        self.change(|it| it.queues[index].layout = layout)
    }

    fn set_vring_base(&mut self, index: u32, base: u32) -> Result<()> {
        self.positions[ring(index)?] = base as u16;
        Ok(())
    }

    fn get_vring_base(&mut self, index: u32) -> Result<VhostUserVringState> {
        let place = ring(index)?;
        self.change(|it| it.queues[place].kick = None)?;
        Ok(VhostUserVringState::new(index, self.positions[place].into()))
    }

    fn set_vring_kick(&mut self, index: u8, kick: Option<File>) -> Result<()> {
        let (index, kick) = (ring(index)?, kick.ok_or_else(|| refusal("it gives no kicks"))?);
        self.change(|it| it.queues[index].kick = Some(kick.into()))
    }

    fn set_vring_call(&mut self, index: u8, call: Option<File>) -> Result<()> {
        let index = ring(index)?;
        let unblocked = call.iter().try_for_each(|call| rustix::io::ioctl_fionbio(call, true));
        unblocked.map_err(|error| Error::ReqHandlerError(error.into()))?;
        self.change(|it| it.queues[index].call = call.map(Arc::new))
    }

    fn set_vring_err(&mut self, _: u8, _: Option<File>) -> Result<()> {
        Ok(())
    }

    fn set_vring_enable(&mut self, index: u32, is_enabled: bool) -> Result<()> {
        let index = ring(index)?;
        self.change(|it| it.disabled[index] = !is_enabled)
    }

    refuse! {
        reset_device() -> ();
        get_queue_num() -> u64;
        get_config(u32, u32, VhostUserConfigFlags) -> Vec<u8>;
        set_config(u32, &[u8], VhostUserConfigFlags) -> ();
        set_gpu_socket(GpuBackend) -> ();
        get_shared_object(VhostUserSharedMsg) -> File;
        get_inflight_fd(&VhostUserInflight) -> (VhostUserInflight, File);
        set_inflight_fd(&VhostUserInflight, File) -> ();
        get_max_mem_slots() -> u64;
        add_mem_region(&VhostUserSingleMemoryRegion, File, Option<bool>) -> Option<VhostUserMemoryRegionBase>;
        remove_mem_region(&VhostUserSingleMemoryRegion) -> ();
        set_device_state_fd(VhostTransferStateDirection, VhostTransferStatePhase, File) -> Option<File>;
        check_device_state() -> ();
        get_shmem_config() -> VhostUserShMemConfig;
        set_log_base(&VhostUserLog, File) -> ();
    }
}
