//! A [`Link`] as a smoltcp device, whose tokens are pool slots.

use alloc::collections::VecDeque;
use core::fmt;

use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;

use super::ids::PartitionId;
use super::inbox::Frame;
use super::parts::Parts;
use super::transport::Context;
use super::{Link, tx};
use crate::adapter::{Adapter, Management};
use crate::dma::engine::PACKET;
use crate::dma::pool::{Pool, Receiving, Sending, Slot};
use crate::wire::arp::{self, Arp};
use crate::wire::ethernet::{EthernetHeader, ether_type};
use crate::{Counters, DropReason, MacAddress};

/// Where smoltcp writes its frame, so that the packet lands where it is sent from.
const FRAME: usize = PACKET - EthernetHeader::LEN;

/// A received frame, in the slot that the adapter wrote.
#[derive(Debug)]
pub struct RxToken<'a>(&'a [u8]);

/// A free slot of the send pool.
pub struct TxToken<'a> {
    pool: &'a mut Pool<Sending>,
    outbox: &'a mut VecDeque<Frame<Slot<Sending>>>,
    counters: &'a mut Counters,
}

impl fmt::Debug for TxToken<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TxToken").finish_non_exhaustive()
    }
}

impl phy::RxToken for RxToken<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for TxToken<'_> {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        write_or_revoke(self, len, |frame| (write(frame), true))
    }
}

/// The frame, for as long as the link is borrowed.
#[inline]
pub fn frame_of(token: RxToken<'_>) -> &[u8] {
    token.0
}

/// As the token's `consume`, but `write` also says whether the frame is to be sent after all.
#[inline]
pub fn write_or_revoke<R>(
    TxToken { pool, outbox, counters }: TxToken<'_>,
    len: usize,
    write: impl FnOnce(&mut [u8]) -> (R, bool),
) -> R {
    let fits = len <= pool.slot_len() - FRAME;
    let Some(slot) = fits.then(|| pool.take()).flatten() else {
        // Only a caller that ignores the MTU gets here, and it must be lent a buffer all the same.
        counters.count_drop(DropReason::TooBig);
        return write(&mut alloc::vec![0; len]).0;
    };
    let bytes = FRAME..FRAME + len;
    let frame = &mut pool.bytes_mut(&slot)[bytes.clone()];
    // smoltcp skips some unused fields, such as that of an ICMP error (RFC 792), which would
    // then carry bytes of the slot's last packet.
    frame.fill(0);
    let (result, is_wanted) = write(frame);
    if is_wanted {
        outbox.push_back(Frame { slot, bytes })
    } else {
        pool.release(slot)
    }
    result
}

/// Polling the smoltcp interface polls the link too. What smoltcp sends last leaves with the next
/// poll or [`Link::flush`], and until then [`Link::deadline`] is now.
///
/// - smoltcp reads the MTU once, so make its interface after the link is up, and again if
///   [`Link::mtu`] changes.
/// - Multicast groups follow smoltcp's own reports, which need its `multicast` feature.
///   [`Link::deadline`] covers their timers.
/// - Unless [`Link::can_send`], there is no transmit token and packets stay in their sockets.
///   smoltcp's `poll_at` then says "now", which is no reason to stay awake.
impl<A: Adapter + Management> phy::Device for Link<A> {
    type RxToken<'a>
        = RxToken<'a>
    where
        A: 'a;
    type TxToken<'a>
        = TxToken<'a>
    where
        A: 'a;

    fn receive(&mut self, now: Instant) -> Option<(RxToken<'_>, TxToken<'_>)> {
        self.parts.ticker.smoltcp_polled(now);
        self.take_back_lent_frame();
        self.send_written_frames();
        if self.parts.inbox.len() == 0 || self.parts.cx.transport.send_pool().free_slots() == 0 {
            self.poll(now);
        }
        // With no slot for an answer, the frame waits.
        let has_slot = self.parts.cx.transport.send_pool().free_slots() > 0;
        let frame = self.tokens.lent.insert(has_slot.then(|| self.parts.inbox.pop())??);
        if frame.read(self.parts.cx.transport.receive_pool())[0] & 1 != 0 {
            prepare_group_frame(&mut self.parts, frame, now);
        }
        let Context { transport, counters, .. } = &mut self.parts.cx;
        let ((pool, receive), outbox) = (transport.pools_mut(), &mut self.tokens.written);
        Some((RxToken(frame.read(receive)), TxToken { pool, outbox, counters }))
    }

    fn transmit(&mut self, now: Instant) -> Option<TxToken<'_>> {
        self.send_written_frames();
        if self.parts.cx.transport.send_pool().free_slots() == 0 {
            self.poll(now);
        }
        // Without carrier, packets stay in their sockets instead of being dropped here.
        let is_ready = self.can_send();
        let Context { transport, counters, .. } = &mut self.parts.cx;
        let (pool, outbox) = (transport.send_pool_mut(), &mut self.tokens.written);
        is_ready.then_some(TxToken { pool, outbox, counters })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = EthernetHeader::LEN + self.mtu();
        // An adapter drops what finds no posted receive, so smoltcp offers no larger TCP window.
        capabilities.max_burst_size = Some(self.parts.cx.transport.receive_depth());
        capabilities
    }
}

/// Looks at a multicast or broadcast frame before smoltcp does.
fn prepare_group_frame(
    parts: &mut Parts<impl Adapter>,
    frame: &Frame<Slot<Receiving>>,
    now: Instant,
) {
    let Parts { cx, hosts, ticker, .. } = parts;
    let bytes = &mut cx.transport.receive_pool_mut().bytes_mut(&frame.slot)[frame.bytes.clone()];
    let Ok((header, header_len)) = EthernetHeader::parse(bytes) else { return };
    if header.source == hosts.driver_mac() {
        return ticker.expect_reports(now);
    }
    let is_arp = (header.ether_type, header.vlan) == (ether_type::ARP, None);
    let Some(Ok(heard)) = is_arp.then(|| Arp::<MacAddress>::parse(&bytes[header_len..])) else {
        return;
    };
    let owner = hosts.owner((PartitionId::UNTAGGED, heard.target_ip.into()));
    match (owner, hosts.own_ipv4_address()) {
        // smoltcp ignores a probe (RFC 5227 §2.1.1), whose sender would take the address for free.
        (Some(owner), _) if heard.operation == arp::REQUEST && heard.sender_ip.is_unspecified() => {
            let reply = Arp {
                operation: arp::REPLY,
                sender: hosts.identity(owner).1,
                sender_ip: heard.target_ip,
                target: heard.sender,
                target_ip: heard.sender_ip,
            };
            tx::send_own(parts, (owner, heard.sender), ether_type::ARP, |out| reply.emit(out));
        }
        // smoltcp learns only from ARP packets for its own address, so it would send to a restarted
        // peer's old queue pair for a minute. The peer's announcement is therefore made a reply.
        (None, Some(target_ip)) if heard.sender_ip == heard.target_ip => {
            let reply = Arp { operation: arp::REPLY, target: hosts.mac(), target_ip, ..heard };
            reply.emit(&mut bytes[header_len..]);
        }
        _ => {}
    }
}
