//! Posting sends, and reading them later, as a device does.

use ipoib_netstack::Lid;
use ipoib_netstack::adapter::{Buffer, Completion, MAD_LEN, PortState, SendRequest, WorkError};
use ipoib_netstack::internal::wire::datagram::{Envelope, Grh};

use super::tables::{PostedSend, QueueIndex, QueueState};
use super::{Attributes, Hca, Origin};
use crate::soft::counters::Counters;
use crate::soft::faults::Faults;

/// What a send carries under the fault `stale_reads`, as if the CPU's cache were never flushed.
static STALE: [u8; 1 << 16] = [0x6b; 1 << 16];
/// A Q_Key with this bit stands for the queue pair's own.
const CONTROLLED_QKEY: u32 = 1 << 31;

/// Where an adapter's packets go.
pub trait Wire {
    /// Whether a packet for `destination` must wait. To keep their order, the answer then stays
    /// true for that destination until the end of the [`Hca::transmit`] call.
    fn must_wait(&mut self, destination: Lid) -> bool;

    /// Carries a packet, or counts why not.
    fn carry(&mut self, envelope: &Envelope, payload: &[u8], counters: &mut Counters);
}

impl Hca {
    #[inline]
    pub fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        requests.iter().take_while(|request| self.accept_send(request, false)).count()
    }

    pub fn post_send_inline(&mut self, request: &SendRequest) -> bool {
        let Some(queue) = self.queues.find(request.queue) else { return false };
        if self.faults.no_inline || request.buffer.len > self.queues[queue].config.max_inline {
            return false;
        }
        // The CPU makes this copy, so the device's faults do not touch it.
        let memory = self.memory.as_ref();
        let payload =
            memory.and_then(|memory| memory.readable(&request.buffer, &Faults::default()));
        let Some(payload) = payload.map(<[u8]>::to_vec) else { return false };
        let accepted = self.accept_send(request, true);
        if accepted {
            self.inline_payloads.insert(request.id, payload);
            self.counters.inline_sends += 1;
        }
        accepted
    }

    #[inline(always)]
    fn accept_send(&mut self, request: &SendRequest, is_inline: bool) -> bool {
        let queue = self.queues.find(request.queue);
        let is_full = |index| self.queues[index].outstanding >= self.queues[index].depth;
        if self.send_credits == 0 || queue.is_some_and(is_full) {
            return false;
        }
        if let Some(queue) = queue {
            self.queues[queue].outstanding += 1;
        }
        self.send_credits -= 1;
        self.sends.push_back(PostedSend { request: *request, queue, is_inline, has_left: false });
        true
    }

    /// A pending request to the subnet administrator, if `buffer` names one in the send region.
    /// Faults spare it, as they spare those that a kernel copies from `umad`.
    pub fn read_mad(&self, buffer: &Buffer) -> Option<&[u8; MAD_LEN]> {
        self.memory.as_ref()?.readable(buffer, &Faults::default())?.try_into().ok()
    }

    /// Whether any send has yet to complete.
    #[inline]
    pub fn has_sends(&self) -> bool {
        !self.sends.is_empty()
    }

    /// Reads and sends the oldest `limit` posted sends. Those that must wait are overtaken on the
    /// wire by sends to other destinations, but all complete in order.
    #[inline]
    pub fn transmit(&mut self, port: &Attributes, limit: usize, wire: &mut impl Wire) {
        let mut waiting = 0;
        for _ in 0..limit.min(self.sends.len()) {
            let outcome = self.send_one(waiting, port, wire);
            let PostedSend { request, queue, is_inline, has_left } = &mut self.sends[waiting];
            let (id, queue, is_inline) = (request.id, *queue, *is_inline);
            let completion = match outcome {
                Ok(true) if waiting == 0 => Completion::Sent(id),
                Ok(left) => {
                    *has_left = left;
                    waiting += 1;
                    continue;
                }
                // Failing now would stop the queue and flush the earlier sends that still wait.
                Err(_) if waiting > 0 => return,
                Err(failure) => Completion::Failed(id, self.fail_send(queue, failure)),
            };
            if is_inline {
                self.inline_payloads.remove(&id);
            }
            self.sends.pop_front();
            self.complete(completion, Origin::Send(queue));
        }
    }

    /// Returns whether the send has left.
    #[inline(always)]
    fn send_one(
        &mut self,
        position: usize,
        port: &Attributes,
        wire: &mut impl Wire,
    ) -> Result<bool, Failure> {
        let PostedSend { request, queue, is_inline, has_left } = &self.sends[position];
        if *has_left {
            return Ok(true);
        }
        let queue = &self.queues[queue.ok_or(Failure::NoQueue)?];
        if queue.state != QueueState::Ready {
            return Err(Failure::Flushed);
        }
        if let Some(error) = self.faults.fail_next_send {
            return Err(Failure::Once(error));
        }
        let path = self.addresses.get(request.address).ok_or(Failure::NoAddress)?;
        if wire.must_wait(path.lid) {
            return Ok(false);
        }
        let payload = if *is_inline {
            self.inline_payloads.get(&request.id).map(Vec::as_slice)
        } else {
            self.memory.as_ref().and_then(|memory| memory.readable(&request.buffer, &self.faults))
        };
        let mut payload = payload.ok_or(Failure::Unreachable)?;
        if payload.len() > port.info.mtu.bytes() {
            return Err(Failure::TooLong);
        }
        if self.faults.no_read && !is_inline {
            return Err(Failure::Unreadable);
        }
        if self.faults.stale_reads && !is_inline {
            payload = &STALE[..payload.len()];
        }
        if port.info.state != PortState::Active {
            self.counters.drop_port_down += 1;
            return Ok(true);
        }
        let is_controlled = request.remote_qkey.get() & CONTROLLED_QKEY != 0;
        let envelope = Envelope {
            source_lid: port.info.lid,
            source_qpn: queue.number,
            destination_lid: path.lid,
            destination_qpn: request.remote_qpn,
            service_level: path.service_level,
            pkey: port.pkey(queue.config.pkey_index),
            qkey: if is_controlled { queue.config.qkey } else { request.remote_qkey },
            grh: path.is_global.then_some(Grh { source: port.info.gid, route: path.route }),
        };
        self.counters.tx_packets += 1;
        wire.carry(&envelope, payload, &mut self.counters);
        Ok(true)
    }

    #[cold]
    fn fail_send(&mut self, queue: Option<QueueIndex>, failure: Failure) -> WorkError {
        if let Some(queue) = queue
            && self.queues[queue].state == QueueState::Ready
        {
            self.queues[queue].state = QueueState::SendStopped;
        }
        let counters = &mut self.counters;
        let (counter, error) = match failure {
            Failure::NoQueue => (&mut counters.contract_violations, WorkError::Operation),
            Failure::Flushed => (&mut counters.flushed, WorkError::Flushed),
            Failure::NoAddress => (&mut counters.ah_destroyed_early, WorkError::Operation),
            Failure::Unreachable => (&mut counters.protection_errors, WorkError::Protection),
            Failure::TooLong => (&mut counters.length_errors, WorkError::Length),
            Failure::Unreadable => (&mut counters.injected_errors, WorkError::Protection),
            Failure::Once(error) => {
                self.faults.fail_next_send = None;
                (&mut counters.injected_errors, error)
            }
        };
        *counter += 1;
        error
    }
}

#[derive(Clone, Copy)]
enum Failure {
    NoQueue,
    Flushed,
    NoAddress,
    Unreachable,
    TooLong,
    Unreadable,
    Once(WorkError),
}
