//! An adapter on a [`Fabric`].
#![allow(unsafe_code)]

use ipoib_netstack::adapter::{
    Adapter, AddressHandle, Completion, Event, MAD_LEN, Management, Path, PortInfo, QueueConfig,
    ReceiveRequest, Regions, SendRequest,
};
use ipoib_netstack::{Gid, Lid, PKey, Qpn};

use super::subnet::Subnet;
use super::{Fabric, PortId};
use crate::Error;
use crate::soft::hca::{Hca, is_ordinary, next_qpn};

/// An adapter on a [`Fabric`]. It reads sends and fills receives only inside its own `poll`.
///
/// Dropping it is like a process exiting: the port stays, with its memberships.
#[derive(Debug)]
pub struct LocalPort {
    pub(super) fabric: Fabric,
    pub(super) id: PortId,
}

impl LocalPort {
    /// Its name in the fabric's controls, which stays good after it is moved or dropped.
    pub fn id(&self) -> PortId {
        self.id
    }

    fn with_hca<T>(&self, action: impl FnOnce(&mut Hca) -> T) -> T {
        action(&mut self.fabric.subnet().client(self.id).hca)
    }

    fn post(&self, post: impl FnOnce(&mut Hca) -> usize) -> usize {
        let mut subnet = self.fabric.subnet();
        let now = subnet.now;
        let client = subnet.client(self.id);
        let count = post(&mut client.hca);
        client.sends_due.extend(std::iter::repeat_n(now + client.send_delay, count));
        count
    }
}

fn unused_qpn(subnet: &mut Subnet, id: PortId, hint: Qpn) -> Qpn {
    let Subnet { ports, clients, .. } = subnet;
    let port = &mut ports[clients[id.0].port];
    let is_free = |number| port.adapters.iter().all(|id| !clients[id.0].hca.has_queue(number));
    if port.config.honours_qpn_hints && is_ordinary(hint) {
        // Doubling steps leave a run of taken numbers quickly, and end by trying every number.
        let mut number = hint;
        for step in (0..20).map(|shift| 1 << shift).chain(std::iter::repeat(1)) {
            if is_ordinary(number) && is_free(number) {
                return number;
            }
            number = Qpn::new(number.get() + step);
        }
    }
    let mut number = next_qpn(port.last_qpn);
    while !is_free(number) {
        number = next_qpn(number);
    }
    port.last_qpn = number;
    number
}

// SAFETY: the regions are disjoint parts of a mapping that is released only in `drop`. The device
// is this thread inside `poll`, where it touches only posted buffers, after checking their range.
unsafe impl Adapter for LocalPort {
    fn register(
        &mut self,
        send_bytes: usize,
        receive_bytes: usize,
        sends: u32,
        receives: u32,
    ) -> Result<Regions, Error> {
        self.with_hca(|hca| hca.register(send_bytes, receive_bytes, sends, receives))
    }

    fn port(&mut self) -> Result<PortInfo, Error> {
        let mut subnet = self.fabric.subnet();
        let (hca, port) = subnet.adapter(self.id);
        hca.port(port)
    }

    fn pkey(&mut self, index: u16) -> Result<PKey, Error> {
        let mut subnet = self.fabric.subnet();
        let (hca, port) = subnet.adapter(self.id);
        hca.pkey(port, index)
    }

    fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error> {
        let mut subnet = self.fabric.subnet();
        let number = unused_qpn(&mut subnet, self.id, config.qpn_hint);
        let (hca, port) = subnet.adapter(self.id);
        hca.open_queue(port, number, config)
    }

    fn restart_queue(&mut self, queue: Qpn) -> Result<(), Error> {
        self.with_hca(|hca| hca.restart_queue(queue))
    }

    fn close_queue(&mut self, queue: Qpn) {
        self.with_hca(|hca| hca.close_queue(queue));
    }

    fn create_address(&mut self, path: &Path) -> Result<AddressHandle, Error> {
        self.with_hca(|hca| hca.create_address(path))
    }

    fn destroy_address(&mut self, address: AddressHandle) {
        self.with_hca(|hca| hca.destroy_address(address));
    }

    fn attach(&mut self, queue: Qpn, group: Gid, lid: Lid) -> Result<(), Error> {
        self.with_hca(|hca| hca.attach(queue, group, lid))
    }

    fn detach(&mut self, queue: Qpn, group: Gid, lid: Lid) {
        self.with_hca(|hca| hca.detach(queue, group, lid));
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        self.post(|hca| hca.post_send(requests))
    }

    unsafe fn post_send_inline(&mut self, request: &SendRequest) -> bool {
        self.post(|hca| hca.post_send_inline(request).into()) == 1
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        self.with_hca(|hca| hca.post_receive(requests))
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        let mut subnet = self.fabric.subnet();
        subnet.run_adapter(self.id);
        subnet.client(self.id).hca.poll(completions)
    }

    fn poll_event(&mut self) -> Option<Event> {
        self.with_hca(Hca::poll_event)
    }
}

impl Management for LocalPort {
    fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]) {
        self.fabric.subnet().send_mad(self.id, to, mad);
    }

    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        let answer = self.fabric.subnet().client(self.id).answers.pop_front();
        answer.map(|answer| *mad = answer).is_some()
    }
}

impl Drop for LocalPort {
    fn drop(&mut self) {
        let mut subnet = self.fabric.subnet();
        subnet.unplug(self.id);
        subnet.client(self.id).hca.release();
    }
}
