//! Joins the packets of connected-mode messages (RFC 4755), in bounded memory.

use ipoib_netstack::internal::REASSEMBLED_MTU;
use ipoib_netstack::{DropReason, Lid, Qpn};

use super::frame::Bare;
use super::infiniband::{PSN_MASK, Packet, Part};
use super::skip::Skip;

/// How many connections may be in the middle of a message at once.
pub const MAX_UNFINISHED: usize = 128;
const MAX_MESSAGE_LEN: usize = REASSEMBLED_MTU.bytes();

/// The sender's LID, and the receiver's LID and queue pair.
type Connection = (Lid, Lid, Qpn);

struct Unfinished {
    connection: Connection,
    next_sequence: u32,
    packets: u64,
    bytes: Vec<u8>,
    /// Set once the message is known to be of no use. Its bytes are then not kept.
    refusal: Option<Skip>,
}

/// A whole message.
#[derive(Debug, PartialEq, Eq)]
pub struct Message<'a> {
    pub payload: &'a [u8],
    /// How many records it came from.
    pub packets: u64,
}

#[derive(Default)]
pub struct Reassembly {
    /// Oldest first.
    unfinished: Vec<Unfinished>,
    spare_buffers: Vec<Vec<u8>>,
    has_overflowed: bool,
}

impl Reassembly {
    /// Takes a packet, and returns the message that it completes. Every packet is counted exactly
    /// once: in a message's `packets`, or in a call of `skip`.
    pub fn push<'a>(
        &'a mut self,
        packet: &Packet<'a>,
        mut skip: impl FnMut(Skip, u64),
    ) -> Option<Message<'a>> {
        if matches!(packet.part, Part::Datagram | Part::Only) {
            return Some(Message { payload: packet.payload, packets: 1 });
        }
        let envelope = &packet.envelope;
        let connection = (envelope.source_lid, envelope.destination_lid, envelope.destination_qpn);
        let mut index = self.unfinished.iter().position(|other| other.connection == connection);
        if packet.part == Part::First {
            if let Some(index) = index.or((self.unfinished.len() == MAX_UNFINISHED).then_some(0)) {
                self.has_overflowed |= self.unfinished[index].connection != connection;
                self.abandon(index, &mut skip);
            }
            index = Some(self.begin(connection, packet));
        }
        // A gap does not end the message, because the sender will go back and fill it.
        let is_next = |&index: &usize| self.unfinished[index].next_sequence == packet.sequence;
        let Some(index) = index.filter(is_next) else {
            skip(Skip::IncompleteMessage, 1);
            return None;
        };
        let message = &mut self.unfinished[index];
        message.append(packet);
        if packet.part != Part::Last {
            return None;
        }
        if message.refusal.is_some() {
            self.abandon(index, &mut skip);
            return None;
        }
        let Unfinished { bytes, packets, .. } = self.unfinished.remove(index);
        self.spare_buffers.push(bytes);
        self.spare_buffers.last().map(|payload| Message { payload, packets })
    }

    /// At the end of the capture, counts the packets of unfinished messages as skipped.
    pub fn finish(&mut self, mut skip: impl FnMut(Skip, u64)) {
        while !self.unfinished.is_empty() {
            self.abandon(0, &mut skip);
        }
    }

    /// Whether a message was given up to make room for another connection's.
    pub fn has_overflowed(&self) -> bool {
        self.has_overflowed
    }

    fn begin(&mut self, connection: Connection, first: &Packet<'_>) -> usize {
        let bytes = self.spare_buffers.pop();
        let mut bytes = bytes.unwrap_or_else(|| Vec::with_capacity(MAX_MESSAGE_LEN));
        bytes.clear();
        let is_ipoib =
            Bare::encapsulated(first.payload).is_ok_and(|bare| bare.is_plausible_ipoib());
        self.unfinished.push(Unfinished {
            connection,
            next_sequence: first.sequence,
            packets: 0,
            bytes,
            refusal: (!is_ipoib).then_some(Skip::NOT_IP),
        });
        self.unfinished.len() - 1
    }

    fn abandon(&mut self, index: usize, skip: &mut impl FnMut(Skip, u64)) {
        let message = self.unfinished.remove(index);
        skip(message.refusal.unwrap_or(Skip::IncompleteMessage), message.packets);
        self.spare_buffers.push(message.bytes);
    }
}

impl Unfinished {
    fn append(&mut self, packet: &Packet<'_>) {
        self.packets += 1;
        self.next_sequence = (packet.sequence + 1) & PSN_MASK;
        if self.bytes.len() + packet.payload.len() > MAX_MESSAGE_LEN {
            self.refusal.get_or_insert(DropReason::TooBig.into());
        }
        if self.refusal.is_none() {
            self.bytes.extend_from_slice(packet.payload);
        }
    }
}
