//! Sends a packet that is over the MTU, in pieces.

use etherparse::{IpFragOffset, IpNumber, Ipv6FragmentHeader};
use ipoib_netstack::internal::LinkExt;
use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::{Layout, protocol, v6};
use ipoib_netstack::internal::wire::virtio::Offload;
use ipoib_netstack::{DropReason, Link, SendError};
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet};

use crate::port::Port;

pub(super) struct Oversize {
    pending: Option<Pending>,
    identification: u32,
}

struct Pending {
    frame: Vec<u8>,
    /// `None` where the link cannot make the pieces: only a source may fragment IPv6.
    offload: Option<Offload>,
    /// The link's next piece, or the offset of our next fragment.
    next: usize,
}

impl Oversize {
    pub fn new(identification: u32) -> Self {
        Self { pending: None, identification }
    }

    #[inline]
    pub fn is_pending(&self) -> bool {
        self.pending.is_some()
    }

    /// Sockets wait for the last one to leave. An answer to a ping cannot.
    pub fn begin(&mut self, mut frame: Vec<u8>) -> Result<(), DropReason> {
        if self.is_pending() {
            return Err(DropReason::NoBuffer);
        }
        self.identification = self.identification.wrapping_add(1);
        let packet = &mut frame[EthernetHeader::LEN..];
        let Layout { protocol, source, .. } = Layout::parse(packet)?;
        let segments = |gso_type| Offload { gso_type, gso_size: u16::MAX, ..Offload::default() };
        let offload = match (protocol, source.is_ipv4()) {
            (protocol::TCP, true) => Some(segments(Offload::GSO_TCPV4)),
            (protocol::TCP, false) => Some(segments(Offload::GSO_TCPV6)),
            (_, true) => {
                let mut header = Ipv4Packet::new_unchecked(packet);
                header.set_dont_frag(false);
                header.set_ident(self.identification as u16);
                header.fill_checksum();
                Some(Offload::default())
            }
            (_, false) => None,
        };
        self.pending = Some(Pending { frame, offload, next: 0 });
        Ok(())
    }

    /// As far as there are slots. The link counts what it drops.
    #[inline]
    pub fn send(&mut self, link: &mut Link<Port>) {
        let Some(Pending { frame, offload, next }) = &mut self.pending else { return };
        // What smoltcp wrote earlier goes first.
        link.flush();
        let result = match offload {
            Some(offload) => link.send_offloaded(frame, offload, next),
            None => send_fragments(link, frame, self.identification, next),
        };
        if result != Err(SendError::Busy) {
            self.pending = None;
        }
    }
}

/// RFC 8200 §4.5, for a packet with no extension headers.
fn send_fragments(
    link: &mut Link<Port>,
    frame: &[u8],
    identification: u32,
    offset: &mut usize,
) -> Result<(), SendError> {
    let (headers, payload) = frame.split_at(EthernetHeader::LEN + v6::HEADER_LEN);
    let protocol = IpNumber(headers[EthernetHeader::LEN + v6::NEXT_HEADER]);
    let room = (link.mtu() - v6::HEADER_LEN - Ipv6FragmentHeader::LEN) & !7;
    for data in payload[*offset..].chunks(room) {
        let units = IpFragOffset::try_new((*offset / 8) as u16).expect("a packet has under 64 KiB");
        let has_more = *offset + data.len() < payload.len();
        let extension = Ipv6FragmentHeader::new(protocol, units, has_more, identification);
        let mut fragment = [headers, &extension.to_bytes(), data].concat();
        let mut header = Ipv6Packet::new_unchecked(&mut fragment[EthernetHeader::LEN..]);
        header.set_next_header(IpProtocol::Ipv6Frag);
        header.set_payload_len((Ipv6FragmentHeader::LEN + data.len()) as u16);
        link.send(&fragment)?;
        *offset += data.len();
    }
    Ok(())
}
