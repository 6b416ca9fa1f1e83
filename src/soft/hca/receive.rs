//! Checking an arriving packet, and writing it to a posted receive.

use ipoib_netstack::Qpn;
use ipoib_netstack::adapter::{
    Buffer, Completion, Event, PortState, ReceiveRequest, Received, WorkError,
};
use ipoib_netstack::internal::wire::datagram::{Envelope, GRH_LEN};

use super::tables::{QueueIndex, QueueState};
use super::{Attributes, Hca, Origin, pkeys_match};

/// Fills the GRH's place in a packet that has none. It looks like multicast, to catch a driver
/// that ignores `has_grh`.
const NOT_A_GRH: [u8; GRH_LEN] = [0xff; GRH_LEN];

impl Hca {
    #[inline]
    pub fn post_receive(&mut self, requests: &[ReceiveRequest]) -> usize {
        let count = requests.len().min(self.receive_credits);
        self.receive_credits -= count;
        self.receives.extend_from_slice(&requests[..count]);
        count
    }

    /// Takes a packet of `len` bytes, which `copy` writes to a slice of that length. Returns false,
    /// having done nothing, if the packet is wanted and must wait for a posted receive.
    #[inline(always)]
    pub fn deliver(
        &mut self,
        port: &Attributes,
        envelope: &Envelope,
        len: usize,
        copy: impl Fn(&mut [u8]),
    ) -> bool {
        if port.info.state != PortState::Active {
            self.counters.drop_port_down += 1;
        } else if len > port.info.mtu.bytes() {
            self.counters.drop_too_big += 1;
        } else if envelope.destination_lid.is_multicast() {
            return self.deliver_to_group(port, envelope, len, &copy);
        } else if envelope.grh.is_some_and(|grh| grh.route.gid != port.info.gid) {
            self.counters.drop_bad_dgid += 1;
        } else if let Some(queue) = self.queues.find(envelope.destination_qpn) {
            return self.deliver_to_queue(queue, port, envelope, len, &copy);
        } else {
            self.counters.drop_no_qp += 1;
        }
        true
    }

    #[inline(never)]
    fn deliver_to_group(
        &mut self,
        port: &Attributes,
        envelope: &Envelope,
        len: usize,
        copy: &impl Fn(&mut [u8]),
    ) -> bool {
        let Some(grh) = envelope.grh.filter(|_| envelope.destination_qpn == Qpn::MULTICAST) else {
            self.counters.drop_bad_mcast += 1;
            return true;
        };
        let Some(members) = self.groups.get(&grh.route.gid).map(Vec::len) else {
            self.counters.drop_not_attached += 1;
            return true;
        };
        if self.receives.is_empty() && !self.faults.overruns {
            return false;
        }
        for member in 0..members {
            let (queue, lid) = self.groups[&grh.route.gid][member];
            if lid != envelope.destination_lid {
                self.counters.drop_wrong_mlid += 1;
            } else if !self.deliver_to_queue(queue, port, envelope, len, copy) {
                self.counters.drop_no_recv += 1;
            }
        }
        true
    }

    #[inline(always)]
    fn deliver_to_queue(
        &mut self,
        index: QueueIndex,
        port: &Attributes,
        envelope: &Envelope,
        len: usize,
        copy: &impl Fn(&mut [u8]),
    ) -> bool {
        let queue = &self.queues[index];
        let number = queue.number;
        if queue.state == QueueState::Stopped {
            self.counters.drop_no_qp += 1;
        } else if !pkeys_match(port.pkey(queue.config.pkey_index), envelope.pkey) {
            self.counters.pkey_violations += 1;
        } else if queue.config.qkey != envelope.qkey {
            self.counters.qkey_violations += 1;
        } else {
            let Some(ReceiveRequest { id, buffer, .. }) = self.receives.pop() else {
                self.counters.drop_no_recv += u64::from(self.faults.overruns);
                return self.faults.overruns;
            };
            let completion = match self.write(&buffer, envelope, len, copy) {
                Ok(()) => {
                    let Envelope { source_lid, source_qpn, grh, .. } = envelope;
                    let len = (GRH_LEN + len) as u32;
                    let received =
                        Received::new(number, len, *source_lid, *source_qpn, grh.is_some());
                    Completion::Received(id, received)
                }
                Err(error) => {
                    self.queues[index].state = QueueState::Stopped;
                    self.raise(Event::QueueFailed(number));
                    Completion::Failed(id, error)
                }
            };
            self.complete(completion, Origin::Receive);
        }
        true
    }

    #[inline(always)]
    fn write(
        &mut self,
        buffer: &Buffer,
        envelope: &Envelope,
        len: usize,
        copy: &impl Fn(&mut [u8]),
    ) -> Result<(), WorkError> {
        if self.faults.no_write || self.faults.fail_next_receive.is_some() {
            self.counters.injected_errors += 1;
            return Err(self.faults.fail_next_receive.take().unwrap_or(WorkError::Protection));
        }
        let memory = self.memory.as_mut();
        let Some(bytes) = memory.and_then(|memory| memory.writable(buffer, &self.faults)) else {
            self.counters.protection_errors += 1;
            return Err(WorkError::Protection);
        };
        let Some(bytes) = bytes.get_mut(..GRH_LEN + len) else {
            self.counters.length_errors += 1;
            return Err(WorkError::Length);
        };
        if !self.faults.lost_writes {
            let (header, payload) = bytes.split_at_mut(GRH_LEN);
            match &envelope.grh {
                Some(grh) => header.copy_from_slice(&grh.emit(len)),
                None => header.copy_from_slice(&NOT_A_GRH),
            }
            copy(payload);
        }
        Ok(())
    }
}
