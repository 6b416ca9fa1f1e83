//! Packets that a bridge's port would drop in silence for their size: fragmented, or refused with
//! an ICMP error. `tx/oversize.rs` mirrors it.

use super::arrival::Arrival;
use crate::DropReason;
use crate::adapter::Adapter;
use crate::link::ids::StationId;
use crate::link::parts::Parts;
use crate::link::tx;
use crate::translate::icmp;
use crate::translate::split::Split;
use crate::wire::ip::v6;

/// Returns the MTU to fragment for, or `None` if the packet passes whole.
#[cold]
pub fn fit(
    parts: &mut Parts<impl Adapter>,
    station: StationId,
    arrival: &Arrival<'_>,
) -> Result<Option<u16>, DropReason> {
    let (packet, mtu) = (arrival.bytes(parts), parts.hosts.stations()[station].mtu);
    // Fragments suit every listener of a group, but a refusal must not deprive those that it fits.
    let is_for_all = arrival.header.destination.is_multicast();
    let cuts = if is_for_all { parts.hosts.narrowest_mtu() } else { mtu };
    if packet.len() <= cuts {
        return Ok(None);
    }
    match Split::fragments(packet, cuts) {
        Ok(_) => {
            parts.cx.counters.packets_fragmented += 1;
            Ok(Some(cuts as u16))
        }
        Err(_) if packet.len() <= mtu => Ok(None),
        Err(reason) => {
            let mut error = [0; v6::MIN_MTU];
            if let Some(len) = icmp::too_big(&mut error, packet, mtu)
                && parts.hosts.may_cause_error(station, parts.cx.now)
            {
                let ends = (station, arrival.header.source);
                tx::send_own(parts, ends, arrival.header.ether_type, |out| {
                    crate::wire::emit_into(out, &error[..len])
                });
            }
            Err(reason)
        }
    }
}
