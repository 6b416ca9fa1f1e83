//! DHCP on its way to the fabric. `rx/dhcp.rs` does the reverse.

use super::departure::{Audience, Origin, Packet};
use crate::DropReason;
use crate::adapter::Adapter;
use crate::link::ids::PartitionId;
use crate::link::parts::Parts;
use crate::translate::dhcp;

/// Moves the hardware address into a client identifier (RFC 4390 §2).
/// Returns the audience, if it is not the usual one.
pub fn convert(
    parts: &mut Parts<impl Adapter>,
    origin: &Origin,
    packet: &mut Packet,
) -> Result<Option<Audience>, DropReason> {
    let (_, mac) = parts.hosts.identity(origin.station);
    let sender = dhcp::Sender { mac, is_first_station: mac == parts.hosts.mac() };
    let link = parts.dhcp_crossing(origin.partition);
    let Parts { cx, dhcp, .. } = parts;
    let buffer = &mut cx.transport.send_pool_mut().bytes_mut(&packet.slot)[packet.start..];
    let rewritten = dhcp.to_infiniband(buffer, packet.len, (&link, &sender), &mut cx.counters)?;
    packet.len = rewritten.len;
    if let Some(peer) =
        rewritten.only_to.and_then(|mac| parts.fabric.peers().find(origin.partition, mac))
    {
        return Ok(Some(Audience::Peer(peer)));
    }
    // A server on our side replies to the MAC that we made up for the client, which no peer has.
    Ok((rewritten.broadcast || origin.is_for_unknown_mac(parts)).then_some(Audience::Broadcast))
}

impl<A: Adapter> Parts<A> {
    pub fn dhcp_crossing(&self, partition: PartitionId) -> dhcp::Crossing {
        dhcp::Crossing {
            partition: partition.0,
            guid: self.dhcp_identity.guid,
            now: self.cx.now,
            is_replay: self.policy.every_mac_is_a_station,
        }
    }
}
