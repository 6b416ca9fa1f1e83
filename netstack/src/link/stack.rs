//! What smoltcp needs from a link that a kernel's stack does not.

use core::ops::Range;

use smoltcp::time::{Duration, Instant};

use super::Link;
use super::listeners::RESPONSE_TIME;
use super::time::Timer;
use crate::MacAddress;
use crate::adapter::{Adapter, Management};
use crate::dma::pool::{Receiving, Slot};
use crate::wire::arp::{self, Arp};
use crate::wire::ethernet::{EthernetHeader, ether_type};

const REPORT_TICK: Duration = Duration::from_millis(125);

#[derive(Default)]
pub struct Stack {
    /// Whether the link has been used as a smoltcp device.
    pub is_smoltcp: bool,
    /// Keeps smoltcp polled while it answers a membership query, one group at a time. Its own
    /// `poll_at` leaves that out, and an idle interface would lose its groups.
    pub reports: Timer,
    /// When it must have finished.
    reports_end: Option<Instant>,
}

impl Stack {
    /// After a query, and after each report, since smoltcp's schedule slips when it is polled late.
    pub fn expect_reports(&mut self, now: Instant) {
        if self.is_smoltcp {
            self.reports_end = Some(now + RESPONSE_TIME);
            self.reports.no_later_than(now + REPORT_TICK);
        }
    }
}

impl<A: Adapter + Management> Link<A> {
    #[inline]
    pub(crate) fn note_smoltcp_poll(&mut self, now: Instant) {
        self.stack.is_smoltcp = true;
        if self.stack.reports.fire(now) && Some(now) < self.stack.reports_end {
            self.stack.reports.no_later_than(now + REPORT_TICK);
        }
    }

    /// Looks at a group frame before smoltcp does.
    pub(crate) fn prepare_for_smoltcp(
        &mut self,
        slot: &Slot<Receiving>,
        frame: Range<usize>,
        now: Instant,
    ) {
        let bytes = &self.dma.receive.bytes(slot)[frame.clone()];
        let Ok((header, header_len)) = EthernetHeader::parse(bytes) else { return };
        if header.source == self.driver_mac() {
            self.stack.expect_reports(now);
        } else if header.ether_type == ether_type::ARP && header.vlan.is_none() {
            self.aim_announcement(slot, frame.start + header_len..frame.end);
        }
    }

    /// smoltcp learns only from ARP packets that are aimed at it, so it would send to a restarted
    /// peer's old queue pair for a minute. An announcement is therefore made a reply to it.
    fn aim_announcement(&mut self, slot: &Slot<Receiving>, packet: Range<usize>) {
        let Ok(heard) = Arp::<MacAddress>::parse(&self.dma.receive.bytes(slot)[packet.clone()])
        else {
            return;
        };
        if heard.sender_ip == heard.target_ip
            && self
                .addresses
                .find((self.stations[self.partitions[0].home].partition, heard.sender_ip.into()))
                .is_none()
            && let Some(target_ip) = self.own_ipv4_address()
        {
            let reply = Arp { operation: arp::REPLY, target: self.mac, target_ip, ..heard };
            reply.emit(&mut self.dma.receive.bytes_mut(slot)[packet]);
        }
    }
}
