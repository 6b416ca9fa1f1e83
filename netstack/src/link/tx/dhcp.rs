//! DHCP on its way to the fabric. `rx/dhcp.rs` does the reverse.

use super::departure::{Audience, Origin, Packet};
use crate::DropReason;
use crate::adapter::Adapter;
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
    let sender = dhcp::Sender {
        partition: origin.partition.0,
        mac,
        is_first_station: mac == parts.hosts.mac(),
        guid: parts.cx.transport.port().gid.guid(),
    };
    let buffer = &mut parts.cx.transport.send_pool_mut().bytes_mut(&packet.slot)[packet.start..];
    let rewritten = parts.dhcp.to_infiniband(buffer, packet.len, &sender)?;
    packet.len = rewritten.len;
    // A server on our side replies to the MAC that we made up for the client, which no peer has.
    Ok((rewritten.broadcast || origin.is_for_unknown_mac(parts)).then_some(Audience::Broadcast))
}
