//! An adapter on a [`Fabric`](super::Fabric).
#![allow(unsafe_code)]

use ipoib_netstack::adapter::{
    Adapter, AddressHandle, Buffer, Completion, Event, MAD_LEN, Management, Path, PortInfo,
    QueueConfig, ReceiveRequest, Regions, SendRequest,
};
use ipoib_netstack::{Gid, Lid, PKey, Qpn};
use smoltcp::time::Duration;

use super::config::PortId;
use super::subnet::{Client, Fabric, Subnet};
use crate::Error;
use crate::soft::hca::forward::forward_to_hca;
use crate::soft::hca::{Attributes, Hca, is_ordinary, next_qpn};

/// An adapter on a [`Fabric`]. It reads sends and fills receives only in its `poll`, and reads
/// posted requests only there or when it is asked for an answer.
///
/// Dropping it is like a process exiting: the port stays, with its memberships.
#[derive(Debug)]
pub struct LocalPort {
    pub(super) fabric: Fabric,
    pub(super) id: PortId,
}

impl LocalPort {
    /// Its name in the fabric's controls. The name stays valid after the adapter is dropped.
    pub fn id(&self) -> PortId {
        self.id
    }

    fn with_hca<T>(&self, action: impl FnOnce(&mut Hca, &Attributes) -> T) -> T {
        let mut subnet = self.fabric.lock();
        let (hca, port) = subnet.adapter(self.id);
        action(hca, port)
    }

    fn post(&self, post: impl FnOnce(&mut Hca) -> usize) -> usize {
        let mut subnet = self.fabric.lock();
        let now = subnet.age;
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
    port.last_qpn = next_qpn(port.last_qpn, is_free);
    port.last_qpn
}

// SAFETY: the regions are disjoint parts of a mapping that is released only in `drop`. The device
// is this thread inside a call, where it touches only posted buffers, after checking their range.
unsafe impl Adapter for LocalPort {
    forward_to_hca!();

    fn open_queue(&mut self, config: &QueueConfig) -> Result<Qpn, Error> {
        let mut subnet = self.fabric.lock();
        let number = unused_qpn(&mut subnet, self.id, config.qpn_hint);
        let (hca, port) = subnet.adapter(self.id);
        hca.open_queue(port, number, config)
    }

    fn stop_queue(&mut self, queue: Qpn) {
        let mut subnet = self.fabric.lock();
        let client = subnet.client(self.id);
        client.hca.stop_queue(queue);
        // All queues' sends complete in one order here, so none may hold up the flush.
        client.sends_due.iter_mut().for_each(|due| *due = Duration::ZERO);
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        self.post(|hca| hca.post_send(requests))
    }

    unsafe fn post_send_inline(&mut self, request: &SendRequest) -> bool {
        self.post(|hca| hca.post_send_inline(request).into()) == 1
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        self.fabric.lock().client(self.id).hca.post_receive(requests)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize, Error> {
        let mut subnet = self.fabric.lock();
        subnet.run_adapter(self.id);
        subnet.client(self.id).hca.poll(completions)
    }
}

impl Management for LocalPort {
    fn send_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN]) {
        self.fabric.lock().send_mad(self.id, to, mad);
    }

    unsafe fn post_mad(&mut self, to: Lid, mad: &[u8; MAD_LEN], buffer: Buffer) {
        let mut subnet = self.fabric.lock();
        let Client { hca, requests, .. } = subnet.client(self.id);
        if !hca.read_mad(&buffer).is_some_and(|named| std::ptr::eq(named, mad)) {
            hca.counters.protection_errors += 1;
        } else if !hca.is_gone() {
            requests.push_back((to, buffer, *mad));
        }
    }

    fn pending_mads(&mut self) -> usize {
        self.fabric.lock().client(self.id).requests.len()
    }

    fn receive_mad(&mut self, mad: &mut [u8; MAD_LEN]) -> bool {
        let mut subnet = self.fabric.lock();
        subnet.read_requests(self.id);
        let answer = subnet.client(self.id).answers.pop_front();
        answer.map(|answer| *mad = answer.emit()).is_some()
    }
}

impl Drop for LocalPort {
    fn drop(&mut self) {
        let mut subnet = self.fabric.lock();
        subnet.unplug(self.id);
        subnet.client(self.id).hca.release();
    }
}
