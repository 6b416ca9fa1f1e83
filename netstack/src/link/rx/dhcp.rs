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
    let context = dhcp::Arrival { partition: arrival.partition.0, source, station };
    let buffer = &mut parts.cx.transport.receive_pool_mut().bytes_mut(arrival.slot)[PACKET..];
    arrival.len = parts.dhcp.to_ethernet(buffer, arrival.len, &context)?;
    Ok(())
}
