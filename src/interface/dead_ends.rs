//! Drops the packets that smoltcp would keep at the head of their socket for ever: those with no
//! route, and those for a neighbour that does not answer.
//!
//! smoltcp is told that such a next hop is at a made-up MAC. Frames for that MAC are counted, and
//! go no further.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipoib_netstack::internal::translate::{icmp, nd};
use ipoib_netstack::internal::wire::arp::{self, Arp};
use ipoib_netstack::internal::wire::ethernet::{EthernetHeader, ether_type};
use ipoib_netstack::internal::wire::ip::Layout;
use ipoib_netstack::{DropReason, MacAddress};
use smoltcp::iface::{Interface, Route};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::{IpAddress, IpCidr};

use super::is_own;

/// Locally administered, and spells "void". The last octet is a place in the table, or [`NO_ROUTE`].
const PREFIX: [u8; 5] = [2, b'v', b'o', b'i', b'd'];
const NO_ROUTE: u8 = u8::MAX;
/// As many as smoltcp's own cache holds.
const MOST_SILENT: usize = 64;
/// As on Linux. smoltcp asks once a second.
const QUESTIONS: u8 = 3;
const INTERVAL: Duration = Duration::from_secs(1);
/// A question this long after the last is a new attempt.
const MEMORY: Duration = Duration::from_secs(10);
/// Of an advertisement with one address option.
const LONGEST_ANSWER: usize = EthernetHeader::LEN + 72;

/// A neighbour that has been asked for, and has not answered.
struct Silent {
    ip: IpAddr,
    question: Vec<u8>,
    questions: u8,
    asked: Instant,
    /// Whether smoltcp has been given a made-up MAC for it.
    is_given_up: bool,
}

#[derive(Default)]
pub(super) struct DeadEnds {
    silent: Vec<Silent>,
    answer: Vec<u8>,
    /// The place of a neighbour that is to be asked again.
    repeat: Option<usize>,
}

/// Routes by way of the stack's own address, which it has only during a poll.
pub(super) struct LastResorts {
    /// Default routes. They stand first, where any other wins over them.
    added: usize,
    /// The places and routers of routes that smoltcp cannot use: it ignores ARP from another subnet.
    replaced: Vec<(usize, IpAddress)>,
}

impl LastResorts {
    /// As far as the table has room.
    pub fn add(stack: &mut Interface, addresses: &[IpCidr]) -> Self {
        let (v4, v6) = (stack.ipv4_addr().map(Into::into), stack.ipv6_addr().map(Into::into));
        // Without an address of its version a socket can still answer a broadcast, or hold a packet
        // from an address that has gone. smoltcp takes a router of either version.
        let (for_v4, for_v6): (Option<IpAddress>, _) = (v4.or(v6), v6.or(v4));
        let (mut added, mut replaced) = (0, Vec::new());
        stack.routes_mut().update(|routes| {
            let by = |own: Option<_>, default| Some(Route { via_router: own?, ..default });
            let resorts = [
                by(for_v4, Route::new_ipv4_gateway(Ipv4Addr::UNSPECIFIED)),
                by(for_v6, Route::new_ipv6_gateway(Ipv6Addr::UNSPECIFIED)),
            ];
            added =
                resorts.into_iter().flatten().filter(|&it| routes.insert(0, it).is_ok()).count();
            for (place, Route { via_router, .. }) in routes.iter_mut().enumerate() {
                let is_near = addresses.iter().any(|it| it.contains_addr(via_router));
                let own = match via_router {
                    IpAddress::Ipv4(_) => for_v4.filter(|_| !is_near),
                    IpAddress::Ipv6(_) => for_v6.filter(|_| v6.is_none()),
                };
                replaced.extend(own.map(|own| (place, std::mem::replace(via_router, own))));
            }
        });
        Self { added, replaced }
    }

    pub fn remove(self, stack: &mut Interface) {
        stack.routes_mut().update(|routes| {
            self.replaced.into_iter().for_each(|(place, router)| routes[place].via_router = router);
            (0..self.added).for_each(|_| _ = routes.remove(0));
        });
    }
}

fn made_up_mac(place: u8) -> MacAddress {
    let [a, b, c, d, e] = PREFIX;
    MacAddress::new([a, b, c, d, e, place])
}

impl DeadEnds {
    #[inline]
    pub fn has_answer(&self) -> bool {
        !self.answer.is_empty()
    }

