//! DHCP on its way to the Ethernet side. `tx/dhcp.rs` does the reverse.

use super::arrival::Arrival;
use crate::DropReason;
use crate::adapter::Adapter;
use crate::dma::engine::PACKET;
use crate::link::parts::Parts;
use crate::translate::dhcp;
use crate::wire::ethernet::EthernetHeader;

/// Gives a DHCP message the hardware address that InfiniBand's form lacks (RFC 4390 §2).
pub fn convert(
    parts: &mut Parts<impl Adapter>,
    arrival: &mut Arrival<'_>,
) -> Result<(), DropReason> {
    let EthernetHeader { source, destination, .. } = arrival.header;
    let station = Some(destination).filter(|mac| !mac.is_multicast());
    let (link, at) = (parts.dhcp_crossing(arrival.partition), dhcp::Arrival { source, station });
    let Parts { cx, dhcp, .. } = parts;
    let buffer = &mut cx.transport.receive_pool_mut().bytes_mut(arrival.slot)[PACKET..];
    arrival.len = dhcp.to_ethernet(buffer, arrival.len, (&link, &at), &mut cx.counters)?;
    Ok(())
}
