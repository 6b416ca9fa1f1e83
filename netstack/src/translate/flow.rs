//! Spreads frames over several places, so that each flow keeps to one.

use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::wire::ip::{protocol, v4, v6};
use crate::wire::{array_at, u16_at};

/// Which of `places` the frame belongs to. What is not IP goes to the first.
///
/// Only TCP is told apart by its ports. Large UDP datagrams come in fragments, which have none, and
/// must not be overtaken by the small ones behind them.
#[inline]
pub fn place(frame: &[u8], places: usize) -> usize {
    // The odd number nearest to 2^64 over the golden ratio, which spreads near values far apart.
    const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;
    let mix = |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(SPREAD);
    let Some((addresses, ports)) = ends(frame) else { return 0 };
    let words = addresses.as_chunks::<8>().0.iter().map(|&word| u64::from_le_bytes(word));
    let hash = mix(words.fold(0, mix), u32::from_be_bytes(ports).into());
    (((mix(hash, 0) >> 32) * places as u64) >> 32) as usize
}

/// Both addresses, and both ports or zeros.
#[inline]
fn ends(frame: &[u8]) -> Option<(&[u8], [u8; 4])> {
    let (ethernet, header_len) = EthernetHeader::parse(frame).ok()?;
    let packet = &frame[header_len..];
    let (addresses, is_tcp, transport) = match ethernet.ether_type {
        ether_type::IPV4 => {
            let header = packet.get(..v4::HEADER_LEN)?;
            let is_whole =
                u16_at(header, v4::FRAGMENT) & (v4::MORE_FRAGMENTS | v4::FRAGMENT_OFFSET) == 0;
            let is_tcp = is_whole && header[v4::PROTOCOL] == protocol::TCP;
            (&header[v4::SOURCE..], is_tcp, usize::from(header[0] & 0xf) * 4)
        }
        ether_type::IPV6 => {
            let header = packet.get(..v6::HEADER_LEN)?;
            (&header[v6::SOURCE..], header[v6::NEXT_HEADER] == protocol::TCP, v6::HEADER_LEN)
        }
        _ => return None,
    };
    let has_ports = is_tcp && packet.len() >= transport + 4;
    Some((addresses, if has_ports { array_at(packet, transport) } else { [0; 4] }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// IPv4 from 10.0.0.`host`, laid out as in RFC 791.
    fn frame(protocol: u8, host: u8, port: u16, fragment: u16) -> Vec<u8> {
        let ([high, low], port) = (fragment.to_be_bytes(), port.to_be_bytes());
        let ip = [0x45, 0, 0, 28, 0, 0, high, low, 64, protocol, 0, 0, 10, 0, 0, host, 10, 0, 0, 1];
        [&[2; 12][..], &[8, 0], &ip, &port, &[0x14, 0x51, 0, 0, 0, 0]].concat()
    }

    #[test]
    fn neighbouring_ports_and_addresses_spread_evenly() {
        for places in [2, 3, 15] {
            let by_port = |flow: u8| frame(protocol::TCP, 2, 40_000 + 2 * u16::from(flow), 0x4000);
            let by_host = |flow| frame(protocol::UDP, flow, 7, 0);
            for frames in
                [(0..240).map(by_port).collect::<Vec<_>>(), (0..240).map(by_host).collect()]
            {
                let load = |wanted| frames.iter().filter(|it| place(it, places) == wanted).count();
                let loads: Vec<_> = (0..places).map(load).collect();
                assert!(loads.iter().all(|load| (80..480).contains(&(load * places))), "{loads:?}");
            }
        }
    }

    #[test]
    fn a_datagrams_fragments_go_where_whole_ones_do_and_a_short_frame_goes_somewhere() {
        let whole = frame(protocol::UDP, 2, 7, 0);
        for (port, fragment) in [(7, 0x2000), (0xdada, 0x00b9)] {
            assert_eq!(place(&frame(protocol::UDP, 2, port, fragment), 15), place(&whole, 15));
        }
        let segment = frame(protocol::TCP, 2, 7, 0);
        assert!((0..segment.len()).all(|len| place(&segment[..len], 3) < 3));
    }
}
