//! A datagram queue pair and its states, and address handles.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::{io, mem, ptr, sync::Arc};

use ffi::ibv_qp_attr_mask as Mask;
use ffi::ibv_qp_state::{
    IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS, IBV_QPS_SQE,
};
use ibverbs_sys as ffi;
use ipoib_netstack::adapter::{Path, QueueConfig};
use ipoib_netstack::{Gid, Lid, Qpn};

use super::device::{Device, Owned, check};
use super::errors;
use super::shared::Shared;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Ready,
    /// A send failed. It still receives.
    SendStopped,
    Stopped,
}

pub(super) struct QueuePair {
    raw: *mut ffi::ibv_qp,
    /// The last state that it was put in. The adapter may have left it.
    state: ffi::ibv_qp_state::Type,
    port: u8,
    config: QueueConfig,
    groups: BTreeSet<(Gid, Lid)>,
    shared: Arc<Shared>,
}

// SAFETY: libibverbs objects may be used from any thread.
unsafe impl Send for QueuePair {}

impl QueuePair {
    /// Creates one in the reset state.
    pub(super) fn new(shared: Arc<Shared>, port: u8, mut config: QueueConfig) -> io::Result<Self> {
        let has_own_receives = u32::from(shared.receive_queue().is_none());
        let mut init = ffi::ibv_qp_init_attr {
            send_cq: shared.completion_queue(),
            recv_cq: shared.completion_queue(),
            srq: shared.receive_queue().unwrap_or(ptr::null_mut()),
            cap: ffi::ibv_qp_cap {
                max_send_wr: config.send_depth,
                max_send_sge: 1,
                max_recv_wr: has_own_receives * shared.receive_depth,
                max_recv_sge: has_own_receives,
                max_inline_data: config.max_inline,
            },
            qp_type: ffi::ibv_qp_type::IBV_QPT_UD,
            ..Default::default()
        };
        // SAFETY: `shared` keeps the domain and both queues live for as long as this value.
        let raw = unsafe { ffi::ibv_create_qp(shared.device.domain(), &mut init) };
        if raw.is_null() {
            return Err(io::Error::last_os_error());
        }
        // hfi1 and qib grant none without failing, and would then ignore the inline flag.
        config.max_inline = config.max_inline.min(init.cap.max_inline_data);
        Ok(Self { raw, state: IBV_QPS_RESET, port, config, groups: BTreeSet::new(), shared })
    }

    pub(super) fn raw(&self) -> *mut ffi::ibv_qp {
        self.raw
    }

    pub(super) fn number(&self) -> Qpn {
        // SAFETY: the queue pair is live.
        Qpn::new(unsafe { (*self.raw).qp_num })
    }

    pub(super) fn config(&self) -> &QueueConfig {
        &self.config
    }

    pub(super) fn health(&self) -> io::Result<Health> {
        let (mut attributes, mut init) = Default::default();
        let mask = Mask::IBV_QP_STATE.0 as c_int;
        // SAFETY: the queue pair is live.
        check(unsafe { ffi::ibv_query_qp(self.raw, &mut attributes, mask, &mut init) })?;
        Ok(match attributes.qp_state {
            IBV_QPS_RTS => Health::Ready,
            IBV_QPS_SQE => Health::SendStopped,
            _ => Health::Stopped,
        })
    }

    /// From reset to ready.
    pub(super) fn start(&mut self) -> io::Result<()> {
        while !self.is_started() {
            self.advance()?;
        }
        Ok(())
    }

    /// Whether it has been taken from reset to ready, whatever has happened to it since.
    pub(super) fn is_started(&self) -> bool {
        self.state == IBV_QPS_RTS
    }

    /// One of the three commands of [`Self::start`].
    pub(super) fn advance(&mut self) -> io::Result<()> {
        match self.state {
            IBV_QPS_INIT => self.enter(IBV_QPS_RTR, Mask(0)),
            IBV_QPS_RTR => self.enter(IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN),
            _ => self.enter(
                IBV_QPS_INIT,
                Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY,
            ),
        }
    }