    pub fn take_answer(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.answer)
    }

    #[inline]
    pub fn take_question(&mut self) -> Option<&[u8]> {
        Some(&self.silent[self.repeat.take()?].question)
    }

    /// Looks at a frame from the link. ARP or ND from a neighbour shows that it is there.
    #[inline]
    pub fn hear(&mut self, frame: &[u8], own: &[IpCidr]) {
        if self.silent.iter().all(|it| it.questions == 0 && !it.is_given_up) {
            return;
        }
        let packet = frame.get(EthernetHeader::LEN..).unwrap_or_default();
        // smoltcp learns nothing from a question for someone else.
        let from_arp =
            Arp::<MacAddress>::parse(packet).ok().filter(|arp| is_own(arp.target_ip, own));
        let from_nd = || nd::summary(packet).and(Layout::parse(packet)).ok().map(|it| it.source);
        let sender = from_arp.map(|arp| arp.sender_ip.into()).or_else(from_nd);
        let Some(silent) = self.silent.iter_mut().find(|it| Some(it.ip) == sender) else { return };
        silent.questions = 0;
        // An advertisement without the override flag, as smoltcp sends it, would replace nothing.
        if std::mem::take(&mut silent.is_given_up)
            && let Some(question) = Question::parse(&silent.question)
            && let Ok((header, _)) = EthernetHeader::parse(frame)
        {
            self.answer = question.answer(header.source);
        }
    }

    /// Looks at a frame from smoltcp, and returns whether it is for the link.
    #[inline]
    pub fn lets_pass(
        &mut self,
        frame: &[u8],
        own: &[IpCidr],
        now: Instant,
        drops: &mut Vec<DropReason>,
    ) -> bool {
        if frame.starts_with(&PREFIX) {
            drops.push(self.swallow(usize::from(frame[PREFIX.len()]), now));
            return false;
        }
        frame[0] & 1 == 0 || self.watch_question(frame, own, now)
    }

    fn swallow(&mut self, place: usize, now: Instant) -> DropReason {
        let Some(silent) = self.silent.get_mut(place) else { return DropReason::NoRoute };
        // smoltcp no longer asks, since it has an answer. A real one replaces that.
        if now >= silent.asked + INTERVAL {
            (silent.asked, self.repeat) = (now, Some(place));
        }
        DropReason::NoNeighbour
    }

    #[cold]
    fn watch_question(&mut self, frame: &[u8], own: &[IpCidr], now: Instant) -> bool {
        let Some(question) = Question::parse(frame) else { return true };
        if is_own(question.sought, own) {
            self.answer = question.answer(made_up_mac(NO_ROUTE));
            return false;
        }
        let place = self.place_for(question.sought, now);
        let silent = &mut self.silent[place];
        let earlier = if now < silent.asked + MEMORY { silent.questions } else { 0 };
        (silent.questions, silent.asked) = (earlier + 1, now);
        frame.clone_into(&mut silent.question);
        if earlier == QUESTIONS {
            (silent.questions, silent.is_given_up) = (0, true);
            self.answer = question.answer(made_up_mac(place as u8));
        }
        true
    }

    fn place_for(&mut self, ip: IpAddr, now: Instant) -> usize {
        if let Some(place) = self.silent.iter().position(|it| it.ip == ip) {
            return place;
        }
        let new = Silent { ip, question: Vec::new(), questions: 0, asked: now, is_given_up: false };
        let oldest = (0..self.silent.len()).min_by_key(|&place| self.silent[place].asked);
        match oldest.filter(|_| self.silent.len() == MOST_SILENT) {
            Some(place) => {
                self.silent[place] = new;
                place
            }
            None => {
                self.silent.push(new);
                self.silent.len() - 1
            }
        }
    }
}

/// An ARP request or a neighbour solicitation of smoltcp's.
struct Question {
    header: EthernetHeader,
    asker: IpAddr,
    sought: IpAddr,
}

impl Question {
    fn parse(frame: &[u8]) -> Option<Self> {
        let (header, len) = EthernetHeader::parse(frame).ok()?;
        let packet = &frame[len..];
        if header.ether_type == ether_type::ARP {
            let arp = Arp::<MacAddress>::parse(packet).ok()?;
            return Some(Self {
                header,
                asker: arp.sender_ip.into(),
                sought: arp.target_ip.into(),
            });
        }
        let message = nd::summary(packet).ok()?;
        let sought =
            message.target.filter(|_| message.message == nd::Message::NeighborSolicitation);
        Some(Self { header, asker: Layout::parse(packet).ok()?.source, sought: sought?.into() })
    }

    fn answer(&self, sender: MacAddress) -> Vec<u8> {
        let (asker, mut frame) = (self.header.source, vec![0; LONGEST_ANSWER]);
        EthernetHeader { destination: asker, source: sender, ..self.header }.emit(&mut frame);
        let packet = &mut frame[EthernetHeader::LEN..];
        let len = match (self.sought, self.asker) {
            (IpAddr::V4(sender_ip), IpAddr::V4(target_ip)) => {
                Arp { operation: arp::REPLY, sender, sender_ip, target: asker, target_ip }
                    .emit(packet)
            }
            (IpAddr::V6(own), IpAddr::V6(to)) => {
                icmp::solicited_advertisement(packet, own, to, sender)
            }
            _ => 0,
        };
        frame.truncate(EthernetHeader::LEN + len);
        frame
    }
}
