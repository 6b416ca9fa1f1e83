//! What a message's link contributes, and all that differs between a live link and a replay.

use smoltcp::time::Instant;

use super::client_id::ShortId;
use super::packet::Packet;
use super::transactions::{Transaction, Transactions};
use crate::wire::dhcp::Options;
use crate::wire::u32_at;
use crate::{Counters, Guid, MacAddress};

/// The link that a message crosses.
#[derive(Clone, Copy, Debug)]
pub struct Crossing {
    pub partition: u8,
    pub guid: Guid,
    pub now: Instant,
    /// A replay keeps xids, and all of its clients are on the side that the capture was made on.
    pub is_replay: bool,
}

impl Crossing {
    /// A request as it would be if it crossed unchanged.
    pub(super) fn unchanged(
        &self,
        packet: &Packet,
        options: &Options,
        sender: MacAddress,
    ) -> Transaction {
        Transaction {
            partition: self.partition,
            // A replay's clock stands still, so only its order says which request is over. With one
            // sender for all, the oldest goes first.
            sender: if self.is_replay { MacAddress::default() } else { sender },
            time: self.now,
            ethernet: packet.header.fields,
            infiniband: packet.header.fields,
            has_address: packet.header.has_address,
            is_answered: false,
            id_hash: options.client_id().map(MacAddress::for_dhcp_client),
            infiniband_id: ShortId::new(options.client_id().as_slice()),
            ethernet_id: None,
        }
    }

    /// The bits in which a client's xid differs on the fabric. A broadcast reply may hold nothing
    /// else to say whose it is, and cloned guests and boards draw equal ones. Those on other ports
    /// cannot be seen in time, so every client has a mask.
    pub(super) fn xid_mask(&self, mac: MacAddress) -> u32 {
        let client = ShortId::new(&[&self.guid.get().to_be_bytes(), &mac.octets()]);
        let hash = MacAddress::for_dhcp_client(client.bytes()).octets();
        if self.is_replay { 0 } else { u32_at(&hash, 2) }
    }

    /// Whether to learn from a message. A capture made on its sender may lack the checksums.
    pub(super) fn trusts(&self, packet: &Packet) -> bool {
        self.is_replay || packet.has_right_checksums()
    }

    pub(super) fn answered(
        &self,
        request: Option<&mut Transaction>,
        reply: &Packet,
    ) -> Option<Transaction> {
        let request = request?;
        request.is_answered |= self.trusts(reply);
        Some(*request)
    }

    pub(super) fn count_eviction(&self, evicted: Option<Transaction>, counters: &mut Counters) {
        let is_loss =
            |old: &Transaction| !self.is_replay && !old.is_answered && old.is_recent(self.now);
        let Some(Transaction { sender, .. }) = evicted.filter(is_loss) else { return };
        if counters.dhcp_requests_forgotten == 0 {
            log::warn!(
                "too many DHCP requests await an answer, so the oldest from {sender} is forgotten; if that sender floods, stop it, or else check the DHCP server"
            );
        }
        counters.dhcp_requests_forgotten += 1;
    }

    /// A replay knows that a request was forgotten too early only when its reply comes.
    pub(super) fn count_miss(&self, requests: &Transactions, counters: &mut Counters) {
        counters.dhcp_requests_forgotten += u64::from(self.is_replay && requests.has_overflowed());
    }
}