    /// From [`Health::SendStopped`] to ready.
    pub(super) fn resume(&mut self) -> io::Result<()> {
        self.enter(IBV_QPS_RTS, Mask(0))
    }

    /// Makes the adapter flush all that the queue pair holds.
    pub(super) fn stop(&mut self) -> io::Result<()> {
        self.enter(IBV_QPS_ERR, Mask(0))
    }

    /// Discards its work, and those of its completions that have not been polled.
    pub(super) fn reset(&mut self) -> io::Result<()> {
        self.enter(IBV_QPS_RESET, Mask(0))
    }

    fn enter(&mut self, state: ffi::ibv_qp_state::Type, mask: Mask) -> io::Result<()> {
        let mut attributes = ffi::ibv_qp_attr {
            qp_state: state,
            pkey_index: self.config.pkey_index,
            port_num: self.port,
            qkey: self.config.qkey.get(),
            ..Default::default()
        };
        let mask = (mask | Mask::IBV_QP_STATE).0 as c_int;
        // SAFETY: the queue pair is live.
        check(unsafe { ffi::ibv_modify_qp(self.raw, &mut attributes, mask) })?;
        self.state = state;
        Ok(())
    }

    pub(super) fn attach(&mut self, group: Gid, lid: Lid) -> io::Result<()> {
        let gid = ffi::ibv_gid { raw: group.octets() };
        // SAFETY: the queue pair is live.
        check(unsafe { ffi::ibv_attach_mcast(self.raw, &gid, lid.get()) })?;
        self.groups.insert((group, lid));
        Ok(())
    }

    pub(super) fn detach(&mut self, group: Gid, lid: Lid) {
        let gid = ffi::ibv_gid { raw: group.octets() };
        // SAFETY: the queue pair is live.
        if unsafe { ffi::ibv_detach_mcast(self.raw, &gid, lid.get()) } == 0 {
            self.groups.remove(&(group, lid));
        }
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        for (group, lid) in mem::take(&mut self.groups) {
            self.detach(group, lid);
        }
        // While the kernel removes an adapter, a detach fails and this then answers EBUSY. The
        // kernel destroys the queue pair itself, and keeps the pools' pages until it has.
        // SAFETY: the queue pair is live, and is not used again.
        if let Err(error) = check(unsafe { ffi::ibv_destroy_qp(self.raw) })
            && !self.shared.device.port(self.port).is_err_and(|error| errors::means_gone(&error))
        {
            log::error!(
                "cannot destroy queue pair {}, so its pools leak: {error}; see `dmesg`, and \
                 restart the process to free them",
                self.number()
            );
            let _ = self.reset();
            mem::forget(Arc::clone(&self.shared));
        }
    }
}

pub(super) struct Address {
    handle: Owned<ffi::ibv_ah>,
    _device: Arc<Device>,
}

impl Address {
    pub(super) fn new(device: Arc<Device>, port: u8, path: &Path) -> io::Result<Self> {
        let mut attributes = ffi::ibv_ah_attr {
            dlid: path.lid.get(),
            sl: path.service_level,
            static_rate: path.rate.code(),
            port_num: port,
            ..Default::default()
        };
        if path.is_global {
            attributes.is_global = 1;
            attributes.grh = ffi::ibv_global_route {
                dgid: ffi::ibv_gid { raw: path.route.gid.octets() },
                flow_label: path.route.flow_label,
                sgid_index: 0,
                hop_limit: path.route.hop_limit,
                traffic_class: path.route.traffic_class,
            };
        }
        // SAFETY: `device` keeps the domain live for as long as the handle.
        let handle = unsafe {
            Owned::new(ffi::ibv_create_ah(device.domain(), &mut attributes), ffi::ibv_destroy_ah)
        }?;
        Ok(Self { handle, _device: device })
    }

    pub(super) fn raw(&self) -> *mut ffi::ibv_ah {
        self.handle.raw()
    }
}
