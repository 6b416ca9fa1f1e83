//! A datagram on its way to being a frame.

use crate::adapter::{Adapter, Received};
use crate::dma::engine::PACKET;
use crate::dma::pool::{Receiving, Slot};
use crate::link::ids::PartitionId;
use crate::link::parts::Parts;
use crate::wire::datagram::Grh;
use crate::wire::ethernet::EthernetHeader;

pub struct Arrival<'a> {
    pub slot: &'a Slot<Receiving>,
    pub received: Received,
    pub grh: Option<Grh>,
    pub partition: PartitionId,
    pub header: EthernetHeader,
    /// Of the packet at [`PACKET`].
    pub len: usize,
}

impl Arrival<'_> {
    #[inline]
    pub fn bytes<'a>(&self, parts: &'a Parts<impl Adapter>) -> &'a [u8] {
        &parts.cx.transport.receive_pool().bytes(self.slot)[PACKET..PACKET + self.len]
    }

    /// The packet, and the room behind it that it may grow into.
    pub fn buffer<'a>(&self, parts: &'a mut Parts<impl Adapter>) -> &'a mut [u8] {
        &mut parts.cx.transport.receive_pool_mut().bytes_mut(self.slot)[PACKET..]
    }
}
