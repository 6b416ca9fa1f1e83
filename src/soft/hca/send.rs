//! Posting sends, and reading them later, as a device does.

use ipoib_netstack::Lid;
use ipoib_netstack::adapter::{
    Buffer, Completion, MAD_LEN, PortState, SendRequest, WorkError, WorkId,
};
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

    /// Carries further packets with the last one's envelope for as long as none must wait or is
    /// lost, and returns how many. It only saves work, so a wire may take none.
    fn carry_more<'a>(&mut self, _: &Envelope, _: impl FnMut() -> Option<&'a [u8]>) -> usize {
        0
    }
}

impl Hca {
    #[inline]
    pub fn post_send(&mut self, requests: &[SendRequest]) -> usize {
        let mut taken = 0;
        for run in requests.chunk_by(|one, other| one.queue == other.queue) {
            let count = self.accept_sends(run, false);
            taken += count;
            if count < run.len() {
                break;
            }
        }
        taken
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
        let accepted = self.accept_sends(&[*request], true) == 1;
        if accepted {
            self.inline_payloads.insert(request.id, payload);
            self.counters.inline_sends += 1;
        }
        accepted
    }

    /// For one or more requests to the same queue. Returns how many there was room for.
    #[inline(always)]
    fn accept_sends(&mut self, run: &[SendRequest], is_inline: bool) -> usize {
        let (queue, mut count) = (self.queues.find(run[0].queue), run.len().min(self.send_credits));
        if let Some(queue) = queue.map(|index| &mut self.queues[index]) {
            count = count.min(queue.depth.saturating_sub(queue.outstanding) as usize);
            queue.outstanding += count as u32;
        }
        self.send_credits -= count;
        let posted = |&request| PostedSend { request, queue, is_inline, has_left: false };
        self.sends.extend(run[..count].iter().map(posted));
        count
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
        let (mut waiting, mut left) = (0, limit.min(self.sends.len()));
        while left > 0 {
            let outcome = self.send_from(waiting, if waiting == 0 { left } else { 1 }, port, wire);
            left -= outcome.unwrap_or(1).max(1);
            let PostedSend { queue, has_left, .. } = &mut self.sends[waiting];
            match outcome {
                Ok(count @ 1..) if waiting == 0 => self.complete_sends(count, Completion::Sent),
                Ok(count) => {
                    *has_left = count > 0;
                    waiting += 1;
                }
                // Failing now would stop the queue and flush the earlier sends that still wait.
                Err(_) if waiting > 0 => return,
                Err(failure) => {
                    let queue = *queue;
                    let error = self.fail_send(queue, failure);
                    self.complete_sends(1, |id| Completion::Failed(id, error));
                }
            }
        }
    }

    #[inline(always)]
    fn complete_sends(&mut self, count: usize, completion: impl Fn(WorkId) -> Completion) {
        for _ in 0..count {
            let Some(PostedSend { request, queue, is_inline, .. }) = self.sends.pop_front() else {
                return;
            };
            if is_inline {
                self.inline_payloads.remove(&request.id);
            }
            self.complete(completion(request.id), Origin::Send(queue));
        }
    }

    /// Returns how many have left: the send at `position`, and up to `most` in all if those behind
    /// it differ only in their buffers.
    #[inline(always)]
    fn send_from(
        &mut self,
        position: usize,
        most: usize,
        port: &Attributes,
        wire: &mut impl Wire,
    ) -> Result<usize, Failure> {
        let first = &self.sends[position];
        let PostedSend { request, queue, is_inline, has_left } = first;
        if *has_left {
            return Ok(1);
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
            return Ok(0);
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
            return Ok(1);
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
        wire.carry(&envelope, payload, &mut self.counters);
        let mut count = 1;
        if let Some(memory) = self.memory.as_ref().filter(|_| most > 1 && !self.faults.stale_reads)
            && !is_inline
        {
            let mut behind = self.sends.range(position + 1..position + most);
            count += wire.carry_more(
                &envelope,
                #[inline(always)]
                || {
                    let next = behind.next()?;
                    if !next.is_like(first) {
                        return None;
                    }
                    let payload = memory.readable(&next.request.buffer, &self.faults)?;
                    (payload.len() <= port.info.mtu.bytes()).then_some(payload)
                },
            );
        }
        self.counters.tx_packets += count as u64;
        Ok(count)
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
