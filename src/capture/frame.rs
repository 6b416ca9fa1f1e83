//! What each link type puts before a packet.

use std::time::Duration;

use etherparse::EtherType;
use ipoib_netstack::internal::wire::datagram::{ENCAPSULATION_LEN, GRH_LEN};
use ipoib_netstack::{DropReason, Gid, LinkAddress, MacAddress, PKey};

use super::record::{LinkType, Record, array_at, u16_at, u32_at};
use super::skip::Skip;

pub(super) const ERF_HEADER_LEN: usize = 16;
pub(super) const ERF_INFINIBAND: u8 = 21;
/// Ethernet, and its three forms that have a colour or a hash in place of the loss counter.
const ERF_ETHERNET: [u8; 4] = [2, 11, 16, 20];
const ERF_IP: [u8; 2] = [22, 23];
/// Between the headers and an Ethernet frame.
const ERF_ETHERNET_PADDING: usize = 2;
/// In ERF's flags: the card saw an error on the link, or in itself.
const ERF_ERRORS: u8 = 0x10 | 0x20;
/// In an ERF type or extension header: another extension header follows.
const ERF_MORE: u8 = 0x80;

const ARPHRD_ETHER: u16 = 1;
const ARPHRD_INFINIBAND: u16 = 32;
const ARPHRD_LOOPBACK: u16 = 772;
const PACKET_BROADCAST: u16 = 1;

/// A record, less the header that the capture tool added.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame<'a> {
    Ethernet(&'a [u8]),
    /// From Ethernet, loopback or a tunnel, without the Ethernet header.
    BareEthernet(Bare<'a>),
    /// From the LRH on.
    Infiniband(&'a [u8]),
    /// From an IPoIB interface, without the InfiniBand headers.
    BareIpoib(Bare<'a>),
}

/// A packet whose link addresses were not recorded, or only in part.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Bare<'a> {
    pub ether_type: EtherType,
    pub packet: &'a [u8],
    pub source: Option<MacAddress>,
    /// Whether it is known to have gone to the link's broadcast address.
    pub is_broadcast: bool,
}

impl<'a> Bare<'a> {
    pub fn new(ether_type: EtherType, packet: &'a [u8]) -> Self {
        Self { ether_type, packet, source: None, is_broadcast: false }
    }

    /// From IPoIB's four-byte header on.
    pub fn encapsulated(payload: &'a [u8]) -> Result<Self, Skip> {
        let packet = payload.get(ENCAPSULATION_LEN..).ok_or(Skip::TRUNCATED)?;
        Ok(Self::new(EtherType(u16_at(payload, 0)?), packet))
    }

    /// Whether the packet's first bytes fit its EtherType, which tells IPoIB from other protocols.
    pub fn is_plausible_ipoib(&self) -> bool {
        match (self.ether_type, self.packet) {
            (EtherType::IPV4, [first, ..]) => first >> 4 == 4,
            (EtherType::IPV6, [first, ..]) => first >> 4 == 6,
            (EtherType::ARP, packet) => u16_at(packet, 0) == Ok(ARPHRD_INFINIBAND),
            _ => false,
        }
    }
}

impl<'a> Frame<'a> {
    /// Returns the frame, and corrects the record's time where the link type has a finer one.
    #[inline]
    pub fn decode(record: &mut Record<'a>) -> Result<Self, Skip> {
        let bytes = record.bytes;
        match record.link_type {
            LinkType::ETHERNET => Ok(Self::Ethernet(bytes)),
            LinkType::INFINIBAND => Ok(Self::Infiniband(bytes)),
            LinkType::ERF => erf(record),
            LinkType::IPOIB => ipoib(bytes),
            LinkType::BSD_LOOPBACK => bsd_loopback(bytes),
            LinkType::LINUX_COOKED => Cooked {
                packet_type: u16_at(bytes, 0)?,
                hardware: u16_at(bytes, 2)?,
                address_len: u16_at(bytes, 4)?,
                address: array_at(bytes, 6)?,
                protocol: u16_at(bytes, 14)?,
            }
            .frame(&bytes[16..]),
            LinkType::LINUX_COOKED_2 => Cooked {
                protocol: u16_at(bytes, 0)?,
                hardware: u16_at(bytes, 8)?,
                packet_type: u16_at(bytes, 10)? >> 8,
                address_len: u16_at(bytes, 10)? & 0xff,
                address: array_at(bytes, 12)?,
            }
            .frame(&bytes[20..]),
            other if other.is_raw_ip() => raw_ip(bytes),
            _ => Err(Skip::UnknownLinkType),
        }
    }

    pub fn is_infiniband(&self) -> bool {
        matches!(self, Self::Infiniband(_) | Self::BareIpoib(_))
    }
}

/// Names what made `decode` return [`Skip::UnknownLinkType`].
pub fn describe_link(record: &Record<'_>) -> String {
    let hardware = |offset| u16_at(record.bytes, offset).map(|kind| format!("ARPHRD type {kind}"));
    let inner = match record.link_type {
        LinkType::ERF => {
            array_at(record.bytes, 8).map(|[kind]| format!("ERF type {}", kind & !ERF_MORE))
        }
        LinkType::LINUX_COOKED => hardware(2),
        LinkType::LINUX_COOKED_2 => hardware(8),
        _ => Err(Skip::UnknownLinkType),
    };
    let outer = record.link_type;
    inner.map_or_else(|_| outer.to_string(), |inner| format!("{outer} with {inner}"))
}

/// What looks damaged about a record with these two lengths. `bytes` start where it does, and may
/// end before or after it.
#[inline]
pub(super) fn sign_of_damage(
    link_type: LinkType,
    bytes: &[u8],
    captured: u32,
    original: u32,
) -> Option<&'static str> {
    if captured == 0 {
        // As are the zeros that a crash can leave in a file.
        return Some("is empty");
    }
    if link_type != LinkType::ERF {
        return (captured > original).then_some("is longer than its packet");
    }
    // An ERF record is padded beyond its packet, and states its own length.
    let [_, flags, high, low] = array_at(bytes, 8).ok()?;
    if captured > u16::from_be_bytes([high, low]).into() {
        return Some("is longer than its ERF header says");
    }
    (flags & ERF_ERRORS != 0).then_some("was marked as faulty by the card that captured it")
}

fn erf<'a>(record: &mut Record<'a>) -> Result<Frame<'a>, Skip> {
    let bytes = record.bytes;
    let [mut more] = array_at(bytes, 8)?;
    let kind = more & !ERF_MORE;
    let is_ethernet = ERF_ETHERNET.contains(&kind);
    if kind != ERF_INFINIBAND && !is_ethernet && !ERF_IP.contains(&kind) {
        return Err(Skip::UnknownLinkType);
    }
    let mut start = ERF_HEADER_LEN;
    while more & ERF_MORE != 0 {
        [more] = array_at(bytes, start)?;
        start += 8;
    }
    record.time = erf_time(array_at(bytes, 0)?, record.time);
    start += if is_ethernet { ERF_ETHERNET_PADDING } else { 0 };
    let padded = bytes.get(start..).ok_or(Skip::TRUNCATED)?;
    if kind == ERF_INFINIBAND {
        // The record length counts padding that ibdump does not store, so only the LRH's is used.
        return Ok(Frame::Infiniband(padded));
    }
    let wire_len = usize::from(u16_at(bytes, 14)?);
    record.is_cut = padded.len() < wire_len;
    let packet = padded.get(..wire_len).unwrap_or(padded);
    if is_ethernet { Ok(Frame::Ethernet(packet)) } else { raw_ip(packet) }
}

