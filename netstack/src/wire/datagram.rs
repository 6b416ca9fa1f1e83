//! An unreliable datagram with its addressing, and the global route header.

use super::{array_at, put, u32_at};
use crate::adapter::GlobalRoute;
use crate::{Gid, Lid, PKey, QKey, Qpn};

/// The length of a GRH, and of the space for one at the start of every receive buffer.
pub const GRH_LEN: usize = 40;
/// The length of IPoIB's own header: a type and two reserved bytes (RFC 4391 §6).
pub const ENCAPSULATION_LEN: usize = 4;

const NEXT_HEADER_TRANSPORT: u8 = 0x1b;
/// BTH, DETH and ICRC, which a GRH's payload length counts.
const TRANSPORT_OVERHEAD: usize = 12 + 8 + 4;

/// A global route header.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Grh {
    pub source: Gid,
    pub route: GlobalRoute,
}

impl Grh {
    pub fn parse(bytes: &[u8; GRH_LEN]) -> Self {
        let word = u32_at(bytes, 0);
        let route = GlobalRoute {
            gid: Gid::new(array_at(bytes, 24)),
            traffic_class: (word >> 20) as u8,
            flow_label: word & 0xf_ffff,
            hop_limit: bytes[7],
        };
        Self { source: Gid::new(array_at(bytes, 8)), route }
    }

    /// The header of a datagram with `payload_len` bytes of payload.
    pub fn emit(&self, payload_len: usize) -> [u8; GRH_LEN] {
        let route = &self.route;
        let word = 6 << 28 | u32::from(route.traffic_class) << 20 | route.flow_label & 0xf_ffff;
        let len = u16::try_from(payload_len.next_multiple_of(4) + TRANSPORT_OVERHEAD);
        let mut bytes = [0; GRH_LEN];
        put(&mut bytes, 0, &word.to_be_bytes());
        put(&mut bytes, 4, &len.unwrap_or(u16::MAX).to_be_bytes());
        put(&mut bytes, 6, &[NEXT_HEADER_TRANSPORT, route.hop_limit]);
        put(&mut bytes, 8, &self.source.octets());
        put(&mut bytes, 24, &route.gid.octets());
        bytes
    }
}

/// What the headers of a datagram say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub source_lid: Lid,
    pub source_qpn: Qpn,
    pub destination_lid: Lid,
    pub destination_qpn: Qpn,
    pub service_level: u8,
    pub pkey: PKey,
    pub qkey: QKey,
    pub grh: Option<Grh>,
}

/// IPoIB's header: the type and two reserved bytes (RFC 4391 §6).
#[inline(always)]
pub const fn encapsulation(ether_type: u16) -> [u8; ENCAPSULATION_LEN] {
    let [high, low] = ether_type.to_be_bytes();
    [high, low, 0, 0]
}
