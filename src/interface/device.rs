//! The link as an [`Interface`](super::Interface) shows it to smoltcp.
//!
//! smoltcp reads its MTU once, and drops a larger packet in silence. So it is told that any packet
//! fits, and this device keeps to the link's MTU of the moment.

use ipoib_netstack::internal::wire::ethernet::EthernetHeader;
use ipoib_netstack::internal::wire::ip::{Layout, MAX_LEN, protocol};
use ipoib_netstack::internal::{LinkExt, frame_of, write_or_revoke};
use ipoib_netstack::{DropReason, Link, TxToken};
use smoltcp::phy::{self, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use smoltcp::wire::IpCidr;

use super::dead_ends::DeadEnds;
use super::overflow::Arrival;
use super::oversize::Oversize;
use super::reassembly::Reassembly;
use super::touch_up::{Limits, is_for_us, limit_peers_segments, touch_up};
use crate::port::Port;

/// What the device keeps from one poll to the next.
pub(super) struct Shim {
    reassembly: Reassembly,
    /// The last frame that was made up or changed for smoltcp.
    answer: Vec<u8>,
    /// The last frame, if it was a datagram.
    arrival: Option<Arrival>,
    way_out: WayOut,
}

struct WayOut {
    /// The interface's.
    addresses: Vec<IpCidr>,
    dead_ends: DeadEnds,
    oversize: Oversize,
    /// A token has borrowed the link, so these wait to be counted.
    drops: Vec<DropReason>,
}

impl Shim {
    pub fn new(seed: u64) -> Self {
        let way_out = WayOut {
            addresses: Vec::new(),
            dead_ends: DeadEnds::default(),
            oversize: Oversize::new(seed as u32),
            drops: Vec::with_capacity(4),
        };
        Self { reassembly: Reassembly::default(), answer: Vec::new(), arrival: None, way_out }
    }

    pub fn set_addresses(&mut self, addresses: &[IpCidr]) {
        addresses.clone_into(&mut self.way_out.addresses);
    }

    pub fn addresses(&self) -> &[IpCidr] {
        &self.way_out.addresses
    }

    /// Whether a large packet waits for slots, and holds up the sockets.
    pub fn is_blocked(&self) -> bool {
        self.way_out.oversize.is_pending()
    }

    /// Whether it has a frame of its own for smoltcp.
    pub fn has_answer(&self) -> bool {
        self.way_out.dead_ends.has_answer()
    }

    pub fn take_arrival(&mut self) -> Option<Arrival> {
        self.arrival.take()
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.reassembly.deadline()
    }

    /// Gives the link what the last tokens have left for it.
    #[inline]
    pub fn settle(&mut self, link: &mut Link<Port>, now: Instant) {
        let WayOut { dead_ends, oversize, drops, .. } = &mut self.way_out;
        self.reassembly.expire(now, drops);
        while let Some(reason) = drops.pop() {
            link.count_drop(reason);
        }
        if let Some(question) = dead_ends.take_question() {
            // The next packet for that neighbour asks again.
            let _ = link.send(question);
        }
        oversize.send(link);
    }
}

pub(super) struct Device<'a> {
    pub link: &'a mut Link<Port>,
    pub shim: &'a mut Shim,
}

pub(super) struct Incoming<'a>(&'a [u8]);

pub(super) struct Outgoing<'a> {
    token: TxToken<'a>,
    way_out: &'a mut WayOut,
    limits: Limits,
    now: Instant,
}

impl Device<'_> {
    #[inline]
    fn limits(&self) -> Limits {
        let receives = phy::Device::capabilities(self.link).max_burst_size.unwrap_or(usize::MAX);
        Limits { mtu: self.link.mtu(), receives }
    }
}

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = Incoming<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = Outgoing<'a>
    where
        Self: 'a;

    #[inline]
    fn receive(&mut self, now: Instant) -> Option<(Incoming<'_>, Outgoing<'_>)> {
        self.shim.settle(self.link, now);
        let limits = self.limits();
        let Shim { reassembly, answer, arrival, way_out } = &mut *self.shim;
        if way_out.dead_ends.has_answer() && self.link.can_send() {
            let token = self.link.transmit(now)?;
            *answer = way_out.dead_ends.take_answer();
            return Some((Incoming(answer), Outgoing { token, way_out, limits, now }));
        }
        let (received, token) = phy::Device::receive(self.link, now)?;
        let frame = frame_of(received);
        way_out.dead_ends.hear(frame, &way_out.addresses);
        let frame = match frame.get(EthernetHeader::LEN..).map(Layout::parse) {
            Some(Ok(layout @ Layout { protocol: protocol::TCP, .. })) => {
                limit_peers_segments(frame, &layout, limits.mtu, answer).unwrap_or(frame)
            }
            Some(Ok(layout @ Layout { protocol: protocol::FRAGMENT, .. }))
                if is_for_us(layout.destination.into(), &way_out.addresses) =>
            {
                reassembly.pass(frame, &layout, now, &mut way_out.drops)
            }
            _ => frame,
        };
        *arrival = Arrival::of(frame);
        Some((Incoming(frame), Outgoing { token, way_out, limits, now }))
    }

    #[inline]
    fn transmit(&mut self, now: Instant) -> Option<Outgoing<'_>> {
        self.shim.settle(self.link, now);
        if self.shim.is_blocked() {
            return None;
        }
        let (limits, way_out) = (self.limits(), &mut self.shim.way_out);
        Some(Outgoing { token: self.link.transmit(now)?, way_out, limits, now })
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ethernet;
        capabilities.max_transmission_unit = EthernetHeader::LEN + MAX_LEN;
        capabilities
    }
}

impl phy::RxToken for Incoming<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for Outgoing<'_> {
    #[inline]
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        let Self { token, way_out, limits, now } = self;
        let finish = |frame: &mut [u8]| {
            let result = write(frame);
            let WayOut { addresses, dead_ends, drops, .. } = &mut *way_out;
            touch_up(&mut frame[EthernetHeader::LEN..], addresses, limits);
            (result, dead_ends.lets_pass(frame, addresses, now, drops))
        };
        if len <= EthernetHeader::LEN + limits.mtu {
            return write_or_revoke(token, len, finish);
        }
        let mut frame = vec![0; len];
        let (result, is_wanted) = finish(&mut frame);
        if is_wanted && let Err(reason) = way_out.oversize.begin(frame) {
            way_out.drops.push(reason);
        }
        result
    }
}