fn raw_ip(packet: &[u8]) -> Result<Frame<'_>, Skip> {
    let ether_type = match array_at(packet, 0).map(|[first]| first >> 4)? {
        4 => EtherType::IPV4,
        6 => EtherType::IPV6,
        _ => return Err(DropReason::MalformedIp.into()),
    };
    Ok(Frame::BareEthernet(Bare::new(ether_type, packet)))
}

/// ERF's 32.32 fixed-point time, which ibdump writes in its host's byte order, if it is set.
fn erf_time(stamp: [u8; 8], container_time: Duration) -> Duration {
    let (little, big) = (u64::from_le_bytes(stamp), u64::from_be_bytes(stamp));
    let agrees = |stamp: u64| stamp >> 32 == container_time.as_secs();
    let stamp = if agrees(big) && !agrees(little) { big } else { little };
    let nanos = ((stamp & 0xffff_ffff) * 1_000_000_000 + (1 << 31)) >> 32;
    if stamp == 0 { container_time } else { Duration::new(stamp >> 32, nanos as u32) }
}

/// Link type 242. Before the IPoIB header, capture tools put 40 bytes and a Linux packet socket 20,
/// while tcpdump.org's definition has none. The first offset that looks like IPoIB is taken.
fn ipoib(bytes: &[u8]) -> Result<Frame<'_>, Skip> {
    let at = |offset: usize| Bare::encapsulated(bytes.get(offset..).unwrap_or_default());
    let is_plausible = |&offset: &usize| at(offset).is_ok_and(|bare| bare.is_plausible_ipoib());
    let offset = [GRH_LEN, 0, LinkAddress::LEN].into_iter().find(is_plausible).unwrap_or(GRH_LEN);
    let mut bare = at(offset)?;
    // Every form of the prefix ends with the destination's GID. It may be leftover memory instead,
    // so it is believed only where it spells out a broadcast group.
    if let Some(&gid) = bytes[..offset].last_chunk::<16>() {
        bare.is_broadcast = Gid::new(gid) == Gid::broadcast(PKey::new(u16_at(&gid, 4)?));
    }
    Ok(Frame::BareIpoib(bare))
}

fn bsd_loopback(bytes: &[u8]) -> Result<Frame<'_>, Skip> {
    // The address family is in the byte order of the host that captured.
    let family = u32_at(bytes, 0)?;
    let ether_type = match family.min(family.swap_bytes()) {
        2 => EtherType::IPV4,
        24 | 28 | 30 => EtherType::IPV6,
        _ => return Err(Skip::NOT_IP),
    };
    Ok(Frame::BareEthernet(Bare::new(ether_type, &bytes[4..])))
}

/// The fields that both versions of Linux's cooked header have.
struct Cooked {
    packet_type: u16,
    hardware: u16,
    address_len: u16,
    address: [u8; 8],
    protocol: u16,
}

impl Cooked {
    fn frame(self, packet: &[u8]) -> Result<Frame<'_>, Skip> {
        let mut bare = Bare::new(EtherType(self.protocol), packet);
        bare.is_broadcast = self.packet_type == PACKET_BROADCAST;
        match self.hardware {
            ARPHRD_INFINIBAND => Ok(Frame::BareIpoib(bare)),
            ARPHRD_ETHER | ARPHRD_LOOPBACK => {
                let [mac @ .., _, _] = self.address;
                bare.source = Some(MacAddress::new(mac))
                    .filter(|mac| self.address_len == 6 && mac.is_unicast());
                Ok(Frame::BareEthernet(bare))
            }
            _ => Err(Skip::UnknownLinkType),
        }
    }
}
